"""Throughput and latency of frozen models under many threads, after djl-bench."""

import contextlib
import gc
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .._base import checks as check
from .._base.batch import Batch, SparseBatch
from .._base.zipf import raw_ids, zipf
from .._distributed.launch import cores
from .._frozen.freeze import freeze
from ._records import Record, environment

STAGES = ("pre-processing", "inference", "post-processing")
_PERCENTILES = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99}


class _ThreadLog(NamedTuple):
    """What one thread served. A request's times are the milliseconds of each stage."""

    warmup_times: list[list[float]]
    times: list[list[float]]
    samples: int
    finished_at: float


def plan(gpus: int, threads: int | None, iterations: int) -> tuple[int, int]:
    """The threads and requests to use, both totals over that many GPUs, or over the CPU."""
    if threads is None and gpus <= 1:
        return 1, iterations
    if threads is None or threads <= 0:
        threads = gpus or len(cores())
    elif gpus and threads % gpus:
        even = max(gpus, threads - threads % gpus)
        warnings.warn(f"{gpus} GPUs need equal threads: using {even}, not {threads}", stacklevel=3)
        threads = even
    if iterations < 10 * threads:
        message = f"{threads} threads need {10 * threads} iterations: using that, not {iterations}"
        warnings.warn(message, stacklevel=3)
    return threads, max(iterations, 10 * threads)


def requests_for(model: Any, batch_size: int, hit_rate: float, count: int = 64) -> list[Batch]:
    """Requests of one id a slot: stored keys by a Zipf law of exponent 1.05, or else unknown."""
    random = np.random.default_rng(0)
    slots = {}
    for number, slot in enumerate(model.bag.slots):
        stored = model.bag.table(slot).keys().cpu().numpy()
        size = count * batch_size
        keys = raw_ids(random.integers(1 << 40, 1 << 41, size), number)
        if len(stored):
            known = random.permutation(stored)[zipf(random, len(stored), 1.05, size)]
            keys = np.where(random.random(size) < hit_rate, known, keys)
        slots[slot] = torch.from_numpy(keys).view(count, batch_size)
    dense = torch.from_numpy(random.standard_normal((count, batch_size, model.num_dense), "f"))
    return [
        Batch(
            SparseBatch.from_tensors({slot: keys[i] for slot, keys in slots.items()}),
            dense[i] if model.num_dense else None,
        )
        for i in range(count)
    ]


