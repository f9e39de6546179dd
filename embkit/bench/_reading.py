"""Timing the way from a file to a batch, on a generated log in Criteo's layout."""

import tempfile
from collections.abc import Callable
from functools import partial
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
    """A label, 13 counts and 26 hexadecimal ids a line, with some cells left empty."""
    random = np.random.default_rng(0)
    distinct = min(samples, 20_000)
    columns = [random.integers(2, size=distinct).astype(str)]
    for slot in range(39):
        ranks = zipf(random, 100_000, 1.05, distinct)
        if slot < 13:
            cells = ranks.astype(str)
            missing_rate = 0.25
        else:
            cells = np.char.mod("%08x", raw_ids(ranks, slot) % 2**32)
            missing_rate = 0.1
        columns.append(np.where(random.random(distinct) < missing_rate, "", cells))
    lines = "".join("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    path.write_text(lines * (samples // distinct))


def reading(rounds: int, samples: int = 1_000_000) -> list[Record]:
    """`read` beside Arrow's parser alone; and packing 2,048 shuffled samples beside their step."""
    cpu = torch.device("cpu")
    times: dict[tuple[str, str], list[float]] = {}

    def measure(mode: str, contender: str, action: Callable[[], Any]) -> None:
        times.setdefault((mode, contender), []).append(timed(action, cpu))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.tsv")
        _write_log(path, samples)
        no_header = pyarrow.csv.ReadOptions(autogenerate_column_names=True)
        tabs = pyarrow.csv.ParseOptions(delimiter="\t")
        for _ in range(rounds + 1):
            measure("parse", "embkit", lambda: read(path, format="criteo"))
            measure("parse", "pyarrow", lambda: pyarrow.csv.read_csv(path, no_header, tabs))
        data = read(path, format="criteo")
    bag = HashEmbeddingBag(data.slots, 16, device=cpu)
    optimizer = optim.RowwiseAdagrad(bag)
    batches: list[Any] = []

    def pack(chosen: torch.Tensor) -> None:
        batches.append(data._samples.pack(chosen))

    def step() -> None:
        out = bag(batches.pop().sparse)
        out.backward(out.detach())
        optimizer.step()

    for _ in range(rounds * BATCHES):
        chosen = torch.randint(len(data), (2048,), device=cpu)
        measure("pack", "embkit", partial(pack, chosen))
        measure("pack", "step on it", step)
    return [
        {"workload": "reading", "mode": mode, "contender": name, "status": "ok"}
        | summary(taken[1:])  # the first is the warm-up
        | environment(cpu)
        for (mode, name), taken in times.items()
    ]
