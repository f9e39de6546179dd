"""What each column is for, and how it becomes a batch."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._base import checks as check
from .._base.batch import Batch, SparseBatch
from . import cells
from .cells import CellError, Chunk
from .formats.delimited import folded
from .formats.tables import array_of

_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")


class _Columns:
    """A chunk's columns by name, whatever their letter case."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self._named = dict[str, list[tuple[str, pa.Array]]]()
        for name, column in chunk.columns:
            self._named.setdefault(folded(name), []).append((name, column))

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._named

    @contextlib.contextmanager
    def values(
        self, name: str, separator: str | None = None
    ) -> Iterator[tuple[pa.Array, np.ndarray | None]]:
        """A column's values and their rows. An error in a value gets its file, line and column."""
        chunk = self.chunk
        found = self._named.get(folded(name), [])
        rows = None
        found = [each for each in found if each[0] == name] or found
        if not found and chunk.ragged:
            found = [(name, pa.nulls(chunk.size, pa.list_(pa.int64())))]
        if len(found) != 1:
            names = str([name for name, _ in chunk.columns])[:300]
            many = "more than one column" if found else "no column"
            raise ValueError(f"{chunk.where(0)}: there is {many} {name!r} among {names}")
        try:
            values, rows = cells.flattened(found[0][1], separator)
            yield values, rows
        except CellError as error:
            row = error.place if rows is None else int(rows[error.place])
            raise ValueError(f"{chunk.where(row)}, column {name!r}: {error}") from None

    def numbers(self, name: str, width: int) -> np.ndarray:
        """`[rows, width]`, with NaN for what is missing."""
        with self.values(name) as (values, rows):
            flat = cells.numbers(values)
            if rows is None and width == 1:
                return flat[:, None]
            counts = (
                ~np.isnan(flat) * 1
                if rows is None
                else np.bincount(rows, minlength=self.chunk.size)
            )
        if (wrong := (counts != 0) & (counts != width)).any():
            where = self.chunk.where(int(wrong.argmax()))
            count = counts[wrong.argmax()]
            raise ValueError(f"{where}, column {name!r}: it has {count} values; expected {width}")
        result = np.full((self.chunk.size, width), np.nan)
        result[counts > 0] = flat[: counts.sum()].reshape(-1, width)
        return result


