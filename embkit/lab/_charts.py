"""Drawing one y on one axes: as curves if x is a number, and otherwise as rows of bars."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ._lines import Line, Point

DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")  # The latest run first.
_FADING = 0.7  # What each older run keeps of its colour.


class Mark(NamedTuple):
    """Where a point was drawn, in the axes' own units. A bar spans from `left` to `right`."""

    line: Line
    point: Point
    left: float
    right: float
    height: float


class Row(NamedTuple):
    """One row of a bar chart."""

    x: str
    series: str
    age: int


def plain(text: Any) -> str:
    """Matplotlib would read dollar signs as mathematics, and SVG has no control characters."""
    printable = (each if each.isprintable() or each == "\n" else " " for each in str(text))
    return "".join(printable).replace("$", r"\$")


def short(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _is_wide(values: Sequence[float]) -> bool:
    """Whether positive values span decades, and crowd at the low end of a linear axis."""
    if not values or min(values) <= 0:
        return False
    return max(values) > 30 * min(values) and max(values) > 5 * statistics.median(values)


def _label_ticks(axis: Axis, values: Sequence[float], is_log: bool) -> None:
    noise = 0 if is_log else 1e-12 * max(map(abs, values), default=0)  # A tick at 0 may miss it.
    axis.set_major_formatter(FuncFormatter(lambda at, _: f"{at if abs(at) > noise else 0:,.10g}"))
    if is_log:
        axis.set_minor_formatter(NullFormatter())
        if max(values) < 50 * min(values):  # Powers of ten alone may give just one label.
            axis.set_major_locator(LogLocator(subs=(1, 3)))
    else:
        is_whole = all(isinstance(value, int) for value in values)
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_whole))


def draw_curves(axes: Axes, lines: Sequence[Line]) -> list[Mark]:
    noted = set()
    for line in lines:
        xs = [point.x for point in line.points]
        alpha = _FADING**line.age
        axes.plot(
            xs,
            [point.mean for point in line.points],
            DASHES[line.age],
            color=line.series.colour,
            alpha=alpha,
            # Hollow, so that one line cannot hide another that lies on it.
            marker=line.series.marker if len(xs) < 25 else "",
            markerfacecolor="none",
            markersize=5,
        )
        if any(len(point.values) > 1 for point in line.points):
            lows = [min(point.values) for point in line.points]
            highs = [max(point.values) for point in line.points]
            axes.fill_between(xs, lows, highs, color=line.series.colour, alpha=0.15 * alpha, lw=0)
            if len(xs) == 1:  # Its band would have no width.
                axes.vlines(xs, lows, highs, color=line.series.colour, alpha=0.5 * alpha)
        for point in line.points:
            if point.note and point.note not in noted:  # Lines often share their notes.
                noted.add(point.note)
                where: dict[str, Any] = {"xytext": (6, -9), "textcoords": "offset points"}
                axes.annotate(plain(point.note), (point.x, point.mean), fontsize=7.5, **where)

    marks = [Mark(line, p, p.x, p.x, p.mean) for line in lines for p in line.points]
    for axis, set_scale, values in [
        (axes.xaxis, axes.set_xscale, [mark.left for mark in marks]),
        (axes.yaxis, axes.set_yscale, [mark.height for mark in marks]),
    ]:
        if is_log := _is_wide(values):
            set_scale("log")
        _label_ticks(axis, values, is_log)
    axes.grid(alpha=0.25)
    return marks


def bar_rows(lines: Sequence[Line]) -> dict[Row, str]:
    """The rows that these lines need, in order, each with its label."""
    rows = [Row(str(p.x), line.series.name, line.age) for line in lines for p in line.points]
    xs = list(dict.fromkeys(row.x for row in rows))
    series = list(dict.fromkeys(row.series for row in rows))
    numbers = {line.age: line.run.number for line in lines}
    rows.sort(key=lambda row: (xs.index(row.x), series.index(row.series), row.age))

    def label(row: Row) -> str:
        # What all rows share says nothing, unless there is nothing else to say.
        parts = [row.x if len(xs) > 1 or not row.series else "", row.series]
        parts.append(f"run {numbers[row.age]}" if len(numbers) > 1 else "")
        return ", ".join(filter(None, parts))

    return {row: label(row) for row in rows}


def _heights(rows: Sequence[Row]) -> dict[Row, float]:
    """Each row's place from the top, with a gap between the groups of one x."""
    has_groups = len({row.x for row in rows}) < len(rows)
    gaps = (0.5 * (has_groups and above.x != row.x) for above, row in itertools.pairwise(rows))
    return dict(
        zip(rows, itertools.accumulate((1 + gap for gap in gaps), initial=0.0), strict=False)
    )


def draw_bars(axes: Axes, lines: Sequence[Line], rows: dict[Row, str]) -> list[Mark]:
    heights = _heights(list(rows))
    points = [point for line in lines for point in line.points]
    values = [value for point in points for value in point.values]
    # Bars must start at zero, which would hide how close means compare with their ranges.
    as_dots = len(values) > len(points) and min(values) > 0.6 * max(values) > 0
    marks = []
    for line in lines:
        style: dict[str, Any] = {"color": line.series.colour, "alpha": _FADING**line.age}
        for point in line.points:
            height = heights[Row(str(point.x), line.series.name, line.age)]
            low = min(point.values)
            high = max(point.values)
            if as_dots:
                axes.plot(point.mean, height, "o", zorder=3, **style)
                marks.append(Mark(line, point, low, high, height))
            else:
                axes.barh(height, point.mean, 0.8, **style)
                marks.append(Mark(line, point, min(low, 0), max(high, 0), height))
            if low < high:
                axes.plot([low, high], [height, height], color="0.2", lw=1, marker="|", ms=5)
            text = plain(f"{short(point.mean)} {point.note}".strip())
            where: dict[str, Any] = {
                "xytext": (6, 0),
                "textcoords": "offset points",
                "va": "center",
            }
            axes.annotate(text, (marks[-1].right, height), fontsize=8, **where)

    axes.set_yticks(list(heights.values()), [plain(label) for label in rows.values()])
    axes.set_ylim(max(heights.values(), default=0) + 0.6, -0.6)
    axes.tick_params(axis="y", length=0)
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + 0.18 * (right - left))  # Room for the values.
    _label_ticks(axes.xaxis, values, is_log=False)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="x", alpha=0.25)
    return marks
