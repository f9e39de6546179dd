"""The kernels that find each key's owner, and put the keys in order for sending."""

import random

import pytest
import torch

from embkit_kernels import backend_for, layout
from embkit_kernels.workspace import Workspace
from tests import reference

KEYS = reference.vocabulary(60)


@pytest.mark.parametrize("partition", ["hash", "remainder", "range"])
@pytest.mark.parametrize("seed", range(3))
def test_routing_follows_a_dict(device, partition, seed):
    rng, ranks = random.Random(seed), [8, 3, 1][seed]
    keys, bounds = KEYS + reference.colliding_keys(), sorted(rng.choices(KEYS, k=ranks + 1))
    batch = reference.random_batch(rng, ["a", "b", "c", "d"], 25, rng.sample(keys, len(keys)))
    mask, table_ids = [rng.random() < 0.9 for _ in batch.keys], [1, -1, 0, 1]

    def owner_of(key):
        if partition == "range":
            return sum(bound <= key for bound in bounds[1:-1])
        return reference.owner(key, ranks, partition)

    turns = [rank for rank in range(ranks) if rank != ranks // 2] + [ranks // 2]
    slots = torch.repeat_interleave(batch.offsets[::25].diff()).tolist()
    wanted = [
        (turns.index(owner_of(k)), table_ids[s], k)
        for k, s in zip(batch.keys.tolist(), slots, strict=True)
    ]
    wanted = [w if w[1] >= 0 and m else None for w, m in zip(wanted, mask, strict=True)]
    distinct = sorted(dict.fromkeys(filter(None, wanted)), key=lambda each: each[:2])

    batch, kernels = batch.to(device), backend_for(device)
    plan = torch.tensor(
        [(table_id, 0, 0, 1) for table_id in table_ids], dtype=torch.int32, device=device
    )
    ids = layout.Ids(batch.keys, plan, 2, batch.offsets, mask=torch.tensor(mask, device=device))
    rule = ["hash", "remainder", "range"].index(partition)
    split = layout.Partition(
        rule, ranks, torch.tensor(bounds, device=device) if rule == 2 else None
    )
    places, out = torch.empty_like(batch.keys, dtype=torch.int32), torch.empty_like(batch.keys)
    kernels.route(
        ids, split, ranks // 2, places, out, counts := out.new_empty(ranks, 2), Workspace(device)
    )
    assert out[: len(distinct)].tolist() == [key for *_, key in distinct]
    assert places.tolist() == [distinct.index(each) if each else -1 for each in wanted]
    assert counts.tolist() == [
        [sum(each[:2] == (rank, table_id) for each in distinct) for table_id in (0, 1)]
        for rank in range(ranks)
    ]
    kernels.owners(batch.keys, split, places)
    assert places.tolist() == [owner_of(key) for key in batch.keys.tolist()]


def test_multiples_of_eight_spread_over_eight_ranks(device):
    keys, out = (
        torch.arange(0, 64_000, 8, device=device),
        torch.empty(8000, dtype=torch.int32, device=device),
    )
    backend_for(device).owners(keys, layout.Partition(layout.BY_HASH, 8, None), out)
    assert out.cpu().bincount().tolist() == pytest.approx([1000] * 8, rel=0.1)
