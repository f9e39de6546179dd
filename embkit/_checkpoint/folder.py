"""A checkpoint's files: checked on reading, and replaced all at once on writing."""

import errno
import itertools
import json
import os
import re
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import safetensors.torch
import xxhash
from torch import Tensor

from .._base.ranks import Ranks
from .forms import CONTENT, SEGMENT_NAME, check_form

VERSION = 1
MANIFEST = "embkit.json"
SEGMENT_BYTES = 32 << 20
_SMALL_FILE = 1 << 20
_JOURNAL = re.compile(r"embkit-[0-9a-f]{32}\.saving")

Segment = dict[str, Any]
Content = dict[str, Any]


def sync(folder: Path) -> None:
    """Make the folder's list of files survive a crash, where the file system can."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some network mounts
            raise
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
    files = {segment["file"] for segment in content.get("attachments", {}).values()}
    for part in (content["dense"], *content["tables"].values()):
        for segment in (*part["segments"], *part.get("policy", ())):
            files.add(segment["file"])
    return files


def read_manifest(folder: Path) -> Content:
    return _parsed(folder / MANIFEST, (folder / MANIFEST).read_bytes())


def _parsed(path: Path, data: bytes) -> Content:
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "embkit":
        raise ValueError(f"{path} is not an embkit manifest: its format is not 'embkit'")
    version = manifest.get("version")
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}; this embkit reads up to {VERSION}"
        )
    content: Any = manifest.get("content")
    if manifest.get("checksum") != _checksum(content):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    check_form(content, CONTENT, f"{path} is damaged: content")
    return {"metadata": None, **content}


def check_size(folder: Path, segment: Segment) -> None:
    path = folder / segment["file"]
    size = path.stat().st_size
    if size != segment["bytes"]:
        raise ValueError(f"{path} is damaged: it has {size:,} bytes; expected {segment['bytes']:,}")


def _leaves_descriptors_free(file: BinaryIO) -> bool:
    """Whether half of what this process may open is left, as each file takes the lowest number."""
    if sys.platform == "win32":  # There, an open file would make a save fail.
        return False
    return file.fileno() < os.sysconf("SC_OPEN_MAX") // 2


class Reader:
    """Reads a folder's segments, and checks them.

    A load reads a training table's segments twice, and changes the table in the second pass. Where
    locks do not work, a save may delete them in between. So those read with `keep` stay within
    reach until the reader is closed: some small ones in memory, and the rest as open files.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._in_memory: dict[str, bytes] = {}
        self._memory_left = SEGMENT_BYTES
        self._open: dict[str, BinaryIO] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for file in self._open.values():
            file.close()

    def _bytes(self, segment: Segment, keep: bool) -> bytes:
        name = segment["file"]
        if name not in self._in_memory and name not in self._open:
            check_size(self.folder, segment)
            if keep:
                self._keep(name, segment["bytes"])
        if name in self._in_memory:
            return self._in_memory[name]
        if name in self._open:
            self._open[name].seek(0)
            return self._open[name].read()
        return (self.folder / name).read_bytes()

    def _keep(self, name: str, size: int) -> None:
        path = self.folder / name
        if size <= min(self._memory_left, _SMALL_FILE):
            self._in_memory[name] = path.read_bytes()
            self._memory_left -= size
            return
        file = path.open("rb", buffering=0)
        if _leaves_descriptors_free(file):
            self._open[name] = file
        else:
            file.close()

    def read(self, segment: Segment, keep: bool = False) -> dict[str, Tensor]:
        path = self.folder / segment["file"]
        data = self._bytes(segment, keep)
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
        self._previous = previous
        self._manifests: dict[bytes, Content] = {}  # With many tables, parsing one takes long.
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
            _write(self._journal, "\n".join(files_of(self._previous)).encode())
            sync(self._folder)
        except BaseException:
            self._tidy()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self._tidy()

    def _current(self) -> Content | None:
        path = self._folder / MANIFEST
        if not path.exists():
            return None
        data = path.read_bytes()
        if data not in self._manifests:
            self._manifests[data] = _parsed(path, data)
        return self._manifests[data]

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
            for name in filter(SEGMENT_NAME.fullmatch, names - keep):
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
        data = json.dumps(manifest | {"content": content}, indent=1).encode()
        self._manifests[data] = content
        _write(staged, data)
        sync(self._folder)
        # Where locks do not work, another save may have committed, or tidied our files away.
        needed = [self._journal, *(self._folder / name for name in files_of(content))]
        if self._current() != self._previous or not all(path.exists() for path in needed):
            raise OSError(
                f"another save to {self._folder} ran at the same time; this one was dropped"
            )
        os.replace(staged, self._folder / MANIFEST)
        sync(self._folder)
