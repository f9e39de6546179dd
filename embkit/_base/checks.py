"""Argument checks. None reads a tensor's values, so none makes the host wait for a GPU."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .torch_internals import has_no_memory, stand_in_maker

MAX_DIM = 4096
_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"{type(value).__name__} {value!r:.60}"


def integer(name: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {limits}, got {value}")
    return int(value)


def number(name: str, value: Any, low: float = 0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not (math.isfinite(value) and low <= float(value) < below):
        limits = "" if low == -math.inf else f" and at least {low}"
        limits += "" if below == math.inf else f" and below {below}"
        raise ValueError(f"{name} must be finite{limits}, got {value}")
    return float(value)


def choice(name: str, value: Any, options: Iterable[Any]) -> None:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {list(options)}, got {value!r}")


def names(name: str, values: Any) -> tuple[str, ...]:
    """One or more distinct strings."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of names, got {describe(values)}")
    result = tuple(values)
    for value in result:
        if not isinstance(value, str):
            raise TypeError(f"{name} must hold strings, got {describe(value)}")
    if not result:
        raise ValueError(f"{name} is empty; expected at least one name")
    if len(set(result)) < len(result):
        repeated = sorted({value for value in result if result.count(value) > 1})
        raise ValueError(f"{name} must be distinct, but repeats {repeated}")
    return result


def _dense(name: str, value: Any, device: torch.device | None) -> Tensor:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}")
    return value


def is_ordinary(value: Any) -> bool:
    """Whether this is a plain contiguous tensor that lies within its memory.

    Nearly all are, and this spares them the slower checks that tell what is wrong with the rest.
    """
    if type(value) is not Tensor or is_dynamo_compiling() or value.is_nested:
        return False
    try:
        storage = value.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:
        return False
    fits = value.data_ptr() + value.nbytes <= start + storage.nbytes()
    return fits and start != 0 and value.is_contiguous()


def _has_memory(name: str, value: Tensor) -> bool:
    """False for a stand-in, such as a fake tensor. Raises if the memory was taken away."""
    try:
        storage = value.untyped_storage()
        if storage.device.type == "meta":
            return False
        address = storage.data_ptr()
    except RuntimeError:  # A wrapper, such as those of `torch.func`, has no storage to show.
        return False
    if not value.numel():
        return True
    axes = zip(value.shape, value.stride(), strict=True)
    last = value.storage_offset() + sum((size - 1) * stride for size, stride in axes)
    needed = (last + 1) * value.itemsize
    if needed > storage.nbytes():
        raise ValueError(
            f"{name} needs {needed:,} bytes, but its storage was resized to {storage.nbytes():,}, "
            "so its values are gone"
        )
    return address != 0


def stored(name: str, value: Tensor) -> Tensor:
    """A tensor whose values lie in memory, where a kernel can read them.

    A tracer's tensors pass. They reach only operators, since `guards.eager` refuses tracers.
    """
    if is_ordinary(value) or is_dynamo_compiling() or _has_memory(name, value):
        return value
    if value.is_meta or stand_in_maker():
        return value
    raise TypeError(
        f"{name} is a {type(value).__name__} with no memory of its own, as fake tensors and those "
        "of torch.func are; expected an ordinary tensor"
    )


def tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """A dense tensor for torch's operators, which take stand-ins too."""
    _dense(name, value, device)
    if not (is_ordinary(value) or is_dynamo_compiling()):
        _has_memory(name, value)
    return value


def int64s(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """An integer tensor as contiguous int64. A uint64 keeps its bits."""
    if is_ordinary(value) and value.dtype is torch.int64 and value.device == device:
        return value
    result = stored(name, _dense(name, value, device))
    if result.dtype is torch.int64:
        return result.contiguous()
    if result.dtype == torch.uint64:
        return result.view(torch.int64).contiguous()
    if result.dtype in _INTEGERS:
        return result.long().contiguous()
    raise TypeError(f"{name} must be an integer tensor, got {describe(value)}")


def float32s(name: str, value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A floating-point tensor as contiguous float32, for a kernel to read."""
    is_ready = is_ordinary(value) and value.dtype is torch.float32 and not value.is_neg()
    if is_ready and value.shape == shape and value.device == device:
        return value
    return stored(name, floats(name, value, shape, device)).float().resolve_neg().contiguous()


def keys_and_mask(keys: Any, mask: Any, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The arguments of an unpooled lookup, flattened."""
    flat = int64s("keys", keys, device)
    if flat.ndim != 1:
        flat = flat.view(-1)
    if mask is None:
        return flat, None
    if tensor("mask", mask, device).dtype != torch.bool:
        raise TypeError(f"mask must be a boolean tensor, got {describe(mask)}")
    shaped("mask", mask, keys.shape)
    return flat, stored("mask", mask).contiguous().view(-1)


def floats(
    name: str, value: Any, shape: tuple[int, ...] | None = None, device: torch.device | None = None
) -> Tensor:
    result = tensor(name, value, device)
    if not result.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {describe(value)}")
    if shape is not None:
        shaped(name, result, shape)
    return result


def plain(value: Tensor) -> Tensor:
    """The values in contiguous memory of their own, which is how kernels need a gradient."""
    if is_ordinary(value) and not value.is_neg():
        return value
    if has_no_memory(value):
        return value.clone(memory_format=torch.contiguous_format)
    return stored("the gradient", value).resolve_neg().contiguous()


def shaped(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {tuple(shape)}")


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """A device with its index filled in, so that it compares equal to its tensors'."""
    return torch.empty(0, device=device).device
