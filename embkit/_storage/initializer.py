"""A new row's first values, which are a pure function of the seed, the table's name and the key."""

from collections.abc import Callable, Sequence

import torch
import xxhash
from torch import Tensor

from embkit_kernels.layout import FirstValues

from .._base import checks as check
from .._base import user_code
from .._base.keys import signed
from .column import Column
from .index import KeyIndex

Init = float | Callable[[Tensor, Tensor], Tensor]
"""The bound of a uniform distribution, or a function of keys and uniform numbers."""

_BELOW_ONE = 1 - 2**-24  # The largest such float32.


class Initializer:
    def __init__(
        self, index: KeyIndex, vectors: Column, names: Sequence[str], init: Init, seed: int
    ) -> None:
        self._index = index
        self._vectors = vectors
        self._names = names
        self._init = init
        self.is_users = callable(init)
        # A new row gets only these of its values. A feature may hold the others back for later.
        self.first_part = range(vectors.width)
        self.set_seeds([seed] * len(names))

    def set_seeds(self, seeds: list[int]) -> None:
        """Each table has a seed of its own, since it may be loaded alone."""
        streams = [
            signed(xxhash.xxh64_intdigest(name.encode(), seed % (1 << 64)))
            for name, seed in zip(self._names, seeds, strict=True)
        ]
        self._streams = torch.tensor(streams, dtype=torch.int64, device=self._index.device)
        self.seeds = seeds

    def first_values(self) -> FirstValues:
        """The default rows, as kernels take them. A user's function starts from scale 1."""
        if self._streams.device != self._index.device:
            self._streams = self._streams.to(self._index.device)
        scale = 1.0 if callable(self._init) else self._init
        return FirstValues(self._vectors.blocks, self._streams, scale, self.first_part)

    def fill(self, rows: Tensor, values: range) -> None:
        """Initialise some values of rows that have their keys. If this raises, it wrote nothing."""
        index = self._index
        if not callable(self._init):
            index.kernels.init_rows(index.raw, rows, self.first_values()._replace(part=values))
            return
        rows = rows[rows >= 0]
        if not len(rows):
            return
        uniform = self._uniform(rows)
        with user_code.running("the table's init function", "Its keys were not initialised."):
            first = self._init(index.keys.read(rows).view(-1), uniform)
        check.floats("the result of init", first, (len(rows), self._vectors.width), index.device)
        vectors = self._vectors.read(rows)
        vectors[:, values.start : values.stop] = first[:, values.start : values.stop].detach()
        if not vectors.isfinite().all():
            raise ValueError(f"the result of init holds NaN or infinity, as {vectors.dtype}")
        self._vectors.write(rows, vectors)

    def _uniform(self, rows: Tensor) -> Tensor:
        """The random numbers behind the default rows, moved to between 0 and 1."""
        index = self._index
        out = rows.new_zeros(len(rows), self._vectors.width, dtype=torch.float32)
        # The kernel reads keys and writes vectors by row. Give it copies, numbered from 0.
        keys = Column.over(index.keys.read(rows))
        table_ids = Column.over(index.table_ids.read(rows))
        target = Column.over(out)
        index.kernels.init_rows(
            index.raw._replace(keys=keys.blocks, table_ids=table_ids.blocks),
            torch.arange(len(rows), dtype=torch.int32, device=rows.device),
            self.first_values()._replace(vectors=target.blocks, part=range(out.shape[1])),
        )
        return out.add_(1).div_(2).clamp_(max=_BELOW_ONE)
