"""Reference models. Each takes a `Batch` and gives logits `[B]`."""

from ._dcnv2 import DCNv2
from ._din import DIN

__all__ = ["DIN", "DCNv2"]
