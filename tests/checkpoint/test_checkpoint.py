import copy
import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
import torch
import xxhash
from torch.testing import assert_close

import embkit as ek
from embkit._checkpoint import folder, manifest
from tests import reference

ROOT = Path(__file__).parents[2]
DATA = ek.datasets.synthetic(160, num_slots=3, num_dense=2, ids_per_slot=60)


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(folder, "SEGMENT_BYTES", 1024)


def setup(device="cpu", seed=0, dim=4, sparse=ek.optim.Adam, **table):
    torch.manual_seed(seed)
    options = {
        "shared": {"C3": "C1"},
        "cvm": ek.CVM(),
        "rows": ek.CTRRows(embedx_threshold=2),
    } | table
    model = ek.models.DCNv2(DATA.slots, dim, num_dense=2, hidden=[8], **options).to(device)
    return model, sparse(model, lr=0.1 + seed), torch.optim.Adam(model.parameters(), lr=0.01 + seed)


def train(parts, start, stop):
    model, *optimizers = parts
    for batch in itertools.islice(DATA.batches(16), start, stop):
        batch = batch.to(model.bag.device)
        torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return parts


def snapshot(parts):
    states = copy.deepcopy([part.state_dict() for part in parts])
    for state in states[1:]:
        state["param_groups"] = [group["lr"] for group in state["param_groups"]]
    return states


