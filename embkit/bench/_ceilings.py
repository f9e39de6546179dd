"""What the machine's memory allows, and how near each workload comes to it."""

from functools import partial

import numpy as np
import torch

from embkit_kernels import backend_for

from .._storage.column import Column, zeros
from ._records import Record, environment
from ._run import BATCHES, summary, timed

COPY_BYTES = 1 << 28


def ceilings(device: torch.device, size: int = COPY_BYTES) -> list[Record]:
    """Copying that many bytes, and gathering random 64-byte rows from as many, by two routes."""
    # Filled, so that every page exists before the timing.
    source = zeros(size // 4, torch.float32, device).fill_(1).view(-1, 16)
    target = zeros(size // 4, torch.float32, device).fill_(1).view(-1, 16)
    count = len(source) // (4 if device.type == "cuda" else 64)
    kernels = backend_for(device)
    out = target[:count]
    blocks = Column.over(source).blocks
    actions = {
        ("copy", "torch"): (lambda _: target.copy_(source), 2 * size),
        ("gather", "torch"): (
            lambda rows: torch.index_select(source, 0, rows, out=out),
            out.nbytes,
        ),
        ("gather", "embkit"): (lambda rows: kernels.read_rows(blocks, rows, out), out.nbytes),
    }
    records = []
    for (mode, name), (action, moved) in actions.items():
        times = []
        for _ in range(2 * BATCHES):
            rows = torch.randint(len(source), (count,), dtype=torch.int32, device=device)
            times.append(timed(partial(action, rows), device))
        labels = {"workload": "ceiling", "mode": mode, "contender": name, "status": "ok"}
        records.append(labels | {"bytes": moved} | summary(times) | environment(device))
    return records


def _bytes_per_ms(limits: list[Record], mode: str) -> float:
    return max(limit["bytes"] / limit["median_ms"] for limit in limits if limit["mode"] == mode)


def ceiling_share(record: Record, limits: list[Record]) -> float:
    """The time that the least traffic would take at those ceilings, over the time taken.

    Ids, offsets, outputs and their gradients stream. Each distinct row is gathered once in a
    forward pass, and twice in a step. Finding it counts for nothing.
    """
    passes = 2 if record["mode"] == "step" else 1
    row_bytes = 4 * record["dim"]
    bags = record["batch_size"] * record["slots"]
    streamed = 8 * bags + passes * bags * row_bytes  # offsets, outputs and their gradients
    if record["cvm"]:  # there is no table: each id's row is an input
        streamed += record["ids_per_batch"] * passes * row_bytes
        gathered = 0
    else:
        streamed += record["ids_per_batch"] * 8
        gathered = passes * record["distinct_per_batch"] * row_bytes
    least_ms = streamed / _bytes_per_ms(limits, "copy") + gathered / _bytes_per_ms(limits, "gather")
    return float(np.round(least_ms / record["median_ms"], 3))
