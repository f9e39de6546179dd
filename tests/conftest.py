import ctypes
import gc
import importlib.util
import os
import signal

import pytest
import torch

from embkit._storage import outputs
from tests.interpreter import hasten
from tests.kernel_types import check_kernel_types
from tests.simulated import simulated_gpu

CUDA = torch.cuda.is_available()
GPU = "cuda" if CUDA else "simulated"
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
# A shell's background job starts with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(20_000)  # Compilers and the interpreter make objects by the million.
# Ranks that start on an empty cache all compile the same kernels, so others' tests warm it first.
# The short ones come last, so that both workers end together.
_FIRST_FOLDERS = ["kernels", "nn", "storage", "optim", "frozen", "training", "distributed", "bench"]


def _need_interpreter():
    if CUDA or not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton's interpreter, which is off where there is a GPU")
    hasten()


def use_interpreter(monkeypatch):
    _need_interpreter()
    monkeypatch.setenv("EMBKIT_BACKEND", "triton")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """Marks the tests that interpret or compile Triton kernels, which `make quick` leaves out."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "device" in parameters or "gpu" in parameters:
            interpreted = "simulated" in (parameters.get("device"), parameters.get("gpu"))
        else:
            of_kernels = item.path.parent.name == "kernels" and "cuda" not in item.name
            interpreted = of_kernels or bool({"interpreter", "simulation"} & {*item.fixturenames})
        if interpreted:
            item.add_marker(pytest.mark.interpreter)
    places = {name: place for place, name in enumerate(_FIRST_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.delenv("EMBKIT_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _spoilt_outputs(monkeypatch):
    """Reused memory starts as NaN, or an earlier answer could stand in for one left unwritten."""
    take = outputs._take_kept

    def spoilt(nbytes):
        if (storage := take(nbytes)) is not None:
            ctypes.memset(storage.data_ptr(), 0xFF, nbytes)
        return storage

    monkeypatch.setattr(outputs, "_take_kept", spoilt)


@pytest.fixture
def interpreter(monkeypatch):
    use_interpreter(monkeypatch)


@pytest.fixture
def simulation():
    """The simulated GPU, with its lists of `operations` and `stalls`."""
    _need_interpreter()
    with simulated_gpu() as state:
        yield state


def _gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("simulation")
    return torch.device("cuda:0")


@pytest.fixture(params=[GPU])
def gpu(request):
    """A real GPU if there is one, or else the simulated one."""
    return _gpu(request)


@pytest.fixture(params=["numba", GPU])
def device(request, monkeypatch):
    """Runs a test on each back end. Except on a real GPU, fresh buffers start as NaN or huge."""
    check_kernel_types(monkeypatch)
    torch.use_deterministic_algorithms(request.param == "numba")
    yield torch.device("cpu") if request.param == "numba" else _gpu(request)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu"] + ["cuda:0"] * CUDA)
def fast_device(request):
    """For sizes that the interpreter would take too long over."""
    return torch.device(request.param)
