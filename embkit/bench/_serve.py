"""Throughput and latency of frozen models under many threads, after djl-bench."""

import contextlib
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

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


def plan(gpus: int, threads: int | None, iterations: int) -> tuple[int, int]:
    """The threads and requests to use, both totals over that many GPUs, or over the CPU."""
    if threads is None and gpus <= 1:
        return 1, iterations
    if threads is None or threads <= 0:
        threads = gpus or len(cores())
    elif gpus and (even := max(gpus, threads - threads % gpus)) != threads:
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
    values = np.percentile(times, [50, 90, 99]) if len(times) else [None] * 3
    return {f"p{p}_ms": v and float(v) for p, v in zip((50, 90, 99), values, strict=True)}


def serve_on(
    devices: Sequence[torch.device],
    model: nn.Module,
    requests: Sequence[Batch],
    threads: int,
    iterations: int,
    warmup: int,
) -> Record:
    copies = []
    loads = []
    for device in devices:
        start = time.perf_counter()
        copies.append(freeze(model).to(device))
        loads.append(time.perf_counter() - start)
        with torch.no_grad():
            _request(copies[-1], requests[0], device)  # compiles kernels
    tickets = iter(range(iterations))
    stop = threading.Event()
    started = list[float]()
    ready = threading.Barrier(threads, lambda: started.append(time.perf_counter()))

    def work(thread: int) -> tuple[list[Any], list[Any], float]:
        copy = copies[thread % len(devices)]
        device = devices[thread % len(devices)]
        stream: Any = contextlib.nullcontext()
        if device.type == "cuda":
            stream = torch.cuda.stream(torch.cuda.Stream(device))
        try:
            with stream, torch.no_grad():
                warm = [_request(copy, requests[i % len(requests)], device) for i in range(warmup)]
                ready.wait()
                timed = []
                while not stop.is_set() and (ticket := next(tickets, None)) is not None:
                    request = requests[ticket % len(requests)]
                    timed.append([*_request(copy, request, device), request.sparse.batch_size])
            return warm, timed, time.perf_counter()
        except BaseException:
            stop.set()
            ready.abort()
            raise

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(work, thread) for thread in range(threads)]
                errors = [future.exception() for future in futures]
            finally:
                stop.set()
                ready.abort()
    finally:
        torch.set_num_threads(before)
    for error in errors:
        if error is not None and not isinstance(error, threading.BrokenBarrierError):
            failed = sum(each is not None for each in errors)
            raise RuntimeError(f"{failed} of {threads} threads failed: {error!r}") from error
    warm, timed, ends = zip(*(future.result() for future in futures), strict=True)
    seconds = max(ends) - started[0]

    def report(own: slice) -> Record:
        rows = np.array([row for part in timed[own] for row in part]).reshape(-1, 4)
        first = [sum(row) for part in warm[own] for row in part]
        return {
            "threads": len(timed[own]),
            "requests": len(rows),
            "requests_per_second": len(rows) / seconds,
            "samples_per_second": float(rows[:, 3].sum()) / seconds,
            "load_seconds": sum(loads[own]),
            "warmup_ms": [min(first), max(first)] if first else None,
            **_percentiles(rows[:, :3].sum(1)),
            "stages": {stage: _percentiles(rows[:, i]) for i, stage in enumerate(STAGES)},
        }

    by_device = [
        {"device": str(device)} | report(slice(i, None, len(devices)))
        for i, device in enumerate(devices)
    ]
    return environment(devices[0]) | report(slice(None)) | {"devices": by_device}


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
    counts = plan(gpus, threads, check.integer("iterations", iterations, 1))
    chosen = [torch.device("cuda", i) for i in range(gpus)] or [torch.device("cpu")]
    return serve_on(chosen, model, requests, *counts, check.integer("warmup", warmup))


def lines(report: Record) -> list[str]:
    def row(name: str, part: Record, front: str = "") -> str:
        times = (part[f"p{p}_ms"] for p in (50, 90, 99))
        return f"{name:<17}{front:>58}" + "".join(f"{t or float('nan'):>9.3f}" for t in times)

    def whole(name: str, part: Record) -> str:
        warm = "-" if part["warmup_ms"] is None else "{:.2f}-{:.2f}".format(*part["warmup_ms"])
        front = f"{part['threads']:>7}{part['requests']:>10}{part['load_seconds']:>8.2f}{warm:>13}"
        return row(
            name,
            part,
            f"{front}{part['requests_per_second']:>9.1f}{part['samples_per_second']:>11,.0f}",
        )

    heading = (
        "threads  requests  load s   warm-up ms    req/s  samples/s   P50 ms   P90 ms   P99 ms"
    )
    return [
        " " * 17 + heading,
        whole("all", report),
        *(row(f"  {stage}", part) for stage, part in report["stages"].items()),
        *(whole(part["device"], part) for part in report["devices"]),
    ]
