"""The arithmetic of peak memory, against what torch's allocator really hands out."""

import gc
import itertools

import pytest
import torch
from torch.profiler import profile

from embkit.bench._contenders import Embkit
from embkit.bench._footprint import footprint
from embkit.bench._run import Plan, kinds_of, planned_bytes, timings
from embkit.bench._workloads import WORKLOADS, Workload, shrunk
from embkit_kernels.layout import BLOCK_ROWS

CPU = torch.device("cpu")


def measured_peak(action):
    gc.collect()  # or an earlier table could be freed meanwhile, and hide as many bytes
    with profile(profile_memory=True) as profiler:
        action()
    events = [each for each in profiler.profiler.kineto_results.events() if each.nbytes()]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


@pytest.fixture
def allocated_by_torch(monkeypatch):
    """On a GPU, tables and batches come from torch's allocator. Make that so on the CPU too."""
    monkeypatch.setattr(
        "embkit._storage.column._mapped", lambda size: torch.zeros(size, dtype=torch.uint8)
    )
    monkeypatch.setattr(torch, "from_numpy", torch.tensor)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "contenders", "one_at_a_time"),
    [
        (shrunk(WORKLOADS["sequence"], 256), ["embkit", "nn.EmbeddingBag"], False),
        (shrunk(WORKLOADS["sequence"], 256), ["embkit", "nn.EmbeddingBag"], True),
        (shrunk(WORKLOADS["find"], 128), ["embkit"], False),
        (shrunk(WORKLOADS["ragged"], 8), ["nn.EmbeddingBag"], False),
        (shrunk(WORKLOADS["cvm"], 16), ["embkit"], False),
        # Nearly all of this one's memory is the check of its answer.
        (Workload("answers", 2000, slots=4, ids_per_slot=50, dim=128), ["nn.EmbeddingBag"], False),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_planned_peak_is_a_close_bound(allocated_by_torch, spec, contenders, one_at_a_time):
    kinds = kinds_of(spec, contenders)
    plan = Plan(1, back_to_back=spec.cvm, one_at_a_time=one_at_a_time)
    measured = measured_peak(lambda: list(timings(spec, kinds, CPU, plan)))
    assert measured <= planned_bytes(spec, list(kinds.values()), plan) <= 1.5 * measured


@pytest.mark.slow
def test_freezing_holds_the_starting_rows_the_table_and_its_copy(allocated_by_torch):
    spec = shrunk(WORKLOADS["sequence"], 256)
    kinds = kinds_of(spec, ["embkit-frozen"])
    plan = Plan(1, back_to_back=False, one_at_a_time=False)
    measured = measured_peak(lambda: list(timings(spec, kinds, CPU, plan)))
    # Freezing also gathers the rows in host memory, which here is the device's.
    measured -= spec.slots * spec.ids_per_slot * spec.dim * 4
    assert measured <= planned_bytes(spec, list(kinds.values()), plan) <= 1.25 * measured


def test_a_gpu_table_keeps_room_for_five_lookups(interpreter, monkeypatch):
    """The host runs far ahead: no size arrives until it is waited for."""
    spec = Workload("toy", 2 * BLOCK_ROWS, slots=1, ids_per_slot=1, dim=128, optimizer="sgd")
    bag = Embkit(spec, [torch.zeros(1, 128)]).bag
    monkeypatch.setattr("embkit._storage.size.Reading.arrived", lambda _: False)
    # Room depends only on how many ids there are, and the interpreter would be slow over so many.
    monkeypatch.setattr("embkit_kernels.gpu.hashmap.launch", lambda *_, **__: None)
    index = bag._store.index
    keys = spec.keys(0).repeat(spec.batch_size)
    for _ in range(12):
        index.insert(index.ids(keys, 0))
    report = bag.memory_report()
    assert report["vectors"] >= 5 * spec.batch_size * 128 * 4
    assert report.total <= footprint(spec, Embkit, 12).held <= 1.5 * report.total
