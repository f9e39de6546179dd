"""What makes a store behave as an ordinary `nn.Module`, though its rows are not parameters."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._base import checks as check
from .._base.locks import TableLock, held_still, reads
from .._base.ranks import ALONE, Ranks
from .._base.torch_internals import uncompiled
from .._storage.report import MemoryReport
from .._storage.saved import checked_rows
from .._storage.store import Store
from . import torch_tools

F = TypeVar("F", bound=Callable[..., Any])
_DENSE_ONLY = contextvars.ContextVar("dense_only", default=False)


class AnyStore(Protocol):
    """What the training store and the frozen store have in common."""

    names: tuple[str, ...]
    dim: int
    counters: tuple[str, ...]
    _table_lock: TableLock

    @property
    def ranks(self) -> Ranks: ...

    @property
    def out_dtype(self) -> torch.dtype: ...

    def size(self, table_id: int) -> int: ...

    def chunks(self, table_id: int, size: int) -> Iterator[Tensor]: ...

    def read(self, rows: Tensor) -> dict[str, Tensor]: ...

    def export(self, table_id: int) -> dict[str, Tensor]: ...


class TableModule(torch_tools.NoticesWrappers):
    """Some tables of a store. `prefixes` gives each one's prefix in a state dict, by table id."""

    _store: AnyStore
    _SCALARS: ClassVar[tuple[str, ...]] = ()  # The integers that a state dict has for each table.

    def __init__(self, store: AnyStore, prefixes: dict[int, str]) -> None:
        super().__init__()
        self._store = store
        self._prefixes = prefixes
        self._table_ids = frozenset(prefixes)
        torch_tools.watch_wrappers()

    def __getstate__(self) -> dict[str, Any]:
        return _compat.versioned(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_compat.upgraded(state, _compat.module_from_format_1))
        torch_tools.watch_wrappers()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            # torch's `get_state_dict` expects each name in a state dict to be an attribute.
            prefixes = vars(self).get("_prefixes", {}).values()
            if name == "vectors" or any(prefix.startswith(f"{name}.") for prefix in prefixes):
                raise AttributeError(f"{error}. {torch_tools.USE_SAVE}") from None
            raise

    @property
    def _table_lock(self) -> TableLock:
        return self._store._table_lock

    @property
    def dim(self) -> int:
        return self._store.dim

    @property
    def dtype(self) -> torch.dtype:
        """How vectors are stored."""
        raise NotImplementedError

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
        raise NotImplementedError

    def _widths(self) -> dict[str, int]:
        """What a state dict holds for each key."""
        raise NotImplementedError

    def _optional_fields(self) -> set[str]:
        """The integer tensors that a state dict may have for a table."""
        return set()

    def _restore(self, tables: Mapping[int, dict[str, Tensor]]) -> None:
        """Replace tables by their checked entries in a state dict."""
        raise NotImplementedError

    def _saved_tables(self) -> dict[int, str]:
        return {} if _DENSE_ONLY.get() else self._prefixes

    @reads
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for table_id, table in self._saved_tables().items():
            for field, value in self._store.export(table_id).items():
                destination[prefix + table + field] = value

    def _entry_names(self, prefix: str) -> tuple[set[str], set[str]]:
        """The names that a state dict must have for these tables, and all that it may have."""
        tables = [prefix + table for table in self._saved_tables().values()]
        fields = {"keys", *self._SCALARS, *self._widths()}
        required = fields - _compat.LATER_COLUMNS.keys()
        known = fields | self._optional_fields()
        return (
            {table + field for table in tables for field in required},
            {table + field for table in tables for field in known},
        )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # torch would load what it can before it raised, so look first.
        required, known = self._entry_names("")
        of_a_subclass = {*self._parameters, *self._buffers, *self._modules}
        missing = sorted(required - set(state_dict))
        unexpected = sorted(
            name for name in set(state_dict) - known if name.split(".")[0] not in of_a_subclass
        )
        if strict and (missing or unexpected):
            raise ValueError(f"state_dict lacks {missing} and has unexpected {unexpected}")
        return super().load_state_dict(state_dict, strict, assign)

    def _checked_table(self, state_dict: Mapping[str, Any], name: str) -> dict[str, Tensor]:
        """The entries of the table that has this prefix, by field."""
        widths = {f: width for f, width in self._widths().items() if name + f in state_dict}
        saved = {field: state_dict[name + field] for field in ("keys", *self._SCALARS, *widths)}
        saved["keys"] = checked_rows(name, saved, widths)
        if saved["vectors"].dtype != self.dtype:  # int8 means nothing without its scales.
            check.floats(f"{name}vectors", saved["vectors"])
        for field in self._SCALARS:
            check.shaped(name + field, check.int64s(name + field, saved[field]), ())
        for field in self._optional_fields():
            if name + field in state_dict:
                saved[field] = check.int64s(name + field, state_dict[name + field])
        return saved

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
        required, known = self._entry_names(prefix)
        missing_keys += sorted(required - set(state_dict))
        essential = ("keys", "vectors", *self._SCALARS)
        tables = {}
        for table_id, table in self._saved_tables().items():
            if all(prefix + table + field in state_dict for field in essential):
                tables[table_id] = self._checked_table(state_dict, prefix + table)
        if tables:
            self._restore(tables)
        rest = {name: value for name, value in state_dict.items() if name not in known}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


