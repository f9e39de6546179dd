"""Steps that the CPU cuts into runs and merges again, against plain indexing in float64."""

import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek

BAGS = 300
POWERS = {"sum": 0, "mean": 1, "sqrtn": 0.5}


def random_lengths(rng):
    """One slot's bags: of one id at most or of many, and perhaps one that spans several runs."""
    least, most = rng.choice([(0, 0), (0, 1), (1, 1), (0, 5), (0, 100)])
    lengths = [rng.randint(least, most) for _ in range(BAGS)]
    lengths[rng.randrange(BAGS)] += rng.choice([0, 0, 20_000])
    return lengths


def random_step(seed):
    """A bag's options, a batch that has an extra slot, a gradient, and each table's sums."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    slots, dim, vocabulary = list("abcd"), rng.choice([3, 16, 64]), rng.choice([40, 30_000])
    shared = rng.choice([{}, {"c": "a"}, {"b": "a", "d": "a"}])
    pooling = {slot: rng.choice(list(POWERS)) for slot in slots}
    order = rng.sample([*slots, "ignored"], 5)
    lengths = torch.tensor([random_lengths(rng) for _ in order])
    keys = (torch.rand(int(lengths.sum())) ** 3 * vocabulary).long()
    weights = torch.randn(len(keys)) if rng.random() < 0.4 else None
    offsets = torch.nn.functional.pad(lengths.view(-1).cumsum(0), (1, 0))
    batch, upstream = ek.SparseBatch(order, keys, offsets, weights), torch.randn(BAGS, 4, dim)

    sums = {slot: torch.zeros(vocabulary, dim).double() for slot in slots if slot not in shared}
    for column, slot in enumerate(slots):
        own_keys, _, *own_weights = batch[slot]
        sizes = lengths[order.index(slot)]
        samples = torch.repeat_interleave(sizes)
        factors = sizes[samples].double() ** -POWERS[pooling[slot]]
        factors *= own_weights[0] if own_weights else 1
        per_id = upstream[samples, column] * factors[:, None]
        sums[shared.get(slot, slot)].index_add_(0, own_keys, per_id)
    return {"slots": slots, "dim": dim, "shared": shared, "pooling": pooling}, batch, upstream, sums


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_is_right_whatever_the_threads_and_the_lookups_between(seed, fused, set_threads):
    options, batch, upstream, sums = random_step(seed)
    other = random_step(seed + 100)[1]
    results = []
    for threads, intrusion in [(1, None), (2, None), (2, "backward"), (1, "step")]:
        set_threads(threads)
        bag = ek.HashEmbeddingBag(**options, init=0)
        optimizer = ek.optim.Adagrad(bag, 1.0, initial_accumulator_value=100.0, fused=fused)
        out = bag(batch)
        if intrusion == "backward":  # This takes the memory that holds the first one's numbers.
            bag(other)
        out.backward(upstream)
        if intrusion == "step":
            bag(other)
        optimizer.step()
        results.append({name: bag.table(name).get(torch.arange(len(sums["a"]))) for name in sums})

    # Adagrad is not linear, so a row that was updated once for each run would differ.
    expected = {name: (-each / (100 + each**2).sqrt()).float() for name, each in sums.items()}
    assert_close(results[0], expected, rtol=1e-3, atol=2e-4)
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_is_right_whichever_of_many_tasks_comes_first(seed, fused, many_tasks):
    options, batch, upstream, sums = random_step(seed)
    bag = ek.HashEmbeddingBag(**options, init=0)
    optimizer = ek.optim.Adagrad(bag, 1.0, initial_accumulator_value=100.0, fused=fused)
    bag(batch).backward(upstream)
    optimizer.step()
    for name, each in sums.items():
        result = bag.table(name).get(torch.arange(len(each)))
        assert_close(result, (-each / (100 + each**2).sqrt()).float(), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("num_slots", [2, 4, 8, 9, 15, 22])
def test_many_tasks_take_each_one_hot_slot_once(num_slots, many_tasks):
    keys = {f"s{slot}": torch.randint(50, (BAGS,)) for slot in range(num_slots)}
    upstream = torch.randint(-9, 10, (BAGS, num_slots, 5)).float()  # Whole, so sums are exact.
    bag = ek.HashEmbeddingBag(list(keys), 5, init=0)
    optimizer = ek.optim.SGD(bag, 1.0, fused=True)
    for _ in range(3):
        bag(ek.SparseBatch.from_tensors(keys)).backward(upstream)
        optimizer.step()
    for column, slot in enumerate(keys):
        expected = torch.zeros(50, 5).index_add_(0, keys[slot], -3 * upstream[:, column])
        assert torch.equal(bag.table(slot).get(torch.arange(50)), expected)


@pytest.mark.parametrize("count", [50, 30_000])
@pytest.mark.parametrize("fused", [False, True])
def test_a_masked_lookup_serves_two_steps(count, fused):
    keys, mask = torch.randint(count // 3, (count,)), torch.rand(count) < 0.7
    mask[-20:] = True
    keys[-20:] = torch.arange(count - 20, count)  # So the run's last numbers come after any mask.
    upstream = torch.randint(-9, 10, (count, 2)).float()  # Whole, so sums are exact.
    table = ek.HashEmbedding(2, init=0)
    optimizer = ek.optim.SGD(table, 1.0, fused=fused)
    out = table(keys, mask)
    for _ in range(2):
        out.backward(upstream, retain_graph=True)
        optimizer.step()
    expected = torch.zeros(count, 2).index_add_(0, keys[mask], -2 * upstream[mask])
    assert torch.equal(table.get(torch.arange(count)), expected)
    assert torch.equal(table.keys(), keys[mask].unique())


def test_every_merged_row_reaches_the_next_delta(tmp_path):
    keys = torch.randint(9000, (30_000,))
    table, copy = ek.HashEmbedding(1, init=0), ek.HashEmbedding(1)
    table.set(torch.arange(9000), torch.zeros(9000, 1))
    optimizer = ek.optim.SGD(table, 1.0, fused=True)
    ek.save(tmp_path, table)
    table(keys).sum().backward()
    optimizer.step()
    ek.save_delta(tmp_path, table)
    ek.load(tmp_path, copy)
    assert torch.equal(copy.get(torch.arange(9000))[:, 0], -keys.bincount(minlength=9000).float())


@pytest.mark.parametrize("size", [1, 700, 7000])
@pytest.mark.parametrize("dim", [5, 16, 20])
def test_one_hot_slots_are_right_whichever_are_paired(size, dim):
    """Neighbours may be in another order, ignored, shared, or not learning."""
    slots = list("abcdefghi")
    keys = {slot: torch.randint(300, (size,)) for slot in "baxcdefgih"}
    upstream = torch.randint(-9, 10, (size, len(slots), dim)).float()  # Whole, so sums are exact.
    bag = ek.HashEmbeddingBag(slots, dim, init=0, shared={"f": "c"})
    optimizer = ek.optim.SGD(bag, 1.0, fused=True)
    bag.table("g").requires_grad_(False)
    bag(ek.SparseBatch.from_tensors(keys)).backward(upstream)
    optimizer.step()
    for table, columns in {"a": [0], "b": [1], "c": [2, 5], "d": [3], "g": [], "h": [7]}.items():
        expected = torch.zeros(300, dim)
        for column in columns:
            expected.index_add_(0, keys[slots[column]], -upstream[:, column])
        assert torch.equal(bag.table(table).get(torch.arange(300)), expected)


@pytest.mark.parametrize("size", [5000, 30_000])
def test_a_one_hot_slot_with_missing_values_is_right_whole_or_cut(size):
    has_id = torch.rand(size) < 0.6
    has_id[2048:4500] = False
    keys, starts = torch.randint(900, (int(has_id.sum()),)), has_id.cumsum(0) - has_id.long()
    upstream = torch.randint(-9, 10, (size, 1, 2)).float()  # Whole, so sums are exact.
    bag = ek.HashEmbeddingBag(["a"], 2, init=0, pooling="mean")
    optimizer = ek.optim.SGD(bag, 1.0, fused=True)
    bag(ek.SparseBatch.from_tensors({"a": (keys, starts)})).backward(upstream)
    optimizer.step()
    expected = torch.zeros(900, 2).index_add_(0, keys, -upstream[has_id, 0])
    assert torch.equal(bag.table("a").get(torch.arange(900)), expected)
