"""The raw id behind each key, since a hash cannot be undone."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .kept import joined_columns

_LOCK = threading.Lock()  # A pass may be read in the background while ids are asked for.


def _distinct(parts: list[pa.Table]) -> pa.Table:
    """Sorted by key. Of a key's spellings, such as 7 and 007, the first stays."""
    joined: Any = joined_columns(parts, [len(part) for part in parts])
    _, firsts = np.unique(joined["key"].to_numpy(), return_index=True)
    return joined.take(firsts).combine_chunks()


class RawIds:
    """For each slot, Arrow tables of `key` and `id`. The first is sorted, and has no key twice."""

    def __init__(self, tables: Mapping[str, pa.Table] | None = None) -> None:
        self._parts = {slot: [table] for slot, table in (tables or {}).items()}

    def add(self, slot: str, keys: np.ndarray, ids: pa.Array) -> None:
        part = _distinct([pa.table({"key": keys, "id": ids})])
        with _LOCK:
            parts = self._parts.setdefault(slot, [])
            parts.append(part)
            if sum(map(len, parts)) > 3 * len(parts[0]):  # so that repeats do not pile up
                parts[:] = [_distinct(parts)]

    def tables(self) -> dict[str, pa.Table]:
        with _LOCK:
            for parts in self._parts.values():
                if len(parts) > 1:
                    parts[:] = [_distinct(parts)]
            return {slot: parts[0] for slot, parts in self._parts.items()}

    def packed(self) -> dict[str, dict[str, torch.Tensor]]:
        """As a checkpoint's attachments: each slot's table as the bytes of an Arrow stream."""
        packed = {}
        for slot, table in self.tables().items():
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            data = torch.frombuffer(bytearray(sink.getvalue()), dtype=torch.uint8)
            packed[f"ids.{slot}"] = {"arrow": data}
        return packed

    @classmethod
    def unpacked(cls, packed: Mapping[str, Mapping[str, torch.Tensor]]) -> "RawIds":
        tables = {}
        for name, tensors in packed.items():
            if name.startswith("ids."):
                stream = pa.ipc.open_stream(tensors["arrow"].numpy().tobytes())
                tables[name.removeprefix("ids.")] = table = stream.read_all()
                table.validate(full=True)
        return cls(tables)

    def look_up(self, slot: str, keys: np.ndarray) -> Any:
        """Nested lists of the keys' shape, with None for a key that was not read."""
        table = self.tables().get(slot)
        if table is None:
            raise ValueError(
                f"this schema has no ids of slot {slot!r}. Read with keep_ids=[{slot!r}], and to "
                "store them, give save_model keep_ids=True"
            )
        found = np.full(keys.size, None, object)
        known = table["key"].to_numpy()
        if len(known):
            places = known.searchsorted(keys.ravel()).clip(max=len(known) - 1)
            is_known = known[places] == keys.ravel()
            found[is_known] = table["id"].take(places[is_known]).to_pylist()
        return found.reshape(keys.shape).tolist()
