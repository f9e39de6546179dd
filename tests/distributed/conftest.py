"""A test that takes `rank_device` runs on every rank of each world.

Starting ranks takes seconds. So the first such test of a world starts them once, for all that were
selected, and each test then reports its own outcome. These tests may have parameters, but no other
fixture.
"""

import importlib
import inspect
import tempfile
from pathlib import Path

import pytest
import torch
from torch import distributed

import embkit as ek
from tests.conftest import use_interpreter
from tests.distributed.ranks import WORLDS


@pytest.fixture(params=WORLDS)
def rank_device(request, monkeypatch):
    """Here it is the world to start. On a rank, the test gets that rank's device in its place."""
    world = request.param
    if world.interpreted:
        use_interpreter(monkeypatch)
    if world.shares_a_gpu:
        original = ek._distributed.launch._environment
        monkeypatch.setattr(
            ek._distributed.launch, "_environment", lambda rank, size, _: original(rank, size, True)
        )
    return world


def _run_on_this_rank(calls, kind, passed):
    device = torch.empty(0, device=kind).device
    for number, (module, name, parameters) in enumerate(calls):
        torch.manual_seed(0)
        getattr(importlib.import_module(module), name)(rank_device=device, **parameters)
        distributed.barrier()  # a test has passed only once it has on every rank
        (passed / str(number)).touch()


def _call_of(item):
    names = inspect.signature(item.function).parameters.keys() - {"rank_device"}
    parameters = {name: item.callspec.params[name] for name in names}
    return item.module.__name__, item.originalname, parameters


def _launch(items, world):
    """Each test's error or None, up to the first failure, which leaves the ranks out of step."""
    backend = "cpu" if world.shares_a_gpu else world.kind
    calls = [_call_of(item) for item in items]
    with tempfile.TemporaryDirectory() as folder:
        try:
            ek.launch(
                _run_on_this_rank, world.size, calls, world.kind, Path(folder), device=backend
            )
        except RuntimeError as error:
            passed = min(len(list(Path(folder).iterdir())), len(items) - 1)
            return dict.fromkeys(items[:passed]) | {items[passed]: str(error)}
    return dict.fromkeys(items)


def _world_of(item):
    return item.callspec.params.get("rank_device") if hasattr(item, "callspec") else None


_ERRORS = {}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    world = _world_of(pyfuncitem)
    if world is None:
        return None
    if pyfuncitem not in _ERRORS:
        others = [
            item
            for item in pyfuncitem.session.items
            if _world_of(item) == world and item is not pyfuncitem and item not in _ERRORS
        ]
        _ERRORS.update(_launch([pyfuncitem, *others], world))
    if _ERRORS[pyfuncitem] is not None:
        pytest.fail(_ERRORS[pyfuncitem], pytrace=False)
    return True
