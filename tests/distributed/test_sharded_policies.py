"""Admission and eviction on ranks, against one process."""

import pytest
import torch

import embkit as ek
from tests.distributed.ranks import (
    TOLERANCE,
    also_on_three,
    assert_same,
    build,
    joined_batches,
    place,
    shared_folder,
    train_shares,
    train_whole,
)

POLICIES = {
    "exact-ttl": {"admit": ek.MinCount(3), "evict": ek.TTL(2)},
    "sketch-score": {"admit": ek.MinCount(2, sketch_bytes=1 << 20), "evict": ek.ScoreDecay()},
    "lru": {"evict": ek.LRU(23)},
    "lfu": {"evict": ek.LFU(23), "counters": ["click"]},
}


def train_through_a_checkpoint(device, policies):
    """A sharded model that changes its partition on the way, and its twin in one process."""
    batches = list(joined_batches(place()[1], steps=8))
    train_whole(*(alone := build(device, **policies)), batches[:5], device)
    model, optimizers = build(device, **policies)
    train_shares(ek.shard(model), optimizers, batches[:5], device)
    with shared_folder() as folder:
        ek.save(folder, model, *optimizers)
        model, optimizers = build(device, **policies)
        ek.load(folder, ek.shard(model, partition="remainder"), *optimizers)
    train_whole(*alone, batches[5:], device)
    train_shares(model, optimizers, batches[5:], device)
    return model, alone[0]


@pytest.mark.parametrize("name", POLICIES)
@also_on_three
def test_policies_equal_one_process_through_a_checkpoint(rank_device, name):
    assert_same(*train_through_a_checkpoint(rank_device, POLICIES[name]), **TOLERANCE)


def test_shrinking_and_exporting_by_score_equal_one_process(rank_device):
    rank, _ = place()
    model, alone = train_through_a_checkpoint(rank_device, POLICIES["sketch-score"])
    assert model.bag.shrink() == alone.bag.shrink() > 0
    found = ek.freeze(model)
    expected = ek.freeze(model)
    with shared_folder() as folder:
        ek.export_by_score(folder / "ranks", model)
        ek.export_by_score(folder / str(rank), alone)
        ek.load(folder / "ranks", found)
        ek.load(folder / str(rank), expected)
    assert_same(found, expected, **TOLERANCE)
    assert found.bag.num_keys() < model.bag.num_keys()


def test_keys_within_max_keys_all_stay_however_they_fall_to_ranks(rank_device):
    table = ek.shard(ek.HashEmbedding(1, evict=ek.LRU(1000), device=rank_device))
    optimizer = ek.optim.SGD(table)
    for keys, kept in [(range(1000), range(1000)), ([1000], range(101, 1001))]:
        table(torch.tensor(keys, device=rank_device)).sum().backward()
        optimizer.step()
        assert table.keys().tolist() == list(kept)
