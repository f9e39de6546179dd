"""Deciding from their values which columns hold ids and which hold dense features."""

import re
from collections.abc import Sequence

import numpy as np

from .._base import checks as check
from .cells import Chunk, folded, looks_dense
from .columns import Columns
from .options import Options
from .schema import Schema

# What pandas calls the row index that it writes beside the data. The name may also be empty.
_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")


def _refuse_unnamed_columns(chunk: Chunk) -> None:
    """Only the first column may have values and no name, since it is then a row index."""
    for position, (name, column) in enumerate(chunk.columns):
        if position > 0 and not name.strip() and column.null_count < len(column):
            raise ValueError(f"{chunk.where(0)}: column {position + 1} has values but no name")


def _is_dense(name: str, chunks: Sequence[Columns]) -> bool:
    dense = False
    for columns in chunks:
        with columns.values(name) as (values, _):
            if not columns.chunk.weights and looks_dense(values):  # only ids have weights
                dense = True
    return dense


def _infer_roles(
    chunks_with: dict[str, list[Columns]], options: Options
) -> tuple[list[str], Sequence[str]]:
    """The sparse and the dense columns, when the user has not listed the sparse ones."""
    assigned = {
        folded(name) for name in (options.label or "", *options.lists, *(options.dense or ()))
    }
    list_names = {folded(name): name for name in options.lists}
    sparse = []
    dense = []
    for name, chunks in chunks_with.items():
        if folded(name) in list_names:
            sparse.append(list_names[folded(name)])
        elif folded(name) in assigned or _INDEX.fullmatch(folded(name)):
            continue
        elif options.dense is None and _is_dense(name, chunks):
            dense.append(name)
        else:
            sparse.append(name)
    return sparse, options.dense or dense


def _width(name: str, chunks_with: dict[str, list[Columns]]) -> int:
    """How many values a dense column has: as many as its first row that has any."""
    columns = next(each for chunks in chunks_with.values() for each in chunks if name in each)
    with columns.values(name) as (_, rows):
        if rows is None or len(rows) == 0:
            return 1
        return int(np.count_nonzero(rows == rows[0]))


def infer_schema(chunks: Sequence[Chunk], options: Options) -> Schema:
    """The schema for these chunks. Roles that the user did not give come from the values."""
    chunks_with: dict[str, list[Columns]] = {}  # for each column's name, the chunks that have it
    for chunk in chunks:
        if options.sparse is None:
            _refuse_unnamed_columns(chunk)
        columns = Columns(chunk)
        for name, _ in chunk.columns:
            chunks_with.setdefault(name.strip(), []).append(columns)

    sparse = options.sparse
    dense = options.dense or ()
    if sparse is None:
        sparse, dense = _infer_roles(chunks_with, options)

    # A column that is split is a slot too. Where `sparse` names it, that spelling wins.
    spelling = {folded(name): name for name in sparse}
    lists = {spelling.get(folded(name), name): sep for name, sep in options.lists.items()}
    sparse = (*sparse, *(name for name in lists if name not in sparse))

    present = {folded(name) for name in chunks_with}
    for name in (*sparse, *dense):
        if folded(name) not in present:
            raise ValueError(
                f"{chunks[0].where(0)}: there is no column {name!r} "
                f"among {list(chunks_with)!s:.300}"
            )
    widths = {name: _width(name, chunks_with) for name in dense}
    if not sparse:
        raise ValueError(f"{chunks[0].where(0)}: no column holds ids; name some in sparse")
    used = [name for name in (options.label, *sparse, *widths) if name]
    check.names("the columns in label, sparse and dense", used)
    return Schema(
        label=options.label,
        sparse=sparse,
        dense=widths,
        lists=lists,
        threshold=options.threshold,
        format=options.found_format,
        names=options.names,
    )
