"""The options of `read`, checked and completed."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base import checks as check
from .cells import KEY_RULE, folded
from .schema import Schema

TOKEN_FORMATS = ("libsvm", "libffm", "slot:value", "value:slot", "multislot")
FORMATS = ("parquet", "feather", "csv", "tsv", "criteo", "jsonl", *TOKEN_FORMATS)
_CRITEO_DENSE = tuple(f"I{i}" for i in range(1, 14))
_CRITEO_SPARSE = tuple(f"C{i}" for i in range(1, 27))


@dataclasses.dataclass
class Options:
    """As in `read`. Where `sparse` or `dense` is None, the values decide."""

    label: str | None
    sparse: Sequence[str] | None
    dense: Sequence[str] | None
    lists: dict[str, str]
    ignore: tuple[str, ...]
    missing: tuple[str, ...] | None
    decimal: str | None
    quoted: bool | None
    key_rule: int
    threshold: float | None
    scale: bool
    like: Schema | None
    format: str | None
    names: tuple[str, ...] | None
    pass_size: float = math.inf
    # These come from `like`, or else from the first file.
    found_format: str | None = None
    delimiter: str | None = None
    doubts: list[str] = dataclasses.field(default_factory=list)

    def warn(self) -> None:
        """Give the doubts as warnings, at the line that called the caller."""
        for doubt in self.doubts:
            warnings.warn(doubt, stacklevel=3)

    @property
    def is_tokens(self) -> bool:
        return self.found_format in TOKEN_FORMATS

    def named_columns(self) -> list[str]:
        roles = [self.label, *(self.sparse or ()), *(self.dense or ()), *self.lists, *self.ignore]
        return [column for column in roles if column]

    def column_filter(self) -> Callable[[str], bool]:
        """Tells whether a column's values will be needed."""
        ignored = set(map(folded, self.ignore))
        used = set(map(folded, self.named_columns())) - ignored
        if self.sparse is None:
            return lambda name: folded(name) not in ignored
        return lambda name: folded(name) in used


def _schema_of(like: Any) -> Schema:
    schema = getattr(like, "schema", like)
    if not isinstance(schema, Schema):
        raise TypeError(
            f"like must be a Schema or a data set that has one, got {check.describe(schema)}"
        )
    return schema


def _checked_names(argument: str, names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    return check.names(argument, names) if len(names) else ()


def _checked_lists(lists: Any) -> dict[str, str]:
    if isinstance(lists, Mapping) and all(isinstance(sep, str) and sep for sep in lists.values()):
        return dict(lists)
    raise TypeError(f"lists must be a dict from column to separator, got {check.describe(lists)}")


def _checked_missing(missing: Any) -> tuple[str, ...] | None:
    if missing is None:
        return None
    is_list = isinstance(missing, list | tuple | set)
    if not is_list or not all(type(word) in (str, int, float) for word in missing):
        raise TypeError(
            f"missing must be a list of words or numbers, got {check.describe(missing)}"
        )
    return tuple(sorted({str(word).strip() for word in missing} - {""}))


def _fill_from(like: Schema, options: Options) -> None:
    options.label = like.label
    options.sparse = like.sparse
    options.dense = tuple(like.dense)
    options.lists = dict(like.lists)
    options.missing = like.missing
    options.key_rule = like.key_rule
    options.names = options.names or like.names
    options.found_format = like.format
    options.delimiter = like.delimiter


def _fill_for_criteo(options: Options) -> None:
    options.names = options.names or ("label", *_CRITEO_DENSE, *_CRITEO_SPARSE)
    if options.like:
        return
    options.label = options.label or "label"
    if options.sparse is None and options.dense is None:
        ignored = set(map(folded, options.ignore))
        options.sparse = [name for name in _CRITEO_SPARSE if folded(name) not in ignored]
        options.dense = [name for name in _CRITEO_DENSE if folded(name) not in ignored]


def check_options(
    *,
    label: str | None = None,
    sparse: Sequence[str] | None = None,
    dense: Sequence[str] | None = None,
    lists: Mapping[str, str] | None = None,
    ignore: Sequence[str] | None = None,
    missing: Sequence[str | float] | None = None,
    decimal: str | None = None,
    quoted: bool | None = None,
    key_rule: int | None = None,
    threshold: float | None = None,
    scale: bool = True,
    like: Any = None,
    format: str | None = None,
    names: Sequence[str] | None = None,
) -> Options:
    """Check the options, and fill in those that `like` or the Criteo format decides."""
    check.choice("format", format, (None, *FORMATS))
    check.choice("decimal", decimal, (None, ".", ","))
    check.choice("quoted", quoted, (None, True, False))
    check.choice("key_rule", key_rule, (None, *range(1, KEY_RULE + 1)))
    if label is not None:
        check.names("label", [label])
    if like is not None:
        like = _schema_of(like)
        decided = {
            "label": label,
            "sparse": sparse,
            "dense": dense,
            "lists": lists,
            "ignore": ignore,
            "missing": missing,
            "threshold": threshold,
            "key_rule": key_rule,
        }
        if clashing := [name for name, value in decided.items() if value is not None]:
            raise ValueError(f"like decides {clashing}; leave them out")
    options = Options(
        label=label,
        sparse=_checked_names("sparse", sparse),
        dense=_checked_names("dense", dense),
        lists=_checked_lists(lists or {}),
        ignore=_checked_names("ignore", ignore) or (),
        missing=_checked_missing(missing),
        decimal=decimal,
        quoted=like.quoted if like and quoted is None else quoted,
        key_rule=key_rule or KEY_RULE,
        threshold=None if threshold is None else check.number("threshold", threshold, -math.inf),
        scale=scale,
        like=like,
        format=format,
        names=_checked_names("names", names) or None,
    )
    if like is not None:
        _fill_from(like, options)
    if format == "criteo":
        _fill_for_criteo(options)
    ignored = set(map(folded, options.ignore))
    with_a_role = dataclasses.replace(options, ignore=()).named_columns()
    if both := [name for name in with_a_role if folded(name) in ignored]:
        raise ValueError(f"ignore leaves out {both}, which also have a role")
    return options
