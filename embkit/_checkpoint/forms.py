"""The form that a manifest must have, since other programs may write one.

A form is a `Value`; a list of one form, for a list of such; a dict, for those fields; or `ByName`.
A field whose name ends in "?" may be absent. Fields that a form does not list are ignored.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

SEGMENT_NAME = re.compile(r"embkit-[0-9a-f]{32}-[0-9]+\.safetensors")


class Value(NamedTuple):
    expected: str
    fits: Callable[[Any], Any]


class ByName(NamedTuple):
    """A dict from any names to values of one form."""

    form: Any


def _is_integer(value: Any, low: int = -(1 << 63)) -> bool:
    return type(value) is int and low <= value < 1 << 63


def _text_like(pattern: str | re.Pattern[str], expected: str) -> Value:
    return Value(expected, lambda value: isinstance(value, str) and re.fullmatch(pattern, value))


_ANYTHING = Value("anything", lambda value: True)
_DICT = Value("a dict", lambda value: isinstance(value, dict))
_LIST = Value("a list", lambda value: isinstance(value, list))
_TEXT = Value("text", lambda value: isinstance(value, str))
_COUNT = Value("an integer from 0", lambda value: _is_integer(value, 0))
_SHARD = Value(
    "a list of the rank, their number, the partition and any bounds",
    lambda value: isinstance(value, list) and len(value) >= 3 and all(map(_is_integer, value)),
)
_CHECKSUM = _text_like("[0-9a-f]{16}", "16 hex digits")
_SEGMENT = {
    "file": _text_like(SEGMENT_NAME, "the name of a segment in its folder"),
    "bytes": _COUNT,
    "xxh64": _CHECKSUM,
    "shard?": _SHARD,
}
_TABLE = {
    "seed": Value("an int64 or null", lambda value: value is None or _is_integer(value)),
    "keys": _COUNT,
    "fields": ByName({"width": _COUNT, "dtype": _text_like(r"b?float\d+|int\d+", "a dtype")}),
    "segments": [_SEGMENT | {"holds": _text_like("rows|erased", '"rows" or "erased"')}],
    "policy?": [_SEGMENT],
}
_ID = _text_like("[0-9a-f]{32}", "32 hex digits")
CONTENT = {
    "id": _ID,
    "optimizers": [{"class": _TEXT, "covers": [_LIST]}],
    "dense": {"state": _DICT, "segments": [_SEGMENT]},
    "tables": ByName(_TABLE),
    "attachments?": ByName(_SEGMENT),
    "export?": Value("true or false", lambda value: isinstance(value, bool)),
}
DELTA = CONTENT | {"base": _ID, "number": _COUNT, "parent": _ID}

_MAPPED = {"dtype": _TEXT, "shape": [_COUNT], "offset": _COUNT, "xxh3": _CHECKSUM}
_FROZEN_STORE = {
    "dim": _COUNT,
    "counters": [_text_like("show|click|conversion", "a counter's name")],
    "min_count": Value("a number", lambda value: type(value) in (int, float)),
    "output": _text_like("float(16|32|64)|bfloat16", "a floating-point dtype"),
    "tensors": dict.fromkeys(["keys", "pilots", "directory", "vectors", "counts"], _MAPPED),
}
_SAVE = {"base": _ID, "number": _COUNT, "id": _ID}
# The header of a file that `save_frozen` wrote.
FROZEN = {
    "bytes": _COUNT,
    "module": Value("a dict or null", lambda value: isinstance(value, dict | None)),
    "task": _TEXT,
    "slots": ByName([_TEXT]),
    "dense": {"state": _DICT, "segments": [ByName(_MAPPED)]},
    "stores": [_FROZEN_STORE],
    "tables": ByName({"store": _COUNT, "line": _COUNT, "saves": [_SAVE]}),
}

# The next two are of `content.dense.state`, once it has been decoded.
DENSE_STATE = {"module": ByName(_ANYTHING), "optimizers": [_DICT], "versions?": ByName(_DICT)}
SPARSE_OPTIMIZER = {"state": _DICT, "param_groups": [{"params": [_COUNT]}], "steps": [_COUNT]}


def check_form(value: Any, form: Any, where: str) -> None:
    """Raise a ValueError that names the first field that is absent or wrong."""
    if isinstance(form, Value):
        if not form.fits(value):
            raise ValueError(f"{where} is {value!r:.80}; expected {form.expected}")
    elif isinstance(form, list):
        check_form(value, _LIST, where)
        for place, item in enumerate(value):
            check_form(item, form[0], f"{where}[{place}]")
    elif isinstance(form, ByName):
        check_form(value, _DICT, where)
        for name, item in value.items():
            check_form(name, _TEXT, f"{where} has a name that")
            check_form(item, form.form, f"{where}[{name!r}]")
    else:
        check_form(value, _DICT, where)
        for field, inner in form.items():
            name = field.removesuffix("?")
            if name in value:
                check_form(value[name], inner, f"{where}.{name}")
            elif name == field:
                raise ValueError(f"{where}.{name} is missing")
