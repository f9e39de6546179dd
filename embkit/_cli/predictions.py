"""Writing predictions as they come. They take their final names only when all are there."""

import contextlib
import csv
import json
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

Row = Sequence[Any]

_AS_TEXT: dict[str, Any] = {"encoding": "utf-8", "newline": ""}


def _cells(column: Any) -> list[Any]:
    """An Arrow column's values for a CSV. A list is written as JSON."""
    import pyarrow as pa

    if pa.types.is_nested(column.type):
        return [
            None if value is None else json.dumps(value, ensure_ascii=False, default=str)
            for value in column.to_pylist()
        ]
    if isinstance(column.type, pa.BaseExtensionType):
        return column.to_pylist()
    return column.cast(pa.large_string()).to_pylist()


def rows_of(columns: Any, kept: list[str], predictions: Any) -> list[Row]:
    """For each sample, those of its cells in an Arrow table, and then its predictions."""
    if lacking := [name for name in kept if name not in columns.column_names]:
        raise ValueError(f"some of the log has no column {lacking[0]!r} for --keep")
    cells = [_cells(columns[name]) for name in kept]
    for values in predictions.view(len(predictions), -1).T.tolist():
        cells.append([f"{value:.9g}" for value in values])
    return list(zip(*cells, strict=True))


def _write_rows(file: TextIO, rows: list[Row]) -> None:
    csv.writer(file, lineterminator="\n").writerows(rows)


def _write_all(header: Row, batches: Iterable[list[Row]], file: TextIO) -> None:
    _write_rows(file, [header])
    for rows in batches:
        _write_rows(file, rows)


def write(
    header: Row, batches: Iterable[list[Row]], out: Path, rows_per_file: int | None
) -> list[Path]:
    """One line a sample, in order. Gives the files; with `rows_per_file` they are numbered."""
    if str(out) == "-":
        _write_all(header, batches, sys.stdout)
        return []
    if out.is_dir():
        raise ValueError(f"--out is the folder {out}; expected a file's name")

    # Renaming would put a regular file in the place of a pipe, a device or a link.
    if out.exists() and not out.is_file():
        if rows_per_file:
            raise ValueError(f"--out is {out}, a pipe or device, which cannot be cut into parts")
        with out.open("w", **_AS_TEXT) as file:
            _write_all(header, batches, file)
        return [out]
    if out.is_symlink() and not rows_per_file:
        with tempfile.TemporaryFile("w+", **_AS_TEXT) as whole:
            _write_all(header, batches, whole)
            whole.seek(0)
            with out.open("w", **_AS_TEXT) as file:
                shutil.copyfileobj(whole, file)
        return [out]
    return _write_and_rename(header, batches, out, rows_per_file)


def _write_and_rename(
    header: Row, batches: Iterable[list[Row]], out: Path, rows_per_file: int | None
) -> list[Path]:
    if rows_per_file and _part(out, 0).exists():
        raise ValueError(f"{_part(out, 0)} exists; old parts must not mix with new, so move them")
    out.parent.mkdir(parents=True, exist_ok=True)
    staged: list[Path] = []
    try:
        with contextlib.ExitStack() as stack:
            file: TextIO = sys.stdout
            room: float = 0  # how many more lines the open file takes
            for rows in batches:
                while rows:
                    if not room:
                        stack.close()
                        staged.append(out.with_name(f".{uuid.uuid4().hex}.partial"))
                        file = stack.enter_context(staged[-1].open("x", **_AS_TEXT))
                        room = rows_per_file or float("inf")
                        _write_rows(file, [header])
                    count = int(min(room, len(rows)))
                    _write_rows(file, rows[:count])
                    rows = rows[count:]
                    room -= count
        if rows_per_file:
            return [path.replace(_part(out, number)) for number, path in enumerate(staged)]
        return [path.replace(out) for path in staged]
    finally:
        for path in staged:
            path.unlink(missing_ok=True)


def _part(out: Path, number: int) -> Path:
    return out.with_stem(f"{out.stem}-{number:05}")
