"""Data shared among ranks: by `fit`, and by shuffling across them."""

import contextlib
import io
import warnings

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.distributed.ranks import TOLERANCE, place
from tests.training.helpers import batch_of, plain_optimizers, small_model


def clicks():
    return ek.datasets.synthetic(610, num_slots=3, num_dense=2, ids_per_slot=40).split(0.82)


def test_fit_and_evaluate_share_the_data(rank_device):
    _, ranks = place()
    train, valid = clicks()
    results = []
    for sharded in (False, True):
        torch.manual_seed(0)
        model = ek.models.DCNv2(train.slots, 4, num_dense=2, device=rank_device)
        model, size = (ek.shard(model), 60 // ranks) if sharded else (model, 60 // ranks * ranks)
        options = {"valid": valid, "epochs": 2, "batch_size": size, "progress": False}
        optimizers = [ek.optim.SGD(model), torch.optim.SGD(model.parameters(), 0.1)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "an unsharded")
            results.append(ek.fit(model, train, optimizers=optimizers, **options))
    assert results[1] == [pytest.approx(epoch, abs=1e-3) for epoch in results[0]]


def test_data_that_differs_by_rank_must_be_shuffled_across_them(rank_device):
    rank, ranks = place()
    train, _ = clicks()
    model = ek.shard(ek.models.DCNv2(train.slots, 4, num_dense=2, device=rank_device))
    own = train.split(0.1 + rank / 100)[0]
    if ranks > 1:
        with pytest.raises(ValueError, match="different data"):
            ek.fit(model, own)
    ek.fit(model, own.shuffle_across_ranks(), batch_size=16, progress=False)
    samples = ek.evaluate(model, own.shuffle_across_ranks())["samples"]
    assert samples == sum(round(500 * (0.1 + r / 100)) for r in range(ranks))


@pytest.mark.parametrize("difference", ["ids", "length"])
def test_data_in_passes_that_differs_by_rank_is_refused(rank_device, difference):
    rank, ranks = place()
    first, last = (rank, 20 + rank) if difference == "ids" else (0, 20 + rank)
    text = "y,id\n" + "".join(f"{i % 2},{i}\n" for i in range(first, last))
    data = ek.read(io.StringIO(text), label="y", sparse=["id"], pass_size=10)
    model = ek.shard(ek.models.DCNv2(["id"], 4, device=rank_device))
    refused = pytest.raises(ValueError, match="different data")
    with refused if ranks > 1 else contextlib.nullcontext():
        ek.fit(model, data, progress=False)
    assert model.bag.num_keys() == (0 if ranks > 1 else 20)


def test_a_pass_is_shuffled_across_ranks(rank_device):
    rank, ranks = place()

    def samples_of(source):
        numbers = range(100 * source, 100 * source + 40 * (source != 1))
        return [([n % 9] * (n % 7 > 0), [n] * (n % 3), float(n)) for n in numbers]

    users, items, dense = zip(*samples_of(rank), strict=True) if rank != 1 else ((), (), ())
    sparse = ek.SparseBatch.from_lists({"item": items, "user": users})
    data = ek.Dataset(ek.Batch(sparse, torch.tensor(dense).view(-1, 1)))
    for by in (None, "user"):
        found, steps = [], 0
        for batch in data.shuffle_across_ranks(by).batches(7, shuffle=True, device=rank_device):
            size, steps = batch.sparse.batch_size, steps + 1
            bags = [
                bag.tolist()
                for bag in batch.sparse.keys.split(batch.sparse.offsets.diff().tolist())
            ]
            found += zip(bags[size:], bags[:size], batch.dense.flatten().tolist(), strict=True)
            assert size <= 7
        distributed.all_gather_object(everyone := [None] * ranks, (steps, found))
        assert {each for each, _ in everyone} == {steps}
        expected = [sample for source in range(ranks) for sample in samples_of(source)]
        assert sorted(sample for _, part in everyone for sample in part) == sorted(expected)
        if by:
            assert all(reference.owner(user[0], ranks) == rank for user, *_ in found if user)
        else:
            assert len(found) == pytest.approx(len(expected) / ranks, abs=ranks)


def test_ranks_with_different_schemas_cannot_shuffle(rank_device):
    rank, ranks = place()
    own = ek.read(io.StringIO(f"click,user,price\n1,a,0.5\n0,b,{rank}.25\n"), label="click")
    with (
        pytest.raises(ValueError, match="different schemas")
        if ranks > 1
        else contextlib.nullcontext()
    ):
        own.shuffle_across_ranks()


@pytest.mark.parametrize(("num_labels", "task"), [(2, "binary"), (1, "regression")])
@pytest.mark.parametrize("own_batches", [False, True])
def test_a_weight_stands_for_that_many_copies(rank_device, num_labels, task, own_batches):
    rank, ranks = place()
    batch = batch_of(30, num_labels, task)
    weights = 1 + (torch.arange(30) < 9)  # The first rank gets the heavy ones.
    weighted = ek.Dataset(batch.annotated(sample_weight=weights))
    copies = ek.Dataset(batch)[torch.arange(30).repeat_interleave(weights)]
    if own_batches:  # The last rank has none at all.
        weighted = [weighted[rank :: max(ranks - 1, 1)].to_batch()][: rank < max(ranks - 1, 1)]
    counters = ["show", "click", "conversion"][: 1 + num_labels * (task == "binary")]
    whole, sharded = (small_model(num_labels, counters=counters, device=rank_device) for _ in "ab")
    ek.shard(sharded)
    histories = []
    for model, data in [(whole, copies), (sharded, weighted)]:
        options = {"optimizers": plain_optimizers(model), "epochs": 3, "progress": False}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "an unsharded")
            histories.append(ek.fit(model, data, valid=data, **options))
    for expected, found in zip(*histories, strict=True):
        assert found | {"valid_samples": 39} == pytest.approx(expected, rel=1e-4)
    keys = torch.arange(6, device=rank_device)
    assert_close(sharded.bag.table("a").counts(keys), whole.bag.table("a").counts(keys))
    own = copies[: 7 * rank]
    assert_close(ek.predict(sharded, own, batch_size=3), ek.predict(whole, own), **TOLERANCE)
