import pytest

import embkit as ek
from embkit.bench._memory import memory
from tests.bench.test_bench import TOY


def test_a_step_that_reuses_its_workspaces_allocates_little_beside_its_output():
    records = ek.bench.allocations("small", steps=14, device="cpu", **TOY)
    reused, fresh = records[-2:]
    assert [(r["step"], r["reuse"]) for r in (reused, fresh)] == [(14, True), (14, False)]
    ids = 9 * 2
    output = ids * 16 * 4
    assert output <= reused["allocated_bytes"] <= output + 8 * ids < fresh["allocated_bytes"]
    assert reused["held_bytes"] > fresh["held_bytes"] == 0


def test_each_step_is_timed_once_with_and_once_without_reuse(slowing_clock):
    records = ek.bench.allocations("small", steps=3, device="cpu", **TOY)
    assert [record["ms"] for record in records] == pytest.approx([1, 2, 3, 4, 5, 6])


@pytest.mark.slow
def test_the_memory_benchmark_reports_growth_drift_and_reuse(fast_device):
    growth, drift, reused, fresh = memory(fast_device, 40_000, **TOY)
    assert growth["bytes_per_key"] >= 16 * 4 + 4 + 8  # a vector, its Adagrad sum and its key
    assert growth["peak_over_final"] >= 1 and drift["memory_growth"] > 0
    assert reused["allocated_bytes"] < fresh["allocated_bytes"]
    assert reused["held_bytes"] > fresh["held_bytes"] == 0