def _compressed(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a data set's columns were read, so that later files and requests are read alike.

    Attributes:
        label: the label's column, if any.
        sparse: the columns of ids, which are the slots.
        dense: the columns of numbers, each with how many values it has.
        lists: the separator of each column that is split.
        threshold: if set, the label is whether its column reaches this.
        mean, std: if set, a dense value x becomes (sign(x) log(1 + |x|) - mean) / std. One that is
            missing becomes 0, which is then the mean.
        format, names: the text format that was read, and its columns' names if it has no header.
    """

    label: str | None
    sparse: tuple[str, ...]
    dense: Mapping[str, int]
    lists: Mapping[str, str]
    threshold: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    format: str | None = None
    names: tuple[str, ...] | None = None

    @classmethod
    def _choose(cls, chunks: Sequence[Chunk], given: dict[str, Any]) -> "Schema":
        """Fill in the roles that were not given, from the values."""
        label, lists, sparse, dense = (given[key] for key in ("label", "lists", "sparse", "dense"))
        named = {folded(name) for name in (label or "", *lists, *(dense or ()))}
        holders: dict[str, list[_Columns]] = {}
        for chunk in chunks:
            columns = _Columns(chunk)
            for place, (name, column) in enumerate(chunk.columns):
                holders.setdefault(name.strip(), []).append(columns)
                if (
                    sparse is None
                    and place
                    and not name.strip()
                    and column.null_count < len(column)
                ):
                    raise ValueError(f"{chunk.where(0)}: column {place + 1} has values but no name")
        if sparse is None:
            chosen = {
                n: False
                for n in holders
                if not _INDEX.fullmatch(folded(n)) and folded(n) not in named
            }
            for name in chosen if dense is None else ():
                for columns in holders[name]:
                    with columns.values(name) as (values, _):
                        chosen[name] |= not columns.chunk.weights and cells.looks_dense(values)
            own = {folded(name): name for name in lists}
            sparse = [
                own.get(folded(n), n) for n in holders if chosen.get(n) is False or folded(n) in own
            ]
            dense = dense or [name for name, is_dense in chosen.items() if is_dense]
        present = {folded(name): name for name in sparse}
        lists = {present.get(folded(name), name): separator for name, separator in lists.items()}
        sparse = (*sparse, *(name for name in lists if name not in sparse))
        widths = {}
        for name in (*sparse, *(dense or ())):
            if folded(name) not in map(folded, holders):
                raise ValueError(
                    f"{chunks[0].where(0)}: there is no column {name!r} "
                    f"among {list(holders)!s:.300}"
                )
        for name in dense or ():
            with next(c for each in holders.values() for c in each if name in c).values(name) as (
                _,
                rows,
            ):
                counts = np.bincount([0] if rows is None or not len(rows) else rows)
                widths[name] = int(counts[counts > 0][0])
        if not sparse:
            raise ValueError(f"{chunks[0].where(0)}: no column holds ids; name some in sparse")
        check.names(
            "the columns in label, sparse and dense", [n for n in (label, *sparse, *widths) if n]
        )
        return cls(
            label,
            sparse,
            widths,
            lists,
            given["threshold"],
            None,
            None,
            given["format"],
            given["names"],
        )

    def _scaled_to(self, dense: torch.Tensor) -> "Schema":
        means = []
        stds = []
        for column in dense.numpy()[:: len(dense) // 100_000 + 1].T:  # a sample is enough
            values = _compressed(column[~np.isnan(column)]).astype(np.float64)
            means.append(float(values.mean()) if len(values) else 0.0)
            stds.append(float(values.std()) if len(values) and np.ptp(values) else 1.0)
        return dataclasses.replace(self, mean=tuple(means), std=tuple(stds))

    def _scale(self, dense: torch.Tensor | None) -> None:
        """Scale and fill in place."""
        if dense is None:
            return
        if self.mean is not None:
            mean, std = (dense.new_tensor(values) for values in (self.mean, self.std))
            for part in dense.split(1 << 14):
                part.copy_(part.abs().log1p_().copysign_(part).sub_(mean).div_(std))
        dense.nan_to_num_(0)

    def _labels(
        self, columns: _Columns, negatives: set[float], optional: bool
    ) -> torch.Tensor | None:
        if self.label is None or (optional and self.label not in columns):
            return None
        values = columns.numbers(self.label, 1)[:, 0]
        if optional and np.isnan(values).all():
            return None
        wrong = np.isnan(values)
        expected = "a number"
        if self.threshold is None:
            if not negatives:  # 0 or -1, whichever the data uses first
                negatives.update(values[(values == 0) | (values == -1)][:1])
            wrong = (values != 1) & (values != min(negatives, default=0))
            expected = f"{min(negatives, default=0):g} or 1; give a threshold for ratings"
        if wrong.any():
            row = int(wrong.argmax())
            found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
            raise ValueError(
                f"{columns.chunk.where(row)}, column {self.label!r}: "
                f"the label is {found}; expected {expected}"
            )
        return torch.from_numpy(
            (values >= (1 if self.threshold is None else self.threshold)).astype(np.float32)
        )

    def _convert(self, chunk: Chunk, negatives: set[float], optional_label: bool) -> Batch:
        """A chunk's samples, with dense values not yet scaled or filled."""
        columns = _Columns(chunk)
        keys = []
        weights = []
        labels = self._labels(columns, negatives, optional_label)
        offsets = np.zeros(len(self.sparse) * chunk.size + 1, np.int64)
        for name, lengths in zip(
            self.sparse, offsets[1:].reshape(len(self.sparse), -1), strict=True
        ):
            with columns.values(name, self.lists.get(name)) as (values, rows):
                own, present = cells.keys(values)
            if chunk.zero_is_padding:
                present = present & (own != 0)
            lengths[:] = (
                present if rows is None else np.bincount(rows[present], minlength=chunk.size)
            )
            keys.append(own if present.all() else own[present])
            weights += (
                [chunk.weights.get(name, np.ones(len(own)))[present]] if chunk.weights else []
            )
        joined = [torch.from_numpy(np.concatenate(keys)), torch.from_numpy(offsets.cumsum())]
        joined += [torch.from_numpy(np.concatenate(weights, dtype=np.float32))] if weights else []
        dense = [columns.numbers(name, width) for name, width in self.dense.items()]
        features = torch.from_numpy(np.concatenate(dense, 1, dtype=np.float32)) if dense else None
        return Batch(SparseBatch._trusted(self.sparse, *joined), features, labels)

    def encode(self, request: Mapping[str, Any]) -> Batch:
        """A batch of one sample, from raw values by column name; None if one is missing."""
        if not isinstance(request, Mapping):
            raise TypeError(f"request must be a dict by column name, got {check.describe(request)}")
        used = {folded(name) for name in (self.label or "", *self.sparse, *self.dense)}
        columns = [
            (str(n), array_of(n, [value])) for n, value in request.items() if folded(str(n)) in used
        ]
        chunk = Chunk(
            columns, 1, lambda _: "the request", zero_is_padding=self.format == "multislot"
        )
        batch = self._convert(chunk, set(), optional_label=True)
        self._scale(batch.dense)
        return batch

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON or a checkpoint's `metadata`."""
        return {
            k: list(v) if isinstance(v, tuple) else v for k, v in dataclasses.asdict(self).items()
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Schema":
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in values.items()
        }
        return cls(**fields)

    def _roles(self) -> str:
        lists = f", lists={dict(self.lists)}" if self.lists else ""
        return f"label={self.label!r}, sparse={list(self.sparse)}, dense={list(self.dense)}{lists}"
