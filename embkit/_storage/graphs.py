"""Keeping an index safe from the CUDA graphs that have captured its steps.

A graph repeats its kernels with the addresses that they had, and the host hears nothing of it. So
every captured step starts with a test on the device, which decides the plan that its kernels get:

- If the table holds more keys than were reserved, no slot learns. Lookups still find their rows.
- If the table has changed under the graph, every slot is ignored, and no old address is followed.

The device counts those *lost* steps, and the next eager call reports them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import COLUMN, LEARNS, PLAN_WIDTH, TABLE_ID

_NO_LIMIT = 1 << 40


class Lease:
    """The device's side of the tests, for the graphs captured while the index stays as it is.

    Attributes:
        limits: for each field of a plan, the size of the table up to which that field holds.
        fallback: what each field is beyond that size.
        passes: for each field, the replays in which it held. COLUMN always does, so it counts all.
        kept: what these graphs touch even when they do nothing. It must never be freed.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.limits = torch.full((PLAN_WIDTH,), _NO_LIMIT, dtype=torch.int64, device=device)
            self.passes = torch.zeros_like(self.limits)
            self.fallback = torch.zeros_like(self.limits, dtype=torch.int32)
            self.fallback[TABLE_ID].fill_(-1)
        self.kept: list[Any] = []
        self.reserved = 0
        self.is_revoked = False

    def revoke(self) -> None:
        self.limits[TABLE_ID].fill_(-1)
        self.limits[LEARNS].fill_(-1)
        self.is_revoked = True

    def report(self) -> None:
        """Raise, once, if steps were lost. This stalls."""
        passes = self.passes.tolist()
        lost = passes[COLUMN] - passes[LEARNS]
        if not lost:
            return
        self.passes.zero_()
        if passes[TABLE_ID] < passes[COLUMN]:
            cause = (
                "after the capture, the table grew beyond its room or was erased from, loaded, "
                "moved or compacted. Call reserve() with room to spare, take an eager step"
            )
        else:
            cause = "the table had more keys than were reserved. Call reserve() with more"
        raise RuntimeError(
            f"{lost} replayed step{'s' * (lost > 1)} of a CUDA graph left the tables unchanged: "
            f"{cause}, and capture the step again"
        )


class CapturedStep(NamedTuple):
    """A step whose capture is under way."""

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
        watched: the leases that graphs count in. A graph's end cannot be seen, so none is dropped.
    """

    def __init__(self) -> None:
        self.reserved = 0
        self.step_ids = 0
        self.last_step_ids = 0
        self.lease: Lease | None = None
        self.watched: list[Lease] = []
        self.step: CapturedStep | None = None

    def renew(self, device: torch.device) -> None:
        """Let replays take steps, now that the index has room for `reserved` keys and a step."""
        self.lease = self.lease or Lease(device)
        if self.lease.reserved != self.reserved:
            self.lease.limits[LEARNS].fill_(self.reserved)
            self.lease.reserved = self.reserved

    def revoke(self) -> None:
        """Call this before replacing anything that a graph may point at."""
        if self.lease is not None:
            self.lease.revoke()
            self.lease = None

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
            self.revoke()
            raise RuntimeError(
                "a CUDA graph's capture ended before the table's step(), so its replays change "
                "nothing. Capture the lookup, backward() and step() together"
            )
        for lease in self.watched:
            lease.report()
