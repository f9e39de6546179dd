"""Timing contenders side by side."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._base import checks as check
from .._base.batch import SparseBatch
from ._check import check_answer
from ._contenders import CONTENDERS, Contender
from ._cvm import CVM_CONTENDERS, plant_counters
from ._records import Record, environment
from ._workloads import Sample, Workload, resolve

BATCHES = 12


def timed(action: Callable[[], Any], device: torch.device) -> float:
    """Milliseconds from an idle device to an idle device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) * 1e3


def summary(times: Sequence[float]) -> Record:
    low, median, high = np.percentile(times, [20, 50, 80])
    figures = {"median_ms": median, "p20_ms": low, "p80_ms": high, "mean_ms": np.mean(times)}
    figures["max_ms"] = max(times)
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def starting_point(spec: Workload, device: torch.device) -> tuple[list[Tensor], Tensor]:
    """Each slot's first rows, and the gradient of the output."""
    draw = partial(torch.rand, generator=torch.Generator(device).manual_seed(0), device=device)
    vectors = [draw(spec.ids_per_slot, spec.dim).sub_(0.5) for _ in range(spec.slots)]
    if spec.cvm:
        plant_counters(vectors)
    # Positive, so that no sum of gradients cancels to a value whose sign rounding could decide.
    return vectors, draw(spec.batch_size, spec.slots, spec.dim).add_(0.5).mul_(0.01)


def one_step(contender: Contender, upstream: Tensor, prepared: Any) -> None:
    contender(prepared).backward(upstream)
    contender.step()


def _with_new_ids(sample: Sample, shift: int) -> Sample:
    """The same rows, under raw ids that no other shift gives."""
    batch = sample.batch
    return Sample(SparseBatch(batch.slots, batch.keys + shift, batch.offsets), sample.rows)


def _kinds(spec: Workload, contenders: Any) -> dict[str, type[Contender]]:
    """The contenders' classes, by the names that their records will have."""
    known: dict[str, Any] = CVM_CONTENDERS if spec.cvm else CONTENDERS
    if isinstance(contenders, str):
        raise TypeError(f"contenders must be a list, got {contenders!r}")
    if contenders is None:
        contenders = known
    kinds = []
    for kind in contenders:
        if not (isinstance(kind, type) and issubclass(kind, Contender)):
            check.choice("each contender that is not a Contender class", kind, known)
        kinds.append(known[kind] if isinstance(kind, str) else kind)
    # `vars`, so that a subclass does not take the name of the contender that it extends.
    names = check.names("contenders", [vars(kind).get("name") or kind.__name__ for kind in kinds])
    return dict(zip(names, kinds, strict=True))


def _time_turn(
    contender: Contender,
    mode: str,
    samples: Sequence[Sample],
    upstream: Tensor,
    device: torch.device,
) -> list[float]:
    """One contender's time for each batch, in the mode "step" or "forward"."""
    training = mode == "step"
    contender.train(training)
    action = partial(one_step, contender, upstream) if training else contender
    inputs = [contender.prepare(sample) for sample in samples]
    with torch.set_grad_enabled(training):
        return [timed(partial(action, prepared), device) for prepared in inputs]


def run(
    workload: str | Workload,
    contenders: Sequence[str | type[Contender]] | None = None,
    *,
    device: torch.device | str | None = None,
    rounds: int = 5,
    progress: bool = False,
    **changes: Any,
) -> list[Record]:
    """Time a training step and an eval forward pass, and return a record for each.

    Every answer is checked first. Then, after a round of warm-up, the contenders take turns to
    go through the same 12 batches. A peer that is not installed has the status "absent".

    Args:
        workload: "small", "large", "ragged", another name in `embkit bench --help`, or your own.
        contenders: "embkit", "embkit-frozen", "fbgemm", "nn.EmbeddingBag", "torchrec-mch", or
            `Contender` classes.
            For "cvm" they are "embkit", "torch-batched", "torch-tuned" and "torch-per-slot".
            By default, all.
        device: where to run; by default torch's default device.
        rounds: how many timed turns each contender has.
        progress: whether to show a progress bar.
        **changes: fields of the workload to replace, such as `dim=32`.
    """
    spec = resolve(workload, changes)
    where = check.resolve_device(device)
    kinds = _kinds(spec, contenders)
    check.integer("rounds", rounds, 1)
    random = np.random.default_rng(0)
    samples = [spec._sample(random, where) for _ in range(BATCHES)]
    vectors, upstream = starting_point(spec, where)

    built: dict[str, Contender] = {}
    with torch.enable_grad():
        for name, kind in kinds.items():
            try:
                built[name] = kind(spec, vectors)
            except ImportError:
                continue
            check_answer(name, built[name], samples[0], vectors, upstream)
    del vectors

    times: dict[tuple[str, str], list[float]] = {}
    turns = [(mode, turn) for mode in ("step", "forward") for turn in range(rounds + 1)]
    for count, (mode, turn) in enumerate(tqdm(turns, spec.name, leave=False, disable=not progress)):
        current = samples
        if spec.new_ids:
            shifted = enumerate(samples, start=count * BATCHES + 1)
            current = [_with_new_ids(sample, shift) for shift, sample in shifted]
        for name, contender in built.items():
            if mode == "step" and not contender.trains:
                continue
            taken = _time_turn(contender, mode, current, upstream, where)
            if turn > 0:  # turn 0 is the warm-up
                times.setdefault((mode, name), []).extend(taken)

    shape = dataclasses.asdict(spec)
    shape["ids_per_batch"] = sum(len(sample.rows) for sample in samples) // BATCHES
    shape["distinct_per_batch"] = len(samples[0].batch.keys.unique())
    label = shape.pop("name")
    context = environment(where)
    records = []
    for mode in ("step", "forward"):
        for name, kind in kinds.items():
            if mode == "step" and not kind.trains:
                continue
            record: Record = {"workload": label, "mode": mode, "contender": name}
            if name in built:
                record |= {"status": "ok"} | summary(times[mode, name])
            else:
                record["status"] = "absent"
            records.append(record | shape | context)
    return records
