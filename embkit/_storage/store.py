"""The storage behind one module: named tables of vectors that share an index."""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from embkit_kernels.layout import LEARNS, TABLE_ID, Ids

from .._base import checks as check
from .._base.guards import uninterrupted
from .._base.keys import signed
from .._base.ranks import ALONE, Ranks
from .admission import Sketch, Waiting
from .changes import Changes
from .column import Column
from .ctr_rows import CTRRows
from .eviction import Eviction
from .index import KeyIndex
from .pending import Pending
from .policies import LFU, Evict, MinCount, ScoreDecay, flattened, rebuilt
from .report import MemoryReport
from .shards import Shards, own_rows, shard_entry
from .tier import Tier

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def checked_rows(
    name: str, saved: Mapping[str, Any], widths: Mapping[str, int], distinct: bool = True
) -> Tensor:
    """Check saved `keys` and the per-key tensors named in `widths`. Returns the keys."""
    keys = check.int64s(f"{name}keys", saved.get("keys"))
    check.shaped(f"{name}keys", keys, (keys.numel(),))
    for field, width in widths.items():
        check.shaped(name + field, check.tensor(name + field, saved.get(field)), (len(keys), width))
    if distinct and not (keys[1:] > keys[:-1]).all() and len(keys.unique()) < len(keys):
        raise ValueError(f"{name}keys holds a key twice; expected distinct keys")
    return keys


