"""Sparse optimisers for embkit tables. Use a torch optimiser beside one for dense parameters.

Each takes a module and covers every table in it. `step()` updates the rows that received a
gradient, once each, and clears the gradients. `weight_decay` adds `weight_decay * row` to them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from embkit_kernels import layout
from embkit_kernels.layout import CtrUpdate, StochasticRounding, Update

from .._base import checks as check
from .._base.guards import eager, uninterrupted
from .._nn.module import stores_in
from .._storage.column import Column
from .._storage.pending import Pending
from .._storage.shards import own_rows, shard_entry
from .._storage.store import Store, checked_rows

__all__ = ["SGD", "Adagrad", "Adam", "CTRAdagrad", "RowwiseAdagrad"]


@dataclass
class _Member:
    """An optimiser's share of one store."""

    store: Store
    table_ids: frozenset[int]
    state: dict[str, Column]
    steps: int = 0

    def tables(self) -> dict[str, int]:
        return {self.store.names[table_id]: table_id for table_id in sorted(self.table_ids)}

    def rounding(self) -> StochasticRounding:
        return StochasticRounding(self.store.index.keys.blocks, self.steps)


class _SparseOptimizer(torch.optim.Optimizer):
    _STATE: ClassVar[dict[str, int | None]] = {}  # each state's width; None is the table's
    _OPTIONAL: ClassVar[tuple[str, ...]] = ()
    # GradScaler then leaves an overflow to `step`, which can discard the spoilt gradients.
    _step_supports_amp_scaling = True

    def __init__(self, module: nn.Module, **settings: Any) -> None:
        stores = stores_in(module)
        if not stores:
            raise ValueError(f"module, a {type(module).__name__}, holds no embkit table")
        self._check_settings(settings)
        self._attach(stores, settings)

    def _check_settings(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError(f"betas must be two numbers, got {check.describe(value)}")
                for beta in value:
                    check.number(name, beta, below=1)
            elif value is not None or name not in self._OPTIONAL:
                check.number(name, value)

    def _attach(self, stores: dict[Store, frozenset[int]], settings: dict[str, Any]) -> None:
        handles = [
            store.handles[s] for store, table_ids in stores.items() for s in sorted(table_ids)
        ]
        super().__init__(handles, settings)
        self._members = []
        for store, table_ids in stores.items():
            widths = self._widths(store).items()
            state = {name: store.index.add_column(width, torch.float32) for name, width in widths}
            self._members.append(_Member(store, table_ids, state))
            store.optimizers[self] = table_ids
            store.pending_for(table_ids)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("an embkit optimiser has one group; make another for other settings")
        super().add_param_group(param_group)

    def _widths(self, store: Store) -> dict[str, int]:
        return {name: width or store.dim for name, width in self._STATE.items()}

    def _update(self, settings: dict[str, Any], step: int) -> Update:
        raise NotImplementedError

    def _check_pending(self, group: Pending) -> None:
        """Raise if a step could not be taken."""

    def _apply(
        self, member: _Member, group: Pending, rows: Tensor, gradients: Tensor
    ) -> Tensor | None:
        """Update rows and counters. Returns the rows that have earned their vectors."""
        rule, *numbers = self._update(self.param_groups[0], member.steps + 1)
        store = member.store
        how = Update(int(rule), *map(float, numbers))
        state = [column.blocks for column in member.state.values()]
        store.index.kernels.update(
            store.vectors.blocks, state, rows, gradients, how, member.rounding()
        )
        return store.apply_counts(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the pending gradients and counts, and clear them."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            self.zero_grad()
        self._step(getattr(self, "grad_scale", None))
        return loss

    @eager
    @uninterrupted
    def _step(self, scale: Tensor | None) -> None:
        work = [(m, [g for g in m.store.pending_for(m.table_ids) if g]) for m in self._members]
        for member, groups in work:
            for group in groups:
                self._check_pending(group)
                member.store.check_counted(group)
        for member, groups in work:
            for group in groups:
                rows, gradients = group.merge()
                if scale is not None:
                    gradients.div_(scale.to(gradients.device))
                member.store.take_means(group, rows, gradients)
                if (earned := self._apply(member, group, rows, gradients)) is not None:
                    member.store.grant_vectors(earned)
                member.store.stepped(group, rows)
                group.clear()
            member.steps += bool(groups)
            member.store.version += bool(groups)
        for member, groups in work:
            member.store.apply_policies(member.table_ids if groups else frozenset())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the pending gradients and counts."""
        for member in self._members:
            for group in member.store.pending_for(member.table_ids):
                group.clear(discarded=True)

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and under "modules" each module's step count and state by key."""
        modules = []
        for member in self._members:
            index = member.store.index
            tables = {}
            for name, table_id in member.tables().items() if member.state else ():
                keys, rows = index.items(table_id)
                state = {field: index.read(column, rows) for field, column in member.state.items()}
                tables[name] = {"keys": keys, **state, **shard_entry(member.store.shards, keys)}
            modules.append({"steps": member.steps, "tables": tables})
        return {**super().state_dict(), "modules": modules}

    def _check_saved(self, state_dict: dict[str, Any]) -> None:
        modules = state_dict.get("modules")
        if not isinstance(modules, list) or len(modules) != len(self._members):
            found = f"{len(modules)} modules" if isinstance(modules, list) else "no 'modules' entry"
            raise ValueError(f"state_dict has {found}; expected {len(self._members)} modules")
        settings = state_dict["param_groups"][0]
        names = sorted(set(self.defaults) - {"differentiable"})
        if lacking := [name for name in names if name not in settings]:
            raise ValueError(f"state_dict lacks {lacking}; expected one from {type(self).__name__}")
        self._check_settings({name: settings[name] for name in names})
        for member, saved in zip(self._members, modules, strict=True):
            check.integer("the saved steps", saved.get("steps"))
            found_names = sorted(saved["tables"])
            names = sorted(member.tables() if member.state else ())
            if found_names != names:
                raise ValueError(f"state_dict has state for tables {found_names}; expected {names}")
            widths = {field: column.width for field, column in member.state.items()}
            for name, table in saved["tables"].items():
                keys = checked_rows(f"table {name!r}: ", table, widths)
                own_rows(member.store.shards, table | {"keys": keys})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state. Its keys are inserted if absent, so the module may load after."""
        self._check_saved(state_dict)
        for member in self._members:
            member.store.index.need_whole()
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        for member, saved in zip(self._members, state_dict["modules"], strict=True):
            store = member.store
            index = member.store.index
            state = {field: index.add_column(c.width, c.dtype) for field, c in member.state.items()}
            for name, table in saved["tables"].items():
                table = table | {"keys": check.int64s("keys", table["keys"])}
                own = own_rows(store.shards, table)
                keys = table["keys"][own].to(index.device)
                rows = store.insert_sparingly(keys, member.tables()[name])
                for field, column in state.items():
                    index.write(column, rows, table[field][own])
            member.state = state
            member.steps = saved["steps"]

    def __reduce__(self) -> Any:
        stores = [(member.store, member.table_ids) for member in self._members]
        return _unpickle, (type(self), stores, self.defaults, self.state_dict())


def _unpickle(kind: Any, stores: list[Any], defaults: dict[str, Any], state: dict[str, Any]) -> Any:
    optimizer = kind.__new__(kind)
    optimizer._attach(dict(stores), defaults)
    optimizer.load_state_dict(state)
    return optimizer


class SGD(_SparseOptimizer):
    """`row -= lr * g`, with no state."""

    def __init__(self, module: nn.Module, lr: float = 0.05, *, weight_decay: float = 0.0) -> None:
        super().__init__(module, lr=lr, weight_decay=weight_decay)

    def _update(self, settings: dict[str, Any], step: int) -> Update:
        return Update(layout.SGD, settings["lr"], settings["weight_decay"])


class _AdagradFamily(_SparseOptimizer):
    _RULE: ClassVar[int]

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.05,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            module,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def _update(self, settings: dict[str, Any], step: int) -> Update:
        lr = settings["lr"] / (1 + (step - 1) * settings["lr_decay"])
        initial = settings["initial_accumulator_value"]
        return Update(self._RULE, lr, settings["weight_decay"], settings["eps"], initial)


class Adagrad(_AdagradFamily):
    """`torch.optim.Adagrad`: `s += g²; row -= lr * g / (√s + eps)`, with a sum for each element."""

    _RULE = layout.ADAGRAD
    _STATE: ClassVar = {"sum": None}


class RowwiseAdagrad(_AdagradFamily):
    """Adagrad with one sum a row, `s += mean(g²)`: 4 bytes of state a key at any width."""

    _RULE = layout.ROWWISE_ADAGRAD
    _STATE: ClassVar = {"row_sum": 1}


class Adam(_SparseOptimizer):
    """`torch.optim.SparseAdam`: only touched rows' moments move. Steps are counted by module."""

    _STATE: ClassVar = {"exp_avg": None, "exp_avg_sq": None}

    def __init__(
        self,
        module: nn.Module,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(module, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _update(self, settings: dict[str, Any], step: int) -> Update:
        beta1, beta2 = settings["betas"]
        lr = settings["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        decay = settings["weight_decay"]
        eps = settings["eps"]
        return Update(layout.ADAM, lr, decay, eps, rate1=1 - beta1, rate2=1 - beta2)


class CTRAdagrad(_SparseOptimizer):
    """PaddleBox's rule, for tables with counters. Lookups must be given `clicks`.

    A row is split as `CTRRows` says, or else into one weight and one vector. Each part has one
    sum s. With u = -batch_size * g / (the key's shows in this step), and the old s in the step:

        part = clip(part + lr * sqrt(initial_g2sum / (initial_g2sum + s)) * u, -bound, bound)
        s += mean(u²)

    A key with no show in this step is skipped.

    Args:
        module: holds the tables.
        lr, initial_g2sum, bound: as above.
        embedx_lr, embedx_initial_g2sum, embedx_bound: the vectors' own, if they differ.
        batch_size: what the loss was divided by. By default, the samples counted in this step.
        weight_decay: adds `weight_decay * row` to g.
    """

    _STATE: ClassVar = {"g2sum": 2}  # for each embedding in a row
    _OPTIONAL = ("embedx_lr", "embedx_initial_g2sum", "embedx_bound", "batch_size")

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.05,
        *,
        initial_g2sum: float = 3.0,
        bound: float = 10.0,
        embedx_lr: float | None = None,
        embedx_initial_g2sum: float | None = None,
        embedx_bound: float | None = None,
        batch_size: int | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        if not all(store.counters for store in stores_in(module)):
            raise ValueError(
                "CTRAdagrad needs tables with counters: give them cvm, rows or counters"
            )
        if 0 in (initial_g2sum, embedx_initial_g2sum):
            raise ValueError("initial_g2sum and embedx_initial_g2sum must be above 0, got 0")
        super().__init__(
            module,
            lr=lr,
            initial_g2sum=initial_g2sum,
            bound=bound,
            embedx_lr=embedx_lr,
            embedx_initial_g2sum=embedx_initial_g2sum,
            embedx_bound=embedx_bound,
            batch_size=batch_size,
            weight_decay=weight_decay,
        )

    def _widths(self, store: Store) -> dict[str, int]:
        return {"g2sum": 2 * (store.ctr_rows.share if store.ctr_rows else 1)}

    def _check_pending(self, group: Pending) -> None:
        if group.samples is None:
            raise ValueError(
                "CTRAdagrad divides by shows, but no lookup in this step was given clicks"
            )

    def _apply(
        self, member: _Member, group: Pending, rows: Tensor, gradients: Tensor
    ) -> Tensor | None:
        settings = self.param_groups[0]
        store = member.store
        sums = member.state["g2sum"]
        index = store.index
        counts = store.columns["counts"]
        numbers: list[Any] = [settings["batch_size"] or group.samples]
        for prefix in ("", "embedx_"):
            for name in ("lr", "initial_g2sum", "bound"):
                numbers.append(
                    settings[name] if settings[prefix + name] is None else settings[prefix + name]
                )
        if settings["weight_decay"]:
            gradients.add_(index.read(store.vectors, rows), alpha=settings["weight_decay"])
        before = index.read(counts, rows)[:, 0]
        earned = store.apply_counts(group)
        shows = (index.read(counts, rows)[:, 0] - before).float()
        how = CtrUpdate(sums.width // 2, *map(float, numbers))
        index.kernels.ctr_update(
            store.vectors.blocks, sums.blocks, rows, gradients, shows, how, member.rounding()
        )
        return earned
