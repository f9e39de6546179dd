"""Making Python see `cuda:0`: tensors' devices and moves, `torch.cuda`, threads and pickles."""

import contextlib
import sys
import threading

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import graphs, streams
from .operators import Operators, launch, tensors_in, wish
from .streams import DEVICE, HOST, PINNED, Memory, gpu, memory_of, place_of, put

CUDA = torch.device("cuda", 0)
_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


@contextlib.contextmanager
def _wishing(explicit, ambient):
    before = (wish.explicit, wish.ambient)
    wish.explicit, wish.ambient = explicit, ambient
    try:
        yield
    finally:
        wish.explicit, wish.ambient = before


def _place(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"invalid device ordinal: {device}")
    return DEVICE if device.type == "cuda" else HOST


def _copied(tensor, place, non_blocking=False):
    with _wishing(place, place):
        return torch.empty_like(tensor).copy_(tensor, non_blocking)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, non_blocking):
        ctx.place = DEVICE if place != DEVICE else HOST
        return _copied(tensor, place, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            return _Move.apply(gradient, ctx.place, False), None, None


def _moved(tensor, place, non_blocking=False):
    if (place_of(tensor) == DEVICE) == (place == DEVICE):
        return tensor
    # A copy that does not wait for the device lands in pinned memory.
    return _Move.apply(tensor, PINNED if place == HOST and non_blocking else place, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and place_of(args[0]) == DEVICE:
        device = CUDA
    if device is not None and device.type == "meta":
        return tensor.to(*args, **kwargs)
    tensor = tensor.to(dtype or tensor.dtype, copy=copy)
    return tensor if device is None else _moved(tensor, _place(device), non_blocking)


def _numpy(tensor, *args, **kwargs):
    if place_of(tensor) == DEVICE:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    streams.touch_on_host("numpy", tensor, writing=False)


def _data_ptr(tensor):
    caller = sys._getframe(2).f_globals["__name__"]
    if caller.startswith("embkit_kernels.cpu"):
        if place_of(tensor) == DEVICE:
            raise streams.DeviceError(f"{caller} was given a tensor on the device")
        streams.touch_on_host(caller, tensor, writing=False)
    return tensor.data_ptr()


def _deepcopy(tensor, memo):
    if id(tensor) not in memo:
        with graphs.unsimulated():
            copy = tensor.__deepcopy__(memo)
            for old, new in ((tensor, copy), (tensor.grad, copy.grad)):
                if old is not None and place_of(old) == DEVICE:
                    put(new, DEVICE)
    return memo[id(tensor)]


_METHODS = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _moved(tensor, HOST),
    Tensor.cuda: lambda tensor, device=0, non_blocking=False: _moved(tensor, DEVICE, non_blocking),
    Tensor.pin_memory: lambda tensor: _copied(tensor, PINNED),
    Tensor.is_pinned: lambda tensor: place_of(tensor) == PINNED,
    Tensor.data_ptr: _data_ptr,
    Tensor.__deepcopy__: _deepcopy,
}


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)
            if attribute in _ATTRIBUTES and place_of(args[0]) == DEVICE:
                return _ATTRIBUTES[attribute]
            return function(*args)
        if function in _METHODS:
            return _METHODS[function](*args, **kwargs)
        if name in ("numpy", "__array__"):
            _numpy(*args)
        if name == "tolist":
            streams.touch_on_host(name, on_host := _moved(args[0], HOST), writing=False)
            return on_host.tolist()

        explicit = None
        if kwargs.get("device") is not None:
            explicit = _place(kwargs["device"])
            kwargs["device"] = "cpu" if explicit == DEVICE else kwargs["device"]
        if kwargs.pop("pin_memory", False):
            explicit = PINNED
        tensors = tensors_in(args, kwargs)
        on_device = any(place_of(each) == DEVICE for each in tensors)
        if any(each._is_zerotensor() for each in tensors):  # It has no memory to tell by.
            on_device = wish.ambient == DEVICE
        ambient = explicit or (DEVICE if on_device else HOST)
        if name in _FROM_DATA:  # Made on the host, and then copied.
            is_leaf_with_grad = kwargs.pop("requires_grad", False)
            with _wishing(None, HOST):
                made = _moved(function(*args, **kwargs), ambient)
            return made.requires_grad_() if is_leaf_with_grad else made
        with _wishing(explicit, ambient):
            return function(*args, **kwargs)


@contextlib.contextmanager
def _simulating():
    with _Functions(), Operators(_simulating):
        yield


def _wrap(patch, owner, name, context):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        with context():
            return original(*args, **kwargs)

    patch.setattr(owner, name, wrapped)


def _patch_cuda(patch):
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_name": lambda device=None: "simulated GPU",
        "synchronize": gpu.synchronize,
        "current_stream": gpu.current_stream,
        "is_current_stream_capturing": gpu.is_capturing,
        "stream": gpu.on_stream,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
    }
    for name, replacement in replacements.items():
        patch.setattr(torch.cuda, name, replacement)

    patch.setattr("embkit._storage.capture.capture_id", lambda device: id(gpu.capture))
    patch.setattr(
        Tensor, "record_stream", lambda self, stream: memory_of(self).recorded.add(stream)
    )

    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(*arguments):  # Clipping and torch's optimisers learn of devices from this.
        groups = group(*arguments).items()
        return {(lists[0][0].device, dtype): (lists, at) for (_, dtype), (lists, at) in groups}

    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)


def _patch_pickles(patch):
    def location(storage):
        memory = getattr(storage, "simulated", None)
        return str(CUDA) if memory and memory.place == DEVICE else None

    def restored(storage, location):
        if not location.startswith("cuda"):
            return None
        storage.simulated = Memory(DEVICE)
        return storage

    registry = [(0, location, restored), *torch.serialization._package_registry]
    patch.setattr(torch.serialization, "_package_registry", registry)


def _patch_triton(patch):
    from triton.runtime.interpreter import InterpretedFunction

    original = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        launch(lambda *given: original(kernel, *given, **options), kernel.__name__, arguments)

    patch.setattr(InterpretedFunction, "run", run)


def is_simulated(device):
    """If so, kernels are slow, and `torch.compile` cannot see through the simulation."""
    return device.type == "cuda" and torch.cuda.Stream is streams.Stream


@contextlib.contextmanager
def simulated_gpu():
    """Gives the device's state, whose `operations` and `stalls` list what has happened so far."""
    gpu.start_afresh()
    with pytest.MonkeyPatch.context() as patch:
        _patch_cuda(patch)
        _patch_pickles(patch)
        _patch_triton(patch)
        # A mode belongs to one thread, and a function mode is off inside the call that it handles.
        _wrap(patch, threading.Thread, "run", _simulating)
        _wrap(patch, torch.autograd, "_engine_run_backward", _Functions)
        # A frozen lookup takes another way under a tracer's mode, and this is none.
        modes = torch._C._len_torch_dispatch_stack
        patch.setattr("embkit._frozen.operator.is_dispatch_intercepted", lambda: modes() > 1)
        with _simulating():
            yield gpu
