"""The commands that need no file: the demo and the benchmarks."""

import sys
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import _checks as check
from .. import bench, datasets, models
from .._training import evaluate, fit
from ..bench import _records
from ..bench._contenders import CONTENDERS
from ..bench._cvm import CVM_CONTENDERS
from ..bench._reading import reading
from ..bench._run import copy_ceiling
from ..bench._workloads import MAIN, SWEEPS, WORKLOADS
from .options import Device, device_of

_CONTENDERS = [*{**CONTENDERS, **CVM_CONTENDERS}]


def demo(device: Device = None, seed: int = 0) -> None:
    """Train DCNv2 on MovieLens, and print its test AUC."""
    start, where = time.perf_counter(), device_of(device)
    torch.manual_seed(seed)
    train, valid, test = datasets.movielens()
    model = models.DCNv2(["user", "movie", "year", "genres"], pooling="mean", device=where)
    history = fit(model, train, valid=valid, epochs=5, patience=2)
    best, scores = max(history, key=lambda epoch: epoch["valid_auc"]), evaluate(model, test)
    print(f"{model.bag.num_keys():,} keys; best validation AUC after epoch {best['epoch']}")
    print(f"test AUC {scores['auc']:.4f}, log loss {scores['logloss']:.4f}")
    print(f"{time.perf_counter() - start:.1f} s on {_records.hardware(where)}")


def benchmark(
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Repeatable: {', '.join(WORKLOADS)}, reading."),
    ] = None,
    contender: Annotated[
        list[str] | None,
        typer.Option("--contender", "-c", help=f"Repeatable: {', '.join(_CONTENDERS)}."),
    ] = None,
    sweeps: Annotated[bool, typer.Option(help="Also vary width, skew and sizes.")] = False,
    device: Device = None,
    rounds: Annotated[int, typer.Option(help="Timed turns of 12 batches each.")] = 5,
    out: Annotated[Path, typer.Option(help="The folder for the records.")] = Path("data/results"),
) -> None:
    """Time embkit beside its peers, on small, large, ragged and cvm unless told otherwise."""
    where, names = (
        device_of(device),
        dict.fromkeys([*(workload or MAIN), *(SWEEPS if sweeps else ())]),
    )
    for name in names:
        check.choice("--workload", name, [*WORKLOADS, "reading"])
    for name in contender or ():
        check.choice("--contender", name, _CONTENDERS)
    print(f"{_records.hardware(where)}, {torch.get_num_threads()} CPU threads")
    for name in [*names, "copy"]:
        if name == "copy":
            records = [copy_ceiling(where)]
        elif name == "reading":
            records = reading(rounds)
        else:
            known = CVM_CONTENDERS if WORKLOADS[name].cvm else CONTENDERS
            chosen = [each for each in contender or known if each in known] or None
            records = bench.run(
                name, chosen, device=where, rounds=rounds, progress=sys.stderr.isatty()
            )
        print("\n".join(_records.lines(records)), flush=True)
        path = _records.save(records, out)
    print(f"Records are in {path}")
