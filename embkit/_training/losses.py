"""An epoch's losses, gathered without making the host wait for a GPU."""

import math

import torch
from torch import Tensor

from .._base.ranks import Ranks

_STEPS_AT_ONCE = 64


def mean_of(total: Tensor, weight: Tensor | int) -> Tensor:
    """Samples that weigh nothing at all have a mean of 0."""
    return total / (
        weight.masked_fill(weight == 0, 1) if isinstance(weight, Tensor) else weight or 1
    )


class Losses:
    """Keeps their mean, and the first step whose loss was NaN."""

    def __init__(self, device: torch.device, first_step: int) -> None:
        self._recent: list[Tensor] = []
        self._first_recent_step = first_step
        self._samples: Tensor | int = 0
        self._total = torch.zeros((), dtype=torch.float64, device=device)
        self._first_nan = torch.full_like(self._total, math.inf)
        self.seen_nan = False  # Kept up to date only on the CPU, where looking costs nothing.

    def add(self, loss: Tensor, samples: Tensor | int) -> None:
        self._recent.append(loss * samples)
        self._samples += samples.double() if isinstance(samples, Tensor) else samples
        if len(self._recent) == _STEPS_AT_ONCE:
            self._add_up()

    def _add_up(self) -> None:
        if not self._recent:
            return
        losses = torch.stack(self._recent).double()
        first = self._first_recent_step
        steps = torch.arange(first, first + len(losses), dtype=losses.dtype, device=losses.device)
        first_nan = torch.where(losses.isnan(), steps, math.inf).min()
        self._first_nan = torch.minimum(self._first_nan, first_nan)
        self._total += losses.sum()
        self._first_recent_step += len(losses)
        self._recent.clear()
        self.seen_nan = losses.is_cpu and bool(self._first_nan < math.inf)

    def result(self, ranks: Ranks) -> tuple[float, int | None]:
        """The mean over all ranks, and the first step that was NaN on any. This stalls a GPU."""
        self._add_up()
        samples = torch.zeros_like(self._total) + self._samples
        total, samples = ranks.all_reduce(torch.stack([self._total, samples]))
        mean = float(total / samples)
        if not math.isnan(mean):
            return mean, None
        first_nan = min(ranks.all_gather_object(float(self._first_nan)))
        return mean, None if first_nan == math.inf else int(first_nan)
