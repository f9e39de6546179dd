"""Ages and scores, and the choice of rows to evict."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from .column import Column
from .index import KeyIndex
from .policies import LFU, LRU, TTL, Evict, ScoreDecay


class Hold:
    """Keeps a lookup's rows from eviction, for as long as it is held."""

    def __init__(self, rows: Tensor, generation: int) -> None:
        self.rows = rows
        self.generation = generation


def columns_for(rule: Evict | None) -> dict[str, torch.dtype]:
    """What a policy keeps for each key, beside the counters."""
    if isinstance(rule, ScoreDecay):
        return {"unseen_days": torch.int32, "delta_score": torch.float64}
    return {"last_step": torch.int32} if isinstance(rule, LRU | TTL) else {}


def score(rule: ScoreDecay, counts: Tensor) -> Tensor:
    return rule.show_coeff * (counts[:, 0] - counts[:, 1]) + rule.clk_coeff * counts[:, 1]


def _lowest(count: int, values: Tensor) -> tuple[Tensor, Tensor]:
    """Which values are surely among that many lowest, and which tie for the last places."""
    if values.is_cuda:  # where kthvalue runs on one thread block
        edge = values.topk(count, largest=False, sorted=False).values.max()
    else:
        edge = values.kthvalue(count).values
    return values < edge, values == edge


class Eviction:
    """Each table has a clock of its own steps, as several optimisers may share a store."""

    def __init__(self, rule: Evict, index: KeyIndex, columns: dict[str, Column]) -> None:
        self.rule = rule
        self._index = index
        self._columns = columns
        self.clocks = [0] * index.num_tables
        self.exports = [0] * index.num_tables  # the export that each one's delta scores count from
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        columns |= {name: index.add_column(1, dtype) for name, dtype in columns_for(rule).items()}

    def hold(self, rows: Tensor) -> Hold:
        self._holds.add(hold := Hold(rows, self._index.generation))
        return hold

    def _now(self, table_ids: Tensor) -> Tensor:
        """The clocks of tables as the index stores them."""
        clocks = torch.empty(
            len(self.clocks) + 1, dtype=torch.int32, device="cpu", pin_memory=table_ids.is_cuda
        )
        clocks.numpy()[:] = [0, *self.clocks]
        return clocks.to(table_ids.device, non_blocking=True)[table_ids.int()]

    def stamp(self, rows: Tensor, table_ids: Iterable[int]) -> None:
        """Note that these rows, which are of those tables, are in use."""
        index = self._index
        clocks = {self.clocks[table_id] for table_id in table_ids}
        if (column := self._columns.get("unseen_days")) is not None:
            index.write(column, rows, torch.zeros_like(rows))
        elif (column := self._columns.get("last_step")) is not None:
            if len(clocks) == 1:
                index.write(column, rows, torch.full_like(rows, clocks.pop()))
            else:
                index.write(column, rows, self._now(index.read(index.table_ids, rows)))

    def counted(self, rows: Tensor, added: Tensor) -> None:
        if isinstance(self.rule, ScoreDecay):
            column = self._columns["delta_score"]
            gained = self._index.read(column, rows).view(-1) + score(self.rule, added)
            self._index.write(column, rows, gained)

    def _candidates(self, table_ids: Iterable[int], pending: Iterable[Tensor]) -> Tensor:
        """The rows of these tables that await no gradient."""
        index = self._index
        chosen = torch.zeros(index.num_tables + 1, dtype=torch.bool, device=index.device)
        chosen[[table_id + 1 for table_id in table_ids]] = True
        free = chosen[index.values(index.table_ids).view(-1).int()]
        for rows in (*pending, *(h.rows for h in self._holds if h.generation == index.generation)):
            free[rows[rows >= 0]] = False
        return free.nonzero().view(-1).int()

    def _ages(self, rows: Tensor) -> Tensor:
        now = self._now(self._index.read(self._index.table_ids, rows))
        return (now - self._index.read(self._columns["last_step"], rows)).view(-1)

    def victims(
        self,
        table_ids: frozenset[int],
        stepped: frozenset[int],
        pending: Iterable[Tensor],
        share: tuple[int, int],
    ) -> Tensor | None:
        """What to evict from these tables after a step. `share` is this rank and their number."""
        rule = self.rule
        index = self._index
        if isinstance(rule, TTL):
            due = [s for s in table_ids & stepped if self.clocks[s] % max(1, rule.steps // 10) == 0]
            rows = self._candidates(due, pending) if due else None
            return None if rows is None else rows[self._ages(rows) >= rule.steps]
        if isinstance(rule, ScoreDecay):
            return None
        limit = len(range(share[0], rule.max_keys, share[1]))
        if index.size_bound() <= limit or len(index) <= limit:
            return None
        rows = self._candidates(table_ids, pending)
        if (count := len(index) - (limit - limit // 10)) >= len(rows):
            return rows
        if isinstance(rule, LFU):
            below, tied = _lowest(count, index.read(self._columns["counts"], rows)[:, 0])
        else:
            below, tied = _lowest(count, -self._ages(rows))
        sure = rows[below]
        rows = rows[tied]
        count = count - int(below.sum())
        below, tied = _lowest(count, index.read(index.keys, rows).view(-1))
        last = rows[tied][index.read(index.table_ids, rows[tied]).view(-1).argsort()]
        return torch.cat([sure, rows[below], last[: count - int(below.sum())]])

    def decay(self, table_id: int, pending: Iterable[Tensor]) -> Tensor:
        """Let a day pass in a table. Gives the rows to delete."""
        rule = self.rule
        index = self._index
        assert isinstance(rule, ScoreDecay)
        counts = self._columns["counts"]
        unseen = self._columns["unseen_days"]
        doomed = []
        for rows in index.chunks(table_id, 1 << 20):
            decayed = index.read(counts, rows).mul_(rule.decay)
            days = index.read(unseen, rows) + 1
            index.write(counts, rows, decayed)
            index.write(unseen, rows, days)
            stale = days.view(-1) > rule.delete_after_days
            doomed.append(rows[stale | (score(rule, decayed) < rule.delete_threshold)])
        rows = torch.cat(doomed)
        return rows[torch.isin(rows, self._candidates([table_id], pending))]

    def exported(self, rows: Tensor, delta: bool) -> Tensor:
        """Those of the rows that an export by score holds."""
        if not isinstance(rule := self.rule, ScoreDecay):
            return rows
        names = ("counts", "unseen_days", "delta_score")
        counts, days, gained = (self._index.read(self._columns[name], rows) for name in names)
        wanted = (score(rule, counts) >= rule.base_threshold) & (days[:, 0] <= rule.keep_days)
        return rows[wanted & (gained[:, 0] >= rule.delta_threshold) if delta else wanted]
