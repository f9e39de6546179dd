"""Hot rows and long bags, which a GPU shares among programs, against plain indexing."""

import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.simulated import is_simulated

pytest.importorskip("triton")
from embkit_kernels.gpu import grouping, pooling, runtime


@pytest.fixture
def scale(gpu, monkeypatch):
    """How many times larger than the smallest telling case to go. The limits shrink to match."""
    if not is_simulated(gpu):
        return 128
    monkeypatch.setattr(pooling, "SPAN", 16)
    monkeypatch.setattr(pooling, "SPANS_FROM", 32)
    monkeypatch.setattr(grouping, "PIECE", 48)
    monkeypatch.setattr(grouping, "MOST_PIECES", 5)
    monkeypatch.setattr(runtime, "MOST_PROGRAMS", 2)
    return 1


@pytest.mark.parametrize(("dim", "fused"), [(3, True), (16, False), (130, True)])
def test_every_id_of_a_hot_row_counts_once(gpu, scale, dim, fused):
    rng = random.Random(dim)
    counts = [1, 2, 31, 32, 33, 48 * scale, 48 * scale + 1, 300 * scale] + [1] * 20
    keys = [key for key, count in enumerate(counts) for _ in range(count)]
    rng.shuffle(keys)
    keys = torch.tensor(keys)
    table = ek.HashEmbedding(dim, init=0, device=gpu)
    optimizer, expected = ek.optim.SGD(table, 1.0, fused=fused), torch.zeros(len(counts), dim)
    for some in (keys, keys[:40]):  # The second step finds the first one's scratch memory.
        upstream = torch.randint(-9, 10, (len(some), dim)).float()  # Whole, so sums are exact.
        table(some.to(gpu)).backward(upstream.to(gpu))
        optimizer.step()
        expected.index_add_(0, some, -upstream)
    assert torch.equal(table.get(torch.arange(len(counts), device=gpu)).cpu(), expected)


@pytest.mark.parametrize("lengths", [[0, 1] * 30 + [80, 17, 64, 3, 131], [300, 16, 0, 130]])
def test_long_bags_are_summed_whole_wherever_spans_fall(gpu, scale, lengths):
    rng, vocabulary = random.Random(0), reference.vocabulary(30)
    lengths = [length * scale if length > 3 else length for length in lengths]
    lengths = [5] * len(lengths) + lengths  # An ignored slot comes first.
    keys = torch.tensor(rng.choices(vocabulary, k=sum(lengths)))
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    batch = ek.SparseBatch(["x", "a"], keys, offsets, torch.rand(len(keys)))
    bag = ek.HashEmbeddingBag(["a"], 4, seed=0, pooling="mean", device=gpu)
    expected = reference.DenseBag(["a"], 4, vocabulary, 0, "mean")(batch)
    batch = batch.to(gpu)
    for out in (bag(batch), bag.eval()(batch), ek.freeze(bag)(batch)):
        assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-7)


def test_a_failed_launch_leaves_no_count_behind(gpu, monkeypatch):
    table, keys = ek.HashEmbedding(1, init=0, device=gpu), torch.tensor([1, 1, 2], device=gpu)
    optimizer = ek.optim.SGD(table, 1.0, fused=True)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr(grouping, "_allot_kernel", None)
        table(keys).sum().backward()
    table(keys).sum().backward()
    optimizer.step()
    assert table.get(keys).view(-1).tolist() == [-2, -2, -1]


def test_a_deterministic_sum_does_not_depend_on_the_order_of_programs(interpreter):
    from tests.kernels.tracer import traced

    keys, upstream = torch.randint(6, (200,)) ** 2 // 4, torch.randn(200, 3)

    def gradients():
        table = ek.HashEmbedding(3, seed=0)
        (handle,) = ek.optim.SGD(table).param_groups[0]["params"]
        table(keys).backward(upstream)
        return handle.grad

    try:
        with traced():  # It shuffles them.
            assert not torch.equal(gradients(), gradients())
            torch.use_deterministic_algorithms(True)
            assert torch.equal(gradients(), gradients())
    finally:
        torch.use_deterministic_algorithms(False)
