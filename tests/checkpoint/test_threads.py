"""Saving, loading and copying a table that other threads are using."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import embkit as ek
from embkit._frozen import modules
from embkit._storage.store import Store

KEYS = torch.arange(4)


def filled(value, size=4):
    bag = ek.HashEmbeddingBag(["a", "b"], 1, evict=ek.ScoreDecay(base_threshold=0))
    for slot in bag.slots:
        bag.table(slot).set(torch.arange(size), torch.full((size, 1), value))
    return bag


def through_a_folder(write):
    def copied(path, bag):
        write(path, bag)
        ek.load(path, other := filled(0.0))
        return other.state_dict()

    return copied


COPIES = {
    "state_dict": lambda path, bag: bag.state_dict(),
    "freeze": lambda path, bag: ek.freeze(bag).state_dict(),
    "save": through_a_folder(ek.save),
    "export": through_a_folder(ek.export_by_score),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_of_one_moment_and_lets_other_threads_read(tmp_path, monkeypatch, how):
    bag = filled(1.0)
    eraser = threading.Thread(target=bag.table("b").erase, args=(KEYS,))
    read = Store.read

    def midway(store, rows):
        monkeypatch.setattr(Store, "read", read)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(bag.table("b").get, KEYS).result(60).tolist() == [[1]] * 4
        eraser.start()
        eraser.join(0.1)  # Nothing but the lock holds it up.
        return read(store, rows)

    monkeypatch.setattr(Store, "read", midway)
    state = COPIES[how](tmp_path, bag)
    eraser.join()
    assert state["b.vectors"].tolist() == [[1]] * 4 and not bag.table("b").num_keys()


def test_a_lookup_never_sees_half_a_load(tmp_path, monkeypatch):
    ek.save(tmp_path, filled(2.0))
    bag = filled(1.0).eval()
    batch = ek.SparseBatch.from_lists({"a": [0], "b": [0]})
    seen = []
    reader = threading.Thread(target=lambda: seen.append(bag(batch).view(-1).tolist()))
    write = Store.write

    def after_one_table(*arguments):
        monkeypatch.setattr(Store, "write", write)
        write(*arguments)
        reader.start()
        reader.join(0.1)

    monkeypatch.setattr(Store, "write", after_one_table)
    ek.load(tmp_path, bag)
    reader.join()
    assert seen == [[2, 2]]


def test_a_frozen_lookup_keeps_its_buffers_through_a_load(tmp_path, monkeypatch):
    """With the index of one and the rows of another, a kernel would read out of bounds."""
    ek.save(tmp_path, filled(2.0, size=99))
    frozen = ek.freeze(filled(1.0))
    table = frozen.table("b")
    buffers_of = modules.buffers_of
    calls = []

    def overtaken(store):
        buffers = buffers_of(store)
        calls.append(store)
        if len(calls) == 2:  # The first only asks for the device.
            ek.load(tmp_path, frozen)
        return buffers

    monkeypatch.setattr(modules, "buffers_of", overtaken)
    assert table(KEYS).tolist() == [[1]] * 4
    assert table(KEYS).tolist() == [[2]] * 4
