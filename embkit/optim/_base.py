"""What all embkit optimisers share: their place among torch's, and their saved state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._base import checks as check
from .._base.guards import eager
from .._base.torch_internals import hooked_when_needed
from .._nn.module import stores_in
from .._storage.options import Options
from .._storage.partition import own_rows, shard_entry
from .._storage.saved import checked_rows
from .._storage.step import Apply, Step, take_step
from .._storage.store import OptimizerState, Store


def _tables_with_state(store: Store, state: OptimizerState) -> dict[str, int]:
    """Table ids by name, if there is anything to save for them."""
    if not state.columns:
        return {}
    return {store.names[table_id]: table_id for table_id in sorted(state.table_ids)}


def _saved_rows(
    store: Store, state: OptimizerState, saved: dict[str, Any]
) -> Iterator[tuple[Tensor, dict[str, Tensor], Tensor | slice]]:
    """Insert each saved table's keys. Gives their rows, that table, and this rank's part of it."""
    for name, table_id in _tables_with_state(store, state).items():
        table = saved["tables"][name]
        keys = check.int64s("keys", table["keys"])
        own = own_rows(store.shards, table | {"keys": keys})
        yield store.insert(keys[own].to(store.index.device), table_id), table, own


class SparseOptimizer(torch.optim.Optimizer):
    """A subclass declares its state, and gives the storage its rule in `_prepare`."""

    _ROW_STATE: ClassVar[dict[str, int | None]] = {}  # Each state's width. None is the table's.
    _MAY_BE_NONE: ClassVar[tuple[str, ...]] = ()  # Settings that need not be given.
    _CAN_FUSE: ClassVar[bool] = False  # Whether the rule can do without summed gradients.
    _fused = False  # It is not a setting, so that loading never changes it.
    # With this, GradScaler leaves an overflow to `step`, which can discard the spoilt gradients.
    _step_supports_amp_scaling = True

    def __init__(self, module: nn.Module, **settings: Any) -> None:
        stores = stores_in(module)
        if not stores:
            raise ValueError(f"module, a {type(module).__name__}, holds no embkit table")
        self._check_settings(settings)
        self._attach(stores, settings)

    def _set_fused(self, fused: bool) -> None:
        """Call this before `__init__`."""
        check.choice("fused", fused, (False, True))
        self._fused = fused

    def _prepare(self, step: Step) -> Apply:
        """Work a step out, or raise, while changing nothing. Returns what applies it."""
        raise NotImplementedError

    def _state_widths(self, options: Options) -> dict[str, int]:
        return {name: width or options.dim for name, width in self._ROW_STATE.items()}

    def _check_settings(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError(f"betas must be two numbers, got {check.describe(value)}")
                for beta in value:
                    check.number(name, beta, below=1)
            elif value is not None or name not in self._MAY_BE_NONE:
                check.number(name, value)

    def _attach(self, stores: Mapping[Store, frozenset[int]], settings: dict[str, Any]) -> None:
        handles = []
        self._states: dict[Store, OptimizerState] = {}
        for store, table_ids in stores.items():
            columns = {
                name: store.index.add_column(width, torch.float32)
                for name, width in self._state_widths(store.options).items()
            }
            self._states[store] = OptimizerState(table_ids, columns)
            store.optimizer_states[self._states[store]] = None
            store.pending.groups_of(table_ids)  # From now on, these tables' gradients stay apart.
            can_fuse = self._CAN_FUSE and not any(f.edits_gradients for f in store.features)
            if self._fused and can_fuse:
                store.pending.fused |= table_ids
            else:
                store.pending.fused -= table_ids
            handles += [store.pending.handles[table_id] for table_id in sorted(table_ids)]
        super().__init__(handles, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("an embkit optimiser has one group; make another for other settings")
        super().add_param_group(param_group)

    @hooked_when_needed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the pending gradients and counts, and clear them."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            self.zero_grad()
        self._take_step()
        return loss

    @eager
    def _take_step(self) -> None:
        try:
            take_step(self._states, self._prepare, getattr(self, "grad_scale", None))
        except BaseException:
            # GradScaler removes these only after a success. Left here, they would count twice.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the pending gradients and counts."""
        for store, state in self._states.items():
            store.pending.discard(state.table_ids)

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and under "modules" each module's step count and state by key."""
        modules = []
        for store, state in self._states.items():
            tables = {}
            for name, table_id in _tables_with_state(store, state).items():
                keys, rows = store.index.items(table_id)
                values = {field: column.read(rows) for field, column in state.columns.items()}
                tables[name] = {"keys": keys, **values, **shard_entry(store.shards, keys)}
            modules.append({"steps": state.steps, "tables": tables})
        return {**super().state_dict(), "modules": modules}

    def _check_saved(self, state_dict: dict[str, Any]) -> None:
        modules = state_dict.get("modules")
        if not isinstance(modules, list) or len(modules) != len(self._states):
            found = f"{len(modules)} modules" if isinstance(modules, list) else "no 'modules' entry"
            raise ValueError(f"state_dict has {found}; expected {len(self._states)} modules")
        settings = state_dict["param_groups"][0]
        names = sorted(set(self.defaults) - {"differentiable"})  # torch adds that one on loading.
        if lacking := [name for name in names if name not in settings]:
            raise ValueError(f"state_dict lacks {lacking}; expected one from {type(self).__name__}")
        self._check_settings({name: settings[name] for name in names})
        for (store, state), saved in zip(self._states.items(), modules, strict=True):
            store.index.check_not_staged()
            check.integer("the saved steps", saved.get("steps"))
            tables = sorted(saved["tables"])
            expected = sorted(_tables_with_state(store, state))
            if tables != expected:
                raise ValueError(f"state_dict has state for tables {tables}; expected {expected}")
            widths = {field: column.width for field, column in state.columns.items()}
            for name, table in saved["tables"].items():
                keys = checked_rows(f"table {name!r}: ", table, widths)
                own_rows(store.shards, table | {"keys": keys})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state. Its keys are inserted if absent, so the module may load after."""
        self._check_saved(state_dict)
        pairs = list(zip(self._states.items(), state_dict["modules"], strict=True))
        # Inserting may fail, in a user's initialiser or for want of memory, so it comes first.
        for (store, state), saved in pairs:
            for _ in _saved_rows(store, state, saved):
                pass
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        for (store, state), saved in pairs:
            index = store.index
            columns = {n: index.add_column(c.width, c.dtype) for n, c in state.columns.items()}
            for rows, table, own in _saved_rows(store, state, saved):
                for field, column in columns.items():
                    column.write(rows, table[field][own])
            state.columns = columns
            state.steps = saved["steps"]

    def __getstate__(self) -> dict[str, Any]:
        state = {
            "tables": [(store, state.table_ids) for store, state in self._states.items()],
            "defaults": self.defaults,
            "state_dict": self.state_dict(),
            "attributes": {"_fused": self._fused},  # As in torch's optimisers, no others are kept.
        }
        return _compat.versioned(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tables" not in state:  # torch's `load_state_dict` comes this way too.
            super().__setstate__(state)
            return
        _compat.check_format(state)
        vars(self).update(state["attributes"])
        self._attach(dict(state["tables"]), state["defaults"])
        self.load_state_dict(state["state_dict"])
