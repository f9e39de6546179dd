"""A manifest that another program wrote wrongly, and a folder that changes during a load."""

import copy
import functools
import json
import operator
import os
import re
import shutil

import pytest
import safetensors.torch
import torch
import xxhash

import embkit as ek
from embkit._checkpoint import folder, loading
from tests.checkpoint.test_checkpoint import assert_same, edit_manifest, snapshot

REMOVED = object()
# What these hold is the user's, or may be left out.
HARMLESS = re.compile(r"metadata.*|.*\.policy removed|.*\.seed None")


def build(seed):
    torch.manual_seed(seed)
    table = ek.HashEmbedding(2, seed=seed, evict=ek.LRU(99))
    model = torch.nn.Sequential(table, torch.nn.Linear(2, 1, bias=False))
    optimizers = [ek.optim.Adagrad(model, lr=0.1 + seed), torch.optim.SGD(model.parameters(), 0.1)]
    model(torch.arange(3) + 2 * seed).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    return model, *optimizers


def places(node, path=()):
    """The path to every value within some JSON."""
    children = node.items() if isinstance(node, dict) else ()
    for key, child in enumerate(node) if isinstance(node, list) else children:
        yield (*path, key), child
        yield from places(child, (*path, key))


def damaged(good, path, value):
    manifest = copy.deepcopy(good)
    parent = functools.reduce(operator.getitem, path[:-1], manifest["content"])
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    text = json.dumps(manifest["content"], sort_keys=True, separators=(",", ":"))
    return json.dumps(manifest | {"checksum": xxhash.xxh64_hexdigest(text.encode())})


def every_damage(path, within_dense_state):
    """Writes a manifest with each field in turn removed, or of another type."""
    good = json.loads(path.read_text())
    for place, old in places(good["content"]):
        if (place[:2] == ("dense", "state") and len(place) > 2) != within_dense_state:
            continue
        for value in (REMOVED, None, "x", -1, [1.5], {"x": 1}):
            if type(value) is not type(old):
                path.write_text(damaged(good, place, value))
                yield place, "removed" if value is REMOVED else value


@pytest.fixture
def saved(tmp_path):
    source = build(0)
    ek.save(tmp_path, *source, metadata={"day": 1})
    source[0][0].erase(torch.tensor([0]))
    ek.save_delta(tmp_path, *source)
    return tmp_path


@pytest.mark.parametrize("upto", [0, 1], ids=["base", "delta"])
def test_each_field_that_is_absent_or_mistyped_is_named_and_changes_nothing(saved, upto):
    (path,) = saved.glob("*-delta-*" if upto else "embkit.json")
    target = build(1)
    before = snapshot(target)
    loaded = []
    for place, value in every_damage(path, within_dense_state=False):
        is_an_item = isinstance(place[-1], int)
        if HARMLESS.fullmatch(f"{'.'.join(map(str, place))} {value}"):
            continue
        try:
            ek.load(saved, *target, upto=upto)
        except ValueError as error:
            fields = [part for part in place if isinstance(part, str)]
            named = "covers" if "covers" in place else fields[-1]
            assert named in str(error) or (is_an_item and value == "removed"), (place, value, error)
            assert_same(snapshot(target), before)
        else:
            loaded.append((place, value))
            target = build(1)
    # Without a delta's erasures, or a policy's state, what is left is still a whole checkpoint.
    table = ("tables", "0")
    erasures = [((*table, "segments", 0), "removed")] * upto
    assert loaded == [*erasures, ((*table, "policy", 0), "removed")]


def test_damage_to_the_dense_state_is_a_value_error_and_changes_nothing(saved):
    target = build(1)
    before = snapshot(target)
    refused = 0
    for _ in every_damage(next(saved.glob("*-delta-*")), within_dense_state=True):
        try:
            ek.load(saved, *target)
        except ValueError:
            refused += 1
            assert_same(snapshot(target), before)
        else:  # Some settings may be of any type.
            before = snapshot(target)
    assert refused > 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.pop("vectors"), "says that it holds .*vectors"),
        (lambda fields: fields.update(keys=fields["keys"].float()), "keys must be an integer"),
        (lambda fields: fields.update(last_step=torch.zeros(3, 9)), "last_step has shape"),
    ],
)
def test_a_segment_that_is_not_as_the_manifest_says_is_refused(saved, change, message):
    def rewrite(manifest):
        segment = manifest["content"]["tables"]["0"]["segments"][0]
        fields = safetensors.torch.load((saved / segment["file"]).read_bytes())
        change(fields)
        data = safetensors.torch.save(fields)
        (saved / segment["file"]).write_bytes(data)
        segment.update(bytes=len(data), xxh64=xxhash.xxh64_hexdigest(data))

    edit_manifest(saved, rewrite, sign=True)
    target = build(1)
    before = snapshot(target)
    for parts in (target, [ek.freeze(target[0])]):
        with pytest.raises(ValueError, match=message):
            ek.load(saved, *parts)
    assert_same(snapshot(target), before)


@pytest.mark.parametrize("small_file", [0, 1 << 20], ids=["open-files", "in-memory"])
def test_a_load_outlasts_files_that_are_deleted_after_its_checks(saved, monkeypatch, small_file):
    """As a save would delete them, where locks do not work."""
    expected = build(2)
    ek.load(saved, *expected)
    apply = loading._apply
    monkeypatch.setattr(folder, "_SMALL_FILE", small_file)
    monkeypatch.setattr(loading, "_apply", lambda *args: (shutil.rmtree(saved), apply(*args)))
    target = build(1)
    ek.load(saved, *target)
    assert target[0][0].keys().tolist() == [1, 2]
    assert_same(snapshot(target), snapshot(expected))


def test_a_load_needs_no_more_open_files_than_the_system_gives(saved, monkeypatch):
    monkeypatch.setattr(folder, "_SMALL_FILE", 0)
    monkeypatch.setattr(os, "sysconf", lambda name: 2)
    monkeypatch.setattr(
        folder.Reader, "__exit__", lambda reader, *_: kept.append(len(reader._open))
    )
    kept = []
    model = build(1)[0]
    ek.load(saved, model)
    assert model[0].keys().tolist() == [1, 2] and kept == [0]


def test_a_slot_that_the_checkpoint_lacks_names_the_option_that_leaves_it_out(tmp_path):
    ek.save(tmp_path, ek.HashEmbeddingBag(["user"], 2))
    wider = ek.HashEmbeddingBag(["user", "country"], 2)
    for module in (wider, ek.freeze(wider)):
        with pytest.raises(ValueError, match=r"lacks \['country'\].* ignore=\['country'\]"):
            ek.load(tmp_path, module)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("lr", None), ("betas", 1.5), ("betas", []), ("amsgrad", "x")],
        *[("exp_avg", "x"), ("exp_avg", torch.zeros(9))],
    ],
)
def test_what_would_fail_at_adams_next_step_is_refused(tmp_path, name, value):
    pairs = []
    for seed in range(2):
        model = build(seed)[0]
        adam = torch.optim.Adam(model.parameters())
        adam.step()
        pairs.append((model, adam))
    source, target = pairs
    (state,) = source[1].state.values()
    (state if name in state else source[1].param_groups[0])[name] = value
    ek.save(tmp_path, *source)
    before = snapshot(target)
    with pytest.raises(ValueError, match=f"the {name} of Adam is"):
        ek.load(tmp_path, *target)
    assert_same(snapshot(target), before)
