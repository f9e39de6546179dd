"""The demo and the benchmarks."""

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .options import Device, device_of
from .score import trained

if TYPE_CHECKING:
    import torch

    from ..bench._records import Record
    from ..bench._workloads import Workload

# The library's lists, repeated for the help. A test compares them with what the options accept.
WORKLOAD_NAMES = (
    "small, large, ragged, cvm, width-8, width-24, width-64, width-128, flatter, uniform, missing, "
    "one-table, new-ids, big-table, batch-1, batch-8, batch-64, sequence, find, reading, "
    "memory, dcnv2, fit, refresh, refresh-26"
)
CONTENDER_NAMES = (
    "embkit, embkit-frozen, fbgemm, nn.EmbeddingBag, torchrec-mch, embkit-graph, "
    "torch-batched, torch-tuned, torch-per-slot"
)
COUNTED_NAMES = "small, large, ragged, cvm, sequence, find"

Out = Annotated[Path, typer.Option(help="The folder for the records.")]
Rounds = Annotated[int, typer.Option(help="Timed turns of 12 batches each.")]
Shrink = Annotated[
    int,
    typer.Option(min=1, help="Rehearse with batches and tables this many times smaller."),
]


def demo(device: Device = None, seed: int = 0) -> None:
    """Train DCNv2 on MovieLens, and print its test AUC."""
    import torch

    from .. import datasets, models
    from .._training.evaluation import evaluate
    from .._training.loop import fit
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
    spec: "Workload",
    contenders: list[str] | None,
    device: "torch.device",
    rounds: int,
    overrides: dict[str, bool],
) -> Iterator[list["Record"]]:
    """Time those of the contenders that can run this workload, or all if none of them can."""
    from ..bench import _run

    known = _run.known_for(spec)
    chosen = [each for each in contenders or () if each in known]
    kinds = _run.kinds_of(spec, chosen or None)
    plan = _run.plan_for(spec, list(kinds.values()), device, rounds)._replace(**overrides)
    return _run.timings(spec, kinds, device, plan, sys.stderr.isatty())


def _report(parts: Iterable[list["Record"]], limits: list["Record"], out: Path) -> Path:
    """Print and save one workload's records as they arrive, so that a later failure loses none.

    If there are `limits`, each record also gets its share of those ceilings.
    """
    from ..bench import _records
    from ..bench._ceilings import ceiling_share

    so_far: list[Record] = []
    for records in parts:
        for record in records:
            if record["status"] == "ok" and limits:
                record["ceiling_share"] = ceiling_share(record, limits)
        path = _records.save(records, out)
        so_far += records  # A peer's line compares it with embkit, which may have come earlier.
        print("\n".join(_records.lines(so_far)[-len(records) :]), flush=True)
    return path