class Store:
    """Vectors, seeds and pending gradients. A table's table is its place in `names`."""

    def __init__(
        self,
        names: tuple[str, ...],
        dim: int,
        seed: int,
        init: float,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        counters: tuple[str, ...],
        rows: CTRRows | None,
        admit: MinCount | None,
        evict: Evict | None,
    ) -> None:
        self.names = names
        self.dim = dim
        self.init = init
        self.table_ids = frozenset(range(len(names)))
        self.counters = counters
        self.ctr_rows = rows
        self.shards: Shards | None = None
        self.averages: Column | None = None  # scratch, if a row's gradient is a mean
        self.index = KeyIndex(len(names), capacity, device)
        self.vectors = self.index.add_column(dim, dtype)
        self.columns: dict[str, Column] = {"vectors": self.vectors}  # what is saved for each key
        if counters:
            self.columns["counts"] = self.index.add_column(len(counters), torch.float64)
        # Values that a key has yet to earn are stored as zeros, so lookups need no flag.
        self._earned = range(dim, dim)
        if rows is not None and rows.embedx_threshold is not None:
            self._earned = range(rows.share, dim)
            self.columns["has_vector"] = self.index.add_column(1, torch.int16)
        self.admission = admit and (Sketch if admit.sketch_bytes else Waiting)(admit, names, device)
        self.eviction = evict and Eviction(evict, self.index, self.columns)
        self.tier: Tier | None = None
        self.out_dtype = torch.float32
        self.fixed: frozenset[int] = frozenset()  # tables with requires_grad off
        self.changes: Changes | None = None
        self.version = 0  # goes up whenever vectors are overwritten
        self.optimizers: weakref.WeakKeyDictionary[Any, frozenset[int]]
        self.optimizers = weakref.WeakKeyDictionary()
        self.set_seeds([seed] * len(names))
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)  # puts lookups in graphs
            self.handles = [torch.empty(0, dim, dtype=torch.float32, device=device) for _ in names]
        self.pending = [self._new_pending(self.table_ids)]

    @property
    def ranks(self) -> Ranks:
        return self.shards or ALONE

    @property
    def device(self) -> torch.device:
        """Where lookups belong. Between passes, a tiered store's rows are elsewhere."""
        return self.index.device if self.tier is None else self.tier.device

    def average(self) -> None:
        """From now on, divide a row's gradient by the occurrences that were counted for it."""
        self.averages = self.index.add_column(1, torch.float32)

    def take_means(self, group: Pending, rows: Tensor, gradients: Tensor) -> None:
        if self.averages is not None:
            self.index.write(self.averages, *group.counts.merge())
            gradients.div_(self.index.read(self.averages, rows).clamp_(min=1))

    def set_seeds(self, seeds: list[int]) -> None:
        streams = [
            signed(xxhash.xxh64_intdigest(name.encode(), seed % (1 << 64)))
            for name, seed in zip(self.names, seeds, strict=True)
        ]
        self._streams = torch.tensor(streams, dtype=torch.int64, device=self.index.device)
        self.seeds = seeds

    def _new_pending(self, table_ids: frozenset[int]) -> Pending:
        return Pending(
            self.index, self.dim, len(self.counters) or 1, table_ids, self.handles[min(table_ids)]
        )

    def merged(self) -> list[tuple[Pending, Any, Any]]:
        return [(group, group.merge(), group.counts.merge()) for group in self.pending if group]

    def regroup(self, groups: list[frozenset[int]], held: list[tuple[Pending, Any, Any]]) -> None:
        """Deal what was pending into these groups, on the index's device."""
        for handle in self.handles:
            handle.grad = None
        self.pending = [self._new_pending(table_ids) for table_ids in groups]
        for old, gradients, counts in held:
            for new in (group for group in self.pending if group.table_ids <= old.table_ids):
                new.gradients.take(gradients, new.table_ids)
                new.expose()
                if old.samples is not None:
                    new.counts.take(counts, new.table_ids)
                    new.samples = old.samples

    def pending_for(self, table_ids: frozenset[int]) -> list[Pending]:
        """The gradients of exactly these tables, which from now on are kept apart from others."""
        if any(
            group.table_ids & table_ids and group.table_ids - table_ids for group in self.pending
        ):
            parts = [
                p
                for g in self.pending
                for p in (g.table_ids & table_ids, g.table_ids - table_ids)
                if p
            ]
            self.regroup(parts, self.merged())
        return [group for group in self.pending if group.table_ids <= table_ids]

    def track(self) -> Changes:
        self.changes = self.changes or Changes(self.index)
        return self.changes

    def touch(self, rows: Tensor) -> None:
        """Note that something of these rows has changed."""
        if self.changes:
            self.changes.touch(rows)

    def _init_rows(self, rows: Tensor, part: range) -> None:
        blocks = self.vectors.blocks
        self.index.kernels.init_rows(self.index.raw, blocks, rows, self._streams, self.init, part)

    @uninterrupted
    def insert(self, ids: Ids) -> Tensor:
        rows, new = self.index.insert(ids)
        if new.shape[0]:
            self._init_rows(new, range(self._earned.start))
            if self.eviction:
                self.eviction.stamp(new, self.table_ids)
        return rows

    @uninterrupted
    def admit(self, ids: Ids, amounts: Tensor | None = None) -> Tensor:
        """`insert` for a training lookup, in which each id occurs `amounts` times, or once."""
        if not self.admission:
            return self.insert(ids)
        rows = self.index.find(ids)
        plan = ids.plan.clone()
        plan[:, TABLE_ID].masked_fill_(plan[:, LEARNS] == 0, -1)
        absent = rows < 0 if ids.mask is None else (rows < 0) & ids.mask
        ready = self.admission.count(ids._replace(plan=plan, mask=absent), amounts)
        return rows.maximum(self.insert(ids._replace(mask=ready)))

    def insert_sparingly(self, keys: Tensor, table_id: int) -> Tensor:
        """`insert` that stalls a GPU, so as to make room for absent keys only."""
        rows = self.index.find(self.index.ids(keys, table_id))
        absent = (rows < 0).nonzero().view(-1)
        rows[absent] = self.insert(self.index.ids(keys[absent], table_id))
        return rows

    def add_gradients(
        self, group: Pending, ids: Ids, rows: Tensor, upstream: Tensor, overflow: Tensor | None
    ) -> None:
        group.add(ids, rows, upstream, overflow)
        if self._earned:
            listed, sums = group.gradients.entries()
            waiting = self.index.read(self.columns["has_vector"], listed) == 0
            sums[:, self._earned.start :].masked_fill_(waiting, 0)

    def apply_counts(self, group: Pending) -> Tensor | None:
        """Add pending counts to the counters. Returns the rows that have now earned a vector."""
        if not (group.counts.count and self.counters):
            return None
        index = self.index
        (rows, added) = group.counts.merge()
        counts = index.read(self.columns["counts"], rows).add_(added)
        index.write(self.columns["counts"], rows, counts)
        self.touch(rows)
        if self.eviction:
            self.eviction.counted(rows, added)
        if not self._earned or (rule := self.ctr_rows) is None or rule.embedx_threshold is None:
            return None
        score = rule.show_coeff * (counts[:, 0] - counts[:, 1]) + rule.clk_coeff * counts[:, 1]
        waiting = index.read(self.columns["has_vector"], rows).view(-1) == 0
        return torch.where(waiting & (score.float() >= rule.embedx_threshold), rows, -1)

    def grant_vectors(self, rows: Tensor) -> None:
        self._init_rows(rows, self._earned)
        self.index.write(self.columns["has_vector"], rows, torch.ones_like(rows))

    @uninterrupted
    def erase(self, keys: Tensor, table_id: int) -> None:
        if self.changes:
            self.changes.erasing(keys, table_id)
        rows = self.index.erase(self.index.ids(keys, table_id))
        for group in self.pending:
            group.forget(rows)
        if self.admission:
            self.admission.forget(keys, table_id)

    def check_counted(self, group: Pending) -> None:
        rule = self.eviction and self.eviction.rule
        if group.samples is None and isinstance(rule, LFU | ScoreDecay):
            raise ValueError(
                f"{type(rule).__name__} needs counts, but no lookup in this step was counted. "
                "Give clicks if the table counts them, or count=True to sequence()"
            )

    def stepped(self, group: Pending, rows: Tensor) -> None:
        """Note that a step has just changed these rows."""
        self.touch(rows)
        if self.eviction:
            for table_id in group.table_ids - self.fixed:
                self.eviction.clocks[table_id] += 1
            self.eviction.stamp(rows, group.table_ids)

    def awaited(self) -> Iterator[Tensor]:
        return (s.entries()[0] for g in self.pending if g for s in (g.gradients, g.counts))

    def _evict(self, rows: Tensor | None) -> None:
        if rows is not None and len(rows):
            generation = self.index.generation
            for table_id, keys in self.index.keys_by_table(rows):
                self.erase(keys, table_id)
            self.index.generation = (
                generation  # no backward pass that is still to come has those rows
            )
            self.version += 1

    def apply_policies(self, stepped: frozenset[int]) -> None:
        """End a step of those tables."""
        if self.admission:
            self.admission.sweep()
        if self.eviction:
            table_ids = self.table_ids - self.fixed
            share = (self.ranks.rank, self.ranks.size)
            self._evict(self.eviction.victims(table_ids, stepped, self.awaited(), share))

    @uninterrupted
    def shrink(self, table_ids: frozenset[int]) -> int:
        assert self.eviction
        before = len(self.index)
        for table_id in table_ids - self.fixed:
            self._evict(self.eviction.decay(table_id, self.awaited()))
            for rows in self.chunks(table_id, 1 << 20) if self.changes else ():
                self.touch(rows)
        return before - len(self.index)

    @uninterrupted
    def set(self, keys: Tensor, table_id: int, fields: Mapping[str, Tensor]) -> Tensor:
        """Insert distinct keys, and overwrite the columns that `fields` names. Gives the rows."""
        index = self.index
        columns = self.columns
        given = {
            n: fields[n].detach().to(index.device, c.dtype)
            for n, c in columns.items()
            if n in fields
        }
        if self._earned:
            given.setdefault("has_vector", torch.ones_like(keys, dtype=torch.int16))
        rows = self.insert_sparingly(keys, table_id)
        if self.eviction:
            self.eviction.stamp(rows, [table_id])
        for name, values in given.items():
            index.write(columns[name], rows, values)
        self.touch(rows)
        self.version += 1
        return rows

    def size(self, table_id: int) -> int:
        return sum(map(len, self.chunks(table_id, 1 << 20)))

    def chunks(self, table_id: int, size: int) -> Iterator[Tensor]:
        return self.index.chunks(table_id, size)

    def read(self, rows: Tensor) -> dict[str, Tensor]:
        fields = {name: self.index.read(column, rows) for name, column in self.columns.items()}
        return {"keys": self.index.read(self.index.keys, rows).view(-1), **fields}

    def export(self, table_id: int) -> dict[str, Tensor]:
        keys, rows = self.index.items(table_id)
        seed = {"seed": keys.new_tensor(self.seeds[table_id])}
        return self.read(rows) | seed | self.policy_state(table_id) | shard_entry(self.shards, keys)

    def policy_state(self, table_id: int) -> dict[str, Tensor]:
        """What policies know of a table, beyond its rows."""
        state = self.admission.export(table_id) if self.admission else {}
        if self.eviction and "last_step" in self.columns:
            state["steps"] = torch.tensor(self.eviction.clocks[table_id], device=self.index.device)
        if self.eviction and "delta_score" in self.columns:
            state["export"] = torch.tensor(
                self.eviction.exports[table_id], device=self.index.device
            )
        return state

    def check_policy_state(self, saved: Mapping[str, Tensor]) -> None:
        if self.admission:
            self.admission.check(saved)
        for name in saved.keys() & {"steps", "export"}:
            check.shaped(name, saved[name], ())

    def restore_policy_state(self, tables: Mapping[int, Iterable[Mapping[str, Tensor]]]) -> None:
        """Replace it in these tables. Each has a part from every rank that saved it."""
        if self.admission:
            self.admission.reset(frozenset(tables), whole=len(tables) == len(self.names))
        for table_id, parts in tables.items():
            for saved in parts:
                if self.admission:
                    self.admission.merge(table_id, saved, self.shards)
                if self.eviction and "steps" in saved:
                    self.eviction.clocks[table_id] = int(saved["steps"])
                if self.eviction:
                    self.eviction.exports[table_id] = int(saved.get("export", 0))

    @uninterrupted
    def restore(self, tables: Mapping[int, Mapping[str, Tensor]]) -> None:
        """Replace tables by checked exports. A key that stays keeps its optimiser state."""
        seeds = list(self.seeds)
        index = self.index
        index.need_whole()
        for saved in tables.values():
            self.check_policy_state(saved)
        own = {table_id: own_rows(self.shards, saved) for table_id, saved in tables.items()}
        wanted = {s: saved["keys"][own[s]].to(index.device) for s, saved in tables.items()}
        if self.shards and self.shards.limit is not None:
            self.shards.check_complete(len(wanted[0]), len(self.shards.own_ids()))
        missing = (index.find(index.ids(keys, table_id)) < 0 for table_id, keys in wanted.items())
        index.reserve(sum(int(flags.sum()) for flags in missing))
        for table_id, keys in wanted.items():
            fields = {
                n: values[own[table_id]]
                for n, values in tables[table_id].items()
                if n in self.columns
            }
            self.set(keys, table_id, fields)
            seeds[table_id] = int(tables[table_id]["seed"])
        for table_id, keys in wanted.items():
            present = index.read(index.keys, index.rows_of(table_id)).view(-1)
            if len(present) > len(keys):
                self.erase(present[~torch.isin(present, keys)], table_id)
        self.restore_policy_state({table_id: [saved] for table_id, saved in tables.items()})
        self.set_seeds(seeds)
        index.generation += 1

    def members(self) -> list[Any]:
        """Each optimiser's share of this store, oldest first."""
        return [m for each in self.optimizers for m in each._members if m.store is self]

    def optimizer_columns(self) -> list[Column]:
        return [column for member in self.members() for column in member.state.values()]

    def report(self) -> MemoryReport:
        index = self.index
        parts = [
            index.raw.entries.nbytes + index.raw.free.nbytes,
            index.keys.nbytes + index.table_ids.nbytes,
            self.vectors.nbytes,
            sum(column.nbytes for column in self.optimizer_columns()),
        ]
        rest = index.nbytes - sum(parts) + (self.admission.nbytes if self.admission else 0)
        buffers = sum(group.gradients.nbytes + group.counts.nbytes for group in self.pending)
        return MemoryReport._of([*parts, rest, buffers + index.scratch.nbytes], len(index))

    def __getstate__(self) -> dict[str, Any]:
        """By key, so that pickles hold no addresses and outlive changes to the layout."""
        return {
            "names": self.names,
            "init": self.init,
            "out_dtype": self.out_dtype,
            "counters": self.counters,
            "rows": self.ctr_rows and dataclasses.asdict(self.ctr_rows),
            "fixed": sorted(self.fixed),
            "shards": self.shards,
            "admit": flattened(self.admission and self.admission.rule),
            "evict": flattened(self.eviction and self.eviction.rule),
            "tier": self.tier and tuple(self.tier),
            "averages": self.averages is not None,
            "tables": [self.export(table_id) for table_id in range(len(self.names))],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        like = state["tables"][0]["vectors"]
        size = sum(len(table["keys"]) for table in state["tables"])
        shape = (state["names"], like.shape[1], 0, state["init"], size, like.dtype, like.device)
        rows = CTRRows(**state["rows"]) if state.get("rows") else None
        policies = rebuilt(state.get("admit")), rebuilt(state.get("evict"))
        Store.__init__(self, *shape, state.get("counters", ()), rows, *policies)
        if state.get("tier"):  # a folder or GPU that is gone must not lock the rows in
            tier = Tier(*state["tier"])
            gone = tier.device.type == "cuda" and tier.device.index >= torch.cuda.device_count()
            folder = tier.folder if tier.folder and tier.folder.is_dir() else None
            self.tier = Tier(like.device if gone else tier.device, folder, tier.pass_size)
            self.index.move(torch.device("cpu"), {}, folder)
            self.set_seeds(self.seeds)
            self.regroup([self.table_ids], [])
        self.out_dtype = state["out_dtype"]
        self.fixed = frozenset(state["fixed"])
        self.shards = state.get("shards")
        if state.get("averages"):
            self.average()
        self.restore(dict(enumerate(state["tables"])))
