"""From paths and streams to blocks of whole UTF-8 lines."""

import codecs
import contextlib
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 4 << 20
_MARKS = {
    b"\xef\xbb\xbf": "utf-8-sig",
    b"\xff\xfe\0\0": "utf-32",
    b"\xff\xfe": "utf-16",
    b"\xfe\xff": "utf-16",
}
_ARCHIVES = {b"PK\x03\x04": "a zip or Excel file", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz"}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


class Block(NamedTuple):
    data: bytes
    first_line: int


def expand(path: Any) -> list[Any]:
    """The files that a path, folder, glob or list of them stands for; or an open stream."""
    if hasattr(path, "read"):
        return [path]
    if isinstance(path, list | tuple) and path:
        return [file for each in path for file in expand(each)]
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path, a list of them or an open file, got {path!r:.60}")
    path = Path(path).expanduser()
    if path.is_dir():
        found = [
            p for p in path.rglob("*") if not any(n[0] in "._" for n in p.relative_to(path).parts)
        ]
    elif path.exists():
        return [path]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = sorted(file for file in found if file.is_file())
    if not files:
        raise FileNotFoundError(f"no file matches {path}")
    return files


class Source:
    """One open file or stream, unzipped. `start` is its first bytes, read ahead."""

    def __init__(self, file: Any, stack: contextlib.ExitStack) -> None:
        self.name = str(file if isinstance(file, Path) else getattr(file, "name", "<stream>"))
        self.stream: IO[Any] = (
            stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
        )
        self._pending = b""
        self._unzipped = None
        self.start = self._pending = self._read(4096)
        self.zipped = self.start[:2] == b"\x1f\x8b"
        if self.zipped:
            self._unzipped = gzip.GzipFile(fileobj=_Reader(self._read))
            self.start = self._unzip(4096)
        else:
            self._pending = b""
        for mark, kind in _ARCHIVES.items():
            if self.start.startswith(mark):
                raise ValueError(f"{self.name} is {kind}; expected text, gzipped text or Parquet")

    def _read(self, size: int) -> bytes:
        parts = [self._pending[:size]]
        self._pending = self._pending[size:]
        while (size := size - len(parts[-1])) > 0 and (part := self.stream.read(size)):
            parts.append(part.encode() if isinstance(part, str) else part)
        return b"".join(filter(None, parts))  # one part is returned as it is, with no copy

    def _unzip(self, size: int) -> bytes:
        try:
            return self._read(size) if self._unzipped is None else self._unzipped.read(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.name} is a damaged gzip file: {error}") from None

    def pieces(self) -> Iterator[bytes]:
        yield self.start + self._unzip(BLOCK_BYTES)
        while piece := self._unzip(BLOCK_BYTES):
            yield piece

    def _recoded(self) -> Iterator[bytes]:
        encoding = next(
            (name for mark, name in _MARKS.items() if self.start.startswith(mark)), None
        )
        for first, name in ((1, "utf-16-le"), (0, "utf-16-be")):
            if not encoding and self.start[first::2].count(0) > len(self.start) / 4:
                encoding = name
        if encoding in (None, "utf-8-sig"):
            self.start = self.start.removeprefix(codecs.BOM_UTF8)
            yield from self.pieces()
            return
        try:
            yield from (text.encode() for text in codecs.iterdecode(self.pieces(), encoding))
        except UnicodeError as error:
            raise ValueError(f"{self.name} is damaged {encoding} text: {error}") from None

    def _lines(self) -> Iterator[Block]:
        rest = b""
        line = 1
        for piece in self._recoded():
            # Most pieces are plain, and are copied once.
            if (end := piece.rfind(b"\n") + 1) and not any(
                c in part for c in b'\r"' for part in (rest, piece)
            ):
                data = b"".join([rest, memoryview(piece)[:end]])
                tail = piece[end:]
            else:
                data = rest + piece
                tail = b""
            held = b"\r" if data.endswith(b"\r") else b""  # it may be half of a CRLF
            if b"\r" in data:
                data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
                raise ValueError(
                    f"{self.name}, line {line} is longer than {MAX_LINE_BYTES:,} bytes"
                )
            cut = _last_record_end(data)
            data, rest = data[:cut], data[cut:] + held + tail
            if data:
                yield Block(data, line)
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        if rest:
            yield Block(rest.replace(b"\r", b"\n") + b"\n", line)

    def blocks(self) -> Iterator[Block]:
        """Text that is not UTF-8 is taken as Windows' Latin-1. A file must not be both."""
        seen = set()
        for data, line in self._lines():
            if not data.isascii():
                try:
                    data.decode()
                    seen.add("utf-8")
                    at = re.search(rb"[\x80-\xff]", data).start()  # type: ignore[union-attr]
                except UnicodeDecodeError as error:
                    at = error.start
                    seen.add("latin-1")
                    if _UTF8_LETTER.search(data[:at]):
                        seen.add("utf-8")
                if len(seen) > 1:
                    line += data.count(b"\n", 0, at)
                    raise ValueError(
                        f"{self.name}, line {line}: the file mixes UTF-8 with other bytes"
                    )
                if "latin-1" in seen:
                    data = data.decode("latin-1").translate(_WINDOWS).encode()
            yield Block(data, line)


_WINDOWS = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 160)}


def _last_record_end(data: bytes) -> int:
    """Just after the last line end that is outside quotes; or the very last, if none is."""
    last = cut = data.rfind(b"\n") + 1
    quotes = data.count(b'"', 0, cut) if b'"' in data else 0
    while quotes % 2:
        earlier = data.rfind(b"\n", 0, data.rfind(b'"', 0, cut)) + 1
        quotes = quotes - data.count(b'"', earlier, cut)
        cut = earlier
    return cut or (last if len(data) > MAX_LINE_BYTES else 0)


class _Reader(io.RawIOBase):
    def __init__(self, read: Any) -> None:
        self.read = read  # type: ignore[method-assign]