@contextlib.contextmanager
def dense_only() -> Iterator[None]:
    """Leave tables out of state dicts, for checkpoints, which stream them instead."""
    token = _DENSE_ONLY.set(True)
    try:
        yield
    finally:
        _DENSE_ONLY.reset(token)


def tables_in(module: nn.Module) -> list[TableModule]:
    """The embkit modules under a module, in order, whether they train or are frozen."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be an nn.Module, got {type(module).__name__}; "
            "pass the model itself, not model.parameters()"
        )
    return [child for child in module.modules() if isinstance(child, TableModule)]


def stores_in(module: nn.Module) -> dict[Store, frozenset[int]]:
    """The training stores under a module, in order, with the table ids that it reaches."""
    found: dict[Store, frozenset[int]] = {}
    for child in tables_in(module):
        if isinstance(child._store, Store):
            found[child._store] = found.get(child._store, frozenset()) | child._table_ids
    return found


def all_stores_in(module: nn.Module) -> list[AnyStore]:
    """The stores under a module, frozen ones too."""
    return list(dict.fromkeys(child._store for child in tables_in(module)))


def holds_tables_still(function: F) -> F:
    """While a function runs, other threads may read its first argument's tables, but no more."""

    @functools.wraps(function)
    def wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return held_still(all_stores_in(module))(function, module, *args, **kwargs)

    return wrapper  # type: ignore[return-value]


def unwrapped(module: nn.Module) -> nn.Module:
    """Without `torch.compile`'s or DDP's wrapper, which would rename everything."""
    tables_in(module)  # It refuses what is not a module.
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = uncompiled(module)
    return module if inner is module else unwrapped(inner)


def ranks_of(module: nn.Module) -> Ranks:
    """The ranks that a module's tables are sharded over, if any."""
    found = [store.ranks for store in stores_in(module) if store.ranks.joined]
    if not found:
        return ALONE
    if len({ranks.group or torch.distributed.group.WORLD for ranks in found}) > 1:
        raise ValueError("module has tables on several process groups; expected one group")
    return found[0]


def remember_task(model: nn.Module, task: str) -> None:
    """A batch that is made by hand names no task, and a value must not be taken for a logit."""
    if task != task_of(model):
        vars(unwrapped(model))["_embkit_task"] = task


def task_of(model: nn.Module) -> str:
    """That which it was last fitted to."""
    return vars(unwrapped(model)).get("_embkit_task", "binary")
