"""A walk through every Triton kernel by the public interface, and a record of its launches."""

import contextlib
import random
import tempfile
from functools import partial

import pytest
import torch

import embkit as ek
from embkit._distributed.exchange import AllToAllShards
from embkit_kernels.layout import BY_RANGE
from tests import reference

F32, F16, BF16, F64 = torch.float32, torch.float16, torch.bfloat16, torch.float64
STOPS = [
    (16, F32, ek.optim.RowwiseAdagrad, 1),
    (16, F32, ek.optim.Adagrad, 12),
    (128, F32, ek.optim.SGD, 70),
    (128, BF16, ek.optim.Adam, 3),
    (1, F32, ek.optim.Adam, 70),
    (11, F16, ek.optim.RowwiseAdagrad, 3),
    (24, F64, ek.optim.Adagrad, 1),
    (301, F32, ek.optim.RowwiseAdagrad, 3),
]


def patched(bag, dtype):
    """A frozen copy, refreshed with some erased keys and a new one."""
    with tempfile.TemporaryDirectory() as folder:
        ek.save(folder, bag)
        frozen, table = ek.freeze(bag, dtype), bag.table("a")
        table.erase(table.keys()[:2])
        table.set(torch.tensor([3]), torch.ones(1, bag.dim))
        ek.save_delta(folder, bag)
        return ek.refresh(frozen, folder)


def visit(dim, dtype, optimizer, max_ids):
    rng, keys = random.Random(dim), reference.vocabulary(20) + reference.colliding_keys()[:14]
    options = {"shared": {"c": "a"}, "pooling": {"b": "mean"}, "dtype": dtype, "capacity": 0}
    bag = ek.HashEmbeddingBag(["a", "b", "c"], dim, **options)
    step, table = optimizer(bag, fused=True), bag.table("a")
    for weighted in (False, True):
        batch = reference.random_batch(
            rng, ["a", "b", "x", "c"], 40 // max_ids + 1, keys, max_ids, weighted
        )
        if weighted:
            batch.weights.requires_grad_()
        (bag(batch).sum() + bag.sequence(batch, "c", 3)[0].sum()).backward()
        step.step()
        with torch.no_grad():
            bag(batch), table(batch.keys), bag.sequence(batch, "c", 3)
        table.erase(batch.keys[:9])
    table(torch.tensor(keys[:1] * 70 + keys)).sum().backward()
    step.step()
    table.set(batch.keys, table.get(batch.keys))
    frozen = ek.freeze(bag, torch.int8 if max_ids > 3 or dim == 11 else None)
    frozen(batch), frozen.sequence(batch, "c", 3), frozen.table("a").contains(batch.keys)
    if dim == 16:
        refreshed = patched(bag, frozen.dtype)
        refreshed(batch), refreshed.table("a").contains(batch.keys)


FILTERS = {"need_filter": True, "embed_threshold_filter": True, "embed_threshold": 0.01}
POSITIONS = {"embedx_concate_size": 3, "embedx_concate_filter": True, "fill_zero": False}
COUNTING_STOPS = [
    (9, 1, F32, {"need_filter": True}),
    (16, 2, F32, {"cvm_offset": 3, "show_filter": True, "need_filter": True} | POSITIONS),
    (
        3,
        3,
        BF16,
        {"clk_filter": True, "rounding": "nearest", "overflow": "add"} | FILTERS | POSITIONS,
    ),
    (130, 1, F16, {"use_cvm": False, "embed_thres_size": 2} | FILTERS),
]


def visit_with_counters(dim, share, dtype, options):
    rows, counters = ek.CTRRows(share=share, embedx_threshold=2), options.get("cvm_offset", 2)
    bag = ek.HashEmbeddingBag(["a", "b"], dim, cvm=ek.CVM(**options), rows=rows, dtype=dtype)
    step, batch = (
        ek.optim.CTRAdagrad(bag),
        reference.random_batch(random.Random(0), ["a", "x", "b"], 5, range(9), 6),
    )
    labels = dict.fromkeys(["clicks", "conversions"][: counters - 1], torch.ones(5))
    for _ in range(2):
        bag(batch, **labels).sum().backward()
        step.step()
    ek.freeze(bag, torch.int8 if dim > 9 else None)(batch)
    if dim == 16:
        patched(bag, None)(batch)
    matrix = torch.rand(len(batch.keys), counters + dim).mul(3).requires_grad_()
    counts = torch.ones(5, counters)
    ek.ops.fused_seqpool_cvm(matrix, batch.offsets, 5, cvm=counts, **options).sum().backward()
    history, ads = torch.rand(2, 2, 3, 7, dim, requires_grad=True), torch.rand(2, 2, 2, dim)
    ek.ops.fused_seq_tensor(history, ads, 2, 7, 3, dim, 2, dim % 2)[0].sum().backward()


