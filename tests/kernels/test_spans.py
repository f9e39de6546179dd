"""Lookups whose chunks reach over many slots, against plain indexing."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import embkit as ek

SLOTS = [f"s{number}" for number in range(150)]  # More than one chunk takes.
KEYS, DIM = 60, 5
POWERS = {"sum": 0, "mean": 1, "sqrtn": 0.5}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """The same tables as they train, frozen, and refreshed; each one's rows by key; and poolings.

    Every table has the same few keys, so reading a neighbour's would show. Some tables are empty.
    """
    rng = random.Random(0)
    torch.manual_seed(0)
    pooling = {slot: rng.choice(list(POWERS)) for slot in SLOTS}
    bag = ek.HashEmbeddingBag(SLOTS, DIM, pooling=pooling, init=0)
    rows = {slot: torch.zeros(KEYS, DIM) for slot in SLOTS}

    def set_some(slot, count):
        keys = torch.randperm(KEYS)[:count]
        rows[slot][keys] = torch.randn(count, DIM)
        bag.table(slot).set(keys, rows[slot][keys])

    for slot in rng.sample(SLOTS, 130):
        set_some(slot, 50)
    folder = tmp_path_factory.mktemp("saves")
    ek.save(folder, bag)
    before = ek.freeze(bag)
    for slot in rng.sample(SLOTS, 40):
        set_some(slot, 2)
        erased = rng.randrange(KEYS)
        bag.table(slot).erase(torch.tensor([erased]))
        rows[slot][erased] = 0
    ek.save_delta(folder, bag)
    refreshed = ek.refresh(before, folder)
    assert refreshed._store.raw.patch is not None
    return [bag.eval(), ek.freeze(bag), refreshed], rows, pooling


def random_batch(rng):
    """Slots of very different sizes in any order, perhaps with some that the bag ignores."""
    slots = SLOTS + [f"ignored{number}" for number in range(rng.choice([0, 10]))]
    rng.shuffle(slots)
    size = rng.choice([1, 2, 16, 64, 2100])
    choices = rng.sample([(0, 0), (0, 1), (1, 1), (1, 1), (0, 4)], 2)
    ranges = [rng.choice(choices) for _ in slots]
    lengths = torch.stack([torch.randint(least, most + 1, (size,)) for least, most in ranges])
    for slot in rng.sample(range(len(slots)), rng.choice([0, 3])):
        lengths[slot, rng.randrange(size)] += rng.choice([2040, 2048, 5000])
    for slot in rng.sample(range(len(slots)), 20):  # Few ids, even if there are many bags.
        lengths[slot] *= torch.rand(size) < 0.05
    keys = torch.randint(KEYS, (int(lengths.sum()),))
    weights = torch.randn(len(keys)) if rng.random() < 0.25 else None
    offsets = torch.nn.functional.pad(lengths.view(-1).cumsum(0), (1, 0))
    return ek.SparseBatch(slots, keys, offsets, weights)


def expected_output(batch, rows, pooling):
    out = torch.zeros(batch.batch_size, len(SLOTS), DIM, dtype=torch.float64)
    for column, slot in enumerate(SLOTS):
        keys, starts, *weights = batch[slot]
        sizes = starts.diff(append=torch.tensor([len(keys)]))
        vectors = rows[slot][keys].double() * (weights[0][:, None] if weights else 1)
        out[:, column].index_add_(0, torch.repeat_interleave(sizes), vectors)
        out[:, column] /= sizes.clamp(min=1)[:, None] ** POWERS[pooling[slot]]
    return out.float()


def compare(tables, seed):
    modules, rows, pooling = tables
    torch.manual_seed(seed)
    batch = random_batch(random.Random(seed))
    expected = expected_output(batch, rows, pooling)
    for module in modules:
        assert_close(module(batch), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_each_slot_reads_its_own_table(tables, seed):
    compare(tables, seed)


@pytest.mark.parametrize("seed", range(20, 24))
def test_a_task_may_start_or_end_inside_a_slot(tables, seed, many_tasks):
    compare(tables, seed)


@pytest.mark.parametrize("seed", range(6))
def test_a_training_lookup_pools_the_rows_that_it_has_found(tables, seed):
    (bag, *_), rows, pooling = tables
    torch.manual_seed(seed)
    batch = random_batch(random.Random(seed))
    out = copy.deepcopy(bag).train()(batch)  # New keys start at zero.
    assert out.requires_grad
    assert_close(out, expected_output(batch, rows, pooling), rtol=1e-4, atol=1e-3)


@pytest.fixture(scope="module")
def tables_of_ones():
    bag = ek.HashEmbeddingBag(SLOTS, DIM)
    for slot in SLOTS:
        bag.table(slot).set(torch.arange(KEYS), torch.ones(KEYS, DIM))
    return bag.eval(), ek.freeze(bag)


@pytest.mark.parametrize("seed", range(12))
def test_bad_offsets_read_only_stored_rows(tables_of_ones, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    good = random_batch(rng)
    count = len(good.keys)
    offsets = good.offsets.clone()
    for _ in range(rng.choice([1, 10, 300])):
        place = rng.randrange(len(good.slots) + 1) * good.batch_size - rng.choice([0, 0, 1])
        offsets[place] = rng.choice([-(2**63), -1, 0, rng.randint(0, count), count + 1, 2**63 - 1])
    parts = [good.keys, offsets] + ([] if good.weights is None else [torch.ones(count)])
    bad = pytree.tree_unflatten(parts, pytree.tree_structure(good))
    for module in tables_of_ones:
        out = module(bad)
        assert torch.equal(out, out[..., :1].round().clamp(0, count).expand_as(out))
