"""Reading one whole table, whether it trains or is frozen: its best keys, or all of them."""

from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from .._base import checks as check
from .._base.guards import eager
from .._base.locks import reads
from .module import TableModule

_SCORES_AT_ONCE = 1 << 22
_QUERIES_AT_ONCE = 1 << 10


def _best(scores: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each line's k highest scores, and their keys. Among equals, lower keys come first."""
    keys, by_key = keys.sort(dim=1)
    scores, by_score = scores.gather(1, by_key).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], keys.gather(1, by_score[:, :k])


def _candidates(scores: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `_best`, for lines that all have these keys, and without sorting the lines whole."""
    top, places = scores.topk(min(k + 1, len(keys)), dim=1)
    top_keys = keys[places]
    # If the next score equals the k-th, `topk` has chosen freely among them.
    if len(keys) > k and (tied := top[:, k - 1] == top[:, k]).any():
        lines = scores[tied]
        top[tied], top_keys[tied] = _best(lines, keys.expand_as(lines), k + 1)
    return top, top_keys


class SingleTable(TableModule):
    """What a module of one table offers beyond lookups."""

    _table_id: Any
    get: Any
    keys: Any
    counts: Any

    def _keys_and_vectors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _local_topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Over this rank's rows, a chunk at a time."""
        blocks = queries.split(_QUERIES_AT_ONCE)
        best = [(block[:, :0], block[:, :0].long()) for block in blocks]
        chunk_size = _SCORES_AT_ONCE // max(len(blocks[0]), self.dim, 16)
        for rows in self._store.chunks(self._table_id, chunk_size):
            keys, vectors = self._keys_and_vectors(rows)
            for place, block in enumerate(blocks):
                found = _candidates(block @ vectors.float().T, keys, k)
                joined = (torch.cat(pair, dim=1) for pair in zip(best[place], found, strict=True))
                best[place] = _best(next(joined), next(joined), k)
        all_scores, all_keys = zip(*best, strict=True)
        return torch.cat(all_scores), torch.cat(all_keys)

    @eager
    @reads
    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The stored keys whose vectors have the highest dot products with each query.

        The search is exact, and reads the table in chunks of a fixed size. With a sharded table it
        is collective, and each rank may bring its own queries.

        Args:
            queries: floats, `[..., dim]`.
            k: how many keys to find. A table that has fewer gives them all.

        Returns:
            Float32 scores and keys, both `[..., k]`, best first. Among equals, lower keys win.
        """
        ranks = self._store.ranks
        with ranks.raise_together():
            k = check.integer("k", k, 1)
            check.floats("queries", queries, device=self.device)
            check.shaped("queries", queries, (*queries.shape[:-1], self.dim))
            if not queries.isfinite().all():
                raise ValueError("queries holds NaN or infinity; expected finite values")
        ranks.check_same("k", k)
        own = queries.detach().float().reshape(-1, self.dim)
        with torch.autocast(own.device.type, enabled=False):
            scores, keys = self._local_topk(ranks.all_gather(own), k)
        if ranks.size > 1:
            start = sum(ranks.all_gather_object(len(own))[: ranks.rank])
            mine = slice(start, start + len(own))
            scores, keys = (
                ranks.all_gather(each.T.contiguous()).T[mine] for each in (scores, keys)
            )
            scores, keys = _best(scores, keys, k)
        shape = (*queries.shape[:-1], scores.shape[1])
        return scores.reshape(shape), keys.reshape(shape)

    def to_arrow(self) -> pa.Table:
        """The table for other tools, sorted by key: `key`, float32 `vector`, and any counters.

        With a sharded table this is collective, and every rank gets all of it.
        """
        return self._table_lock.read(self._as_arrow)

    def _as_arrow(self) -> pa.Table:
        keys = self.keys()
        values = self.get(keys).float().cpu().numpy().reshape(-1)
        columns = {
            "key": keys.cpu().numpy(),
            "vector": pa.FixedSizeListArray.from_arrays(values, self.dim),
        }
        if self.counters:
            columns |= zip(self.counters, self.counts(keys).cpu().numpy().T, strict=True)
        return pa.table(columns)
