"""The `embkit` command.

Its help must not wait for torch, so each command imports the library when it runs.
"""

import atexit
import gc
import logging
import sys
import warnings
from typing import Any

import typer
from tqdm.auto import tqdm

from . import bench, inspect, score, train
from .options import with_flags

app = typer.Typer(
    help="Collision-free hash embeddings for click-through-rate models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (train.train, score.score, inspect.inspect, bench.demo):
    app.command()(command)
benchmarks = typer.Typer(callback=bench.benchmark, invoke_without_command=True)
benchmarks.command()(bench.serve)
benchmarks.command()(bench.scale)
benchmarks.command()(bench.count)
app.add_typer(benchmarks, name="bench")


class _Notices(logging.Handler):
    """Prints a record as one line of standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(_one_line(record.getMessage()), file=sys.stderr)


def _one_line(message: str) -> str:
    return "embkit: " + with_flags(" ".join(message.splitlines()))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(_one_line(f"warning: {message}"), file=sys.stderr)


def main() -> None:
    # Python would end by searching all of torch's objects for garbage, which takes over a second.
    atexit.register(gc.freeze)
    kernels = logging.getLogger("embkit_kernels")  # It says when a kernel is being compiled.
    kernels.setLevel(logging.INFO)
    kernels.handlers = [_Notices()]
    kernels.propagate = False  # or it would print twice once some package gives the root a handler
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="embkit")
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.exit(_one_line(str(error)))
