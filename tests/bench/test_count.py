"""The counter against planted work, whose counts are worked out by hand."""

import csv
import dataclasses
import os

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit import _cli
from embkit._storage.size import Reading
from embkit.bench import _count
from embkit.bench._contenders import Embkit
from embkit.bench._counter import Work, counted
from embkit.bench._miniature import count_distinct, expected_distinct, miniature, two_samples
from embkit.bench._run import one_step, starting_point
from embkit.bench._workloads import WORKLOADS, Workload
from tests.kernels.tour import around_launches

triton = pytest.importorskip("triton")
tl = triton.language
TOY = {"batch_size": 16, "slots": 2, "ids_per_slot": 40}


@triton.jit
def planted(source, target, ACCESS: tl.constexpr):
    """Eight lanes a program. Eight int32 fill a sector."""
    lane = tl.arange(0, 8)
    own = tl.program_id(0) * 8 + lane
    if ACCESS == "copy":
        tl.store(target + own, tl.load(source + own))
    elif ACCESS == "strided":
        tl.store(target + own, tl.load(source + own * 8))
    elif ACCESS == "shared":
        tl.store(target + own, tl.load(source + lane) + tl.load(source))
    elif ACCESS == "straddling":
        tl.load(source + own + 1)
    elif ACCESS == "masked":
        values = tl.load(source + own * 8, mask=lane < 3, other=0)
        tl.store(target + own * 8, values, mask=lane < 1)
    elif ACCESS == "in place":
        tl.store(target + own, tl.load(target + own) + 1)
    elif ACCESS == "add":
        tl.atomic_add(target + lane, 1, mask=lane < 5)
    else:
        tl.atomic_cas(target + own, lane, lane)


@pytest.mark.parametrize(
    ("access", "loaded", "stored", "atomics"),
    [
        ("copy", 2, 2, 0),
        ("strided", 16, 2, 0),
        ("shared", 1, 2, 0),
        ("straddling", 3, 0, 0),
        ("masked", 6, 2, 0),
        ("in place", 2, 2, 0),
        ("add", 1, 1, 10),
        ("swap", 2, 2, 16),
    ],
)
def test_each_launch_counts_its_distinct_sectors(interpreter, access, loaded, stored, atomics):
    source, target = torch.zeros(2, 128, dtype=torch.int32)
    with counted() as work:
        planted[(2,)](source, target, ACCESS=access)
        planted[(2,)](source, target, ACCESS=access)
    assert work == [Work("triton", "planted", 1, 32 * loaded, 32 * stored, atomics)] * 2


# `x` is ten float32, `out` is ten more, and `rows` is ten int32.
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x.view(2, 5).t()[1:].detach().unsqueeze_(0), x.split(2), x.float()", []),
        ("torch.empty(9), x.new_empty(9), torch.empty_like(x), x[:0].zero_()", []),
        ("x + out", [(1, 80, 40)]),
        ("x.add_(out)", [(1, 80, 40)]),
        ("torch.neg(x, out=out)", [(1, 40, 40)]),
        ("out.copy_(x), x.double()", [(1, 40, 40), (1, 40, 80)]),
        ("x[:3].zero_(), torch.zeros_like(x)", [(1, 0, 12), (1, 0, 40)]),
        ("x[:1].expand(50).contiguous()", [(1, 4, 200)]),
        ("rows.cumsum_(0)", [(2, 40, 40)]),
        ("rows.sort(stable=True)", [(14, 40, 120)]),
        ("rows.long().sort()", [(1, 40, 80), (22, 80, 160)]),
    ],
)
def test_torchs_operators_move_their_inputs_and_outputs(interpreter, code, expected):
    names = {"x": torch.ones(10), "out": torch.ones(10), "rows": torch.ones(10, dtype=torch.int32)}
    with counted() as work:
        eval(code, {"torch": torch}, names)
    assert [(each.operations, each.loaded, each.stored) for each in work] == expected
    assert not any(each.stalls for each in work)


def in_backward(action):
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda gradient: action(gradient) and None)
    leaf.backward(torch.ones(1))


@pytest.mark.parametrize(
    ("code", "stalls"),
    [
        ("x[0].item()", 1),
        ("int(x[0]), bool(x[1])", 2),
        ("x.tolist()", 1),
        ("x.numpy()", 1),
        ("x.cpu().numpy(), x.tolist()", 2),
        ("x.nonzero()", 1),
        ("x.unique()", 1),
        ("torch.equal(x, x)", 1),
        ("x[x > 1]", 1),
        ("x[x]", 0),
        ("x[x > 1] = x[2:].clone()", 1),
        ("x[x > 1] = 0", 0),
        ("torch.repeat_interleave(x)", 1),
        ("torch.repeat_interleave(x, output_size=6)", 0),
        ("torch.tensor([1, 2]), x.new_tensor(3)", 2),
        ("in_backward(lambda gradient: gradient.tolist())", 1),
        ("in_backward(lambda gradient: gradient.item())", 1),
        ("x.neg(), x.is_cpu and x.tolist()", 0),
    ],
)
def test_planted_stalls_are_counted(interpreter, code, stalls):
    names = {"x": torch.arange(4)}
    with counted() as work:
        exec(code, globals(), names)
    assert work and sum(each.stalls for each in work) == stalls


def test_a_size_that_has_arrived_costs_a_copy_and_no_stall(interpreter):
    size = torch.ones(1, dtype=torch.int32)
    with counted() as work:
        Reading(size).wait()
    assert [(each.operations, each.loaded, each.stalls) for each in work] == [(1, 4, False)]