def assert_same(first, second):
    assert_close(first, second, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("sparse", [ek.optim.Adam, ek.optim.CTRAdagrad, ek.optim.SGD])
def test_base_and_deltas_continue_as_if_never_stopped(device, tmp_path, sparse):
    parts = train(setup(device, sparse=sparse), 0, 1)
    ek.save(tmp_path, *parts)
    ek.save_delta(tmp_path, *train(parts, 1, 2))
    resumed = train(setup(device, seed=1, sparse=sparse), 9, 10)
    resumed[0](next(DATA.batches(4)).to(device)).sum().backward()
    resumed[0].zero_grad()
    ek.load(tmp_path, *resumed)
    assert_same(snapshot(resumed), snapshot(parts))
    ek.save_delta(tmp_path, *train(resumed, 2, 3))
    again = setup(device, seed=2, sparse=sparse)
    ek.load(tmp_path, *again)
    assert_same(snapshot(again), snapshot(train(parts, 2, 3)))


def python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    start = "import sys, embkit as ek\nfrom tests.checkpoint.test_checkpoint import *\n"
    return subprocess.run(
        [sys.executable, "-c", start + code, *map(str, arguments)], env=environment
    )


@pytest.mark.slow
def test_a_new_process_continues_to_the_same_rows(tmp_path):
    parts = train(setup(), 0, 5)
    ek.save(tmp_path, *parts)
    code = (
        "p = setup(seed=1); ek.load(sys.argv[1], *p); ek.save_delta(sys.argv[1], *train(p, 5, 10))"
    )
    assert python(code, tmp_path).returncode == 0
    loaded = setup(seed=2)
    ek.load(tmp_path, *loaded)
    assert_same(snapshot(loaded), snapshot(train(parts, 5, 10)))


def read_without_embkit(path, name):
    """As docs/checkpoints.md describes."""
    rows = {}
    saves = [path / "embkit.json", *sorted(path.glob("embkit-*-delta-*.json"))]
    tables = [json.loads(each.read_text())["content"]["tables"][name] for each in saves]
    for segment in (segment for table in tables for segment in table["segments"]):
        assert segment["bytes"] < 1024 + 400
        fields = safetensors.numpy.load_file(path / segment["file"])
        for i, key in enumerate(fields["keys"].tolist()):
            rows.pop(key) if segment["holds"] == "erased" else rows.update(
                {key: fields["vectors"][i].tolist()}
            )
    return rows


def test_deltas_follow_a_dict_and_hold_only_changes(device, tmp_path):
    rng, table = random.Random(0), ek.HashEmbedding(2, init=0, device=device)
    optimizer, keys, expected = ek.optim.SGD(table, lr=1), reference.vocabulary(150), {}
    ek.save(tmp_path, table)
    for _ in range(6):
        changed, before = set(), set(tmp_path.glob("*.safetensors"))
        for action in rng.choices(["set", "step", "erase"], k=4):
            chosen = rng.sample(keys, 40) + keys[:7] * (action == "step")
            tensor = torch.tensor(chosen, device=device)
            if action == "set":
                table.set(tensor, torch.ones(40, 2, device=device))
            elif action == "erase":
                table.erase(tensor)
            else:
                table(tensor).sum().backward()
                optimizer.step()
            for key in chosen:
                old = expected.pop(key, [0, 0])
                if action != "erase":
                    expected[key] = [1, 1] if action == "set" else [old[0] - 1] * 2
            changed |= set(chosen)
        ek.save_delta(tmp_path, table)
        written = [
            safetensors.numpy.load_file(p) for p in set(tmp_path.glob("*.safetensors")) - before
        ]
        assert {key for fields in written for key in fields["keys"].tolist()} <= changed
        assert read_without_embkit(tmp_path, "") == expected
    for fresh in (
        ek.HashEmbedding(2, device=device),
        ek.freeze(ek.HashEmbedding(2, device=device)),
    ):
        ek.load(tmp_path, fresh)
        assert (
            dict(zip(fresh.keys().tolist(), fresh.get(fresh.keys()).tolist(), strict=True))
            == expected
        )


def test_an_erased_key_stays_erased(tmp_path):
    table, fresh = ek.HashEmbedding(2), ek.HashEmbedding(2)
    table(torch.tensor([1, 2]))
    ek.save(tmp_path, table)
    table.erase(torch.tensor([1]))
    ek.save_delta(tmp_path, table)
    ek.load(tmp_path, fresh)
    assert fresh.keys().tolist() == [2]


def test_a_missing_delta_is_named(tmp_path):
    table = ek.HashEmbedding(2)
    table(torch.tensor([1, 2]))
    ek.save(tmp_path, table)
    base = set(tmp_path.iterdir())
    table.erase(torch.tensor([1]))
    ek.save_delta(tmp_path, table)
    (delta,) = set(tmp_path.glob("*.safetensors")) - base
    delta.unlink()
    for call in (ek.load, ek.save_delta):
        with pytest.raises(FileNotFoundError, match=delta.name):
            call(tmp_path, table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_serving_copy_is_refreshed_and_saves_too(fast_device, tmp_path, dtype):
    parts = train(setup(fast_device), 0, 3)
    serving = ek.freeze(parts[0], dtype, min_count=2)
    ek.save(tmp_path / "training", *parts)
    parts[0].bag.table("C2").erase(parts[0].bag.table("C2").keys()[:9])
    ek.save_delta(tmp_path / "training", *train(parts, 3, 6))
    ek.load(tmp_path / "training", serving)
    assert_same(serving.state_dict(), ek.freeze(parts[0], dtype, min_count=2).state_dict())

    ek.save(tmp_path / "frozen", serving)
    other, thawed = ek.freeze(setup(fast_device, 1)[0], dtype), setup(fast_device, 1)[0].eval()
    batch = next(DATA.batches(99)).to(fast_device)
    for each in (other, thawed):
        ek.load(tmp_path / "frozen", each)
        assert_close(each(batch), serving(batch))
    assert_same(other.state_dict(), serving.state_dict())
    assert not thawed.state_dict()["bag.C2.has_vector"].all()


def edit_manifest(path, change, sign=False):
    found = json.loads((path / "embkit.json").read_text())
    change(found)
    if sign:
        text = json.dumps(found["content"], sort_keys=True, separators=(",", ":"))
        found["checksum"] = xxhash.xxh64_hexdigest(text.encode())
    (path / "embkit.json").write_text(json.dumps(found))


def test_damage_names_the_file_and_changes_nothing(tmp_path):
    ek.save(tmp_path, *train(setup(), 0, 2))
    target = train(setup(seed=1), 5, 6)
    frozen = ek.freeze(target[0])
    before = snapshot(target), frozen.state_dict()
    for path in sorted(set(tmp_path.iterdir()) - {tmp_path / "embkit.lock"}):
        good = path.read_bytes()
        for bad in (good[:-9], good[:-70] + bytes([good[-70] ^ 1]) + good[-69:], None):
            path.unlink() if bad is None else path.write_bytes(bad)
            for parts in (target, [frozen]):
                with pytest.raises((ValueError, FileNotFoundError), match=path.name):
                    ek.load(tmp_path, *parts)
        path.write_bytes(good)
    assert_same((snapshot(target), frozen.state_dict()), before)


@pytest.mark.parametrize("call", [ek.load, ek.save])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "embkit.json has format version 3"),
        (lambda m: m.clear() or m.update(content=1), "not an embkit manifest"),
        (
            lambda m: m["content"]["dense"]["segments"][0].update(file="../notes.txt"),
            "expected the name of a segment",
        ),
    ],
    ids=["newer", "foreign", "pointing-elsewhere"],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(tmp_path, change, message, call):
    parts = setup()
    outside = tmp_path / "notes.txt"
    outside.write_text("mine")
    ek.save(tmp_path / "checkpoint", *parts)
    edit_manifest(tmp_path / "checkpoint", change, sign=True)
    with pytest.raises(ValueError, match=message):
        call(tmp_path / "checkpoint", *parts)
    assert outside.read_text() == "mine"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: setup(dim=5), "table 'bag.C1' .* vectors of width 4; expected 5"),
        (lambda: setup(shared=None)[:1], r"tables, it lacks \['bag.C3'\]"),
        (lambda: setup(rows=None), "table 'bag.C1' .* has_vector"),
        (lambda: setup(cvm=ek.CVM(clk_filter=True))[:1], "'cross.0.weight' .* has shape"),
        (lambda: setup(cross_layers=3)[:1], r"dense state, it lacks \['cross.2.bias'"),
        (
            lambda: setup(sparse=ek.optim.SGD),
            r"optimisers \['Adam', 'Adam'\], not \['SGD', 'Adam'\]",
        ),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, make, message):
    ek.save(tmp_path, *train(setup(seed=1), 0, 1))
    target = train(make(), 1, 2)
    before = snapshot(target)
    with pytest.raises(ValueError, match=message):
        ek.load(tmp_path, *target)
    assert_same(snapshot(target), before)


