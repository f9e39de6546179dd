"""What makes a store behave as an ordinary `nn.Module`, though its rows are not parameters."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import _checks as check
from ._keys import signed
from ._storage.store import DTYPES, Store, checked_rows

MAX_DIM, MAX_TABLES = 4096, 32767
_FIELDS = ("keys", "vectors", "seed")


def new_store(
    names: tuple[str, ...],
    dim: int,
    seed: int | None,
    init: float,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device | str | None,
) -> Store:
    check.integer("the number of tables", len(names), 1, MAX_TABLES)
    dim, capacity = check.integer("dim", dim, 1, MAX_DIM), check.integer("capacity", capacity)
    check.choice("dtype", dtype, DTYPES)
    init = check.number("init", init)
    if seed is None:
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu"))
    seed = signed(check.integer("seed", seed, -(1 << 63), (1 << 64) - 1))
    return Store(names, dim, seed, init, capacity, dtype, check.resolve_device(device))


def stores_in(module: nn.Module) -> dict[Store, frozenset[int]]:
    """Every store under a module, in order, with the spaces that the module reaches."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be an nn.Module, got {type(module).__name__}; "
            "pass the model itself, not model.parameters()"
        )
    found: dict[Store, frozenset[int]] = {}
    for child in module.modules():
        if isinstance(child, TableModule):
            found[child._store] = found.get(child._store, frozenset()) | child._spaces
    return found


class TableModule(nn.Module):
    """Some tables of a store. `prefixes` gives each one's prefix in a state dict."""

    def __init__(self, store: Store, prefixes: dict[int, str]) -> None:
        super().__init__()
        self._store, self._prefixes, self._spaces = store, prefixes, frozenset(prefixes)

    @property
    def dim(self) -> int:
        return self._store.dim

    @property
    def dtype(self) -> torch.dtype:
        """How vectors are stored."""
        return self._store.vectors.dtype

    @property
    def device(self) -> torch.device:
        return self._store.index.device

    def num_keys(self) -> int:
        """How many keys have a row. On a GPU this waits for queued work."""
        index = self._store.index
        if len(self._spaces) == index.num_spaces:
            return len(index)
        return sum(len(index.rows_of(space)) for space in self._spaces)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, lookups neither insert keys nor send gradients to these tables."""
        fixed = self._store.fixed
        self._store.fixed = fixed - self._spaces if requires_grad else fixed | self._spaces
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self._store.pending_for(self._spaces):
            group.clear(discarded=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        store = self._store
        stored = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        returned = fn(torch.empty(0, dtype=store.out_dtype, device=self.device))
        check.choice("dtype", stored.dtype, DTYPES)
        store.move(stored.device, stored.dtype)
        store.out_dtype = returned.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for space, table in self._prefixes.items():
            for field, value in self._store.export(space).items():
                destination[prefix + table + field] = value

    def _compare(self, state_dict: Mapping[str, Any], prefix: str) -> tuple[list[str], list[str]]:
        """The names that are missing, and those that are not expected."""
        mine = {prefix + table + field for table in self._prefixes.values() for field in _FIELDS}
        theirs = {name for name in state_dict if name.startswith(prefix)}
        return sorted(mine - theirs), sorted(theirs - mine)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        missing, unexpected = self._compare(state_dict, "")
        if strict and (missing or unexpected):  # torch would load what it can, then raise
            raise ValueError(f"state_dict lacks {missing} and has unexpected {unexpected}")
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        missing, unexpected = self._compare(state_dict, prefix)
        missing_keys += missing
        unexpected_keys += unexpected
        tables = {}
        for space, table in self._prefixes.items():
            name = prefix + table
            if all(name + field in state_dict for field in _FIELDS):
                saved = {field: state_dict[name + field] for field in _FIELDS}
                saved["keys"] = checked_rows(name, saved, {"vectors": self.dim})
                check.shaped(f"{name}seed", check.int64s(f"{name}seed", saved["seed"]), ())
                tables[space] = saved
        self._store.restore(tables)
