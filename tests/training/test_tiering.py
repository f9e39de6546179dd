import contextlib
import copy
import functools
import random
import types
import weakref

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.simulated import is_simulated

SLOTS, KEYS = ["a", "b", "c"], reference.vocabulary(200)


@pytest.mark.parametrize("on_disk", [False, True])
def test_passes_match_dense_tables(device, on_disk, tmp_path):
    """Some batches are not staged, and gradients cross the edges of passes."""
    rng, shared = random.Random(on_disk), {"c": "a"}
    bag = ek.HashEmbeddingBag(SLOTS, 3, seed=2, shared=shared, device=device)
    dense = reference.DenseBag(SLOTS, 3, KEYS, 2, shared=shared)
    optimizers = ek.optim.Adam(bag, 0.1), torch.optim.SparseAdam(dense.parameters(), 0.1)
    ek.tier(bag, scratch=tmp_path if on_disk else None)
    for _ in range(4):
        batches = [reference.random_batch(rng, ["x", *SLOTS], 5, KEYS) for _ in range(3)]
        with ek.stage(bag, batches[:2]):
            for number, batch in enumerate(batches):
                bag(batch.to(device)).sin().sum().backward()
                dense(batch).sin().sum().backward()
                for optimizer in optimizers if number < 2 else ():
                    optimizer.step()
                    optimizer.zero_grad()
            held = bag.num_keys()
        assert bag.num_keys() == held and bag.device.type == "cpu"
    for optimizer in optimizers:
        optimizer.step()
    dense.assert_matches(bag, rtol=1e-4, atol=1e-5)
    assert not list(tmp_path.iterdir())


def test_fit_stages_by_itself(fast_device, tmp_path):
    train, valid = ek.datasets.synthetic(6000, num_slots=3, skew=0.5).split(0.9)
    results, largest = [], []
    for tiered in (False, True):
        torch.manual_seed(0)
        model = ek.models.DCNv2(train.slots, 4, num_dense=13, cvm=ek.CVM(), device=fast_device)
        if tiered:
            ek.tier(model, scratch=tmp_path, pass_size=400)
        largest.clear()
        options = {"on_step": lambda *_, m=model: largest.append(m.bag.memory_report().num_keys)}
        history = ek.fit(
            model, train, valid=valid, epochs=3, batch_size=100, progress=False, **options
        )
        results.append((history, {k: v.cpu() for k, v in model.state_dict().items()}))
    exact = {"rtol": 0, "atol": 0} if fast_device.type == "cpu" else {"rtol": 1e-2, "atol": 1e-3}
    assert_close(results[1], results[0], **exact)
    assert 0 < max(largest) < model.bag.num_keys() / 10


def test_fit_on_a_gpu_equals_fit_on_the_cpu(gpu, tmp_path):
    """From the loader's side stream to the best epoch's snapshot, tiered and not."""
    samples = 48 if is_simulated(gpu) else 480
    train, valid = ek.datasets.synthetic(samples, num_slots=2, ids_per_slot=30).split(0.75)
    results = []
    for device, tiered in (("cpu", False), (gpu, False), (gpu, True)):
        torch.manual_seed(0)
        model = ek.models.DCNv2(train.slots, 4, num_dense=13, hidden=(8,)).to(device)
        if tiered:
            ek.tier(model, scratch=tmp_path, pass_size=24)
        optimizers = [ek.optim.SGD(model, fused=True), torch.optim.SGD(model.parameters(), 0.01)]
        options = {"epochs": 2, "batch_size": 12, "optimizers": optimizers, "progress": False}
        history = ek.fit(model, train, valid=valid, **options)
        results.append(([epoch["valid_logloss"] for epoch in history], model.state_dict()))
    for result in results[1:]:
        assert_close(result, results[0], rtol=1e-3, atol=1e-4, check_device=False)


def test_an_exception_loses_no_completed_step(device):
    table = ek.tier(ek.HashEmbedding(1, init=0, device=device))
    optimizer, keys = ek.optim.SGD(table, 1.0), torch.arange(5, device=device)
    with pytest.raises(KeyboardInterrupt), ek.stage(table, keys):
        table(keys).sum().backward()
        optimizer.step()
        raise KeyboardInterrupt
    assert table.get(keys.cpu()).flatten().tolist() == [-1] * 5


def test_an_interrupted_fit_loses_no_completed_step(device):
    def interrupt(step, loss):
        if step == 3:
            raise KeyboardInterrupt

    data = ek.datasets.synthetic(50, num_slots=1)
    model = ek.tier(ek.models.DCNv2(data.slots, 2, num_dense=13, counters=["show"], device=device))
    with pytest.raises(KeyboardInterrupt) as caught:
        ek.fit(model, data, batch_size=4, progress=False, on_step=interrupt)
    table = model.bag.table("C1")
    assert caught.traceback and table.counts(table.keys()).sum() == 12


@pytest.fixture
def six_rows(device):
    """A tiered table in which key k has the row [k], and its keys."""
    table = ek.HashEmbedding(1, device=device)
    keys = torch.arange(6, device=device)
    table.set(keys, keys[:, None].float())
    return ek.tier(table), keys


def test_a_pass_holds_only_its_keys_but_reads_any(six_rows):
    table, keys = six_rows
    with ek.stage(table, keys[:2]):
        assert table.memory_report().num_keys == 2
        assert table.eval()(keys[2:4]).flatten().tolist() == [2, 3]


