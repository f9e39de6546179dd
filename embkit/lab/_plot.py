"""Drawing a panel's records, and reading values back under the pointer."""

import math
import numbers
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

RESERVED = ("series", "progress")
_DASHES = ["-", "--", ":", "-."]  # the latest run first
KEPT_RUNS = len(_DASHES)


class Run(NamedTuple):
    settings: dict[str, Any]
    records: list[Mapping[str, Any]]


def _plain(text: Any) -> str:
    """Matplotlib would read dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def _short(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def _fields(record: Mapping[str, Any]) -> list[str]:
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
        ys = list(dict.fromkeys(field for record in records for field in _fields(record)[1:]))
        series = list(dict.fromkeys(record.get("series", "") for record in records))
        varied = [k for k, v in runs[0].settings.items() if any(r.settings[k] != v for r in runs)]
        x = _fields(records[0])[0]
        legend = dict[str, Any]()
        for axes, y in zip(self.figure.subplots(1, len(ys), squeeze=False)[0], ys, strict=True):
            lines = []
            for age, run in enumerate(reversed(runs)):
                note = ", ".join(f"{name}={run.settings[name]}" for name in varied)
                note = note or (f"run {len(runs) - age}" if len(runs) > 1 else "")
                for number, name in enumerate(series):
                    own = [r for r in run.records if r.get("series", "") == name and y in r]
                    points = [(r[_fields(r)[0]], r[y]) for r in own if math.isfinite(r[y])]
                    label = _plain(" | ".join(part for part in (str(name), note) if part))
                    lines += [(label, f"C{number}", age, points)] if points else []
            legend |= self._draw_axes(axes, _plain(x), _plain(y), lines)
        legend.pop("", None)
        if legend:
            self.figure.legend(
                legend.values(), list(legend), loc="outside right lower", fontsize=8, frameon=False
            )

    def _draw_axes(self, axes: Axes, x_name: str, y_name: str, lines: list[Any]) -> dict[str, Any]:
        everything = [point for *_, points in lines for point in points]
        bars = not all(isinstance(x, numbers.Real) for x, _ in everything)
        groups = list(dict.fromkeys(x for x, _ in everything))
        artists = dict[str, Any]()
        crowds = Counter(x for x, _ in everything)
        self._points[axes] = []
        width = 0.85 / max(crowds.values(), default=1)
        placed = Counter[Any]()
        for label, colour, age, points in lines:
            xs, ys = zip(*points, strict=True)
            style = {"color": colour, "alpha": 0.75**age}
            if bars:
                at = [groups.index(x) + (placed[x] + 0.5 - crowds[x] / 2) * width for x in xs]
                placed.update(xs)
                artists[label] = axes.bar(at, ys, width * 0.95, **style)
                turned = 90 * (len(everything) * len(self.figure.axes) > 16)
                axes.bar_label(artists[label], fmt=_short, fontsize=7, rotation=turned, padding=2)
                axes.margins(y=0.14)
            else:
                at = list(xs)
                marker = "o" if len(xs) < 25 else ""
                (artists[label],) = axes.plot(at, ys, _DASHES[age], marker=marker, ms=3, **style)
            for position, x, y in zip(at, xs, ys, strict=True):
                text = f"{label}\n{x_name}: {_plain(x)}\n{y_name}: {y:.5g}".strip()
                self._points[axes].append((position, y, text))

        if all(isinstance(x, int) for x in groups):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if bars:
            axes.set_xticks(range(len(groups)), [_plain(group) for group in groups])
        for part, axis, scale in (
            (0, axes.xaxis, axes.set_xscale),
            (1, axes.yaxis, axes.set_yscale),
        ):
            if everything and not bars and _is_wide(values := [p[part] for p in everything]):
                scale("log")
                if max(values) < 100 * min(values):  # powers of ten alone may give just one label
                    axis.set_major_locator(LogLocator(subs=(1, 3)))
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
                axis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=x_name, ylabel=y_name, axisbelow=True)
        axes.grid(axis="y" if bars else "both", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.6"}
        tip = axes.annotate("", (0, 0), (0, 0), textcoords="offset points", bbox=box, fontsize=8)
        tip.set(visible=False, in_layout=False, zorder=9)
        self._tips[axes] = tip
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
                    *tip.xy, text = points[distances.argmin()]
                    right, top = axes.transAxes.inverted().transform((event.x, event.y)) > 0.5
                    tip.set(ha="right" if right else "left", va="top" if top else "bottom")
                    tip.set_position((-8 if right else 8, -8 if top else 8))
            changed |= text != tip.get_text()
            tip.set(text=text, visible=bool(text))
        if changed:
            self.figure.canvas.draw_idle()
