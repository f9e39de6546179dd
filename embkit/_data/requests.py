"""Raw values from a serving program, as a chunk of columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._base import checks as check
from .._base.keys import elements, is_list
from .cells import Chunk, flattened, folded
from .formats.arrow import array_of, chunk_of, is_frame, table_of_frame

Named = list[tuple[str, pa.Array]]


class Requests(NamedTuple):
    """How one schema reads requests."""

    is_used: Callable[[str], bool]
    lists: Mapping[str, str]
    key_rule: int

    def _column(self, name: str, values: Sequence[Any]) -> tuple[str, pa.Array]:
        """Text such as "a|b" is split here if it has lists beside it, as then nothing else will."""
        separators = [each for column, each in self.lists.items() if folded(column) == folded(name)]
        if separators and any(map(is_list, values)):
            values = [self._split(value, separators[0]) for value in values]
        return name, array_of(name, values, self.key_rule)

    def _split(self, value: Any, separator: str) -> Any:
        if not isinstance(value, str | bytes):
            return value
        ids, _ = flattened(pa.array([value]), separator, self.key_rule)
        return ids.to_pylist()

    def _of_rows(self, argument: str, rows: Sequence[Any]) -> Named:
        for place, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"{argument}[{place}] must be a dict, got {check.describe(row)}")
        names = dict.fromkeys(name for row in rows for name in row)
        columns = []
        for name in (name for name in names if self.is_used(str(name))):
            if lacking := [place for place, row in enumerate(rows) if name not in row]:
                raise ValueError(f"{argument}[{lacking[0]}] lacks {name!r}; give None for no value")
            columns.append(self._column(str(name), [row[name] for row in rows]))
        return columns

    def _of_columns(self, argument: str, columns: Mapping[Any, Any]) -> tuple[Named, int]:
        for name, values in columns.items():
            if not is_list(values):
                found = check.describe(values)
                raise TypeError(f"{argument}[{name!r}] must be a list of values, got {found}")
        values_of = {str(name): list(elements(values)) for name, values in columns.items()}
        sizes = {name: len(values) for name, values in values_of.items()}
        if len(set(sizes.values())) != 1:
            raise ValueError(f"{argument} must have columns of one length, got {sizes}")
        used = [self._column(*each) for each in values_of.items() if self.is_used(each[0])]
        return used, max(sizes.values())

    def _of_many(self, argument: str, many: Any) -> tuple[Named, int]:
        if isinstance(many, Mapping):
            return self._of_columns(argument, many)
        if isinstance(many, list | tuple):
            return self._of_rows(argument, many), len(many)
        if is_frame(many):
            table = table_of_frame(many, self.key_rule, self.is_used)
        elif hasattr(many, "__arrow_c_stream__"):
            table = pa.table(many)
        else:
            raise TypeError(
                f"{argument} must be a dict by column name, a list of them or a frame, "
                f"got {check.describe(many)}"
            )
        columns = chunk_of(argument, table, 0).columns
        return [each for each in columns if self.is_used(each[0])], len(table)

    def chunk(self, request: Any, candidates: Any) -> Chunk:
        """The arguments are those of `Schema.encode`."""
        if isinstance(request, Mapping):
            used = [
                (str(name), value) for name, value in request.items() if self.is_used(str(name))
            ]
            columns = [(name, array_of(name, [value], self.key_rule)) for name, value in used]
            size = 1
            row_name = "the request"
        elif candidates is None:
            columns, size = self._of_many("request", request)
            row_name = "request {}"
        else:
            raise TypeError(f"beside candidates, request must be a dict, got {type(request)}")

        if candidates is not None:
            own, size = self._of_many("candidates", candidates)
            shared = {folded(name) for name, _ in columns}
            if both := [name for name, _ in own if folded(name) in shared]:
                raise ValueError(f"the request and the candidates both have {both}")
            repeated = np.zeros(size, np.int64)
            columns = [(name, column.take(repeated)) for name, column in columns] + own
            row_name = "the request with candidate {}"
        # No file has this delimiter, so a file's decimal mark does not apply to Python's numbers.
        # With no samples there are no names either, so any column may be absent.
        return Chunk(columns, size, row_name.format, ragged=not size, delimiter="")
