"""`save_model` and `load_model`, and starting a changed model from an old one."""

import io

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.training.helpers import assert_same_state, batch_of, small_model, state_of

DATA = ek.Dataset(batch_of())


@pytest.mark.parametrize(
    "make",
    [
        lambda: small_model(pooling={"b": "mean"}, rank=np.int64(2), dtype=torch.bfloat16),
        lambda: small_model(
            cvm=ek.CVM(threshold_vec=[0, 1]), evict=ek.LRU(9), admit=ek.MinCount(2)
        ),
        lambda: ek.models.DeepFM(["a", "b"], 3, num_dense=1, hidden=map(int, "84")),
        lambda: ek.models.DLRM(["a", "b"], 4, num_dense=1, bottom=[]),
        lambda: small_model(rows=ek.CTRRows(), evict=ek.ScoreDecay()),
        lambda: ek.models.DIN(["a", "b"], 4, history="b", target="a", num_dense=1, max_len=3),
    ],
)
def test_a_loaded_model_trains_on_as_the_saved_one(make, tmp_path):
    schema = ek.read(io.StringIO("y,a,b,x\n1,2,3,0.5\n"), label="y").schema
    model = make()
    ek.fit(model, DATA, progress=False)
    ek.save_model(tmp_path, torch.compile(model), schema)
    random_state = torch.get_rng_state()
    loaded, found = ek.load_model(tmp_path)
    assert found == schema and not loaded.training and type(loaded) is type(model)
    assert torch.equal(random_state, torch.get_rng_state())
    for each in (model, loaded):
        ek.fit(each, ek.Dataset(batch_of(seed=2)), shuffle=False, progress=False)
    assert_same_state(loaded, model, atol=0, rtol=0)


def test_a_model_that_does_not_fit_is_refused(tmp_path):
    schema = ek.read(io.StringIO("y,a,x\n1,2,0.5\n"), label="y").schema
    with pytest.raises(ValueError, match=r"lacks the model's slots \['b'\]"):
        ek.save_model(tmp_path, small_model(), schema)
    ek.save_model(tmp_path, small_model(), None)
    with pytest.raises(ValueError, match=r"has the slots \['a', 'b'\], not"):
        ek.load_model(tmp_path, ek.models.DCNv2(["b", "a"], 4, num_dense=1, hidden=[8]))


def test_a_regression_model_knows_its_task(tmp_path):
    batch = batch_of(task="regression")
    model = small_model()
    ek.fit(model, batch, progress=False)
    ek.save_model(tmp_path, model, None)
    by_hand = ek.Batch(ek.SparseBatch.from_tensors({s: batch.sparse[s] for s in "ab"}), batch.dense)
    for each in (model, ek.freeze(model), ek.load_model(tmp_path)[0]):
        assert_close(ek.predict(each, by_hand), model.eval()(batch).detach())
    with pytest.raises(ValueError, match="count clicks, but"):
        ek.fit(small_model(cvm=ek.CVM()), batch, progress=False)


def with_tanh():
    model = small_model()
    model.tower[1] = torch.nn.Tanh()
    return model


class Own(ek.models.DCNv2):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small_model(init=lambda keys, uniform: uniform), "whose init is code"),
        (lambda: small_model(evict=ek.LowestScore(lambda rows: rows.age, 99)), "whose evict is"),
        (with_tanh, "layers were changed"),
        (lambda: Own(["a", "b"], 4, num_dense=1), "Own that embkit cannot build"),
    ],
)
def test_a_model_with_code_of_its_own_is_given_to_load_model(make, message, tmp_path):
    model = make()
    ek.fit(model, DATA, progress=False)
    ek.save_model(tmp_path, model, None)
    with pytest.raises(ValueError, match=f"{message}.*model="):
        ek.load_model(tmp_path)
    assert_same_state(ek.load_model(tmp_path, make())[0], model)


def parts(slots, width=4, outputs=1):
    model = torch.nn.ModuleDict(
        {
            "bag": ek.HashEmbeddingBag(slots, 4),
            "table": ek.HashEmbedding(width),
            "body": torch.nn.Linear(2, 2),
            "head": torch.nn.Linear(2, outputs, bias=False),
        }
    )
    optimizers = ek.default_optimizers(model)
    keys = torch.randint(100, (5,))
    looked_up = model["bag"](ek.SparseBatch.from_tensors(dict.fromkeys(slots, keys)))
    dense = model["head"](model["body"](torch.ones(2)))
    (looked_up.sum() + model["table"](keys).sum() + dense.sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    return model, optimizers


def test_what_matches_is_loaded_and_the_rest_is_named(tmp_path):
    old, old_optimizers = parts(["kept", "gone"])
    ek.save(tmp_path, old, *old_optimizers, metadata=7)
    model, optimizers = parts(["new", "kept", "more"], width=8, outputs=2)
    before = state_of(model)
    with pytest.raises(ValueError, match="does not fit"):
        ek.load(tmp_path, model)
    skipped = r"\['bag.gone', 'bag.more', 'bag.new', 'table', 'optimizers\[1\]', 'head.weight'\]"
    with pytest.warns(UserWarning, match=skipped):
        assert ek.load(tmp_path, model, *optimizers, strict=False) == 7
    loaded = {k: v for k, v in state_of(old).items() if k.startswith(("bag.kept", "body"))}
    assert_close(state_of(model), before | loaded)
    sums = [each[0].state_dict()["modules"][0]["tables"] for each in (optimizers, old_optimizers)]
    assert_close(sums[0]["kept"], sums[1]["kept"])


def test_no_delta_follows_a_partial_load(tmp_path):
    ek.save(tmp_path, parts(["a"])[0])
    same, _ = parts(["a"])
    changed, _ = parts(["a"], outputs=2)
    with pytest.warns(UserWarning, match="head.weight"):
        ek.load(tmp_path, changed, strict=False)
    with pytest.raises(ValueError, match="use save"):
        ek.save_delta(tmp_path, changed)
    ek.load(tmp_path, same, strict=False)
    ek.save_delta(tmp_path, same)
