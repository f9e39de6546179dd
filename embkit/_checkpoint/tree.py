"""Nested state, such as a torch optimiser's, as JSON with its tensors in segments."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import checks as check
from . import folder
from .folder import Segment, Writer


class Encoder:
    """Packs small tensors together, and cuts large ones into flat pieces."""

    def __init__(self, writer: Writer) -> None:
        self.segments: list[Segment] = []
        self._writer = writer
        self._waiting = dict[str, Tensor]()
        self._bytes = 0
        self._count = 0

    def flush(self) -> None:
        if self._waiting:
            self.segments.append(self._writer.add(self._waiting))
        self._waiting = {}
        self._bytes = 0

    def _piece(self, values: Tensor) -> str:
        if self._bytes + values.nbytes > folder.SEGMENT_BYTES:
            self.flush()
        name = str(self._count)
        self._count = self._count + 1
        self._waiting[name] = values.to("cpu", copy=True)  # safetensors refuses shared memory
        self._bytes += values.nbytes
        return name

    def encode(self, value: Any, where: str) -> Any:
        if isinstance(value, Tensor):
            flat = check.tensor(where, value).detach().reshape(-1)
            pieces = flat.split(folder.SEGMENT_BYTES // flat.element_size())
            return {"tensor": [self._piece(piece) for piece in pieces], "shape": list(value.shape)}
        if isinstance(value, Mapping):
            items = value.items()
            return {
                "dict": [
                    [self.encode(k, where), self.encode(v, f"{where}[{k!r}]")] for k, v in items
                ]
            }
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


def decode(node: Any, pieces: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, pieces) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return torch.cat([pieces.pop(name) for name in node["tensor"]]).view(node["shape"])
    if "dict" in node:
        return dict(decode(node["dict"], pieces))
    return tuple(decode(node["tuple"], pieces)) if "tuple" in node else float(node["float"])
