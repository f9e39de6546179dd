"""Training, scoring and inspecting a model of your own file."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm.auto import tqdm

from . import predictions
from .options import Device, device_of, join_ranks

if TYPE_CHECKING:
    import torch

    from .._data.schema import Schema
    from ..models import DCNv2

# The library's list, repeated for the help. A test compares the two.
FORMATS = (
    "parquet, feather, csv, tsv, criteo, jsonl, libsvm, libffm, slot:value, value:slot, multislot"
)
_SHAPE = {"hidden": [128, 64], "cross_layers": 2, "rank": 32, "pooling": "sqrtn"}
# A folder that records only `dim` was trained with these, whatever `_SHAPE` may become.
_UNRECORDED = {"hidden": [128, 64], "cross_layers": 2, "rank": 32, "pooling": "sqrtn"}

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


def _source(file: str) -> Any:
    return sys.stdin.buffer if file == "-" else file


def _columns(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",") if name.strip()]


def _separators(lists: list[str]) -> dict[str, str]:
    """The values of `--list`, as a separator for each column."""
    separators = {}
    for option in lists:
        column, _, separator = option.partition("=")
        if not separator:
            raise ValueError(
                f"--list must be a column and its separator, as 'genres=|', got {option!r}"
            )
        separators[column] = separator
    return separators


def _print_on_rank_0(message: object) -> None:
    from .._base.ranks import Ranks

    if Ranks().rank == 0:
        print(message, flush=True)


def _inputs(schema: "Schema") -> dict[str, Any]:
    return {"slots": list(schema.sparse), "num_dense": sum(schema.dense.values())}


def _model(recorded: dict[str, Any], device: "torch.device") -> "DCNv2":
    """From what a checkpoint's metadata records: the model's name, and all its arguments."""
    from ..models import DCNv2

    arguments = {key: value for key, value in recorded.items() if key != "name"}
    return DCNv2(**arguments, device=device)


def _quality(auc: float, log_loss: float) -> str:
    if math.isnan(auc) and not math.isnan(log_loss):
        return f"log loss {log_loss:.4f} (no AUC, as the labels are all of one class)"
    return f"AUC {auc:.4f}, log loss {log_loss:.4f}"


def trained(folder: Path, device: "torch.device") -> tuple[Any, "Schema"]:
    """The frozen model and the schema that `train` saved."""
    from .._checkpoint.folder import read_manifest
    from .._checkpoint.loading import load
    from .._data.schema import Schema
    from .._frozen.freeze import freeze

    metadata = read_manifest(folder)["metadata"]
    if not isinstance(metadata, dict) or not {"model", "schema"} <= set(metadata):
        raise ValueError(f"{folder} has no schema; expected a checkpoint that embkit train wrote")
    schema = Schema.from_dict(metadata["schema"])
    model = freeze(_model(_UNRECORDED | _inputs(schema) | metadata["model"], device))
    load(folder, model)
    return model, schema


def train(
    file: File,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint.")],
    label: Annotated[
        str | None, typer.Option(help="The column of 0/1, -1/1 or true/false.")
    ] = None,
    sparse: Annotated[
        str | None, typer.Option(help="Columns of ids, as a,b. By default chosen.")
    ] = None,
    dense: Annotated[str | None, typer.Option(help="Columns of numbers, as a,b.")] = None,
    lists: Annotated[
        list[str] | None, typer.Option("--list", help="Repeatable: 'genres=|' splits it.")
    ] = None,
    ignore: Annotated[str | None, typer.Option(help="Columns to leave out, as a,b.")] = None,
    missing: Annotated[
        str | None, typer.Option(help="Values that stand for none, as a,b. By default NA and such.")
    ] = None,
    format: Format = None,
    names: Names = None,
    decimal: Decimal = None,
    quoted: Quoted = None,
    threshold: Annotated[
        float | None, typer.Option(help="Ratings from this up are clicks.")
    ] = None,
    valid: Annotated[
        str | None, typer.Option(help="Held-out data. By default the last tenth.")
    ] = None,
    pass_size: Annotated[
        int | None, typer.Option(help="Stream this many samples at a time.")
    ] = None,
    dim: Annotated[int, typer.Option(help="The width of each id's vector.")] = 16,
    epochs: Annotated[
        int | None, typer.Option(help="At most; by default 5, or 1 with no held-out data.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Samples a step, on each rank.")] = 256,
    seed: Annotated[int, typer.Option(help="For initial values and shuffling.")] = 0,
    device: Device = None,
    timeout: Annotated[
        int | None, typer.Option(min=1, help="Under torchrun, the seconds to wait for a rank.")
    ] = None,
) -> None:
    """Train DCNv2 on a click log, and save it with the log's schema. It shards under torchrun."""
    import torch

    from .._checkpoint.folder import MANIFEST, read_manifest
    from .._checkpoint.saving import save
    from .._data.reading import read
    from .._distributed.sharding import shard
    from .._training.loop import best_record, fit

    where = join_ranks(device_of(device), file, timeout)
    if out.is_file():
        raise ValueError(f"--out is the file {out}; expected a folder")
    replaces = (out / MANIFEST).exists()
    if replaces:
        read_manifest(out)  # a save that would be refused should not wait for the training
    separators = _separators(lists or [])
    torch.manual_seed(seed)
    data = read(
        _source(file),
        label=label,
        sparse=_columns(sparse),
        dense=_columns(dense),
        lists=separators,
        ignore=_columns(ignore),
        missing=_columns(missing),
        format=format,
        names=_columns(names),
        decimal=decimal,
        quoted=quoted,
        threshold=threshold,
        pass_size=pass_size,
    )
    schema = data.schema
    if schema is None or schema.label is None:
        raise ValueError("--label must name the column to predict")
    _print_on_rank_0(data)
    held_out = None
    if valid is not None:
        held_out = read(valid, like=schema, decimal=decimal, pass_size=pass_size)
    elif pass_size is None and len(data) >= 20:
        data, held_out = data.split(0.9, rescale=True)
        schema = data.schema or schema
    recorded = {"name": "DCNv2", **_inputs(schema), "dim": dim, **_SHAPE}
    model = shard(_model(recorded, where))
    if epochs is None:
        readable_once = file == "-" and pass_size is not None
        epochs = 1 if held_out is None or readable_once else 5
    patience = None if held_out is None else 1
    history = fit(
        model, data, valid=held_out, epochs=epochs, batch_size=batch_size, patience=patience
    )
    save(out, model, metadata={"model": recorded, "schema": schema.to_dict()})
    if held_out is not None:
        best = best_record(history)
        quality = _quality(best["valid_auc"], best["valid_logloss"])
        _print_on_rank_0(f"held-out {quality}, after epoch {best['epoch']}")
    replaced = ", and replaced the model that was there" if replaces else ""
    _print_on_rank_0(f"saved {model.bag.num_keys():,} keys to {out}{replaced}")


