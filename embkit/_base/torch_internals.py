"""Every use of torch's private functions, so that a new torch has one file to break."""

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

register_namedtuple = pytree._register_namedtuple


def version_of(tensor: Tensor) -> int:
    """A count that goes up whenever torch changes the tensor in place."""
    return tensor._version


def has_no_memory(tensor: Tensor) -> bool:
    """Autograd can stand for a gradient of zeros with a tensor that points nowhere."""
    return tensor._is_zerotensor()


def backward_pass_id() -> int:
    """Tells the running `backward()` from all others."""
    return torch._C._current_graph_task_id()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_dispatch_intercepted() -> bool:
    """Whether a dispatch mode, such as a tracer's, wants to see every operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner
