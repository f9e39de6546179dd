"""Sharded tables against one process: training, calls on a table, and state."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.distributed.ranks import (
    KEYS,
    SLOTS,
    TOLERANCE,
    also_interpreted,
    also_on_three,
    assert_same,
    build,
    joined_batches,
    only_interpreted,
    place,
    train_shares,
    train_whole,
)

POSITIONS = ek.CVM(threshold_vec=[0.96, 0.3, 0.5], quant_ratio=0, embedx_concate_size=2)
SETUPS = {
    "adagrad": {"shared": {"c": "a"}, "pooling": {"b": "mean", "c": "sqrtn"}},
    "fused": {"optimizer": lambda model: ek.optim.Adagrad(model, fused=True), "counters": ["show"]},
    "sgd": {"optimizer": ek.optim.SGD},
    "rowwise": {"optimizer": ek.optim.RowwiseAdagrad},
    "adam": {"optimizer": ek.optim.Adam},
    "cvm": {
        "optimizer": ek.optim.CTRAdagrad,
        "cvm": ek.CVM(),
        "rows": ek.CTRRows(embedx_threshold=2),
    },
    "positions": {"cvm": POSITIONS},
    "din": {"kind": ek.models.DIN, "history": "c", "target": "a", "max_len": 3},
}


@also_on_three
@pytest.mark.parametrize("by_table", [False, True], ids=["by-key", "by-table"])
@pytest.mark.parametrize("name", SETUPS)
def test_ranks_equal_one_process(rank_device, name, by_table):
    setup = SETUPS[name]
    rank, ranks = place()
    batches = list(joined_batches(ranks, weighted=name == "sgd"))
    clip, partition = 0.05 * (name == "sgd"), "remainder" if name == "adam" else "hash"
    partition = "table" if by_table else partition
    train_whole(*(alone := build(rank_device, **setup)), batches, rank_device, clip=clip)
    model, optimizers = build(rank_device, **setup)
    train_shares(ek.shard(model, partition=partition), optimizers, batches, rank_device, clip=clip)
    assert_same(model, alone[0], **TOLERANCE)
    keys = model.bag.table("a").keys().tolist()
    if not by_table:
        mine = [key for key in keys if reference.owner(key, ranks, partition) == rank]
        assert model.bag.table("a").local_keys().tolist() == mine
    assert model.bag.num_keys() == alone[0].bag.num_keys()

    batch, frozen = batches[0][0].to(rank_device), ek.freeze(model)
    with torch.no_grad():
        assert_close(model.eval()(batch), alone[0].eval()(batch), rtol=1e-4, atol=1e-4)
        if rank == ranks - 1:  # not collective
            assert_close(frozen(batch), alone[0](batch), rtol=1e-4, atol=1e-4)


@also_interpreted
@pytest.mark.parametrize("partition", ["hash", "table"])
def test_gradients_match_dense_tables(rank_device, partition):
    """Two bags against three, and a rank with no keys; the weights' gradient too."""
    rank, ranks = place()
    bag = ek.HashEmbeddingBag(SLOTS, 5, seed=3, pooling="mean", device=rank_device)
    ek.shard(bag, partition=partition)
    dense, optimizer = reference.DenseBag(SLOTS, 5, KEYS, 3, "mean"), ek.optim.SGD(bag, 1.0)
    for ids in (4, 0):
        batches = [
            reference.random_batch(random.Random(r), SLOTS, 2 + r, KEYS, ids if r else 4, True)
            for r in range(ranks)
        ]
        own = copy.deepcopy(batches[rank]).to(rank_device)
        for batch in (own, *batches):
            batch.weights.requires_grad_()
        (bag(own).square().sum() + bag(own).sum()).backward()
        optimizer.step()
        sum(dense(b).square().sum() + dense(b).sum() for b in batches).backward()
        assert_close(own.weights.grad.cpu(), batches[rank].weights.grad)
        torch.optim.SGD(dense.parameters(), 1 / ranks).step()
        dense.zero_grad()
        dense.assert_matches(bag)


each_partition = pytest.mark.parametrize("partition", ["hash", "remainder", "table"])


def set_by_the_first_rank(device, partition):
    rank, _ = place()
    table = ek.shard(ek.HashEmbedding(3, device=device), partition=partition)
    keys = torch.tensor(reference.SPECIAL_KEYS, device=device)
    values = torch.arange(21.0, device=device).view(7, 3)
    table.set(keys[: 7 * (rank == 0)], values[: 7 * (rank == 0)])
    return table, keys, values


@also_interpreted
@each_partition
def test_every_rank_sees_what_one_has_set(rank_device, partition):
    rank, _ = place()
    table, keys, values = set_by_the_first_rank(rank_device, partition)
    assert table.num_keys() == 7 and torch.equal(table.get(keys[rank:]), values[rank:])


@also_interpreted
@each_partition
def test_the_last_rank_wins_when_all_set_one_key(rank_device, partition):
    rank, ranks = place()
    table, keys, values = set_by_the_first_rank(rank_device, partition)
    table.set(keys[:1], values[:1] + rank)
    assert torch.equal(table.get(keys[0]), values[0] + ranks - 1)
    assert torch.equal(table.get(keys[1:]), values[1:])


