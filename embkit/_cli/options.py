"""Options that several commands take."""

import atexit
import datetime
import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch

Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default a GPU if there is one.")]

# How the reader's messages name its options, and the flags that do the same.
_FLAGS = {
    r" quoted=False": " --no-quoted",
    r" quoted=True": " --quoted",
    r" lists=\{'(.*?)': ','\}": r" --list '\1=,'",
    r" (decimal|format|task)=('[^']+')": r" --\1 \2",
    r" (names|sparse|dense|ignore|missing|format|threshold|user)=(?=[ .,]|$)": r" --\1",
}


def with_flags(message: str) -> str:
    """A message of the library's, as it applies on the command line."""
    for option, flag in _FLAGS.items():
        message = re.sub(option, flag, message)
    return message


def device_of(name: str | None) -> "torch.device":
    """The device that `--device` names. By default, a GPU if there is one."""
    import torch

    from .._base import checks as check

    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.cuda.is_available():
        present.append("cuda")
    name = name or present[-1]
    check.choice("--device", name, present)
    return check.resolve_device(name)


def join_ranks(device: "torch.device", file: str, timeout: int | None) -> "torch.device":
    """Under torchrun, start the process group. Gives this rank's device."""
    import torch

    from .._base.ranks import in_a_group, start_group

    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return device
    if file == "-":
        raise ValueError("several ranks cannot all read standard input; name a file")
    if device.type == "cuda":
        device = device_of(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if not in_a_group():
        backend = "nccl" if device.type == "cuda" else "gloo"
        patience = None if timeout is None else datetime.timedelta(seconds=timeout)
        start_group(backend, timeout=patience)
        atexit.register(torch.distributed.destroy_process_group)
    return device
