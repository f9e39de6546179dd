"""Tensors that a kernel will read later, and that their owner can still reach.

Autograd notices a write in place, but not `.data = other` or a resized storage. After those, a
kernel would read out of bounds.
"""

from typing import Any

from torch import Tensor

from . import checks as check

Form = tuple[Any, ...] | None


def form_of(tensor: Tensor | None) -> Form:
    """What a kernel takes for granted about a tensor."""
    if tensor is None:
        return None
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()


def check_form(name: str, tensor: Tensor | None, form: Form) -> None:
    if tensor is None:
        return
    if form_of(tensor) != form:
        raise RuntimeError(
            f"the .data of {name} was replaced while it was still needed, and is now "
            f"{check.describe(tensor)}. Pass a copy, or replace it later"
        )
    check.stored(name, tensor)
