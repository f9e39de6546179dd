"""Drawing a panel's records, and reading values back under the pointer."""

import math
import numbers
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

RESERVED = ("series", "progress")
_DASHES = ["-", "--", ":", "-."]  # the latest run first
KEPT_RUNS = len(_DASHES)


class Run(NamedTuple):
    settings: dict[str, Any]
    records: list[Mapping[str, Any]]


class _Line(NamedTuple):
    """One series of one run, on one axes. It is drawn as bars if x is text."""

    label: str
    colour: str
    age: int  # 0 for the latest run
    points: list[tuple[Any, float]]

    @property
    def style(self) -> dict[str, Any]:
        return {"color": self.colour, "alpha": 0.75**self.age}


def _plain(text: Any) -> str:
    """Matplotlib would read dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def _short(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def _fields(record: Mapping[str, Any]) -> list[str]:
    """The name of x, then those of the ys."""
    return [field for field in record if field not in RESERVED]


def check_record(record: Any) -> None:
    if not isinstance(record, Mapping) or len(_fields(record)) < 2:
        raise TypeError(f"a record must be a dict of an x and one or more y, got {record!r:.80}")
    for field in _fields(record)[1:]:
        if not isinstance(record[field], numbers.Real):
            raise TypeError(f"a record's {field!r} must be a number, got {record[field]!r:.80}")


def _is_wide(values: Sequence[float]) -> bool:
    """Whether positive values span decades, and crowd at the low end of a linear axis."""
    return (
        min(values) > 0
        and max(values) > 30 * min(values)
        and max(values) > 5 * statistics.median(values)
    )


def _run_notes(runs: Sequence[Run]) -> list[str]:
    """What tells each run from the others: the settings that vary, or else its number."""
    if len(runs) == 1:
        return [""]
    varied = [
        name
        for name, first in runs[0].settings.items()
        if any(run.settings[name] != first for run in runs)
    ]
    if not varied:
        return [f"run {number + 1}" for number in range(len(runs))]
    return [", ".join(f"{name}={run.settings[name]}" for name in varied) for run in runs]


def _points_of(run: Run, series: Any, y_name: str) -> list[tuple[Any, float]]:
    points = []
    for record in run.records:
        in_series = record.get("series", "") == series
        if in_series and y_name in record and math.isfinite(record[y_name]):
            x_name = _fields(record)[0]
            points.append((record[x_name], record[y_name]))
    return points


def _lines(runs: Sequence[Run], all_series: Sequence[Any], y_name: str) -> list[_Line]:
    """The lines of one y, the latest run first. A series has the same colour in every run."""
    notes = _run_notes(runs)
    lines = []
    for age, (run, note) in enumerate(zip(runs[::-1], notes[::-1], strict=True)):
        for number, series in enumerate(all_series):
            points = _points_of(run, series, y_name)
            if points:
                label = " | ".join(part for part in (str(series), note) if part)
                lines.append(_Line(_plain(label), f"C{number}", age, points))
    return lines


def _draw_bars(axes: Axes, lines: Sequence[_Line]) -> list[tuple[Any, list[float]]]:
    """Bars side by side, in a group for each x. Gives each line's artist and x positions."""
    group_sizes = Counter(x for line in lines for x, _ in line.points)
    groups = list(group_sizes)
    width = 0.85 / max(group_sizes.values())
    crowded = group_sizes.total() * len(axes.figure.axes) > 16
    placed: Counter[Any] = Counter()
    drawn = []
    for line in lines:
        xs, ys = zip(*line.points, strict=True)
        positions = [groups.index(x) + (placed[x] + 0.5 - group_sizes[x] / 2) * width for x in xs]
        placed.update(xs)
        bars = axes.bar(positions, ys, width * 0.95, **line.style)
        axes.bar_label(bars, fmt=_short, fontsize=7, rotation=90 if crowded else 0, padding=2)
        drawn.append((bars, positions))
    axes.margins(y=0.14)  # room for the labels
    axes.set_xticks(range(len(groups)), [_plain(group) for group in groups])
    return drawn