def _marked(records: list["Record"], shrink: int) -> list["Record"]:
    """A rehearsal's records must not take the place of those at full size."""
    suffix = f"/{shrink}" if shrink > 1 else ""
    return [record | {"workload": record["workload"] + suffix} for record in records]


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
    one_at_a_time: Annotated[
        bool | None,
        typer.Option(
            "--one-at-a-time/--together",
            help="Free each contender before the next. By default, if a GPU cannot hold them all.",
        ),
    ] = None,
    back_to_back: Annotated[
        bool | None,
        typer.Option(help="Also time steps with no wait between them. By default, on a GPU."),
    ] = None,
    shrink: Shrink = 1,
) -> None:
    """Time embkit beside its peers, on small, large, ragged and cvm unless told otherwise."""
    if context.invoked_subcommand:  # This also runs before a subcommand shows its help.
        return

    import torch

    from .._base import checks as check
    from ..bench import _records
    from ..bench._ceilings import COPY_BYTES, ceilings
    from ..bench._contenders import CONTENDERS, ON_REQUEST
    from ..bench._cvm import CVM_CONTENDERS
    from ..bench._fit import fitting
    from ..bench._memory import memory
    from ..bench._model import SIZES, dcnv2
    from ..bench._reading import reading
    from ..bench._refresh import MANY_TABLES, ONE_TABLE, refreshing
    from ..bench._workloads import MAIN, SWEEPS, WORKLOADS, shrunk

    where = device_of(device)
    names = dict.fromkeys(workload or MAIN)  # in order, without repeats
    if sweeps:
        names |= dict.fromkeys(SWEEPS)
    chosen = {"one_at_a_time": one_at_a_time, "back_to_back": back_to_back}
    overrides = {name: value for name, value in chosen.items() if value is not None}
    queued = overrides.get("back_to_back", where.type == "cuda")
    model_sizes = tuple(dict.fromkeys(max(1, size // shrink) for size in SIZES))
    others: dict[str, Callable[[], list[Record]]] = {
        "reading": lambda: reading(rounds),
        "memory": lambda: memory(where),
        "dcnv2": lambda: dcnv2(where, rounds, model_sizes, queued),
        "fit": lambda: fitting(where, rounds),
        "refresh": lambda: refreshing(ONE_TABLE, where, rounds),
        "refresh-26": lambda: refreshing(MANY_TABLES, where, rounds),
    }
    for name in names:
        check.choice("--workload", name, [*WORKLOADS, *others])
        if shrink > 1:
            check.choice("with --shrink, --workload", name, [*WORKLOADS, "dcnv2"])
    for name in contender or ():
        check.choice("--contender", name, [*(CONTENDERS | ON_REQUEST | CVM_CONTENDERS)])
    print(f"{_records.hardware(where)}, {torch.get_num_threads()} CPU threads")
    limits = ceilings(where, max(COPY_BYTES // shrink, 1 << 16))
    for name in names:
        if name in WORKLOADS:
            spec = shrunk(WORKLOADS[name], shrink)
            _report(_time_workload(spec, contender, where, rounds, overrides), limits, out)
        else:
            _report([_marked(others[name](), shrink)], [], out)
    path = _report([_marked(limits, shrink)], [], out)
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
    shrink: Shrink = 1,
) -> None:
    """Strong and weak scaling of a sharded step, by stage; and its table beside TorchRec's."""
    from .. import bench
    from ..bench import _records
    from ..bench._workloads import resolve, shrunk

    spec = shrunk(resolve(workload, {}), shrink)
    records = bench.scale(spec, ranks or (1, 2), device=device, rounds=rounds)
    print("\n".join(_records.lines(records)))
    if records[0]["device"] == "cpu":
        print(f"All ranks shared {records[0]['cores']} CPU cores: more ranks add no power.")
    print(f"Records are in {_records.save(records, out)}")


def count(
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", help=f"Repeatable: {COUNTED_NAMES}. By default, all."),
    ] = None,
    size: Annotated[
        int,
        typer.Option(
            min=1, help="The most keys and ids in a miniature. Raise it to check the scaling."
        ),
    ] = 50_000,
    breakdown: Annotated[bool, typer.Option(help="Also list each launch and torch call.")] = False,
    out: Out = Path("data/results"),
) -> None:
    """Count the launches, stalls and bytes of a GPU's step. Needs no GPU, and times nothing."""
    from .._base import checks as check
    from ..bench import _count, _records
    from ..bench._workloads import WORKLOADS

    names = dict.fromkeys(workload or _count.COUNTED)  # in order, without repeats
    for name in names:
        check.choice("--workload", name, _count.COUNTED)
    print(_count.NOTES, flush=True)
    for name in names:
        for record, work in _count.count(WORKLOADS[name], size):
            lines = _count.summary_lines(record)
            if breakdown:
                lines += _count.breakdown_lines(work, record["scale"])
            print("", *lines, sep="\n", flush=True)
            path = _records.save_to([record], out / _count.FILE_NAME)
    print(f"\nRecords are in {path}")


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
