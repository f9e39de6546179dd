"""Sending a function to ranks, with the source that their tracebacks need.

A notebook's cells are in no file. Only `linecache` has them, under made-up file names.
"""

import io
import linecache
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def packed(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    # An entry is (size, time of change, lines, name), and one with no file has no time.
    entries = list(linecache.cache.items())
    cells = {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}
    buffer = io.BytesIO()
    _Pickler(buffer).dump((fn, args, cells))
    return buffer.getvalue()


def unpacked(job: bytes) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    fn, args, cells = pickle.loads(job)
    linecache.cache.update(cells)
    return fn, args
