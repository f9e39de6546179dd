"""A checkpoint's files: checked on reading, and replaced all at once on writing."""

import errno
import itertools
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
from .._storage.features.changes import Save
from .forms import SEGMENT_NAME
from .manifest import (
    DELTA_NAME,
    MANIFEST,
    VERSION,
    Content,
    Manifests,
    Segment,
    delta_name,
    packed,
    save_of,
    segments_in,
)
from .names import matched

SEGMENT_BYTES = 32 << 20
_SMALL_FILE = 1 << 20
_JOURNAL = re.compile(r"embkit-[0-9a-f]{32}\.saving")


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


def check_size(folder: Path, segment: Segment) -> None:
    path = folder / segment["file"]
    size = path.stat().st_size
    if size != segment["bytes"]:
        raise ValueError(f"{path} is damaged: it has {size:,} bytes; expected {segment['bytes']:,}")


def _check_sum(path: Path, data: bytes, segment: Segment) -> None:
    if xxhash.xxh64_hexdigest(data) != segment["xxh64"]:
        raise ValueError(f"{path} is damaged: it does not match its checksum")


def check_files(folder: Path, content: Content) -> None:
    """Raise unless every segment of one save has arrived whole."""
    for segment in segments_in(content):
        check_size(folder, segment)
        path = folder / segment["file"]
        _check_sum(path, path.read_bytes(), segment)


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
        _check_sum(path, data, segment)
        try:
            return safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from None


class Writer:
    """One save. Until `commit`, the folder still holds the checkpoint that it held before.

    A journal, written first, names this save and the files that it may outdate. Whatever a journal
    covers and the manifest does not is deleted afterwards: by this save, or else by the next.
    Of several ranks, all add segments, and the first enters and commits.

    Attributes:
        save: what the folder will hold.
        replaced: the id of the base that it holds now, if any.
    """

    def __init__(
        self, manifests: Manifests, previous: Content | None, is_delta: bool, ranks: Ranks
    ) -> None:
        self.id = ranks.all_gather_object(uuid.uuid4().hex)[0]
        self.save = Save(self.id, 0, self.id)
        self.replaced = save_of(previous).base if previous else None
        self._parent = previous if is_delta else None
        if self._parent:
            base, number, _ = save_of(self._parent)
            self.save = Save(base, number + 1, self.id)
        self._manifests = manifests
        self._folder = manifests.folder
        self._stem = f"embkit-{self.id}"
        self._journal = self._folder / f"{self._stem}.saving"
        # Each rank numbers its segments apart from the others'.
        self._numbers = itertools.count(ranks.rank, ranks.size)

    def check_shared(self) -> None:
        if not self._journal.exists():
            raise OSError(
                f"{self._folder} is not the folder that rank 0 sees; ranks must share one"
            )

    def __enter__(self) -> "Writer":
        self._tidy()
        outdated = () if self._parent else self._manifests.files()
        try:
            _write(self._journal, "\n".join(outdated).encode())
            sync(self._folder)
        except BaseException:
            self._tidy()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self._tidy()

    def _tidy(self) -> None:
        """Delete every journal, and the files that it covers but the manifest does not need."""
        folder = self._folder
        keep = self._manifests.files()
        names = {path.name for path in folder.iterdir()}
        for journal in filter(_JOURNAL.fullmatch, names):
            stem = journal.removesuffix(".saving")
            outdated = set((folder / journal).read_text(errors="replace").split())
            if outdated - keep:
                sync(folder)  # or a crash could bring back the manifest that needs them
            for name in names - keep:
                is_own = SEGMENT_NAME.fullmatch(name) and name.startswith(stem)
                is_ours = SEGMENT_NAME.fullmatch(name) or DELTA_NAME.fullmatch(name)
                if is_own or (is_ours and name in outdated):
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

    def _put(self, name: str, content: Content) -> None:
        """Write a manifest. It gets its name in one rename, once all that it lists is on disk."""
        staged = self._folder / f"{self._stem}.json"
        _write(staged, packed(content))
        sync(self._folder)
        # Where locks do not work, another save may have committed, or tidied our files away.
        needed = [self._journal, *(self._folder / each["file"] for each in segments_in(content))]
        base = self._manifests.base_if_any()
        is_taken = name != MANIFEST and (self._folder / name).exists()
        if is_taken or (base and base["id"]) != self.replaced or not all(map(Path.exists, needed)):
            raise OSError(
                f"another save to {self._folder} ran at the same time; this one was dropped"
            )
        os.replace(staged, self._folder / name)
        sync(self._folder)

    def commit(self, content: Content) -> None:
        """Switch the folder from what it held to this save."""
        content = {"id": self.id, **content}
        if self._parent is None:
            self._put(MANIFEST, content)
            return
        if self._manifests.version() < VERSION and self.save.number == 1:
            # A release that knows only format 1 must refuse the folder, or it would miss the delta.
            self._put(MANIFEST, self._parent)
        # The first release's names hold wrappers' parts, and a delta keeps to its base's names.
        names = matched(self._parent["tables"], content["tables"])
        content["tables"] = {old: content["tables"][new] for old, new in names.items()}
        content["optimizers"] = self._parent["optimizers"]
        base, number, _ = self.save
        place = {"base": base, "number": number, "parent": self._parent["id"]}
        self._put(delta_name(base, number), content | place)
