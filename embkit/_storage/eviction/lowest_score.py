"""Evict by a score that the user computes."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ..._base import checks as check
from ..._base import user_code
from .base import Rows
from .key_limit import KeyLimit

_OUTCOME = "The step was taken, and nothing was evicted."


@dataclasses.dataclass(frozen=True)
class LowestScore(KeyLimit):
    """As `LRU`, but keep the keys that your function scores highest.

    Args:
        score: takes some rows, and gives a tensor `[n]`. It may read their `keys` `[n]`, float32
            `vectors` `[n, dim]`, `age` `[n]` in steps since last trained, and `counts`
            `[n, counters]` if the table keeps them. Rows come in chunks, so a row's score
            should depend on that row alone.
        max_keys: as for `LRU`.

    Example:
        >>> smallest = LowestScore(lambda rows: rows.vectors.norm(dim=1), max_keys=10**6)
    """

    score: Callable[[Rows], Tensor]
    max_keys: int

    _AGES = True

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise TypeError(f"score must be a function of rows, got {check.describe(self.score)}")
        super().__post_init__()

    def _scores(self, rows: Rows) -> Tensor:
        with user_code.running("LowestScore's score function", _OUTCOME):
            scores = self.score(rows)
            name = "the result of score"
            check.tensor(name, scores, rows.keys.device)
            check.shaped(name, scores, (len(rows),))
            if scores.is_complex():
                raise TypeError(f"{name} must be real numbers, got {check.describe(scores)}")
            if scores.isnan().any():
                raise ValueError(f"{name} is NaN for key {int(rows.keys[scores.isnan()][0])}")
        return scores.detach().to(torch.float64 if scores.is_floating_point() else torch.int64)
