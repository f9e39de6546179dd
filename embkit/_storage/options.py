"""A table's options, and the features that they call for."""

import dataclasses
from typing import Any

import torch

from .._base import checks as check
from .column import Column
from .eviction.base import Eviction, EvictionPolicy
from .features.admission import ExactAdmission, MinCount, SketchAdmission
from .features.ages import Ages
from .features.base import Feature
from .features.counters import Counters, counter_names
from .features.ctr_rows import CTRRows, EarnedVectors
from .features.means import MeanGradients
from .index import KeyIndex
from .initializer import Init, Initializer
from .pending import Pending

MAX_TABLES = 32767  # Table ids are stored in 16 bits.
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclasses.dataclass
class Options:
    """What stays the same for a store's whole life. `HashEmbedding` says what each one means."""

    names: tuple[str, ...]
    dim: int
    init: Init = 0.01
    counters: Any = ()  # Once checked, the names of all that are kept.
    rows: CTRRows | None = None
    admit: MinCount | None = None
    evict: EvictionPolicy | None = None
    mean_gradients: bool = False

    def __post_init__(self) -> None:
        check.integer("the number of tables", len(self.names), 1, MAX_TABLES)
        self.dim = check.integer("dim", self.dim, 1, check.MAX_DIM)
        if not callable(self.init):
            self.init = check.number("init", self.init)
        if not isinstance(self.rows, CTRRows | None):
            raise TypeError(f"rows must be a CTRRows, got {check.describe(self.rows)}")
        if self.rows and self.dim % self.rows.share:
            raise ValueError(f"dim is {self.dim}; expected a multiple of share={self.rows.share}")
        if not isinstance(self.admit, MinCount | None):
            raise TypeError(f"admit must be a MinCount, got {check.describe(self.admit)}")
        if not isinstance(self.evict, EvictionPolicy | None):
            raise TypeError(
                f"evict must be a policy, such as LRU(max_keys), got {check.describe(self.evict)}"
            )
        needed = max(2 if self.rows else 0, self.evict._COUNTERS if self.evict else 0)
        self.counters = counter_names(self.counters, needed)

    def comparable(self) -> Any:
        """What ranks can compare. Each has its own copy of a function, so those are left out."""
        return _without_functions(self)


def _without_functions(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not callable(value):
        return type(value).__name__, [_without_functions(each) for each in vars(value).values()]
    return "a function" if callable(value) else value


def make_features(
    options: Options, index: KeyIndex, vectors: Column, initializer: Initializer, pending: Pending
) -> list[Feature]:
    """Features hear of each event in this order, so one comes after those that it reads."""
    features: list[Feature] = []
    columns = {"vectors": vectors}
    if options.counters:
        counters = Counters(index, options.counters)
        features.append(counters)
        columns |= counters.columns
    if options.rows and options.rows.embedx_threshold is not None:
        features.append(EarnedVectors(options.rows, index, initializer, columns["counts"]))
    if options.mean_gradients:
        features.append(MeanGradients(index))
    if admit := options.admit:
        if admit.sketch_bytes is None:
            features.append(ExactAdmission(admit.n, index.num_tables, index.device))
        else:
            features.append(
                SketchAdmission(admit.n, admit.sketch_bytes, options.names, index.device)
            )
    if options.evict:
        ages = None
        if options.evict._AGES:
            ages = Ages(index)
            features.append(ages)
        features.append(Eviction(options.evict, index, pending, columns, ages))
    return features
