"""What the command imports, and what it says while it runs."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from embkit import _cli
from embkit._data.options import FORMATS
from tests.release import interface

ROOT = Path(__file__).parents[2]
HEAVY = {"torch", "numba", "pyarrow"}


def python(*arguments):
    """What it printed, and the packages that it imported."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}
    )
    assert "Traceback" not in done.stderr, done.stderr[-2000:]
    return done.stdout, set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))


def script(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("command", interface.flags())
def test_help_imports_nothing_heavy(command):
    printed, imported = python("-m", *command.split(), "--help")
    assert command in printed and "typer" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_nor_does_the_installed_command(arguments, tmp_path):
    command = script(tmp_path / "embkit", "from embkit._cli import main; main()")
    printed, imported = python(command, *arguments)
    assert "Usage" in printed and "typer" in imported
    assert not imported & HEAVY


def test_another_program_gets_everything_at_once_even_with_help(tmp_path):
    text = "import sys, embkit; print('embkit._bag' in sys.modules)"  # a module of old pickles
    printed, imported = python(script(tmp_path / "train.py", text), "embkit", "--help")
    assert printed == "True\n" and "torch" in imported


def test_what_was_put_off_is_loaded_on_first_use(tmp_path):
    text = """
import sys, embkit
print("torch" in sys.modules, hasattr(embkit, "nothing"))
from embkit._training.loop import fit  # which asks the package for `optim`
print(embkit.fit is fit, "embkit._bag" in sys.modules, set(embkit.__all__) <= set(vars(embkit)))
"""
    printed, _ = python(script(tmp_path / "embkit", text), "--help")
    assert printed == "False False\nTrue True True\n"


def test_the_help_lists_every_format():
    assert ", ".join(FORMATS) == _cli.files.FORMATS


@pytest.mark.parametrize(
    ("flag", "listed"), [("-w", _cli.bench.WORKLOAD_NAMES), ("-c", _cli.bench.CONTENDER_NAMES)]
)
def test_the_help_lists_what_bench_accepts(flag, listed):
    refusal = str(CliRunner().invoke(_cli.app, ["bench", flag, "nothing"]).exception)
    accepted = [name for name in re.findall(r"'([^']+)'", refusal) if name != "nothing"]
    assert ", ".join(accepted) == listed


def test_a_notice_from_the_kernels_is_one_line_of_standard_error(monkeypatch, capsys):
    monkeypatch.delitem(logging.root.manager.loggerDict, "embkit_kernels", raising=False)

    def command(**_):
        logger = logging.getLogger("embkit_kernels")
        logger.debug("a detail")
        logger.info("compiling %s\nfor the CPU", "pool")

    monkeypatch.setattr(_cli, "app", command)
    try:
        _cli.main()
    finally:
        del logging.root.manager.loggerDict["embkit_kernels"]
    assert capsys.readouterr() == ("", "embkit: compiling pool for the CPU\n")
