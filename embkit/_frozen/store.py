"""The tensors behind a frozen module, and their precision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from embkit_kernels import backend_for
from embkit_kernels.layout import CAPACITY, FIRST, STORED, Frozen, int8_row_bytes

from .. import _compat
from .._base import checks as check
from .._base.locks import TableLock, writes
from .._base.ranks import ALONE, Ranks
from .._storage.column import zeros
from .index import build_index, find_rows

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8)
_SCALE_BYTES = 4  # An int8 row starts with its float32 scale.
Fields = dict[str, Tensor]
"""`keys` and `vectors`; with `scales` if those are int8, and `counts` if there are counters."""


def decoded(fields: Mapping[str, Tensor]) -> Tensor:
    return fields["vectors"] * fields["scales"] if "scales" in fields else fields["vectors"]


def encoded(name: str, fields: Mapping[str, Tensor], dtype: torch.dtype) -> Fields:
    """The vectors of table `name` as `dtype`, refusing those that it would turn into nonsense."""
    if fields["vectors"].dtype == dtype:
        return {field: fields[field] for field in ("vectors", "scales") if field in fields}
    vectors = decoded(fields)
    if dtype != torch.int8:
        result = {"vectors": vectors.to(dtype)}
        lost = "too large"
        wrong = result["vectors"].isinf() & vectors.isfinite()
    else:
        scales = vectors.float().abs().amax(1, keepdim=True) / 127
        lost = "NaN or infinite"
        steps = (vectors / scales).nan_to_num_(0).round_().clamp_(-127, 127)
        result = {"vectors": steps.to(dtype), "scales": scales}
        wrong = ~scales.isfinite()
    if wrong.any():
        key = int(fields["keys"][wrong.any(1)][0])
        raise ValueError(f"in table {name!r}, the vector of key {key} is {lost} for dtype {dtype}")
    return result


class FrozenStore(nn.Module):
    """Buffers, so that `.to()` and `torch.export` find them. They are replaced, never written.

    A lookup takes no lock, since it gets all the buffers at once. Other calls read under the lock.
    """

    keys: Tensor
    pilots: Tensor
    directory: Tensor
    vectors: Tensor
    counts: Tensor  # float32 bits in int32, out of the reach of dtype casts
    output: Tensor  # empty; its dtype is that of lookups

    def __init__(
        self,
        names: tuple[str, ...],
        dim: int,
        counters: tuple[str, ...],
        min_count: float,
        like: Tensor,
        output: torch.dtype,
    ) -> None:
        super().__init__()
        self.names = names
        self.dim = dim
        self.counters = counters
        self.min_count = min_count
        self._table_lock = TableLock()
        for name in ("keys", "pilots", "directory", "vectors", "counts"):
            self.register_buffer(name, like, persistent=False)
        self.register_buffer("output", like.new_empty(0, dtype=output), persistent=False)

    @property
    def ranks(self) -> Ranks:
        return ALONE

    @property
    def out_dtype(self) -> torch.dtype:
        return self.output.dtype

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_table_lock"]
        return _compat.versioned(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_compat.upgraded(state, _compat.frozen_store_from_format_1))
        self._table_lock = TableLock()

    @writes
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move, and cast only what is float. Kernels trust the rest."""
        device = fn(self.output).device
        output = fn(self.output).dtype
        dtype = fn(self.vectors[:0]).dtype if self.vectors.is_floating_point() else torch.int8
        backend_for(device)
        check.choice("dtype", output, DTYPES[:-1])
        buffers = {name: buffer.to(device) for name, buffer in self.named_buffers()}
        buffers["vectors"] = buffers["vectors"].to(dtype)
        buffers["output"] = buffers["output"].to(output)
        self.adopt(buffers)
        return self

    def converted(self, name: str, fields: Mapping[str, Tensor]) -> Fields:
        """Rows of any precision as this store keeps them, on the host."""
        result = {"keys": fields["keys"], **encoded(name, fields, self.vectors.dtype)}
        if self.counters:
            result["counts"] = fields["counts"].float()
        return {field: value.cpu() for field, value in result.items()}

    def built(self, tables: Sequence[Fields]) -> Fields:
        """New buffers for converted tables of distinct keys, one for each table."""
        if self.min_count:
            tables = [self._frequent(table) for table in tables]
        (keys, pilots, directory), all_rows = build_index([table["keys"] for table in tables])
        quantised = self.vectors.dtype == torch.int8
        width = int8_row_bytes(self.dim) if quantised else self.dim
        vectors = zeros(len(keys) * width, self.vectors.dtype, keys.device).view(-1, width)
        counts = keys.new_zeros(len(keys), len(self.counters), dtype=torch.float32)
        for table, rows in zip(tables, all_rows, strict=True):
            if quantised:
                vectors.view(torch.float32)[rows, :1] = table["scales"].float()
                vectors[rows, _SCALE_BYTES : _SCALE_BYTES + self.dim] = table["vectors"]
            else:
                vectors[rows] = table["vectors"]
            if self.counters:
                counts[rows] = table["counts"]
        buffers = {
            "keys": zeros(len(keys), keys.dtype, keys.device).copy_(keys),  # For its huge pages.
            "pilots": pilots,
            "directory": directory,
            "vectors": vectors,
            "counts": counts.view(torch.int32),
        }
        return {name: value.to(self.vectors.device) for name, value in buffers.items()}

    def _frequent(self, table: Fields) -> Fields:
        kept = table["counts"][:, 0] >= self.min_count
        return {field: values[kept] for field, values in table.items()}

    @writes
    def adopt(self, buffers: Fields) -> None:
        # A new dict, so that a lookup on another thread never has some old buffers and some new.
        self._buffers = self._buffers | buffers

    def replaced(self, tables: Mapping[int, Fields]) -> Fields:
        """New buffers in which these tables hold converted tables, and the others stay."""
        every = [
            tables[table_id] if table_id in tables else self.converted("", self.export(table_id))
            for table_id in range(len(self.names))
        ]
        return self.built(every)

    def find(self, keys: Tensor, table_id: int) -> Tensor:
        return find_rows(
            Frozen(self.keys, self.pilots, self.directory, self.vectors, self.dim), keys, table_id
        )

    def size(self, table_id: int) -> int:
        return int(self.directory[table_id, STORED])

    def chunks(self, table_id: int, size: int) -> Iterator[Tensor]:
        """A table's rows, at most `size` at a time."""
        first, capacity = self.directory[table_id, [FIRST, CAPACITY]].tolist()
        for start in range(first, first + capacity, size):
            rows = torch.arange(start, min(start + size, first + capacity), device=self.keys.device)
            # An unused row holds a key that belongs elsewhere.
            yield rows[self.find(self.keys[rows], table_id) == rows]

    def read(self, rows: Tensor) -> Fields:
        fields = {"keys": self.keys[rows], "vectors": self.vectors[rows]}
        if self.vectors.dtype == torch.int8:
            fields["scales"] = self.vectors.view(torch.float32)[rows, :1]
            fields["vectors"] = fields["vectors"][:, _SCALE_BYTES:][:, : self.dim].contiguous()
        if self.counters:
            fields["counts"] = self.counts.view(torch.float32)[rows]
        return fields

    def export(self, table_id: int) -> Fields:
        rows = torch.cat(list(self.chunks(table_id, 1 << 22)))
        return self.read(rows[self.keys[rows].argsort()])
