"""Where torch's own tools would get a table wrong, since its rows are not parameters."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

USE_SAVE = (
    "torch.distributed.checkpoint cannot hold an embkit table, whose number of rows changes and "
    "differs between ranks. Use embkit.save and embkit.load, which take fully_shard too"
)


class NoticesWrappers(nn.Module):
    """A module that is told when torch wraps a model that holds it."""

    def _put_under_ddp(self, ddp: nn.parallel.DistributedDataParallel, path: str) -> None:
        """`path` is its name in the wrapped model. DDP has sent nothing yet."""

    def _check_averaging(self, path: str, with_buffers: bool) -> None:
        """Raise if an `AveragedModel` would get this wrong."""


def _noticing(model: nn.Module) -> list[tuple[str, NoticesWrappers]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(path, each) for path, each in modules if isinstance(each, NoticesWrappers)]


class _CheckedUpdate(functools.partial):
    """Stands for `update_parameters`, since a table may start to learn after it was wrapped."""

    def __call__(self, model: nn.Module) -> None:
        for path, each in _noticing(model):
            each._check_averaging(path, self.args[0].use_buffers)
        super().__call__(model)

    def __reduce__(self) -> Any:  # A pickle must not name this class.
        return functools.partial, (self.func, *self.args)


def _tell_of_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, nn.parallel.DistributedDataParallel | AveragedModel) or child is None:
        return
    for path, each in _noticing(child):
        if isinstance(parent, AveragedModel):
            each._check_averaging(path, with_buffers=False)  # `use_buffers` is not set yet.
            update = _CheckedUpdate(type(parent).update_parameters, parent)
            vars(parent)["update_parameters"] = update
        else:
            each._put_under_ddp(parent, path)


@functools.cache
def watch_wrappers() -> None:
    """Neither wrapper asks a model's parts anything, so only torch's global hook can tell them.

    It is set when the first table is made, and runs only when a module is given a child.
    """
    nn.modules.module.register_module_module_registration_hook(_tell_of_wrapper)


class RefusesDistributedCheckpoint(Tensor):
    """An entry of a state dict that makes `torch.distributed.checkpoint.save` raise.

    That would keep one rank's rows for all, and could load only into a table of the same size.
    To everything else this is an ordinary tensor, and its copies and results are ordinary ones.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # It leaves results plain.

    def __create_write_items__(self, name: str, value: Any) -> Any:
        raise TypeError(USE_SAVE)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())
