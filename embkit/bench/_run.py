"""Timing contenders side by side."""

import dataclasses
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._base import checks as check
from .._base.batch import SparseBatch
from ._check import check_answer
from ._contenders import CONTENDERS, ON_REQUEST, Contender
from ._cvm import CVM_CONTENDERS, plant_counters
from ._footprint import peak_bytes
from ._records import Record, environment
from ._workloads import Sample, Workload, resolve

BATCHES = 12
QUEUED_PASSES = 4  # A back-to-back turn repeats the batches, so that its start counts for little.
_MODES = ("step", "forward")
_USABLE_SHARE = 0.9  # The rest of a GPU's memory is for the CUDA context and the allocator's cache.

Kinds = dict[str, type[Contender]]


class Plan(NamedTuple):
    """How a workload is timed.

    Attributes:
        back_to_back: whether to also time steps with no wait between them, as in training.
        one_at_a_time: whether each contender is freed before the next is made.
    """

    rounds: int
    back_to_back: bool
    one_at_a_time: bool


class _Turn(NamedTuple):
    mode: str
    queued: bool
    warms_up: bool = False


def timed(action: Callable[[], Any], device: torch.device) -> float:
    """Milliseconds from an idle device to an idle device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) * 1e3


def timed_back_to_back(
    action: Callable[[Any], Any], inputs: Sequence[Any], device: torch.device
) -> float:
    """Milliseconds for each input, when the host waits for the device only after the last."""

    def all_of_them() -> None:
        for each in inputs:
            action(each)

    return timed(all_of_them, device) / len(inputs)


def back_to_back_summary(times: Sequence[float]) -> Record:
    """The median of the turns, and their spread. It is empty if there were none."""
    if not times:
        return {}
    figures = summary(times)
    return {
        "back_to_back_ms": figures["median_ms"],
        "back_to_back_p20_ms": figures["p20_ms"],
        "back_to_back_p80_ms": figures["p80_ms"],
    }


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
    contender._whole_step(prepared, upstream)


def _with_new_ids(sample: Sample, shift: int) -> Sample:
    """The same rows, under raw ids that no other shift gives."""
    batch = sample.batch
    return Sample(SparseBatch(batch.slots, batch.keys + shift, batch.offsets), sample.rows)


def known_for(spec: Workload) -> dict[str, Any]:
    return CVM_CONTENDERS if spec.cvm else CONTENDERS | ON_REQUEST


def kinds_of(spec: Workload, contenders: Any) -> Kinds:
    """The contenders' classes, by the names that their records will have."""
    known = known_for(spec)
    if isinstance(contenders, str):
        raise TypeError(f"contenders must be a list, got {contenders!r}")
    if contenders is None:
        contenders = [name for name in known if name not in ON_REQUEST]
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
    queued: bool,
) -> list[float]:
    """One contender's time for each batch, or if they are `queued`, their mean time."""
    training = mode == "step"
    contender.train(training)
    action = partial(one_step, contender, upstream) if training else contender
    inputs = [contender.prepare(sample) for sample in samples]
    with torch.set_grad_enabled(training):
        if queued:
            return [timed_back_to_back(action, inputs, upstream.device)]
        return [timed(partial(action, prepared), upstream.device) for prepared in inputs]


def _built_and_checked(
    spec: Workload, kinds: Kinds, sample: Sample
) -> tuple[dict[str, Contender], Tensor]:
    """The contenders that are installed, and the gradient of the output."""
    vectors, upstream = starting_point(spec, sample.rows.device)
    built = {}
    with torch.enable_grad():
        for name, kind in kinds.items():
            try:
                built[name] = kind(spec, vectors)
            except ImportError:
                continue
            gc.collect()  # A table that was only made to be frozen holds its memory until then.
            check_answer(name, built[name], sample, vectors, upstream)
    return built, upstream


def _turns(plan: Plan) -> list[_Turn]:
    turns = []
    for mode in _MODES:
        turns.append(_Turn(mode, queued=False, warms_up=True))
        turns += [_Turn(mode, queued=False)] * plan.rounds
        if plan.back_to_back:
            turns += [_Turn(mode, queued=True)] * plan.rounds
    return turns


