"""Work and memory as slots and deltas grow in number. Both are counted, and neither is timed."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from embkit._checkpoint import segments
from embkit._storage.index import KeyIndex

CALLS = {
    "state_dict": lambda path, bag, optimizer: (bag.state_dict(), optimizer.state_dict()),
    "load_state_dict": lambda path, bag, _: bag.load_state_dict(bag.state_dict()),
    "freeze": lambda path, bag, _: ek.freeze(bag),
    "save": ek.save,
    "load": ek.load,
    "save_delta": ek.save_delta,
}


def trained(num_slots):
    """Slot i has the keys i and i + 1, and a third that still waits for admission."""
    slots = [f"s{i}" for i in range(num_slots)]
    bag = ek.HashEmbeddingBag(slots, 1, init=0, admit=ek.MinCount(2))
    optimizer = ek.optim.Adagrad(bag, lr=1)
    batch = ek.SparseBatch.from_lists({s: [[i, i, i + 1, i + 1, -1]] for i, s in enumerate(slots)})
    bag(batch).sum().backward()
    optimizer.step()
    return bag, optimizer


def test_many_tables_share_their_scans_of_the_store(tmp_path, monkeypatch):
    parts = trained(70)
    ek.save(tmp_path, *parts)
    scans = []
    scan = KeyIndex._scan
    monkeypatch.setattr(KeyIndex, "_scan", lambda index: scans.append(1) or scan(index))
    for name, call in CALLS.items():
        parts[0].table("s3").set(torch.tensor([1000 + len(name)]), torch.ones(1, 1))
        scans.clear()
        call(tmp_path, *parts)
        assert 1 <= len(scans) <= 4, name


def test_a_shared_scan_follows_every_change_of_keys():
    bag, _ = trained(70)
    table = bag.table("s3")
    assert table.keys().tolist() == [3, 4]
    table.erase(torch.tensor([3]))
    bag.table("s4").set(torch.tensor([9]), torch.ones(1, 1))  # The same size, and the same row.
    assert (table.keys().tolist(), bag.table("s4").keys().tolist()) == ([4], [4, 5, 9])
    bag.table("s0").erase(torch.tensor([0, 1]))
    assert bag.table("s69").keys().tolist() == [69, 70]
    bag.compact()
    assert bag.table("s69").keys().tolist() == [69, 70]


class Counted(str):
    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Counted.comparisons += 1
        return str.__eq__(self, other)


def test_building_a_bag_compares_each_name_a_few_times():
    slots = [Counted(i) for i in range(1000)]
    Counted.comparisons = 0
    shared = dict(itertools.pairwise(slots[:501]))
    bag = ek.HashEmbeddingBag(slots, 1, shared=shared, pooling=dict.fromkeys(slots, "mean"))
    bag(ek.SparseBatch(slots, torch.zeros(1000, dtype=torch.int64), torch.arange(1001)))
    assert bag.num_keys() == 500 and Counted.comparisons < 10 * len(slots)


def test_too_many_slots_are_refused():
    with pytest.raises(ValueError, match="from 1 to 32767, got 40000"):
        ek.HashEmbeddingBag([str(i) for i in range(40_000)], 1)


def test_a_frozen_table_loads_many_deltas_in_flat_memory(tmp_path, monkeypatch):
    table = ek.HashEmbedding(2)
    frozen = ek.freeze(table)
    expected = {}
    ek.save(tmp_path, table)
    for day in range(20):
        keys = torch.arange(day, day + 100)
        table.set(keys, torch.full((100, 2), float(day)))
        table.erase(keys[day * 3, None])
        expected |= dict.fromkeys(keys.tolist(), day)
        del expected[day * 4]
        ek.save_delta(tmp_path, table)
    held = []
    folded = segments._folded

    def counting(parts):
        held.append(sum(len(fields["keys"]) for _, fields in parts))
        return folded(parts)

    monkeypatch.setattr(segments, "_folded", counting)
    ek.load(tmp_path, frozen)
    assert max(held) <= 2 * len(expected) + 100
    assert frozen.keys().tolist() == sorted(expected)
    assert_close(
        frozen(frozen.keys())[:, 0].tolist(), [float(expected[k]) for k in sorted(expected)]
    )
