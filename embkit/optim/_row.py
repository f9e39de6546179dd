"""Optimisers written in plain PyTorch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from embkit_kernels import layout
from embkit_kernels.layout import RowUpdate, Update

from .._base import checks as check
from .._base import user_code
from .._storage.options import Options
from .._storage.step import Apply, Step
from .._storage.store import Store
from ._base import SparseOptimizer

# Schedulers and GradScaler put these on an optimiser.
_SET_BY_TORCH = ("step", "_opt_called", "grad_scale", "found_inf")


class RowOptimizer(SparseOptimizer):
    """Subclass this to try your own rule: declare `row_state`, and write `update`.

    The state is saved, sharded and erased with its keys. On a GPU, a step stalls.

    Args:
        module: holds the tables.
        **settings: whatever `update` needs. They become the parameter group, so that schedulers
            can change `lr`.

    Attributes:
        row_state: each state's name and width, where None is the table's. It starts at zero.

    Example:
        >>> class Signum(RowOptimizer):
        ...     row_state = {"momentum": None}
        ...
        ...     def update(self, vectors, grad, state, settings):
        ...         state["momentum"].lerp_(grad, 0.1)
        ...         vectors -= settings["lr"] * state["momentum"].sign()
    """

    row_state: ClassVar[Mapping[str, int | None]] = {}

    def __init__(self, module: nn.Module, **settings: Any) -> None:
        if type(self).update is RowOptimizer.update:
            raise TypeError(f"{type(self).__name__} must define update(); see RowOptimizer")
        super().__init__(module, **settings)

    def update(
        self, vectors: Tensor, grad: Tensor, state: dict[str, Tensor], settings: dict[str, Any]
    ) -> None:
        """Change `vectors` and `state` in place. If this raises, no table has changed.

        Args:
            vectors: float32 `[n, dim]`, with one line for each distinct key that has a gradient.
            grad: the same keys' summed gradients.
            state: float32 `[n, width]` for each name in `row_state`.
            settings: the parameter group, plus `step`, counted from 1.
        """
        raise NotImplementedError

    def _attach(self, stores: Mapping[Store, frozenset[int]], settings: dict[str, Any]) -> None:
        users_own = set(vars(self))
        super()._attach(stores, settings)
        self._not_copied = set(vars(self)) - users_own | {"_not_copied", *_SET_BY_TORCH}

    def __getstate__(self) -> dict[str, Any]:
        """A user's rule may rely on attributes of its own, so a copy has those too."""
        kept = {name: value for name, value in vars(self).items() if name not in self._not_copied}
        return super().__getstate__() | {"attributes": kept}

    def _state_widths(self, options: Options) -> dict[str, int]:
        if not isinstance(self.row_state, Mapping):
            found = check.describe(self.row_state)
            raise TypeError(f"row_state must be a dict of widths, got {found}")
        widths = {}
        for name, width in self.row_state.items():
            # Saved state uses these names itself.
            if not isinstance(name, str) or name in ("keys", "shard", "steps"):
                raise ValueError(
                    f"row_state has {name!r}; expected a name, but not keys, shard or steps"
                )
            width = options.dim if width is None else width
            widths[name] = check.integer(f"row_state[{name!r}]", width, 1, check.MAX_DIM)
        return widths

    def _check_settings(self, settings: dict[str, Any]) -> None:
        for name in ("step", "params"):
            if name in settings:
                raise ValueError(f"a setting cannot be named {name!r}, which embkit fills in")
        if "lr" in settings:
            check.number("lr", settings["lr"])

    def _prepare(self, step: Step) -> Apply:
        # The user's function gets copies, with no padding. They are written back only later.
        store = step.store
        rows, gradients = step.gradients()
        live = (rows >= 0).nonzero().view(-1)
        rows = rows.index_select(0, live)
        if not len(rows):
            return lambda: rows
        gradients = gradients.index_select(0, live)
        columns = step.state.columns
        vectors = store.vectors.read(rows).float()
        state = {name: column.read(rows) for name, column in columns.items()}
        settings = self.param_groups[0] | {"step": step.number}

        name = f"{type(self).__name__}.update"
        with user_code.running(name, "No row has changed, and the gradients are still pending."):
            result: Any = self.update(vectors, gradients, state, settings)  # type: ignore[func-returns-value]
            if result is not None and result is not vectors:
                raise TypeError(f"{name} returned a value; expected it to change vectors in place")
            check.floats("vectors", vectors, (len(rows), store.dim), rows.device)
            if set(state) != set(columns):
                raise ValueError(f"state has {list(state)}, but row_state declares {list(columns)}")
            for field, column in columns.items():
                shape = (len(rows), column.width)
                check.floats(f"state[{field!r}]", state[field], shape, rows.device)
        for feature in store.features:
            feature.mask_untrained(rows, vectors)

        def apply() -> Tensor:
            _write_vectors(step, rows, vectors)
            for field, column in columns.items():
                column.write(rows, state[field])
            return rows

        return apply


def _write_vectors(step: Step, rows: Tensor, vectors: Tensor) -> None:
    column = step.store.vectors
    if column.dtype.itemsize > 2:
        column.write(rows, vectors)
        return
    # 16-bit rows must be rounded stochastically, which the update kernel does. From a row of
    # zeros, SGD with a learning rate of -1 lands exactly on the "gradient".
    column.fill(rows, 0)
    update = RowUpdate(column.blocks, [], Update(layout.SGD, -1.0), step.rounding)
    step.store.index.kernels.update(update, rows, vectors.contiguous())
