"""What each column is for, and how it becomes a batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._base import checks as check
from .._base.batch import Batch, SparseBatch
from . import cells
from .cells import Chunk, folded
from .columns import Columns
from .formats.arrow import array_of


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

    def _folded_names(self) -> set[str]:
        """The columns that have a role."""
        return {folded(name) for name in (self.label or "", *self.sparse, *self.dense)}

    def _scaled_to(self, dense: torch.Tensor) -> "Schema":
        """This schema, with the mean and standard deviation of those raw dense values."""
        stride = len(dense) // 100_000 + 1  # that many rows estimate them well enough
        means = []
        stds = []
        for column in dense.numpy()[::stride].T:
            values = _compressed(column[~np.isnan(column)]).astype(np.float64)
            means.append(float(values.mean()) if len(values) else 0.0)
            stds.append(float(values.std()) if len(values) and np.ptp(values) else 1.0)
        return dataclasses.replace(self, mean=tuple(means), std=tuple(stds))

    def _scale(self, dense: torch.Tensor | None) -> None:
        """Scale dense values in place, and fill the missing ones with 0."""
        if dense is None:
            return
        if self.mean is not None:
            mean = dense.new_tensor(self.mean)
            std = dense.new_tensor(self.std)
            for part in dense.split(1 << 14):  # in parts, to keep the temporaries small
                part.copy_(part.abs().log1p_().copysign_(part).sub_(mean).div_(std))
        dense.nan_to_num_(0)

    def _labels(
        self, columns: Columns, negative_labels: set[float], optional: bool
    ) -> torch.Tensor | None:
        """A chunk's labels as 0 or 1.

        Data may write a negative as 0 or as -1, but not both. `negative_labels` remembers from
        chunk to chunk which came first.
        """
        if self.label is None or (optional and self.label not in columns):
            return None
        values = columns.numbers(self.label, 1)[:, 0]
        if optional and np.isnan(values).all():
            return None
        if self.threshold is None:
            if not negative_labels:
                negative_labels.update(values[(values == 0) | (values == -1)][:1])
            negative = min(negative_labels, default=0)
            wrong = (values != 1) & (values != negative)
            expected = f"{negative:g} or 1; give a threshold for ratings"
        else:
            wrong = np.isnan(values)
            expected = "a number"
        if wrong.any():
            row = int(wrong.argmax())
            found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
            raise ValueError(
                f"{columns.chunk.where(row)}, column {self.label!r}: "
                f"the label is {found}; expected {expected}"
            )
        threshold = 1 if self.threshold is None else self.threshold
        return torch.from_numpy((values >= threshold).astype(np.float32))

    def _sparse_batch(self, columns: Columns) -> SparseBatch:
        chunk = columns.chunk
        keys = []
        weights = []
        # Bag lengths go after a leading 0, so that their running sum is the offsets.
        padded_lengths = np.zeros(len(self.sparse) * chunk.size + 1, np.int64)
        lengths = padded_lengths[1:].reshape(len(self.sparse), -1)
        for slot, name in enumerate(self.sparse):
            with columns.values(name, self.lists.get(name)) as (values, rows):
                slot_keys, present = cells.keys(values)
            if chunk.zero_is_padding:
                present = present & (slot_keys != 0)
            if rows is None:
                lengths[slot] = present
            else:
                lengths[slot] = np.bincount(rows[present], minlength=chunk.size)
            keys.append(slot_keys if present.all() else slot_keys[present])
            if chunk.weights:
                weights.append(chunk.weights.get(name, np.ones(len(slot_keys)))[present])
        return SparseBatch._trusted(
            self.sparse,
            torch.from_numpy(np.concatenate(keys)),
            torch.from_numpy(padded_lengths.cumsum()),
            torch.from_numpy(np.concatenate(weights, dtype=np.float32)) if weights else None,
        )

    def _dense_features(self, columns: Columns) -> torch.Tensor | None:
        if not self.dense:
            return None
        parts = [columns.numbers(name, width) for name, width in self.dense.items()]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def _convert(self, chunk: Chunk, negative_labels: set[float], optional_label: bool) -> Batch:
        """A chunk's samples, with dense values not yet scaled or filled."""
        columns = Columns(chunk)
        labels = self._labels(columns, negative_labels, optional_label)
        return Batch(self._sparse_batch(columns), self._dense_features(columns), labels)

    def encode(self, request: Mapping[str, Any]) -> Batch:
        """A batch of one sample, from raw values by column name; None if one is missing."""
        if not isinstance(request, Mapping):
            raise TypeError(f"request must be a dict by column name, got {check.describe(request)}")
        used = self._folded_names()
        columns = [
            (str(name), array_of(name, [value]))
            for name, value in request.items()
            if folded(str(name)) in used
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
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(self).items()
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Schema":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
        }
        return cls(**fields)

    def _roles(self) -> str:
        lists = f", lists={dict(self.lists)}" if self.lists else ""
        return f"label={self.label!r}, sparse={list(self.sparse)}, dense={list(self.dense)}{lists}"
