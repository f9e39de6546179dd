"""Timing as on a GPU: back to back, and with one contender alive at a time."""

import csv
import dataclasses
import types
import weakref

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app
from embkit.bench import _run
from embkit.bench._contenders import CONTENDERS, Embkit
from embkit.bench._run import Plan, plan_for, timings
from embkit.bench._workloads import WORKLOADS
from tests.bench.test_bench import TOY

CPU = torch.device("cpu")
SPEC = dataclasses.replace(WORKLOADS["small"], **TOY)


def test_steps_back_to_back_share_one_wait(clock, monkeypatch):
    """A forward pass takes 1 ms and an update 2. Waiting for the device takes 24 more."""
    timed = _run.timed
    monkeypatch.setattr(
        _run, "timed", lambda action, device: timed(lambda: (action(), clock.advance(24)), device)
    )

    class Scripted(ek.bench.Contender):
        exact = False

        def prepare(self, sample):
            clock.advance(700)

        def forward(self, prepared):
            clock.advance(1)
            return torch.zeros(9, 2, 16, requires_grad=True)

        def step(self):
            clock.advance(2)

    (records,) = timings(SPEC, {"scripted": Scripted}, CPU, Plan(2, True, False))
    assert [(r["median_ms"], r["back_to_back_ms"]) for r in records] == [(27, 3.5), (25, 1.5)]


def test_new_ids_are_new_back_to_back_too():
    seen = []

    class Watching(Embkit):
        def prepare(self, sample):
            seen.append(set(sample.batch.keys.tolist()))
            return sample.batch

    spec = dataclasses.replace(SPEC, new_ids=True)
    list(timings(spec, {"watching": Watching}, CPU, Plan(1, True, False)))
    assert len(seen) == 1 + 2 * (12 + 12 + 48)
    assert len(set().union(*seen)) == sum(map(len, seen))


@pytest.mark.parametrize(("one_at_a_time", "expected"), [(True, [0, 0]), (False, [0, 1])])
def test_how_many_tables_are_alive_when_the_next_is_made(one_at_a_time, expected):
    stores = weakref.WeakSet()
    alive = []

    class Counting(Embkit):
        def __init__(self, workload, vectors):
            alive.append(len(stores))
            super().__init__(workload, vectors)
            stores.add(self.bag._store)

    list(timings(SPEC, {"a": Counting, "b": Counting}, CPU, Plan(1, False, one_at_a_time)))
    assert alive == expected


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("sequence", "cuda", Plan(5, back_to_back=True, one_at_a_time=True)),
        ("large", "cuda", Plan(5, back_to_back=True, one_at_a_time=False)),
        ("sequence", "cpu", Plan(5, back_to_back=False, one_at_a_time=False)),
    ],
)
def test_contenders_alternate_unless_a_card_is_too_small(monkeypatch, name, device, expected):
    card = types.SimpleNamespace(total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert plan_for(WORKLOADS[name], list(CONTENDERS.values()), torch.device(device), 5) == expected


def test_a_contender_that_replaces_the_whole_step_is_checked_through_it():
    class Skipping(Embkit):
        def _whole_step(self, prepared, upstream):
            pass

    with pytest.raises(ValueError, match="wrong answer after a step"):
        ek.bench.run(SPEC, [Skipping])


def bench(options, out):
    common = f"bench -w small --device cpu --rounds 1 --shrink 512 --out '{out}'"
    result = CliRunner().invoke(app, f"{common} {options}")
    (path,) = out.iterdir()
    with path.open() as file:
        return result, [row for row in csv.DictReader(file) if row["mode"] == "step"]


def test_a_later_failure_loses_no_record_and_a_rerun_drops_none(monkeypatch, tmp_path):
    class Broken(Embkit):
        name = "fbgemm"

        def __init__(self, workload, vectors):
            raise MemoryError("planted")

    monkeypatch.setitem(CONTENDERS, "fbgemm", Broken)
    result, rows = bench("--one-at-a-time -c embkit -c nn.EmbeddingBag -c fbgemm", tmp_path)
    assert isinstance(result.exception, MemoryError) and "x embkit's time" in result.output
    assert [row["contender"] for row in rows] == ["embkit", "nn.EmbeddingBag"]

    _, rows = bench("-c embkit", tmp_path)
    assert [(row["workload"], row["contender"], row["one_at_a_time"]) for row in rows] == [
        ("small/512", "nn.EmbeddingBag", "True"),
        ("small/512", "embkit", ""),
    ]