def score(
    folder: Folder,
    file: File,
    out: Annotated[
        Path, typer.Option(help="The CSV to write, a line a sample; or - to print it.")
    ] = Path("-"),
    rows_per_file: Annotated[int | None, typer.Option(min=1, help="Write numbered parts.")] = None,
    format: Format = None,
    names: Names = None,
    decimal: Decimal = None,
    quoted: Quoted = None,
    device: Device = None,
) -> None:
    """Predict a click probability for each sample. No label is needed; with one, AUC is shown."""
    from .._data.paths import expand
    from .._data.reading import read
    from ..metrics import CTRMetrics

    where = device_of(device)
    metrics = CTRMetrics()
    if out.is_file():
        inputs = [each.path for each in expand(_source(file))]
        if any(isinstance(path, Path) and path.samefile(out) for path in inputs):
            raise ValueError(f"--out is {out}, which is also the input")
    model, schema = trained(folder, where)
    data = read(
        _source(file),
        like=schema,
        format=format,
        names=_columns(names),
        decimal=decimal,
        quoted=quoted,
        pass_size=1 << 16,
    )

    def batches() -> Iterator[list[float]]:
        with tqdm(desc="score", unit=" samples", leave=False, disable=None) as bar:
            for batch in data.batches(8192, device=where):
                probabilities = model(batch).sigmoid()
                if batch.labels is not None:
                    metrics.update(probabilities, batch.labels)
                bar.update(len(probabilities))
                yield probabilities.tolist()

    files = predictions.write(batches(), out, rows_per_file)
    if len(files) == 1:
        print(f"wrote {files[0]}", file=sys.stderr)
    elif files:
        print(f"wrote {files[0]} to {files[-1]}", file=sys.stderr)
    scores = metrics.compute()
    if scores["samples"]:
        print(_quality(scores["auc"], scores["logloss"]), file=sys.stderr)


def inspect(folder: Folder) -> None:
    """Show a checkpoint's tables, size and schema."""
    from .._checkpoint.folder import read_manifest
    from .._data.schema import Schema

    content = read_manifest(folder)
    print(f"{'table':<24}{'keys':>14}{'width':>7}  {'dtype':<10}{'bytes':>14}")
    for name, table in content["tables"].items():
        vectors = table["fields"]["vectors"]
        size = sum(segment["bytes"] for segment in table["segments"])
        print(
            f"{name!r:<24}{table['keys']:>14,}{vectors['width']:>7}  "
            f"{vectors['dtype']:<10}{size:>14,}"
        )
    dense_size = sum(segment["bytes"] for segment in content["dense"]["segments"])
    print(f"dense state: {dense_size:,} bytes")
    print(f"optimisers: {[each['class'] for each in content['optimizers']]}")
    metadata = content["metadata"]
    if isinstance(metadata, dict) and "schema" in metadata:
        print(f"model: {metadata.get('model')}")
        print(f"schema: {Schema.from_dict(metadata['schema'])._roles()}")
