"""Admission and eviction over dicts, for tables of width 1 under Adagrad with gradients of 1."""

from collections import Counter
from dataclasses import dataclass

import embkit as ek
from tests.reference import first_row


@dataclass
class Row:
    value: float
    last: int
    sum: float = 0.0
    show: float = 0.0
    click: float = 0.0
    unseen: int = 0
    gained: float = 0.0

    @property
    def score(self):
        return 0.1 * (self.show - self.click) + self.click


class Table:
    """Rows by (key, slot's number)."""

    def __init__(self, slots, seed, lr, admit=None, evict=None):
        self.slots, self.seed, self.lr, self.admit, self.evict = slots, seed, lr, admit, evict
        self.rows, self.waiting, self.clock = {}, Counter(), 0

    def step(self, occurrences):
        """Takes (key, slot's number, click) for each id, and gives the value that each one read."""
        for name, count in Counter(each[:2] for each in occurrences).items():
            if name not in self.rows:
                self.waiting[name] += count
                if self.waiting[name] >= (self.admit.n if self.admit else 1):
                    del self.waiting[name]
                    first = first_row(self.seed, self.slots[name[1]], name[0], 1).item()
                    self.rows[name] = Row(first, self.clock)
        read = [self.rows[each[:2]].value if each[:2] in self.rows else 0.0 for each in occurrences]
        self.clock += 1
        clicks = Counter(each[:2] for each in occurrences if each[2])
        for name, count in Counter(each[:2] for each in occurrences).items():
            if row := self.rows.get(name):
                row.sum += count**2
                row.value -= self.lr * count / row.sum**0.5
                row.show, row.click = row.show + count, row.click + clicks[name]
                row.gained += 0.1 * (count - clicks[name]) + clicks[name]
                row.last, row.unseen = self.clock, 0
        for name in self._victims():
            del self.rows[name]
        return read

    def _victims(self):
        rule, rows = self.evict, self.rows
        if isinstance(rule, ek.TTL) and self.clock % max(1, rule.steps // 10) == 0:
            return [name for name, row in rows.items() if self.clock - row.last >= rule.steps]
        if isinstance(rule, ek.LRU | ek.LFU) and len(rows) > rule.max_keys:
            field = "last" if isinstance(rule, ek.LRU) else "show"
            ranked = sorted(rows, key=lambda name: (getattr(rows[name], field), name))
            return ranked[: len(rows) - (rule.max_keys - rule.max_keys // 10)]
        return []

    def shrink(self):
        rule, before = self.evict, len(self.rows)
        for row in self.rows.values():
            row.show, row.click = row.show * rule.decay, row.click * rule.decay
            row.unseen += 1
        self.rows = {
            name: row
            for name, row in self.rows.items()
            if row.score >= rule.delete_threshold and row.unseen <= rule.delete_after_days
        }
        return before - len(self.rows)

    def export(self, delta):
        rule, written = self.evict, {}
        for name, row in self.rows.items():
            worthy = row.score >= rule.base_threshold and row.unseen <= rule.keep_days
            if worthy and (not delta or row.gained >= rule.delta_threshold):
                written[name], row.gained = row.value, 0.0
        return written
