"""Ranks against one process. Starting ranks takes seconds, so each start runs many checks."""

import contextlib
import copy
import io
import pickle
import random
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn import functional
from torch.testing import assert_close

import embkit as ek
from tests import reference

SLOTS = ["a", "b", "c"]
KEYS = reference.vocabulary(60)
GPUS = torch.cuda.device_count()
WORLDS = [("cpu", 2), ("cpu", 3), ("cpu", 4)] + [("cuda", GPUS)] * bool(GPUS)
CHECKS = {}


def on_ranks(check):
    CHECKS[check.__name__] = check
    return check


def place():
    return distributed.get_rank(), distributed.get_world_size()


def owner(key, ranks, partition="hash"):
    if partition == "remainder":
        return key % ranks
    return (reference.splitmix((key & reference.M64) ^ 0x2545F4914F6CDD1D) >> 32) * ranks >> 32


def cut(batch, start, stop):
    return ek.Dataset(batch)._samples.pack(torch.arange(start, stop))


def joined_batches(ranks, steps=5, weighted=False, seed=0):
    """Each step's whole batch and its shares, which are uneven, and some empty."""
    rng, draw = random.Random(seed), torch.Generator().manual_seed(seed)
    for step in range(steps):
        sizes = [0 if step == rank + 1 else rng.randint(1, 9) for rank in range(ranks)]
        sizes[0] += not sum(sizes)
        total = sum(sizes)
        sparse = reference.random_batch(rng, ["x", *SLOTS], total, KEYS, weighted=weighted)
        labels = torch.randint(2, (total,), generator=draw).float()
        whole = ek.Batch(sparse, torch.randn(total, 2, generator=draw), labels)
        yield whole, [cut(whole, sum(sizes[:r]), sum(sizes[: r + 1])) for r in range(ranks)]


def build(device, optimizer=ek.optim.Adagrad, kind=ek.models.DCNv2, **table):
    torch.manual_seed(1)
    model = kind(SLOTS, 4, num_dense=2, hidden=[8], device=device, **table)
    return model, [optimizer(model), torch.optim.SGD(model.parameters(), 0.1)]


def step(model, optimizers, batch, scale, clip=None):
    for optimizer in optimizers:
        optimizer.zero_grad()
    logits = model(batch)
    loss = functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
    (loss * scale).backward()
    if clip:
        ek.clip_grad_norm_(model, clip)
    for optimizer in optimizers:
        optimizer.step()


def train_whole(model, optimizers, batches, device, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "an unsharded")
        for whole, _ in batches:
            step(model, optimizers, whole.to(device), 1 / len(whole.labels), **options)


def train_shares(model, optimizers, batches, device, **options):
    (rank, ranks), replica = place(), torch.nn.parallel.DistributedDataParallel(model)
    for whole, shares in batches:
        step(replica, optimizers, shares[rank].to(device), ranks / len(whole.labels), **options)


def assert_same(found, expected, **tolerance):
    assert_close(list(found.parameters()), list(expected.parameters()), **tolerance)
    for slot in SLOTS:
        ours, theirs = found.bag.table(slot), expected.bag.table(slot)
        keys = theirs.keys()
        assert torch.equal(keys, ours.keys()) and len(keys)
        assert_close(ours.get(keys), theirs.get(keys), **tolerance)
        if theirs.counters:
            assert_close(ours.counts(keys), theirs.counts(keys))