@also_interpreted
@each_partition
def test_a_bad_set_on_one_rank_raises_on_all_and_changes_nothing(rank_device, partition):
    rank, ranks = place()
    table, keys, values = set_by_the_first_rank(rank_device, partition)
    with pytest.raises(ValueError, match="values has shape"):
        table.set(keys, values[: 7 - (rank == ranks - 1)] * 0)
    assert torch.equal(table.get(keys), values)


@also_interpreted
@each_partition
def test_an_erase_on_one_rank_reaches_all_and_makes_their_lookups_stale(rank_device, partition):
    rank, _ = place()
    table, keys, _ = set_by_the_first_rank(rank_device, partition)
    out = table(keys)
    table.erase(keys[: rank == 0])
    assert table.contains(keys).tolist() == [False] + [True] * 6
    with pytest.raises(RuntimeError, match="stale"):
        out.sum().backward()


def test_shards_are_even(rank_device):
    table = ek.shard(ek.HashEmbedding(1, device=rank_device))
    table(torch.arange(0, 24 * 9000, 24, device=rank_device))
    assert len(table.local_keys()) == pytest.approx(9000 / place()[1], rel=0.08)


def test_existing_rows_go_to_their_owners(rank_device):
    rank, ranks = place()
    table = ek.HashEmbedding(2, seed=rank, device=rank_device)
    optimizer, keys = ek.optim.Adagrad(table, lr=0), torch.arange(40, device=rank_device)
    own = keys[: 20 if rank == 0 else 40 if rank == ranks - 1 else 0]
    table.set(own, torch.full((len(own), 2), rank + 1.0, device=rank_device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (table(own).sum() * (rank + 1)).backward()
    assert ranks == 1 or "embkit.shard" in str(caught[0].message)
    optimizer.step()
    optimizer._states[table._store].steps += rank
    ek.shard(table)
    assert optimizer.state_dict()["modules"][0]["steps"] == 1
    kept = 20 if ranks == 1 else 40
    assert table.get(keys[:kept])[:, 0].tolist() == ([1] * 20 + [ranks] * 20)[:kept]
    state = optimizer.state_dict()["modules"][0]["tables"][""]
    assert state["sum"][:, 0].tolist() == [1 if k < 20 else ranks**2 for k in state["keys"]]
    assert_close(table(keys[:1] + 99)[0].cpu(), reference.first_row(0, "", 99, 2))


def test_a_table_is_sharded_only_once(rank_device):
    table = ek.shard(ek.HashEmbedding(2, device=rank_device))
    with pytest.raises(ValueError, match="sharded already"):
        ek.shard(table)


def whole_and_sharded(rank_device):
    keys, whole = torch.arange(30, device=rank_device), ek.HashEmbedding(2, device=rank_device)
    whole.set(keys, keys[:, None].float().expand(30, 2))
    table = ek.shard(ek.HashEmbedding(2, device=rank_device))
    table.load_state_dict(whole.state_dict())
    return keys, whole, table


def test_a_state_dict_holds_its_ranks_share_and_restores_it(rank_device):
    rank, ranks = place()
    keys, whole, table = whole_and_sharded(rank_device)
    state = table.state_dict()
    assert state["keys"].tolist() == [
        key for key in range(30) if reference.owner(key, ranks) == rank
    ]
    table.load_state_dict(state)
    for each in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert torch.equal(each.get(keys), whole.get(keys))


def test_a_ranks_share_loads_nowhere_else(rank_device):
    rank, ranks = place()
    _, whole, table = whole_and_sharded(rank_device)
    state = table.state_dict()
    if ranks > 1:
        other = state | {"shard": torch.tensor([(rank + 1) % ranks, ranks, 0])}
        for module, saved in [(whole, state), (table, other)]:
            with pytest.raises(ValueError, match="only the share of rank"):
                module.load_state_dict(saved)
    assert whole.num_keys() == table.num_keys() == 30


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("partition", ["hash", "table"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank_device, partition, fused):
    rank, _ = place()
    table = ek.shard(ek.HashEmbedding(2, seed=0, device=rank_device), partition=partition)
    optimizer, keys = ek.optim.SGD(table, 1.0, fused=fused), torch.arange(20, device=rank_device)
    scaler, before = torch.amp.GradScaler(rank_device.type, 1024.0), table(keys).detach()
    for spoilt in (True, False):
        factors = torch.ones(20, 1, device=rank_device)
        factors[0] = torch.inf if spoilt and rank == 0 else 1
        scaler.scale((table(keys) * factors).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 512
        assert_close(table.get(keys), before - int(not spoilt))


@only_interpreted
def test_counters_on_ranks_equal_one_process_with_triton(rank_device):
    batches = list(joined_batches(2, steps=3))
    train_whole(*(alone := build("cpu", **SETUPS["cvm"])), batches, "cpu")
    model, optimizers = build("cpu", **SETUPS["cvm"])
    train_shares(ek.shard(model), optimizers, batches, "cpu")
    assert_same(model, alone[0], **TOLERANCE)
    assert model.bag._store.index.kernels.__name__ == "embkit_kernels.gpu"


def test_shard_does_nothing_with_no_process_group(device):
    plain = ek.HashEmbedding(2, device=device)
    assert ek.shard(plain) is plain


def test_shard_under_torchrun_asks_for_a_process_group(device, monkeypatch):
    plain = ek.HashEmbedding(2, device=device)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        ek.shard(plain)
