"""Writing predictions as they come. They take their final names only when all are there."""

import contextlib
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

_HEADER = "prediction\n"


def _write_all(batches: Iterable[list[float]], file: TextIO) -> None:
    file.write(_HEADER)
    for values in batches:
        file.writelines(f"{value:.9g}\n" for value in values)


def write(batches: Iterable[list[float]], out: Path, rows_per_file: int | None) -> list[Path]:
    """One line a sample, in order. Gives the files; with `rows_per_file` they are numbered."""
    if str(out) == "-":
        _write_all(batches, sys.stdout)
        return []
    if out.is_dir():
        raise ValueError(f"--out is the folder {out}; expected a file's name")

    # Renaming would put a regular file in the place of a pipe, a device or a link.
    if out.exists() and not out.is_file():
        if rows_per_file:
            raise ValueError(f"--out is {out}, a pipe or device, which cannot be cut into parts")
        with out.open("w") as file:
            _write_all(batches, file)
        return [out]
    if out.is_symlink() and not rows_per_file:
        with tempfile.TemporaryFile("w+") as whole:
            _write_all(batches, whole)
            whole.seek(0)
            with out.open("w") as file:
                shutil.copyfileobj(whole, file)
        return [out]
    return _write_and_rename(batches, out, rows_per_file)


def _write_and_rename(
    batches: Iterable[list[float]], out: Path, rows_per_file: int | None
) -> list[Path]:
    if rows_per_file and _part(out, 0).exists():
        raise ValueError(f"{_part(out, 0)} exists; old parts must not mix with new, so move them")
    out.parent.mkdir(parents=True, exist_ok=True)
    staged: list[Path] = []
    try:
        with contextlib.ExitStack() as stack:
            file: TextIO = sys.stdout
            room: float = 0  # how many more lines the open file takes
            for values in batches:
                while values:
                    if not room:
                        stack.close()
                        staged.append(out.with_name(f".{uuid.uuid4().hex}.partial"))
                        file = stack.enter_context(staged[-1].open("x"))
                        room = rows_per_file or float("inf")
                        file.write(_HEADER)
                    count = int(min(room, len(values)))
                    file.writelines(f"{value:.9g}\n" for value in values[:count])
                    values = values[count:]
                    room -= count
        if rows_per_file:
            return [path.replace(_part(out, number)) for number, path in enumerate(staged)]
        return [path.replace(out) for path in staged]
    finally:
        for path in staged:
            path.unlink(missing_ok=True)


def _part(out: Path, number: int) -> Path:
    return out.with_stem(f"{out.stem}-{number:05}")