BREAKS = {
    "loaded-another": lambda path, parts: (
        ek.save(path / "other", *parts),
        ek.load(path / "other", *parts),
    ),
    "rolled-back": lambda path, parts: (ek.save_delta(path, *parts), ek.load(path, *parts, upto=0)),
    "overwritten": lambda path, parts: ek.save(path, *setup(seed=1)),
    "cast": lambda path, parts: parts[0].half().float(),
}


@pytest.mark.parametrize("how", BREAKS)
def test_a_delta_needs_its_own_base(tmp_path, how):
    parts = train(setup(), 0, 1)
    ek.save(tmp_path, *parts)
    BREAKS[how](tmp_path, parts)
    with pytest.raises(ValueError, match=r"'bag.C1' does not continue .* use save\(\)"):
        ek.save_delta(tmp_path, *parts)
    ek.save(tmp_path, *parts)  # as the message advises


def disk_operations(monkeypatch, hook):
    """Call `hook()` before each step that a save takes on the disk."""

    def hooked(name, original):
        return lambda *arguments, **options: (hook(name), original(*arguments, **options))[1]

    for name in ("fsync", "replace", "unlink"):
        monkeypatch.setattr(os, name, hooked(name, getattr(os, name)))


@pytest.mark.parametrize("save", [ek.save, ek.save_delta])
def test_the_folder_is_loadable_at_every_moment_of_a_save(tmp_path, monkeypatch, save):
    """A copy taken between two operations is what a kill at that point would leave."""
    monkeypatch.setattr(folder, "SEGMENT_BYTES", 4096)
    path, parts, moments = tmp_path / "live", train(setup(), 0, 2), []
    ek.save(path, *parts)
    theirs = ["notes.txt", "model.safetensors", f"embkit-{'0' * 32}-00000.safetensors"]
    for name in theirs:
        (path / name).write_text("mine")
    states = {False: snapshot(parts), True: snapshot(train(parts, 2, 4))}
    with monkeypatch.context() as patch:
        disk_operations(
            patch,
            lambda name: moments.append(
                (name, shutil.copytree(path, tmp_path / str(len(moments))))
            ),
        )
        save(path, *parts)
    names, target = [name for name, _ in moments], setup(seed=1)
    assert names.count("replace") == 1 and names[names.index("replace") - 1] == "fsync"
    for number, (_, left) in enumerate(moments):
        ek.load(left, *target)
        assert_same(snapshot(target), states[number > names.index("replace")])
        ek.save(left, *target)  # which clears away what the killed one left
        listed = manifest.Manifests(left).files()
        assert {p.name for p in left.iterdir()} == {*listed, *theirs, "embkit.json", "embkit.lock"}


@pytest.mark.slow
def test_a_real_kill(tmp_path):
    parts = train(setup(), 0, 2)
    ek.save(tmp_path, *parts)
    code = "os.replace = lambda *_: os.kill(os.getpid(), 9); ek.save(sys.argv[1], *setup(seed=1))"
    assert python(code, tmp_path).returncode != 0
    target = setup(seed=2)
    ek.load(tmp_path, *target)
    assert_same(snapshot(target), snapshot(parts))


