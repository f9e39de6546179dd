"""Two ranks, and six slots that know one id each."""

import itertools
import time

import pytest
import torch

import embkit as ek
from tests.bench.test_bench import TOY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("scale")]


def with_a_ticking_clock(function, *arguments):
    """Each reading is 1 ms after the last on rank 0, and 2 ms on rank 1."""
    time.perf_counter = itertools.count(0, (torch.distributed.get_rank() + 1) / 1000).__next__
    return function(*arguments)


@pytest.fixture(scope="module")
def records():
    def launch(function, size, *arguments, **options):
        return ek.launch(with_a_ticking_clock, size, function, *arguments, **options)

    toy = TOY | {"ids_per_slot": 1, "slots": 6, "batch_size": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embkit.bench._scale.launch", launch)
        found = ek.bench.scale("small", [2], device="cpu", rounds=1, **toy)
    return [record for record in found if record["contender"] == "embkit"]


def test_only_strong_scaling_splits_the_batch(records):
    assert [(r["mode"], r["batch_size"], r["ids_per_batch"]) for r in records] == [
        ("strong", 4, 24),
        ("weak", 8, 48),
        ("table", 8, 48),
    ]


def test_a_rank_sends_a_header_its_keys_and_gradients_and_the_others_rows(records):
    assert {record["sent_bytes"] for record in records} == {8 * (6 + 2) + 3 * (8 + 64 + 64)}


def test_naively_half_the_ids_would_each_move_a_key_a_row_and_a_gradient(records):
    assert [r["naive_bytes"] for r in records] == [ids * (8 + 64 + 64) for ids in (12, 24, 24)]


def test_a_step_takes_as_long_as_its_slowest_rank(records):
    assert [record["median_ms"] for record in records] == [2, 2, 2]


def test_every_stage_is_timed(records):
    assert all(
        records[0][f"{stage}_ms"] > 0 for stage in ("routing", "exchange", "lookup", "dense")
    )
