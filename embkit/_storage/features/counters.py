"""Shows, clicks and conversions for each key."""

from typing import Any

import torch
from torch import Tensor

from ..._base import checks as check
from ..index import KeyIndex
from .base import Feature

COUNTERS = ("show", "click", "conversion")
COUNT_DTYPE = torch.float64  # float32 would stop counting at 2^24.


def counter_names(asked: Any, at_least: int) -> tuple[str, ...]:
    """The counters to keep: those asked for, and the ones before them in `COUNTERS`."""
    for name in check.names("counters", asked) if asked else ():
        check.choice("each of counters", name, COUNTERS)
        at_least = max(at_least, COUNTERS.index(name) + 1)
    return COUNTERS[:at_least]


def ctr_score(counts: Tensor, show_coeff: float, clk_coeff: float) -> Tensor:
    """PaddleBox's worth of a key, from its shows and clicks."""
    shows = counts[:, 0]
    clicks = counts[:, 1]
    return show_coeff * (shows - clicks) + clk_coeff * clicks


class Counters(Feature):
    def __init__(self, index: KeyIndex, names: tuple[str, ...]) -> None:
        self.counts = index.add_column(len(names), COUNT_DTYPE)
        self.columns = {"counts": self.counts}

    def counted(self, rows: Tensor, counts: Tensor) -> None:
        self.counts.write(rows, self.counts.read(rows).add_(counts))
