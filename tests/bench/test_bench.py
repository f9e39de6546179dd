import csv
import dataclasses
import itertools
import sys
import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app
from embkit.bench._ceilings import ceiling_share, ceilings
from embkit.bench._contenders import Embkit, EmbkitGraph
from embkit.bench._model import dcnv2
from embkit.bench._reading import reading
from embkit.bench._records import lines
from embkit.bench._workloads import WORKLOADS

TOY = {"batch_size": 9, "slots": 2, "ids_per_slot": 50, "dim": 16}


@pytest.mark.parametrize("workload", ["ragged", "new-ids", "sequence", "find", "cvm"])
def test_every_contender_gives_the_right_answer_or_is_absent(fast_device, workload, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    records = ek.bench.run(workload, device=fast_device, rounds=1, **TOY)
    assert len(records) == (8 if workload == "cvm" else 9)
    for record in records:
        if record["status"] == "ok":
            assert 0 < record["p20_ms"] <= record["median_ms"] <= record["p80_ms"]
        else:
            assert record["contender"] in ("fbgemm", "torchrec-mch") and "median_ms" not in record


class Halved(Embkit):
    def forward(self, batch):
        return super().forward(batch) / 2


class Idle(Embkit):
    def step(self):
        self.optimizer.zero_grad()


@pytest.mark.parametrize(("kind", "when"), [(Halved, "in its first"), (Idle, "after a step")])
def test_a_wrong_answer_is_not_timed(kind, when):
    with pytest.raises(ValueError, match=f"{kind.__name__} gave a wrong answer {when}"):
        ek.bench.run("small", ["embkit", kind], **TOY)


def test_the_command_reports_absent_peers_and_replaces_only_rerun_records(tmp_path, monkeypatch):
    for name in ("small", "large"):
        monkeypatch.setitem(WORKLOADS, name, dataclasses.replace(WORKLOADS[name], **TOY))
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    for name in ("small", "large", "small"):
        options = f"-w {name} -c embkit -c fbgemm --device cpu --rounds 1 --out".split()
        result = CliRunner().invoke(app, ["bench", *options, str(tmp_path)])
        assert result.exit_code == 0 and "absent" in result.output
    (path,) = tmp_path.iterdir()
    with path.open() as file:
        rows = list(csv.DictReader(file))
    assert [row["workload"] for row in rows] == ["large"] * 4 + ["small"] * 4 + ["ceiling"] * 3
    assert all(row["hardware"] and row["torch"] == torch.__version__ for row in rows)


def scripted(clock):
    """A contender whose 24 timed forward passes take 1 to 23 ms, and one of them 100."""
    one_mode = [5000] * 12 + [100, *range(23, 0, -1)]  # a round of warm-up, and two more
    costs = iter([9000, 9000, *one_mode, *one_mode])  # the first two calls check its answer

    class Scripted(ek.bench.Contender):
        exact = False

        def prepare(self, sample):
            clock.advance(700)

        def forward(self, prepared):
            clock.advance(next(costs))
            return torch.zeros(9, 2, 16, requires_grad=True)

        def step(self):
            clock.advance(2)

    return Scripted


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("forward", {"p20_ms": 5.6, "median_ms": 12.5, "p80_ms": 19.4, "mean_ms": 15.67}),
        ("step", {"p20_ms": 7.6, "median_ms": 14.5, "p80_ms": 21.4, "mean_ms": 17.67}),
    ],
)
def test_times_leave_out_the_check_the_warm_up_and_preparing(clock, mode, expected):
    records = ek.bench.run("small", [scripted(clock)], rounds=2, **TOY)
    (record,) = (record for record in records if record["mode"] == mode)
    assert {name: record[name] for name in expected} == expected


def test_ids_and_distinct_ids_of_a_fixed_batch():
    """Nine samples have three ids in each of two slots, and a slot knows only one id."""
    shape = TOY | {"min_ids": 3, "max_ids": 3, "ids_per_slot": 1}
    records = ek.bench.run("small", ["embkit"], rounds=1, **shape)
    assert [(r["ids_per_batch"], r["distinct_per_batch"]) for r in records] == [(54, 2)] * 2


def batches_and_record(workload):
    """The keys of each batch that a contender is given after the check, and the first record."""
    seen = []

    class Watching(Embkit):
        def prepare(self, sample):
            seen.append(sample.batch.keys.tolist())
            return sample.batch

    record = ek.bench.run(workload, [Watching], rounds=1, **TOY)[0]
    return seen[1:], record


def test_ragged_ids_are_a_mean_over_batches_and_distinct_ids_are_the_firsts():
    batches, record = batches_and_record("ragged")
    assert len({len(keys) for keys in batches}) > 1
    assert record["ids_per_batch"] == sum(map(len, batches)) // len(batches)
    assert record["distinct_per_batch"] == len(set(batches[0])) < len(batches[0])


