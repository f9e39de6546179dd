"""A panel's figure. It names its runs and machine, so that it can be read anywhere."""

import io
import math
import numbers
import textwrap
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ._charts import DASHES, Mark, bar_rows, draw_bars, draw_curves, plain, short
from ._lines import Line, Series, lines_of, series_in
from ._runs import Run, fields, small_print

KEPT_RUNS = len(DASHES)
_WIDTH = 8.6  # All sizes are in inches.
_TEXT_LINE = 0.17
_BAR_ROW = 0.25
_MOST_SPOTS = 100  # For one line. More could not be told apart under a pointer.
# Text stays text, which can be edited and searched. Many journals refuse the default, Type 3 fonts.
_REAL_TEXT: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}
_RENDERING = threading.Lock()


class Spot(NamedTuple):
    """A point's place, in fractions of the figure from its top left, and its values in words."""

    left: float
    right: float
    top: float
    text: str


def _legend(place: Any, handles: list[Line2D], labels: list[str], **options: Any) -> None:
    blank = [" "] * len(labels)  # A legend would leave out a label that starts with an underscore.
    legend = place.legend(handles, blank, frameon=False, borderpad=0, labelspacing=0.35, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(plain(label))


class Plot:
    """An axes for each y field, above a key to series and runs. Earlier runs are fainter."""

    def __init__(self, runs: Sequence[Run], title: str) -> None:
        self._runs = runs
        names = [fields(record) for run in runs for record in run.records]
        self._x_name = names[-1][0]
        y_names = dict.fromkeys(name for each in names for name in each[1:])
        self._lines = {name: lines_of(runs, name) for name in y_names}
        every = [line for lines in self._lines.values() for line in lines]
        is_numeric = all(isinstance(p.x, numbers.Real) for line in every for p in line.points)
        self._rows = None if is_numeric else bar_rows(every)
        self._marks: dict[Axes, tuple[str, list[Mark]]] = {}

        # Bars have their names beside them, so only curves need a key to their series.
        series = [each for each in series_in(runs) if each.name and is_numeric]
        key_columns = max(1, 120 // (8 + max((len(each.name) for each in series), default=0)))
        run_names = [textwrap.fill(run.name, 120) for run in reversed(runs)]
        footnote = self._footnote(every)
        series_height = 0.2 * math.ceil(len(series) / key_columns)
        num_lines = sum(text.count("\n") + 1 for text in (*run_names, footnote))
        key_height = series_height + _TEXT_LINE * num_lines + 0.12

        title = textwrap.fill(title, 90)
        charts_height = 3.0 if self._rows is None else 0.7 + _BAR_ROW * max(len(self._rows), 3)
        charts_height += 0.25 * len(title.splitlines())
        self.figure = Figure((_WIDTH, charts_height + key_height), layout="constrained")
        grid = self.figure.add_gridspec(2, height_ratios=[charts_height, key_height])
        charts = self.figure.add_subfigure(grid[0])
        key = self.figure.add_subfigure(grid[1])
        if title:
            charts.suptitle(plain(title), x=0.008, ha="left", fontsize=11, fontweight="bold")
        self._draw_charts(charts)
        self._draw_series_key(key, series, key_columns)
        self._draw_run_key(key, run_names, top=1 - series_height / key_height)
        key.text(0.008, 0.04 / key_height, plain(footnote), va="bottom", fontsize=7, color="0.4")

    def _footnote(self, lines: Sequence[Line]) -> str:
        repeats = max((len(point.values) for line in lines for point in line.points), default=0)
        spread = f"Mean and range of {repeats} repeats. " if repeats > 1 else ""
        return f"{spread}Machine: {small_print(self._runs[-1].machine)}"

    def _draw_charts(self, place: Any) -> None:
        grid = place.subplots(1, len(self._lines), squeeze=False, sharey=self._rows is not None)
        for axes, (y_name, lines) in zip(grid[0], self._lines.items(), strict=True):
            if self._rows is None:
                marks = draw_curves(axes, lines)
                axes.set_xlabel(plain(self._x_name), fontsize=9)
                axes.set_ylabel(plain(y_name), fontsize=9)
            else:
                marks = draw_bars(axes, lines, self._rows)
                axes.set_xlabel(plain(y_name), fontsize=9)
            axes.set_axisbelow(True)
            axes.tick_params(labelsize=8.5, color="0.6")
            axes.spines[["top", "right"]].set_visible(False)
            axes.spines[["left", "bottom"]].set_color("0.6")
            self._marks[axes] = y_name, marks

    def _draw_series_key(self, place: Any, series: Sequence[Series], columns: int) -> None:
        if series:
            hollow: dict[str, Any] = {"markerfacecolor": "none", "markersize": 5}
            handles = [Line2D([], [], color=s.colour, marker=s.marker, **hollow) for s in series]
            labels = [each.name for each in series]
            _legend(place, handles, labels, loc="upper left", ncols=columns, fontsize=8.5)

    def _draw_run_key(self, place: Any, names: list[str], top: float) -> None:
        handles = [Line2D([], [], color="0.3", linestyle=dash) for dash in DASHES[: len(names)]]
        options = {"loc": "upper left", "bbox_to_anchor": (0, top), "fontsize": 8}
        if self._rows is not None or len(names) == 1:  # Then dashes tell nothing.
            handles = [Line2D([], [], linestyle="none") for _ in names]
            options |= {"handlelength": 0, "handletextpad": 0}
        _legend(place, handles, names, bbox_transform=place.transSubfigure, **options)

    def rendered(self, format: str) -> bytes:
        buffer = io.BytesIO()
        # These settings are global. `rc_context` would also undo what other threads set meanwhile.
        with _RENDERING:
            users: Any = {name: matplotlib.rcParams[name] for name in _REAL_TEXT}
            try:
                matplotlib.rcParams.update(_REAL_TEXT)
                self.figure.savefig(buffer, format=format, dpi=130)
            finally:
                matplotlib.rcParams.update(users)
        return buffer.getvalue()

    def _words(self, mark: Mark, y_name: str) -> str:
        line, point = mark.line, mark.point
        x = short(float(point.x), 5) if isinstance(point.x, numbers.Real) else point.x
        value = short(point.mean, 4)
        if len(point.values) > 1:
            value += f" ({short(min(point.values), 4)} to {short(max(point.values), 4)})"
        heading = ", ".join(filter(None, [line.series.name, point.note, f"run {line.run.number}"]))
        return f"{heading}\n{self._x_name}: {x}\n{y_name}: {value}"

    def spots(self) -> list[Spot]:
        """Valid once the figure has been rendered, which settles its layout."""
        spots = []
        for axes, (y_name, marks) in self._marks.items():
            to_figure = axes.transData + self.figure.transFigure.inverted()
            stride = math.ceil(len(marks) / (_MOST_SPOTS * len(self._lines[y_name]) or 1))
            for mark in marks[:: stride or 1]:
                ends = to_figure.transform([(mark.left, mark.height), (mark.right, mark.height)])
                spots.append(
                    Spot(ends[0, 0], ends[1, 0], 1 - ends[0, 1], self._words(mark, y_name))
                )
        return spots
