"""Nested state, such as a torch optimiser's, as JSON with its tensors in segments."""

import contextlib
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import checks as check
from . import folder
from .manifest import Segment


class Encoder:
    """Packs small tensors together, and cuts large ones into flat pieces."""

    def __init__(self, add_segment: Callable[[dict[str, Tensor]], Segment]) -> None:
        self.segments: list[Segment] = []
        self._add_segment = add_segment
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._num_pieces = 0

    def flush(self) -> None:
        """Write the waiting pieces as one segment."""
        if self._waiting:
            self.segments.append(self._add_segment(self._waiting))
        self._waiting = {}
        self._waiting_bytes = 0

    def _add_piece(self, values: Tensor) -> str:
        if self._waiting_bytes + values.nbytes > folder.SEGMENT_BYTES:
            self.flush()
        name = str(self._num_pieces)
        self._num_pieces += 1
        self._waiting[name] = values.to("cpu", copy=True)  # safetensors refuses shared memory
        self._waiting_bytes += values.nbytes
        return name

    def encode(self, value: Any, where: str) -> Any:
        """The value as JSON. What JSON lacks becomes a dict whose key names the type.

        `where` is the value's path in the state, for error messages.
        """
        if isinstance(value, Tensor):
            flat = check.tensor(where, value).detach().reshape(-1)
            pieces = flat.split(folder.SEGMENT_BYTES // flat.element_size())
            return {
                "tensor": [self._add_piece(piece) for piece in pieces],
                "shape": list(value.shape),
            }
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(key, where), self.encode(item, f"{where}[{key!r}]")]
                for key, item in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, list | tuple):
            values = [self.encode(item, f"{where}[{i}]") for i, item in enumerate(value)]
            return values if isinstance(value, list) else {"tuple": values}
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        raise TypeError(
            f"{where} is a {type(value).__name__}; a checkpoint holds only tensors, numbers, "
            "text, and lists and dicts of them"
        )


def decode(node: Any, pieces: dict[str, Tensor], where: str) -> Any:
    """Undo `Encoder.encode`. Pieces are removed as they are used, to free their memory."""
    match node:
        case list():
            return [decode(item, pieces, f"{where}[{i}]") for i, item in enumerate(node)]
        case {"tensor": list(names), "shape": list(shape)}:
            try:
                return torch.cat([pieces.pop(name) for name in names]).view(shape)
            except (KeyError, TypeError, ValueError, RuntimeError):
                raise ValueError(f"{where} is {node}, which the segments do not hold") from None
        case {"dict": list(pairs)}:
            return dict(_decode_pair(pair, pieces, where) for pair in pairs)
        case {"tuple": list(items)}:
            return tuple(decode(items, pieces, where))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case dict():
            raise ValueError(f"{where} is {node!r:.80}; expected a tensor, dict, tuple or float")
    return node


def _decode_pair(pair: Any, pieces: dict[str, Tensor], where: str) -> tuple[Any, Any]:
    if isinstance(pair, list) and len(pair) == 2:
        key = decode(pair[0], pieces, where)
        with contextlib.suppress(TypeError):
            hash(key)
            return key, decode(pair[1], pieces, f"{where}[{key!r}]")
    raise ValueError(f"{where} has the entry {pair!r:.80}; expected a key and a value")