POSITIONS = ek.CVM(need_filter=True, quant_ratio=0, embedx_concate_size=2)
SETUPS = {
    "adagrad": {"shared": {"c": "a"}, "pooling": {"b": "mean", "c": "sqrtn"}},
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


@on_ranks
def ranks_equal_one_process(device):
    rank, ranks = place()
    for name, setup in SETUPS.items():
        batches = list(joined_batches(ranks, weighted=name == "sgd"))
        clip, partition = 0.05 * (name == "sgd"), "remainder" if name == "adam" else "hash"
        train_whole(*(alone := build(device, **setup)), batches, device, clip=clip)
        model, optimizers = build(device, **setup)
        train_shares(ek.shard(model, partition=partition), optimizers, batches, device, clip=clip)
        assert_same(model, alone[0], rtol=1e-4, atol=2e-5)
        keys = model.bag.table("a").keys().tolist()
        mine = [key for key in keys if owner(key, ranks, partition) == rank]
        assert model.bag.table("a").local_keys().tolist() == mine
        assert model.bag.num_keys() == alone[0].bag.num_keys()

        batch, frozen = batches[0][0].to(device), ek.freeze(model)
        with torch.no_grad():
            assert_close(model.eval()(batch), alone[0].eval()(batch), rtol=1e-4, atol=1e-4)
            if rank == ranks - 1:  # not collective
                assert_close(frozen(batch), alone[0](batch), rtol=1e-4, atol=1e-4)


@on_ranks
def gradients_match_dense_tables(device):
    """Two bags against three, and a rank with no keys; the weights' gradient too."""
    rank, ranks = place()
    bag = ek.shard(ek.HashEmbeddingBag(SLOTS, 5, seed=3, pooling="mean", device=device))
    dense, optimizer = reference.DenseBag(SLOTS, 5, KEYS, 3, "mean"), ek.optim.SGD(bag, 1.0)
    for ids in (4, 0):
        batches = [
            reference.random_batch(random.Random(r), SLOTS, 2 + r, KEYS, ids if r else 4, True)
            for r in range(ranks)
        ]
        own = copy.deepcopy(batches[rank]).to(device)
        for batch in (own, *batches):
            batch.weights.requires_grad_()
        (bag(own).square().sum() + bag(own).sum()).backward()
        optimizer.step()
        sum(dense(b).square().sum() + dense(b).sum() for b in batches).backward()
        assert_close(own.weights.grad.cpu(), batches[rank].weights.grad)
        torch.optim.SGD(dense.parameters(), 1 / ranks).step()
        dense.zero_grad()
        dense.assert_matches(bag)


@on_ranks
def calls_see_the_whole_table(device):
    rank, ranks = place()
    for partition in ("hash", "remainder"):
        table = ek.shard(ek.HashEmbedding(3, device=device), partition=partition)
        keys = torch.tensor(reference.SPECIAL_KEYS, device=device)
        values = torch.arange(21.0, device=device).view(7, 3)
        table.set(keys[: 7 * (rank == 0)], values[: 7 * (rank == 0)])
        assert table.num_keys() == 7 and torch.equal(table.get(keys[rank:]), values[rank:])
        table.set(keys[:1], values[:1] + rank)
        assert torch.equal(table.get(keys[0]), values[0] + ranks - 1)
        with pytest.raises(ValueError, match="values has shape"):
            table.set(keys, values[: 7 - (rank == ranks - 1)] * 0)
        assert torch.equal(table.get(keys[1:]), values[1:])
        out = table(keys)
        table.erase(keys[: rank == 0])
        assert table.contains(keys).tolist() == [False] + [True] * 6
        with pytest.raises(RuntimeError, match="stale"):
            out.sum().backward()


@on_ranks
def shards_are_even(device):
    table = ek.shard(ek.HashEmbedding(1, device=device))
    table(torch.arange(0, 24 * 9000, 24, device=device))
    assert len(table.local_keys()) == pytest.approx(9000 / place()[1], rel=0.08)


@on_ranks
def existing_rows_go_to_their_owners(device):
    rank, ranks = place()
    table = ek.HashEmbedding(2, seed=rank, device=device)
    optimizer, keys = ek.optim.Adagrad(table, lr=0), torch.arange(40, device=device)
    own = keys[: 20 if rank == 0 else 40 if rank == ranks - 1 else 0]
    table.set(own, torch.full((len(own), 2), rank + 1.0, device=device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (table(own).sum() * (rank + 1)).backward()
    assert ranks == 1 or "embkit.shard" in str(caught[0].message)
    optimizer.step()
    optimizer._members[0].steps += rank
    ek.shard(table)
    assert optimizer.state_dict()["modules"][0]["steps"] == 1
    kept = 20 if ranks == 1 else 40
    assert table.get(keys[:kept])[:, 0].tolist() == ([1] * 20 + [ranks] * 20)[:kept]
    state = optimizer.state_dict()["modules"][0]["tables"][""]
    assert state["sum"][:, 0].tolist() == [1 if k < 20 else ranks**2 for k in state["keys"]]
    assert_close(table(keys[:1] + 99)[0].cpu(), reference.first_row(0, "", 99, 2))
    with pytest.raises(ValueError, match="sharded already"):
        ek.shard(table)


@on_ranks
def state_dicts_are_local(device):
    rank, ranks = place()
    keys, whole = torch.arange(30, device=device), ek.HashEmbedding(2, device=device)
    whole.set(keys, keys[:, None].float().expand(30, 2))
    table = ek.shard(ek.HashEmbedding(2, device=device))
    table.load_state_dict(whole.state_dict())
    state = table.state_dict()
    assert state["keys"].tolist() == [key for key in range(30) if owner(key, ranks) == rank]
    table.load_state_dict(state)
    for each in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert torch.equal(each.get(keys), whole.get(keys))
    if ranks > 1:
        other = state | {"shard": torch.tensor([(rank + 1) % ranks, ranks, 0])}
        for module, saved in [(whole, state), (table, other)]:
            with pytest.raises(ValueError, match="only the share of rank"):
                module.load_state_dict(saved)
    assert whole.num_keys() == table.num_keys() == 30


@on_ranks
def an_overflow_on_one_rank_skips_the_step_on_all(device):
    rank, _ = place()
    table = ek.shard(ek.HashEmbedding(2, seed=0, device=device))
    optimizer, keys = ek.optim.SGD(table, 1.0), torch.arange(20, device=device)
    scaler, before = torch.amp.GradScaler(device.type, 1024.0), table(keys).detach()
    for spoilt in (True, False):
        factors = torch.ones(20, 1, device=device)
        factors[0] = torch.inf if spoilt and rank == 0 else 1
        scaler.scale((table(keys) * factors).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 512
        assert_close(table.get(keys), before - int(not spoilt))


@on_ranks
def traffic_is_fixed_and_can_start_early(device):
    rank, ranks = place()
    calls, original = [], distributed.all_to_all_single

    def counted(out, sent, *rest, **options):
        calls.append(sent.numel())
        return original(out, sent, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "all_to_all_single", counted)
        for count in (1, 9):
            names = [str(slot) for slot in range(count)]
            bag = ek.shard(ek.HashEmbeddingBag(names, 4, seed=0, device=device))
            optimizer = ek.optim.SGD(bag)
            batch = ek.SparseBatch.from_lists(dict.fromkeys(names, [[1, 2, 1]] * 50)).to(device)
            calls.clear()
            bag(batch).sum().backward()
            abroad = sum(owner(key, ranks) != rank for key in (1, 2)) * count
            assert len(calls) == 4 and calls[1::2] == [abroad * 8, abroad * 16]
            bag.prefetch(batch)
            optimizer.step()
            assert len(calls) == 6
            early = bag(batch)
            assert len(calls) == 7 and torch.equal(early, bag(batch))
    bag.prefetch(batch)
    batch.keys.add_(1)
    with pytest.raises(ValueError, match="after prefetch"):
        bag(batch)


@on_ranks
def set_then_get_is_exact(device):
    rank, ranks = place()
    for size in (0, 1, 7, 50):
        ranges = [0, *sorted(random.Random(size).choices(range(size + 1), k=ranks - 1)), size]
        for bounds in (None, ranges):
            table = ek.ShardedEmbedding(size, 3, bounds=bounds, seed=rank + 5, device=device)
            own = range(*ranges[rank : rank + 2]) if bounds else range(rank, size, ranks)
            assert table.local_keys().tolist() == list(own)
            first = [reference.first_row(5, "", key, 3) for key in range(size)]
            assert_close(list(table.all_get_embedding()), first)
            values = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
            table.all_set_embedding(values)
            assert torch.equal(table.all_get_embedding(), values)
            assert torch.equal(table(torch.arange(size, device=device)).cpu(), values)
    with pytest.raises(ValueError, match=r"values has shape \(49, 3\)"):
        table.all_set_embedding(values[: 50 - (rank == ranks - 1)] * 0)
    with pytest.raises(ValueError, match="outside 0 to 49"):
        table(torch.tensor([50 if rank == 0 else 0], device=device))
    with pytest.raises(ValueError, match="bounds are"):
        ek.ShardedEmbedding(5, 3, bounds=[0] * ranks + [5 + (rank == 0)], device=device)
    assert torch.equal(table.all_get_embedding(), values)


@on_ranks
def repeated_ids_are_summed_or_averaged(device):
    """An id gets 1 from one rank, and 2 and 6 from another, when its Adagrad sum is 7."""
    rank, ranks = place()
    factors = [1.0] * (rank == 0) + [2.0, 6.0] * (rank == ranks - 1)
    for reduce, gradient in [("mean", 3), ("sum", 9 / ranks)]:
        table = ek.ShardedEmbedding(5, 1, reduce=reduce, device=device)
        optimizer = ek.optim.Adagrad(table, lr=0.1)
        table.all_set_embedding(torch.ones(5, 1))
        table.all_set_optimizer_state(optimizer, {"steps": 3, "sum": torch.full((5, 1), 7.0)})
        for part in (factors[:1], factors[1:]):
            out = table(torch.full((len(part),), 2, device=device))
            (out[:, 0] * torch.tensor(part, device=device)).sum().backward()
        optimizer.step()
        state, total = table.all_get_optimizer_state(optimizer), 7 + gradient**2
        assert state["steps"] == 4
        assert state["sum"].flatten().tolist() == pytest.approx([7, 7, total, 7, 7])
        changed = 1 - 0.1 * gradient / total**0.5
        assert table.all_get_embedding().flatten().tolist() == pytest.approx([1, 1, changed, 1, 1])


@on_ranks
def fit_and_evaluate_share_the_data(device):
    rank, ranks = place()
    train, valid = ek.datasets.synthetic(610, num_slots=3, num_dense=2, ids_per_slot=40).split(0.82)
    results = []
    for sharded in (False, True):
        torch.manual_seed(0)
        model = ek.models.DCNv2(train.slots, 4, num_dense=2, device=device)
        model, size = (ek.shard(model), 60 // ranks) if sharded else (model, 60 // ranks * ranks)
        options = {"valid": valid, "epochs": 2, "batch_size": size, "progress": False}
        optimizers = [ek.optim.SGD(model), torch.optim.SGD(model.parameters(), 0.1)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "an unsharded")
            results.append(ek.fit(model, train, optimizers=optimizers, **options))
    assert results[1] == [pytest.approx(epoch, abs=1e-3) for epoch in results[0]]
    own = train.split(0.1 + rank / 100)[0]
    if ranks > 1:
        with pytest.raises(ValueError, match="different data"):
            ek.fit(model, own)
    ek.fit(model, own.shuffle_across_ranks(), batch_size=16, progress=False)
    samples = ek.evaluate(model, own.shuffle_across_ranks())["samples"]
    assert samples == sum(round(500 * (0.1 + r / 100)) for r in range(ranks))


@on_ranks
def a_pass_is_shuffled_across_ranks(device):
    rank, ranks = place()

    def samples_of(source):
        numbers = range(100 * source, 100 * source + 40 * (source != 1))
        return [([n % 9] * (n % 7 > 0), [n] * (n % 3), float(n)) for n in numbers]

    users, items, dense = zip(*samples_of(rank), strict=True) if rank != 1 else ((), (), ())
    sparse = ek.SparseBatch.from_lists({"item": items, "user": users})
    data = ek.Dataset(ek.Batch(sparse, torch.tensor(dense).view(-1, 1)))
    for by in (None, "user"):
        found, steps = [], 0
        for batch in data.shuffle_across_ranks(by).batches(7, shuffle=True, device=device):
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
            assert all(owner(user[0], ranks) == rank for user, *_ in found if user)
        else:
            assert len(found) == pytest.approx(len(expected) / ranks, abs=ranks)
    own = ek.read(io.StringIO(f"click,user,price\n1,a,0.5\n0,b,{rank}.25\n"), label="click")
    with (
        pytest.raises(ValueError, match="different schemas")
        if ranks > 1
        else contextlib.nullcontext()
    ):
        own.shuffle_across_ranks()


@on_ranks
def policies_work_sharded(device):
    rank, ranks = place()
    batches = list(joined_batches(ranks, steps=8))
    for policies in (
        {"admit": ek.MinCount(3), "evict": ek.TTL(2)},
        {"admit": ek.MinCount(2, sketch_bytes=1 << 20), "evict": ek.ScoreDecay()},
    ):
        train_whole(*(alone := build(device, **policies)), batches[:5], device)
        model, optimizers = build(device, **policies)
        train_shares(ek.shard(model), optimizers, batches[:5], device)
        with shared_folder() as folder:
            ek.save(folder, model, *optimizers)
            model, optimizers = build(device, **policies)
            ek.load(folder, ek.shard(model, partition="remainder"), *optimizers)
        train_whole(*alone, batches[5:], device)
        train_shares(model, optimizers, batches[5:], device)
        assert_same(model, alone[0], rtol=1e-4, atol=2e-5)
    assert model.bag.shrink() == alone[0].bag.shrink() > 0
    with shared_folder() as folder:
        ek.export_by_score(folder / "ranks", model)
        ek.export_by_score(folder / str(rank), alone[0])
        found, expected = ek.freeze(model), ek.freeze(model)
        ek.load(folder / "ranks", found), ek.load(folder / str(rank), expected)
    assert_same(found, expected, rtol=1e-4, atol=2e-5)
    assert found.bag.num_keys() < model.bag.num_keys()

    model, optimizers = build(device, evict=ek.LRU(23))
    train_shares(ek.shard(model), optimizers, batches, device)
    assert 20 <= model.bag.num_keys() <= 23


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        distributed.all_gather_object(folders := [None] * place()[1], own)
        yield Path(folders[0])
        distributed.all_gather_object(folders, own)


def run_checks(kind):
    """Stops at a failure, since the ranks may then be out of step."""
    device, passed = torch.empty(0, device=kind).device, []
    for name, check in CHECKS.items():
        try:
            check(device)
        except BaseException:
            raise AssertionError(f"{name}, after {passed}:\n{traceback.format_exc()}") from None
        passed.append(name)
    return passed


@pytest.mark.parametrize(("kind", "ranks"), WORLDS)
def test_on_ranks(kind, ranks):
    assert ek.launch(run_checks, ranks, kind, device=kind) == [list(CHECKS)] * ranks


@pytest.mark.skipif(GPUS != 1, reason="with one GPU, NCCL has no other rank to send rows to")
def test_two_ranks_share_one_cuda_device_over_gloo(monkeypatch):
    original = ek._distributed.launch._environment
    monkeypatch.setattr(
        ek._distributed.launch, "_environment", lambda rank, size, _: original(rank, size, True)
    )
    assert ek.launch(run_checks, 2, "cuda:0", device="cpu") == [list(CHECKS)] * 2


def interpreted():
    for check in (
        gradients_match_dense_tables,
        repeated_ids_are_summed_or_averaged,
        calls_see_the_whole_table,
    ):
        check(torch.device("cpu"))
    batches = list(joined_batches(2, steps=3))
    train_whole(*(alone := build("cpu", **SETUPS["cvm"])), batches, "cpu")
    model, optimizers = build("cpu", **SETUPS["cvm"])
    train_shares(ek.shard(model), optimizers, batches, "cpu")
    assert_same(model, alone[0], rtol=1e-4, atol=2e-5)
    return model.bag._store.index.kernels.__name__


def test_on_ranks_with_triton(interpreter):
    assert ek.launch(interpreted, 2) == ["embkit_kernels.gpu"] * 2


def save_on_ranks(folder, kind):
    model, optimizers = build(kind, ek.optim.Adam, counters=["click"])
    batches, special = list(joined_batches(place()[1])), torch.tensor(KEYS[:7], device=kind)
    train_shares(ek.shard(model), optimizers, batches[:3], kind)
    ek.save(folder, model, *optimizers)
    train_shares(model, optimizers, batches[3:], kind)
    model.bag.table("a").erase(special[:2])
    model.bag.table("b").set(special, torch.arange(28.0, device=kind).view(7, 4) / 50)
    ek.save_delta(folder, model, *optimizers)
    return continue_on_ranks(folder, kind, "hash", (model, optimizers))


def continue_on_ranks(folder, kind, partition, trained=None):
    model, optimizers = trained or build(kind, ek.optim.Adam, counters=["click"])
    if trained is None:
        ek.load(folder, ek.shard(model, partition=partition), *optimizers)
    rank, ranks = place()
    batches = [
        (whole, [cut(whole, n * r // ranks, n * (r + 1) // ranks) for r in range(ranks)])
        for whole, _ in joined_batches(4, seed=9)
        for n in [len(whole.labels)]
    ]
    train_shares(model, optimizers, batches, kind)
    if ranks > 1:
        with pytest.raises(OSError, match="ranks must share one"):
            ek.save(folder.with_name(f"apart-{ranks}-{rank}"), model)
        with pytest.raises(OSError):
            ek.load(folder if rank else folder / "absent", model)
    return ek.freeze(model).cpu()


@pytest.mark.parametrize("kind", ["cpu"] + ["cuda"] * bool(GPUS))
def test_a_checkpoint_continues_on_any_number_of_ranks(tmp_path, kind):
    folder, most = tmp_path / "checkpoint", GPUS if kind == "cuda" else 4
    uninterrupted = ek.launch(save_on_ranks, most, folder, kind, device=kind)[0]
    model, optimizers = build("cpu", ek.optim.Adam, counters=["click"])
    ek.load(folder, model, *optimizers)
    special = torch.tensor(KEYS[:7])
    assert model.bag.table("a").contains(special[:2]).tolist() == [False, False]
    assert_close(model.bag.table("b").get(special), torch.arange(28.0).view(7, 4) / 50)
    train_whole(model, optimizers, joined_batches(4, seed=9), "cpu")
    assert_same(uninterrupted, model, rtol=1e-4, atol=2e-5)
    for ranks, partition in [(1, "hash"), (2, "remainder"), (3, "hash")] * (kind == "cpu"):
        continued = ek.launch(continue_on_ranks, ranks, folder, kind, partition, device=kind)
        assert_same(continued[-1], model, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("partition", ["hash", "remainder", "range"])
@pytest.mark.parametrize("seed", range(3))
def test_routing_follows_a_dict(device, partition, seed):
    from embkit_kernels import backend_for, layout
    from embkit_kernels.workspace import Workspace

    rng, ranks = random.Random(seed), [8, 3, 1][seed]
    keys, bounds = KEYS + reference.colliding_keys(), sorted(rng.choices(KEYS, k=ranks + 1))
    batch = reference.random_batch(rng, ["a", "b", "c", "d"], 25, rng.sample(keys, len(keys)))
    mask, table_ids = [rng.random() < 0.9 for _ in batch.keys], [1, -1, 0, 1]

    def owner_of(key):
        if partition == "range":
            return sum(bound <= key for bound in bounds[1:-1])
        return owner(key, ranks, partition)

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
    from embkit_kernels import backend_for, layout

    keys, out = (
        torch.arange(0, 64_000, 8, device=device),
        torch.empty(8000, dtype=torch.int32, device=device),
    )
    backend_for(device).owners(keys, layout.Partition(layout.BY_HASH, 8, None), out)
    assert out.cpu().bincount().tolist() == pytest.approx([1000] * 8, rel=0.1)


def test_with_no_process_group(device, tmp_path, monkeypatch):
    table, values = ek.ShardedEmbedding(6, 2, reduce="mean", device=device), torch.randn(6, 2)
    table.all_set_embedding(values)
    optimizer = ek.optim.SGD(table, 1.0)
    table(torch.tensor([4, 4, 1], device=device)).sum().backward()
    assert ek.clip_grad_norm_(table, 3.0) == pytest.approx(2.0)
    optimizer.step()
    values[[1, 4]] -= 1
    assert_close(table.all_get_embedding(), values)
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
    plain = ek.HashEmbedding(2, device=device)
    assert ek.shard(plain) is plain
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        ek.shard(plain)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("ids", [65_535, 65_536, 65_537, 140_000])
def test_repeats_meet_on_both_sides_of_sixteen_bits(fast_device, ids, sharded):
    """Distinct keys and rows are numbered in 16 bits, where they fit."""
    options = {"dim": 1, "init": 0, "device": fast_device}
    table = ek.ShardedEmbedding(ids, **options) if sharded else ek.HashEmbedding(**options)
    optimizer, every = ek.optim.Adagrad(table, lr=0), torch.arange(ids, device=fast_device)
    expected = torch.zeros(ids)
    for keys in (every, every.clamp(max=ids - 2), torch.cat([every, every.flip(0)])):
        table(keys).sum().backward()
        optimizer.step()
        expected += keys.cpu().bincount(minlength=ids) ** 2
        state = optimizer.state_dict()["modules"][0]["tables"][""]
        assert torch.equal(state["sum"].cpu().view(-1), expected)
