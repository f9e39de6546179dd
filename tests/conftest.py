import functools
import importlib.util
import os

import pytest
import torch

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported


@functools.cache
def _hasten_interpreter():
    """Each launch patches `triton.language`. Triton repeats that in every call that a kernel makes,
    for a third of its time. Once for each module is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    original, patched = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return original(function, *arguments, **options)

    InterpretedFunction.__call__ = call


def use_interpreter(monkeypatch):
    if CUDA or not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton's interpreter, which is off where there is a GPU")
    _hasten_interpreter()
    monkeypatch.setenv("EMBKIT_BACKEND", "triton")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """Marks the tests that interpret or compile Triton kernels, which `make quick` leaves out."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "device" in parameters:
            interpreted = parameters["device"] == "interpreter"
        else:
            of_kernels = item.path.parent.name == "kernels" and "cuda" not in item.name
            interpreted = of_kernels or "interpreter" in item.fixturenames
        if interpreted:
            item.add_marker(pytest.mark.interpreter)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.delenv("EMBKIT_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def interpreter(monkeypatch):
    use_interpreter(monkeypatch)


@pytest.fixture(params=["numba", "cuda" if CUDA else "interpreter"])
def device(request, monkeypatch):
    """Runs a test on each back end. On the CPU, fresh buffers start as NaN or the largest int."""
    if request.param == "interpreter":
        use_interpreter(monkeypatch)
    torch.use_deterministic_algorithms(request.param != "cuda")
    yield torch.device("cuda:0" if request.param == "cuda" else "cpu")
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu"] + ["cuda:0"] * CUDA)
def fast_device(request):
    """For sizes that the interpreter would take too long over."""
    return torch.device(request.param)
