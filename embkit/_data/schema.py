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
from .._base.notes import Notes
from . import cells, targets
from .cells import folded
from .columns import Columns
from .derived import cross_name, quantile_edges, with_derived_slots
from .numbers import with_commas_as_points
from .raw_ids import RawIds
from .requests import Requests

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
        is_signed: for each label, whether its negatives are written as -1 rather than as 0.
        words: for each column, how many cells were not blank but were taken as missing.
        decimal: the decimal mark, if the user has given it for these very files.
        keeps_ids: whether ids go into the schema's record of them. Those of requests do not.
    """

    is_signed: dict[str, bool] = dataclasses.field(default_factory=dict)
    words: Counter[str] = dataclasses.field(default_factory=Counter)
    decimal: str | None = None
    keeps_ids: bool = True


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a data set's columns were read, so that later files and requests are read alike.

    Attributes:
        label: the label's column, if any; or a tuple of several.
        sparse: the columns of ids. `slots` has the buckets and crosses too.
        dense: the columns of numbers, each with how many values it has.
        lists: the separator of each column that is split.
        threshold: if set, the label is whether its column reaches this.
        mean, std: if set, a dense value x becomes (sign(x) log(1 + |x|) - mean) / std. One that is
            missing becomes 0, which is then the mean.
        format, names: the format that was read, and its columns' names if it has no header.
        delimiter, quoted, decimal: how delimited text was written. The last two are as for `read`.
        missing, key_rule: as for `read`. A schema that was stored without a rule has rule 1.
        ignored: the columns that were left out.
        task, sample_weight, user, keep, keep_ids, cross: as for `read`.
        buckets: each bucketed column's edges. A value's key is the number of edges below it.
        quantiles: how many buckets were asked for, where the data decided their edges.
    """

    label: str | tuple[str, ...] | None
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
    task: str = "binary"
    sample_weight: str | None = None
    user: str | None = None
    keep: tuple[str, ...] = ()
    buckets: Mapping[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    quantiles: Mapping[str, int] = dataclasses.field(default_factory=dict)
    cross: tuple[tuple[str, ...], ...] = ()
    keep_ids: tuple[str, ...] = ()
    _ids: RawIds = dataclasses.field(default_factory=RawIds, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Schema(**state)))  # An older pickle lacks the newer fields.

    @property
    def slots(self) -> tuple[str, ...]:
        """A batch's slots: the columns of ids, then the buckets, then the crosses."""
        return (*self.sparse, *self.buckets, *map(cross_name, self.cross))

    @property
    def _label_names(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    def _folded_names(self) -> set[str]:
        """The columns that go into a batch."""
        features = (*self.sparse, *self.dense, *self.buckets)
        others = (*self._label_names, self.sample_weight, self.user)
        return {folded(name) for name in (*features, *others) if name is not None}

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

    def _with_edges_of(self, bucket_values: torch.Tensor | None) -> "Schema":
        """This schema, with the edges of its quantile buckets fitted to those raw values."""
        edges = dict(self.buckets)
        for column, name in enumerate(self.buckets):
            if name in self.quantiles and bucket_values is not None:
                edges[name] = quantile_edges(bucket_values.numpy()[:, column], self.quantiles[name])
        return dataclasses.replace(self, buckets=edges)

    def _with_derived_slots(self, batch: Batch, bucket_values: torch.Tensor | None) -> Batch:
        if not self.buckets and not self.cross:
            return batch
        slots = (self.sparse, bucket_values, self.buckets, self.cross)
        return batch._replace(sparse=with_derived_slots(batch.sparse, *slots))

    def _numbers(self, columns: Columns, name: str, width: int, progress: Progress) -> np.ndarray:
        # The schema's decimal mark is that of the training file, so only such files follow it.
        is_alike = columns.chunk.delimiter == self.delimiter
        decimal = progress.decimal or (self.decimal if is_alike else None)
        missing = self.missing
        # 0 may mark a missing id, and still be a label or a weight.
        if missing and (name in self._label_names or name == self.sample_weight):
            missing = tuple(word for word in missing if not _LABEL.fullmatch(word))
        values, words = columns.numbers(name, width, self.lists.get(name), missing, decimal)
        progress.words[name] += words
        return values

    def _label(self, values: np.ndarray, columns: Columns, name: str, progress: Progress) -> Any:
        if self.task == "regression":
            return targets.numeric_labels(values, columns.chunk, name)
        if self.threshold is not None:
            return targets.numeric_labels(values, columns.chunk, name) >= self.threshold
        return targets.binary_labels(values, columns.chunk, name, progress.is_signed)

    def _labels(self, columns: Columns, progress: Progress, optional: bool) -> torch.Tensor | None:
        """`[B]`, or `[B, L]` if there are several. Optional ones count only if all are there."""
        names = self._label_names
        if not names or (optional and not all(name in columns for name in names)):
            return None
        raw = {name: self._numbers(columns, name, 1, progress)[:, 0] for name in names}
        if optional and any(np.isnan(values).all() for values in raw.values()):
            return None
        labels = [self._label(values, columns, name, progress) for name, values in raw.items()]
        stacked = labels[0] if len(labels) == 1 else np.stack(labels, axis=1)
        return torch.from_numpy(stacked.astype(np.float32))

    def _notes(self, columns: Columns, progress: Progress, is_labelled: bool) -> Notes:
        """A later file may lack the weights and the users. Weights mean nothing without labels."""
        notes: Notes = {}
        if self.task != "binary":
            notes["task"] = self.task
        if len(self._label_names) > 1:
            notes["label_names"] = self._label_names
        if is_labelled and (name := self.sample_weight) and name in columns:
            values = self._numbers(columns, name, 1, progress)[:, 0]
            weights = targets.sample_weights(values, columns.chunk, name)
            notes["sample_weight"] = torch.from_numpy(weights)
        if self.user and columns.may_hold(self.user):
            notes["user"] = torch.from_numpy(targets.users(columns, self.user, self.missing))
        return notes

    def _sparse_batch(self, columns: Columns, progress: Progress) -> SparseBatch:
        chunk = columns.chunk
        if not self.sparse:
            return SparseBatch._without_slots(chunk.size, "cpu")
        keys = []
        weights = []
        # Bag lengths go after a leading 0, so that their running sum is the offsets.
        padded_lengths = np.empty(len(self.sparse) * chunk.size + 1, np.int64)
        padded_lengths[0] = 0
        lengths = padded_lengths[1:].reshape(len(self.sparse), chunk.size)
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
            if name in self.keep_ids and progress.keeps_ids:
                self._ids.add(name, keys[-1], values.filter(present))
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

    def _bucket_values(self, columns: Columns, progress: Progress) -> torch.Tensor | None:
        parts = []
        for name in self.buckets:
            # If it is dense as well, its missing words have been counted.
            counted = Progress(decimal=progress.decimal) if name in self.dense else progress
            parts.append(self._numbers(columns, name, 1, counted))
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32)) if parts else None

    def _convert(self, columns: Columns, progress: Progress, optional_label: bool) -> Batch:
        """A chunk's samples, with dense values not yet scaled, and with no buckets or crosses."""
        labels = self._labels(columns, progress, optional_label)
        sparse = self._sparse_batch(columns, progress)
        sparse._notes = self._notes(columns, progress, is_labelled=labels is not None)
        return Batch(sparse, self._dense_features(columns, progress), labels)

    def encode(self, request: Any, candidates: Any = None) -> Batch:
        """A batch from raw values, with the keys and features that a file of them would give.

        Args:
            request: one sample, as a dict by column name, with None for a missing value. Or many,
                as a list of such dicts or as a frame.
            candidates: what differs among samples that share `request`, such as the items to rank
                for a user. A list of dicts, a dict of lists, or a frame.
        """
        used = self._folded_names()
        requests = Requests(lambda name: folded(name) in used, self.lists, self.key_rule)
        columns = Columns(requests.chunk(request, candidates), self.key_rule)
        progress = Progress(keeps_ids=False)
        batch = self._convert(columns, progress, optional_label=True)
        batch = self._with_derived_slots(batch, self._bucket_values(columns, progress))
        return batch._replace(dense=self._scaled(batch.dense))

    def ids(self, slot: str, keys: Any) -> Any:
        """The raw ids behind a slot's keys, as lists of the same shape; None for one never read.

        It needs `keep_ids`. Ids from a text file are text, and others keep their numbers' type.
        """
        check.choice("slot", slot, self.sparse)
        if not isinstance(keys, torch.Tensor):
            keys = torch.as_tensor(keys) if np.size(keys) else torch.empty(np.shape(keys)).long()
        return self._ids.look_up(slot, check.int64s("keys", keys).cpu().numpy())

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON or a checkpoint's `metadata`. The raw ids are not among them."""
        return _with_sequences_as(list, {k: v for k, v in vars(self).items() if k != "_ids"})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Schema":
        return cls(**_with_sequences_as(tuple, values))

    def _roles(self) -> str:
        """As options of `read`."""
        label = list(self.label) if isinstance(self.label, tuple) else self.label
        options = {
            "lists": dict(self.lists),
            "buckets": {name: len(edges) + 1 for name, edges in self.buckets.items()},
            "cross": list(self.cross),
            "task": self.task if self.task != "binary" else None,
            "sample_weight": self.sample_weight,
            "user": self.user,
            "keep": list(self.keep),
            "keep_ids": list(self.keep_ids),
            "ignore": list(self.ignored),
        }
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"label={label!r}, sparse={list(self.sparse)}, dense={list(self.dense)}{given}"


def _with_sequences_as(kind: type, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_sequences_as(kind, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return kind(_with_sequences_as(kind, each) for each in value)
    return value
