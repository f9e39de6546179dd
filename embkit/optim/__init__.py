"""Sparse optimisers for embkit tables. Use a torch optimiser beside one for dense parameters.

Each takes a module and covers every table in it. `step()` updates the rows that received a
gradient, once each, and clears the gradients. `weight_decay` adds `weight_decay * row` to them.

With `fused=True`, `step()` sums the gradients and updates the rows in one pass, which is faster and
gives the same rows, up to rounding. Until then, do not change in place a tensor that you gave to
`backward()`.
"""

from ._adagrad import Adagrad, RowwiseAdagrad
from ._adam import Adam
from ._combine import combine
from ._ctr_adagrad import CTRAdagrad
from ._ftrl import FTRL
from ._row import RowOptimizer
from ._sgd import SGD

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "CTRAdagrad",
    "RowOptimizer",
    "RowwiseAdagrad",
    "combine",
]