def _request(model: nn.Module, batch: Batch, device: torch.device) -> list[float]:
    """The milliseconds of each stage."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter() * 1e3

    start = now()
    moved = batch.to(device)
    arrived = now()
    logits = model(moved)
    computed = now()
    logits.sigmoid().cpu()
    return [arrived - start, computed - arrived, now() - computed]


def _percentiles(times: Any) -> Record:
    if len(times) == 0:
        return dict.fromkeys(_PERCENTILES)
    return {name: float(np.percentile(times, level)) for name, level in _PERCENTILES.items()}


def _report(logs: Sequence[_ThreadLog], seconds: float, load_seconds: float) -> Record:
    """The figures of some threads, which served for that many seconds."""
    times = np.array([stages for log in logs for stages in log.times]).reshape(-1, len(STAGES))
    warmups = [sum(stages) for log in logs for stages in log.warmup_times]
    return {
        "threads": len(logs),
        "requests": len(times),
        "requests_per_second": len(times) / seconds,
        "samples_per_second": sum(log.samples for log in logs) / seconds,
        "load_seconds": load_seconds,
        "warmup_ms": [min(warmups), max(warmups)] if warmups else None,
        **_percentiles(times.sum(1)),
        "stages": {stage: _percentiles(times[:, i]) for i, stage in enumerate(STAGES)},
    }


def _run_threads(
    work: Callable[[int], _ThreadLog], threads: int, stop_all: Callable[[], None]
) -> list[_ThreadLog]:
    """Run `work` in that many threads of one core each. If any fails, raise RuntimeError."""
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(work, thread) for thread in range(threads)]
                errors = [future.exception() for future in futures]
            finally:
                stop_all()  # or, after an interrupt, the pool would wait for every request
    finally:
        torch.set_num_threads(torch_threads)
    for error in errors:
        # A broken barrier only means that another thread failed first.
        if error is not None and not isinstance(error, threading.BrokenBarrierError):
            failed = sum(each is not None for each in errors)
            raise RuntimeError(f"{failed} of {threads} threads failed: {error!r}") from error
    return [future.result() for future in futures]


def serve_on(
    devices: Sequence[torch.device],
    model: nn.Module,
    requests: Sequence[Batch],
    threads: int,
    iterations: int,
    warmup: int,
) -> Record:
    """`serve`, once the devices and counts are settled. Threads take the devices in turn."""
    copies = []
    load_seconds = []
    for device in devices:
        start = time.perf_counter()
        copies.append(freeze(model).to(device))
        load_seconds.append(time.perf_counter() - start)
        with torch.no_grad():
            _request(copies[-1], requests[0], device)  # compiles kernels
    # Importing and compiling leave a full collection due, which would stall a timed request.
    gc.collect()

    tickets = iter(range(iterations))  # shared, so a faster thread serves more
    stop = threading.Event()
    started_at: list[float] = []
    warmed_up = threading.Barrier(threads, lambda: started_at.append(time.perf_counter()))

    def stop_all() -> None:
        stop.set()
        warmed_up.abort()

    def work(thread: int) -> _ThreadLog:
        copy = copies[thread % len(devices)]
        device = devices[thread % len(devices)]
        stream: Any = contextlib.nullcontext()
        if device.type == "cuda":
            stream = torch.cuda.stream(torch.cuda.Stream(device))
        try:
            with stream, torch.no_grad():
                warmup_times = [
                    _request(copy, requests[i % len(requests)], device) for i in range(warmup)
                ]
                warmed_up.wait()
                times = []
                samples = 0
                for ticket in tickets:
                    if stop.is_set():
                        break
                    request = requests[ticket % len(requests)]
                    times.append(_request(copy, request, device))
                    samples += request.sparse.batch_size
            return _ThreadLog(warmup_times, times, samples, time.perf_counter())
        except BaseException:
            stop_all()
            raise

    logs = _run_threads(work, threads, stop_all)
    seconds = max(log.finished_at for log in logs) - started_at[0]
    by_device = [
        {"device": str(device)} | _report(logs[i :: len(devices)], seconds, load_seconds[i])
        for i, device in enumerate(devices)
    ]
    overall = _report(logs, seconds, sum(load_seconds))
    return environment(devices[0]) | overall | {"devices": by_device}


def serve(
    model: nn.Module,
    requests: Sequence[Batch],
    *,
    devices: int = -1,
    threads: int | None = None,
    iterations: int = 500,
    warmup: int = 2,
) -> Record:
    """Serve requests from one frozen copy of a model a device, and report on it.

    Threads draw from one countdown, so a faster device serves more. Each uses one core. If one
    fails, all stop and this raises RuntimeError.

    Args:
        model: any module with tables, for which `model(batch)` gives logits.
        requests: host batches, used in rotation.
        devices: the most GPUs to use; negative for all. With none, the CPU is one device.
        threads: the total over all devices, rounded to a multiple of the GPUs. By default one a
            device; 0 is one a GPU, or one a CPU core.
        iterations: the total of timed requests; with `threads`, at least ten a thread.
        warmup: untimed requests a thread, after the one a device that compiles kernels.

    Returns:
        `requests_per_second`, `samples_per_second`, `load_seconds`, `warmup_ms`, `p50_ms`,
        `p90_ms`, `p99_ms` and the percentiles of `stages`; and under `devices`, the same for each.
    """
    if not isinstance(requests, Sequence) or {type(each) for each in requests} != {Batch}:
        raise TypeError(f"requests must be a list of Batch, got {check.describe(requests)}")
    present = torch.cuda.device_count()
    wanted = check.integer("devices", devices, -np.inf)
    if wanted > max(present, 1):
        warnings.warn(f"devices is {wanted}, but there are {present} GPUs", stacklevel=2)
    gpus = present if wanted < 0 else min(wanted, present)
    if threads is not None:
        check.integer("threads", threads, -np.inf, 4096)
    threads, iterations = plan(gpus, threads, check.integer("iterations", iterations, 1))
    chosen = [torch.device("cuda", i) for i in range(gpus)] or [torch.device("cpu")]
    return serve_on(chosen, model, requests, threads, iterations, check.integer("warmup", warmup))


def lines(report: Record) -> list[str]:
    """A report as a table: all threads, then each stage, then each device."""

    def row(name: str, part: Record, throughput: str = "") -> str:
        latencies = "".join(f"{part[key] or float('nan'):>9.3f}" for key in _PERCENTILES)
        return f"{name:<17}{throughput:>58}{latencies}"

    def full_row(name: str, part: Record) -> str:
        warmup = "-" if part["warmup_ms"] is None else "{:.2f}-{:.2f}".format(*part["warmup_ms"])
        throughput = (
            f"{part['threads']:>7}{part['requests']:>10}{part['load_seconds']:>8.2f}{warmup:>13}"
            f"{part['requests_per_second']:>9.1f}{part['samples_per_second']:>11,.0f}"
        )
        return row(name, part, throughput)

    heading = (
        "threads  requests  load s   warm-up ms    req/s  samples/s   P50 ms   P90 ms   P99 ms"
    )
    return [
        " " * 17 + heading,
        full_row("all", report),
        *(row(f"  {stage}", part) for stage, part in report["stages"].items()),
        *(full_row(part["device"], part) for part in report["devices"]),
    ]