def visit_sharded(rule):
    bag = ek.HashEmbeddingBag(["a", "b", "c"], 16, shared={"c": "a"}, cvm=ek.CVM())
    bag._store.shards = AllToAllShards(
        None, rule, (0, 9) if rule == BY_RANGE else ()
    )  # of one rank
    step, keys = ek.optim.SGD(bag), reference.vocabulary(9) + reference.colliding_keys()[:14]
    batch = reference.random_batch(random.Random(0), ["a", "x", "b", "c"], 15, keys)
    (bag(batch, clicks=torch.ones(15)).sum() + bag.sequence(batch, "c", 3)[0].sum()).backward()
    step.step()
    bag.table("a").get(batch.keys)


def visit_with_policies(admit, sharded):
    bag = ek.HashEmbeddingBag(["a", "b"], 4, admit=admit, evict=ek.LRU(10))
    bag._store.shards = AllToAllShards(None, 0) if sharded else None
    step, rng = ek.optim.SGD(bag), random.Random(0)
    for _ in range(2):
        batch = reference.random_batch(rng, ["a", "x", "b"], 15, range(30))
        (bag(batch).sum() + bag.sequence(batch, "b", 3)[0].sum()).backward()
        step.step()
    bag.compact()


def visit_widest(optimizer):
    table = ek.HashEmbedding(4095, dtype=BF16)
    step = optimizer(table, fused=True)
    table(torch.tensor([1, 2, 1])).sum().backward()
    step.step()


def visit_long_and_hot(dim, optimizer):
    """Long bags and hot rows, at sizes that make a large batch of a small one."""
    from embkit_kernels.gpu import grouping, pooling, runtime

    rng = random.Random(0)
    bags = [rng.choices([1, 2, 3, 4], [70, 20, 9, 1], k=size) for size in (700, 0, 3, 150)]
    bag = ek.HashEmbeddingBag(["a", "b"], dim, counters=["show"])
    step = optimizer(bag, fused=True, capturable=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "SPANS_FROM", 512)
        patch.setattr(grouping, "PIECE", 48)
        patch.setattr(grouping, "MOST_PIECES", 8)
        patch.setattr(runtime, "MOST_PROGRAMS", 3)
        batch = ek.SparseBatch.from_lists({"a": bags, "b": [[5], [], [6], []]})
        bag(batch).sum().backward()
        step.step()
        bag.eval()(batch), ek.freeze(bag)(batch)
        if bag.dim == 16:
            patched(bag, None)(batch)


VISITS = {f"{stop[0]}-{stop[2].__name__}": partial(visit, *stop) for stop in STOPS} | {
    f"{stop[0]}-counters": partial(visit_with_counters, *stop) for stop in COUNTING_STOPS
}
VISITS |= {f"sharded-{rule}": partial(visit_sharded, rule) for rule in range(3)}
VISITS["hot-16"] = partial(visit_long_and_hot, 16, ek.optim.Adam)
VISITS["hot-3"] = partial(visit_long_and_hot, 3, ek.optim.CTRAdagrad)
VISITS["widest"] = partial(visit_widest, ek.optim.Adam)
VISITS["exact"] = partial(visit_with_policies, ek.MinCount(2), False)
VISITS["sketch"] = partial(visit_with_policies, ek.MinCount(2, 4096), True)


@contextlib.contextmanager
def around_launches(wrapper):
    """Call `wrapper(run, kernel, arguments, options)` in place of each interpreted launch."""
    from triton.runtime.interpreter import InterpretedFunction

    original = InterpretedFunction.run

    def patched(kernel, *arguments, grid, warmup, **options):
        def run():
            return original(kernel, *arguments, grid=grid, warmup=warmup, **options)

        return wrapper(run, kernel, arguments, options)

    InterpretedFunction.run = patched
    try:
        yield
    finally:
        InterpretedFunction.run = original
