"""What each column is for, and how it becomes a batch."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._base import checks as check
from .._base.batch import Batch, SparseBatch
from . import cells
from .cells import Chunk, folded
from .columns import Columns
from .formats.arrow import array_of
from .numbers import with_commas_as_points

_PART = 1 << 12  # Rows scaled at once, so that temporaries stay in cache.
_LABEL = re.compile(r"-?[01](\.0*)?")


def _compressed(values: np.ndarray) -> np.ndarray:
    # In float64, torch's logarithm is several times as fast as NumPy's.
    logs = torch.from_numpy(np.abs(values)).log1p_().numpy()
    return np.copysign(logs, values, out=logs)


def _some_rows(values: torch.Tensor) -> np.ndarray:
    """Up to 100,000, which estimate a mean and a deviation well enough."""
    return values.numpy()[:: len(values) // 100_000 + 1]


def _in_parts(change: Callable[[np.ndarray], np.ndarray], values: torch.Tensor) -> torch.Tensor:
    source = values.numpy()
    out = np.empty(source.shape, np.float32)
    for start in range(0, len(source), _PART):
        out[start : start + _PART] = change(source[start : start + _PART])
    return torch.from_numpy(out)


@dataclasses.dataclass
class Progress:
    """What reading remembers from chunk to chunk.

    Attributes:
        negative_labels: data may write a negative as 0 or as -1, but not both. This has the first.
        words: for each column, how many cells were not blank but were taken as missing.
        decimal: the decimal mark, if the user has given it for these very files.
    """

    negative_labels: set[float] = dataclasses.field(default_factory=set)
    words: Counter[str] = dataclasses.field(default_factory=Counter)
    decimal: str | None = None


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
        format, names: the format that was read, and its columns' names if it has no header.
        delimiter, quoted, decimal: how delimited text was written. The last two are as for `read`.
        missing, key_rule: as for `read`. A schema that was stored without a rule has rule 1.
        ignored: the columns that were left out.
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
    delimiter: str | None = None
    quoted: bool | None = None
    decimal: str | None = None
    missing: tuple[str, ...] | None = None
    ignored: tuple[str, ...] = ()
    key_rule: int = 1

    def _folded_names(self) -> set[str]:
        """The columns that have a role."""
        return {folded(name) for name in (self.label or "", *self.sparse, *self.dense)}

    def _meaning(self) -> "Schema":
        """Without what only describes the file that was read."""
        plain: dict[str, Any] = dict.fromkeys(["format", "delimiter", "quoted", "decimal"])
        return dataclasses.replace(self, ignored=(), **plain)

    def _fitted_to(self, logs: np.ndarray) -> "Schema":
        """This schema, with the mean and standard deviation of those compressed values."""
        means = []
        stds = []
        for column in logs.T.copy():
            values = column.compress(~np.isnan(column))
            mean = float(values.mean()) if len(values) else 0.0
            # Values that differ only by rounding, as 0.3 and 0.1 + 0.2 do, are one constant.
            varies = len(values) and np.ptp(values) > 1e-13 * abs(mean)
            means.append(mean)
            stds.append(float(values.std()) if varies else 1.0)
        return dataclasses.replace(self, mean=tuple(means), std=tuple(stds))

    def _scaled_to(self, raw: torch.Tensor) -> "Schema":
        return self._fitted_to(_compressed(_some_rows(raw)))

    def _standardised(self, logs: np.ndarray) -> np.ndarray:
        # A missing value becomes -0.0, which acts as 0 but which `_logs` can tell from a true one.
        scaled = ((logs - np.array(self.mean)) / np.array(self.std)).astype(np.float32)
        scaled += 0.0
        return torch.from_numpy(scaled).nan_to_num_(-0.0).numpy()

    def _logs(self, scaled: np.ndarray) -> np.ndarray:
        """The reverse of `_standardised`."""
        was_missing = (scaled == 0) & np.signbit(scaled)
        return np.where(was_missing, np.nan, scaled * np.array(self.std) + np.array(self.mean))

    def _scaled(self, raw: torch.Tensor | None) -> torch.Tensor | None:
        """Raw float64 values as features. In float32, close values would share a logarithm."""
        if raw is None:
            return None
        if self.mean is None:
            return raw.float().nan_to_num_(0)
        return _in_parts(lambda part: self._standardised(_compressed(part)), raw)

    def _refitted(self, scaled: torch.Tensor) -> "Schema":
        """This schema, with the mean and standard deviation of those of its features alone."""
        return self._fitted_to(self._logs(_some_rows(scaled)))

    def _rescaled(self, scaled: torch.Tensor, source: "Schema") -> torch.Tensor:
        """The features that `source` gave, as this schema would have given them."""
        return _in_parts(lambda part: self._standardised(source._logs(part)), scaled)

    def _numbers(self, columns: Columns, name: str, width: int, progress: Progress) -> np.ndarray:
        # The schema's decimal mark is that of the training file, so only such files follow it.
        is_alike = columns.chunk.delimiter == self.delimiter
        decimal = progress.decimal or (self.decimal if is_alike else None)
        missing = self.missing
        if missing and name == self.label:  # 0 may mark a missing id, and still be a label.
            missing = tuple(word for word in missing if not _LABEL.fullmatch(word))
        values, words = columns.numbers(name, width, self.lists.get(name), missing, decimal)
        progress.words[name] += words
        return values

    def _labels(self, columns: Columns, progress: Progress, optional: bool) -> torch.Tensor | None:
        """A chunk's labels as 0 or 1."""
        if self.label is None or (optional and self.label not in columns):
            return None
        negative_labels = progress.negative_labels
        values = self._numbers(columns, self.label, 1, progress)[:, 0]
        if optional and np.isnan(values).all():
            return None
        if self.threshold is None:
            if not negative_labels:
                negative_labels.update(values[(values == 0) | (values == -1)][:1])
            negative = min(negative_labels, default=0)
            wrong = (values != 1) & (values != negative)
            expected = f"{negative:g} or 1; give threshold= for ratings"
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

    def _sparse_batch(self, columns: Columns, progress: Progress) -> SparseBatch:
        chunk = columns.chunk
        keys = []
        weights = []
        # Bag lengths go after a leading 0, so that their running sum is the offsets.
        padded_lengths = np.empty(len(self.sparse) * chunk.size + 1, np.int64)
        padded_lengths[0] = 0
        lengths = padded_lengths[1:].reshape(len(self.sparse), -1)
        for slot, name in enumerate(self.sparse):
            with columns.values(name, self.lists.get(name)) as (values, rows):
                if self.key_rule == 1 and chunk.delimiter == ";" and rows is None:
                    values = with_commas_as_points(values)
                slot_keys, present, words = cells.keys(values, self.missing)
            progress.words[name] += words
            if chunk.zero_is_padding or self.format == "multislot":
                present = present & (slot_keys != 0)
            if rows is None:
                lengths[slot] = present
            else:
                lengths[slot] = np.bincount(rows[present], minlength=chunk.size)
            keys.append(slot_keys if present.all() else slot_keys.compress(present))
            if chunk.weights:
                weights.append(chunk.weights.get(name, np.ones(len(slot_keys)))[present])
        return SparseBatch._trusted(
            self.sparse,
            torch.from_numpy(np.concatenate(keys)),
            torch.from_numpy(padded_lengths.cumsum(out=padded_lengths)),
            torch.from_numpy(np.concatenate(weights, dtype=np.float32)) if weights else None,
        )

    def _dense_features(self, columns: Columns, progress: Progress) -> torch.Tensor | None:
        if not self.dense:
            return None
        parts = [self._numbers(columns, *each, progress) for each in self.dense.items()]
        return torch.from_numpy(np.concatenate(parts, axis=1))

    def _convert(self, chunk: Chunk, progress: Progress, optional_label: bool) -> Batch:
        """A chunk's samples, with dense values not yet scaled or filled."""
        columns = Columns(chunk, self.key_rule)
        labels = self._labels(columns, progress, optional_label)
        sparse = self._sparse_batch(columns, progress)
        return Batch(sparse, self._dense_features(columns, progress), labels)

    def encode(self, request: Mapping[str, Any]) -> Batch:
        """A batch of one sample, from raw values by column name; None if one is missing."""
        if not isinstance(request, Mapping):
            raise TypeError(f"request must be a dict by column name, got {check.describe(request)}")
        used = self._folded_names()
        columns = [
            (str(name), array_of(name, [value], self.key_rule))
            for name, value in request.items()
            if folded(str(name)) in used
        ]
        # No file has this delimiter, so a file's decimal mark does not apply to Python's numbers.
        chunk = Chunk(columns, 1, lambda _: "the request", delimiter="")
        batch = self._convert(chunk, Progress(), optional_label=True)
        return batch._replace(dense=self._scaled(batch.dense))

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
        lists += f", ignore={list(self.ignored)}" if self.ignored else ""
        return f"label={self.label!r}, sparse={list(self.sparse)}, dense={list(self.dense)}{lists}"
