"""A walk through every Triton kernel by the public interface, and a record of its launches."""

import contextlib
import random

import torch

import embkit as ek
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


def visit(dim, dtype, optimizer, max_ids):
    rng, keys = random.Random(dim), reference.vocabulary(20) + reference.colliding_keys()[:14]
    options = {"shared": {"c": "a"}, "pooling": {"b": "mean"}, "dtype": dtype, "capacity": 0}
    bag = ek.HashEmbeddingBag(["a", "b", "c"], dim, **options)
    step, table = optimizer(bag), bag.table("a")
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
