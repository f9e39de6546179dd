"""What all embkit optimisers share: their place among torch's, and their saved state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from embkit_kernels.capture import is_capturing
from embkit_kernels.layout import Number

from .. import _compat
from .._base import checks as check
from .._base.guards import eager
from .._base.locks import lock_of, reads, writes
from .._base.torch_internals import hooked_when_needed
from .._nn.module import stores_in
from .._storage import capture
from .._storage.optimizer_state import Clock, OptimizerState
from .._storage.options import Options
from .._storage.partition import own_rows, shard_entry
from .._storage.saved import checked_rows
from .._storage.step import Apply, Step, take_step
from .._storage.store import Store
from ._capturable import LiveSettings, send_lr_for_step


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
        own = own_rows(store.shards, table_id, table | {"keys": keys})
        yield store.insert(keys[own].to(store.index.device), table_id), table, own


class SparseOptimizer(torch.optim.Optimizer):
    """A subclass declares its state, and gives the storage its rule in `_prepare`."""

    _ROW_STATE: ClassVar[dict[str, int | None]] = {}  # Each state's width. None is the table's.
    _MAY_BE_NONE: ClassVar[tuple[str, ...]] = ()  # Settings that need not be given.
    _CAN_FUSE: ClassVar[bool] = False  # Whether the rule can do without summed gradients.
    # These two are not settings, so that loading never changes them.
    _fused = False
    _capturable = False
    # With this, GradScaler leaves an overflow to `step`, which can discard the spoilt gradients.
    _step_supports_amp_scaling = True

    def __init__(self, module: nn.Module, **settings: Any) -> None:
        stores = stores_in(module)
        if not stores:
            raise ValueError(f"module, a {type(module).__name__}, holds no embkit table")
        self._check_settings(settings)
        lock_of(stores).write(self._attach, stores, settings)

    def _set_flags(self, fused: bool, capturable: bool) -> None:
        """Call this before `__init__`."""
        check.choice("fused", fused, (False, True))
        check.choice("capturable", capturable, (False, True))
        self._fused = fused
        self._capturable = capturable

    def _lr(self, step: Step) -> Number:
        """The learning rate, as kernels take it."""
        clock = step.state.clock
        return float(self.param_groups[0]["lr"]) if clock is None else clock.lr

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
            elif name == "lr" and isinstance(value, Tensor) and value.numel() == 1:
                check.number(name, value.item())
            elif value is not None or name not in self._MAY_BE_NONE:
                check.number(name, value)

    def _attach(self, stores: Mapping[Store, frozenset[int]], settings: dict[str, Any]) -> None:
        handles = []
        self._table_lock = lock_of(stores)
        self._states: dict[Store, OptimizerState] = {}
        for store, table_ids in stores.items():
            columns = {
                name: store.index.add_column(width, torch.float32)
                for name, width in self._state_widths(store.options).items()
            }
            clock = Clock(store.index.device, 0) if self._capturable else None
            self._states[store] = OptimizerState(table_ids, columns, clock, stores)
            store.optimizer_states[self._states[store]] = None
            store.pending.groups_of(table_ids)  # From now on, these tables' gradients stay apart.
            can_fuse = self._CAN_FUSE and not any(f.edits_gradients for f in store.features)
            if self._fused and can_fuse:
                store.pending.fused |= table_ids
            else:
                store.pending.fused -= table_ids
            handles += [store.pending.handles[table_id] for table_id in sorted(table_ids)]
        super().__init__(handles, settings)
        self._follow_lr()

    def _follow_lr(self) -> None:
        if self._capturable:
            self.param_groups[0] = LiveSettings(self.param_groups[0], self.defaults, self._states)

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
        if hasattr(self, "found_inf"):
            self._discard_if_overflowed()
        self._take_step()
        return loss

    def _discard_if_overflowed(self) -> None:
        if any(is_capturing(store.device) for store in self._states):
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            capture.refuse_step(self._states, "GradScaler needs the host. Use bfloat16 without one")
        if self.found_inf:  # type: ignore[attr-defined]
            self.zero_grad()

    @eager
    @writes
    def _take_step(self) -> None:
        try:
            if self._capturable:
                send_lr_for_step(self._states, self.param_groups[0]["lr"])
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

    @reads
    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and under "modules" each module's step count and state by key."""
        modules = []
        for store, state in self._states.items():
            tables = {}
            for name, table_id in _tables_with_state(store, state).items():
                keys, rows = store.index.items(table_id)
                values = {field: column.read(rows) for field, column in state.columns.items()}
                tables[name] = {"keys": keys, **values, **shard_entry(store.shards, table_id, keys)}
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
            table_ids = _tables_with_state(store, state)
            expected = sorted(table_ids)
            if tables != expected:
                raise ValueError(f"state_dict has state for tables {tables}; expected {expected}")
            widths = {field: column.width for field, column in state.columns.items()}
            for name, table in saved["tables"].items():
                keys = checked_rows(f"table {name!r}: ", table, widths)
                own_rows(store.shards, table_ids[name], table | {"keys": keys})

    @writes
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state. Its keys are inserted if absent, so the module may load after."""
        self._check_saved(state_dict)
        pairs = list(zip(self._states.items(), state_dict["modules"], strict=True))
        # Inserting may fail, in a user's initialiser or for want of memory, so it comes first.
        for (store, state), saved in pairs:
            for _ in _saved_rows(store, state, saved):
                pass
        for store in self._states:
            capture.settings_changed(store, "state")
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        for (store, state), saved in pairs:
            index = store.index
            columns = {n: index.add_column(c.width, c.dtype) for n, c in state.columns.items()}
            for rows, table, own in _saved_rows(store, state, saved):
                for field, column in columns.items():
                    column.write(rows, table[field][own])
            for field, column in columns.items():
                store.replace_column(state.columns[field], column)
            state.steps = saved["steps"]

    def __getstate__(self) -> dict[str, Any]:
        state = {
            "tables": [(store, state.table_ids) for store, state in self._states.items()],
            "defaults": self.defaults,
            "state_dict": self.state_dict(),
            # As in torch's optimisers, no other attributes are kept.
            "attributes": {"_fused": self._fused, "_capturable": self._capturable},
        }
        return _compat.versioned(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tables" not in state:  # torch's `load_state_dict` comes this way too.
            super().__setstate__(state)
            self._follow_lr()
            return
        _compat.check_format(state)
        vars(self).update(state["attributes"])
        self._attach(dict(state["tables"]), state["defaults"])
        self.load_state_dict(state["state_dict"])
