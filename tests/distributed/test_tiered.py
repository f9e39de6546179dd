"""Tables that are tiered and sharded, with admission and eviction."""

import re
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.distributed.ranks import (
    TOLERANCE,
    also_on_three,
    assert_same,
    build,
    joined_batches,
    place,
)


@pytest.mark.parametrize("partition", ["hash", "table"])
@pytest.mark.parametrize("evict", [ek.TTL(3), ek.LRU(30)], ids=["ttl", "lru"])
@also_on_three
def test_fit_equals_the_plain_table_with_the_same_policies(rank_device, partition, evict):
    rank, ranks = place()
    batches = list(joined_batches(ranks, steps=12))
    policies = {"admit": ek.MinCount(2), "evict": evict}
    plain, optimizers = build(rank_device, **policies)
    with warnings.catch_warnings(action="ignore"):  # of an unsharded table on ranks
        ek.fit(plain, [whole for whole, _ in batches], optimizers=optimizers, progress=False)
    model, optimizers = build(rank_device, **policies)
    with tempfile.TemporaryDirectory() as scratch:
        if partition == "hash":  # Either order will do.
            ek.tier(ek.shard(model), scratch=scratch, pass_size=15)
        else:
            ek.shard(ek.tier(model, scratch=scratch, pass_size=15), partition=partition)
        ek.fit(
            model, [shares[rank] for _, shares in batches], optimizers=optimizers, progress=False
        )
        assert_same(ek.freeze(model).to(rank_device), plain, **TOLERANCE)


def test_fit_goes_back_to_its_best_epoch_from_each_ranks_own_scratch(rank_device):
    """The second epoch raises the loss. Ranks also differ in the size of their passes."""
    rank, ranks = place()
    batches = [shares[rank] for _, shares in joined_batches(ranks, steps=4)]
    models = []
    with tempfile.TemporaryDirectory() as scratch:
        for epochs in (1, 2):
            model, optimizers = build(rank_device, admit=ek.MinCount(2), evict=ek.LRU(30))
            ek.tier(ek.shard(model), scratch=scratch, pass_size=5 + 9 * rank)

            def spoil(*_, optimizers=optimizers):
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = 3.0

            options = {"optimizers": optimizers, "monitor": "logloss", "progress": False}
            history = ek.fit(
                model, batches, valid=batches, epochs=epochs, on_epoch=spoil, **options
            )
            models.append(ek.freeze(model).to(rank_device))
    assert history[1]["valid_logloss"] > history[0]["valid_logloss"]
    assert_same(*models)


def test_an_owner_stages_the_keys_that_other_ranks_will_ask_for(rank_device):
    rank, ranks = place()
    table = ek.tier(ek.ShardedEmbedding(50, 1, device=rank_device))
    keys, expected = torch.arange(4) + 4 * rank, table.all_get_embedding()
    with ek.stage(table, keys):
        assert table.memory_report().num_keys == 4
        assert_close(table(keys.to(rank_device)).cpu(), expected[keys])
        assert table.memory_report().num_keys == 4 and table.num_keys() == 50, ranks


DIM, BATCH, STEPS, MAX_KEYS = 512, 1000, 80, 140_000
ALLOWED = 96 << 20


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = ek.HashEmbeddingBag(["id"], DIM, init=0, evict=ek.LRU(MAX_KEYS))

    def forward(self, batch):
        return self.bag(batch.sparse)[:, 0, 0]


def stream(steps):
    """This rank's batches. Every id is new."""
    rank, ranks = place()
    for step in steps:
        keys = torch.arange(2 * BATCH * step, 2 * BATCH * (step + 1)).tensor_split(ranks)[rank]
        sparse = ek.SparseBatch(["id"], keys, torch.arange(len(keys) + 1))
        yield ek.Batch(sparse, None, torch.ones(len(keys)))


def train_within_a_limit(folder, steps):
    def train(model, steps):
        optimizer = ek.optim.SGD(model, 4.0 * BATCH, fused=True)
        ek.fit(model, stream(steps), optimizers=[optimizer], progress=False)

    # Compiling kernels and starting threads take memory too, so a small run comes first.
    warm, model = (ek.tier(ek.shard(Model()), scratch=folder, pass_size=BATCH) for _ in range(2))
    train(warm, range(3))
    ek.save(folder / "warm", warm)
    ek.load(folder / "warm", warm)
    warm.bag.table("id").erase(torch.arange(9))
    ek._checkpoint.folder.SEGMENT_BYTES = 4 << 20
    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + ALLOWED, resource.RLIM_INFINITY))

    if steps.start:
        ek.load(folder / "checkpoint", model)
    train(model, steps)
    ek.save(folder / "checkpoint", model)
    return len(model.bag.table("id").local_keys()) * DIM * 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux counts it")
def test_lru_on_a_stream_that_outgrows_each_ranks_memory_resumes_on_other_ranks(tmp_path):
    for ranks, steps in [(2, range(STEPS)), (1, range(STEPS, STEPS + 10))]:
        held = ek.launch(train_within_a_limit, ranks, tmp_path, steps, device="cpu")
        assert min(held) > 1.25 * ALLOWED
    ek.load(tmp_path / "checkpoint", model := Model())
    table = model.bag.table("id")
    # The limit was passed at steps 71, 79 and 87, which each left the newest 126,000.
    assert torch.equal(table.keys(), torch.arange(48_000, 180_000))
    # Each key has had one step from 0, with the gradient (0.5 - 1) / 2,000.
    assert_close(table.get(table.keys())[:, 0], torch.ones(132_000))
