"""Finds what a GPU would punish and the interpreter forgives: stray addresses and races.

Every access of a launch is logged with its program, its lane, and the barriers passed so far.
Programs run in a shuffled order.
"""

import contextlib
import functools
import itertools
import json
import random
import weakref

import numpy as np
import pytest
import torch

from embkit._storage.column import Column
from embkit_kernels import layout
from tests.kernels.tour import VISITS, around_launches

LOAD, STORE, ATOMIC = range(3)


class TraceError(AssertionError):
    pass


class _Launch:
    def __init__(self, name, tensors):
        spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors)
        self.name, self.log, self.program, self.phase = name, [], 0, 0
        self.starts = np.array([0] + [start for start, _ in spans])
        self.ends = np.maximum.accumulate([0] + [end for _, end in spans])

    def access(self, kind, pointers, mask=None):
        lanes = np.flatnonzero(
            np.broadcast_to(True if mask is None else mask.data, pointers.data.shape)
        )
        addresses = pointers.data.ravel()[lanes].astype(np.int64)
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        ends = self.ends[np.searchsorted(self.starts, addresses, side="right") - 1]
        if ((addresses < 0) | (addresses + size > ends)).any():
            raise TraceError(f"{self.name} reaches outside its tensors")
        self.log.append(
            np.stack(np.broadcast_arrays(addresses, self.program, self.phase, lanes, kind), 1)
        )

    def check_races(self):
        log = np.concatenate(self.log or [np.empty((0, 5), np.int64)])
        _, by_address = np.unique(log[:, 0], return_inverse=True)
        _, by_phase = np.unique(by_address * (self.phase + 1) + log[:, 2], return_inverse=True)
        for group, toucher, what in [(by_address, 1, "program"), (by_phase, 3, "lane")]:
            stored = log[:, 4] == STORE
            writer = np.full(len(log), -1)
            writer[group[stored]] = log[stored, toucher]
            if ((writer[group] >= 0) & (writer[group] != log[:, toucher])).any():
                raise TraceError(f"{self.name} has a race: one {what} stores what another touches")


@contextlib.contextmanager
def traced():
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    columns, running, order, rng = weakref.WeakSet(), [], {}, random.Random(0)
    matrices = []

    def launch(run, kernel, arguments, options):
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        tables = {tensor.data_ptr() for tensor in tensors}
        slabs = [s for c in columns if c.blocks.addresses.data_ptr() in tables for s in c.slabs]
        slabs += [matrix for table, matrix in matrices if table.data_ptr() in tables]
        running[:] = [_Launch(kernel.__name__, tensors + slabs)]
        run()
        running[0].check_races()

    def blocks_of(matrix):
        blocks = layout.blocks_of(matrix)
        matrices.append((blocks.addresses, matrix))
        return blocks

    def set_grid_dim(builder, *grid):
        places = list(itertools.product(*map(range, grid)))
        order.update(zip(places, rng.sample(places, len(places)), strict=True))
        builder.grid_dim = grid

    def set_grid_idx(builder, *place):
        running[0].program += 1
        builder.grid_idx = order[place]

    def barrier(builder):
        running[0].phase += 1

    def masked_load(builder, pointers, mask, other, *_):
        # The interpreter itself drops a single `other` that is zero.
        if other is None and mask.data.size > 1 and not mask.data.all():
            raise TraceError(f"{running[0].name} has a masked load without `other`")
        running[0].access(LOAD, pointers, mask)

    with pytest.MonkeyPatch.context() as patch, around_launches(launch):

        def before(owner, name, hook):
            original = getattr(owner, name)

            def hooked(*arguments, **options):
                hook(*arguments)
                return original(*arguments, **options)

            patch.setattr(owner, name, hooked)

        patch.setattr("embkit._storage.column.blocks_of", blocks_of)
        patch.setattr("embkit_kernels.gpu.gradients.blocks_of", blocks_of)
        before(Column, "_adopt", lambda column, _: columns.add(column))
        before(Builder, "create_masked_load", masked_load)
        before(
            Builder, "create_masked_store", lambda b, p, v, m, *_: running[0].access(STORE, p, m)
        )
        before(Builder, "create_atomic_cas", lambda b, p, *_: running[0].access(ATOMIC, p))
        before(
            Builder, "create_atomic_rmw", lambda b, o, p, v, m, *_: running[0].access(ATOMIC, p, m)
        )
        before(Builder, "create_barrier", barrier)
        patch.setattr(Builder, "set_grid_dim", set_grid_dim)
        patch.setattr(Builder, "set_grid_idx", set_grid_idx)
        yield


@functools.cache
def traced_launches(stop):
    """Trace one stop of the tour, and describe its distinct launches for the compiler."""
    distinct = {}

    def record(run, kernel, arguments, options):
        varying = kernel.kwargs["do_not_specialize"]
        described, shape = [], []
        for name, value in zip(kernel.arg_names, arguments, strict=False):
            if isinstance(value, torch.Tensor):
                misaligned = int(value.data_ptr() % 16 > 0)
                value = {"dtype": str(value.dtype).split(".")[1], "misaligned": misaligned}
            assert not isinstance(value, int) or name in varying, f"@kernel must name {name}"
            assert not isinstance(value, tuple), f"launch cannot see into the tuple {name}"
            described.append(value)
            shape.append(value if isinstance(value, dict) else type(value).__name__)
        launch = {"module": kernel.fn.__module__, "name": kernel.__name__, "options": options}
        distinct[json.dumps([launch, shape])] = launch | {"arguments": described}
        return run()

    with traced(), around_launches(record):
        VISITS[stop]()
    return distinct
