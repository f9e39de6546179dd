"""The frozen lookup as a torch operator, for `torch.compile` and `torch.export`.

Exported programs name these operators and hold their arguments, so both are a stored format.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import MEAN, PLAN_WIDTH, SQRTN, SUM, Cvm, Frozen, Ids, Patch

from .._base import checks as check
from .._base.batch import SparseBatch
from .._base.constants import constant
from .._base.torch_internals import is_dispatch_intercepted

_SIZE_POWERS = {SUM: 0, MEAN: 1, SQRTN: 0.5}  # A pooling divides by this power of a bag's size.

_OWN_DTYPES = [torch.int64, torch.int16, torch.int64, None, torch.int32]  # None is the vectors'.
_DTYPES = [*_OWN_DTYPES, *_OWN_DTYPES, torch.int8, torch.uint8]
_NUM_OWN = len(_OWN_DTYPES)


@functools.cache
def _plan_tensor(plan: tuple[int, ...], device: torch.device) -> Tensor:
    return constant(plan, torch.int32, device).view(-1, PLAN_WIDTH)


def _output(
    keys: Tensor, offsets: Tensor | None, plan: Sequence[int], shape: Sequence[int]
) -> Tensor:
    slots = len(plan) // PLAN_WIDTH
    batch_size = keys.shape[0] if offsets is None else (offsets.numel() - 1) // slots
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
    """`table` holds a `Frozen`'s tensors and then any `Patch`'s. `shape` is the output's for one
    sample, and `cvm` is empty, or a `Cvm` followed by the thresholds."""
    device = keys.device
    stored, pilots, directory, vectors, counts, *rest = table
    patch = Patch(*rest) if rest else None
    num_tables = directory.shape[0]
    ids = Ids(keys, _plan_tensor(tuple(plan), device), num_tables, offsets, weights, mask)
    out = _output(keys, offsets, plan, shape)
    frozen = Frozen(stored, pilots, directory, vectors, dim, None, patch)
    if not cvm:
        backend_for(device).frozen_pool(frozen, ids, out)
        return out
    kinds = Cvm.__annotations__.values()
    how = Cvm(*(kind(value) for kind, value in zip(kinds, cvm, strict=False)))
    thresholds = constant(tuple(cvm[len(how) :]), torch.float32, device)
    patch = patch and patch._replace(counts=patch.counts.view(torch.float32))
    source = frozen._replace(counts=counts.view(torch.float32), patch=patch)
    backend_for(device).cvm_pool(source, ids, how, thresholds, out)
    return out


def _checked(
    keys: Tensor, offsets: Any, weights: Any, mask: Any, table: Sequence[Tensor], *rest: Any
) -> Tensor:
    """A traced graph no longer runs the modules' checks, so the operator makes its own."""
    device = table[0].device
    dtypes = [dtype or table[3].dtype for dtype in _DTYPES[: len(table)]]
    if [each.dtype for each in table] != dtypes:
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


def _weight_gradients(
    keys: Tensor,
    offsets: Tensor,
    table: Sequence[Tensor],
    dim: int,
    plan: Sequence[int],
    upstream: Tensor,
) -> Tensor:
    """For each id, its vector times its bag's gradient. This stalls a GPU."""
    keys = check.int64s("keys", keys, table[0].device)
    offsets = check.int64s("offsets", offsets, keys.device)
    out = torch.zeros_like(keys, dtype=torch.float32)
    batch_size = upstream.shape[0]
    if not batch_size:
        return out
    edges = offsets[::batch_size].clamp(0, len(keys)).tolist()
    for slot, (start, end) in enumerate(itertools.pairwise(edges)):
        table_id, column, pooling, _ = plan[slot * PLAN_WIDTH : (slot + 1) * PLAN_WIDTH]
        if table_id < 0 or start >= end:
            continue
        own = offsets[slot * batch_size : (slot + 1) * batch_size + 1]
        gradients = upstream[:, column] / own.diff().unsqueeze(1) ** _SIZE_POWERS[pooling]
        positions = torch.arange(start, end, device=keys.device)
        samples = torch.searchsorted(own[1:-1], positions, right=True)
        ids = (keys[start:end].clone(), None, None, None)  # A copy is aligned, as kernels expect.
        vectors = _lookup(*ids, table, dim, (table_id, 0, SUM, 0), (1, dim), ())
        out[start:end] = (vectors[:, 0] * gradients[samples]).sum(1)
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    keys, offsets, _, _, table, ctx.dim, ctx.plan, _, _ = inputs
    ctx.save_for_backward(keys, offsets, *table)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    keys, offsets, *table = ctx.saved_tensors
    arguments = (keys, offsets, table, ctx.dim, ctx.plan, upstream)
    gradients = torch.ops.embkit.frozen_weight_gradients(*arguments)
    return None, None, gradients, None, [None] * len(table), None, None, None, []


def _define(
    name: str, schema: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> None:
    torch.library.define(f"embkit::{name}", f"({schema}) -> Tensor")
    torch.library.impl(f"embkit::{name}", ("cpu", "cuda"), real)
    torch.library.register_fake(f"embkit::{name}", fake)


_LOOKUP = (
    "Tensor keys, Tensor? offsets, Tensor? weights, Tensor? mask, Tensor[] table, int dim, "
    "int[] plan, int[] shape, float[] cvm"
)
# A table with a patch has another layout, and so operators of its own.
for _name in ("frozen_lookup", "patched_lookup"):
    _define(_name, _LOOKUP, _checked, _fake)
    # Having a backward slows every call of an operator, so weights that learn get a second one.
    _define(f"{_name}_with_backward", _LOOKUP, _checked, _fake)
    torch.library.register_autograd(
        f"embkit::{_name}_with_backward", _backward, setup_context=_remember
    )
_define(
    "frozen_weight_gradients",
    "Tensor keys, Tensor offsets, Tensor[] table, int dim, int[] plan, Tensor upstream",
    _weight_gradients,
    lambda keys, *_: torch.empty_like(keys, dtype=torch.float32),
)


def frozen_lookup(*arguments: Any) -> Tensor:
    """`_lookup`, through the dispatcher only when that is needed: it costs microseconds."""
    weights = arguments[2]
    name = "frozen_lookup" if len(arguments[4]) == _NUM_OWN else "patched_lookup"
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        return getattr(torch.ops.embkit, f"{name}_with_backward")(*arguments)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_dispatch_intercepted():
        return getattr(torch.ops.embkit, name)(*arguments)
    return _lookup(*arguments)
