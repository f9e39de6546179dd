"""From what `read` is given to a list of files."""

import glob
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

# These list which of a folder's files are current. The rest hold rows that were removed.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class File(NamedTuple):
    """A path or an open stream, and the columns that its folders' names give it."""

    path: Any
    partition: Mapping[str, str | None] = {}


def _in_folder(folder: Path) -> list[Path]:
    import pyarrow.dataset  # It imports pandas, which takes half a second.

    # Given a schema, Arrow lists the files without opening one, so any format will do.
    found = pyarrow.dataset.dataset(str(folder), schema=pa.schema([]), format="csv")
    return list(map(Path, found.files))


def _partition(folders: Path) -> dict[str, str | None]:
    """What folders named like `country=NA` say."""
    names = dict.fromkeys(part.partition("=")[0] for part in folders.parts if "=" in part[1:])
    if not names:
        return {}
    import pyarrow.dataset

    hive = pyarrow.dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    values = pyarrow.dataset.get_partition_keys(hive.parse(f"/{folders.as_posix()}/"))
    return {name: values.get(name) for name in names}


def _refuse_table_logs(folders: set[Path]) -> None:
    for folder, (log, kind) in itertools.product(sorted(folders), _TABLE_LOGS.items()):
        if (folder / log).is_dir():
            raise ValueError(
                f"{folder} is a {kind} table, whose files include removed rows. Load it with "
                "that format's own reader, and give the result to Dataset.from_arrow"
            )


def expand(path: Any) -> list[File]:
    """The files that a path, folder, glob or list of them stands for; or an open stream."""
    if hasattr(path, "read"):
        return [File(path)]
    if isinstance(path, list | tuple) and path:
        return [file for each in path for file in expand(each)]
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path, a list of them or an open file, got {path!r:.60}")
    path = Path(path).expanduser()
    if path.is_dir():
        root = path
        found = _in_folder(path.absolute())
    elif path.exists():
        return [File(path)]
    else:
        root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
        found = [Path(name).absolute() for name in glob.glob(str(path), recursive=True)]
    files = sorted(file.relative_to(root.absolute()) for file in found if file.is_file())
    if not files:
        raise FileNotFoundError(f"no file matches {path}")
    _refuse_table_logs({root / folder for file in files for folder in file.parents})
    return [File(root / file, _partition(file.parent)) for file in files]
