"""The `embkit` command."""

import sys
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from . import _checks as check
from . import bench, datasets, models
from ._training import evaluate, fit
from .bench import _records
from .bench._contenders import CONTENDERS
from .bench._cvm import CVM_CONTENDERS
from .bench._run import copy_ceiling
from .bench._workloads import MAIN, SWEEPS, WORKLOADS

app = typer.Typer(
    help="Collision-free hash embeddings for click-through-rate models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_CONTENDERS = [*{**CONTENDERS, **CVM_CONTENDERS}]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default a GPU if there is one.")]


def _device(name: str | None) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available()
    check.choice("--device", name or present[-1], present)
    return check.resolve_device(name or present[-1])


@app.command()
def demo(device: Device = None, seed: int = 0) -> None:
    """Train DCNv2 on MovieLens, and print its test AUC."""
    start, where = time.perf_counter(), _device(device)
    torch.manual_seed(seed)
    train, valid, test = datasets.movielens()
    model = models.DCNv2(["user", "movie", "year", "genres"], pooling="mean", device=where)
    history = fit(model, train, valid=valid, epochs=5, patience=2)
    best, scores = max(history, key=lambda epoch: epoch["valid_auc"]), evaluate(model, test)
    print(f"{model.bag.num_keys():,} keys; best validation AUC after epoch {best['epoch']}")
    print(f"test AUC {scores['auc']:.4f}, log loss {scores['logloss']:.4f}")
    print(f"{time.perf_counter() - start:.1f} s on {_records.hardware(where)}")


@app.command("bench")
def benchmark(
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Repeatable: {', '.join(WORKLOADS)}."),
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
        _device(device),
        dict.fromkeys([*(workload or MAIN), *(SWEEPS if sweeps else ())]),
    )
    for name in names:
        check.choice("--workload", name, WORKLOADS)
    for name in contender or ():
        check.choice("--contender", name, _CONTENDERS)
    print(f"{_records.hardware(where)}, {torch.get_num_threads()} CPU threads")
    for name in [*names, "copy"]:
        if name == "copy":
            records = [copy_ceiling(where)]
        else:
            known = CVM_CONTENDERS if WORKLOADS[name].cvm else CONTENDERS
            chosen = [each for each in contender or known if each in known] or None
            records = bench.run(
                name, chosen, device=where, rounds=rounds, progress=sys.stderr.isatty()
            )
        print("\n".join(_records.lines(records)), flush=True)
        path = _records.save(records, out)
    print(f"Records are in {path}")


def main() -> None:
    try:
        app(prog_name="embkit")
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.exit(f"embkit: {error}")
