"""Benchmark records: where they were measured, and how they are shown and saved."""

import csv
import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
# The fields that `lines` prints after the time, where a record has them.
_FIGURES = (
    "back_to_back_ms",
    "ceiling_share",
    "table_share",
    "valid_auc",
    "sent_bytes",
    "routing_ms",
    "exchange_ms",
    "lookup_ms",
    "dense_ms",
    "bytes_per_key",
    "peak_over_final",
    "report_error",
    "time_growth",
    "memory_growth",
    "allocated_bytes",
    "held_bytes",
)
_PACKAGES = {
    "numba": ["numba"],
    "pyarrow": ["pyarrow"],
    "triton": ["triton"],
    "fbgemm": ["fbgemm-gpu", "fbgemm-gpu-cpu"],
    "torchrec": ["torchrec"],
}


def _version(distributions: Sequence[str]) -> str:
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return ""


def _commit() -> str:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return ""
    command = ["git", "-C", str(root), "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    interpreted = os.environ.get("EMBKIT_BACKEND") == "triton"
    return f"{name} (Triton interpreter)" if interpreted else name


def environment(device: torch.device) -> Record:
    """The machine, versions and date that every timing carries."""
    machine = {
        "device": device.type,
        "hardware": hardware(device),
        "threads": torch.get_num_threads(),
    }
    return machine | versions()


def versions() -> Record:
    """The software that made a record, and the date."""
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: _version(names) for package, names in _PACKAGES.items()},
        "commit": _commit(),
        "date": datetime.date.today().isoformat(),
    }


def _case(record: Record) -> tuple[str, str | None]:
    """Records of the same case are timings of the same work."""
    return record["workload"], record.get("mode")


def lines(records: Sequence[Record]) -> list[str]:
    """One line a record, with each peer's time as a multiple of embkit's."""
    ours = {_case(record): record for record in records if record["contender"] == "embkit"}
    result = []
    for record in records:
        line = f"{record['workload']:<10} {record['mode']:<9}{record['contender']:<17}"
        if record["status"] != "ok":
            result.append(f"{line}{record['status']:>9}")
            continue
        line += (
            f"{record['median_ms']:>9.3f} ms  ({record['p20_ms']:.3f} to {record['p80_ms']:.3f})"
        )
        base = ours.get(_case(record), record)
        if base is not record and base["status"] == "ok":
            line += f"  {record['median_ms'] / base['median_ms']:.2f}x embkit's time"
        if "bytes" in record:
            line += f"  {record['bytes'] / record['median_ms'] / 1e6:.1f} GB/s"
        line += "".join(f"  {name}={record[name]:,}" for name in _FIGURES if name in record)
        result.append(line)
    return result


def _identity(record: Record) -> tuple[str | None, ...]:
    return *_case(record), record.get("contender")


def save(records: Sequence[Record], folder: Path) -> Path:
    """Write to the CSV file of the records' hardware."""
    name = re.sub(r"[^a-z0-9]+", "-", records[0]["hardware"].lower()).strip("-")
    return save_to(records, folder / f"{name}.csv")


def save_to(records: Sequence[Record], path: Path) -> Path:
    """Add to a CSV file, replacing its rows of the same workload, mode and contender."""
    rerun = {_identity(record) for record in records}
    rows = list(records)
    if path.exists():
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            if "workload" not in (reader.fieldnames or ()):
                raise ValueError(
                    f"{path} has no 'workload' column; move it, or choose another folder"
                )
            rows = [row for row in reader if _identity(row) not in rerun] + rows
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="", encoding="utf-8") as file:
        columns = dict.fromkeys(column for row in rows for column in row)
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    partial.replace(path)
    return path
