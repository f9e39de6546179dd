"""Keeping a frozen table fresh: `refresh` and `load_frozen` beside `freeze`, and lookups after."""

import dataclasses
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._base.zipf import raw_ids, zipf
from .._checkpoint.mapping import load_frozen, save_frozen
from .._checkpoint.refreshing import refresh
from .._checkpoint.saving import save, save_delta
from .._frozen.freeze import freeze
from .._nn.bag import HashEmbeddingBag
from ._records import Record, environment
from ._run import BATCHES, summary, timed
from ._workloads import Workload

ONE_TABLE = Workload("refresh", batch_size=26 * 2048, slots=1, ids_per_slot=10_000_000)
MANY_TABLES = Workload("refresh-26", ids_per_slot=10_000_000 // 26)
DELTA_ROWS = 1000
REFRESHES = 100
LATER_DELTA_ROWS = 10_000


class _Trainer:
    """A table whose changes are three fifths to existing rows, a fifth new and a fifth erased."""

    def __init__(self, spec: Workload, device: torch.device) -> None:
        self._spec = spec
        self._random = np.random.default_rng(0)
        self._next_row = spec.ids_per_slot
        self.bag = HashEmbeddingBag(spec.slot_names, spec.dim, seed=0, device=device)
        for slot in range(spec.slots):
            self._write(slot, np.arange(spec.ids_per_slot))

    def _keys(self, slot: int, rows: np.ndarray) -> tuple[Any, torch.Tensor]:
        keys = torch.from_numpy(raw_ids(rows, slot)).to(self.bag.device)
        return self.bag.table(self._spec.slot_names[slot]), keys

    def _write(self, slot: int, rows: np.ndarray) -> None:
        table, keys = self._keys(slot, rows)
        table.set(keys, torch.rand(len(keys), self._spec.dim, device=keys.device))

    def change(self, rows: int) -> None:
        spec = self._spec
        random = self._random
        fifth = max(1, round(rows / 5 / spec.slots))
        for slot in range(spec.slots):
            # Training changes the keys that lookups ask for most, so those come from the patch.
            drawn = zipf(random, spec.ids_per_slot, spec.skew, 30 * fifth)
            changed = np.array([*dict.fromkeys(drawn)][: 3 * fifth])
            self._write(slot, np.concatenate([changed, self._next_row + np.arange(fifth)]))
            table, erased = self._keys(slot, random.integers(spec.ids_per_slot, size=fifth))
            table.erase(erased)
        self._next_row += fifth


class _Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.times: dict[tuple[str, str], list[float]] = defaultdict(list)

    def __call__(self, mode: str, contender: str, action: Callable[[], Any]) -> Any:
        results = []
        self.times[mode, contender].append(timed(lambda: results.append(action()), self.device))
        return results[0]


def _time_lookups(spec: Workload, copies: dict[str, Any], rounds: int, timer: _Timer) -> None:
    random = np.random.default_rng(1)
    for mode, skew in [("skewed", spec.skew), ("uniform", 0)]:
        drawn = dataclasses.replace(spec, skew=skew)
        batches = [drawn._sample(random, timer.device).batch for _ in range(BATCHES)]
        for (name, frozen), batch in itertools.product(copies.items(), batches):
            if not torch.equal(frozen(batch), copies["embkit"](batch)):
                raise RuntimeError(f"the {name} table does not answer as a fresh freeze does")
        for _, (name, frozen), batch in itertools.product(range(rounds), copies.items(), batches):
            timer(mode, name, partial(frozen, batch))


def _is_patched(frozen: Any) -> bool:
    return frozen._store.raw.patch is not None


def refreshing(spec: Workload, device: torch.device, rounds: int) -> list[Record]:
    """The contender `embkit` is a fresh `freeze`. Files are in the system's cache."""
    timer = _Timer(device)
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name, "checkpoint"), Path(name, "frozen")
        trainer = _Trainer(spec, device)
        save(folder, trainer.bag)
        served = freeze(trainer.bag)
        for _ in range(REFRESHES):
            trainer.change(DELTA_ROWS)
            timer("update", "save_delta", partial(save_delta, folder, trainer.bag))
            served = timer("update", "refresh", partial(refresh, served, folder))
        for _ in range(3):
            fresh = timer("update", "embkit", partial(freeze, trainer.bag))
        save_frozen(file, fresh)
        for _ in range(rounds):
            mapped = timer("update", "load_frozen", partial(load_frozen, file, fresh))
            timer("update", "verify", partial(load_frozen, file, fresh, verify=True))
        copies = {"embkit": fresh, "refresh": served, "load_frozen": mapped}
        _time_lookups(spec, copies, rounds, timer)
        held = {name: sum(each.nbytes for each in copy.buffers()) for name, copy in copies.items()}

        # Go on with larger deltas, until a refresh folds the changes in.
        later = timer.times["update", "later"]
        while True:
            trainer.change(LATER_DELTA_ROWS)
            save_delta(folder, trainer.bag)
            served = timer("update", "later", partial(refresh, served, folder))
            if not _is_patched(served):
                timer.times["update", "folding"] = [later.pop()]
                break
    return [
        {
            "workload": spec.name,
            "mode": mode,
            "contender": name,
            "status": "ok",
            "calls": len(times),
        }
        | summary(times)
        | ({"held_bytes": held[name]} if mode == "update" and name in held else {})
        | environment(device)
        for (mode, name), times in timer.times.items()
        if times
    ]
