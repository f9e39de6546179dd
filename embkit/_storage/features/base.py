"""The seam through which a table gets anything beyond vectors."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.ranks import Ranks
from ..column import Column
from ..group import Group
from ..index import KeysByTable
from ..partition import Shards

State = Mapping[str, Tensor]


class StepEnd(NamedTuple):
    """What features are told when an optimiser's step is over."""

    stepped: frozenset[int]  # The optimiser's tables, or none if it had no gradients.
    trainable: frozenset[int]  # The store's tables that have `requires_grad` on.
    ranks: Ranks


class Feature:
    """Keeps columns and state of its own, and is told what happens to rows.

    Every method does nothing by default. A step calls `mask_untrained` in backward, and then
    `check_step`, `rescaled`, `counted`, `stepped` and `end_step`. These should not stall a GPU.

    Rows are int32. On a GPU they are padded with -1, which a column's `read`, `write` and `fill`
    pass over. Row numbers change when keys are erased or moved, so keep none beyond a step.
    Write only to the rows that you are given, since only those go into the next delta.

    Attributes:
        columns: what is saved with each key, by its name in a state dict.
        state_names: the names that `state` uses.
        edits_gradients: whether it has `mask_untrained` or `rescaled`, which rule out a fused step.
        needs_host: if it stalls or counts on the host, its name for refusing a CUDA graph.

    Example:
        >>> class Updates(Feature):
        ...     def __init__(self, index):
        ...         self.columns = {"updates": index.add_column(1, torch.int32)}
        ...
        ...     def stepped(self, rows, table_ids):
        ...         column = self.columns["updates"]
        ...         column.write(rows, column.read(rows) + 1)
    """

    columns: Mapping[str, Column] = {}
    state_names: tuple[str, ...] = ()
    edits_gradients = False
    needs_host: str | None = None

    def inserted(self, rows: Tensor) -> None:
        """These rows are new. They have their vectors, and every other column is zero."""

    def written(self, rows: Tensor) -> None:
        """These rows are being given values, by `set` or a load. Those given will win."""

    def changed(self, rows: Tensor) -> None:
        """Something that is saved has changed in these rows."""

    def erasing(self, keys: Tensor, table_id: int) -> None:
        """These keys, if they exist, are about to be erased."""

    def mask_untrained(self, rows: Tensor, values: Tensor) -> None:
        """Zero what these rows must not learn, in their gradients or new vectors `[n, dim]`.

        Here alone, a row may come more than once.
        """

    def check_step(self, group: Group) -> None:
        """Raise if this group's step cannot be taken. Nothing has changed yet."""

    def rescaled(self, group: Group, rows: Tensor, gradients: Tensor) -> Tensor:
        """The summed gradients as an optimiser should see them. The given ones must not change."""
        return gradients

    def counted(self, rows: Tensor, counts: Tensor) -> None:
        """A step brings these rows so many shows, clicks and conversions."""

    def stepped(self, rows: Tensor, table_ids: frozenset[int]) -> None:
        """These tables have taken a step, which updated these rows."""

    def end_step(self, end: StepEnd) -> KeysByTable | None:
        """The step is complete, so this may run a user's code. Returns any keys to evict."""
        return None

    def state(self, table_id: int) -> dict[str, Tensor]:
        """What to save for a table beyond its rows. It must be integers."""
        return {}

    def check_state(self, saved: State) -> None:
        """Raise if `load_state` could not take this. It holds other features' entries too."""

    def load_state(self, tables: Mapping[int, Iterable[State]], shards: Shards | None) -> None:
        """Replace the state of these tables. Each has a part from every rank that saved it."""

    def move(self, device: torch.device) -> None:
        """Move any memory that is not a column of the store's index."""

    def compact(self) -> None:
        """Give back what is unused of that memory."""

    @property
    def nbytes(self) -> int:
        """The size of that memory."""
        return 0
