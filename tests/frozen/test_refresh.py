"""Refreshed frozen tables, against a dict and against the model that they follow."""

import copy
import io
import pickle
import random
import shutil
import threading

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from embkit._frozen import refreshed
from tests import reference
from tests.checkpoint.test_checkpoint import DATA, assert_same, setup, train
from tests.checkpoint.test_publishing import counting_table, send_new_files
from tests.frozen.test_freeze import as_stored

KEYS = reference.vocabulary(120)


def shares_rows(one, other):
    return one._store.vectors.data_ptr() == other._store.vectors.data_ptr()


def assert_holds(frozen, expected, dtype):
    """`expected` has a dict of rows for each slot."""
    device, rng = frozen.device, random.Random(0)
    dense = reference.DenseBag(list(expected), 5, KEYS, 0).requires_grad_(False)
    for slot, rows in expected.items():
        table, values = frozen.table(slot), dense.tables[slot].zero_()
        for key, row in rows.items():
            values[KEYS.index(key)] = as_stored(row[None], dtype)
        keys = torch.tensor(KEYS, device=device)
        assert table.keys().tolist() == sorted(rows) and table.num_keys() == len(rows)
        assert table.contains(keys).tolist() == [key in rows for key in KEYS]
        assert_close(table.get(keys).float().cpu(), values.data)
    batch = reference.random_batch(rng, ["b", "x", "a"], 9, KEYS, 30, weighted=True)
    assert_close(frozen(batch.to(device)).cpu(), dense(batch), rtol=1e-5, atol=1e-5)


def change(bag, expected, rng):
    for _ in range(rng.randint(1, 3)):
        slot, keys = rng.choice("ab"), rng.sample(KEYS, 12)
        tensor, values = torch.tensor(keys), torch.randn(12, 5)
        if rng.random() < 0.4:
            bag.table(slot).erase(tensor)
            expected[slot] = {key: row for key, row in expected[slot].items() if key not in keys}
        else:
            bag.table(slot).set(tensor, values)
            expected[slot] = expected[slot] | dict(zip(keys, values, strict=True))


