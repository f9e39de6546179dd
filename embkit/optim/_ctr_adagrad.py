"""PaddleBox's Adagrad, which divides a key's gradient by its shows."""

import torch
from torch import Tensor, nn

from embkit_kernels.layout import CtrUpdate

from .._nn.module import stores_in
from .._storage.options import Options
from .._storage.step import Apply, Step
from ._base import SparseOptimizer


class CTRAdagrad(SparseOptimizer):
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
        fused: accepted as by the other optimisers, but this rule always sums its gradients first.
        capturable: as for the other optimisers. Replays follow a change to `lr` alone.
    """

    _MAY_BE_NONE = ("embedx_lr", "embedx_initial_g2sum", "embedx_bound", "batch_size")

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
        fused: bool = False,
        capturable: bool = False,
    ) -> None:
        self._set_flags(fused, capturable)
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

    def _state_widths(self, options: Options) -> dict[str, int]:
        """Each embedding in a row has a sum for its weight, and one for its vector."""
        return {"g2sum": 2 * (options.rows.share if options.rows else 1)}

    def _prepare(self, step: Step) -> Apply:
        if step.group.samples is None:
            raise ValueError(
                "CTRAdagrad divides by shows, but no lookup in this step was given clicks"
            )
        settings = self.param_groups[0]
        store = step.store
        sums = step.state.columns["g2sum"]

        def for_vectors(name: str) -> float:
            own = settings[f"embedx_{name}"]
            return float(settings[name] if own is None else own)

        lr = self._lr(step)
        vector_lr = lr
        if settings["embedx_lr"] is not None:
            own = for_vectors("lr")
            vector_lr = torch.full_like(lr, own) if isinstance(lr, Tensor) else own
        how = CtrUpdate(
            share=sums.width // 2,
            batch_size=float(settings["batch_size"] or step.group.samples),
            lr=lr,
            g2sum=float(settings["initial_g2sum"]),
            bound=float(settings["bound"]),
            vector_lr=vector_lr,
            vector_g2sum=for_vectors("initial_g2sum"),
            vector_bound=for_vectors("bound"),
        )
        rows, gradients = step.gradients()
        if settings["weight_decay"]:
            gradients = gradients.add(
                store.vectors.read(rows).float(), alpha=settings["weight_decay"]
            )
        counts = store.columns["counts"]
        shows_before = counts.read(rows)[:, 0]

        def apply() -> Tensor:
            # The store has counted this step by now.
            shows = (counts.read(rows)[:, 0] - shows_before).float()
            store.index.kernels.ctr_update(
                store.vectors.blocks, sums.blocks, rows, gradients, shows, how, step.rounding
            )
            return rows

        return apply
