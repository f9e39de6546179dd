"""`embkit train` under torchrun. `tests/distributed/test_launch.py` runs it on two real nodes."""

import datetime

import pytest
import torch
from typer.testing import CliRunner

from embkit._cli import app


@pytest.mark.parametrize("seconds", [None, 7])
def test_the_timeout_reaches_the_process_group(monkeypatch, seconds):
    def start(backend, timeout):
        raise InterruptedError(backend, timeout)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", start)
    command = "train log.csv --out model --device cpu" + (
        f" --timeout {seconds}" if seconds else ""
    )
    error = CliRunner().invoke(app, command).exception
    assert error.args == ("gloo", seconds and datetime.timedelta(seconds=seconds))
