"""What one of torch's operators would cost on a GPU, judged from a call of it on the CPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.torch_internals import operator_arguments, pytree

# These allocate or relabel memory, and touch none of it.
_FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "set_",
    "_unsafe_view",
    "record_stream",
}
# These never read their first argument. They overwrite it, or only take its shape and dtype.
_BLIND = {
    "copy_",
    "fill_",
    "zero_",
    "full_like",
    "ones_like",
    "zeros_like",
    "new_full",
    "new_ones",
    "new_zeros",
}
_SCANS = {"cumsum", "cumsum_", "cumprod", "cumprod_"}


class Cost(NamedTuple):
    operations: int
    loaded: int
    stored: int
    stalls: bool


def name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _bytes(values: Any) -> int:
    """A dimension that was expanded lies in memory only once."""
    total = 0
    for tensor in _tensors(values):
        if tensor.numel():
            dimensions = zip(tensor.shape, tensor.stride(), strict=True)
            total += math.prod(size for size, stride in dimensions if stride) * tensor.itemsize
    return total


def _operations(name: str, args: Any) -> int:
    """Launches, copies and fills. Sorts and scans are taken to be long, as at full size."""
    if name == "sort":
        # torch copies the keys and numbers them. CUB's radix sort then clears two buffers, makes
        # a histogram and scans it. For each byte of a key, it clears a buffer and makes a pass.
        return 6 + 2 * args[0].itemsize
    return 2 if name in _SCANS else 1  # CUB's scan first sets up the state that its blocks share.


def _stalls(operator: Any, given: dict[str, Any]) -> bool:
    """Whether the host needs a value from the device: as the result, or to learn its shape."""
    if name_of(operator) in ("index", "index_put", "index_put_"):
        masked = any(index.dtype == torch.bool for index in _tensors(given["indices"]))
        # Writing one value through a mask is a `masked_fill_`, which lists no positions.
        fills = "values" in given and given["values"].numel() == 1
        return masked and not fills
    if given.get("output_size") is not None:
        return False
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(waiting.intersection(operator.tags))


def cost_of(operator: Any, args: Any, kwargs: Any, result: Any) -> Cost | None:
    """None if the device has nothing to do. Each input is read whole, and each output written."""
    name = name_of(operator)
    if name in _FREE or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return None
    arguments = operator_arguments(operator, args, kwargs)
    inputs = []
    outputs = []
    for argument, value, is_written in arguments:
        if is_written:
            outputs.append(value)
        is_only_output = is_written and argument in kwargs  # as with `out=`
        if not (is_only_output or (argument == "self" and name in _BLIND)):
            inputs.append(value)
    loaded = _bytes(inputs)
    stored = _bytes(outputs or result)
    if not loaded + stored:
        return None
    stalls = _stalls(operator, {argument: value for argument, value, _ in arguments})
    return Cost(_operations(name, args), loaded, stored, stalls)