def test_erase_and_set_inside_a_pass_reach_deltas_and_copies(six_rows, device, tmp_path):
    table, keys = six_rows
    ek.save(tmp_path, table)
    with ek.stage(table, keys[:2]):
        table.eval()(keys[2:4])
        table.erase(keys[[0, 5]])
        table.set(keys[4:5] + 5, torch.ones(1, 1, device=device))
        assert table.contains(keys).tolist() == [False, True, True, True, True, False]
        assert table.num_keys() == 5
    ek.save_delta(tmp_path, table)
    ek.load(tmp_path, loaded := ek.HashEmbedding(1))
    for each in (table, loaded, ek.freeze(table), copy.deepcopy(table).half()):
        assert each.keys().tolist() == [1, 2, 3, 4, 9]


WHOLE_TABLE_CALLS = {
    "keys": lambda table, keys, folder: table.keys(),
    "half": lambda table, keys, folder: table.half(),
    "compact": lambda table, keys, folder: table.compact(),
    "save": lambda table, keys, folder: ek.save(folder, table),
    "optimizer": lambda table, keys, folder: ek.optim.Adam(table),
    "stage": lambda table, keys, folder: ek.stage(table, keys).__enter__(),
}


@pytest.mark.parametrize("call", WHOLE_TABLE_CALLS)
def test_a_call_on_the_whole_table_is_refused_inside_a_pass(six_rows, call, tmp_path):
    table, keys = six_rows
    ek.save(tmp_path, table)
    with ek.stage(table, keys[:2]), pytest.raises(RuntimeError, match="inside stage"):
        WHOLE_TABLE_CALLS[call](table, keys, tmp_path)
    ek.save_delta(tmp_path, table)
    ek.load(tmp_path, loaded := ek.HashEmbedding(1))
    assert table.keys().tolist() == loaded.keys().tolist() == keys.tolist()


def test_a_cast_copy_is_still_tiered(six_rows, device):
    table, keys = six_rows
    twin = copy.deepcopy(table).half()
    with ek.stage(twin, keys + 2):
        assert twin.memory_report().num_keys == 4 and twin.device == device


POLICIES = {
    "exact-ttl": {"admit": ek.MinCount(2), "evict": ek.TTL(3)},
    "sketch-lru": {"admit": ek.MinCount(2, sketch_bytes=1 << 12), "evict": ek.LRU(40)},
    "score": {"evict": ek.LowestScore(lambda rows: rows.keys % 7 - rows.age, 40)},
}


@pytest.mark.parametrize("name", POLICIES)
def test_policies_judge_the_whole_table_during_a_pass(device, tmp_path, name):
    """One lookup stays without its backward over each pass's steps, so its keys must stay too."""
    rng, size = random.Random(0), 2 if is_simulated(device) else 5
    plain, tiered = (
        ek.HashEmbeddingBag(SLOTS, 2, seed=0, device=each, **POLICIES[name])
        for each in ("cpu", device)
    )
    optimizers = {bag: ek.optim.Adagrad(bag) for bag in (plain, tiered)}
    ek.save(tmp_path, ek.tier(tiered))
    for _ in range(size):
        batches = [reference.random_batch(rng, SLOTS, 6, KEYS[:50]) for _ in range(size)]
        for bag, optimizer in optimizers.items():
            with ek.stage(bag, batches[:2]):
                late = bag(batches[0].to(bag.device))
                for batch in batches:
                    bag(batch.to(bag.device)).sin().sum().backward()
                    optimizer.step()
                late.sum().backward()
                optimizer.step()
        ek.save_delta(tmp_path, tiered)
    ek.load(tmp_path, loaded := copy.deepcopy(plain))
    for each in (tiered, loaded):
        assert_close(each.state_dict(), plain.state_dict())
    assert 0 < plain.num_keys() < 100


@pytest.mark.parametrize("when", ["before", "after"])
def test_rows_that_are_read_ahead_may_be_trained_or_evicted_meanwhile(monkeypatch, when):
    """The thread reads at either end of the pass before, and never at a lucky moment."""

    class Reader(contextlib.nullcontext):
        def __init__(self, *_):
            super().__init__(self)

        def submit(self, *call):
            read = functools.cache(functools.partial(*call))
            gathered.append(when == "before" and sum(len(part.rows) for part in read()))
            return types.SimpleNamespace(result=read)

    monkeypatch.setattr("embkit._training.tiering.ThreadPoolExecutor", Reader)
    data, states, gathered = ek.datasets.synthetic(900, num_slots=2, ids_per_slot=99), [], []
    for tiered in (False, True):
        torch.manual_seed(0)
        model = ek.models.DCNv2(data.slots, 2, num_dense=13, hidden=[4], evict=ek.LRU(60))
        ek.fit(
            ek.tier(model, pass_size=60) if tiered else model, data, batch_size=20, progress=False
        )
        states.append(model.state_dict())
    assert_close(*states, rtol=0, atol=0)
    assert len(gathered) == 14 and (when == "after" or min(gathered[1:]) > 10)


def test_a_pass_that_has_ended_holds_no_rows_and_stops_its_reader(six_rows):
    table, keys = six_rows
    with ek.stage(table, keys[:2]):
        current = table._store.index.active_pass
        staged = weakref.ref(table._store.vectors.slabs[0])
    assert staged() is None
    with pytest.raises(RuntimeError, match="has ended"):
        current.gather(keys.cpu(), torch.zeros(6, dtype=torch.int32))


def test_the_scratch_folder_must_exist(tmp_path):
    with pytest.raises(ValueError, match="scratch"):
        ek.tier(ek.HashEmbedding(1), scratch=tmp_path / "absent")


def test_an_iterator_cannot_be_staged():
    with pytest.raises(TypeError, match="data must be"):
        ek.stage(ek.tier(ek.HashEmbedding(1)), iter([torch.arange(3)])).__enter__()
