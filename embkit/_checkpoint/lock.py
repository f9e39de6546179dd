"""One writer or many readers of a folder, so that no save removes what a load is about to read."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

LOCK_FILE = "embkit.lock"

_open_here: set[int] = set()  # The descriptors through which this process holds or awaits a lock.


def _close_in_child() -> None:
    """A child shares its parent's locks, and would keep them if the parent were killed."""
    while _open_here:
        os.close(_open_here.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def _flocked(path: Path, flags: int, writing: bool) -> Iterator[None]:
    descriptor = os.open(path, flags, 0o666)
    process = os.getpid()
    try:
        _open_here.add(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield
    finally:
        if os.getpid() == process:
            _open_here.discard(descriptor)
            # Closing alone would not unlock, if a child that C code forked has the descriptor too.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path, writing: bool) -> Iterator[None]:
    """Wait for the folder, and hold it. Where nothing can be locked, a writer warns and goes on."""
    if sys.platform == "win32":
        yield
        return
    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))  # It raises if there is no folder.
    with contextlib.ExitStack() as held:
        # The first release locked only the folder itself, and its checkpoints have no lock file.
        with contextlib.suppress(OSError):
            held.enter_context(_flocked(folder, os.O_RDONLY, writing))
        # NFS shares a lock between machines only if it is on a regular file.
        flags = os.O_RDWR | os.O_CREAT if writing else os.O_RDONLY
        try:
            held.enter_context(_flocked(folder / LOCK_FILE, flags, writing))
        except OSError as error:
            if writing:
                warnings.warn(
                    f"{folder} cannot be locked ({error}); save from one process only", stacklevel=5
                )
        yield
