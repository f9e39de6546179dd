"""The storage behind one module: named tables of vectors that share an index."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from embkit_kernels.layout import Ids

from .. import _checks as check
from .._keys import signed
from .index import KeyIndex
from .pending import Pending

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def checked_rows(name: str, saved: Mapping[str, Any], widths: Mapping[str, int]) -> Tensor:
    """Check saved `keys` and the per-key tensors named in `widths`. Returns the keys."""
    keys = check.int64s(f"{name}keys", saved.get("keys"))
    check.shaped(f"{name}keys", keys, (keys.numel(),))
    for field, width in widths.items():
        check.floats(f"{name}{field}", saved.get(field), (len(keys), width))
    if not (keys[1:] > keys[:-1]).all() and len(keys.unique()) < len(keys):
        raise ValueError(f"{name}keys holds a key twice; expected distinct keys")
    return keys


class Store:
    """Vectors, seeds and pending gradients. A table's space is its place in `names`."""

    def __init__(
        self,
        names: tuple[str, ...],
        dim: int,
        seed: int,
        init: float,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.names, self.dim, self.init = names, dim, init
        self.index = KeyIndex(len(names), capacity, device)
        self.vectors = self.index.add_column(dim, dtype)
        self.out_dtype = torch.float32
        self.fixed: frozenset[int] = frozenset()  # spaces with requires_grad off
        self.version = 0  # goes up whenever vectors are overwritten
        self.optimizers: weakref.WeakKeyDictionary[Any, frozenset[int]]
        self.optimizers = weakref.WeakKeyDictionary()
        self._set_seeds([seed] * len(names))
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)  # puts lookups in graphs
            self.handles = [torch.empty(0, dim, dtype=torch.float32, device=device) for _ in names]
        self.pending = [self._new_pending(frozenset(range(len(names))))]

    def _set_seeds(self, seeds: list[int]) -> None:
        streams = [
            signed(xxhash.xxh64_intdigest(name.encode(), seed % (1 << 64)))
            for name, seed in zip(self.names, seeds, strict=True)
        ]
        self._streams = torch.tensor(streams, dtype=torch.int64, device=self.index.device)
        self.seeds = seeds

    def _new_pending(self, spaces: frozenset[int]) -> Pending:
        return Pending(self.index, self.dim, spaces, self.handles[min(spaces)])

    def _regroup(self, groups: list[frozenset[int]]) -> None:
        """Rebuild the pending gradients as these groups, on the index's device."""
        held = [(old.spaces, *old.merge()) for old in self.pending if old]
        for handle in self.handles:
            handle.grad = None
        self.pending = [self._new_pending(spaces) for spaces in groups]
        for spaces, rows, values in held:
            rows, values = rows.to(self.index.device), values.to(self.index.device)
            owners = self.index.read(self.index.spaces, rows).view(-1) - 1
            for new in self.pending:
                if new.spaces <= spaces:
                    mine = torch.isin(owners, owners.new_tensor(sorted(new.spaces)))
                    new.add_entries(torch.where(mine, rows, -1), values)

    def pending_for(self, spaces: frozenset[int]) -> list[Pending]:
        """The gradients of exactly these spaces, which from now on are kept apart from others."""
        if any(group.spaces & spaces and group.spaces - spaces for group in self.pending):
            parts = [p for g in self.pending for p in (g.spaces & spaces, g.spaces - spaces) if p]
            self._regroup(parts)
        return [group for group in self.pending if group.spaces <= spaces]

    def insert(self, ids: Ids) -> Tensor:
        rows, new = self.index.insert(ids)
        if new.shape[0]:
            arguments = (self.index.raw, self.vectors.blocks, new, self._streams, self.init)
            try:
                self.index.kernels.init_rows(*arguments)
            except KeyboardInterrupt:  # most likely while compiling; no row may stay blank
                self.index.kernels.init_rows(*arguments)
                raise
        return rows

    def erase(self, keys: Tensor, space: int) -> None:
        rows = self.index.erase(self.index.ids(keys, space))
        for group in self.pending:
            group.forget(rows)

    def set(self, keys: Tensor, space: int, values: Tensor) -> None:
        """Insert or overwrite distinct keys."""
        values = values.detach().to(self.index.device, self.vectors.dtype)
        rows, _ = self.index.insert(self.index.ids(keys, space))
        self.index.write(self.vectors, rows, values)
        self.version += 1

    def export(self, space: int) -> dict[str, Tensor]:
        keys, rows = self.index.items(space)
        seed = keys.new_tensor(self.seeds[space])
        return {"keys": keys, "vectors": self.index.read(self.vectors, rows), "seed": seed}

    def restore(self, tables: Mapping[int, Mapping[str, Tensor]]) -> None:
        """Replace tables by checked exports. A key that stays keeps its optimiser state."""
        seeds, index = list(self.seeds), self.index
        wanted = {space: saved["keys"].to(index.device) for space, saved in tables.items()}
        missing = (index.find(index.ids(keys, space)) < 0 for space, keys in wanted.items())
        index.reserve(sum(int(flags.sum()) for flags in missing))
        for space, keys in wanted.items():
            self.set(keys, space, tables[space]["vectors"])
            seeds[space] = int(tables[space]["seed"])
        for space, keys in wanted.items():
            present = index.read(index.keys, index.rows_of(space)).view(-1)
            if len(present) > len(keys):
                self.erase(present[~torch.isin(present, keys)], space)
        self._set_seeds(seeds)
        index.epoch += 1

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        if (device, dtype) != (self.index.device, self.vectors.dtype):
            for group in self.pending:
                group.merge()
            self.index.move(device, {self.vectors: dtype})
            self._set_seeds(self.seeds)
            self._regroup([group.spaces for group in self.pending])

    def __getstate__(self) -> dict[str, Any]:
        """By key, so that pickles hold no addresses and outlive changes to the layout."""
        return {
            "names": self.names,
            "init": self.init,
            "out_dtype": self.out_dtype,
            "fixed": sorted(self.fixed),
            "tables": [self.export(space) for space in range(len(self.names))],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        like = state["tables"][0]["vectors"]
        size = sum(len(table["keys"]) for table in state["tables"])
        Store.__init__(
            self, state["names"], like.shape[1], 0, state["init"], size, like.dtype, like.device
        )
        self.out_dtype, self.fixed = state["out_dtype"], frozenset(state["fixed"])
        self.restore(dict(enumerate(state["tables"])))
