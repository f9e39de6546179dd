"""Reference models. Each takes a `Batch` and gives logits `[B]`, or `[B, num_labels]`."""

from ._dcnv2 import DCNv2
from ._deepfm import DeepFM
from ._din import DIN
from ._dlrm import DLRM

__all__ = ["DIN", "DLRM", "DCNv2", "DeepFM"]
