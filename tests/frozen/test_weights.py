"""The gradient of ids' weights, over a frozen table."""

import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.frozen.test_freeze import KEYS, OPTIONS, SLOTS, as_stored


def frozen_and_reference(device, dtype):
    bag = ek.HashEmbeddingBag(SLOTS, 5, device=device, **OPTIONS)
    bag(ek.SparseBatch.from_lists({slot: [KEYS[::2]] for slot in SLOTS}).to(device))
    dense = reference.DenseBag(SLOTS, 5, KEYS, **OPTIONS).requires_grad_(False)
    for table in dense.parameters():
        table.copy_(as_stored(table, dtype))[1::2] = 0
    return ek.freeze(bag, dtype), dense


def gradient(module, batch, device="cpu"):
    """Within a larger loss, which would hide a part that was missing."""
    batch = batch.to(device)
    weights = batch.weights.clone().requires_grad_()
    out = module(ek.SparseBatch(batch.slots, batch.keys, batch.offsets, weights))
    (out.sin().sum() + weights.square().sum()).backward()
    return weights.grad.cpu()


BATCH = reference.random_batch(random.Random(0), ["c", "x", "b", "a"], 9, KEYS, 4, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_weights_get_their_gradient(device, dtype):
    frozen, dense = frozen_and_reference(device, dtype)
    assert_close(gradient(frozen, BATCH, device), gradient(dense, BATCH), rtol=1e-5, atol=1e-5)


def test_weights_get_their_gradient_in_a_compiled_graph():
    frozen, dense = frozen_and_reference("cpu", torch.float32)
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert_close(gradient(compiled, BATCH), gradient(dense, BATCH), rtol=1e-5, atol=1e-5)


def test_a_batch_of_no_samples_has_an_empty_gradient():
    frozen, _ = frozen_and_reference("cpu", torch.float32)
    nothing = torch.zeros(1, dtype=torch.int64)
    assert gradient(frozen, ek.SparseBatch(SLOTS, nothing[:0], nothing, torch.ones(0))).shape == (
        0,
    )
