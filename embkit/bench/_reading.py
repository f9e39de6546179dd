"""Timing the way from a file to a batch, on a generated log in Criteo's layout."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.csv
import torch

from .. import optim
from .._base.zipf import raw_ids, zipf
from .._data.reading import read
from .._nn.bag import HashEmbeddingBag
from ._records import Record, environment
from ._run import BATCHES, summary, timed


def _write_log(path: Path, samples: int) -> None:
    random = np.random.default_rng(0)
    distinct = min(samples, 20_000)
    columns = [random.integers(2, size=distinct).astype(str)]
    for slot in range(39):
        ranks = zipf(random, 100_000, 1.05, distinct)
        cells = (
            ranks.astype(str) if slot < 13 else np.char.mod("%08x", raw_ids(ranks, slot) % 2**32)
        )
        columns.append(np.where(random.random(distinct) < (0.25 if slot < 13 else 0.1), "", cells))
    lines = "".join("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    path.write_text(lines * (samples // distinct))


def reading(rounds: int, samples: int = 1_000_000) -> list[Record]:
    """`read` beside Arrow's parser alone; and packing 2,048 shuffled samples beside their step."""
    cpu = torch.device("cpu")
    times = dict[tuple[str, str], list[float]]()

    def take(mode: str, contender: str, action: Callable[[], Any]) -> None:
        times.setdefault((mode, contender), []).append(timed(action, cpu))

    with tempfile.TemporaryDirectory() as folder:
        _write_log(path := Path(folder, "log.tsv"), samples)
        options = (
            pyarrow.csv.ReadOptions(autogenerate_column_names=True),
            pyarrow.csv.ParseOptions(delimiter="\t"),
        )
        for _ in range(rounds + 1):
            take("parse", "embkit", lambda: read(path, format="criteo"))
            take("parse", "pyarrow", lambda: pyarrow.csv.read_csv(path, *options))
        data = read(path, format="criteo")
    bag = HashEmbeddingBag(data.slots, 16, device=cpu)
    optimizer = optim.RowwiseAdagrad(bag)
    batches = list[Any]()

    def step() -> None:
        out = bag(batches.pop().sparse)
        out.backward(out.detach())
        optimizer.step()

    for _ in range(rounds * BATCHES):
        chosen = torch.randint(len(data), (2048,), device=cpu)
        take("pack", "embkit", lambda: batches.append(data._samples.pack(chosen)))  # noqa: B023
        take("pack", "step on it", step)
    return [
        {"workload": "reading", "mode": mode, "contender": name, "status": "ok"}
        | summary(taken[1:])
        | environment(cpu)
        for (mode, name), taken in times.items()
    ]
