"""The options of `read`, checked and completed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._base import checks as check
from .formats import tokens
from .schema import Schema

FORMATS = ("parquet", "csv", "tsv", "criteo", *tokens.FORMATS, "multislot")
_CRITEO_DENSE = tuple(f"I{i}" for i in range(1, 14))
_CRITEO_SPARSE = tuple(f"C{i}" for i in range(1, 27))


@dataclasses.dataclass
class Options:
    """As in `read`. Where `sparse` or `dense` is None, the values decide."""

    label: str | None
    sparse: Sequence[str] | None
    dense: Sequence[str] | None
    lists: dict[str, str]
    threshold: float | None
    scale: bool
    like: Schema | None
    format: str | None
    names: tuple[str, ...] | None
    # The schema records this. It is set on opening a file that is neither delimited nor Parquet.
    found_format: str | None = None


def _schema_of(like: Any) -> Schema:
    schema = getattr(like, "schema", like)
    if not isinstance(schema, Schema):
        raise TypeError(
            f"like must be a Schema or a data set that has one, got {check.describe(schema)}"
        )
    return schema


def _checked_names(argument: str, names: Any) -> tuple[str, ...] | None:
    if names is None or len(names) == 0:
        return names
    return check.names(argument, names)


def _checked_lists(lists: Any) -> dict[str, str]:
    if isinstance(lists, Mapping) and all(isinstance(sep, str) and sep for sep in lists.values()):
        return dict(lists)
    raise TypeError(f"lists must be a dict from column to separator, got {check.describe(lists)}")


def check_options(
    label: str | None = None,
    sparse: Sequence[str] | None = None,
    dense: Sequence[str] | None = None,
    lists: Mapping[str, str] | None = None,
    threshold: float | None = None,
    scale: bool = True,
    like: Any = None,
    format: str | None = None,
    names: Sequence[str] | None = None,
) -> Options:
    """Check the options, and fill in those that `like` or the Criteo format decides."""
    check.choice("format", format, (None, *FORMATS))
    if like is not None:
        like = _schema_of(like)
        roles = {
            "label": label,
            "sparse": sparse,
            "dense": dense,
            "lists": lists,
            "threshold": threshold,
        }
        clashing = [name for name, value in roles.items() if value is not None]
        if clashing:
            raise ValueError(f"like decides {clashing}; leave them out")
        label = like.label
        sparse = like.sparse
        dense = list(like.dense)
        lists = like.lists
        names = names or like.names
    elif format == "criteo":
        label = label or "label"
        if sparse is None and dense is None:
            sparse = _CRITEO_SPARSE
            dense = _CRITEO_DENSE
    if label is not None:
        check.names("label", [label])
    lists = _checked_lists(lists or {})
    if threshold is not None:
        threshold = check.number("threshold", threshold, -math.inf)
    if format == "criteo" and not names:
        names = ("label", *_CRITEO_DENSE, *_CRITEO_SPARSE)
    sparse = _checked_names("sparse", sparse)
    dense = _checked_names("dense", dense)
    names = _checked_names("names", names)
    return Options(label, sparse, dense, lists, threshold, scale, like, format, names)