def test_a_full_disk_loses_neither_the_checkpoint_nor_the_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SEGMENT_BYTES", 4096)
    parts, target = train(setup(), 0, 2), setup(seed=1)
    ek.save(tmp_path, *parts)
    before, files = snapshot(parts), set(tmp_path.iterdir())
    train(parts, 2, 4)
    for room in itertools.count():
        calls = []

        def fill(name, calls=calls, room=room):
            calls.append(name)
            if name == "fsync" and "replace" not in calls and len(calls) > room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            disk_operations(patch, fill)
            try:
                ek.save_delta(tmp_path, *parts)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        ek.load(tmp_path, *target)
        assert_same(snapshot(target), before)
        assert set(tmp_path.iterdir()) == files
    ek.load(tmp_path, *target)
    assert room > 4
    assert_same(snapshot(target), snapshot(parts))


def test_tied_weights_views_wrappers_and_odd_state(tmp_path):
    def make():
        bag, layer = ek.HashEmbeddingBag(["../a b"], 2), torch.nn.BatchNorm1d(700)
        model = torch.nn.ModuleDict(
            {"bag": bag, "view": bag.table("../a b"), "one": layer, "two": layer}
        )
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    source, target = make(), make()
    source[0]["view"](torch.tensor(reference.SPECIAL_KEYS))
    source[0]["one"](torch.randn(3, 700)).square().sum().backward()
    source[1].step()
    source[1].param_groups[0]["note"] = (
        float("inf"),
        None,
        "x",
        torch.ones(2, dtype=torch.bfloat16).tolist(),
    )
    ek.save(tmp_path, torch.compile(source[0]), source[1])
    ek.load(tmp_path, *target)
    assert_same(snapshot(target), snapshot(source))
    assert target[1].param_groups[0]["note"] == (float("inf"), None, "x", [1, 1])


def test_state_that_cannot_be_stored_is_named(tmp_path):
    source = setup()
    source[2].param_groups[0]["note"] = print
    with pytest.raises(TypeError, match=r"\['note'\] is a builtin"):
        ek.save(tmp_path, *source)


def test_overlapping_saves_without_a_lock_leave_one_whole(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    first, second, target, commit = (
        setup(),
        train(setup(seed=1), 0, 1),
        setup(seed=2),
        folder.Writer.commit,
    )

    def overtaken(writer, content):
        monkeypatch.setattr(folder.Writer, "commit", commit)
        ek.save(tmp_path, *second)
        commit(writer, content)

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    monkeypatch.setattr(folder.Writer, "commit", overtaken)
    with (
        pytest.warns(UserWarning, match="cannot be locked"),
        pytest.raises(OSError, match="same time"),
    ):
        ek.save(tmp_path, *first)
    ek.load(tmp_path, *target)
    assert_same(snapshot(target), snapshot(second))


class Picky(torch.nn.Module):
    _version, refuses = 2, False

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 2
        if self.refuses:
            raise RuntimeError("no")


@pytest.fixture
def target(tmp_path):
    """A model that fits the checkpoint in `tmp_path`."""
    source, target = (
        torch.nn.Sequential(ek.HashEmbedding(2), torch.nn.Linear(2, 2), Picky()) for _ in "ab"
    )
    source[0].set(torch.tensor([1]), torch.full((1, 2), 1e6))
    ek.save(tmp_path, source, metadata={"step": 3})
    return target


def test_a_layer_that_refuses_its_state_changes_nothing(tmp_path, target):
    before = snapshot([target])
    target[2].refuses = True
    with pytest.raises(RuntimeError, match="no"):
        ek.load(tmp_path, target)
    assert_same(snapshot([target]), before)


def test_a_model_frozen_in_inference_mode_loads_and_gets_the_metadata(tmp_path, target):
    with torch.inference_mode():
        frozen = ek.freeze(target)
    assert ek.load(tmp_path, frozen) == {"step": 3}


def test_a_value_too_large_for_the_targets_dtype_is_named(tmp_path, target):
    with pytest.raises(ValueError, match="key 1 is too large"):
        ek.load(tmp_path, target.half())


def test_a_delta_refuses_fewer_optimisers(tmp_path):
    parts = train(setup(), 0, 1)
    ek.save(tmp_path, *parts)
    with pytest.raises(ValueError, match="same optimisers"):
        ek.save_delta(tmp_path, *parts[:2])


def test_a_delta_refuses_a_truncated_base(tmp_path):
    parts = train(setup(), 0, 1)
    ek.save(tmp_path, *parts)
    max(tmp_path.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(ValueError, match="has 0 bytes"):
        ek.save_delta(tmp_path, *parts)
