"""torch's own tools either work with a table, or say what to use instead."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import embkit as ek

KEYS = torch.arange(3)


@pytest.fixture
def model():
    model = nn.Sequential(ek.HashEmbedding(2, init=1), nn.Linear(2, 1))
    model(KEYS)
    return model


def test_averaging_a_table_that_learns_is_refused(model):
    with pytest.raises(TypeError, match=r"cannot average the embkit table '0'.* not parameters"):
        AveragedModel(model)


@pytest.mark.parametrize("fix", [ek.freeze, lambda table: table.requires_grad_(False)])
def test_the_layers_around_a_fixed_table_are_averaged(model, fix):
    model[0] = fix(model[0])
    averaged = AveragedModel(model)
    outputs = []
    for _ in range(3):
        nn.init.normal_(model[1].weight)
        averaged.update_parameters(model)
        outputs.append(model(KEYS))
    assert_close(averaged(KEYS), sum(outputs) / 3)


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_a_training_table_names_freeze(model, strict):
    with pytest.raises(RuntimeError, match=r"embkit\.freeze\(model\)"):
        torch.export.export(model.eval(), (KEYS,), strict=strict)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_a_state_dict_names_save(model, tmp_path):
    from torch.distributed import checkpoint

    with pytest.raises(checkpoint.CheckpointException, match=r"Use embkit\.save"):
        checkpoint.save({"model": model.state_dict()}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("prepare", [copy.copy, ek.freeze])
def test_torchs_distributed_state_dict_names_save(model, prepare):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    for module in (model, nn.Sequential(ek.HashEmbeddingBag(["user"], 2))):
        with pytest.raises(AttributeError, match=r"Use embkit\.save"):
            get_model_state_dict(prepare(module))


def test_a_stored_or_copied_state_dict_holds_ordinary_tensors(model):
    state = model.state_dict()
    file = io.BytesIO()
    torch.save(state, file)
    assert b"embkit" not in file.getvalue()
    for copied in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(state)):
        assert {type(value) for value in copied.values()} == {torch.Tensor}
        assert_close(copied, state, rtol=0, atol=0)


def test_compiling_a_training_table_as_one_graph_names_freeze():
    table = ek.HashEmbedding(4)
    compiled = torch.compile(lambda keys: table(keys) * 2, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=r"embkit\.freeze"):
        compiled(torch.arange(3))


def test_averaging_is_refused_once_a_table_starts_to_learn(model):
    model[0].requires_grad_(False)
    averaged = AveragedModel(model)
    assert b"torch_tools" not in pickle.dumps(averaged)
    copy.deepcopy(averaged).update_parameters(model)
    assert averaged.n_averaged == 0
    model[0].requires_grad_(True)
    with pytest.raises(TypeError, match="cannot average"):
        averaged.update_parameters(model)


def test_averaging_a_frozen_tables_buffers_is_refused(model):
    model[0] = ek.freeze(model[0])
    averaged = AveragedModel(model, use_buffers=True)
    with pytest.raises(TypeError, match="use_buffers=True would average the keys"):
        averaged.update_parameters(model)
    assert_close(averaged(KEYS), model(KEYS))
