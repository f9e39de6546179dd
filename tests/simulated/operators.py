"""What each of torch's operators, and each Triton launch, means on the simulated device."""

import threading

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from embkit._frozen import operator as frozen

from .graphs import unsimulated
from .streams import DEVICE, HOST, PINNED, gpu, memory_of, place_of, put, touch_on_host

# These touch no values.
_BOOKKEEPING = {"set_", "resize_", "_unsafe_view", "lift_fresh", "is_same_size", "is_set_to"}
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Wish(threading.local):
    """What the running Python call has said about where new tensors go."""

    explicit = None  # By `device=` or `pin_memory=`.
    ambient = HOST  # For an operator that has no tensor to go by.


wish = Wish()


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _memories(tensors):
    return list(filter(None, map(memory_of, tensors)))


def _written(operator, args, kwargs):
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    changed = [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in([given.get(name) for name in changed])


def _poison(tensor):
    """Fresh device memory holds anything."""
    if tensor.dtype.is_floating_point:
        tensor.fill_(torch.nan)
    elif tensor.dtype != torch.bool:
        tensor.fill_(torch.iinfo(tensor.dtype).max // 2)


def _check_devices(name, tensors, written, indices):
    for tensor in tensors:
        excused = not tensor.ndim or any(tensor is each for each in indices)
        if place_of(tensor) != DEVICE and (not excused or any(tensor is w for w in written)):
            raise RuntimeError(f"{name} expected all tensors on one device, but found cuda and cpu")


def _waits(name, operator, args, kwargs, indices):
    if name in _INDEXING:  # A mask must be counted, and indices on the host must be copied.
        return any(each.dtype == torch.bool or place_of(each) != DEVICE for each in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name == "isin" or bool(_WAITING_TAGS & set(operator.tags))


def _run_on_device(name, operator, args, kwargs, read):
    """Do an operator's work on the current stream, or record it."""
    written = _written(operator, args, kwargs)
    gpu.operations.append(name)
    if gpu.is_capturing() and written:
        gpu.capture.record(name, lambda args, kwargs: operator(*args, **kwargs), (args, kwargs))
        returned = written[: len(operator._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    result = operator(*args, **kwargs)
    outputs = [] if written else [put(each, DEVICE) for each in tensors_in(result)]
    if not gpu.is_capturing():
        gpu.enqueue(name, _memories(read), _memories(written + outputs))
        return result

    def again(args, kwargs, outputs):
        for output, values in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=True):
            output.copy_(values)

    gpu.capture.record(name, again, (args, kwargs, outputs))
    for output in outputs:
        output.zero_()  # It was run only to learn the shapes.
    return result


def _create(name, operator, args, kwargs, templates):
    place = wish.explicit or (place_of(templates[0]) if templates else wish.ambient)
    if place == PINNED and not wish.explicit:
        place = HOST
    if place == DEVICE and "empty" not in name:
        return _run_on_device(name, operator, args, kwargs, [])
    result = put(operator(*args, **kwargs), place)
    if place == DEVICE and not result.is_meta:
        if gpu.is_capturing():
            gpu.capture.record("empty", _poison, (result.zero_(),))
        else:
            _poison(result)
    return result


def _transfer(operator, target, source, non_blocking=False):
    on_host = source if place_of(target) == DEVICE else target
    if not (non_blocking and place_of(on_host) == PINNED):
        gpu.refuse_in_capture("a copy that is blocking, or of memory that is not pinned,")
    result = _run_on_device("copy_", operator, (target, source), {}, [source])
    if not (non_blocking and place_of(on_host) == PINNED):
        gpu.stall("copy_")
    return result


def _dispatch(operator, args, kwargs):
    name = operator._schema.name.split("::")[1]
    if operator.is_view or name in _BOOKKEEPING or operator.namespace in ("prim", "profiler"):
        return operator(*args, **kwargs)
    tensors = tensors_in(args, kwargs)
    if name.startswith("new_") or name.endswith("_like") or not tensors:
        makes_tensor = [str(each.type) for each in operator._schema.returns] == ["Tensor"]
        if not makes_tensor:
            return operator(*args, **kwargs)
        return _create(name, operator, args, kwargs, tensors)

    if name == "clone" and tensors[0]._is_zerotensor():  # It has no memory to tell its place by.
        return put(operator(*args, **kwargs), wish.ambient)

    on_device = [place_of(tensor) == DEVICE for tensor in tensors]
    wish.ambient = DEVICE if any(on_device) else wish.ambient
    if name == "copy_" and any(on_device) and not all(on_device):
        return _transfer(operator, *args, **kwargs)
    written = _written(operator, args, kwargs)
    if not any(on_device):
        for tensor in tensors:
            touch_on_host(name, tensor, any(tensor is each for each in written))
        return operator(*args, **kwargs)

    indices = tensors_in(args[1]) if name in _INDEXING else []
    _check_devices(name, tensors, written, indices)
    waits = _waits(name, operator, args, kwargs, indices)
    if waits:
        gpu.refuse_in_capture(name)
    result = _run_on_device(name, operator, args, kwargs, tensors)
    if waits:
        gpu.stall(name)
    return result


class Operators(TorchDispatchMode):
    def __init__(self, simulate):
        super().__init__()
        self._simulate = simulate

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "embkit":  # Its body is host code like any other.
            with self._simulate():
                is_backward = "weight_gradients" in operator.__name__
                body = frozen._weight_gradients if is_backward else frozen._checked
                return body(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return _dispatch(operator, args, kwargs or {})


def _bytes_of(tensor):
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return copy.view(torch.uint8).numpy().tobytes()


def launch(run, name, arguments):
    """A Triton launch. `run(*arguments)` interprets it."""
    with unsimulated():
        tensors = tensors_in(arguments)
        if any(place_of(tensor) != DEVICE for tensor in tensors):
            raise ValueError(f"a pointer argument of {name} cannot be accessed (cpu tensor?)")
        gpu.operations.append(name)
        if gpu.is_capturing():
            gpu.capture.record(name, run, arguments, is_kernel=True)
            return
        before = list(map(_bytes_of, tensors))
        run(*arguments)
        changed = [
            each for each, old in zip(tensors, before, strict=True) if _bytes_of(each) != old
        ]
        gpu.enqueue(name, _memories(tensors), _memories(changed))
