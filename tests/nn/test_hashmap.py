import copy
import pickle
import random

import pytest
import torch

import embkit as ek
from embkit._storage import relocation
from embkit._storage import size as size_module
from tests import reference


def follow_a_dict(table, device, rng, keys, steps, most):
    rows = {}
    for _ in range(steps):
        chosen = rng.choices(keys, k=rng.choice([0, 1, rng.randint(2, most)]))
        tensor = torch.tensor(chosen, dtype=torch.int64, device=device)
        action = rng.choice(["insert", "insert", "erase", "find"])
        if action == "insert":
            for key, row in zip(chosen, table.insert(tensor).tolist(), strict=True):
                assert rows.setdefault(key, row) == row >= 0
            assert len(set(rows.values())) == len(rows)
        elif action == "erase":
            table.erase(tensor)
            for key in chosen:
                rows.pop(key, None)
        else:
            assert table.find(tensor).tolist() == [rows.get(key, -1) for key in chosen]
        assert len(table) == len(rows)
    assert table.find(torch.tensor(keys, device=device)).tolist() == [rows.get(k, -1) for k in keys]
    assert max(rows.values()) < len(keys)  # freed rows were reused


@pytest.mark.parametrize("seed", range(3))
def test_follows_a_dict(device, seed):
    keys = list(dict.fromkeys(reference.vocabulary(300, seed) + reference.colliding_keys()))
    follow_a_dict(ek.HashMap(0, device), device, random.Random(seed), keys, 40, 150)


def test_follows_a_dict_when_tags_collide(device):
    keys = reference.colliding_keys()
    follow_a_dict(ek.HashMap(64, device), device, random.Random(1), keys, 40, 40)


@pytest.mark.parametrize("top", [0, reference.M64 - (1 << 36)])
def test_follows_a_dict_when_every_key_has_the_same_bucket(top):
    """On a CPU they fill one part alone, in a run that passes its end if it starts at the top."""
    hashes = [(top + i - 0x9E3779B97F4A7C15) & reference.M64 for i in range(300)]
    cpu = torch.device("cpu")
    follow_a_dict(ek.HashMap(0), cpu, random.Random(2), reference.keys_hashing_to(hashes), 60, 200)


def test_new_keys_get_rows_in_their_order_at_any_thread_count():
    keys = torch.randint(40_000, (100_000,)) << 40
    expected = {key: row for row, key in enumerate(dict.fromkeys(keys.tolist()))}
    before = torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            assert ek.HashMap(0).insert(keys).tolist() == [expected[key] for key in keys.tolist()]
    finally:
        torch.set_num_threads(before)


def test_the_cpus_map_grows_a_part_at_a_time():
    table, largest = ek.HashMap(0), 0
    for keys in torch.arange(600_000).split(2000):
        before = table._index.raw.entries.nbytes
        table.insert(keys)
        after = table._index.raw.entries.nbytes
        if len(table) > 200_000:
            assert 22 < after / len(table) < 27
            largest = max(largest, after / before)
    assert 1 < largest < 1.08


def test_a_move_between_back_ends_keeps_every_row(interpreter, monkeypatch):
    """A second name for the CPU stands in for a GPU."""
    keys = torch.tensor(reference.vocabulary(90))
    table = ek.HashMap(0)
    expected = table.insert(keys)
    table.erase(keys[::3])
    expected[::3] = -1
    for backend in ("numba", "triton"):
        monkeypatch.setenv("EMBKIT_BACKEND", backend)
        relocation.move(table._index, torch.device("cpu", 0), {})
        assert torch.equal(table.find(keys), expected)
    assert table.insert(keys).sort().values.tolist() == list(range(90))


def test_follows_a_dict_through_many_blocks_and_threads(fast_device):
    keys = reference.vocabulary(150_000)
    follow_a_dict(ek.HashMap(0, fast_device), fast_device, random.Random(0), keys, 60, 60_000)


def test_as_many_new_keys_as_the_capacity_are_all_kept(device):
    table, keys = ek.HashMap(1024, device), torch.arange(1024, device=device).view(32, 32) * 8
    rows = table.insert(keys)
    assert rows.shape == (32, 32) and rows.dtype == torch.int64
    assert rows.flatten().sort().values.tolist() == list(range(1024))
    assert torch.equal(table.find(keys.T), rows.T)


def test_churn_does_not_grow_the_index():
    table = ek.HashMap(0)
    for start in range(0, 100_000, 500):
        table.insert(torch.arange(start, start + 500))
        table.erase(torch.arange(start - 500, start))
    assert len(table) == 500
    assert table._index.raw.entries.nbytes < 16 * 4000  # A place takes 16 bytes.


def test_a_failed_allocation_changes_nothing(device, monkeypatch):
    table, keys = ek.HashMap(0, device), torch.arange(400, device=device)
    rows = table.insert(keys[:20])

    def full(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(table._index.raw.entries, "_allocate", full)
        table.insert(keys)
    assert len(table) == 20
    assert torch.equal(table.insert(keys)[:20], rows)


def test_a_host_far_ahead_of_the_device_waits_only_for_old_inserts(interpreter, monkeypatch):
    issued, lags = [], []

    class Late(size_module.Reading):
        def __init__(self, counter):
            super().__init__(counter)
            issued.append(self)

        def arrived(self):
            return False

        def wait(self):
            lags.append(len(issued) - 1 - issued.index(self))
            return super().wait()

    monkeypatch.setattr(size_module, "Reading", Late)
    table = ek.HashMap(0)
    for _ in range(40):
        table.insert(torch.arange(64))
    assert len(table) == 64
    assert lags and min(lags) >= size_module.RUN_AHEAD
    assert len(table._index.raw.entries.array) <= 64 * (size_module.RUN_AHEAD + 2) / 0.4 + 64


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("size", [0, 40])
def test_a_copy_keeps_each_keys_row_and_hands_out_the_free_ones(device, copied, size):
    keys = torch.tensor(reference.vocabulary(60), device=device)
    table = ek.HashMap(device=device)
    rows = table.insert(keys[:size]).tolist()
    table.erase(keys[:10])
    other = copied(table)
    table.erase(keys)
    assert other.find(keys[:size]).tolist() == ([-1] * 10 + rows[10:])[:size]
    assert len(other) == len(rows[10:])
    assert sorted(other.insert(keys).tolist()) == list(range(60))
