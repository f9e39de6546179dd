"""Several optimisers as one, for trainers that take only one."""

import collections
import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from .._base import checks as check
from ._base import SparseOptimizer


class Combined(Optimizer):
    """Its groups are its parts' own, so schedulers, clipping and `GradScaler` reach them all."""

    optimizers: list[Optimizer]

    def __init__(self, optimizers: list[Optimizer]) -> None:
        # torch's constructor would take the parameters for itself. This sets up all the rest.
        super().__setstate__({"optimizers": optimizers, "defaults": _shared_defaults(optimizers)})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        states = [each.state for each in self.optimizers]
        return collections.defaultdict(dict, {p: v for state in states for p, v in state.items()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("a combined optimiser has no rule of its own; add the group to a part")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Those of tables go first, as they may refuse a step.
        for each in sorted(self.optimizers, key=lambda o: not isinstance(o, SparseOptimizer)):
            each.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [each.state_dict() for each in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """If any part refuses its state, none has changed."""
        saved = state_dict.get("optimizers")
        if not isinstance(saved, list) or len(saved) != len(self.optimizers):
            raise ValueError(
                f"state_dict is not that of {len(self.optimizers)} combined optimisers"
            )
        pairs = list(zip(self.optimizers, saved, strict=True))
        sparse = [(each, state) for each, state in pairs if isinstance(each, SparseOptimizer)]
        dense = [(each, state) for each, state in pairs if not isinstance(each, SparseOptimizer)]
        for of_tables, state in sparse:
            of_tables._check_saved(state)
        before = [copy.deepcopy(each.state_dict()) for each, _ in dense]
        try:
            for each, state in (*dense, *sparse):
                each.load_state_dict(state)
        except Exception:
            for (each, _), state in zip(dense, before, strict=True):
                each.load_state_dict(state)
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}


def _shared_defaults(optimizers: list[Optimizer]) -> dict[str, Any]:
    """A scheduler looks here for settings that every group has, such as `betas`."""
    first = optimizers[0].defaults
    return {name: first[name] for name in first if all(name in o.defaults for o in optimizers)}


def separated(optimizers: Iterable[Any]) -> list[Any]:
    """Each combined optimiser's parts in its place, even from inside a trainer's wrapper."""
    parts: list[Any] = []
    for each in optimizers:
        inner = getattr(each, "optimizer", each)
        parts += inner.optimizers if isinstance(inner, Combined) else [each]
    return parts


def combine(*optimizers: Optimizer) -> Optimizer:
    """One `torch.optim.Optimizer` that steps all of these: those of tables, and torch's.

    `save`, `load` and `fit` treat it as its parts, which it has as `optimizers`.
    """
    parts = separated(optimizers)
    if not parts:
        raise ValueError("combine needs at least one optimiser")
    owners: dict[int, int] = {}
    for place, each in enumerate(parts):
        if not isinstance(each, Optimizer):
            raise TypeError(f"combine takes optimisers, one by one, got {check.describe(each)}")
        if isinstance(each, torch.optim.LBFGS):
            raise ValueError("LBFGS repeats the forward pass, so it cannot be combined")
        for parameter in (p for group in each.param_groups for p in group["params"]):
            if owners.setdefault(id(parameter), place) != place:
                raise ValueError(
                    f"optimisers {owners[id(parameter)]} and {place} have a parameter or a table "
                    "in common, which would be stepped twice"
                )
    return Combined(parts)
