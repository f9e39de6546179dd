"""Helpers for notebooks. They need the `lab` extra."""

from ._controls import number
from ._panel import Panel, panel
from ._probes import probe_lengths

__all__ = ["Panel", "number", "panel", "probe_lengths"]
