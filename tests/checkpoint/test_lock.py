"""Sharing a checkpoint's folder with other processes, on file systems that do less."""

import errno
import os
import stat

import pytest
import torch

import embkit as ek
from embkit._checkpoint import manifest

fcntl = pytest.importorskip("fcntl")


@pytest.fixture
def table(tmp_path):
    table = ek.HashEmbedding(2)
    table.set(torch.tensor([5]), torch.ones(1, 2))
    ek.save(tmp_path, table)
    return table


def is_free(path, mode):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


def during(monkeypatch, action):
    """Call this once, in the middle of the next save or load."""
    check_form = manifest.check_form

    def hooked(*arguments):
        monkeypatch.setattr(manifest, "check_form", check_form)
        action()
        check_form(*arguments)

    monkeypatch.setattr(manifest, "check_form", hooked)


@pytest.mark.parametrize("locked", ["embkit.lock", "."])
@pytest.mark.parametrize(("call", "admits_readers"), [(ek.save, False), (ek.load, True)])
def test_a_regular_file_is_locked_and_the_folder_too(
    tmp_path, table, monkeypatch, call, admits_readers, locked
):
    seen = []
    modes = (fcntl.LOCK_SH, fcntl.LOCK_EX)
    during(monkeypatch, lambda: seen.extend(is_free(tmp_path / locked, mode) for mode in modes))
    call(tmp_path, table)
    assert seen == [admits_readers, False]
    assert (tmp_path / "embkit.lock").is_file() and is_free(tmp_path / locked, fcntl.LOCK_EX)


def test_a_load_writes_nothing_to_a_folder_that_has_no_lock_file(tmp_path, table):
    (tmp_path / "embkit.lock").unlink()
    files = set(tmp_path.iterdir())
    fresh = ek.HashEmbedding(2)
    ek.load(tmp_path, fresh)
    assert fresh.keys().tolist() == [5] and set(tmp_path.iterdir()) == files


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("call", [ek.save, ek.load])
def test_a_forked_child_does_not_keep_the_lock(tmp_path, table, monkeypatch, call):
    listening, speaking = os.pipe()
    children = []

    def fork():
        children.append(os.fork())
        if not children[0]:
            os.read(listening, 1)
            os._exit(0)

    during(monkeypatch, fork)
    try:
        call(tmp_path, table)
        assert is_free(tmp_path / "embkit.lock", fcntl.LOCK_EX) and is_free(tmp_path, fcntl.LOCK_EX)
    finally:
        os.write(speaking, b".")
        os.waitpid(children[0], 0)
        os.close(listening)
        os.close(speaking)


def refuse_to_sync_folders(monkeypatch, code):
    fsync = os.fsync

    def only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", only_files)


def test_a_folder_that_cannot_be_synced_is_saved_to(tmp_path, table, monkeypatch):
    refuse_to_sync_folders(monkeypatch, errno.EINVAL)
    fresh = ek.HashEmbedding(2)
    ek.save(tmp_path / "new", table)
    ek.load(tmp_path / "new", fresh)
    assert fresh.get(torch.tensor([5])).tolist() == [[1, 1]]


def test_a_failing_disk_is_still_an_error(tmp_path, table, monkeypatch):
    refuse_to_sync_folders(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        ek.save(tmp_path, table)
