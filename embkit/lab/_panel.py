"""The one widget panel: controls, Run and Stop, and the results so far."""

import base64
import inspect
import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython.display import display

from .._base import checks as check
from .._base.guards import InterruptibleThread, uninterrupted
from . import _html
from ._controls import BadValue, control, settings_of
from ._figure import KEPT_RUNS, Plot
from ._runs import Run, as_csv, check_record, table, this_machine

_REDRAW_SECONDS = 1.0
_DOUBLE_CLICK_SECONDS = 0.6
_ONE_AT_A_TIME = threading.RLock()  # Two runs at once would spoil each other's timings.
# By a run's status, the words and the colour that end it.
_ENDINGS = {
    "finished": ("Ran in", "success"),
    "stopped": ("Stopped after", "warning"),
    "failed": ("Failed after", "danger"),
}


class _RunButton(widgets.Button):
    """Knows whether a click came from the browser, or from a call of `click()`."""

    from_browser = False

    def _handle_button_msg(self, *message: Any) -> None:
        self.from_browser = True
        try:
            super()._handle_button_msg(*message)
        finally:
            self.from_browser = False


class _Stopped(KeyboardInterrupt):
    """Ends a cell, and so Run All, with one line in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped, and the cells below were not run."]


def _is_records(result: Any) -> bool:
    if isinstance(result, list):
        return len(result) > 0 and isinstance(result[0], Mapping)
    return isinstance(result, Iterator)


def _title_of(fn: Callable[..., Any]) -> str:
    docstring = inspect.getdoc(fn) if inspect.isroutine(fn) else None
    return (docstring or "").partition("\n\n")[0].removesuffix(".")


class Panel:
    """What `panel` returns.

    Attributes:
        controls: the widgets, by argument name.
        button: the Run button. From Python, `click()` returns when the run has ended.
        runs: the `(settings, records)` of the runs in the plot, oldest first.
    """

    def __init__(self, fn: Callable[..., Any], controls: Mapping[str, Any]) -> None:
        self.controls = {name: control(name, spec) for name, spec in controls.items()}
        self.button = _RunButton(description="Run", button_style="primary", icon="play")
        self.runs: list[Run] = []
        self._fn = fn
        self._title = _title_of(fn)
        self._all_runs: list[Run] = []
        self._text_run: Run | None = None  # The latest result, if that was text.
        self._runner: threading.Thread | None = None  # The thread of the run in progress.
        self._stopping = threading.RLock()
        self._last_click = (-_DOUBLE_CLICK_SECONDS, "")
        self._name = uuid.uuid4().hex[:8]
        self._saved_output: Any = None
        self._build_widgets()

    def _build_widgets(self) -> None:
        self._stop = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._interrupt = widgets.HTML(_html.INTERRUPT_BUTTON, layout={"margin": "0"})
        self._stop_slot = widgets.Box([self._stop])
        self._clear = widgets.Button(description="Clear earlier runs")
        self._bar = widgets.FloatProgress(max=1, layout={"width": "120px"})
        self._status = widgets.HTML()
        self._message = widgets.HTML()
        self._result = widgets.HTML()
        self.button.on_click(self._run_clicked)
        self._stop.on_click(self._stop_clicked)
        self._clear.on_click(self._clear_clicked)
        row = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "4px 12px"}
        buttons = [self.button, self._stop_slot, self._clear, self._bar, self._status]
        self._widget = widgets.VBox(
            [
                widgets.HTML(_html.LIVE_STYLE, layout={"display": "none"}),
                widgets.HBox(list(self.controls.values()), layout=row),
                widgets.HBox(buttons, layout=row),
                self._message,
                self._result,
            ]
        )
        self._widget.add_class("embkit-panel").add_class(f"embkit-live-{self._name}")

    def to_pandas(self) -> pd.DataFrame:
        """A row for each record of every run so far, with the run's settings and machine."""
        return pd.DataFrame(table(self._all_runs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write that table to a `.csv` file, or the figure to `.svg`, `.pdf` or `.png`."""
        suffix = Path(path).suffix.lower()
        check.choice("the suffix of path", suffix, (".csv", ".svg", ".pdf", ".png"))
        if suffix == ".csv":
            Path(path).write_bytes(as_csv(self._all_runs))
        elif any(run.records for run in self.runs):
            Path(path).write_bytes(Plot(self.runs, self._title).rendered(suffix[1:]))
        else:
            raise ValueError("this panel has no figure, since no run has given records")

    def _show(self) -> None:
        """Show the results in the widget, and in an ordinary output that the notebook saves."""
        files = {"csv": as_csv(self._all_runs)}
        bundle = {"text/plain": ""}
        live = saved = ""
        if self._text_run is not None:
            bundle["text/plain"] = f"{self._text_run.name}\n\n{self._text_run.text}"
            live = saved = _html.text(bundle["text/plain"])
        elif any(run.records for run in self.runs):
            plot = Plot(self.runs, self._title)
            bundle["text/plain"] = "\n".join(
                [self._title, *(run.name for run in self.runs)]
            ).strip()
            bundle["image/png"] = base64.b64encode(plot.rendered("png")).decode()
            files |= {format: plot.rendered(format) for format in ("pdf", "svg")}
            live = _html.figure(files["svg"], bundle["text/plain"], plot.spots())
            saved = _html.figure(files["svg"], bundle["text/plain"])
        file_name = getattr(self._fn, "__name__", "runs").strip("<>")
        self._result.value = live + _html.downloads(file_name, files)
        if self._saved_output is not None:
            saved += _html.downloads(file_name, {"csv": files["csv"]})
            bundle["text/html"] = _html.saved(self._name, saved)
            self._saved_output.update(bundle, raw=True)

    def _with(self, run: Run) -> list[Run]:
        return [*self.runs, run][-KEPT_RUNS:]

    def _gather(self, records: Iterator[Any], run: Run) -> None:
        """Add records to a run as they come, and redraw now and then."""
        drawn = time.monotonic()
        for record in records:
            check_record(record)
            run.records.append(dict(record))
            if isinstance(self._runner, InterruptibleThread) and self._stop.disabled:
                raise KeyboardInterrupt  # The function has swallowed Stop's own.
            # Without a "progress" field, each record fills a tenth of what is left of the bar.
            self._bar.value = record.get("progress", 1 - 0.9 ** len(run.records))
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                self._draw_so_far(run)
                drawn = time.monotonic()

    @uninterrupted
    def _draw_so_far(self, run: Run) -> None:
        svg = Plot(self._with(run), self._title).rendered("svg")
        self._result.value = _html.figure(svg, run.name)

    def _call(self, run: Run) -> None:
        start = time.monotonic()
        try:
            self._allow_stop(True)
            self._status.value = "Waiting for another panel…"
            with _ONE_AT_A_TIME:
                start = time.monotonic()
                self._status.value = "Running…"
                result = self._fn(**run.settings)
                if _is_records(result):
                    self._gather(iter(result), run)
                else:
                    run.text = "" if result is None else str(result)
        finally:
            run.seconds = time.monotonic() - start
            self._allow_stop(False)

    def _allow_stop(self, allowed: bool) -> None:
        if not isinstance(self._runner, InterruptibleThread):
            self._stop_slot.children = [self._interrupt if allowed else self._stop]
            return
        # Stop interrupts once, under this lock. So it can never land in the clearing up.
        with self._stopping:
            self._stop.disabled = not allowed

    def _begin(self, runner: threading.Thread) -> Run:
        run = Run(settings_of(self.controls), [])
        run.number = len(self._all_runs) + 1
        run.machine = this_machine()
        self._all_runs.append(run)
        self._runner = runner
        self.button.disabled = self._clear.disabled = True
        self._bar.value = 0.03
        self._bar.bar_style = "info"
        self._message.value = ""
        return run

    def _run(self, run: Run) -> None:
        try:
            self._call(run)
            run.status = "finished"
        except KeyboardInterrupt:
            run.status = "stopped"
            raise _Stopped from None
        except BaseException:
            run.status = "failed"
            raise
        finally:
            self._end(run)

    def _keep(self, run: Run) -> None:
        if run.text is not None:
            self._text_run = run
        elif run.status == "finished" or (run.status == "stopped" and run.records):
            self._text_run = None
            self.runs = self._with(run)

    @uninterrupted
    def _end(self, run: Run) -> None:
        earlier = self.runs
        try:
            self._keep(run)
            self._show()
        except Exception:  # A run that cannot be drawn must not spoil the later ones.
            run.status = "failed"
            self.runs = earlier
            raise
        finally:
            words, self._bar.bar_style = _ENDINGS[run.status]
            is_empty = run.status == "finished" and run.text is None and not run.records
            self._status.value = f"{words} {run.seconds:.1f} s" + ", with no records" * is_empty
            self._bar.value = 1 if run.status == "finished" else self._bar.value
            self._runner = None
            self.button.disabled = self._clear.disabled = False

    def _run_and_report(self, run: Run) -> None:
        try:
            self._run(run)
        except KeyboardInterrupt:
            pass  # The status says so.
        except Exception as error:  # JupyterLab would show this nowhere.
            first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
            cause = " ".join([first, *rest[-1:]])  # A rank's error has its traceback in between.
            self._message.value = _html.error(f"{run.name}. {cause}", traceback.format_exc())

    def _is_double_click(self) -> bool:
        """A quick run can end between the two clicks, so a disabled button is not enough."""
        then, old_values = self._last_click
        now = time.monotonic()
        values = repr([each.value for each in self.controls.values()])
        self._last_click = now, values
        return values == old_values and now - then < _DOUBLE_CLICK_SECONDS

    def _run_clicked(self, _: Any) -> None:
        from_browser = self.button.from_browser
        if self._runner is not None or (from_browser and self._is_double_click()):
            return
        # With the run on a thread of its own, the kernel stays free to answer Stop or a reload.
        thread = InterruptibleThread(lambda: self._run_and_report(run))
        try:
            run = self._begin(thread if from_browser else threading.current_thread())
        except BadValue as error:
            self._message.value = _html.error(str(error))
            return
        if from_browser:
            thread.start()
        else:
            self._run_and_report(run)

    def _stop_clicked(self, _: Any) -> None:
        with self._stopping:
            if isinstance(self._runner, InterruptibleThread) and not self._stop.disabled:
                self._stop.disabled = True
                self._status.value = "Stopping…"
                self._runner.interrupt()

    def _clear_clicked(self, _: Any) -> None:
        self.runs = self.runs[-1:]
        self._show()

    def _open(self) -> None:
        """Show the panel, and run it in this cell, so that an error fails the cell."""
        view = self._widget._repr_mimebundle_() | {"text/plain": "Run this cell for its controls."}
        display(view, raw=True)
        # This is None outside a notebook.
        self._saved_output = display({"text/plain": ""}, raw=True, display_id=True)
        self._run(self._begin(threading.current_thread()))

    def _ipython_display_(self) -> None:
        """Nothing: `panel` has shown it already."""


def panel(fn: Callable[..., Any], /, **controls: Any) -> Panel:
    """Show controls and a Run button for a function, and run it once now.

    `fn` takes the controls' values by name. If it returns or yields records, they are plotted,
    live when yielded, under its docstring as the title. Any other result is shown as text.

    A record is a dict. Its first field is x, where text makes a bar chart, and each other field is
    a y with its own axes. Records that repeat an x are drawn as their mean and range. Four fields
    are special: "series" names the line, "note" is text to write beside the point, "seed" goes
    only into the table, and "progress" fills the bar from 0 to 1.

    Args:
        fn: the function. An error in this first run is raised; later ones show in the panel.
        **controls: a list to choose from, `(low, high[, step])` for a slider, a plain value to
            edit, a `number` with a range, or a widget. The first run uses each one's first value.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    result = Panel(fn, controls)
    result._open()
    return result
