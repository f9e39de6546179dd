"""Slots of several widths, in a bag for each width."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import SparseBatch
from .bag import HashEmbeddingBag
from .slots import check_batch, check_slot, poolings_of, table_names


def side_by_side(outputs: Mapping[str, Tensor], order: Sequence[tuple[str, int]]) -> Tensor:
    """Bags' outputs as `[B, total width]`. `order` has runs: a bag, and how many slots."""
    if len(order) == 1:
        return outputs[order[0][0]].flatten(1)
    # One split for each bag, since the backward of a slice would fill a whole output with zeros.
    pieces = {
        name: list(out.split([count for bag, count in order if bag == name], dim=1))
        for name, out in outputs.items()
    }
    return torch.cat([pieces[name].pop(0).flatten(1) for name, _ in order], dim=1)


def runs_of(bag_names: Iterable[str]) -> list[tuple[str, int]]:
    """From the bag of each slot, the `order` of `side_by_side`."""
    return [(name, len(list(run))) for name, run in itertools.groupby(bag_names)]


class HashEmbeddingBagCollection(nn.Module):
    """As `HashEmbeddingBag`, but with a width for each slot. It gives `[B, total width]`.

    Args:
        dims: each slot's width, in the order of the output.
        pooling, shared: as for a bag. Slots that share a table must have one width.
        **options: a bag's other options. A limit such as `LRU`'s is for each width.

    Attributes:
        bags: a `HashEmbeddingBag` for each width, under that number as text.
    """

    def __init__(
        self,
        dims: Mapping[str, int],
        *,
        pooling: str | Mapping[str, str] = "sum",
        shared: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(dims, Mapping):
            raise TypeError(f"dims must be a dict from slot to width, got {check.describe(dims)}")
        self.slots = check.names("dims", dims)
        self.dims = {s: check.integer(f"dims[{s!r}]", dims[s], 1, check.MAX_DIM) for s in dims}
        poolings = poolings_of(self.slots, pooling)
        tables = table_names(self.slots, {} if shared is None else shared)
        for slot, table in tables.items():
            if dims[slot] != dims[table]:
                raise ValueError(
                    f"slot {slot!r} has width {dims[slot]}, but shares the table of {table!r}, "
                    f"which has width {dims[table]}"
                )
        widths = dict.fromkeys(self.dims.values())
        if len(widths) > 1 and getattr(options.get("cvm"), "threshold_vec", None):
            raise ValueError("cvm's threshold_vec is for slots of one width; use a bag for each")

        self.bags: Any = nn.ModuleDict()
        for width in widths:
            own = [slot for slot in self.slots if dims[slot] == width]
            self.bags[str(width)] = HashEmbeddingBag(
                own,
                width,
                pooling={slot: poolings[slot] for slot in own},
                shared={slot: tables[slot] for slot in own},
                **options,
            )
        self._order = runs_of(map(str, self.dims.values()))

    @property
    def width(self) -> int:
        """The output's last size."""
        return sum(len(bag.slots) * bag.width for bag in self.bags.values())

    def forward(self, batch: SparseBatch, **feedback: Tensor | None) -> Tensor:
        """The arguments are those of a bag."""
        check_batch(batch, self.slots)  # No bag is to insert a key if a later one would refuse.
        outputs = {name: bag(batch, **feedback) for name, bag in self.bags.items()}
        return side_by_side(outputs, self._order)

    def table(self, slot: str) -> Any:
        """A slot's table: a view of the same rows."""
        check_slot("slot", slot, self.dims)
        return self.bags[str(self.dims[slot])].table(slot)

    def num_keys(self) -> int:
        return sum(bag.num_keys() for bag in self.bags.values())