def test_counting_changes_neither_the_launches_nor_the_result(interpreter):
    spec = Workload("toy", **TOY)
    sample, _ = two_samples(spec)
    vectors, upstream = starting_point(spec, torch.device("cpu"))
    plain = Embkit(spec, vectors)
    watched = Embkit(spec, vectors)
    launches = []

    def note(run, kernel, *_):
        launches.append(kernel.__name__)
        return run()

    with around_launches(note):
        one_step(plain, upstream, sample.batch)
    with counted() as work:
        one_step(watched, upstream, sample.batch)
    assert [each.name for each in work if each.kind == "triton"] == launches
    torch.testing.assert_close(watched.bag.state_dict(), plain.bag.state_dict())


def test_a_frozen_lookup_is_counted_as_it_runs_eagerly(interpreter):
    frozen = ek.freeze(ek.HashEmbedding(4))
    keys = torch.arange(5)
    frozen(keys)
    with counted() as work:
        frozen(keys)
    assert [each.kind for each in work] == ["triton"]


def test_only_bytes_and_atomics_are_scaled():
    work = [Work("triton", "a", 1, 64, 32, 5), Work("torch", "b", 14, 3, 1, stalls=True)]
    assert _count.totals(work, 10) == {
        "device_operations": 15,
        "triton_launches": 1,
        "torch_operations": 14,
        "torch_calls": 1,
        "stalls": 1,
        "scaled_bytes": 1000,
        "scaled_atomics": 50,
    }


@pytest.mark.parametrize(
    ("mode", "changes", "expected"),
    [
        # 20 bags of one id have 160 bytes of ids and 320 of output. Each slot has one row, of 16.
        ("forward", {}, 160 + 320 + 2 * 16),
        ("step", {"optimizer": "sgd"}, 160 + 2 * 320 + 2 * 3 * 16),
        ("step", {}, 160 + 2 * 320 + 2 * (3 * 16 + 2 * 4)),
        # With two ids a bag on average, there are also 160 bytes of offsets.
        ("forward", {"max_ids": 3}, 160 + 2 * 160 + 320 + 2 * 16),
        ("step", {"max_ids": 3, "cvm": True}, 160 + 2 * 320 + 2 * 40 * 16),
    ],
)
def test_the_worked_least_bytes(mode, changes, expected):
    spec = Workload("toy", batch_size=10, slots=2, ids_per_slot=1, dim=4, **changes)
    assert _count.least_bytes(spec, mode) == pytest.approx(expected)


@pytest.mark.parametrize(("skew", "expected"), [(0, 2 - 2 / 4), (1, 2 - 1 / 9 - 4 / 9)])
def test_the_worked_distinct_ids_of_two_draws_from_two(skew, expected):
    spec = Workload("toy", batch_size=2, slots=3, ids_per_slot=2, skew=skew)
    assert expected_distinct(spec) == pytest.approx(3 * expected)


@pytest.mark.parametrize("name", ["small", "ragged", "uniform"])
def test_a_miniature_keeps_the_proportions_of_a_real_batch(name):
    spec = dataclasses.replace(WORKLOADS[name], slots=4)
    small = miniature(spec, 20_000)
    assert (small.batch_size, small.ids_per_slot) == (2048 // 32, 100_000 // 32)
    _, real = two_samples(spec)
    longest, reduced = two_samples(small)
    assert len(longest.rows) >= len(reduced.rows)
    assert 32 * len(reduced.rows) == pytest.approx(len(real.rows), rel=0.02)
    assert 32 * count_distinct(reduced) == pytest.approx(count_distinct(real), rel=0.02)


def test_the_command_saves_counts_that_do_not_look_like_timings(interpreter, monkeypatch, tmp_path):
    monkeypatch.delenv("EMBKIT_BACKEND")
    for name in ("small", "cvm", "find"):
        monkeypatch.setitem(WORKLOADS, name, dataclasses.replace(WORKLOADS[name], **TOY))
    command = f"bench count -w small -w cvm -w find --size 60 --breakdown --out '{tmp_path}'"
    result = CliRunner().invoke(_cli.app, command, catch_exceptions=False)
    assert "scaled by 2 from 16 ids" in result.output and "nothing ran on a GPU" in result.output
    assert "EMBKIT_BACKEND" not in os.environ
    with (tmp_path / "counts.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["workload"], row["mode"], row["contender"]) for row in rows] == [
        ("small", "step", "embkit"),
        ("small", "forward", "embkit-frozen"),
        ("cvm", "step", "embkit"),
        ("cvm", "forward", "embkit"),
        ("find", "forward", "embkit-frozen"),
    ]
    assert not [name for name in rows[0] if name.endswith("ms") or name in ("hardware", "device")]
    assert {row["stalls"] for row in rows} == {"0"}
    assert all(int(row["scaled_bytes"]) > int(row["least_bytes"]) for row in rows)
    assert sum(int(row["triton_launches"]) for row in rows) == result.output.count("    triton ")


def test_the_help_lists_what_can_be_counted():
    assert ", ".join(_count.COUNTED) == _cli.bench.COUNTED_NAMES
    result = CliRunner().invoke(_cli.app, ["bench", "count", "-w", "reading"])
    assert "--workload" in str(result.exception)


def test_a_triton_that_would_compile_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        _count.start_interpreter()