def test_new_ids_never_come_again():
    batches, _ = batches_and_record("new-ids")
    assert len(batches) == 48
    assert len(set().union(*batches)) == sum(len(set(keys)) for keys in batches)


def timing(contender, median, mode="step", **more):
    times = {"median_ms": median, "p20_ms": median - 0.5, "p80_ms": median + 1}
    return (
        {"workload": "small", "mode": mode, "contender": contender, "status": "ok"} | times | more
    )


def printed(*records):
    return [" ".join(line.split()) for line in lines(records)]


def test_a_peer_is_printed_as_a_multiple_of_embkits_time_in_the_same_mode():
    assert printed(
        timing("embkit", 2),
        timing("fbgemm", 5),
        timing("fbgemm", 1, "forward"),
        timing("embkit", 4, "forward"),
    ) == [
        "small step embkit 2.000 ms (1.500 to 3.000)",
        "small step fbgemm 5.000 ms (4.500 to 6.000) 2.50x embkit's time",
        "small forward fbgemm 1.000 ms (0.500 to 2.000) 0.25x embkit's time",
        "small forward embkit 4.000 ms (3.500 to 5.000)",
    ]


def test_bytes_are_printed_as_bandwidth():
    (line,) = printed(timing("torch", 4, bytes=50_000_000, sent_bytes=1234))
    assert line.endswith("(3.500 to 5.000) 12.5 GB/s sent_bytes=1,234")


def test_a_copy_counts_its_bytes_twice_and_a_gather_once(slowing_clock):
    """Of 1,024 rows of 64 bytes, one in 64 is gathered. Each action is timed 24 times."""
    records = ceilings(torch.device("cpu"), 65_536)
    assert [(r["mode"], r["contender"], r["bytes"], r["median_ms"]) for r in records] == [
        ("copy", "torch", 131_072, 12.5),
        ("gather", "torch", 1024, 36.5),
        ("gather", "embkit", 1024, 60.5),
    ]


@pytest.mark.parametrize(
    ("mode", "cvm", "expected"),
    [
        # In bytes: 20 bags have 160 of offsets and 320 of output. 50 ids have 400, or 800 as
        # rows. The 30 distinct rows have 480.
        ("forward", False, (0.88 + 4.8) / 20),
        ("step", False, (1.2 + 9.6) / 20),
        ("forward", True, 1.28 / 20),
        ("step", True, 2.4 / 20),
    ],
)
def test_the_worked_ceiling_share(mode, cvm, expected):
    """A copy moves 1,000 bytes a millisecond, and the better gather 100."""
    limits = [
        timing("torch", 2, "copy", bytes=2000),
        timing("torch", 8, "gather", bytes=400),
        timing("embkit", 4, "gather", bytes=400),
    ]
    shape = {"batch_size": 10, "slots": 2, "dim": 4, "ids_per_batch": 50, "distinct_per_batch": 30}
    record = timing("embkit", 20, mode, cvm=cvm, **shape)
    assert ceiling_share(record, limits) == pytest.approx(expected)


def test_table_share_is_the_lookups_part_of_the_models_time(fast_device, clock):
    costs = {"DCNv2": 6, "HashEmbeddingBag": 4, "FrozenEmbeddingBag": 2}
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: clock.advance(costs.get(type(module).__name__, 0))
    ):
        records = dcnv2(fast_device, 1, sizes=(4,))
    assert [(r["contender"], r["median_ms"], r["table_share"]) for r in records] == [
        ("embkit", 10, 0.4),
        ("embkit-frozen", 8, 0.25),
    ]


def test_reading_alternates_its_contenders_and_drops_their_first_times(slowing_clock):
    assert [(r["mode"], r["contender"], r["median_ms"]) for r in reading(2, samples=500)] == [
        ("parse", "embkit", 4),  # of 3 and 5
        ("parse", "pyarrow", 5),  # of 4 and 6
        ("pack", "embkit", 31),  # of 9, 11, ... 53
        ("pack", "step on it", 32),  # of 10, 12, ... 54
    ]


def test_the_graph_contender_takes_the_same_steps(gpu):
    spec = ek.bench.Workload("tiny", batch_size=4, slots=2, ids_per_slot=9, dim=4)
    vectors = [torch.rand(9, 4) for _ in range(2)]
    pair = EmbkitGraph(spec, [each.to(gpu) for each in vectors]), Embkit(spec, vectors)
    upstream = torch.rand(4, 2, 4)
    for contender in pair:
        device, generator = contender.bag.device, np.random.default_rng(0)
        gradient = upstream.to(device)
        for _ in range(4):
            contender._whole_step(spec._sample(generator, device).batch, gradient)
    torch.testing.assert_close(*(each.state_dict() for each in pair), check_device=False)
    with pytest.raises(ValueError, match="needs a GPU"):
        ek.bench.run(spec, ["embkit-graph"])
