"""Keeping a capturable optimiser's replayed steps in line with its settings."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from embkit_kernels.capture import is_capturing

from .._storage import capture
from .._storage.optimizer_state import Clock, OptimizerState
from .._storage.store import Store


def _replays_follow(name: str, old: Any, new: Any) -> bool:
    """A graph reads a tensor at its address. Of the numbers, it reads only `lr` afresh."""
    if isinstance(old, Tensor) or isinstance(new, Tensor):
        return old is new
    return name == "lr" or old == new


class LiveSettings(dict[str, Any]):
    """A parameter group that copies each new `lr` to the device.

    A replay runs none of the optimiser's code, so this is how it follows a scheduler. A change that
    it cannot follow ends the graph.
    """

    def __init__(
        self,
        group: Mapping[str, Any],
        names: Collection[str],
        states: Mapping[Store, OptimizerState],
    ) -> None:
        super().__init__(group)
        self._names = set(names) - {"differentiable"}  # Schedulers add entries of their own.
        self._states = states
        self._send_lr()

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._names and not _replays_follow(name, self[name], value):
            for store in self._states:
                capture.settings_changed(store, name)
        super().__setitem__(name, value)
        if name == "lr":
            self._send_lr()

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def _send_lr(self) -> None:
        for state in self._states.values():
            assert state.clock is not None
            _set(state.clock.lr, self["lr"])

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # A copy belongs to no optimiser.


def _set(target: Tensor, lr: Tensor | float) -> None:
    target.fill_(lr.detach().reshape(()) if isinstance(lr, Tensor) else lr)


def send_lr_for_step(states: Mapping[Store, OptimizerState], lr: Tensor | float) -> None:
    """Before a step: see that each clock is on its table's device, and has this learning rate."""
    for store, state in states.items():
        assert state.clock is not None
        device = store.index.device
        if state.clock.lr.device != device:
            state.clock = Clock(device, state.steps)
        # A captured fill would undo a scheduler's work at every replay. But a tensor may be
        # changed in place, so the graph must read that each time.
        if not is_capturing(device):
            _set(state.clock.lr, lr)
        elif isinstance(lr, Tensor) and lr.device == device:
            _set(state.clock.lr, lr)
            capture.keep_alive(store, lr)
        elif isinstance(lr, Tensor):
            capture.refuse_step(states, f"lr is on {lr.device}; expected a number, or on {device}")
