"""A checkpoint of the first release still finds its rows, though some ids have new keys."""

import io
import shutil
from pathlib import Path

import pytest
import torch

import embkit as ek
from embkit._checkpoint.manifest import read_manifest

pytest.importorskip("pandas")

from tests.release import frames

FIXTURE = Path(__file__).parents[1] / "fixtures/d99296d-frames.zip"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    shutil.unpack_archive(FIXTURE, folder)
    return folder


def schema_in(folder):
    return ek.Schema.from_dict(read_manifest(folder)["metadata"]["schema"])


def slots_that_differ(folder, data, batch=None):
    """Those that do not get the vectors that they had under the release."""
    bag = frames.bag_for(data)
    expected = torch.tensor(ek.load(folder, bag)["vectors"])
    assert expected.abs().min() > 0.5  # An unknown key gives zeros.
    found = bag.eval()((batch or next(data.batches(9))).sparse)
    differs = (found != expected[: len(found)]).any(2).any(0)
    return [name for name, flag in zip(data.slots, differs, strict=True) if flag]


def test_a_stored_schema_finds_a_frames_rows(stored, tmp_path):
    schema = schema_in(stored / "frame")
    frames.FRAME.to_parquet(tmp_path / "log")
    assert schema.key_rule == 1
    for data in (
        ek.Dataset.from_pandas(frames.FRAME, like=schema),
        ek.read(tmp_path / "log", like=schema),
    ):
        assert slots_that_differ(stored / "frame", data) == []


def test_key_rule_alone_finds_a_frames_rows(stored):
    assert slots_that_differ(stored / "frame", frames.from_frame(key_rule=1)) == []
    changed = ["flag", "time", "zoned", "wait", "price"]
    assert slots_that_differ(stored / "frame", frames.from_frame()) == changed


def test_a_request_under_the_old_rule_needs_text_where_the_columns_type_mattered(stored):
    schema = schema_in(stored / "frame")
    as_text = {
        "flag": "true",
        "zoned": "2024-01-02 03:04:05.250000000Z",
        "wait": 90_000,
    }
    batch = schema.encode(frames.FRAME.iloc[0].to_dict() | as_text)
    assert slots_that_differ(stored / "frame", frames.from_frame(), batch) == []


def test_brackets_and_commas_in_text_keep_their_old_keys(stored):
    like = ek.read(io.StringIO(frames.TEXT), like=schema_in(stored / "text"))
    assert slots_that_differ(stored / "text", like) == []
    assert slots_that_differ(stored / "text", frames.from_text(key_rule=1)) == []
    assert slots_that_differ(stored / "text", frames.from_text()) == ["geo", "hist"]


def test_an_old_schema_leaves_out_the_partition_that_was_dropped(stored, tmp_path):
    data = frames.from_partitions(tmp_path / "log", like=schema_in(stored / "partitions"))
    assert data.slots == ("user",)
    assert slots_that_differ(stored / "partitions", data) == []


def test_without_the_schema_load_names_ignore(stored, tmp_path):
    data = frames.from_partitions(tmp_path / "log", label="click")
    with pytest.raises(ValueError, match=r"ignore=\['country'\]"):
        ek.load(stored / "partitions", frames.bag_for(data))
    data = frames.from_partitions(tmp_path / "log", label="click", ignore=["country"])
    assert slots_that_differ(stored / "partitions", data) == []
