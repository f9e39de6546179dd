"""A file of tensors that are mapped, not read: a header, and then each on pages of its own."""

import math
import mmap
import os
import struct
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from embkit_kernels.layout import dtype_name

from .folder import sync
from .manifest import Content, packed, unpacked

VERSION = 1
_KIND = "embkit-frozen"
_MAGIC = b"EMBKITFZ"
_PREFIX = struct.Struct("<8sQ")  # The magic, and the length of the header.
_PAGE = 4096


def _on_a_page(offset: int) -> int:
    return -(-offset // _PAGE) * _PAGE


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else b""


class FrozenWriter:
    """Collects tensors, and writes them after the header that lists them."""

    def __init__(self) -> None:
        self._tensors: list[tuple[int, Tensor]] = []
        self._size = 0

    def add(self, tensors: Mapping[str, Tensor]) -> Content:
        """Gives their entries for the header."""
        entries = {}
        for name, tensor in tensors.items():
            tensor = tensor.cpu().contiguous()
            entries[name] = {
                "dtype": dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "offset": self._size,
                "xxh3": xxhash.xxh3_64_hexdigest(_bytes_of(tensor)),
            }
            self._tensors.append((self._size, tensor))
            self._size = _on_a_page(self._size + tensor.nbytes)
        return entries

    def write(self, path: Path, content: Content) -> None:
        """A new file takes the name, so whoever has mapped the old one keeps it unchanged."""
        header = packed(content | {"bytes": self._size}, _KIND, VERSION)
        start = _on_a_page(_PREFIX.size + len(header))
        staged = path.with_name(f".embkit-{uuid.uuid4().hex}.saving")
        try:
            with staged.open("xb") as file:
                file.write(_PREFIX.pack(_MAGIC, len(header)) + header)
                for offset, tensor in self._tensors:
                    file.seek(start + offset)
                    file.write(_bytes_of(tensor))
                file.truncate(start + self._size)
                file.flush()
                os.fsync(file.fileno())
            os.replace(staged, path)
        finally:
            staged.unlink(missing_ok=True)
        sync(path.parent)


class FrozenReader:
    """Maps a file, and checks its header and its length.

    Attributes:
        content: that of the header, which has this `form`.
    """

    def __init__(self, path: Path, form: Any) -> None:
        self.path = path
        with path.open("rb") as file:
            prefix = file.read(_PREFIX.size)
            if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
                raise ValueError(f"{path} is not a file that save_frozen wrote")
            size = os.fstat(file.fileno()).st_size
            self._check_length(size, _PREFIX.size)
            # Linux would refuse a writable copy that is larger than its memory.
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        header_end = _PREFIX.size + _PREFIX.unpack(prefix)[1]
        self._check_length(size, header_end)
        header = self._pages[_PREFIX.size : header_end]
        self.content, _ = unpacked(path, header, form, _KIND, VERSION)
        self._start = _on_a_page(header_end)
        self._check_length(size, self._start + self.content["bytes"])

    def _check_length(self, size: int, needed: int) -> None:
        if size < needed:
            raise ValueError(f"{self.path} is truncated: it has {size:,} bytes of {needed:,}")

    def damaged(self, what: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {what}")

    def tensor(self, name: str, entry: Content, verify: bool) -> Tensor:
        """A view of the file. Only `verify` reads it."""
        dtype = getattr(torch, entry["dtype"], None)
        if not isinstance(dtype, torch.dtype):
            raise self.damaged(f"{name} has the dtype {entry['dtype']!r}")
        count = math.prod(entry["shape"])
        offset = entry["offset"]
        if offset % _PAGE or offset + count * dtype.itemsize > self.content["bytes"]:
            raise self.damaged(f"the offset and shape of {name} put it outside its pages")
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        if count:
            start = self._start + offset
            with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors.
                tensor = torch.frombuffer(self._pages, dtype=dtype, count=count, offset=start)
        if verify and xxhash.xxh3_64_hexdigest(_bytes_of(tensor)) != entry["xxh3"]:
            raise self.damaged(f"{name} does not match its checksum")
        return tensor.view(entry["shape"])
