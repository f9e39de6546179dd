"""What a table's memory is spent on."""

import html

from .index import KeyIndex

PARTS = ("index", "keys", "vectors", "optimizer", "counters", "workspaces")


def index_bytes(index: KeyIndex) -> int:
    """The hash map itself, and every column that follows it."""
    hash_map = index.raw.entries.nbytes + index.raw.free.nbytes
    return hash_map + sum(column.nbytes for column in index.columns)


class MemoryReport(dict[str, int]):
    """Bytes for `index`, `keys`, `vectors`, `optimizer` state, `counters` and `workspaces`.

    Counters include what policies and checkpoint deltas keep. A notebook shows it as a table.

    Attributes:
        num_keys: the keys that those bytes hold.
    """

    num_keys = 0

    @classmethod
    def _of(cls, num_keys: int, **sizes: float) -> "MemoryReport":
        report = cls({part: round(sizes.get(part, 0)) for part in PARTS})
        report.num_keys = num_keys
        return report

    @property
    def total(self) -> int:
        return sum(self.values())

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [
            (name, f"{size / 1e6:,.2f}", f"{size / self.num_keys:,.1f}" if self.num_keys else "-")
            for name, size in (*self.items(), ("total", self.total))
        ]
        return [(f"{self.num_keys:,} keys", "MB", "bytes a key"), *rows]

    def __repr__(self) -> str:
        return "\n".join("{:<20}{:>14}{:>14}".format(*row) for row in self._rows())

    def _repr_html_(self) -> str:
        heading, *rows = self._rows()
        lines = ["".join(f"<th>{cell}</th>" for cell in heading)]
        lines += ["".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows]
        return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
