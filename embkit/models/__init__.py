"""Reference models. Each takes a `Batch` and gives logits `[B]`, or `[B, num_labels]`."""

from ._dcnv2 import DCNv2
from ._din import DIN

__all__ = ["DIN", "DCNv2"]
