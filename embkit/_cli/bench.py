"""The demo and the benchmarks."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .model import trained
from .options import Device, device_of

if TYPE_CHECKING:
    import torch

    from ..bench._records import Record

# The library's lists, repeated for the help. A test compares them with what the options accept.
WORKLOAD_NAMES = (
    "small, large, ragged, cvm, width-8, width-24, width-64, width-128, flatter, uniform, new-ids, "
    "big-table, batch-1, batch-8, batch-64, sequence, find, reading, memory, dcnv2, fit"
)
CONTENDER_NAMES = (
    "embkit, embkit-frozen, fbgemm, nn.EmbeddingBag, torchrec-mch, "
    "torch-batched, torch-tuned, torch-per-slot"
)

Out = Annotated[Path, typer.Option(help="The folder for the records.")]
Rounds = Annotated[int, typer.Option(help="Timed turns of 12 batches each.")]


def demo(device: Device = None, seed: int = 0) -> None:
    """Train DCNv2 on MovieLens, and print its test AUC."""
    import torch

    from .. import datasets, models
    from .._training.loop import evaluate, fit
    from ..bench import _records

    start = time.perf_counter()
    where = device_of(device)
    torch.manual_seed(seed)
    train, valid, test = datasets.movielens()
    model = models.DCNv2(["user", "movie", "year", "genres"], pooling="mean", device=where)
    history = fit(model, train, valid=valid, epochs=5, patience=2)
    best = max(history, key=lambda epoch: epoch["valid_auc"])
    scores = evaluate(model, test)
    print(f"{model.bag.num_keys():,} keys; best validation AUC after epoch {best['epoch']}")
    print(f"test AUC {scores['auc']:.4f}, log loss {scores['logloss']:.4f}")
    print(f"{time.perf_counter() - start:.1f} s on {_records.hardware(where)}")


def _time_workload(
    name: str,
    contenders: list[str] | None,
    device: "torch.device",
    rounds: int,
    limits: list["Record"],
) -> list["Record"]:
    """Time those of the contenders that can run this workload, or all if none of them can."""
    from .. import bench
    from ..bench._ceilings import ceiling_share
    from ..bench._contenders import CONTENDERS
    from ..bench._cvm import CVM_CONTENDERS
    from ..bench._workloads import WORKLOADS

    known = CVM_CONTENDERS if WORKLOADS[name].cvm else CONTENDERS
    chosen = [each for each in contenders or known if each in known]
    records = bench.run(
        name, chosen or None, device=device, rounds=rounds, progress=sys.stderr.isatty()
    )
    for record in records:
        if record["status"] == "ok":
            record["ceiling_share"] = ceiling_share(record, limits)
    return records


def benchmark(
    context: typer.Context,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Repeatable: {WORKLOAD_NAMES}."),
    ] = None,
    contender: Annotated[
        list[str] | None,
        typer.Option("--contender", "-c", help=f"Repeatable: {CONTENDER_NAMES}."),
    ] = None,
    sweeps: Annotated[bool, typer.Option(help="Also vary width, skew and sizes.")] = False,
    device: Device = None,
    rounds: Rounds = 5,
    out: Out = Path("data/results"),
) -> None:
    """Time embkit beside its peers, on small, large, ragged and cvm unless told otherwise."""
    if context.invoked_subcommand:  # This also runs before a subcommand shows its help.
        return

    import torch

    from .._base import checks as check
    from ..bench import _records
    from ..bench._ceilings import ceilings
    from ..bench._contenders import CONTENDERS
    from ..bench._cvm import CVM_CONTENDERS
    from ..bench._fit import fitting
    from ..bench._memory import memory
    from ..bench._model import dcnv2
    from ..bench._reading import reading
    from ..bench._workloads import MAIN, SWEEPS, WORKLOADS

    where = device_of(device)
    names = dict.fromkeys(workload or MAIN)  # in order, without repeats
    if sweeps:
        names |= dict.fromkeys(SWEEPS)
    others: dict[str, Callable[[], list[Record]]] = {
        "reading": lambda: reading(rounds),
        "memory": lambda: memory(where),
        "dcnv2": lambda: dcnv2(where, rounds),
        "fit": lambda: fitting(where, rounds),
    }
    for name in names:
        check.choice("--workload", name, [*WORKLOADS, *others])
    for name in contender or ():
        check.choice("--contender", name, [*(CONTENDERS | CVM_CONTENDERS)])
    print(f"{_records.hardware(where)}, {torch.get_num_threads()} CPU threads")
    limits = ceilings(where)
    for name in [*names, "ceiling"]:
        if name in WORKLOADS:
            records = _time_workload(name, contender, where, rounds, limits)
        elif name == "ceiling":
            records = limits
        else:
            records = others[name]()
        print("\n".join(_records.lines(records)), flush=True)
        path = _records.save(records, out)
    print(f"Records are in {path}")


def scale(
    workload: Annotated[str, typer.Option("--workload", "-w")] = "ragged",
    ranks: Annotated[
        list[int] | None,
        typer.Option("--ranks", "-r", min=1, help="Repeatable; by default 1 and 2."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, or cuda if there are enough GPUs.")
    ] = None,
    rounds: Rounds = 3,
    out: Out = Path("data/results"),
) -> None:
    """Strong and weak scaling of a sharded step, by stage; and its table beside TorchRec's."""
    from .. import bench
    from ..bench import _records

    records = bench.scale(workload, ranks or (1, 2), device=device, rounds=rounds)
    print("\n".join(_records.lines(records)))
    if records[0]["device"] == "cpu":
        print(f"All ranks shared {records[0]['cores']} CPU cores: more ranks add no power.")
    print(f"Records are in {_records.save(records, out)}")


