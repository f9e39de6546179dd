"""Keeping an index safe from the CUDA graphs that have captured its steps.

A graph repeats its kernels with the addresses that they had, and the host hears nothing of it. So
every captured step starts with a test on the device, which decides the plan that its kernels get:

- If the table holds more keys than were reserved, no slot learns. Lookups still find their rows.
- If the table has changed under the graph, every slot is ignored, and no old address is followed.

The device counts those *lost* steps, and the next eager call reports them.

A lookup that does not learn has a simpler test: once the table's memory has moved, it reads zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import COLUMN, LEARNS, PLAN_WIDTH, TABLE_ID

_NO_LIMIT = 1 << 40
_TABLE_CHANGED = "the table grew beyond its room or was erased from, loaded, moved or compacted"


class Lease:
    """The device's side of the test, for the steps captured while the index stays as it is.

    One comparison of the table's size with `limits` settles every field of a plan.

    Attributes:
        limits: for each field of a plan, the size of the table up to which that field holds.
        fallback: what each field is beyond that size.
        passes: for each field, the replays in which it held.
        kept: what these graphs touch even when they do nothing. It must never be freed.
        columns: what they touch until they are revoked, even if the optimiser is dropped before.
        most_step_ids: the ids in the largest of their steps.
        revoked_because: None while the graphs may still run.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.limits = torch.full((PLAN_WIDTH,), _NO_LIMIT, dtype=torch.int64, device=device)
            self.passes = torch.zeros_like(self.limits)
            self.fallback = torch.zeros_like(self.limits, dtype=torch.int32)
            self.fallback[TABLE_ID].fill_(-1)
        self.kept: list[Any] = []
        self.columns: list[Any] = []
        self.reserved = 0
        self.most_step_ids = 0
        self.revoked_because: str | None = None

    @property
    def is_revoked(self) -> bool:
        return self.revoked_because is not None

    def revoke(self, cause: str) -> None:
        self.limits[TABLE_ID].fill_(-1)
        self.limits[LEARNS].fill_(-1)
        self.columns.clear()
        self.revoked_because = cause

    def report(self) -> None:
        """Raise, once, if steps were lost. This stalls."""
        passes = self.passes.tolist()
        replays = passes[COLUMN]  # That field has no limit.
        lost = replays - passes[LEARNS]
        if not lost:
            return
        self.passes.zero_()
        if passes[TABLE_ID] < replays:
            # One optimiser's tables count together, so it may be another that changed.
            change = self.revoked_because or _TABLE_CHANGED
            cause = f"after the capture, {change}. Call reserve() with room to spare, take a step"
        else:
            cause = "the table had more keys than were reserved. Call reserve() with more"
        raise RuntimeError(
            f"{lost} replayed step{'s' * (lost > 1)} of a CUDA graph left the tables unchanged: "
            f"{cause}, and capture the step again"
        )


class ReadLease:
    """The same for captured lookups that do not learn.

    Attributes:
        revoked, lost: on the device, whether the table's memory has moved, and the replays since.
        plans: those that the graphs read. They must never be freed.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.revoked = torch.zeros((), dtype=torch.bool, device=device)
            self.lost = torch.zeros((), dtype=torch.int64, device=device)
        self.plans: list[Tensor] = []

    def gated(self, plan: Tensor) -> Tensor:
        """A plan for finding rows, in which every table id turns to -1 when this is revoked."""
        self.plans.append(plan)
        self.lost.add_(self.revoked)
        return plan.masked_fill(self.revoked, -1)

    def report(self) -> None:
        if lost := int(self.lost):
            self.lost.zero_()
            raise RuntimeError(
                f"{lost} replayed lookup{'s' * (lost > 1)} of a CUDA graph found no keys: after "
                "the capture, the table grew, or was moved or compacted. Capture again, "
                "or capture a frozen copy, which never changes"
            )


class CapturedStep(NamedTuple):
    """A step whose capture is under way."""

    capture_id: int
    passed: Tensor  # bool: the test's result, for each field of a plan.
    fallback: Tensor
    discard: Callable[[], None]  # Forgets its gradients, which were never really worked out.


class Graphs:
    """What an index knows of graphs.

    Attributes:
        reserved: a replay takes its step if the table starts it with at most this many keys.
        step_ids: the ids in training lookups since the last step, each of which may be a new key.
        last_step_ids: the same for the step before.
        lease: for the next capture, if the index is ready for one.
        read_lease: on a GPU, for the next captured lookup that does not learn.
        watched: the leases that graphs count in. A graph's end cannot be seen, so none is dropped.
    """

    def __init__(self) -> None:
        self.reserved = 0
        self.step_ids = 0
        self.last_step_ids = 0
        self.lease: Lease | None = None
        self.read_lease: ReadLease | None = None
        self.watched: list[Lease | ReadLease] = []
        self.step: CapturedStep | None = None

    def renew(self, device: torch.device) -> None:
        """Let replays take steps, now that the index has room for `reserved` keys and a step."""
        self.lease = self.lease or Lease(device)
        if self.lease.reserved != self.reserved:
            self.lease.limits[LEARNS].fill_(self.reserved)
            self.lease.reserved = self.reserved

    def revoke(self, cause: str = _TABLE_CHANGED) -> None:
        """End the captured steps. Call this before changing anything that they rely on."""
        if self.lease is not None:
            self.lease.revoke(cause)
            self.lease = None

    def memory_moves(self, device: torch.device) -> None:
        """End every graph. Call this before replacing the index or a column that lookups read."""
        self.revoke()
        reading = self.read_lease
        if reading is not None:
            if reading.plans:
                reading.revoked.fill_(True)
                self.watched.append(reading)
            elif reading.revoked.device == device:
                return
        self.read_lease = ReadLease(device) if device.type == "cuda" else None

    def gated(self, plan: Tensor) -> Tensor:
        """During a capture, the plan that obeys this step's test."""
        if self.step is None:
            raise RuntimeError(
                "a CUDA graph can insert keys or send gradients only in a whole step: lookup, "
                "backward() and step(), with an optimiser that has capturable=True"
            )
        return torch.where(self.step.passed, plan, self.step.fallback)

    def abandon_step(self) -> None:
        if self.step is not None:
            self.step.discard()
            self.step = None

    def report(self) -> None:
        """At an eager call: raise, once, if a capture or some replays went wrong."""
        if self.step is not None:
            self.abandon_step()
            self.revoke("the table was used before the step was whole")
            raise RuntimeError(
                "a CUDA graph's capture ended before the table's step(), so its replays change "
                "nothing. Capture the lookup, backward() and step() together"
            )
        for lease in self.watched:
            lease.report()
