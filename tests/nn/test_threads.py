"""Python threads that share a table: writers take turns, and readers run side by side."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from embkit._base.locks import TableLock, _Several


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result(120) for future in [pool.submit(each) for each in functions]]


@pytest.mark.parametrize("fused", [False, True])
def test_threads_that_train_one_table_lose_no_gradient(fused):
    table = ek.HashEmbedding(4, init=0.0)
    optimizer = ek.optim.SGD(table, 1.0, fused=fused)
    batches = torch.randint(50_000, (4, 25, 2000))

    def trainer(own):
        def train():
            for keys in own:
                table(keys).sum().backward()
                optimizer.step()

        return train

    together(*map(trainer, batches))
    keys, counts = batches.unique(return_counts=True)
    assert torch.equal(table.keys(), keys)
    assert_close(table.get(keys), -counts[:, None].float().expand(-1, 4))


@pytest.mark.parametrize("size", [2000, 50_000])
def test_a_lookup_during_erase_and_compact_gets_its_own_row_or_zeros(size):
    keys = torch.arange(1, size + 1)
    rows = keys[:, None].float().expand(-1, 4)
    table = ek.HashEmbedding(4)
    table.set(keys, rows)
    done = threading.Event()

    def change():
        try:
            for _ in range(20):
                chosen = torch.randperm(size)[: size // 2]
                table.erase(keys[chosen])
                table.compact()
                table.set(keys[chosen], rows[chosen])
        finally:
            done.set()

    def look_up():
        wrong = 0
        while not done.is_set():
            with torch.no_grad():
                found = table(keys)
            wrong += int(((found != rows) & (found != 0)).sum())
        return wrong

    assert together(look_up, look_up, change)[:2] == [0, 0]


def test_threads_that_fill_one_map_give_each_key_one_row():
    table = ek.HashMap()
    keys = torch.randperm(100_000)
    parts = together(*[lambda: torch.cat([table.insert(part) for part in keys.split(5000)])] * 4)
    assert len(table) == len(parts[0].unique()) == len(keys)
    assert all(torch.equal(rows, parts[0]) for rows in parts)


def test_readers_hold_the_lock_together():
    lock = TableLock()
    meeting = threading.Barrier(3, timeout=60)
    assert sorted(together(*[lambda: lock.read(meeting.wait)] * 3)) == [0, 1, 2]


def test_an_error_frees_the_lock():
    lock = TableLock()
    for hold in (lock.read, lock.write):
        with pytest.raises(ZeroDivisionError):
            hold(lambda: 1 / 0)
    assert together(lambda: lock.write(lambda: "free")) == ["free"]


def test_taking_several_locks_gives_way_to_a_thread_that_holds_one_and_wants_another():
    """An `init` function that reads a second table is such a thread."""
    first, second = sorted([TableLock(), TableLock()], key=id)
    holding = threading.Event()

    def read_the_first():
        holding.set()
        while not first._writer:
            pass
        return first.read(lambda: "read")

    def take_both():
        holding.wait()
        return _Several([first, second]).write(lambda: "written")

    assert together(lambda: second.write(read_the_first), take_both) == ["read", "written"]


def test_ctrl_c_between_two_locks_leaves_neither_held(monkeypatch):
    locks = [TableLock(), TableLock()]
    original = TableLock._become_writer

    def interrupted(lock, thread):
        signal.raise_signal(signal.SIGINT)
        original(lock, thread)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TableLock, "_become_writer", interrupted)
        _Several(locks).write(print)
    assert together(lambda: _Several(locks).write(lambda: "free")) == ["free"]
