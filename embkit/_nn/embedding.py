"""One table, one vector an id."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embkit_kernels.layout import SUM

from .._base import checks as check
from .._base.guards import eager
from .._base.locks import reads, writes
from .._base.ranks import Routing
from .._storage.column import Column
from .._storage.eviction.base import EvictionPolicy
from .._storage.features.admission import MinCount
from .._storage.features.ctr_rows import CTRRows
from .._storage.initializer import Init
from .._storage.options import Options
from .._storage.store import Store
from .lookup import look_up
from .pooling import Feedback, OutputLayout
from .retrieval import SingleTable
from .trainable import TrainableModule, new_store


class HashEmbedding(TrainableModule, SingleTable):
    """`nn.Embedding` for any int64 ids: each key gets its own row when training first meets it.

    Rows are not parameters. Train them with an optimiser from `embkit.optim`.

    Args:
        dim: the width of a vector, up to 4096.
        seed: with the key, it decides a new row. None draws one from torch's generator.
        init: new rows are uniform between -init and init. Or a function `init(keys, uniform)` that
            gives them, from `[n]` keys and `[n, dim]` random numbers strictly between 0 and 1.
        capacity: how many keys to make room for at once. Only a hint.
        dtype: how vectors are stored. Arithmetic and outputs are float32.
        device: where the table lives; keys must be there too.
        counters: which of "show", "click" and "conversion" to keep for each key. Each brings those
            before it.
        rows: a `CTRRows`, for PaddleBox's layout. It turns on show and click counters.
        admit: a `MinCount`, to give rows only to keys that recur.
        evict: an `LRU`, `LFU`, `TTL`, `ScoreDecay` or `LowestScore`, to free rows.
    """

    def __init__(
        self,
        dim: int,
        *,
        seed: int | None = None,
        init: Init = 0.01,
        capacity: int = 1024,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        counters: Sequence[str] = (),
        rows: CTRRows | None = None,
        admit: MinCount | None = None,
        evict: EvictionPolicy | None = None,
    ) -> None:
        options = Options(("",), dim, init, counters, rows, admit, evict)
        super().__init__(new_store(options, seed, capacity, dtype, device), {0: ""})

    @classmethod
    def _view(cls, store: Store, table_id: int) -> "HashEmbedding":
        """One table of a store that exists, as a bag hands out."""
        view = cls.__new__(cls)
        TrainableModule.__init__(view, store, {table_id: ""})
        return view

    @property
    def _table_id(self) -> int:
        return next(iter(self._prefixes))

    def _keys_and_vectors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._store.index.keys.read(rows).view(-1), self._store.vectors.read(rows)

    def _to_owners(self, keys: Tensor, *values: Tensor) -> tuple[Tensor, Routing | None]:
        """Check a call's arguments. Gives the flat keys that this rank owns, and how they came."""
        shards = self._store.shards
        with self._store.ranks.raise_together():
            flat = check.int64s("keys", keys, self.device).view(-1)
            for each in values:
                check.floats("values", each, (*keys.shape, self.dim), self.device)
                check.stored("values", each)
            if shards is None:
                return flat, None
            owners = shards.owners(flat, self._table_id)
        routing = shards.routing(owners)
        return routing.send(flat), routing

    @reads
    def _read(self, keys: Tensor, column: Column) -> Tensor:
        index = self._store.index
        flat, routing = self._to_owners(keys)
        values = column.read(index.find(index.ids(flat, self._table_id)))
        if routing is not None:
            values = routing.send_back(values)
        return values.view(*keys.shape, column.width)

    @eager
    def forward(
        self,
        keys: Tensor,
        mask: Tensor | None = None,
        *,
        clicks: Tensor | None = None,
        conversions: Tensor | None = None,
    ) -> Tensor:
        """Vectors of shape `keys.shape + (dim,)`.

        In training, with gradients enabled, unknown keys are inserted. Otherwise they read zeros.
        Where the boolean `mask` is False, the result is zeros and the table is left alone.
        `clicks` and `conversions` are as for a bag, with the shape of `keys` or its leading part.
        """
        return self._look_up(keys, mask, (clicks, conversions))

    def _look_up(
        self, keys: Tensor, mask: Tensor | None, labels: tuple[Tensor | None, ...] | None
    ) -> Tensor:
        flat, mask = check.keys_and_mask(keys, mask, self.device)
        layout = OutputLayout(((self._table_id, 0, SUM),), 1, self._table_ids)
        shape = keys.shape
        events = None if labels is None else self._events(shape, *labels)
        feedback = Feedback(events, shape[0] if shape else 1)
        out = look_up(self._store, layout, self.training, flat, mask=mask, feedback=feedback)
        return out.view(*shape, self.dim)

    @eager
    def get(self, keys: Tensor) -> Tensor:
        """A copy of the vectors as stored; zeros for an absent key. Never inserts."""
        return self._read(keys, self._store.vectors)

    @eager
    @writes
    def set(self, keys: Tensor, values: Tensor) -> None:
        """Insert or overwrite vectors. Of a repeated key's values, the last stays."""
        flat, routing = self._to_owners(keys, values)
        values = values.detach().reshape(-1, self.dim)
        if routing is not None:
            values = routing.send(values.to(self.dtype))
        ordered, order = flat.sort(stable=True)
        is_last = torch.ones_like(flat, dtype=torch.bool)
        is_last[:-1] = ordered[:-1] != ordered[1:]
        if not is_last.all():
            flat = ordered[is_last]
            values = values[order[is_last]]
        self._store.write(flat, self._table_id, {self._store.vectors: values})

    @eager
    def counts(self, keys: Tensor) -> Tensor:
        """Counters as float64, `keys.shape + (len(counters),)`; zeros for an absent key."""
        if not self.counters:
            raise ValueError('this table has no counters; make it with counters=("show", "click")')
        return self._read(keys, self._store.columns["counts"])

    @eager
    def contains(self, keys: Tensor) -> Tensor:
        """Whether each key has a row."""
        return self._read(keys, self._store.index.table_ids).view(keys.shape) > 0

    @eager
    @writes
    def erase(self, keys: Tensor) -> None:
        """Remove keys, with their optimiser state and pending gradients."""
        flat, routing = self._to_owners(keys)
        self._store.erase(flat, self._table_id)
        if routing is not None:
            # A stale backward() must raise on every rank, even one that owned none of the keys.
            self._store.index.generation += 1

    @eager
    def keys(self) -> Tensor:
        """The stored keys, in ascending order."""
        keys = self.local_keys()
        shards = self._store.shards
        return keys if shards is None else shards.all_gather(keys).sort().values

    @eager
    @reads
    def local_keys(self) -> Tensor:
        """The keys stored on this rank, in ascending order. Never collective."""
        return self._store.index.items(self._table_id)[0]

    def extra_repr(self) -> str:
        return f"dim={self.dim}, dtype={self.dtype}"
