"""What the command line writes, and where."""

import math
import os
import stat

import pytest
import torch

import embkit as ek
from embkit._checkpoint.manifest import read_manifest
from embkit._cli.options import with_flags
from tests.cli.test_cli import embkit
from tests.data.helpers import hashed, read, slot

PRICES = [1.5] * 45 + [2.5] * 45 + [1e6] * 10
# The last tenth is held out. It has other prices than the rest, and no click.
LOG = "click,user,price\n" + "".join(
    f"{int(row % 2 and row < 90)},{row % 4},{price}\n" for row, price in enumerate(PRICES)
)


def train(out, *options, log=LOG):
    arguments = ("--label", "click", "--dim", 2, "--epochs", 2, "--out", out)
    return embkit("train", "-", *arguments, *options, input=log).output


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with pytest.warns(UserWarning, match="only one class"):
        return folder, train(folder)


@pytest.fixture
def model(first_run):
    return first_run[0]


def score(model, *options):
    return embkit("score", model, "-", *options, input=LOG)


def test_train_scales_by_the_training_rows_alone(model):
    mean = read_manifest(model)["metadata"]["schema"]["mean"]
    assert mean == pytest.approx([(math.log(2.5) + math.log(3.5)) / 2])


def test_a_held_out_part_of_one_class_is_judged_by_log_loss(first_run):
    _, printed = first_run
    assert "held-out log loss" in printed
    assert "one class" in printed
    assert "AUC nan" not in printed


def test_train_says_when_it_replaces_a_model(first_run, tmp_path):
    assert "replaced" not in first_run[1]
    ek.save(tmp_path, torch.nn.Linear(1, 1))
    assert "replaced the model that was there" in train(tmp_path, log="click,user\n1,7\n")
    assert "bag.user" in read_manifest(tmp_path)["tables"]


def test_a_model_is_rebuilt_from_its_metadata(model):
    metadata = read_manifest(model)["metadata"]
    arguments = dict(metadata["model"])
    rebuilt = getattr(ek.models, arguments.pop("name"))(**arguments, device="cpu")
    ek.load(model, rebuilt)
    batch = next(read(LOG, like=ek.Schema.from_dict(metadata["schema"])).batches(100))
    printed = [float(line) for line in score(model).stdout.split()[1:]]
    assert rebuilt.eval()(batch).sigmoid().tolist() == pytest.approx(printed, abs=1e-6)
    assert arguments["pooling"] == "sqrtn"


def test_the_readers_flags_reach_the_schema(tmp_path):
    log = 'click;country;row;price\n1;NA;0;1.250\n0;"x;1;2.500\n1;?;2;3\n'
    flags = ["--ignore", "row", "--missing", "?", "--decimal", ",", "--no-quoted"]
    train(tmp_path, *flags, "--dense", "price", log=log)
    schema = ek.Schema.from_dict(read_manifest(tmp_path)["metadata"]["schema"])
    assert (schema.ignored, schema.decimal, schema.quoted) == (("row",), ",", False)
    assert slot(read(log, like=schema), "country") == [[hashed("NA")], [hashed('"x')], []]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("give quoted=False", "give --no-quoted"),
        ("give decimal='.' or decimal=','", "give --decimal '.' or --decimal ','"),
        ("in names=, or give format='criteo'", "in --names, or give --format 'criteo'"),
        ("Give lists={'hist': ','} to", "Give --list 'hist=,' to"),
    ],
)
def test_messages_name_flags(message, expected):
    assert with_flags(message) == expected


@pytest.mark.parametrize("target_exists", [True, False])
def test_score_writes_through_a_link(model, tmp_path, target_exists):
    target = tmp_path / "target.csv"
    if target_exists:
        target.write_text("old")
    link = tmp_path / "link.csv"
    link.symlink_to(target)
    score(model, "--out", link)
    assert link.is_symlink()
    assert target.read_text() == score(model).stdout


def test_a_failed_score_leaves_a_links_target(model, tmp_path, monkeypatch):
    monkeypatch.setattr("embkit._data.sources.BLOCK_BYTES", 1 << 16)
    (tmp_path / "target.csv").write_text("old")
    (tmp_path / "link.csv").symlink_to(tmp_path / "target.csv")
    requests = "user,price\n" + "1,2\n" * 100_000 + "1,x\n"
    with pytest.raises(ValueError, match="line 100002"):
        embkit("score", model, "-", "--out", tmp_path / "link.csv", input=requests)
    assert (tmp_path / "target.csv").read_text() == "old"


def test_score_writes_through_a_fifo(model, tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    # With the reading end open, writing never waits: the predictions fit in the pipe's buffer.
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        score(model, "--out", fifo)
        assert reader.read() == score(model).stdout
    assert stat.S_ISFIFO(fifo.stat().st_mode)
    with pytest.raises(ValueError, match="cannot be cut into parts"):
        score(model, "--out", fifo, "--rows-per-file", 4)