def serve(
    folder: Annotated[
        Path | None,
        typer.Argument(help="From embkit train. By default, DCNv2 on generated clicks."),
    ] = None,
    devices: Annotated[
        int, typer.Option("--devices", "-g", help="The most GPUs: -1 for all, 0 for the CPU.")
    ] = -1,
    threads: Annotated[
        int | None,
        typer.Option("--threads", "-t", help="Over all devices. 0: one a GPU, or one a core."),
    ] = None,
    iterations: Annotated[
        int, typer.Option("--iterations", "-c", help="Timed requests, over all threads.")
    ] = 500,
    warmup: Annotated[int, typer.Option("--warmup", "-w", help="Untimed requests a thread.")] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples a request.")] = 64,
    hit_rate: Annotated[float, typer.Option(min=0, max=1, help="The share of known ids.")] = 0.95,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Throughput and latency of a frozen model, with a copy on each device."""
    import torch

    from .. import bench, datasets, models
    from ..bench import _serve

    start = time.perf_counter()
    if folder is None:
        data = datasets.synthetic(20_000)
        model = models.DCNv2(data.slots, num_dense=data.num_dense)
        model.bag(next(data.batches(len(data))).sparse)  # gives every id a row
    else:
        model, _ = trained(folder, torch.device("cpu"))
    setup = {
        "read_seconds": time.perf_counter() - start,
        "batch_size": batch_size,
        "hit_rate": hit_rate,
    }
    options = {"devices": devices, "iterations": iterations, "warmup": warmup}
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)
        requests = _serve.requests_for(model, batch_size, hit_rate)
        try:
            report = bench.serve(model, requests, threads=threads, **options) | setup
        except RuntimeError as error:
            sys.exit(f"embkit: {error}")
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print(
        f"{report['hardware']}; {batch_size} samples a request; Zipf ids, {hit_rate:.0%} known; "
        f"{'read' if folder else 'made'} in {setup['read_seconds']:.2f} s"
    )
    print("\n".join(_serve.lines(report)))
