"""A checkpoint's files: checked on reading, and replaced all at once on writing."""

import contextlib
import itertools
import json
import os
import re
import sys
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from torch import Tensor

from .._base.ranks import Ranks

VERSION = 1
MANIFEST = "embkit.json"
SEGMENT_BYTES = 32 << 20
_SEGMENT = re.compile(r"embkit-[0-9a-f]{32}-[0-9]+\.safetensors")
_JOURNAL = re.compile(r"embkit-[0-9a-f]{32}\.saving")

Segment = dict[str, Any]
Content = dict[str, Any]


@contextlib.contextmanager
def locked(folder: Path, writing: bool) -> Iterator[None]:
    """One writer or many readers, so that no save removes what a load is about to read."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        except OSError as error:  # as on some network file systems
            if writing:
                warnings.warn(
                    f"{folder} cannot be locked ({error}); save from one process only", stacklevel=5
                )
        yield
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    """Make the folder's list of files survive a crash."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write(path: Path, data: bytes) -> None:
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _checksum(content: Content) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh64_hexdigest(canonical.encode())


def files_of(content: Content | None) -> set[str]:
    """The names of the segments that a manifest needs."""
    if not content:
        return set()
    files = set()
    for part in (content["dense"], *content["tables"].values()):
        for segment in (*part["segments"], *part.get("policy", ())):
            files.add(segment["file"])
    return files


def read_manifest(folder: Path) -> Content:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "embkit":
        raise ValueError(f"{path} is not an embkit manifest")
    version = manifest.get("version")
    if version not in range(1, VERSION + 1):
        raise ValueError(f"{path} has format version {version}; this embkit reads up to {VERSION}")
    content: Any = manifest.get("content")
    if manifest.get("checksum") != _checksum(content):
        raise ValueError(f"{path} is damaged: it does not match its checksum")
    for name in files_of(content):
        if not _SEGMENT.fullmatch(name):
            raise ValueError(f"{path} names {name!r}, which is not a segment in its folder")
    return {"metadata": None, **content}


def check_size(folder: Path, segment: Segment) -> None:
    path = folder / segment["file"]
    size = path.stat().st_size
    if size != segment["bytes"]:
        raise ValueError(f"{path} is damaged: it has {size:,} bytes; expected {segment['bytes']:,}")


def read_segment(folder: Path, segment: Segment) -> dict[str, Tensor]:
    path = folder / segment["file"]
    check_size(folder, segment)
    data = path.read_bytes()
    if xxhash.xxh64_hexdigest(data) != segment["xxh64"]:
        raise ValueError(f"{path} is damaged: it does not match its checksum")
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None


class Writer:
    """One save. Until `commit`, the folder still holds the checkpoint that it held before.

    A journal, written first, names this save and the files that it may outdate. Whatever a journal
    covers and the manifest does not is deleted afterwards: by this save, or else by the next.
    Of several ranks, all add segments, and the first enters and commits.
    """

    def __init__(self, folder: Path, previous: Content | None, ranks: Ranks) -> None:
        self.id = ranks.all_gather_object(uuid.uuid4().hex)[0]
        self._folder = folder
        self.previous = previous
        self._stem = f"embkit-{self.id}"
        self._journal = folder / f"{self._stem}.saving"
        # Each rank numbers its segments apart from the others'.
        self._numbers = itertools.count(ranks.rank, ranks.size)

    def check_shared(self) -> None:
        if not self._journal.exists():
            raise OSError(
                f"{self._folder} is not the folder that rank 0 sees; ranks must share one"
            )

    def __enter__(self) -> "Writer":
        self._tidy()
        try:
            _write(self._journal, "\n".join(files_of(self.previous)).encode())
            sync(self._folder)
        except BaseException:
            self._tidy()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self._tidy()

    def _current(self) -> Content | None:
        return read_manifest(self._folder) if (self._folder / MANIFEST).exists() else None

    def _tidy(self) -> None:
        """Delete every journal, and the files that it covers but the manifest does not need."""
        folder = self._folder
        keep = files_of(self._current())
        names = {path.name for path in folder.iterdir()}
        for journal in filter(_JOURNAL.fullmatch, names):
            stem = journal.removesuffix(".saving")
            outdated = set((folder / journal).read_text(errors="replace").split())
            if outdated - keep:
                sync(folder)  # or a crash could bring back the manifest that needs them
            for name in filter(_SEGMENT.fullmatch, names - keep):
                if name.startswith(stem) or name in outdated:
                    (folder / name).unlink(missing_ok=True)
            (folder / f"{stem}.json").unlink(missing_ok=True)
            (folder / journal).unlink()

    def add(self, tensors: Mapping[str, Tensor]) -> Segment:
        """Write one segment, and return its entry for the manifest."""
        on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        data = safetensors.torch.save(on_host)
        name = f"{self._stem}-{next(self._numbers):05}.safetensors"
        _write(self._folder / name, data)
        return {"file": name, "bytes": len(data), "xxh64": xxhash.xxh64_hexdigest(data)}

    def commit(self, content: Content) -> None:
        """Replace the manifest. That one rename switches from the old checkpoint to the new."""
        content = {"id": self.id, **content}
        manifest = {"format": "embkit", "version": VERSION, "checksum": _checksum(content)}
        staged = self._folder / f"{self._stem}.json"
        _write(staged, json.dumps(manifest | {"content": content}, indent=1).encode())
        sync(self._folder)
        # Where locks do not work, another save may have committed, or tidied our files away.
        needed = [self._journal, *(self._folder / name for name in files_of(content))]
        if self._current() != self.previous or not all(path.exists() for path in needed):
            raise OSError(
                f"another save to {self._folder} ran at the same time; this one was dropped"
            )
        os.replace(staged, self._folder / MANIFEST)
        sync(self._folder)
