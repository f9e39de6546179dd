"""Predictions for a log, from a saved model."""

import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm.auto import tqdm

from . import predictions
from .files import Decimal, File, Folder, Format, Names, Quoted, columns_in, source_of
from .options import Device, device_of

if TYPE_CHECKING:
    import torch

    from .._data.schema import Schema


def _quality_of_one(scores: Mapping[str, float], suffix: str) -> str:
    if f"r2{suffix}" in scores:
        return f"RMSE {scores[f'rmse{suffix}']:.4g}, MAE {scores[f'mae{suffix}']:.4g}"
    auc = scores[f"auc{suffix}"]
    log_loss = scores[f"logloss{suffix}"]
    if math.isnan(auc) and not math.isnan(log_loss):
        return f"log loss {log_loss:.4f} (no AUC, as the labels are all of one class)"
    user_auc = scores.get(f"user_auc{suffix}", math.nan)
    by_user = "" if math.isnan(user_auc) else f", per-user AUC {user_auc:.4f}"
    return f"AUC {auc:.4f}{by_user}, log loss {log_loss:.4f}"


def quality(scores: Mapping[str, float], schema: "Schema") -> str:
    """The main results of `evaluate`, in a line."""
    labels = schema._label_names
    if len(labels) == 1:
        return _quality_of_one(scores, "")
    return "; ".join(f"{label}: {_quality_of_one(scores, f'/{label}')}" for label in labels)


def trained(folder: Path, device: "torch.device") -> tuple[Any, "Schema"]:
    """A folder's model, frozen, and its schema. No training table is ever filled."""
    from .._checkpoint.loading import load
    from .._frozen.freeze import freeze
    from .._training.saved_model import rebuilt

    model, schema = rebuilt(folder, device)
    model = model.eval().requires_grad_(False) if model.bag is None else freeze(model)
    load(folder, model)
    return model, schema


def _header(kept: list[str], schema: "Schema") -> list[str]:
    labels = schema._label_names
    own = ["prediction"] if len(labels) < 2 else [f"prediction_{label}" for label in labels]
    if taken := [name for name in kept if name in own]:
        raise ValueError(f"--keep has {taken[0]!r}, which is the name of a column that score adds")
    return kept + own


def score(
    folder: Folder,
    file: File,
    out: Annotated[
        Path, typer.Option(help="The CSV to write, a line a sample; or - to print it.")
    ] = Path("-"),
    keep: Annotated[
        list[str] | None, typer.Option(help="Columns to copy beside the predictions, as a,b.")
    ] = None,
    rows_per_file: Annotated[int | None, typer.Option(min=1, help="Write numbered parts.")] = None,
    format: Format = None,
    names: Names = None,
    decimal: Decimal = None,
    quoted: Quoted = None,
    device: Device = None,
) -> None:
    """Predict each sample's label. The log need not have it; if it does, the quality is shown."""
    import dataclasses

    from .._base.ranks import ALONE
    from .._data.dataset import Dataset
    from .._data.paths import expand
    from .._data.reading import read
    from .._training.evaluation import predict
    from .._training.scores import Scores

    where = device_of(device)
    if out.is_file():
        inputs = [each.path for each in expand(source_of(file))]
        if any(isinstance(path, Path) and path.samefile(out) for path in inputs):
            raise ValueError(f"--out is {out}, which is also the input")
    model, schema = trained(folder, where)
    if schema is None:
        raise ValueError(f"{folder} was saved with no schema, so a log cannot be read for it")
    kept = [name for each in keep or [] for name in columns_in(each) or []]
    header = _header(kept, schema)
    data = read(
        source_of(file),
        like=dataclasses.replace(schema, keep=(), keep_ids=()),  # Those were for training.
        keep=kept,
        format=format,
        names=columns_in(names),
        decimal=decimal,
        quoted=quoted,
        pass_size=1 << 16,
    )
    example = data._samples.example()
    scores = Scores(example)

    def rows() -> Iterator[list[predictions.Row]]:
        with tqdm(desc="score", unit=" samples", leave=False, disable=None) as bar:
            for samples in data._passes():
                part = Dataset._of(samples, schema)
                values = predict(model, part)
                if samples.labels is not None:
                    scores.update(values, samples.labels, samples.notes)
                bar.update(len(values))
                yield predictions.rows_of(part.columns, kept, values)

    files = predictions.write(header, rows(), out, rows_per_file)
    if len(files) == 1:
        print(f"wrote {files[0]}", file=sys.stderr)
    elif files:
        print(f"wrote {files[0]} to {files[-1]}", file=sys.stderr)
    if example.labels is not None:
        print(quality(scores.compute(ALONE), schema), file=sys.stderr)
