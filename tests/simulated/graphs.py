"""CUDA graphs: a capture records work with its addresses and host values, and a replay does it."""

import contextlib
import weakref

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .streams import DeviceError, Gpu, Stream, gpu, memory_of


@contextlib.contextmanager
def unsimulated():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _Address:
    """A tensor as a graph knows it. Only what the capture allocated is kept alive."""

    def __init__(self, tensor):
        memory = memory_of(tensor)
        if memory is None:  # A host value is copied into the graph.
            tensor = tensor.clone()
        storage = tensor.untyped_storage()
        self._owned = storage if memory is None or memory.graph is not None else None
        self._storage = weakref.ref(storage)
        self._nbytes = storage.nbytes()
        self._dtype = tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, freed):
        storage = self._storage()
        if storage is None:
            storage = torch.UntypedStorage(self._nbytes)
            freed.append(storage)
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


@contextlib.contextmanager
def _forbidding(name, storages):
    """A kernel may be given freed memory, so long as it leaves it alone."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    def guarded(original, mask_at):
        def access(builder, *arguments):
            pointers = next(each for each in arguments if hasattr(each, "data")).data
            mask = True if mask_at is None else arguments[mask_at].data
            for storage in storages:
                offsets = pointers.astype(np.int64) - storage.data_ptr()
                if ((offsets >= 0) & (offsets < storage.nbytes()) & mask).any():
                    raise DeviceError(f"a replay of {name} touches freed memory")
            return original(builder, *arguments)

        return access

    masks = {"masked_load": 1, "masked_store": 2, "atomic_rmw": 3, "atomic_cas": None}
    originals = {kind: getattr(Builder, f"create_{kind}") for kind in masks}
    for kind, original in originals.items():
        setattr(Builder, f"create_{kind}", guarded(original, masks[kind]))
    try:
        yield
    finally:
        for kind, original in originals.items():
            setattr(Builder, f"create_{kind}", original)


class CUDAGraph:
    def __init__(self):
        self.stream = None
        self.nodes = []

    def record(self, name, action, arguments, is_kernel=False):
        """A replay is to call `action(*arguments)`."""
        addresses = tree_map_only(torch.Tensor, _Address, arguments)
        self.nodes.append((name, action, addresses, is_kernel))

    def replay(self):
        with unsimulated():
            for node in self.nodes:
                self._replay(*node)

    def _replay(self, name, action, addresses, is_kernel):
        freed = []
        arguments = tree_map_only(_Address, lambda address: address.tensor(freed), addresses)
        if freed and not is_kernel:
            raise DeviceError(f"a replay of {name} touches freed memory")
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        gpu.enqueue(name, [], list(filter(None, map(memory_of, tensors))))
        with _forbidding(name, freed):
            action(*arguments)


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode=None):
    gpu.synchronize()
    cuda_graph.stream = stream or Stream()
    Gpu.capture = cuda_graph
    try:
        with gpu.on_stream(cuda_graph.stream):
            yield
    finally:
        Gpu.capture = None
