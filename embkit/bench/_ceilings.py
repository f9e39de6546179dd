"""What the machine's memory allows, and how near each workload comes to it."""

from functools import partial

import numpy as np
import torch

from embkit_kernels import backend_for

from .._storage.column import Column, zeros
from ._records import Record, environment
from ._run import BATCHES, summary, timed


def ceilings(device: torch.device, size: int = 1 << 28) -> list[Record]:
    """Copying that many bytes, and gathering random 64-byte rows from as many, by two routes."""
    source, target = (zeros(size // 4, torch.float32, device).fill_(1).view(-1, 16) for _ in "ab")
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
    draw = partial(torch.randint, len(source), (count,), dtype=torch.int32, device=device)
    return [
        {"workload": "ceiling", "mode": mode, "contender": name, "status": "ok", "bytes": moved}
        | summary([timed(partial(action, draw()), device) for _ in range(2 * BATCHES)])
        | environment(device)
        for (mode, name), (action, moved) in actions.items()
    ]


def ceiling_share(record: Record, limits: list[Record]) -> float:
    """The time that the least traffic would take at those ceilings, over the time taken.

    Ids, offsets, outputs and their gradients stream. Each distinct row is gathered once in a
    forward pass, and twice in a step. Finding it counts for nothing.
    """
    copy, gather = (
        max(r["bytes"] / r["median_ms"] for r in limits if r["mode"] == mode)
        for mode in ("copy", "gather")
    )
    passes = 2 if record["mode"] == "step" else 1
    row = 4 * record["dim"]
    bags = record["batch_size"] * record["slots"]
    ids = record["ids_per_batch"]
    streamed = 8 * bags + passes * bags * row + ids * (passes * row if record["cvm"] else 8)
    gathered = 0 if record["cvm"] else passes * record["distinct_per_batch"] * row
    return float(np.round((streamed / copy + gathered / gather) / record["median_ms"], 3))
