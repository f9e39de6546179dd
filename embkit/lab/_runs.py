"""A panel's runs and their records, and the table of them all."""

import csv
import io
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._distributed.launch import cores
from ..bench._records import hardware, versions
from ._controls import shown

Record = Mapping[str, Any]


class _Pair(NamedTuple):
    settings: dict[str, Any]
    records: list[Record]


class Run(_Pair):
    """One call of a panel's function. It unpacks as `(settings, records)`."""

    number = 1
    status = "running"  # It ends as "finished", "stopped" or "failed".
    seconds = 0.0
    text: str | None = None  # The result, if it was not records.
    machine: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        status = "" if self.status == "finished" else f" ({self.status})"
        settings = [
            f"{name.replace('_', ' ')} = {shown(value)}" for name, value in self.settings.items()
        ]
        return f"Run {self.number}{status}" + (": " + ", ".join(settings) if settings else "")


def this_machine() -> dict[str, Any]:
    num_gpus = torch.cuda.device_count()
    return {
        "cpu": hardware(torch.device("cpu")),
        "cores": len(cores()),
        "threads": torch.get_num_threads(),
        "gpus": f"{num_gpus} x {hardware(torch.device('cuda'))}" if num_gpus else "no GPU",
        **versions(),
    }


def small_print(machine: Mapping[str, Any]) -> str:
    return "{cpu}, {cores} cores, {gpus}; torch {torch}; {date}".format_map(machine)


def fields(record: Record) -> list[str]:
    """The name of x, then those of the ys."""
    names = [name for name in record if name not in ("series", "progress")]
    if "note" in names[1:] and isinstance(record["note"], str):
        names.remove("note")
    if "seed" in names[1:] and len(names) > 2:
        names.remove("seed")
    return names


def check_record(record: Any) -> None:
    if not isinstance(record, Mapping) or len(fields(record)) < 2:
        raise TypeError(f"a record must be a dict of an x and one or more y, got {record!r:.80}")
    for field in fields(record)[1:]:
        if not isinstance(record[field], numbers.Real):
            raise TypeError(f"a record's {field!r} must be a number, got {record[field]!r:.80}")


def table(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """A row for each record, with its run's settings and machine. All rows have every column."""
    of_records = {name for run in runs for record in run.records for name in record}
    of_settings = {name for run in runs for name in run.settings}

    def renamed(values: Mapping[str, Any], taken: set[str], kind: str) -> dict[str, Any]:
        return {f"{name} ({kind})" if name in taken else name: values[name] for name in values}

    taken = of_records | of_settings
    columns: list[dict[str, None]] = [{}, {}, {}, {}]
    rows = []
    for run in runs:
        first = renamed({"run": run.number, "status": run.status}, taken, "panel")
        settings = renamed(run.settings, of_records, "setting")
        last = renamed({"seconds": round(run.seconds, 3), **run.machine}, taken, "panel")
        result = {} if run.text is None else renamed({"result": run.text}, taken, "panel")
        for record in list(run.records) or [result]:
            values = {name: value for name, value in record.items() if name != "progress"}
            rows.append(first | settings | values | last)
            for known, part in zip(columns, (first, settings, values, last), strict=True):
                known.update(dict.fromkeys(part))
    return [{name: row.get(name) for part in columns for name in part} for row in rows]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if value is None or isinstance(value, numbers.Number):
        return value
    text = str(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(runs: Sequence[Run]) -> bytes:
    rows = table(runs)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows(map(_cell, header) for header in rows[:1])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
