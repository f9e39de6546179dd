"""Memory as the process sees it: while a table grows, while ids drift, and from step to step."""

import gc
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embkit_kernels.workspace import Workspace

from .. import optim
from .._base import checks as check
from .._base.torch_internals import TorchDispatchMode
from .._distributed.launch import launch
from .._nn.embedding import HashEmbedding
from .._storage.eviction.lru import LRU
from ._contenders import Embkit
from ._records import Record, environment
from ._run import BATCHES, one_step, starting_point, summary, timed
from ._workloads import Workload, resolve


def _in_use(device: torch.device) -> np.ndarray:
    """Bytes now, and at their peak."""
    if device.type == "cuda":
        return np.array([torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()])
    status = Path("/proc/self/status").read_text()
    return np.array(
        [int(re.findall(rf"{name}:\s*(\d+)", status)[0]) << 10 for name in ("VmRSS", "VmHWM")]
    )


def _steps(kind: str, new: int, steps: int, old: int, **options: Any) -> Iterator[Any]:
    """Train on a window of ids that moves. Gives each step's table, time, and memory added."""
    device = check.resolve_device(kind)

    def run(count: int, options: Any) -> Iterator[Any]:
        def step(start: int) -> None:
            table(torch.arange(start, start + old + new, device=device)).sum().backward()
            optimizer.step()

        gc.collect()
        before = _in_use(device)[0]
        table = HashEmbedding(16, device=device, **options)
        optimizer = optim.RowwiseAdagrad(table)
        for number in range(count):
            yield table, timed(partial(step, number * new), device), _in_use(device) - before

    list(run(3, {"evict": LRU(9)}))  # loads the kernels
    return run(steps, options)


def _growth(kind: str, keys: int) -> Record:
    """The worst figures at any size from half that many keys up."""
    worst = np.zeros(3)
    times = []
    for table, taken, (now, peak) in _steps(kind, keys // 1000, 1000, 0):
        times.append(taken)
        if (held := table.num_keys()) >= keys // 2:
            error = abs(table.memory_report().total / now - 1)
            worst = np.maximum(worst, [now / held, peak / now, error])
    names = ("bytes_per_key", "peak_over_final", "report_error")
    return summary(times) | dict(zip(names, worst.round(3).tolist(), strict=True))


def _drift(kind: str, keys: int) -> Record:
    """The last tenth of a stream of 100 times `max_keys`, over its second tenth."""
    found = [
        (t, used[0]) for _, t, used in _steps(kind, keys // 20, 2000, keys // 20, evict=LRU(keys))
    ]
    (early_time, early_bytes), (late_time, late_bytes) = (
        np.mean(part, 0) for part in (found[200:400], found[-200:])
    )
    growth = {"time_growth": late_time / early_time, "memory_growth": late_bytes / early_bytes}
    return summary([t for t, _ in found]) | {name: round(float(x), 3) for name, x in growth.items()}


class _Allocated(TorchDispatchMode):
    """Adds up the tensors that operators make."""

    nbytes = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not any(out.alias_info for out in operator._schema.returns):
            outs = result if isinstance(result, tuple | list) else [result]
            self.nbytes += sum(out.nbytes for out in outs if isinstance(out, Tensor))
        return result


class _Unfused(Embkit):
    """Writes its gradients out, which is what most of the workspaces are for."""

    fused = False


class _NoReuse(_Unfused):
    """Throws its workspaces away after each step."""

    def step(self) -> None:
        super().step()
        store = self.bag._store
        store.index.scratch = Workspace(store.index.device)
        store.pending.regroup([group.table_ids for group in store.pending.groups], [])


def allocations(
    workload: str | Workload = "ragged",
    *,
    steps: int = 24,
    device: torch.device | str | None = None,
    **changes: Any,
) -> list[Record]:
    """Unfused steps with workspaces reused, as they always are, and with them thrown away.

    Each step's record has `step`, `reuse`, the `allocated_bytes` that it asked torch for, the
    `held_bytes` of workspaces after it, and its `ms` on a later visit to the same batch. The
    other arguments are as for `run`.
    """
    spec = resolve(workload, changes)
    where = check.resolve_device(device)
    vectors, upstream = starting_point(spec, where)
    random = np.random.default_rng(0)
    batches = [spec._sample(random, where).batch for _ in range(BATCHES)]
    contenders = {True: _Unfused(spec, vectors), False: _NoReuse(spec, vectors)}
    records: list[Record] = []
    for step in range(check.integer("steps", steps, 1)):
        for reuse, contender in contenders.items():
            with _Allocated() as allocated:
                one_step(contender, upstream, batches[step % BATCHES])
            held = contender.bag.memory_report()["workspaces"]
            sizes = {"allocated_bytes": allocated.nbytes, "held_bytes": held}
            records.append({"step": step + 1, "reuse": reuse} | sizes)
    # Counting slows every operator down, so time the same steps afterwards.
    for record in records:
        batch = batches[(record["step"] - 1) % BATCHES]
        record["ms"] = timed(partial(one_step, contenders[record["reuse"]], upstream, batch), where)
    return records


def memory(device: torch.device, keys: int = 20_000_000, **changes: Any) -> list[Record]:
    """Growth and drift each run in a new process, whose resident memory is measured."""
    found = {
        ("growth", "embkit"): launch(_growth, 1, device.type, keys, device=device.type)[0],
        ("drift", "embkit"): launch(_drift, 1, device.type, keys // 100, device=device.type)[0],
    }
    steps = allocations(steps=5 * BATCHES, device=device, **changes)[2 * BATCHES :]
    for name, own in (("embkit", steps[::2]), ("no reuse", steps[1::2])):
        sizes = {size: max(r[size] for r in own) for size in ("allocated_bytes", "held_bytes")}
        found["reuse", name] = summary([r["ms"] for r in own]) | sizes
    return [
        {"workload": "memory", "mode": mode, "contender": name, "status": "ok"}
        | figures
        | environment(device)
        for (mode, name), figures in found.items()
    ]
