"""Opening a file or stream: as bytes that can seek, or as blocks of whole UTF-8 lines."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from . import guess

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 4 << 20
_START_BYTES = 4096


class Block(NamedTuple):
    data: bytes
    first_line: int


class _Bytes(io.RawIOBase):
    """Anything that has `read`, as a stream that Python can buffer and look ahead in."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rest = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # A pipe may give a byte at a time, and a stream of text more bytes than were asked for.
        data = bytearray(self._rest)
        while len(data) < len(buffer) and (part := self._stream.read(len(buffer) - len(data))):
            data += part.encode() if isinstance(part, str) else part
        size = min(len(data), len(buffer))
        buffer[:size] = data[:size]
        self._rest = bytes(data[size:])
        return size


class Source:
    """One open file or stream, unpacked if it has a `codec`. `start` is its first bytes."""

    def __init__(self, file: Any, stack: contextlib.ExitStack) -> None:
        self.name = str(file if isinstance(file, Path) else getattr(file, "name", "<stream>"))
        self._stack = stack
        self._file = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
        is_regular = isinstance(file, Path) and file.is_file()
        self._stream = self._file if is_regular else io.BufferedReader(_Bytes(self._file))
        self.codec = guess.compression(self._stream.peek(_START_BYTES))
        with self._naming_damage():
            if self.codec:
                unpacked = pa.CompressedInputStream(pa.PythonFile(self._stream, "r"), self.codec)
                self._stream = io.BufferedReader(_Bytes(unpacked))
            self.start = self._stream.peek(_START_BYTES)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise ValueError(f"{self.name} is damaged text: {error}") from None
        except (OSError, pa.ArrowException) as error:
            if not self.codec:
                raise
            raise ValueError(f"{self.name} is a damaged {self.codec} file: {error}") from None

    def seekable(self) -> IO[bytes]:
        """For a format whose index is at its end. What cannot seek is first copied to disk."""
        if not self.codec and getattr(self._file, "seekable", bool)():
            return self._file
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with self._naming_damage():
            shutil.copyfileobj(self._stream, copy)
        return copy

    def blocks(self) -> Iterator[Block]:
        """The text, with every line ending in a line feed."""
        text = io.TextIOWrapper(self._stream, guess.encoding(self.start), guess.OR_LATIN_1)
        self._stack.enter_context(text)
        line = 1
        with self._naming_damage():
            while start := text.read(BLOCK_BYTES):
                data = (start + self._rest_of_record(text, start, line)).encode()
                data += b"" if data.endswith(b"\n") else b"\n"
                yield Block(data, line)
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))

    def _rest_of_record(self, text: IO[str], start: str, first_line: int) -> str:
        """What takes a block to the end of a line, and out of any quotes."""
        so_far = len(start) - start.rfind("\n") - 1
        lines = [text.readline(max(MAX_LINE_BYTES - so_far, 0) + 1)]
        if so_far + len(lines[0].rstrip("\n")) > MAX_LINE_BYTES:
            line = first_line + start.count("\n")
            raise ValueError(
                f"{self.name}, line {line} is longer than {MAX_LINE_BYTES:,} characters"
            )
        quotes = (start.count('"') if '"' in start else 0) + lines[0].count('"')
        added = 0
        # A quote that is never closed may be an inch mark, so do not follow it for ever.
        while quotes % 2 and added < MAX_LINE_BYTES and (more := text.readline(MAX_LINE_BYTES)):
            lines.append(more)
            quotes += more.count('"')
            added += len(more)
        if not lines[-1].endswith("\n") and added:
            lines.append(self._rest_of_record(text, lines[-1].replace('"', " "), first_line))
        return "".join(lines)