def _draw_curves(axes: Axes, lines: Sequence[_Line]) -> list[tuple[Any, list[float]]]:
    """A curve for each line, on scales that suit them. Gives each one's artist and x positions."""
    drawn = []
    for line in lines:
        xs, ys = zip(*line.points, strict=True)
        marker = "o" if len(xs) < 25 else ""
        (curve,) = axes.plot(xs, ys, _DASHES[line.age], marker=marker, ms=3, **line.style)
        drawn.append((curve, list(xs)))

    all_xs = [x for line in lines for x, _ in line.points]
    all_ys = [y for line in lines for _, y in line.points]
    if all(isinstance(x, int) for x in dict.fromkeys(all_xs)):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if all_xs and _is_wide(all_xs):
        axes.set_xscale("log")
        _label_log_axis(axes.xaxis, all_xs)
    if all_ys and _is_wide(all_ys):
        axes.set_yscale("log")
        _label_log_axis(axes.yaxis, all_ys)
    return drawn


def _label_log_axis(axis: Axis, values: Sequence[float]) -> None:
    if max(values) < 100 * min(values):  # powers of ten alone may give just one label
        axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def _hidden_tooltip(axes: Axes) -> Any:
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.6"}
    tip = axes.annotate("", (0, 0), (0, 0), textcoords="offset points", bbox=box, fontsize=8)
    tip.set(visible=False, in_layout=False, zorder=9)
    return tip


class Plot:
    """One axes for each y field. Earlier runs stay, fainter."""

    def __init__(self) -> None:
        self.figure = Figure(figsize=(9, 3.6), dpi=90, layout="constrained")
        self._points: dict[Axes, list[tuple[float, float, str]]] = {}
        self._tips: dict[Axes, Any] = {}

    def draw(self, runs: Sequence[Run]) -> None:
        self.figure.clear()
        self._points = {}
        self._tips = {}
        records = [record for run in runs for record in run.records]
        if not records:
            return
        x_name = _fields(records[0])[0]
        y_names = list(dict.fromkeys(field for record in records for field in _fields(record)[1:]))
        all_series = list(dict.fromkeys(record.get("series", "") for record in records))
        all_axes = self.figure.subplots(1, len(y_names), squeeze=False)[0]
        legend: dict[str, Any] = {}
        for axes, y_name in zip(all_axes, y_names, strict=True):
            lines = _lines(runs, all_series, y_name)
            legend |= self._draw_axes(axes, _plain(x_name), _plain(y_name), lines)
        legend.pop("", None)
        if legend:
            self.figure.legend(
                legend.values(), list(legend), loc="outside right lower", fontsize=8, frameon=False
            )

    def _draw_axes(
        self, axes: Axes, x_name: str, y_name: str, lines: list[_Line]
    ) -> dict[str, Any]:
        """Draw one y, and note its points for `hover`. Gives the legend's artists by label."""
        as_bars = not all(isinstance(x, numbers.Real) for line in lines for x, _ in line.points)
        drawn = _draw_bars(axes, lines) if as_bars else _draw_curves(axes, lines)
        axes.set(xlabel=x_name, ylabel=y_name, axisbelow=True)
        axes.grid(axis="y" if as_bars else "both", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)

        self._tips[axes] = _hidden_tooltip(axes)
        self._points[axes] = []
        artists = {}
        for line, (artist, positions) in zip(lines, drawn, strict=True):
            artists[line.label] = artist
            for position, (x, y) in zip(positions, line.points, strict=True):
                text = f"{line.label}\n{x_name}: {_plain(x)}\n{y_name}: {y:.5g}".strip()
                self._points[axes].append((position, y, text))
        return artists

    def hover(self, event: Any) -> None:
        """Label the point nearest to the pointer, if one is close."""
        changed = False
        for axes, tip in self._tips.items():
            text = ""
            points = self._points[axes]
            if event.inaxes is axes and points:
                pixels = axes.transData.transform([point[:2] for point in points])
                distances = np.hypot(*(pixels - (event.x, event.y)).T)
                if distances.min() < 40:
                    x, y, text = points[distances.argmin()]
                    tip.xy = [x, y]
                    # The label opens towards the middle, so that it stays inside the axes.
                    right, top = axes.transAxes.inverted().transform((event.x, event.y)) > 0.5
                    tip.set(ha="right" if right else "left", va="top" if top else "bottom")
                    tip.set_position((-8 if right else 8, -8 if top else 8))
            changed |= text != tip.get_text()
            tip.set(text=text, visible=bool(text))
        if changed:
            self.figure.canvas.draw_idle()
