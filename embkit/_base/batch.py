"""Batches: ragged ids, and a model's whole input."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks as check
from .keys import elements, is_list, key_of
from .notes import NO_NOTES, TASKS, Notes, checked_weights, mapped
from .torch_internals import pytree, register_namedtuple


def check_offsets(name: str, offsets: Tensor, length: int) -> None:
    """Offsets must run from 0 to `length` and never fall. On a GPU this stalls once."""
    if offsets.ndim != 1 or not offsets.shape[0]:
        raise ValueError(f"{name} must be 1-D and not empty, got {check.describe(offsets)}")
    values = offsets.cpu().numpy()
    first = values[0]
    last = values[-1]
    falls = values[1:] < values[:-1]
    if falls.any():
        at = falls.argmax()
        raise ValueError(f"{name} must not decrease, got {values[at : at + 2].tolist()} at {at}")
    if first != 0 or last != length:
        raise ValueError(f"{name} run from {first} to {last}; expected 0 to {length}, the id count")


def offsets_from(lengths: Tensor) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    return torch.nn.functional.pad(lengths.reshape(-1).cumsum(0), (1, 0))


def _slot_names(argument: str, slots: Any) -> tuple[str, ...]:
    if not isinstance(slots, Mapping):
        raise TypeError(f"{argument} must be a dict by slot name, got {check.describe(slots)}")
    return check.names(argument, slots)


def _same_size(sizes: Mapping[str, int]) -> None:
    if len(set(sizes.values())) > 1:
        raise ValueError(f"every slot must have the same number of samples, got {dict(sizes)}")


def _unpack_slot(slot: str, value: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """One slot of `from_tensors` as keys, bag lengths and weights."""
    name = f"the keys of slot {slot!r}"
    if not isinstance(value, tuple | list):
        keys = check.int64s(name, value)
        if keys.ndim not in (1, 2):
            raise ValueError(f"{name} must be [B] or [B, ids], got {check.describe(keys)}")
        ids_per_bag = keys.shape[1] if keys.ndim == 2 else 1
        return keys.view(-1), keys.new_full(keys.shape[:1], ids_per_bag), None
    if len(value) not in (2, 3):
        raise ValueError(f"slot {slot!r} has {len(value)} parts; expected keys, offsets[, weights]")
    keys = check.int64s(name, value[0])
    check.shaped(name, keys, (keys.numel(),))
    name = f"the offsets of slot {slot!r}"
    starts = check.int64s(name, value[1], keys.device)
    check.shaped(name, starts, (starts.numel(),))
    offsets = torch.cat([starts, starts.new_full((1,), len(keys))])
    check_offsets(name, offsets, len(keys))
    if len(value) == 2 or value[2] is None:
        return keys, offsets.diff(), None
    name = f"the weights of slot {slot!r}"
    return keys, offsets.diff(), check.floats(name, value[2], keys.shape, keys.device)


def _bag_keys(slot: str, sample: int, cell: Any) -> list[int]:
    """One cell of `from_lists` as keys. An error says which cell it was."""
    try:
        ids = elements(cell) if is_list(cell) else [cell]
        return [key for key in map(key_of, ids) if key is not None]
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"slot {slot!r}, sample {sample}: {error}") from None


class SparseBatch:
    """Ragged ids, slot-major: bag (s, b) is `keys[offsets[s*B + b] : offsets[s*B + b + 1]]`.

    Two samples with slots `user` and `history`, the second history empty:

        user     [7] [9]        keys     7 9 4 5
        history  [4, 5] []      offsets  0 1 2 4 4

    Args:
        slots: the slots' names.
        keys: integers, `[n]`.
        offsets: integers, `[len(slots) * B + 1]`, rising from 0 to n.
        weights: optional floats, `[n]`, that multiply each id's vector. They may require grad.
    """

    # A `Batch` keeps its notes here. Loaders and trainers rebuild a named tuple from its fields,
    # so anything on the tuple itself would be lost without a word.
    __slots__ = ("_notes", "keys", "offsets", "slots", "weights")
    __iter__ = None  # or Python would take it for a sequence, as it can be indexed

    def __init__(
        self, slots: Sequence[str], keys: Tensor, offsets: Tensor, weights: Tensor | None = None
    ) -> None:
        self.slots = check.names("slots", slots)
        self.keys = keys
        self.offsets = offsets
        self.weights = weights
        self._notes = NO_NOTES
        self.keys, self.offsets, _ = self._tensors(check.tensor("keys", keys).device)
        check_offsets("offsets", self.offsets, self.keys.shape[0])

    @classmethod
    def _trusted(
        cls,
        slots: tuple[str, ...],
        keys: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        notes: Notes = NO_NOTES,
    ) -> "SparseBatch":
        """Without the checks, which would stall a GPU. For tensors that are known to be valid."""
        batch = cls.__new__(cls)
        batch.slots = slots
        batch.keys = keys
        batch.offsets = offsets
        batch.weights = weights
        batch._notes = notes
        return batch

    @classmethod
    def _without_slots(cls, size: int, device: torch.device | str) -> "SparseBatch":
        """For data that has no ids. Its offsets are those of one empty slot, to tell its size."""
        offsets = torch.zeros(size + 1, dtype=torch.int64, device=device)
        return cls._trusted((), offsets.new_empty(0), offsets)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"_notes": NO_NOTES} | state[1]).items():
            setattr(self, name, value)

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keys, offsets and weights as kernels take them, after every check that cannot stall."""
        keys = check.int64s("keys", self.keys, device)
        offsets = check.int64s("offsets", self.offsets, device)
        if keys.ndim != 1:
            raise ValueError(f"keys must be 1-D, got {check.describe(keys)}")
        num_bags = offsets.numel() - 1
        if offsets.ndim != 1 or num_bags < 0 or num_bags % (len(self.slots) or 1):
            raise ValueError(
                f"offsets has shape {tuple(offsets.shape)}; "
                f"expected {len(self.slots)} slots * batch size + 1 values"
            )
        if num_bags == 0 and keys.shape[0]:
            raise ValueError(f"offsets describe no bags, but there are {keys.shape[0]} keys")
        if self.weights is None:
            return keys, offsets, None
        return keys, offsets, check.float32s("weights", self.weights, keys.shape, device)

    @property
    def batch_size(self) -> int:
        return (self.offsets.shape[0] - 1) // (len(self.slots) or 1)

    def __contains__(self, slot: str) -> bool:
        return slot in self.slots

    def __getitem__(self, slot: str) -> tuple[Tensor, ...]:
        """One slot, as `nn.EmbeddingBag` and `from_tensors` take it. On a GPU this stalls.

        That is its keys, an offset for each sample, and its weights if the batch has any.
        """
        if slot not in self.slots:
            raise KeyError(f"the batch has no slot {slot!r}; it has {list(self.slots)}")
        first_bag = self.slots.index(slot) * self.batch_size
        offsets = self.offsets[first_bag : first_bag + self.batch_size + 1]
        span = slice(int(offsets[0]), int(offsets[-1]))
        bags = (self.keys[span], offsets[:-1] - span.start)
        return bags if self.weights is None else (*bags, self.weights[span])

    @classmethod
    def from_lists(cls, slots: Mapping[str, Iterable[Any]]) -> "SparseBatch":
        """From raw ids on the host: for each slot, one cell a sample.

        A cell is a list of ids, or one id. None, NaN and blank text are left out of their bag.
        """
        names = _slot_names("slots", slots)
        keys = []
        offsets = [0]
        sizes = {}
        for slot, cells in slots.items():
            if not is_list(cells):
                raise TypeError(
                    f"slot {slot!r} must be a list of bags, got {check.describe(cells)}"
                )
            before = len(offsets)
            for sample, cell in enumerate(elements(cells)):
                keys += _bag_keys(slot, sample, cell)
                offsets.append(len(keys))
            sizes[slot] = len(offsets) - before
        _same_size(sizes)
        return cls._trusted(
            names,
            torch.tensor(keys, dtype=torch.int64, device="cpu"),
            torch.tensor(offsets, dtype=torch.int64, device="cpu"),
        )

    @classmethod
    def from_tensors(cls, slots: Mapping[str, Tensor | tuple[Tensor, ...]]) -> "SparseBatch":
        """From keys: for each slot, a tensor `[B]` or `[B, ids]`, or `nn.EmbeddingBag`'s arguments.

        Those are `(keys, offsets)` with one offset a bag, or `(keys, offsets, weights)`.
        """
        names = _slot_names("slots", slots)
        unpacked = [_unpack_slot(slot, value) for slot, value in slots.items()]
        keys, lengths, slot_weights = zip(*unpacked, strict=True)
        _same_size({slot: len(each) for slot, each in zip(names, lengths, strict=True)})
        for slot, part in zip(names, keys, strict=True):
            check.tensor(f"slot {slot!r}", part, keys[0].device)
        weights = None
        if any(part is not None for part in slot_weights):
            filled = [
                torch.ones_like(slot_keys, dtype=torch.float32) if part is None else part
                for slot_keys, part in zip(keys, slot_weights, strict=True)
            ]
            weights = torch.cat(filled)
        return cls._trusted(names, torch.cat(keys), offsets_from(torch.cat(lengths)), weights)

    @classmethod
    def from_torchrec(cls, jagged: Any) -> "SparseBatch":
        """From TorchRec's KeyedJaggedTensor, sharing its values."""
        if not hasattr(jagged, "weights_or_none") or not hasattr(jagged, "keys"):
            raise TypeError(f"jagged must be a KeyedJaggedTensor, got {type(jagged).__name__}")
        if jagged.variable_stride_per_key():
            raise ValueError("jagged has a batch size for each key; expected one for all")
        return cls(jagged.keys(), jagged.values(), jagged.offsets(), jagged.weights_or_none())

    def _map(self, change: Callable[[Tensor], Tensor]) -> "SparseBatch":
        weights = None if self.weights is None else change(self.weights)
        notes = mapped(change, self._notes)
        return self._trusted(self.slots, change(self.keys), change(self.offsets), weights, notes)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SparseBatch":
        """The batch on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, got {device}; keys are always int64")
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "SparseBatch":
        return self._map(Tensor.pin_memory)

    def __repr__(self) -> str:
        sizes = f"batch_size={self.batch_size}, ids={self.keys.shape[0]}"
        return f"SparseBatch(slots={list(self.slots)}, {sizes}, device='{self.keys.device}')"


def _flatten_with_keys(batch: SparseBatch) -> tuple[list[Any], Any]:
    fields = ["keys", "offsets"]
    if batch.weights is not None:
        fields.append("weights")
    return [(pytree.GetAttrKey(name), getattr(batch, name)) for name in fields], list(batch.slots)


def _flatten(batch: SparseBatch) -> tuple[list[Tensor], Any]:
    keyed_tensors, slots = _flatten_with_keys(batch)
    return [tensor for _, tensor in keyed_tensors], slots


def _unflatten(tensors: Iterable[Tensor], slots: Any) -> SparseBatch:
    keys, offsets, *weights = tensors
    return SparseBatch._trusted(tuple(slots), keys, offsets, weights[0] if weights else None)


# This lets `torch.compile` and `torch.export` see the tensors inside a batch.
pytree.register_pytree_node(
    SparseBatch,
    _flatten,
    _unflatten,
    serialized_type_name="embkit.SparseBatch",
    flatten_with_keys_fn=_flatten_with_keys,
)


class Batch(NamedTuple):
    """What a model takes: ids, float32 features `[B, n]`, and float32 labels `[B]` or `[B, L]`."""

    sparse: SparseBatch
    dense: Tensor | None = None
    labels: Tensor | None = None

    def annotated(
        self,
        *,
        sample_weight: Tensor | None = None,
        user: Tensor | None = None,
        task: str | None = None,
    ) -> "Batch":
        """The same batch, with what `fit`, `evaluate` and `predict` need beside its fields.

        A data set's batches have these already, from the options of `read`.

        Args:
            sample_weight: `[B]`, how many samples each one stands for.
            user: `[B]` integers, for per-user AUC.
            task: "binary" or "regression".
        """
        sparse = with_sparse(self).sparse
        notes = dict(sparse._notes)
        size = sparse.batch_size
        if sample_weight is not None:
            notes["sample_weight"] = checked_weights(sample_weight, size, sparse.keys.device)
        if user is not None:
            notes["user"] = check.int64s("user", user, sparse.keys.device)
            check.shaped("user", user, (size,))
        if task is not None:
            check.choice("task", task, TASKS)
            notes["task"] = task
        noted = sparse._trusted(sparse.slots, sparse.keys, sparse.offsets, sparse.weights, notes)
        return self._replace(sparse=noted)

    def _noted(self) -> Notes:
        return NO_NOTES if self.sparse is None else self.sparse._notes

    @property
    def sample_weight(self) -> Tensor | None:
        return self._noted().get("sample_weight")

    @property
    def user(self) -> Tensor | None:
        return self._noted().get("user")

    @property
    def task(self) -> str:
        return self._noted().get("task", "binary")

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The batch on another device."""
        moved: list[Any] = [
            None if part is None else part.to(device, non_blocking=non_blocking) for part in self
        ]
        return Batch(*moved)

    def pin_memory(self) -> "Batch":
        pinned: list[Any] = [None if part is None else part.pin_memory() for part in self]
        return Batch(*pinned)


def with_sparse(batch: Any, name: str = "batch") -> Batch:
    """A user's batch. One of dense features alone may have None for its ids."""
    if isinstance(batch, Batch) and batch.sparse is None and batch.dense is not None:
        dense = check.floats("dense", batch.dense)
        return batch._replace(sparse=SparseBatch._without_slots(len(dense), dense.device))
    if not isinstance(batch, Batch) or not isinstance(batch.sparse, SparseBatch):
        raise TypeError(f"{name} must be a Batch of a SparseBatch, got {check.describe(batch)}")
    return batch


register_namedtuple(Batch, serialized_type_name="embkit.Batch")
torch.serialization.add_safe_globals([Batch, SparseBatch])  # an exported program keeps its example
