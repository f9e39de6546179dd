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


def kernel(*sizes: str) -> Any:
    """`triton.jit` for a launched kernel, naming the arguments that vary from call to call."""
    return triton.jit(do_not_specialize=sizes)


def launch(function: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument. An empty grid does nothing."""
    if 0 in grid:
        return
    options["maxnreg"] = 168  # with no stated limit, ptxas may spill to reach its own
    if first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            function[grid](first, *rest, **options)
    else:
        function[grid](first, *rest, **options)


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
