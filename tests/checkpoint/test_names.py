"""Wrappers inside a model leave no trace in a checkpoint, and those of the first release open."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import embkit as ek
from embkit._checkpoint import dense, parts
from tests.checkpoint.test_checkpoint import assert_same

WRAPPERS = {
    "compile": lambda module: torch.compile(module, backend="eager"),
    "parallel": nn.DataParallel,
    "both": lambda module: nn.DataParallel(torch.compile(module, backend="eager")),
    "checkpoint": checkpoint_wrapper,
}


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 7
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def build(seed, wrap=None):
    """The tower has a layer of its own that is called as DDP calls what it wraps."""
    torch.manual_seed(seed)
    tower = Versioned(2, 2)
    tower.module = nn.Linear(2, 2)
    tower.bag = ek.HashEmbeddingBag(["module", "user"], 2)
    optimizer = ek.optim.Adagrad(tower)
    tower.bag.table("module")(torch.arange(3) + seed).sum().backward()
    optimizer.step()
    return nn.ModuleDict({"tower": wrap(tower) if wrap else tower}), optimizer, tower


@pytest.mark.parametrize("released", [False, True], ids=["today", "first-release"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint_fits_the_model_with_or_without_a_wrapper(
    tmp_path, monkeypatch, wrapper, released
):
    *source, tower = build(0, WRAPPERS[wrapper])
    with monkeypatch.context() as patch:
        for module in (dense, parts) if released else ():
            patch.setattr(module, "plain_name", lambda _, name: name)
        ek.save(tmp_path, *source)
    assert ('"tower.bag.user"' in (tmp_path / "embkit.json").read_text()) != released
    for wrap in (WRAPPERS[wrapper], None, WRAPPERS["compile"]):
        *target, loaded = build(1, wrap)
        ek.load(tmp_path, *target)
        assert_same(loaded.state_dict(), tower.state_dict())
        assert_same(target[1].state_dict()["modules"], source[1].state_dict()["modules"])
    loaded.bag.table("module").erase(torch.tensor([1]))
    ek.save_delta(tmp_path, *target)
    ek.load(tmp_path, *source)
    assert tower.bag.table("module").keys().tolist() == [0, 2]
