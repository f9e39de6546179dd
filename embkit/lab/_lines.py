"""From records to the lines of a plot. Records that repeat an x become one point with a range."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._runs import Record, Run, fields

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then four of Paul Tol's.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#332288", "#882255", "#999933", "#000000"),
)
_GREY = "#8C8C8C"
# These have the same colour in every plot.
_FIXED = {
    "embkit": _COLOURS[0],
    "hashing trick": _COLOURS[1],
    "nn.EmbeddingBag": _COLOURS[1],
    "fbgemm": _COLOURS[2],
    "predicted": _GREY,
    "ideal": _GREY,
}
_MARKERS = "osD^vPX"


class Series(NamedTuple):
    name: str
    colour: str
    marker: str


class Point(NamedTuple):
    x: Any
    values: list[float]
    note: str

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


class Line(NamedTuple):
    """One series of one run, for one y."""

    series: Series
    run: Run
    age: int  # 0 for the latest run
    points: list[Point]


def _series_name(record: Record) -> str:
    return str(record.get("series", ""))


def series_in(runs: Sequence[Run]) -> list[Series]:
    names = dict.fromkeys(_series_name(record) for run in runs for record in run.records)
    fixed = {_FIXED.get(name) for name in names}
    free = itertools.cycle(colour for colour in _COLOURS if colour not in fixed)
    return [
        Series(name, _FIXED.get(name) or next(free), marker)
        for name, marker in zip(names, itertools.cycle(_MARKERS))
    ]


def _points(run: Run, series: Series, y_name: str) -> list[Point]:
    points: dict[str, Point] = {}  # By the text of x, which need not be hashable.
    for record in run.records:
        x_name, *y_names = fields(record)
        if _series_name(record) != series.name or y_name not in y_names:
            continue
        if math.isfinite(record[y_name]):
            note = "" if "note" in (x_name, *y_names) else record.get("note", "")
            point = points.setdefault(str(record[x_name]), Point(record[x_name], [], note))
            point.values.append(float(record[y_name]))
    return list(points.values())


def lines_of(runs: Sequence[Run], y_name: str) -> list[Line]:
    """By series, and within each the latest run first."""
    lines = [
        Line(series, run, age, _points(run, series, y_name))
        for series in series_in(runs)
        for age, run in enumerate(reversed(runs))
    ]
    return [line for line in lines if line.points]
