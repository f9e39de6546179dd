"""Helpers for notebooks. They need the `lab` extra."""

from ._panel import Panel, panel
from ._probes import probe_lengths

__all__ = ["Panel", "panel", "probe_lengths"]
