"""Launching Triton kernels, and choosing their tiles.

Tiles follow from the row width alone. Nothing is autotuned, as that would rerun in-place kernels,
and sizes are not specialised on, so a new batch size compiles nothing.
"""

from typing import Any

import torch
import triton
from torch import Tensor

WARP = 32
MOST_PROGRAMS = 4096  # A few times what an H100 runs at once.
MOST_REGISTERS = 168  # With no stated limit, ptxas may spill to reach one of its own.

# For each kind of call, its binary and the values of the parameters after the positional ones.
_BINARIES: dict[tuple, tuple[Any, list[Any]]] = {}


def kernel(*sizes: str) -> Any:
    """`triton.jit` for a launched kernel. `sizes` must name every integer argument.

    Triton may build any other's value into a binary, which `launch` would reuse for other values.
    """
    return triton.jit(do_not_specialize=sizes)


def _kinds(arguments: tuple) -> list[Any]:
    """What Triton chooses a binary by, for tensors, numbers and None."""
    kinds: list[Any] = []
    for each in arguments:
        if type(each) is int:
            kinds.append(each >> 31)  # This tells 32 bits from 64.
        elif isinstance(each, Tensor):
            kinds += each.dtype, each.data_ptr() % 16
        else:
            kinds.append(type(each))
    return kinds


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument. An empty grid does nothing.

    Triton's choice of a binary, made at every launch, is a large part of a step's Python.
    So it chooses once for each kind of call, and later calls go straight to that binary.
    """
    if 0 in grid:
        return
    device = arguments[0].device.index
    if device is not None and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(function, grid, *arguments, **options)
        return

    call = (function.fn, device, *options, *options.values(), *_kinds(arguments))
    if known := _BINARIES.get(call):
        binary, constants = known
        binary[(*grid, 1, 1)](*arguments, *constants)
        return
    binary = function[grid](*arguments, maxnreg=MOST_REGISTERS, **options)
    if binary is not None:  # The interpreter has none.
        later = function.params[len(arguments) :]
        _BINARIES[call] = binary, [options.get(each.name, each.default) for each in later]


def programs(count: int, each: int) -> int:
    return -(-count // each)


def striding(at_most: int, each: int) -> int:
    """The programs of a kernel that loops over work whose real size only the device knows."""
    return min(programs(at_most, each), MOST_PROGRAMS)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def tile(width: int, elements: int, max_rows: int, max_columns: int = 128) -> tuple[int, int]:
    """Rows and columns of a tile of about that many elements. Wider rows take several tiles."""
    columns = min(power_of_two(width), max_columns)
    if width % 4:  # such rows move a word at a time, with an address for each
        elements //= 2
    return max(1, min(elements // columns, max_rows)), columns
