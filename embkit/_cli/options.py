"""Options that several commands take."""

from typing import Annotated

import torch
import typer

from .. import _checks as check

Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default a GPU if there is one.")]


def device_of(name: str | None) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available()
    check.choice("--device", name or present[-1], present)
    return check.resolve_device(name or present[-1])
