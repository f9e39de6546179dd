"""The one widget panel: controls, a Run button, progress and a plot."""

import base64
import html
import io
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import ipywidgets as widgets
import torch
from IPython.display import display

from ..bench._records import hardware
from ._plot import KEPT_RUNS, Plot, Run, check_record

# Importing ipympl makes it matplotlib's back end, which is the user's to choose.
with mock.patch("matplotlib.use"):
    from ipympl.backend_nbagg import Canvas, FigureManager

_REDRAW_SECONDS = 0.7


def _slider(spec: tuple[Any, ...], look: dict[str, Any]) -> Any:
    low, high = spec[:2]
    if all(isinstance(value, int) for value in spec):
        slider = widgets.IntSlider
        step = 1
    else:
        slider = widgets.FloatSlider
        step = (high - low) / 100
    if len(spec) == 3:
        step = spec[2]
    return slider(value=low, min=low, max=high, step=step, continuous_update=False, **look)


def _control(name: str, spec: Any) -> Any:
    """The widget for one of `panel`'s controls."""
    look = {"description": name.replace("_", " "), "style": {"description_width": "initial"}}
    if isinstance(spec, widgets.ValueWidget):
        return spec
    if isinstance(spec, list | range) and len(spec):
        options = [(str(option), option) for option in spec]
        return widgets.Dropdown(options=options, layout={"width": "auto"}, **look)
    if isinstance(spec, tuple) and len(spec) in (2, 3):
        return _slider(spec, look)
    boxes = {
        bool: widgets.Checkbox,
        int: widgets.IntText,
        float: widgets.FloatText,
        str: widgets.Text,
    }
    if type(spec) not in boxes:
        raise TypeError(
            f"control {name!r} must be a list, (low, high), a value or a widget, got {spec!r}"
        )
    return boxes[type(spec)](value=spec, layout={"width": "auto"}, **look)


def _as_text(text: str, colour: str = "inherit") -> str:
    style = f"color:{colour};margin:0;line-height:1.3;white-space:pre-wrap"
    return f'<pre style="{style}">{html.escape(text)}</pre>' if text else ""


def _is_records(result: Any) -> bool:
    if isinstance(result, list):
        return len(result) > 0 and isinstance(result[0], Mapping)
    return isinstance(result, Iterator)


class Panel:
    """What `panel` returns.

    Attributes:
        controls: the widgets, by argument name.
        button: the Run button.
        runs: the `(settings, records)` of the runs in the plot, oldest first.
    """

    def __init__(self, fn: Callable[..., Any], controls: Mapping[str, Any]) -> None:
        self.controls = {name: _control(name, spec) for name, spec in controls.items()}
        self.button = widgets.Button(description="Run", button_style="primary", icon="play")
        self.runs: list[Run] = []
        self._fn = fn
        self._plot = Plot()
        self._result = ""
        self._canvas = Canvas(self._plot.figure)
        FigureManager(self._canvas, 0)
        self._canvas.header_visible = False
        self._canvas.footer_visible = False
        self._canvas.resizable = False
        self._canvas.toolbar_position = "right"
        self._canvas.mpl_connect("motion_notify_event", self._plot.hover)
        # The canvas needs the kernel's replies, so an image stands in while the kernel is busy.
        self._live = widgets.Image(format="png", layout={"width": "810px", "display": "none"})
        self._bar = widgets.FloatProgress(max=1, layout={"width": "120px"})
        self._status = widgets.HTML()
        self._message = widgets.HTML()
        clear = widgets.Button(description="Clear earlier runs")
        self.button.on_click(self._clicked)
        clear.on_click(lambda _: self._show(self.runs[-1:]))
        row = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "4px 12px"}
        self._widget = widgets.VBox(
            [
                widgets.HBox(list(self.controls.values()), layout=row),
                widgets.HBox([self.button, clear, self._bar, self._status], layout=row),
                self._message,
                self._live,
                self._canvas,
            ]
        )

    def _png(self) -> bytes:
        buffer = io.BytesIO()
        self._plot.figure.savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()

    def _show(self, runs: list[Run]) -> None:
        self.runs = runs
        self._plot.draw(runs)
        self._live.layout.display = "none"
        self._live.value = b""
        self._canvas.layout.display = None if runs else "none"
        self._canvas.toolbar.update()  # "home" forgets the zoom of the plot before
        self._canvas.draw_idle()

    def _gather(self, records: Iterator[Any], runs: list[Run]) -> None:
        """Add records to the latest run as they come, and redraw now and then."""
        drawn = time.monotonic()
        for record in records:
            check_record(record)
            runs[-1].records.append(record)
            # Without a "progress" field, each record fills a tenth of what is left of the bar.
            self._bar.value = record.get("progress", 1 - 0.9 ** len(runs[-1].records))
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                self._plot.draw(runs)
                self._live.value = self._png()
                self._live.layout.display = None
                self._canvas.layout.display = "none"
                drawn = time.monotonic()

    def _run(self) -> None:
        settings = {name: control.value for name, control in self.controls.items()}
        kept = self.runs
        start = time.monotonic()
        self.button.disabled = True
        self._bar.value = 0.03
        self._bar.bar_style = "info"
        self._status.value = "Running…"
        self._message.value = ""
        try:
            result = self._fn(**settings)
            if _is_records(result):
                earlier = kept[-(KEPT_RUNS - 1) :]
                runs = [*earlier, Run(settings, [])]
                self._gather(iter(result), runs)
                kept = runs
            else:
                self._result = "" if result is None else str(result)
                self._message.value = _as_text(self._result)
            gpu = torch.cuda.is_initialized()
            machine = hardware(torch.device("cuda" if gpu else "cpu"))
            status = f"Ran in {time.monotonic() - start:.1f} s on a machine with {machine}"
            self._status.value = html.escape(status)
            self._bar.value = 1
            self._bar.bar_style = "success"
        except BaseException:
            self._status.value = "Failed"
            self._bar.bar_style = "danger"
            raise
        finally:
            self.button.disabled = False
            self._show(kept)

    def _clicked(self, _: Any) -> None:
        try:
            self._run()
        except (Exception, KeyboardInterrupt):  # JupyterLab would show this nowhere
            self._message.value = _as_text(traceback.format_exc(), "#c00")

    def _open(self) -> None:
        """Show the panel, run it outside any widget, and leave a picture for static viewers."""
        view = self._widget._repr_mimebundle_() | {"text/plain": "Run this cell for its controls."}
        output = display(view, raw=True, display_id=True)
        self._run()
        view["text/plain"] = self._result or html.unescape(self._status.value)
        if self.runs:
            view["image/png"] = base64.b64encode(self._png()).decode()
        if output is not None:  # None outside a notebook
            output.update(view, raw=True)

    def _ipython_display_(self) -> None:
        """Nothing: `panel` has shown it already."""


def panel(fn: Callable[..., Any], /, **controls: Any) -> Panel:
    """Show controls and a Run button for a function, and run it once now.

    `fn` takes the controls' values by name. If it returns or yields records, they are plotted,
    live when yielded; any other result is shown as text. A record is a dict. Its first field is
    x, where text makes a bar chart, and each other field is a y with its own axes. Two fields
    are special: "series" names the line, and "progress" fills the bar from 0 to 1.

    Args:
        fn: the function. An error in this first run is raised; later ones show in the panel.
        **controls: a list to choose from, `(low, high[, step])` for a slider, a plain value to
            edit, or a widget. The first run uses each one's first value.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    result = Panel(fn, controls)
    result._open()
    return result
