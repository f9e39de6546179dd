"""Splits and batches."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.simulated import is_simulated


def test_batches_and_splits_keep_each_sample_whole():
    sparse = reference.random_batch(random.Random(0), ["a", "b"], 53, range(99))
    sparse.weights = sparse.keys.float()
    data = ek.Dataset(ek.Batch(sparse, torch.arange(53.0)[:, None], torch.arange(53) % 2))
    parts, expected, seen = (
        data.split(0.5, 0.3, shuffle=True, seed=1),
        reference.bags_of(sparse),
        [],
    )
    assert [len(part) for part in parts] == [26, 16, 11]
    for batch in (batch for part in parts for batch in part.batches(7, shuffle=True, seed=2)):
        numbers = batch.dense[:, 0].long().tolist()
        assert reference.bags_of(batch.sparse) == [expected[number] for number in numbers]
        assert batch.labels.tolist() == [number % 2 for number in numbers]
        assert torch.equal(batch.sparse.weights, batch.sparse.keys.float())
        seen += numbers
    assert seen != sorted(seen) == list(range(53))
    assert [len(part) for part in data.split(0, 1)] == [0, 53]


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1030, [256] * 4 + [3, 3]), (1026, [256, 256, 130, 128, 128, 128]), (1, [1, 0])],
)
def test_the_worked_batch_sizes(size, expected):
    data = ek.datasets.synthetic(size, num_slots=1)
    ranks = [data.batches(256, rank=rank, world_size=2) for rank in range(2)]
    assert [len(batch.labels) for turn in zip(*ranks, strict=True) for batch in turn] == expected


def test_batches_reach_a_device_as_a_blocking_copy_would(device):
    data = ek.datasets.synthetic(5000 if is_simulated(device) else 50_000)
    for moved, plain in zip(
        data.batches(999, True, 0, device=device),
        data.batches(999, True, 0),
        strict=True,
    ):
        assert_close(
            [moved.sparse.keys.cpu(), moved.dense.cpu()],
            [plain.sparse.keys, plain.dense],
            rtol=0,
            atol=0,
        )


def test_a_label_that_is_not_0_or_1_is_refused():
    sparse = ek.SparseBatch.from_lists({"a": range(8)})
    with pytest.raises(ValueError, match=r"labels holds 3\.0"):
        ek.Dataset(ek.Batch(sparse, None, torch.full((8,), 3)))


def test_a_dense_nan_is_refused():
    sparse = ek.SparseBatch.from_lists({"a": range(8)})
    with pytest.raises(ValueError, match="NaN"):
        ek.Dataset(ek.Batch(sparse, torch.full((8, 1), math.nan)))
