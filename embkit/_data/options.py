"""The options of `read`, checked and completed."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base import checks as check
from .._base.keys import is_list
from .._base.notes import TASKS
from .cells import KEY_RULE, folded
from .schema import Schema

TOKEN_FORMATS = ("libsvm", "libffm", "slot:value", "value:slot", "multislot")
FORMATS = ("parquet", "feather", "csv", "tsv", "criteo", "jsonl", *TOKEN_FORMATS)
_MAX_BUCKETS = 1 << 20
_CRITEO_DENSE = tuple(f"I{i}" for i in range(1, 14))
_CRITEO_SPARSE = tuple(f"C{i}" for i in range(1, 27))


@dataclasses.dataclass
class Options:
    """As in `read`. Where `sparse` or `dense` is None, the values decide."""

    labels: tuple[str, ...]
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
    task: str
    sample_weight: str | None
    user: str | None
    keep: tuple[str, ...]
    buckets: dict[str, int | tuple[float, ...]]
    cross: tuple[tuple[str, ...], ...]
    keep_ids: tuple[str, ...] | bool | None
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

    @property
    def first_label(self) -> str | None:
        return next(iter(self.labels), None)

    def not_guessed(self) -> set[str]:
        """The folded names of the columns that are slots or dense only if the user says so."""
        names = (*self.labels, self.sample_weight, *self.keep, *self.buckets, *self.ignore)
        return {folded(name) for name in names if name}

    def named_columns(self) -> list[str]:
        features = [*(self.sparse or ()), *(self.dense or ()), *self.lists, *self.buckets]
        features += itertools.chain(*self.cross)
        others = [self.sample_weight, self.user, *self.keep, *self.ignore]
        return [column for column in (*self.labels, *features, *others) if column]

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


def _checked_name(argument: str, name: Any) -> str | None:
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"{argument} must be a column's name, got {check.describe(name)}")
    return name


def _checked_labels(label: Any) -> tuple[str, ...]:
    if label is None:
        return ()
    return check.names("label", label if is_list(label) else [label])


def _checked_buckets(buckets: Any) -> dict[str, int | tuple[float, ...]]:
    if not isinstance(buckets, Mapping) or not all(isinstance(name, str) for name in buckets):
        raise TypeError(
            f"buckets must be a dict from column to a count or edges, got {check.describe(buckets)}"
        )
    checked: dict[str, int | tuple[float, ...]] = {}
    for name, value in buckets.items():
        argument = f"buckets[{name!r}]"
        if not is_list(value):
            checked[name] = check.integer(argument, value, 2, _MAX_BUCKETS)
            continue
        edges = tuple(check.number(f"each edge in {argument}", each, -math.inf) for each in value)
        if not edges or any(low >= high for low, high in itertools.pairwise(edges)):
            raise ValueError(f"{argument} must be edges that rise, got {list(edges)!r:.120}")
        checked[name] = edges
    return checked


def _checked_cross(cross: Any) -> tuple[tuple[str, ...], ...]:
    if not is_list(cross) or not all(is_list(each) and len(each) > 1 for each in cross):
        raise TypeError(
            "cross must be a list of groups of columns, such as [('user', 'genre')], "
            f"got {check.describe(cross)}"
        )
    return tuple(check.names("each group in cross", each) for each in cross)


def _refuse_clashes(options: Options) -> None:
    ignored = set(map(folded, options.ignore))
    with_a_role = dataclasses.replace(options, ignore=()).named_columns()
    if both := [name for name in with_a_role if folded(name) in ignored]:
        raise ValueError(f"ignore leaves out {both}, which also have a role")
    if options.task == "regression" and options.threshold is not None:
        raise ValueError("threshold makes labels of 0 or 1, so task='regression' cannot have one")
    roles = {
        "label": options.labels,
        "sample_weight": [options.sample_weight or ""],
        "user": [options.user or ""],
        "buckets": list(options.buckets),
        "lists": list(options.lists),
    }
    exclusive = [
        ("label", "sample_weight"),
        ("label", "user"),
        ("label", "buckets"),
        ("lists", "buckets"),
        ("lists", "user"),
    ]
    for first, second in exclusive:
        taken = set(map(folded, roles[first]))
        if both := [name for name in roles[second] if name and folded(name) in taken]:
            raise ValueError(f"column {both[0]!r} cannot be in both {first} and {second}")


def _fill_from(like: Schema, options: Options) -> None:
    options.labels = like._label_names
    options.sample_weight = like.sample_weight
    options.user = like.user
    options.keep = options.keep or like.keep
    options.buckets = dict(like.buckets)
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
    options.labels = options.labels or ("label",)
    if options.sparse is None and options.dense is None:
        taken = options.not_guessed()
        options.sparse = [name for name in _CRITEO_SPARSE if folded(name) not in taken]
        options.dense = [name for name in _CRITEO_DENSE if folded(name) not in taken]


def check_options(
    *,
    label: str | Sequence[str] | None = None,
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
    task: str | None = None,
    sample_weight: str | None = None,
    user: str | None = None,
    keep: Sequence[str] | None = None,
    buckets: Mapping[str, int | Sequence[float]] | None = None,
    cross: Sequence[Sequence[str]] | None = None,
    keep_ids: Sequence[str] | bool | None = None,
) -> Options:
    """Check the options, and fill in those that `like` or the Criteo format decides."""
    check.choice("format", format, (None, *FORMATS))
    check.choice("decimal", decimal, (None, ".", ","))
    check.choice("quoted", quoted, (None, True, False))
    check.choice("key_rule", key_rule, (None, *range(1, KEY_RULE + 1)))
    check.choice("task", task, (None, *TASKS))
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
            "task": task,
            "sample_weight": sample_weight,
            "user": user,
            "buckets": buckets,
            "cross": cross,
        }
        if clashing := [name for name, value in decided.items() if value is not None]:
            raise ValueError(f"like decides {clashing}; leave them out")
    options = Options(
        labels=_checked_labels(label),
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
        task=task or "binary",
        sample_weight=_checked_name("sample_weight", sample_weight),
        user=_checked_name("user", user),
        keep=_checked_names("keep", keep) or (),
        buckets=_checked_buckets({} if buckets is None else buckets),
        cross=_checked_cross(() if cross is None else cross),
        keep_ids=keep_ids if isinstance(keep_ids, bool) else _checked_names("keep_ids", keep_ids),
    )
    if like is not None:
        _fill_from(like, options)
    if format == "criteo":
        _fill_for_criteo(options)
    _refuse_clashes(options)
    return options
