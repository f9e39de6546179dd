"""The options of PaddleBox's row layout, and the names of counters."""

import dataclasses
import math
from typing import Any

from .._base import checks as check

COUNTERS = ("show", "click", "conversion")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CTRRows:
    """PaddleBox's rows, for a table's `rows=`: scalar weights, then vectors that must be earned.

    A row is `[w_0 .. w_{N-1}, x_0 .. x_{N-1}]` for N = `share`, so `dim` is N * (1 + len(x)).

    Args:
        share: how many embeddings a key holds under its one set of counters.
        embedx_threshold: the vectors read zeros and get no gradient until the end of the step in
            which the key's score reaches this. None gives every key its vectors at once.
        show_coeff, clk_coeff: the score is `show_coeff * (show - click) + clk_coeff * click`.
    """

    share: int = 1
    embedx_threshold: float | None = 10.0
    show_coeff: float = 0.1
    clk_coeff: float = 1.0

    def __post_init__(self) -> None:
        check.integer("share", self.share, 1, 8)
        check.number("show_coeff", self.show_coeff, -math.inf)
        check.number("clk_coeff", self.clk_coeff, -math.inf)
        if self.embedx_threshold is not None:
            check.number("embedx_threshold", self.embedx_threshold, -math.inf)


def counter_names(asked: Any, at_least: int) -> tuple[str, ...]:
    """The counters to keep: those asked for, and the ones before them in `COUNTERS`."""
    names = check.names("counters", asked) if asked else ()
    for name in names:
        check.choice("each of counters", name, COUNTERS)
    return COUNTERS[: max([at_least, *(COUNTERS.index(name) + 1 for name in names)])]
