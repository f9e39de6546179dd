"""`ShardedEmbedding`: a fixed range of ids, dealt to the ranks."""

import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.distributed.ranks import also_interpreted, also_on_three, place
from tests.nn.test_retrieval import by_sorting, small_integers


@pytest.mark.parametrize("size", [0, 1, 7, 50])
@also_on_three
def test_set_then_get_is_exact(rank_device, size):
    rank, ranks = place()
    ranges = [0, *sorted(random.Random(size).choices(range(size + 1), k=ranks - 1)), size]
    for bounds in (None, ranges):
        table = ek.ShardedEmbedding(size, 3, bounds=bounds, seed=rank + 5, device=rank_device)
        own = range(*ranges[rank : rank + 2]) if bounds else range(rank, size, ranks)
        assert table.local_keys().tolist() == list(own)
        first = [reference.first_row(5, "", key, 3) for key in range(size)]
        assert_close(list(table.all_get_embedding()), first)
        values = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
        table.all_set_embedding(values)
        assert torch.equal(table.all_get_embedding(), values)
        assert torch.equal(table(torch.arange(size, device=rank_device)).cpu(), values)


@pytest.mark.parametrize("partition", ["remainder", "range"])
def test_a_bad_call_on_one_rank_raises_on_all_and_changes_nothing(rank_device, partition):
    rank, ranks = place()
    bounds = [50 * r // ranks for r in range(ranks + 1)] if partition == "range" else None
    table = ek.ShardedEmbedding(50, 3, bounds=bounds, device=rank_device)
    values = torch.arange(150.0).view(50, 3)
    table.all_set_embedding(values)
    with pytest.raises(ValueError, match=r"values has shape \(49, 3\)"):
        table.all_set_embedding(values[: 50 - (rank == ranks - 1)] * 0)
    with pytest.raises(ValueError, match="outside 0 to 49"):
        table(torch.tensor([50 if rank == 0 else 0], device=rank_device))
    assert torch.equal(table.all_get_embedding(), values)


def test_ranks_must_agree_on_the_bounds(rank_device):
    rank, ranks = place()
    with pytest.raises(ValueError, match="bounds are"):
        ek.ShardedEmbedding(5, 3, bounds=[0] * ranks + [5 + (rank == 0)], device=rank_device)


@also_interpreted
def test_repeated_ids_are_summed_or_averaged(rank_device):
    """An id gets 1 from one rank, and 2 and 6 from another, when its Adagrad sum is 7."""
    rank, ranks = place()
    factors = [1.0] * (rank == 0) + [2.0, 6.0] * (rank == ranks - 1)
    for reduce, gradient in [("mean", 3), ("sum", 9 / ranks)]:
        table = ek.ShardedEmbedding(5, 1, reduce=reduce, device=rank_device)
        optimizer = ek.optim.Adagrad(table, lr=0.1)
        table.all_set_embedding(torch.ones(5, 1))
        table.all_set_optimizer_state(optimizer, {"steps": 3, "sum": torch.full((5, 1), 7.0)})
        for part in (factors[:1], factors[1:]):
            out = table(torch.full((len(part),), 2, device=rank_device))
            (out[:, 0] * torch.tensor(part, device=rank_device)).sum().backward()
        optimizer.step()
        state, total = table.all_get_optimizer_state(optimizer), 7 + gradient**2
        assert state["steps"] == 4
        assert state["sum"].flatten().tolist() == pytest.approx([7, 7, total, 7, 7])
        changed = 1 - 0.1 * gradient / total**0.5
        assert table.all_get_embedding().flatten().tolist() == pytest.approx([1, 1, changed, 1, 1])


def test_it_trains_with_no_process_group(device):
    table, values = ek.ShardedEmbedding(6, 2, reduce="mean", device=device), torch.randn(6, 2)
    table.all_set_embedding(values)
    optimizer = ek.optim.SGD(table, 1.0)
    table(torch.tensor([4, 4, 1], device=device)).sum().backward()
    assert ek.clip_grad_norm_(table, 3.0).item() == pytest.approx(2.0)
    optimizer.step()
    values[[1, 4]] -= 1
    assert_close(table.all_get_embedding(), values)


def test_a_table_of_another_size_is_not_loaded(device, tmp_path):
    table = ek.ShardedEmbedding(6, 2, reduce="mean", device=device)
    ek.save(tmp_path, table)
    with pytest.raises(ValueError, match="expected ids from 0 to 3"):
        ek.load(tmp_path, ek.ShardedEmbedding(4, 2, device=device))
    larger = ek.ShardedEmbedding(7, 2, device=device)
    for action in (
        lambda: ek.load(tmp_path, larger),
        lambda: larger.load_state_dict(table.state_dict()),
    ):
        with pytest.raises(ValueError, match="needs them all"):
            action()


def test_each_rank_searches_the_whole_table(rank_device):
    rank, _ = place()
    bag, keys, vectors = small_integers(50, rank_device)
    table = ek.shard(bag).table("item")
    queries = torch.randint(-2, 3, (8, 4)).float()[rank : 3 * rank]
    found = table.topk(queries.to(rank_device), 30)
    assert [part.tolist() for part in found] == by_sorting(queries, keys, vectors, 30)
    assert table.to_arrow()["key"].to_pylist() == sorted(keys.tolist())
