"""The kernels under embkit: Triton in `gpu`, Numba in `cpu`, both behind `Backend`.

Kernels take and fill contiguous tensors and validate nothing. This package is private to embkit.
"""

import functools
import os
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .layout import (
    Allocate,
    Blocks,
    CtrUpdate,
    Cvm,
    Entries,
    FirstValues,
    Frozen,
    History,
    Ids,
    Index,
    Partition,
    RowUpdate,
    StochasticRounding,
    TableRows,
)
from .workspace import Workspace


class Backend(Protocol):
    """Rows are int32 throughout, and every kernel passes over row -1."""

    def new_entries(self, device: torch.device, allocate: Allocate) -> Entries:
        """An empty hash map, which takes its memory from `allocate`."""

    def find(self, index: Index, ids: Ids, rows: Tensor) -> None:
        """Fill `rows` with the row of each id, or -1."""

    def insert(
        self,
        index: Index,
        ids: Ids,
        rows: Tensor,
        reserve: Callable[[int], Index],
        first_values: Callable[[], FirstValues] | None,
        scratch: Workspace,
    ) -> Tensor | None:
        """Like `find`, but give absent ids of learning slots a row. Returns the new rows, if any.

        `reserve(n)` is called before anything changes, and gives an index with room for n more.
        `first_values()` is called after that, and says what to write to the new rows.
        """

    def erase(self, index: Index, ids: Ids, rows: Tensor) -> None:
        """Take ids out of the entries. `rows` names each freed row once; the rest are -1."""

    def rebuild(self, index: Index, num_rows: int) -> None:
        """Fill empty entries from the live rows below `num_rows`."""

    def init_rows(self, index: Index, rows: Tensor, first: FirstValues) -> None:
        """Write first values to rows that have their keys."""

    def read_rows(self, column: Blocks, rows: Tensor, out: Tensor) -> None:
        """Copy rows to `out`, bit for bit. Row -1 reads zeros."""

    def write_rows(self, column: Blocks, rows: Tensor, values: Tensor) -> None:
        """Copy `values` to distinct rows, bit for bit."""

    def pool(
        self, index: Index, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor
    ) -> None:
        """Pool every bag into float32 `out[sample, column]`. Without `rows`, find them too."""

    def frozen_find(self, table: Frozen, ids: Ids, rows: Tensor) -> None:
        """`find` for one slot of unmasked ids. Vectors are not read."""

    def frozen_pool(self, table: Frozen, ids: Ids, out: Tensor) -> None:
        """`pool`, finding and dequantising in the same launch."""

    def weight_gradients(
        self, vectors: Blocks, ids: Ids, rows: Tensor, upstream: Tensor, out: Tensor
    ) -> None:
        """Fill zeroed `out` with the gradient of `pool` for each id's weight."""

    def reduce_gradients(
        self,
        ids: Ids,
        rows: Tensor,
        upstream: Tensor,
        out_rows: Tensor,
        out: Tensor,
        scratch: Workspace,
    ) -> int:
        """Sum the gradient of `pool` for each distinct row of the learning slots.

        Sums are float32 or float64, as `upstream` is. The outputs have room for one entry an id.
        Returns how many entries to use: the sums, among padding. Padding has row -1 and zero
        gradient, and an entry that has row -1 beforehand must already be zero.
        """

    def scatter_gradients(
        self,
        ids: Ids,
        rows: Tensor,
        upstream: Tensor,
        scale: float,
        out: Tensor,
        scratch: Workspace,
    ) -> None:
        """The same sums times `scale`, each written to its row of `out`. Other rows get zeros."""

    def update(self, update: RowUpdate, rows: Tensor, gradients: Tensor) -> None:
        """Apply one optimiser step to distinct rows."""

    def detach_ids(self, ids: Ids, rows: Tensor, upstream: Tensor, scratch: Workspace) -> Ids:
        """Ids for a later reduction of the same rows, even if their offsets and weights change."""

    def reduce_and_update(
        self,
        ids: Ids,
        rows: Tensor,
        upstream: Tensor,
        update: RowUpdate,
        out_rows: Tensor | None,
        scratch: Workspace,
    ) -> int:
        """`reduce_gradients` and then `update`, without handing out the sums.

        If `out_rows` is given, it starts with the updated rows, among padding and in any order.
        Returns how many of its entries to use.
        """

    def ctr_update(
        self,
        vectors: Blocks,
        sums: Blocks,
        rows: Tensor,
        gradients: Tensor,
        shows: Tensor,
        how: CtrUpdate,
        rounding: StochasticRounding,
    ) -> None:
        """`update` by PaddleBox's rule, for rows whose float32 `shows` in this step are above 0."""

    def owners(self, keys: Tensor, partition: Partition, out: Tensor) -> None:
        """Fill int32 `out` with the rank that owns each key."""

    def route(
        self,
        ids: Ids,
        partition: Partition,
        last: int,
        places: Tensor,
        out: Tensor,
        counts: Tensor,
        scratch: Workspace,
    ) -> None:
        """Start `out` with each table's distinct keys, ordered by owner and then by table.

        The owner `last` comes after all the others. `counts[owner, table]`, in that order, says
        how many there are, and `places` where each id went, or -1.
        Every slot that has a table must be marked as learning.
        """

    def tally(self, column: Blocks, rows: Tensor, amounts: Tensor | None) -> None:
        """Add int32 `amounts`, or ones, to int32 rows of width 1. Rows may repeat."""

    def sketch_rows(self, ids: Ids, salts: Tensor, size: int, out: Tensor) -> None:
        """Fill `out[level, id]` with a row below `size`, plus `level * size`; or with -1."""

    def cvm_pool(
        self,
        source: Tensor | TableRows | Frozen,
        ids: Ids,
        how: Cvm,
        thresholds: Tensor,
        out: Tensor,
    ) -> bool:
        """Pool float32 rows `[n, counters + values]`, or a table's, into `out[sample, column]`.

        `thresholds` go by column. If there are `ids.places`, each id's position is written
        there, or -1 if it has none. Returns True if it saw, on the way, that the offsets are sound.
        """

    def cvm_spread(
        self, ids: Ids, how: Cvm, upstream: Tensor, counts: Tensor | None, out: Tensor
    ) -> None:
        """Give each row its sample's `counts`, or zeros, then the gradient of its position."""

    def attention_inputs(
        self, shape: History, history: Tensor, ads: Tensor, outs: list[Tensor]
    ) -> None:
        """Fill the attention input, mask, side slots and ad slots, each led by `[G, B, T]`."""

    def attention_inputs_backward(
        self,
        shape: History,
        history: Tensor,
        ads: Tensor,
        upstream: list[Tensor],
        outs: list[Tensor],
    ) -> None:
        """From the gradients of all but the mask, fill those of `history` and `ads`."""


def backend_for(device: torch.device) -> Backend:
    """Import and return the kernels for a device."""
    choice = os.environ.get("EMBKIT_BACKEND", "")
    interpreting = choice == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return _backend(device, choice, interpreting)


@functools.cache
def _backend(device: torch.device, choice: str, interpreting: bool) -> Backend:
    if choice not in ("", "numba", "triton"):
        raise ValueError(f"EMBKIT_BACKEND is {choice!r}; expected 'numba' or 'triton'")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {str(device)!r}; expected a CPU or CUDA device")
    if device.type == "cpu" and choice != "triton":
        from . import cpu

        return cpu
    if device.type == "cpu" and not interpreting:
        raise ValueError("EMBKIT_BACKEND=triton needs TRITON_INTERPRET=1 to run on CPU tensors")
    from . import gpu

    return gpu
