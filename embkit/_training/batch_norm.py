"""Batch norm on a batch of one sample, which is what an epoch may have left over."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, distributed, nn

from .._base.ranks import in_a_group


def _is_local_norm(module: nn.Module) -> bool:
    """Whether this is a batch norm that sees only this rank's samples."""
    if isinstance(module, nn.SyncBatchNorm):
        return not in_a_group() or distributed.get_world_size(module.process_group) == 1
    return isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)


def _choose_mode(norm: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
    values = args[0] if args else kwargs["input"]
    has_one_value_a_channel = values.ndim > 1 and values.numel() == values.shape[1]
    norm.training = not has_one_value_a_channel


@contextlib.contextmanager
def lone_sample(model: nn.Module) -> Iterator[None]:
    """One value has no variance, so a batch norm that gets no more uses its running statistics."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if module.training and _is_local_norm(module):
                stack.callback(setattr, module, "training", True)
                hook = module.register_forward_pre_hook(_choose_mode, with_kwargs=True)
                stack.callback(hook.remove)
        yield
