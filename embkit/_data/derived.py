"""Slots that are made from other columns: buckets of a number, and crosses of slots."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._base.batch import SparseBatch, offsets_from
from .cells import MAX_BAG


class _Bags(NamedTuple):
    """One slot."""

    keys: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, batch: SparseBatch, slot: str) -> "_Bags":
        keys, starts, *weights = (part.numpy() for part in batch[slot])
        lengths = np.diff(starts, append=len(keys))
        return cls(keys, lengths, weights[0] if weights else np.ones(len(keys), np.float32))


def cross_name(slots: Sequence[str]) -> str:
    return "*".join(slots)


def quantile_edges(values: np.ndarray, count: int) -> tuple[float, ...]:
    """The edges between that many equally full buckets; or fewer, where values repeat."""
    present = values[~np.isnan(values)].astype(np.float64)
    if not len(present):
        return ()
    edges = np.quantile(present, np.arange(1, count) / count)
    return tuple(np.unique(edges.astype(np.float32)).tolist())


def _bucketed(values: np.ndarray, edges: Sequence[float]) -> _Bags:
    """A value's key is the number of edges below it.

    Both are float32, so that 0.7 is in one bucket whether a file held it in 32 bits or in 64.
    """
    is_present = ~np.isnan(values)
    keys = np.searchsorted(np.array(edges, np.float32), values[is_present]).astype(np.int64)
    return _Bags(keys, is_present.astype(np.int64), np.ones(len(keys), np.float32))


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64. Stored models hold the keys that this gave, so it must never change."""
    bits = keys.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))).view(np.int64)


def _crossed(name: str, left: _Bags, right: _Bags) -> _Bags:
    """Each id of a sample's left bag, paired with each id of its right bag."""
    lengths = left.lengths * right.lengths
    if lengths.max(initial=0) > MAX_BAG:
        raise ValueError(
            f"the cross {name!r} has {lengths.max():,} ids in one sample, "
            f"over the limit of {MAX_BAG:,}"
        )
    sample = np.repeat(np.arange(len(lengths)), lengths)
    place_in_bag = np.arange(len(sample)) - (lengths.cumsum() - lengths)[sample]
    left_place, right_place = np.divmod(place_in_bag, right.lengths[sample])
    left_place += (left.lengths.cumsum() - left.lengths)[sample]
    right_place += (right.lengths.cumsum() - right.lengths)[sample]
    keys = _mixed(_mixed(left.keys)[left_place] ^ right.keys[right_place])
    return _Bags(keys, lengths, left.weights[left_place] * right.weights[right_place])


def with_derived_slots(
    batch: SparseBatch,
    id_slots: Sequence[str],
    bucket_values: torch.Tensor | None,
    edges: Mapping[str, Sequence[float]],
    crosses: Sequence[Sequence[str]],
) -> SparseBatch:
    """A host batch's slots of ids, then the buckets, then the crosses.

    `bucket_values` has a column of raw numbers for each entry of `edges`.
    """
    slots = {slot: _Bags.of(batch, slot) for slot in id_slots}
    for column, (slot, its_edges) in enumerate(edges.items()):
        assert bucket_values is not None
        slots[slot] = _bucketed(bucket_values.numpy()[:, column], its_edges)
    for parts in crosses:
        name = cross_name(parts)
        slots[name] = functools.reduce(
            functools.partial(_crossed, name), [slots[each] for each in parts]
        )
    fields = zip(*slots.values(), strict=True)
    keys, lengths, weights = (torch.from_numpy(np.concatenate(field)) for field in fields)
    has_weights = batch.weights is not None
    return SparseBatch._trusted(
        tuple(slots), keys, offsets_from(lengths), weights if has_weights else None, batch._notes
    )
