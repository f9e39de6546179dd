"""What a release stored opens whole, and trains on as it did under that release."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import embkit as ek
from embkit._checkpoint.manifest import read_manifest
from embkit._cli import app
from tests.release import cases

FIXTURES = Path(__file__).parents[1] / "fixtures"
WAYS = ["checkpoint", "state", "pickle"]
EXACT = {"rtol": 0, "atol": 0}
# Another processor may sum a dense layer in another order.
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d99296d")
    shutil.unpack_archive(FIXTURES / "d99296d.zip", folder)
    return folder


def assert_holds(found, expected, **tolerance):
    """Every stored entry is there. Later releases may add columns, and optimisers' settings."""
    module = {name: found["module"][name] for name in expected["module"]}
    assert_close(module, expected["module"], **tolerance)
    for ours, theirs in zip(found["optimizers"], expected["optimizers"], strict=True):
        assert theirs["param_groups"][0].items() <= ours["param_groups"][0].items()
        for part in theirs.keys() - {"param_groups"}:
            assert_close(ours[part], theirs[part], **tolerance)


def open_and_train(folder, build, way, suffix=""):
    state = torch.load(folder / f"state{suffix}.pt")
    module, optimizers = build()
    if way == "checkpoint":
        assert ek.load(folder / "checkpoint", module, *optimizers) == {"day": 1}
    elif way == "state":
        module.load_state_dict(state["module"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
    else:
        module, optimizers = torch.load(folder / f"pickle{suffix}.pt", weights_only=False)
    assert_holds(cases.state_of(module, optimizers), state, **EXACT)
    cases.train(module, optimizers, range(4, 7))
    later = torch.load(folder / f"later{suffix}.pt")
    assert_holds(cases.state_of(module, optimizers), later, **ROUNDING)
    return module, optimizers


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", cases.TABLES)
def test_a_table_opens_and_trains_on(stored, case, way):
    open_and_train(stored / case, cases.TABLES[case], way)


@pytest.mark.parametrize("case", ["float32", "cvm", "exact-lru", "score-decay"])
def test_an_old_checkpoint_takes_a_new_delta(stored, case, tmp_path):
    folder = shutil.copytree(stored / case, tmp_path / case)
    module, optimizers = open_and_train(folder, cases.TABLES[case], "checkpoint")
    ek.save_delta(folder / "checkpoint", module, *optimizers)
    module, optimizers = cases.TABLES[case]()
    ek.load(folder / "checkpoint", module, *optimizers)
    assert_holds(cases.state_of(module, optimizers), torch.load(folder / "later.pt"), **ROUNDING)


def open_on_ranks(stored):
    suffix = f"-{torch.distributed.get_rank()}"
    opened = []
    for case, build in cases.ON_TWO_RANKS.items():
        opened += [open_and_train(stored / case, build, way, suffix) for way in WAYS]
    return len(opened)


@pytest.mark.slow
def test_sharded_tables_open_and_train_on(stored):
    assert ek.launch(open_on_ranks, 2, stored, device="cpu") == [6, 6]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", cases.FROZEN)
def test_a_frozen_table_answers_as_it_did(stored, case, way):
    source, options = cases.FROZEN[case]
    frozen = ek.freeze(cases.TABLES[source]()[0], **options)
    state = torch.load(stored / case / "state.pt")
    if way == "checkpoint":
        ek.load(stored / case / "checkpoint", frozen)
    elif way == "state":
        frozen.load_state_dict(state)
    else:
        frozen = torch.load(stored / case / "pickle.pt", weights_only=False)
    assert_close(frozen.state_dict(), state, **EXACT)
    expected = torch.load(stored / case / "output.pt")
    assert_close(cases.forward(frozen, cases.batch(9)), expected)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="written by torch 2.13")
@pytest.mark.parametrize("case", ["frozen-din", "frozen-int8"])
def test_an_exported_program_runs(stored, case):
    program = torch.export.load(stored / case / "program.pt2").module()
    batch = cases.batch(9) if case == "frozen-din" else cases.batch(9).sparse
    assert_close(program(batch), torch.load(stored / case / "output.pt"))


def test_an_export_by_score_takes_its_next_delta(stored, tmp_path):
    folder = shutil.copytree(stored / "export", tmp_path / "export")
    module, optimizers = cases.TABLES["score-decay"]()
    ek.load(folder / "checkpoint", module, *optimizers)
    cases.train(module, optimizers, range(4, 7))
    ek.export_by_score(folder / "export", module, delta=True)
    served = ek.freeze(module)
    ek.load(folder / "export", served)
    assert_close(served.state_dict(), torch.load(folder / "later.pt"))


@pytest.fixture
def values(stored):
    return pickle.loads((stored / "values.pickle").read_bytes())


def tensors(batch):
    return batch.sparse.keys, batch.sparse.offsets, batch.dense, batch.labels


def test_a_batch_opens_with_torchs_safe_loader(stored):
    batch = torch.load(stored / "batch.pt", weights_only=True)
    assert type(batch) is ek.Batch and batch.sparse.slots == tuple(cases.SLOTS)
    assert_close(tensors(batch), tensors(cases.batch(0)))


def test_options_open_with_the_safe_loader_once_they_are_allowed(stored, values):
    schema = ek.Schema.from_dict(json.loads((stored / "schema.json").read_text()))
    expected = [ek.CVM(pad_value=2.0), ek.CTRRows(share=3), ek.MinCount(2, 64), ek.LRU(3)]
    expected += [ek.LFU(4), ek.TTL(5), cases.DECAY, schema]
    with torch.serialization.safe_globals([type(each) for each in expected]):
        assert torch.load(stored / "options.pt", weights_only=True) == expected
    assert values["options"] == expected


def test_data_and_its_schema_give_the_same_batches(stored, values):
    whole, request = torch.load(stored / "encoded.pt")
    data = values["data"]
    assert_close(tensors(next(data.batches(40))), tensors(whole))
    assert_close(tensors(next(values["across"].batches(40))), tensors(whole))
    assert_close(tensors(data.schema.encode(cases.REQUEST)), tensors(request))
    again = ek.read(stored / "command-line/log.csv", like=data)
    assert_close(tensors(next(again.batches(40))), tensors(whole))


def test_other_pickled_values_open(values):
    assert values["metrics"].compute()["auc"] == 0.75
    assert values["positions"].find(torch.tensor([-1, 20, 99])).tolist() == [1, 23, -1]
    assert values["plan"].num_keys == 1000 and values["plan"]["vectors"] == 16480
    assert values["workload"] == ek.bench.Workload("mine", dim=3)
    assert values["sample"].rows.tolist() == [0, 1, 2]
    assert values["callables"] == {name: getattr(ek, name) for name in values["callables"]}


def test_a_command_line_model_scores_as_it_did(stored):
    folder = stored / "command-line"
    result = CliRunner().invoke(app, ["score", str(folder / "model"), str(folder / "log.csv")])
    expected = (folder / "predictions.csv").read_text().split()
    found = result.stdout.split()
    assert found[0] == expected[0] and len(found) == 41
    assert [*map(float, found[1:])] == pytest.approx([*map(float, expected[1:])], abs=1e-6)


def test_a_command_line_model_is_rebuilt_with_the_arguments_that_it_implies(stored):
    folder = stored / "command-line"
    metadata = read_manifest(folder / "model")["metadata"]
    data = ek.read(folder / "log.csv", like=ek.Schema.from_dict(metadata["schema"]))
    implied = {"hidden": (128, 64), "cross_layers": 2, "rank": 32, "pooling": "sqrtn"}
    dim = metadata["model"]["dim"]
    model = ek.models.DCNv2(data.slots, dim, num_dense=data.num_dense, device="cpu", **implied)
    ek.load(folder / "model", model)
    expected = [*map(float, (folder / "predictions.csv").read_text().split()[1:])]
    found = model.eval()(next(data.batches(40))).sigmoid()
    assert found.tolist() == pytest.approx(expected, abs=1e-6)
