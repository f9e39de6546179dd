"""The arguments of the commands that read a log."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

# The library's list, repeated for the help. A test compares the two.
FORMATS = (
    "parquet, feather, csv, tsv, criteo, jsonl, libsvm, libffm, slot:value, value:slot, multislot"
)

File = Annotated[
    str, typer.Argument(help="A file, folder or quoted glob; or - for standard input.")
]
Folder = Annotated[Path, typer.Argument(help="A checkpoint's folder.")]
Format = Annotated[str | None, typer.Option(help=f"If it is not recognised: {FORMATS}.")]
Names = Annotated[str | None, typer.Option(help="All columns, as a,b, if there is no header.")]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark, . or , if it is in doubt.")]
Quoted = Annotated[
    bool | None, typer.Option("--quoted/--no-quoted", help='Whether " quotes cells, if in doubt.')
]


def source_of(file: str) -> Any:
    return sys.stdin.buffer if file == "-" else file


def columns_in(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",") if name.strip()]
