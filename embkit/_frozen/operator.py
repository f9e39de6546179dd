"""The frozen lookup as a torch operator, for `torch.compile` and `torch.export`.

Exported programs name this operator and hold its arguments, so both are a stored format.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import PLAN_WIDTH, Cvm, Frozen, Ids

from .._base import checks as check
from .._base.batch import SparseBatch
from .._base.constants import constant
from .._base.torch_internals import is_dispatch_intercepted


@functools.cache
def _plan_tensor(plan: tuple[int, ...], device: torch.device) -> Tensor:
    return constant(plan, torch.int32, device).view(-1, PLAN_WIDTH)


def _output(
    keys: Tensor, offsets: Tensor | None, plan: Sequence[int], shape: Sequence[int]
) -> Tensor:
    slots = len(plan) // PLAN_WIDTH
    batch_size = keys.shape[0] if offsets is None else (offsets.shape[0] - 1) // slots
    return keys.new_empty(batch_size, shape[0], shape[1], dtype=torch.float32)


def _lookup(
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    table: Sequence[Tensor],
    dim: int,
    plan: Sequence[int],
    shape: Sequence[int],
    cvm: Sequence[float],
) -> Tensor:
    """`table` holds a `Frozen`'s tensors, `shape` is the output's for one sample, and `cvm` is
    empty, or a `Cvm` followed by the thresholds."""
    device = keys.device
    stored, pilots, directory, vectors, counts = table
    num_tables = directory.shape[0]
    ids = Ids(keys, _plan_tensor(tuple(plan), device), num_tables, offsets, weights, mask)
    out = _output(keys, offsets, plan, shape)
    frozen = Frozen(stored, pilots, directory, vectors, dim)
    if not cvm:
        backend_for(device).frozen_pool(frozen, ids, out)
        return out
    kinds = Cvm.__annotations__.values()
    how = Cvm(*(kind(value) for kind, value in zip(kinds, cvm, strict=False)))
    thresholds = constant(tuple(cvm[len(how) :]), torch.float32, device)
    source = frozen._replace(counts=counts.view(torch.float32))
    backend_for(device).cvm_pool(source, ids, how, thresholds, out)
    return out


def _checked(
    keys: Tensor, offsets: Any, weights: Any, mask: Any, table: Sequence[Tensor], *rest: Any
) -> Tensor:
    """A traced graph no longer runs the modules' checks, so the operator makes its own."""
    device = table[0].device
    if [table[i].dtype for i in (0, 1, 2, 4)] != [
        torch.int64,
        torch.int16,
        torch.int64,
        torch.int32,
    ]:
        raise TypeError("the integer buffers of a frozen table were cast to another dtype")
    keys, mask = check.keys_and_mask(keys, mask, device)
    if offsets is not None:
        slots = ("",) * (len(rest[1]) // PLAN_WIDTH)
        keys, offsets, weights = SparseBatch._trusted(slots, keys, offsets, weights)._tensors(
            device
        )
    return _lookup(keys, offsets, weights, mask, table, *rest)


def _fake(keys: Tensor, offsets: Tensor | None, *rest: Any) -> Tensor:
    return _output(keys, offsets, rest[4], rest[5])


torch.library.define(
    "embkit::frozen_lookup",
    "(Tensor keys, Tensor? offsets, Tensor? weights, Tensor? mask, Tensor[] table, int dim, "
    "int[] plan, int[] shape, float[] cvm) -> Tensor",
)
torch.library.impl("embkit::frozen_lookup", ("cpu", "cuda"), _checked)
torch.library.register_fake("embkit::frozen_lookup", _fake)


def frozen_lookup(*arguments: Any) -> Tensor:
    """`_lookup`, through the dispatcher only when it is being traced: that costs microseconds."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_dispatch_intercepted():
        return torch.ops.embkit.frozen_lookup(*arguments)
    return _lookup(*arguments)
