"""What one optimiser keeps in one store."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from embkit_kernels.capture import refuse_lasting_memory

from .column import Column


class Clock:
    """A step count and a learning rate on the device, where a CUDA graph's replays can see them."""

    def __init__(self, device: torch.device, steps: int) -> None:
        refuse_lasting_memory(device)
        with torch.inference_mode(False):
            # float64 counts exactly, and Adam's corrections need its precision.
            self.steps = torch.full((), steps, dtype=torch.float64, device=device)
            self.lr = torch.zeros_like(self.steps)


class OptimizerState:
    """Its columns and its step count.

    Attributes:
        clock: where a capturable optimiser counts. Any other counts on the host.
        stores: all that the optimiser steps.
        is_lazy: whether a step moves only the rows that have a gradient.
    """

    is_lazy = True

    def __init__(
        self,
        table_ids: frozenset[int],
        columns: dict[str, Column],
        clock: Clock | None,
        stores: Iterable[Any],
    ) -> None:
        self.table_ids = table_ids
        self.columns = columns
        self.clock = clock
        self.stores = weakref.WeakSet(stores)
        self._steps = 0

    @property
    def steps(self) -> int:
        """How many have been taken. With a clock, this stalls a GPU."""
        return int(self.steps_for_kernel)

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps = steps
        if self.clock is not None:
            self.clock.steps.fill_(steps)

    @property
    def steps_for_kernel(self) -> Tensor | int:
        """The same, with no stall."""
        return self._steps if self.clock is None else self.clock.steps

    def count_step(self, is_taken: Tensor | bool) -> None:
        if self.clock is None:
            self._steps += 1
        else:
            self.clock.steps.add_(is_taken)
