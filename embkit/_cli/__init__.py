"""The `embkit` command."""

import sys

import typer

from . import bench, model

app = typer.Typer(
    help="Collision-free hash embeddings for click-through-rate models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (model.train, model.score, model.inspect, bench.demo):
    app.command()(command)
benchmarks = typer.Typer(callback=bench.benchmark, invoke_without_command=True)
benchmarks.command()(bench.serve)
benchmarks.command()(bench.scale)
app.add_typer(benchmarks, name="bench")


def main() -> None:
    try:
        app(prog_name="embkit")
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.exit("embkit: " + " ".join(str(error).splitlines()))
