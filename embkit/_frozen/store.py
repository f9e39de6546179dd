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
from .._storage.features.changes import Save
from . import patch as patches
from .index import build_index, find_rows

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8)
BUFFERS = ("keys", "pilots", "directory", "vectors", "counts")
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
    A refreshed store also has the buffers of a `layout.Patch`, and `sizes`.
    """

    keys: Tensor
    pilots: Tensor
    directory: Tensor
    vectors: Tensor
    counts: Tensor  # float32 bits in int32, out of the reach of dtype casts
    output: Tensor  # empty; its dtype is that of lookups
    sizes: Tensor  # each table's number of keys, with the patch applied
    _saves: Mapping[int, list[tuple[str, int, str]]] = {}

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
        for name in BUFFERS:
            self.register_buffer(name, like, persistent=False)
        self.register_buffer("output", like.new_empty(0, dtype=output), persistent=False)

    @property
    def ranks(self) -> Ranks:
        return ALONE

    @property
    def out_dtype(self) -> torch.dtype:
        return self.output.dtype

    @property
    def raw(self) -> Frozen:
        """For finding keys."""
        patch = patches.patch_in(self._buffers)
        return Frozen(self.keys, self.pilots, self.directory, self.vectors, self.dim, None, patch)

    def saves(self, table_id: int) -> list[Save]:
        """The saves of checkpoints that are known to hold what this table does."""
        return [Save(*each) for each in self._saves.get(table_id, ())]

    def note_saves(self, table_id: int, saves: Sequence[Save]) -> None:
        # Plain tuples, so that a pickle names no class of ours.
        vars(self).setdefault("_saves", {})[table_id] = [(*save,) for save in saves]

    def sharing_rows(self) -> "FrozenStore":
        """Another store with these buffers, which is not known to hold any save."""
        twin = FrozenStore(
            self.names, self.dim, self.counters, self.min_count, self.vectors, self.out_dtype
        )
        twin.adopt(dict(self.named_buffers(remove_duplicate=False)))
        return twin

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
        for name in buffers.keys() & {"vectors", "patch_vectors"}:
            buffers[name] = buffers[name].to(dtype)
        buffers["output"] = buffers["output"].to(output)
        self.adopt(buffers)
        return self

    def converted(self, name: str, fields: Mapping[str, Tensor]) -> Fields:
        """Rows of any precision as this store keeps them, on the host."""
        result = {"keys": fields["keys"], **encoded(name, fields, self.vectors.dtype)}
        if self.counters:
            result["counts"] = fields["counts"].float()
        return {field: value.cpu() for field, value in result.items()}

    def no_rows(self) -> Fields:
        """Even an empty table has its fields."""
        keys = torch.empty(0, dtype=torch.int64, device="cpu")
        fields = {"keys": keys, "vectors": keys.new_empty(0, self.dim, dtype=self.vectors.dtype)}
        if self.vectors.dtype == torch.int8:
            fields["scales"] = keys.new_empty(0, 1, dtype=torch.float32)
        if self.counters:
            fields["counts"] = keys.new_empty(0, len(self.counters), dtype=torch.float32)
        return fields

    def laid_out(self, table: Fields) -> tuple[Tensor, Tensor]:
        """Converted rows' vectors and counts, as the buffers hold them."""
        vectors = table["vectors"]
        if vectors.dtype == torch.int8:
            vectors = vectors.new_zeros(len(vectors), int8_row_bytes(self.dim))
            vectors.view(torch.float32)[:, :1] = table["scales"]
            vectors[:, _SCALE_BYTES : _SCALE_BYTES + self.dim] = table["vectors"]
        if not self.counters:
            return vectors, vectors.new_empty(len(vectors), 0, dtype=torch.int32)
        return vectors, table["counts"].view(torch.int32)

    def built(self, tables: Sequence[Fields]) -> Fields:
        """New buffers for converted tables of distinct keys, one for each table."""
        tables = [self.frequent(table) for table in tables]
        (keys, pilots, directory), all_rows = build_index([table["keys"] for table in tables])
        width = int8_row_bytes(self.dim) if self.vectors.dtype == torch.int8 else self.dim
        vectors = zeros(len(keys) * width, self.vectors.dtype, keys.device).view(-1, width)
        counts = keys.new_zeros(len(keys), len(self.counters), dtype=torch.int32)
        for table, rows in zip(tables, all_rows, strict=True):
            vectors[rows], counts[rows] = self.laid_out(table)
        buffers = {
            "keys": zeros(len(keys), keys.dtype, keys.device).copy_(keys),  # For its huge pages.
            "pilots": pilots,
            "directory": directory,
            "vectors": vectors,
            "counts": counts,
        }
        return {name: value.to(self.vectors.device) for name, value in buffers.items()}

    def frequent(self, table: Fields) -> Fields:
        """The rows that `min_count` lets in."""
        if not self.min_count:
            return table
        kept = table["counts"][:, 0] >= self.min_count
        return {field: values[kept] for field, values in table.items()}

    @writes
    def adopt(self, buffers: Fields) -> None:
        """New keys come with all their other buffers, so any patch of the old ones goes."""
        kept: Any = {"output": self.output} if "keys" in buffers else self._buffers
        self._non_persistent_buffers_set |= set(buffers)
        # A new dict, so that a lookup on another thread never has some old buffers and some new.
        self._buffers = kept | buffers

    def replaced(self, tables: Mapping[int, Fields]) -> Fields:
        """New buffers with no patch, in which these tables hold converted tables."""
        every = [
            tables[table_id]
            if table_id in tables
            else self.converted("", self.read(self.rows_of(table_id)))
            for table_id in range(len(self.names))
        ]
        return self.built(every)

    def find(self, keys: Tensor, table_id: int) -> Tensor:
        return find_rows(self.raw, keys, table_id)

    def size(self, table_id: int) -> int:
        return int(self.sizes[table_id] if self.raw.patch else self.directory[table_id, STORED])

    def chunks(self, table_id: int, size: int) -> Iterator[Tensor]:
        """A table's rows, at most `size` at a time."""
        patch = self.raw.patch
        parts = [(0, self.keys, self.directory)]
        if patch:
            parts.append((len(self.keys), patch.keys, patch.directory))
        for first_row, keys, directory in parts:
            first, capacity = directory[table_id, [FIRST, CAPACITY]].tolist()
            for start in range(first, first + capacity, size):
                rows = torch.arange(start, min(start + size, first + capacity), device=keys.device)
                found = self.find(keys[rows], table_id)
                rows += first_row
                # The key of a row that is unused, or that the patch hides, is not found there.
                yield rows[found == rows]

    def rows_of(self, table_id: int) -> Tensor:
        return torch.cat(list(self.chunks(table_id, 1 << 22)))

    def gathered(self, name: str, rows: Tensor) -> Tensor:
        """These rows of one buffer, or of the patch's. Row -1 gives any."""
        own = getattr(self, name)
        values = own.index_select(0, rows.clamp(0, len(own) - 1))
        if patch := self.raw.patch:
            patched = (rows >= len(own)).nonzero().view(-1)
            values[patched] = getattr(patch, name)[rows[patched] - len(own)]
        return values

    def read(self, rows: Tensor) -> Fields:
        fields = {name: self.gathered(name, rows) for name in ("keys", "vectors")}
        if self.vectors.dtype == torch.int8:
            fields["scales"] = fields["vectors"].view(torch.float32)[:, :1].clone()
            fields["vectors"] = fields["vectors"][:, _SCALE_BYTES:][:, : self.dim].contiguous()
        if self.counters:
            fields["counts"] = self.gathered("counts", rows).view(torch.float32)
        return fields

    def export(self, table_id: int) -> Fields:
        rows = self.rows_of(table_id)
        return self.read(rows[self.gathered("keys", rows).argsort()])
