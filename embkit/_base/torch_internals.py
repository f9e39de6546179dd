"""Every use of torch's private functions, so that a new torch has one file to break."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

# What `torch.compile` and `checkpoint_wrapper` call the module that they wrap.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

register_namedtuple = pytree._register_namedtuple
_num_dispatch_modes = torch._C._len_torch_dispatch_stack
is_transforming = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def version_of(tensor: Tensor) -> int:
    """A count that goes up whenever torch changes the tensor in place."""
    return tensor._version


def has_no_memory(tensor: Tensor) -> bool:
    """Autograd can stand for a gradient of zeros with a tensor that points nowhere."""
    return tensor._is_zerotensor()


def backward_pass_id() -> int:
    """Tells the running `backward()` from all others."""
    return torch._C._current_graph_task_id()


def after_backward(action: Callable[[], None]) -> None:
    """Call this when the running `backward()` ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor lies in the same memory, apart from the one that this is a view of."""
    storage = tensor.untyped_storage()
    expected = 2 if tensor._base is None else 3  # The tensor, `storage`, and perhaps that base.
    return torch._C._storage_Use_Count(storage._cdata) > expected


def is_held_elsewhere(storages: list[UntypedStorage], place: int) -> bool:
    """Whether anything but this list holds one of its storages.

    A tensor holds it in C++. A program that asks a tensor for its storage gets this very object.
    """
    has_tensor = torch._C._storage_Use_Count(storages[place]._cdata) > 1
    return has_tensor or sys.getrefcount(storages[place]) > 2  # The list, and that argument.


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` with `use_reentrant=False` is running or repeating this."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_dispatch_intercepted() -> bool:
    """Whether a dispatch mode or a `torch.func` transform wants to see every operator."""
    return _num_dispatch_modes() > 0 or is_transforming()


def is_exporting() -> bool:
    """In some versions, `torch.compiler.is_exporting()` is true under `torch.compile` as well."""
    return torch.compiler._is_exporting_flag


def stand_in_maker() -> str | None:
    """The running tool of torch's, if any, that traces a program with stand-ins for its tensors."""
    if _num_dispatch_modes():
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return "fake tensors, which torch.export uses too"
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            return "make_fx"
    if is_transforming():
        # `vmap` alone leaves the tensors that it does not batch as they are.
        for transform in torch._C._functorch.get_interpreter_stack():
            if transform.key() != torch._C._functorch.TransformType.Vmap:
                return f"torch.func.{transform.key().name.lower()}"
    return "torch.jit.trace" if _is_jit_tracing() else None


def break_graph(reason: str) -> None:
    """While compiling. With `fullgraph=True`, torch's error then gives this reason."""
    torch._dynamo.graph_break(msg=reason)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which serves only `torch.func` and takes long."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def operator_arguments(operator: Any, args: Any, kwargs: Any) -> list[tuple[str, Any, bool]]:
    """For each argument given to an operator: its name, its value, and whether it is written."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [
        (each.name, given[each.name], each.alias_info is not None and each.alias_info.is_write)
        for each in declared
        if each.name in given
    ]


def hooked_when_needed(step: Callable[..., Any]) -> Callable[..., Any]:
    """An optimiser's `step`, inside torch's wrapper only while it has hooks or is being profiled.

    That wrapper takes about as long as the rest of a small step.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        needed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.compiler.is_dynamo_compiling()
            or torch.autograd._profiler_enabled()
        )
        return (hooked if needed else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # torch then leaves it alone.
    return wrapper


# `module.name` finds these only after a failed search, which is slow for a one-sample lookup.
def child_of(module: nn.Module, name: str) -> Any:
    return module._modules[name]


def buffers_of(module: nn.Module) -> Any:
    return module._buffers


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner
