"""PaddleBox's rows, whose vectors a key must earn by its shows and clicks."""

import dataclasses
import math

import torch
from torch import Tensor

from ..._base import checks as check
from ..column import Column
from ..index import KeyIndex
from ..initializer import Initializer
from .base import Feature, StepEnd
from .counters import ctr_score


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


class EarnedVectors(Feature):
    """What a key has yet to earn is stored as zeros, so lookups need not know of it."""

    edits_gradients = True

    def __init__(
        self, options: CTRRows, index: KeyIndex, initializer: Initializer, counts: Column
    ) -> None:
        self._options = options
        self._initializer = initializer
        self._counts = counts
        self._has_vector = index.add_column(1, torch.int16)
        self.columns = {"has_vector": self._has_vector}
        self._earned = range(options.share, initializer.first_part.stop)
        initializer.first_part = range(options.share)
        self._due: list[Tensor] = []  # Rows that get their vectors when this step ends.

    def inferred(self, vectors: Tensor) -> Tensor:
        """`has_vector` for rows that were saved without it, as a frozen table's are."""
        return vectors[:, self._earned.start :].any(1, keepdim=True)

    def written(self, rows: Tensor) -> None:
        self._has_vector.fill(rows, 1)

    def mask_untrained(self, rows: Tensor, values: Tensor) -> None:
        waiting = self._has_vector.read(rows) == 0
        values[:, self._earned.start :].masked_fill_(waiting, 0)

    def counted(self, rows: Tensor, counts: Tensor) -> None:
        options = self._options
        assert options.embedx_threshold is not None
        score = ctr_score(self._counts.read(rows), options.show_coeff, options.clk_coeff)
        waiting = self._has_vector.read(rows).view(-1) == 0
        earned = waiting & (score.float() >= options.embedx_threshold)
        self._due.append(torch.where(earned, rows, -1))

    def end_step(self, end: StepEnd) -> None:
        # If a user's initialiser raises, these keys go on waiting until they are next counted.
        due, self._due = self._due, []
        for rows in due:
            self._initializer.fill(rows, self._earned)
            self._has_vector.fill(rows, 1)
