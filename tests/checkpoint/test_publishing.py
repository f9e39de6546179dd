"""Deltas as versions: their own files and metadata, several folders, and going back."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

import embkit as ek
from embkit._storage.features.changes import MOST_CHECKPOINTS
from tests.checkpoint.test_checkpoint import DATA, assert_same, setup, snapshot, train
from tests.checkpoint.test_resuming import keys_in_next_delta
from tests.release import cases

FIXTURES = Path(__file__).parents[1] / "fixtures"


def send_new_files(source, target):
    """Copies by name alone, so a file that changed would stay as it was."""
    target.mkdir(exist_ok=True)
    new = sorted(path.name for path in source.iterdir() if not (target / path.name).exists())
    return [shutil.copy(source / name, target / name) for name in new]


def test_a_replica_of_new_files_has_every_version(tmp_path):
    parts, public, replica = train(setup(), 0, 1), tmp_path / "public", tmp_path / "replica"
    target = setup(seed=1)
    ek.save(public, *parts, metadata={"minute": 0})
    versions = [({"minute": 0}, snapshot(parts))]
    for minute in range(1, 5):
        table = train(parts, minute, minute + 1)[0].bag.table("C2")
        table.erase(table.keys()[:3])
        ek.save_delta(public, *parts, metadata=None if minute == 3 else {"minute": minute})
        versions.append(({"minute": 2 if minute == 3 else minute}, snapshot(parts)))
        send_new_files(public, replica)
        assert_same((ek.load(replica, *target), snapshot(target)), versions[-1])
    for upto in (2, 0, 4, 1, 3):
        assert_same((ek.load(replica, *target, upto=upto), snapshot(target)), versions[upto])
    for upto, message in [(5, "has only 4 deltas"), (-1, "upto must be")]:
        with pytest.raises(ValueError, match=message):
            ek.load(replica, *target, upto=upto)


def test_a_half_copied_delta_is_never_applied(tmp_path):
    parts, public, replica = train(setup(), 0, 1), tmp_path / "public", tmp_path / "replica"
    ek.save(public, parts[0])
    send_new_files(public, replica)
    target, old = setup(seed=1)[0], ek.freeze(parts[0])
    ek.load(replica, target)
    before = snapshot([target])
    ek.save_delta(public, train(parts, 1, 2)[0])
    for path in send_new_files(public, replica):
        whole = path.read_bytes()
        # Some copiers make a file full length first.
        for arrived in (None, whole[:-1], whole[:-20].ljust(len(whole), b"\1")):
            path.unlink() if arrived is None else path.write_bytes(arrived)
            if arrived is None and path.suffix == ".json":  # Then nothing tells of the delta.
                ek.load(replica, target)
                assert ek.refresh(old, replica) is old
                continue
            with pytest.raises((ValueError, FileNotFoundError), match=path.name):
                ek.load(replica, target)
            with pytest.warns(UserWarning, match=path.name):
                assert ek.refresh(old, replica) is old
            ek.load(replica, target, upto=0)
        path.write_bytes(whole)
    assert_same(snapshot([target]), before)
    assert_same(ek.refresh(old, replica).state_dict(), ek.freeze(parts[0]).state_dict())


def counting_table(path, deltas):
    """Key 0 holds the number of the version."""
    table = ek.HashEmbedding(1, init=0)
    for number in range(deltas + 1):
        table.set(torch.tensor([0]), torch.tensor([[float(number)]]))
        (ek.save_delta if number else ek.save)(path, table)
    return table


def test_a_gap_in_the_deltas_is_named_and_a_new_base_clears_it(tmp_path):
    table = counting_table(tmp_path, 3)
    next(tmp_path.glob("*-delta-000002.json")).unlink()
    for call in (ek.load, ek.save_delta):
        with pytest.raises(FileNotFoundError, match="delta-000002"):
            call(tmp_path, table)
    with pytest.warns(UserWarning, match="delta-000002"):
        assert ek.refresh(ek.freeze(ek.HashEmbedding(1)), tmp_path)(torch.tensor(0)).item() == 1
    ek.save(tmp_path, table)
    assert not list(tmp_path.glob("*-delta-*"))


def test_deltas_of_two_runs_are_not_mixed(tmp_path):
    counting_table(tmp_path / "a", 0)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, deltas in [("a", 1), ("b", 2)]:
        ek.load(tmp_path / name, table := ek.HashEmbedding(1))
        for _ in range(deltas):
            ek.save_delta(tmp_path / name, table)
    send_new_files(tmp_path / "b", tmp_path / "a")
    with pytest.raises(ValueError, match=r"delta-000002\.json does not follow"):
        ek.load(tmp_path / "a", table)


@pytest.mark.parametrize("seed", range(3))
def test_one_table_feeds_several_folders_with_only_what_each_lacks(fast_device, tmp_path, seed):
    rng, table = random.Random(seed), ek.HashEmbedding(1, init=0, device=fast_device)
    optimizer, expected = ek.optim.Adagrad(table), {}
    folders = {tmp_path / "private": [optimizer], tmp_path / "public": [], tmp_path / "other": []}
    unsent = {}
    for step in range(40):
        keys = rng.sample(range(30), 5)
        tensor = torch.tensor(keys, device=fast_device)
        if rng.random() < 0.4:
            table.erase(tensor)
            expected = {key: value for key, value in expected.items() if key not in keys}
        else:
            table.set(tensor, torch.full((5, 1), float(step), device=fast_device))
            expected |= dict.fromkeys(keys, step)
        unsent = {path: each | set(keys) for path, each in unsent.items()}
        path, optimizers = rng.choice(list(folders.items()))
        if path in unsent and rng.random() < 0.9:
            written = keys_in_next_delta(path, table, *optimizers)
            assert written == sorted(unsent[path] & expected.keys())
        else:
            ek.save(path, table, *optimizers)
        unsent[path] = set()
        ek.load(path, loaded := ek.HashEmbedding(1))
        found = zip(loaded.keys().tolist(), loaded.get(loaded.keys())[:, 0].tolist(), strict=True)
        assert dict(found) == expected


def test_the_folder_that_was_longest_unused_is_forgotten(tmp_path):
    table = counting_table(tmp_path / "public", 0)
    for number in range(MOST_CHECKPOINTS):
        ek.save(tmp_path / str(number), table)
        ek.save_delta(tmp_path / "public", table)
    ek.save_delta(tmp_path / "1", table)
    with pytest.raises(ValueError, match="does not continue"):
        ek.save_delta(tmp_path / "0", table)


def test_a_saved_model_keeps_its_schema_under_a_deltas_metadata(tmp_path):
    model = ek.models.DCNv2(DATA.slots, 2, num_dense=2)
    ek.save_model(tmp_path, model, DATA)
    ek.save_delta(tmp_path, model, metadata="noon")
    loaded, schema = ek.load_model(tmp_path)
    assert schema == DATA.schema and ek.load(tmp_path, loaded) == "noon"


def test_a_delta_marks_a_format_1_folder_so_that_its_release_refuses_it(tmp_path):
    shutil.unpack_archive(FIXTURES / "d99296d.zip", tmp_path)
    public, replica = tmp_path / "float32/checkpoint", tmp_path / "replica"
    send_new_files(public, replica)
    table, optimizers = cases.TABLES["float32"]()
    ek.load(public, table, *optimizers)
    before = snapshot([table])
    cases.train(table, optimizers, [9])
    ek.save_delta(public, table, *optimizers)
    assert json.loads((public / "embkit.json").read_text())["version"] == 2
    send_new_files(public, replica)
    for path in (public, replica):
        for upto, expected in [(0, before), (1, snapshot([table]))]:
            ek.load(path, loaded := ek.HashEmbedding(4), upto=upto)
            assert_same(snapshot([loaded]), expected)


def test_a_server_never_goes_back_unasked(tmp_path):
    served = ek.freeze(ek.freeze(counting_table(tmp_path, 3)), torch.float16)
    next(tmp_path.glob("*-delta-000001.json")).unlink()
    assert ek.refresh(served, tmp_path) is served
    next(tmp_path.glob("*-delta-000003.json")).unlink()
    with pytest.warns(UserWarning, match=r"holds delta 3, but .* ends at 2"):
        assert ek.refresh(served, tmp_path) is served


def test_refresh_raises_for_a_format_that_waiting_will_not_mend(tmp_path):
    served = ek.freeze(counting_table(tmp_path, 0))
    manifest = tmp_path / "embkit.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="format version 3"):
        ek.refresh(served, tmp_path)
