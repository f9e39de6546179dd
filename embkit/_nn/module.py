"""What makes a store behave as an ordinary `nn.Module`, though its rows are not parameters."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._base import checks as check
from .._base.ranks import ALONE, Ranks
from .._storage.report import MemoryReport
from .._storage.store import Store, checked_rows

_DENSE_ONLY = contextvars.ContextVar("dense_only", default=False)


@contextlib.contextmanager
def dense_only() -> Iterator[None]:
    """Leave tables out of state dicts, for checkpoints, which stream them instead."""
    token = _DENSE_ONLY.set(True)
    try:
        yield
    finally:
        _DENSE_ONLY.reset(token)


def stores_in(module: nn.Module, frozen: bool = False) -> dict[Store, frozenset[int]]:
    """The stores under a module in order, with the tables that it reaches; frozen ones if asked."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be an nn.Module, got {type(module).__name__}; "
            "pass the model itself, not model.parameters()"
        )
    found: dict[Store, frozenset[int]] = {}
    for child in module.modules():
        if isinstance(child, TableModule) and (frozen or isinstance(child._store, Store)):
            found[child._store] = found.get(child._store, frozenset()) | child._table_ids
    return found


def unwrapped(module: nn.Module) -> nn.Module:
    """Without `torch.compile`'s or DDP's wrapper, which would rename everything."""
    stores_in(module)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def ranks_of(module: nn.Module) -> Ranks:
    """The ranks that a module's tables are sharded over, if any."""
    found = [s.shards for s in stores_in(module) if s.shards is not None and s.shards.joined]
    world = torch.distributed.group.WORLD if found else None
    if len({shards.group or world for shards in found}) > 1:
        raise ValueError("module has tables on several process groups; expected one group")
    return found[0] if found else ALONE


class TableModule(nn.Module):
    """Some tables of a store. `prefixes` gives each one's prefix in a state dict."""

    _store: Any  # a Store or a FrozenStore
    _SCALARS: ClassVar[tuple[str, ...]] = ()
    _OPTIONAL: ClassVar[tuple[str, ...]] = ()  # integer entries that a state dict may have

    def __init__(self, store: Any, prefixes: dict[int, str]) -> None:
        super().__init__()
        self._store = store
        self._prefixes = prefixes
        self._table_ids = frozenset(prefixes)

    def __getstate__(self) -> dict[str, Any]:
        return _compat.versioned(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_compat.upgraded(state, _compat.module_from_format_1))

    @property
    def dim(self) -> int:
        return self._store.dim

    @property
    def dtype(self) -> torch.dtype:
        """How vectors are stored."""
        return self._store.vectors.dtype

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def counters(self) -> tuple[str, ...]:
        """The names of the counters that each key has."""
        return self._store.counters

    def num_keys(self) -> int:
        """How many keys have a row. On a GPU this waits for queued work."""
        return sum(self._store.size(table_id) for table_id in self._table_ids)

    def memory_report(self) -> MemoryReport:
        """The bytes that this rank holds, by purpose. A bag's tables are reported together.

        Inside `stage`, they are those of the pass.
        """
        return self._store.report()

    def _widths(self) -> dict[str, int]:
        """What a state dict holds for each key."""
        raise NotImplementedError

    def _restore(self, tables: Mapping[int, dict[str, Tensor]]) -> None:
        raise NotImplementedError

    def _saved_tables(self) -> dict[int, str]:
        return {} if _DENSE_ONLY.get() else self._prefixes

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for table_id, table in self._saved_tables().items():
            for field, value in self._store.export(table_id).items():
                destination[prefix + table + field] = value

    def _names(self, prefix: str, optional: bool = True) -> set[str]:
        """The tables' names in a state dict."""
        fields = ["keys", *self._SCALARS, *self._widths(), *self._OPTIONAL * optional]
        return {prefix + table + f for table in self._saved_tables().values() for f in fields}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        others = {*self._parameters, *self._buffers, *self._modules}  # a subclass's own
        missing = sorted(self._names("", optional=False) - set(state_dict))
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
        missing_keys += sorted(self._names(prefix, optional=False) - set(state_dict))
        tables = {}
        for table_id, table in self._saved_tables().items():
            name = prefix + table
            if all(name + field in state_dict for field in ("keys", "vectors", *self._SCALARS)):
                widths = {f: width for f, width in self._widths().items() if name + f in state_dict}
                saved = {f: state_dict[name + f] for f in ("keys", *self._SCALARS, *widths)}
                saved["keys"] = checked_rows(name, saved, widths)
                if saved["vectors"].dtype != self.dtype:  # int8 means nothing without its scales
                    check.floats(f"{name}vectors", saved["vectors"])
                for field in self._SCALARS:
                    check.shaped(name + field, check.int64s(name + field, saved[field]), ())
                for field in (f for f in self._OPTIONAL if name + f in state_dict):
                    saved[field] = check.int64s(name + field, state_dict[name + field])
                tables[table_id] = saved
        if tables:
            self._restore(tables)
        rest = {name: value for name, value in state_dict.items() if name not in mine}
        reports = (missing_keys, unexpected_keys, error_msgs)
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *reports)
