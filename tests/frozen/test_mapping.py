"""Frozen models in files that are mapped."""

import json
import os
import random
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.checkpoint.test_checkpoint import DATA, assert_same, setup, train
from tests.checkpoint.test_damage import REMOVED, damaged, places

KEYS = torch.tensor(reference.vocabulary(60))
BATCH = reference.random_batch(random.Random(0), ["c", "b", "a"], 9, KEYS.tolist())
LONE = {
    "embedding": (lambda: ek.HashEmbedding(3).double(), KEYS),
    "view": (lambda: ek.HashEmbeddingBag(["a", "b"], 3).table("b"), KEYS),
    "torch": (
        lambda: ek.EmbeddingBag(3, "max", padding_idx=0, max_norm=0.01, norm_type=torch.inf),
        KEYS.view(6, 10),
    ),
    "bag": (
        lambda: ek.HashEmbeddingBag(["a", "b", "c"], 3, shared={"a": "c"}, pooling={"b": "mean"}),
        BATCH,
    ),
    "cvm": (
        lambda: ek.HashEmbeddingBag(["a", "b"], 3, cvm=ek.CVM(threshold_vec=[0, 1], pad_value=2)),
        BATCH,
    ),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("name", LONE)
def test_a_lone_table_needs_no_module(tmp_path, name, dtype):
    make, inputs = LONE[name]
    table = make()
    for _ in range(2):  # It is empty at first.
        ek.save_frozen(tmp_path / "new/table", frozen := ek.freeze(table, dtype))
        mapped = ek.load_frozen(tmp_path / "new/table", verify=True)
        assert type(mapped) is type(frozen) and mapped.dtype == frozen.dtype
        assert_same((mapped(inputs), mapped.state_dict()), (frozen(inputs), frozen.state_dict()))
        table(inputs)
    assert os.listdir(tmp_path / "new") == ["table"]


def test_a_model_is_a_frozen_copy_of_the_module_given(fast_device, tmp_path):
    frozen = ek.freeze(train(setup(fast_device), 0, 3)[0], torch.int8, min_count=2)
    ek.save_frozen(tmp_path / "model", frozen)
    batch = next(DATA.batches(50)).to(fast_device)
    blank = setup(fast_device, seed=1)[0]
    for module in (blank, ek.freeze(blank)):
        mapped = ek.load_frozen(tmp_path / "model", module)
        assert_same(mapped(batch), frozen(batch))
        assert module.bag.num_keys() == 0 and not mapped.training
    for module, message in [
        (None, "give it as module"),
        (setup(dim=5)[0], "has shape"),
        (setup(shared=None)[0], r"lacks \['bag.C3'\]"),
        (setup(counters=["conversion"])[0], "counters"),
    ]:
        with pytest.raises(ValueError, match=message):
            ek.load_frozen(tmp_path / "model", module)


def test_tables_are_found_by_name(tmp_path):
    bag = ek.HashEmbeddingBag(["a", "b"], 2)
    expected = bag(BATCH).detach()
    ek.save_frozen(tmp_path / "bag", ek.freeze(bag))
    swapped = ek.load_frozen(tmp_path / "bag", ek.HashEmbeddingBag(["b", "a"], 2))
    assert_same(swapped(BATCH), expected.flip(1))
    with pytest.raises(ValueError, match="the dim 2"):
        ek.load_frozen(tmp_path / "bag", ek.HashEmbeddingBag(["b", "a"], 3))


@pytest.fixture
def saved(tmp_path):
    table = ek.HashEmbedding(3, counters=["show"])
    table(KEYS)
    ek.save_frozen(tmp_path / "table", ek.freeze(table))
    return tmp_path / "table"


def parts_of(data):
    """As docs/formats.md describes: the header, and the tensors' bytes."""
    (length,) = struct.unpack("<Q", data[8:16])
    return json.loads(data[16 : 16 + length]), data[-(-(16 + length) // 4096) * 4096 :]


def write(path, header, body):
    front = b"EMBKITFZ" + struct.pack("<Q", len(header)) + header.encode()
    path.unlink()
    path.write_bytes(front + bytes(-len(front) % 4096) + body)


def test_the_file_is_as_documented(saved):
    header, body = parts_of(saved.read_bytes())
    tensors = {
        name: np.frombuffer(body, entry["dtype"], np.prod(entry["shape"]), entry["offset"])
        for name, entry in header["content"]["stores"][0]["tensors"].items()
    }
    keys, vectors = torch.tensor(tensors["keys"]), torch.tensor(tensors["vectors"]).view(-1, 3)
    used = vectors.any(1)
    assert sorted(keys[used].tolist()) == sorted(KEYS.tolist())
    assert_close(ek.load_frozen(saved)(keys[used]), vectors[used])


def test_a_truncated_or_foreign_file_is_refused_on_opening(saved):
    data = saved.read_bytes()
    for length in (0, 5, 16, 100, 4096, len(data) - 4096, len(data) - 1):
        saved.write_bytes(data[:length])
        with pytest.raises(ValueError, match="table is truncated"):
            ek.load_frozen(saved)
    header, body = parts_of(data)
    write(saved, json.dumps(header | {"version": 2}), body)
    with pytest.raises(ValueError, match="format version 2"):
        ek.load_frozen(saved)
    torch.save([], saved)
    with pytest.raises(ValueError, match="not a file that save_frozen wrote"):
        ek.load_frozen(saved)
    with pytest.raises(IsADirectoryError, match="one file"):
        ek.load_frozen(saved.parent)


@pytest.mark.parametrize("name", ["keys", "pilots", "vectors", "counts"])
def test_damaged_rows_are_found_by_verify_and_harmless_without(saved, name):
    header, body = parts_of(saved.read_bytes())
    start = header["content"]["stores"][0]["tensors"][name]["offset"]
    body = body[:start] + random.Random(0).randbytes(4096) + body[start + 4096 :]
    write(saved, json.dumps(header), body)
    with pytest.raises(ValueError, match=f"{name} does not match its checksum"):
        ek.load_frozen(saved, verify=True)
    store = ek.load_frozen(saved)._store
    rows = store.find(torch.cat([KEYS, store.keys]), 0)
    assert rows.min() >= -1 and rows.max() < len(store.keys)


@pytest.mark.parametrize("field", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("value", [-1, 1000, 1 << 62])
def test_a_directory_that_points_elsewhere_is_refused_though_its_sums_fit(saved, field, value):
    header, body = parts_of(saved.read_bytes())
    start = header["content"]["stores"][0]["tensors"]["directory"]["offset"]
    struct.pack_into("<q", body := bytearray(body), start + 8 * field, value)
    place = ("stores", 0, "tensors", "directory", "xxh3")
    write(saved, damaged(header, place, xxhash.xxh3_64_hexdigest(body[start : start + 48])), body)
    with pytest.raises(ValueError, match="directory points outside"):
        ek.load_frozen(saved)


def test_a_wrong_header_is_a_value_error_or_changes_no_answer(saved):
    header, body = parts_of(saved.read_bytes())
    expected, refused = ek.load_frozen(saved).get(KEYS), 0
    for place, _ in places(header["content"]):
        for value in (REMOVED, None, "x", "int16", 1, 1 << 40, [1 << 40]):
            write(saved, damaged(header, place, value), body)
            try:
                found = ek.load_frozen(saved).get(KEYS)
            except ValueError as error:
                assert str(saved) in str(error)
                refused += 1
            else:
                assert torch.equal(found, expected), (place, value)
    assert refused > 300


def test_saving_leaves_a_mapped_file_as_it_was(saved, monkeypatch):
    mapped = ek.load_frozen(saved)
    expected = mapped(KEYS)
    ek.save_frozen(saved, mapped)  # even onto the file that it is read from
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        ek.save_frozen(saved, ek.freeze(ek.HashEmbedding(3)))
    assert ek.load_frozen(saved).num_keys() == 60 and os.listdir(saved.parent) == ["table"]
    ek.save_frozen(saved, ek.freeze(ek.HashEmbedding(3)))
    assert torch.equal(mapped(KEYS), expected) and ek.load_frozen(saved).num_keys() == 0
    with pytest.raises(ValueError, match="is a training table"):
        ek.save_frozen(saved, ek.HashEmbedding(3))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_processes_that_map_one_table_hold_it_once(tmp_path):
    table, keys = ek.HashEmbedding(64), torch.arange(50_000)
    table(keys)
    ek.save_frozen(path := tmp_path / "table", ek.freeze(table))
    code = "import embkit, sys, torch\n"
    code += "table = embkit.load_frozen(sys.argv[1]); table(torch.arange(50_000))\n"
    code += "print(flush=True); sys.stdin.read()"
    mapped = ek.load_frozen(path)
    mapped(keys)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as other:
        assert other.stdout.readline()
        kilobytes = {"Rss": 0, "Pss": 0}  # Pss divides each page among those who share it.
        for process in (os.getpid(), other.pid):
            for mapping in Path(f"/proc/{process}/smaps").read_text().split(f"{path}\n")[1:]:
                for field in kilobytes:
                    kilobytes[field] += int(re.search(rf"{field}: +(\d+)", mapping)[1])
    size = path.stat().st_size / 1024
    assert kilobytes["Rss"] > 1.5 * size and kilobytes["Pss"] <= size


def test_a_model_keeps_its_task_and_the_order_of_its_slots(tmp_path):
    samples = next(DATA.batches(50))
    model = ek.models.DCNv2(DATA.slots, 2, num_dense=2)
    ek.fit(model, [samples.annotated(task="regression")], progress=False)
    ek.save_frozen(tmp_path / "model", ek.freeze(model).double())
    mapped = ek.load_frozen(tmp_path / "model", ek.models.DCNv2(DATA.slots, 2, num_dense=2))
    by_hand = ek.Batch(
        ek.SparseBatch(DATA.slots, samples.sparse.keys, samples.sparse.offsets), samples.dense
    )
    assert_close(ek.predict(mapped, by_hand), model.eval()(by_hand))
    with pytest.raises(ValueError, match="has learnt the order"):
        ek.load_frozen(tmp_path / "model", ek.models.DCNv2(DATA.slots[::-1], 2, num_dense=2))


def test_a_view_is_saved_without_the_rest_of_its_bag(tmp_path):
    bag = ek.HashEmbeddingBag(["public", "secret"], 1)
    bag.table("public").set(torch.tensor([1]), torch.ones(1, 1))
    bag.table("secret").set(torch.tensor([0x5EC2E75EC2E7]), torch.ones(1, 1))
    ek.save_frozen(tmp_path / "view", ek.freeze(bag).table("public"))
    assert struct.pack("<q", 0x5EC2E75EC2E7) not in (tmp_path / "view").read_bytes()
    assert ek.load_frozen(tmp_path / "view")(torch.tensor(1)).item() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_may_be_larger_than_memory(saved):
    os.truncate(saved, 1 << 40)
    assert ek.load_frozen(saved).num_keys() == len(KEYS)
