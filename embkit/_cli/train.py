"""Training a model on your own log, from nothing or from yesterday's."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .files import Decimal, File, Format, Names, Quoted, columns_in, source_of
from .options import Device, device_of, join_ranks

_NEW_MODEL = "A new model (one that is resumed keeps these)"
_TRAINING = "Training"


def _new(text: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=_NEW_MODEL, **settings)


def _how(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=_TRAINING, **settings)


def _by_column(flag: str, values: list[str] | None, expected: str) -> dict[str, str]:
    """The values of a flag that is given as column=value."""
    found = {}
    for option in values or []:
        column, _, value = option.partition("=")
        if not value:
            raise ValueError(f"{flag} must be a column and its {expected}, got {option!r}")
        found[column] = value
    return found


def _buckets(values: list[str] | None) -> dict[str, Any]:
    expected = "count or edges, as price=32 or age=18,65"
    buckets: dict[str, Any] = {}
    for column, text in _by_column("--buckets", values, expected).items():
        try:
            is_a_count = text.strip().isdigit()
            buckets[column] = int(text) if is_a_count else [*map(float, columns_in(text) or ())]
        except ValueError:
            raise ValueError(
                f"--buckets must be a column and its {expected}, got {text!r}"
            ) from None
    return buckets


def _refuse_what_the_model_decides(context: typer.Context) -> None:
    flags = [
        parameter.opts[0]
        for parameter in context.command.params
        if getattr(parameter, "rich_help_panel", None) == _NEW_MODEL
        and context.get_parameter_source(str(parameter.name)).name != "DEFAULT"  # type: ignore[union-attr]
    ]
    if flags:
        raise ValueError(f"the model of --resume decides {', '.join(flags)}; leave that out")


def train(
    context: typer.Context,
    file: File,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the model. By default, that of --resume.")
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(help="Go on with this folder's model, schema and optimisers.")
    ] = None,
    delta: Annotated[
        bool, typer.Option("--delta", help="Add only the changed rows to the folder of --resume.")
    ] = False,
    label: Annotated[
        list[str] | None, _new("The column of 0/1, -1/1 or true/false. Repeat it for several.")
    ] = None,
    sparse: Annotated[str | None, _new("Columns of ids, as a,b. By default chosen.")] = None,
    dense: Annotated[str | None, _new("Columns of numbers, as a,b.")] = None,
    lists: Annotated[list[str] | None, _new("Repeatable: 'genres=|' splits it.", "--list")] = None,
    ignore: Annotated[str | None, _new("Columns to leave out, as a,b.")] = None,
    missing: Annotated[
        str | None, _new("Values that stand for none, as a,b. By default NA and such.")
    ] = None,
    threshold: Annotated[float | None, _new("Ratings from this up are clicks.")] = None,
    task: Annotated[str | None, _new("binary, the default, or regression.")] = None,
    sample_weight: Annotated[str | None, _new("The column of the samples' weights.")] = None,
    user: Annotated[str | None, _new("The column that per-user AUC groups by.")] = None,
    buckets: Annotated[
        list[str] | None, _new("Repeatable: price=32 cuts at quantiles, and age=18,65 at edges.")
    ] = None,
    cross: Annotated[list[str] | None, _new("Repeatable: user,genre adds their cross.")] = None,
    model: Annotated[str, _new("DCNv2, DeepFM or DLRM.")] = "DCNv2",
    dim: Annotated[int, _new("The width of each id's vector.")] = 16,
    format: Format = None,
    names: Names = None,
    decimal: Decimal = None,
    quoted: Quoted = None,
    valid: Annotated[str | None, _how("Held-out data. By default the end of the log.")] = None,
    holdout: Annotated[
        float | None, _how("The share of the log that is held out; by default 0.1. It may be 0.")
    ] = None,
    monitor: Annotated[str | None, _how("What picks the best epoch, such as user_auc.")] = None,
    pass_size: Annotated[int | None, _how("Stream this many samples at a time.")] = None,
    epochs: Annotated[
        int | None, _how("At most; by default 5, or 1 with no held-out data.")
    ] = None,
    batch_size: Annotated[int, _how("Samples a step, on each rank.")] = 256,
    lr: Annotated[float | None, _how("The tables' learning rate.")] = None,
    dense_lr: Annotated[float | None, _how("The rest's learning rate.")] = None,
    shuffle: Annotated[bool, _how("Otherwise, train in the log's order.")] = True,
    seed: Annotated[int, _how("For initial values and shuffling.")] = 0,
    device: Device = None,
    timeout: Annotated[
        int | None, typer.Option(min=1, help="Under torchrun, the seconds to wait for a rank.")
    ] = None,
) -> None:
    """Train a model on a click log, and save it with the log's schema. It shards under torchrun."""
    import torch

    from .job import Job

    where = join_ranks(device_of(device), file, timeout)
    if resume is not None:
        _refuse_what_the_model_decides(context)
    job = Job(out, resume, delta, model, lr, dense_lr)
    roles: dict[str, Any] = {"like": job.schema}
    if resume is None:
        roles = {
            "label": label[0] if label and len(label) == 1 else label or None,
            "sparse": columns_in(sparse),
            "dense": columns_in(dense),
            "lists": _by_column("--list", lists, "separator, as 'genres=|'"),
            "ignore": columns_in(ignore),
            "missing": columns_in(missing),
            "threshold": threshold,
            "task": task,
            "sample_weight": sample_weight,
            "user": user,
            "buckets": _buckets(buckets),
            "cross": [columns_in(group) for group in cross or []],
        }
    dialect = {"format": format, "names": columns_in(names), "decimal": decimal, "quoted": quoted}
    torch.manual_seed(seed)
    data, held_out = job.read(source_of(file), valid, holdout, pass_size, roles | dialect)
    if epochs is None:
        readable_once = file == "-" and pass_size is not None
        epochs = 1 if held_out is None or readable_once else 5
    job.build(dim, where)
    job.fit(data, held_out, monitor, epochs=epochs, batch_size=batch_size, shuffle=shuffle)
    job.save()