def follow(folder, device, dtype, rounds, seed):
    """Gives each version, what it should hold, and whether it shares the last one's rows."""
    rng, bag, expected = random.Random(seed), ek.HashEmbeddingBag(["a", "b"], 5), {"a": {}, "b": {}}
    for _ in range(5):
        change(bag, expected, rng)
    ek.save(folder, bag)
    frozen = ek.freeze(bag, dtype).to(device)
    for _ in range(rounds):
        for _ in range(rng.randint(1, 2)):
            change(bag, expected, rng)
            ek.save_delta(folder, bag)
        old, frozen = frozen, ek.refresh(frozen, folder)
        yield frozen, dict(expected), shares_rows(old, frozen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_patch_follows_a_dict_on_each_back_end(device, tmp_path, dtype):
    *_, (frozen, expected, is_shared) = follow(tmp_path, device, dtype, 2, seed=1)
    assert is_shared
    assert_holds(frozen, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_every_version_stays_as_it_was_through_folds(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(refreshed, "_NEVER_FOLDED", 70)
    versions = list(follow(tmp_path, "cpu", dtype, 20, seed=0))
    assert 2 < sum(not is_shared for *_, is_shared in versions) < 10
    for frozen, expected, _ in versions:
        assert_holds(frozen, expected, dtype)


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_a_model_gets_dense_weights_counters_and_min_count(device, tmp_path, dtype):
    parts = train(setup(), 0, 2)
    model, batch = parts[0], next(DATA.batches(20))._replace(labels=None)
    ek.save(tmp_path, *parts)
    first = ek.freeze(model, dtype, min_count=2).to(device)
    before = first(batch.to(device))
    model.bag.table("C2").reset_counts()  # These keys fall below min_count, and others pass it.
    ek.save_delta(tmp_path, *train(parts, 2, 4))
    second, fresh = ek.refresh(first, tmp_path), ek.freeze(model, dtype, min_count=2)
    assert shares_rows(first.bag, second.bag) and not second.training
    assert_same(second.state_dict(), fresh.state_dict())
    assert_close(second(batch.to(device)).cpu(), fresh(batch))
    assert torch.equal(first(batch.to(device)), before)
    assert ek.refresh(second, tmp_path) is second


def test_a_replica_needs_only_the_deltas_files(tmp_path):
    table = counting_table(tmp_path / "public", 1)
    ek.save_frozen(tmp_path / "model", ek.freeze(table))
    frozen = ek.load_frozen(tmp_path / "model")
    for number in (2, 3):
        sent = {path.name for path in (tmp_path / "public").iterdir()}
        table.set(torch.tensor([number]), torch.tensor([[float(number)]]))
        ek.save_delta(tmp_path / "public", table)
        only_new = shutil.copytree(
            tmp_path / "public", tmp_path / str(number), ignore=lambda *_, sent=sent: sent
        )
        frozen = ek.refresh(frozen, only_new)
    assert frozen(torch.arange(4))[:, 0].tolist() == [1, 0, 2, 3]


def test_a_copy_that_is_ahead_of_its_save_is_read_anew(tmp_path):
    """Key 5 comes and goes between two saves, so no delta tells of it."""
    table = counting_table(tmp_path, 0)
    table.set(torch.tensor([5]), torch.ones(1, 1))
    frozen = ek.freeze(table)
    table.erase(torch.tensor([5]))
    ek.save_delta(tmp_path, table)
    assert ek.refresh(frozen, tmp_path).keys().tolist() == [0]


def test_a_load_says_where_the_next_refresh_starts(tmp_path):
    frozen = ek.freeze(counting_table(tmp_path, 2))
    ek.load(tmp_path, frozen, upto=1)
    newest = ek.refresh(frozen, tmp_path)
    assert shares_rows(frozen, newest) and newest(torch.tensor(0)).item() == 2
    newest.load_state_dict(frozen.state_dict())
    assert newest(torch.tensor(0)).item() == 1
    assert ek.refresh(newest, tmp_path)(torch.tensor(0)).item() == 2


def test_a_new_base_is_taken_once_it_is_whole(tmp_path):
    public, replica = tmp_path / "public", tmp_path / "replica"
    old = ek.freeze(counting_table(public, 1), torch.float16)
    send_new_files(public, replica)
    counting_table(public, 4)
    shutil.copy(public / "embkit.json", replica)
    with pytest.warns(UserWarning, match="safetensors"):
        assert ek.refresh(old, replica) is old
    send_new_files(public, replica)
    new = ek.refresh(old, replica)
    assert [each(torch.tensor(0)).item() for each in (old, new)] == [1, 4]
    assert new.dtype == torch.float16


def test_a_delta_that_was_replaced_after_a_rollback_is_noticed(tmp_path):
    frozen = ek.freeze(table := counting_table(tmp_path, 2))
    next(tmp_path.glob("*-delta-000002.json")).unlink()
    ek.load(tmp_path, table)
    ek.save_delta(tmp_path, table)
    assert ek.refresh(frozen, tmp_path)(torch.tensor(0)).item() == 1


def test_an_export_by_score_refreshes_too(tmp_path):
    table = ek.HashEmbedding(1, init=0, evict=ek.ScoreDecay())
    optimizer, frozen = ek.optim.SGD(table, 1), ek.freeze(table)
    for key in (1, 2):
        table(torch.tensor([key] * 2), clicks=torch.ones(2)).sum().backward()
        optimizer.step()
        ek.export_by_score(tmp_path, table, delta=key > 1)
        old, frozen = frozen, ek.refresh(frozen, tmp_path)
    assert shares_rows(old, frozen) and frozen(torch.arange(3))[:, 0].tolist() == [0, -2, -2]


def test_what_cannot_be_refreshed_is_named(tmp_path):
    table = counting_table(tmp_path / "public", 0)
    frozen = ek.freeze(table, torch.float16)
    with pytest.raises(ValueError, match="is a training table"):
        ek.refresh(table, tmp_path / "public")
    with pytest.raises(ValueError, match="width 1; expected 2"):
        ek.refresh(ek.freeze(ek.HashEmbedding(2)), tmp_path / "public")
    for wrong in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError):
            ek.refresh(frozen, wrong)
    table.set(torch.tensor([7]), torch.tensor([[1e9]]))
    ek.save_delta(tmp_path / "public", table)
    with pytest.raises(ValueError, match="key 7 is too large"):
        ek.refresh(frozen, tmp_path / "public")


def test_memory_goes_with_the_keys_and_not_with_the_refreshes(tmp_path):
    table, sizes = ek.HashEmbedding(8), []
    table(torch.arange(1000))
    ek.save(tmp_path, table)
    frozen = ek.freeze(table)
    for minute in range(1, 12):
        table.set(torch.arange(50), torch.randn(50, 8))
        table.erase(torch.arange(50) + 1000 * (minute - 1) + 500)
        table(torch.arange(50) + 1000 * minute + 500)
        ek.save_delta(tmp_path, table)
        frozen = ek.refresh(frozen, tmp_path)
        sizes.append(frozen.memory_report().total)
    assert len(set(sizes)) == 1 and sizes[0] > ek.freeze(table).memory_report().total


def test_a_refreshed_bag_is_an_ordinary_frozen_one(tmp_path):
    *_, (frozen, expected, _) = follow(tmp_path / "public", "cpu", torch.float32, 2, seed=1)
    ek.save(tmp_path / "again", frozen)
    ek.load(tmp_path / "again", loaded := ek.freeze(ek.HashEmbeddingBag(["a", "b"], 5)))
    ek.save_frozen(tmp_path / "file", frozen)
    copies = [copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), ek.freeze(frozen)]
    for each in (*copies, loaded, ek.load_frozen(tmp_path / "file")):
        assert_holds(each, expected, torch.float32)
    assert ek.refresh(copies[1], tmp_path / "public") is copies[1]
    assert_holds(copies[0].half().float(), expected, torch.float16)
    query = torch.ones(5)
    best = max(expected["a"], key=lambda key: expected["a"][key] @ query)
    assert frozen.table("a").topk(query, 1)[1].item() == best

    batch = reference.random_batch(random.Random(0), ["a", "b"], 9, KEYS, weighted=True)
    torch.export.save(program := torch.export.export(frozen, (batch,)), file := io.BytesIO())
    assert "embkit.patched_lookup" in program.graph_module.code
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    for call in (torch.export.load(io.BytesIO(file.getvalue())).module(), compiled):
        assert_close(call(batch), loaded(batch))
    weights = batch.weights.requires_grad_()
    assert_close(*(torch.autograd.grad(each(batch).sum(), weights) for each in (frozen, loaded)))


def test_threads_always_see_one_whole_version(tmp_path, monkeypatch):
    """In version n, every row is n and the dense bias is -n, so a mixture shows."""
    monkeypatch.setattr(refreshed, "_NEVER_FOLDED", 1500)
    model = torch.nn.Sequential(ek.HashEmbedding(1), torch.nn.Linear(1, 1)).requires_grad_(False)
    keys, seen, is_done = torch.arange(1000), set(), threading.Event()

    def become(version, save):
        model[0].set(keys, torch.full((1000, 1), float(version)))
        model[0].set(keys[:200] + 1000 * (version + 1), torch.zeros(200, 1))
        model[1].weight.fill_(1)
        model[1].bias.fill_(-version)
        save(tmp_path, model)

    def serve():
        while not is_done.is_set():
            current = serving
            seen.add((current[1].bias.item(), current(keys).abs().max().item()))

    become(0, ek.save)
    serving = ek.freeze(model)
    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for version in range(1, 9):
            become(version, ek.save_delta)
            serving = ek.refresh(serving, tmp_path)
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    assert len(seen) > 4 and {error for _, error in seen} == {0}
