"""The path by which old pickles name `Across`."""

from .dataset import Across

__all__ = ["Across"]
