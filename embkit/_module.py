"""What makes a store behave as an ordinary `nn.Module`, though its rows are not parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import _checks as check
from ._ctr_rows import CTRRows, counter_names
from ._keys import signed
from ._storage.store import DTYPES, Store, checked_rows

MAX_TABLES = 32767


def new_store(
    names: tuple[str, ...],
    dim: int,
    seed: int | None,
    init: float,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device | str | None,
    counters: Sequence[str],
    rows: CTRRows | None,
    least_counters: int = 0,
) -> Store:
    check.integer("the number of tables", len(names), 1, MAX_TABLES)
    dim, capacity = check.integer("dim", dim, 1, check.MAX_DIM), check.integer("capacity", capacity)
    check.choice("dtype", dtype, DTYPES)
    init = check.number("init", init)
    if rows is not None and not isinstance(rows, CTRRows):
        raise TypeError(f"rows must be a CTRRows, got {check.describe(rows)}")
    if rows is not None and dim % rows.share:
        raise ValueError(f"dim is {dim}; expected a multiple of share={rows.share}")
    counters = counter_names(counters, max(least_counters, 2 if rows else 0))
    if seed is None:
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu"))
    seed = signed(check.integer("seed", seed, -(1 << 63), (1 << 64) - 1))
    return Store(
        names, dim, seed, init, capacity, dtype, check.resolve_device(device), counters, rows
    )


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

    @property
    def counters(self) -> tuple[str, ...]:
        """The names of the counters that each key has."""
        return self._store.counters

    def reset_counts(self) -> None:
        """Set every key's counters to zero. Vectors stay, earned ones included."""
        index, column = self._store.index, self._store.columns.get("counts")
        if column is not None:
            for space in self._spaces:
                index.clear([column], index.rows_of(space))

    def _events(
        self, clicks: Tensor | None, conversions: Tensor | None, shape: tuple[int, ...]
    ) -> Tensor | None:
        """What an occurrence adds to the counters, for each place in `shape`, if anything."""
        given = {"click": clicks, "conversion": conversions}
        for name, value in given.items():
            if value is not None and name not in self.counters:
                raise ValueError(
                    f"{name}s were given, but the table's counters are {self.counters}"
                )
        if not self.counters or (len(self.counters) > 1 and clicks is None and conversions is None):
            return None
        events = torch.ones(*shape, len(self.counters), dtype=torch.float64, device=self.device)
        for column, name in enumerate(self.counters[1:], 1):
            if (value := given[name]) is None:
                raise ValueError(f"{name}s must be given too: the counters are {self.counters}")
            check.tensor(f"{name}s", value, self.device)
            check.shaped(f"{name}s", value, shape[: max(value.ndim, 1)])
            events[..., column] = value.detach().reshape(
                value.shape + (1,) * (len(shape) - value.ndim)
            )
        return events.view(-1, len(self.counters))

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
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self._store.pending_for(self._spaces):
            group.clear(discarded=True)
        super().zero_grad(set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        store = self._store
        stored = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        returned = fn(torch.empty(0, dtype=store.out_dtype, device=self.device))
        check.choice("dtype", stored.dtype, DTYPES)
        store.move(stored.device, stored.dtype)
        store.out_dtype = returned.dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for space, table in self._prefixes.items():
            for field, value in self._store.export(space).items():
                destination[prefix + table + field] = value

    def _names(self, prefix: str) -> set[str]:
        """The tables' names in a state dict."""
        fields = ["keys", "seed", *self._store.columns]
        return {prefix + table + field for table in self._prefixes.values() for field in fields}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        others = {*self._parameters, *self._buffers, *self._modules}  # a subclass's own
        missing = sorted(self._names("") - set(state_dict))
        unexpected = sorted(
            n for n in set(state_dict) - self._names("") if n.split(".")[0] not in others
        )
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
        mine = self._names(prefix)
        missing_keys += sorted(mine - set(state_dict))
        tables = {}
        for space, table in self._prefixes.items():
            name = prefix + table
            if all(name + field in state_dict for field in ("keys", "vectors", "seed")):
                columns = self._store.columns.items()
                widths = {field: c.width for field, c in columns if name + field in state_dict}
                saved = {field: state_dict[name + field] for field in ("keys", "seed", *widths)}
                saved["keys"] = checked_rows(name, saved, widths)
                check.shaped(f"{name}seed", check.int64s(f"{name}seed", saved["seed"]), ())
                tables[space] = saved
        self._store.restore(tables)
        rest = {name: value for name, value in state_dict.items() if name not in mine}
        reports = (missing_keys, unexpected_keys, error_msgs)
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *reports)