def _alternate(
    spec: Workload, kinds: Kinds, samples: list[Sample], plan: Plan, progress: bool
) -> list[Record]:
    """Let these contenders, all alive at once, take turns."""
    built, upstream = _built_and_checked(spec, kinds, samples[0])
    times: dict[tuple[str, str, bool], list[float]] = {}
    shifts = itertools.count(1)
    for mode, queued, warms_up in tqdm(_turns(plan), spec.name, leave=False, disable=not progress):
        current = samples * QUEUED_PASSES if queued else samples
        if spec.new_ids:
            current = [_with_new_ids(sample, next(shifts)) for sample in current]
        for name, contender in built.items():
            if mode == "step" and not contender.trains:
                continue
            taken = _time_turn(contender, mode, current, upstream, queued)
            if not warms_up:
                times.setdefault((mode, name, queued), []).extend(taken)

    records = []
    for mode, (name, kind) in itertools.product(_MODES, kinds.items()):
        if mode == "step" and not kind.trains:
            continue
        record: Record = {"workload": spec.name, "mode": mode, "contender": name}
        record["status"] = "ok" if name in built else "absent"
        if name in built:
            record |= summary(times[mode, name, False])
            record |= back_to_back_summary(times.get((mode, name, True), []))
        records.append(record)
    return records


def planned_bytes(spec: Workload, kinds: Sequence[type[Contender]], plan: Plan) -> float:
    """The most device memory that timing these contenders by that plan can take."""
    passes = [QUEUED_PASSES if turn.queued else 1 for turn in _turns(plan) if turn.mode == "step"]
    batches = BATCHES * max(passes)
    lookups = BATCHES * sum(passes)
    groups = [[kind] for kind in kinds] if plan.one_at_a_time else [list(kinds)]
    return max(peak_bytes(spec, group, batches, lookups) for group in groups)


def plan_for(
    spec: Workload, kinds: Sequence[type[Contender]], device: torch.device, rounds: int
) -> Plan:
    """Contenders take turns, so that noise hits all alike, unless a GPU cannot hold them."""
    check.integer("rounds", rounds, 1)
    if device.type != "cuda" or not kinds:
        return Plan(rounds, back_to_back=False, one_at_a_time=False)
    plan = Plan(rounds, back_to_back=True, one_at_a_time=False)
    room = _USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return plan._replace(one_at_a_time=planned_bytes(spec, kinds, plan) > room)


def timings(
    spec: Workload, kinds: Kinds, device: torch.device, plan: Plan, progress: bool = False
) -> Iterator[list[Record]]:
    """The records as they arrive: all together, or one contender's at a time."""
    random = np.random.default_rng(0)
    samples = [spec._sample(random, device) for _ in range(BATCHES)]
    shape = dataclasses.asdict(spec)
    del shape["name"]
    shape["ids_per_batch"] = sum(len(sample.rows) for sample in samples) // BATCHES
    shape["distinct_per_batch"] = len(samples[0].batch.keys.unique())
    groups = [{name: kind} for name, kind in kinds.items()] if plan.one_at_a_time else [kinds]
    for group in groups:
        records = _alternate(spec, group, samples, plan, progress)
        context = environment(device)
        if plan.one_at_a_time:
            context["one_at_a_time"] = True
            # Tables are in reference cycles, and the next one needs blocks of other sizes.
            gc.collect()
            torch.cuda.empty_cache()
        yield [record | shape | context for record in records]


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

    Each step is waited for. On a GPU, `back_to_back_ms` is the time of one among many that are
    not, and contenders that would not fit in memory together are timed one after another.

    Args:
        workload: "small", "large", "ragged", another name in `embkit bench --help`, or your own.
        contenders: "embkit", "embkit-frozen", "fbgemm", "nn.EmbeddingBag", "torchrec-mch", or
            `Contender` classes.
            For "cvm" they are "embkit", "torch-batched", "torch-tuned" and "torch-per-slot".
            By default, all of those. On a GPU, there is also "embkit-graph".
        device: where to run; by default torch's default device.
        rounds: how many timed turns each contender has.
        progress: whether to show a progress bar.
        **changes: fields of the workload to replace, such as `dim=32`.
    """
    spec = resolve(workload, changes)
    where = check.resolve_device(device)
    kinds = kinds_of(spec, contenders)
    plan = plan_for(spec, list(kinds.values()), where, rounds)
    return [record for part in timings(spec, kinds, where, plan, progress) for record in part]
