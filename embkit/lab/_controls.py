"""A panel's controls: a widget for each argument of its function."""

import math
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import traitlets

_LABEL_FITS = {"description_width": "initial"}


class BadValue(ValueError):
    """A control holds a value outside its range. The message is the whole story."""


class NumberBox(widgets.FloatText):
    """Keeps a number as it was typed.

    ipywidgets' boxes change it without a word: `IntText` reads 2e3 as 2, and bounded ones clamp.
    """

    value = traitlets.Union([traitlets.Int(), traitlets.CFloat()]).tag(sync=True)

    def __init__(self, value: float, low: float, high: float, is_whole: bool) -> None:
        super().__init__(value, style=_LABEL_FITS, layout={"width": "auto"})
        self.low = low
        self.high = high
        self.is_whole = is_whole

    def checked(self) -> float:
        value = self.value
        fits = self.low <= value <= self.high
        if fits and not self.is_whole:
            return float(value)
        if fits and math.isfinite(value) and value == int(value):
            return int(value)
        expected = "a whole number" if self.is_whole else "a number"
        if math.isfinite(self.low) or math.isfinite(self.high):
            expected += f" from {self.low:,} to {self.high:,}"
        raise BadValue(f'"{self.description}" must be {expected}, but it is {value:,}.')


def number(value: float, low: float, high: float) -> Any:
    """A control for `panel`: a box for a number in that range. If all three are ints, so is it."""
    is_whole = all(isinstance(each, int) for each in (value, low, high))
    return NumberBox(value, low, high, is_whole)


def _slider(spec: tuple[Any, ...]) -> Any:
    low, high = spec[:2]
    look = {"continuous_update": False, "style": _LABEL_FITS}
    if all(isinstance(value, int) for value in spec):
        step = spec[2] if len(spec) == 3 else 1
        return widgets.IntSlider(low, min=low, max=high, step=step, **look)
    step = spec[2] if len(spec) == 3 else (high - low) / 100
    return widgets.FloatSlider(low, min=low, max=high, step=step, readout_format=".4g", **look)


def _widget(name: str, spec: Any) -> Any:
    look = {"style": _LABEL_FITS, "layout": {"width": "auto"}}
    if isinstance(spec, list | range) and len(spec):
        return widgets.Dropdown(options=[(shown(option), option) for option in spec], **look)
    if isinstance(spec, tuple) and len(spec) in (2, 3):
        return _slider(spec)
    if type(spec) in (int, float):
        return NumberBox(spec, -math.inf, math.inf, is_whole=isinstance(spec, int))
    if isinstance(spec, bool):
        return widgets.Checkbox(spec, **look)
    if isinstance(spec, str):
        return widgets.Text(spec, **look)
    raise TypeError(
        f"control {name!r} must be a list, (low, high), a value or a widget, got {spec!r}"
    )


def control(name: str, spec: Any) -> Any:
    """The widget for one of `panel`'s controls."""
    widget = spec if isinstance(spec, widgets.ValueWidget) else _widget(name, spec)
    if getattr(widget, "description", None) == "":
        widget.description = name.replace("_", " ")
    return widget


def settings_of(controls: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: widget.checked() if isinstance(widget, NumberBox) else widget.value
        for name, widget in controls.items()
    }


def shown(value: Any) -> str:
    """A setting as a reader would write it."""
    if isinstance(value, float):
        return f"{value:.12g}"  # A slider's steps add up to 0.30000000000000004.
    if type(value) is int and abs(value) >= 10_000:
        return f"{value:,}"
    return str(value)
