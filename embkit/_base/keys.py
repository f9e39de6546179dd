"""Raw ids to int64 keys. A key depends on the id's value alone, never on its type."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from . import checks as check
from .spelling import spelt

_WHOLE = re.compile(r"(-?)([0-9]+)(?:\.0*)?")
# What a spreadsheet makes of a long id. It has a point or a plus: 662641e6 is hexadecimal text.
_ROUNDED = re.compile(r"-?[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]+")


def signed(bits: int) -> int:
    """The int64 with the same 64 bits."""
    return bits - (1 << 64) if bits >= 1 << 63 else bits


def _fits_64_bits(value: Any) -> bool:
    return -(1 << 63) <= value < 1 << 64


def exact_limit(float_type: Any) -> float:
    """From this size up, a float of that type may be a rounded whole number."""
    return 2.0 ** (np.finfo(float_type).nmant + 1)


def _lost_digits(value: Any) -> ValueError:
    return ValueError(
        f"the id {value!r} is a float that has lost digits; read ids as integers or text"
    )


def _text_key(text: str) -> int | None:
    text = text.strip()
    if not text:
        return None
    whole = _WHOLE.fullmatch(text)
    if whole:
        sign = whole[1]
        digits = whole[2].lstrip("0") or "0"
        if len(digits) <= 20:  # no 64-bit number is longer, and `int` refuses very long text
            value = int(sign + digits)
            if _fits_64_bits(value):
                return signed(value)
    elif _ROUNDED.fullmatch(text):
        raise _lost_digits(text)
    return signed(xxhash.xxh64_intdigest(text.encode()))


def is_integer(value: Any) -> bool:
    """Python takes a bool for one, and NumPy a duration, but as ids they are not."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)


def is_list(value: Any) -> bool:
    """Whether this holds several ids, rather than being one."""
    scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not scalar


def elements(values: Any) -> Any:
    """A container's elements as they are stored. Iterating over it might turn a float32 that has
    lost digits into a float64 that seems not to have."""
    if isinstance(values, Tensor):
        if values.dtype == torch.bfloat16:
            raise TypeError("ids must be integers or text, got bfloat16, which loses digits")
        return values.detach().cpu().numpy()
    if hasattr(values, "to_pylist"):  # Arrow
        if hasattr(values.type, "index_type"):  # A dictionary, whose values may be as below.
            parts = getattr(values, "chunks", [values])
            return [each for part in parts for each in elements(part.dictionary_decode())]
        if getattr(values.type, "extension_name", "").startswith("pandas."):
            return values.to_pandas()
        if hasattr(values.type, "value_field"):
            return [cell.values for cell in values]
        if str(values.type) in ("float", "halffloat"):
            return np.asarray(values)
        return values.to_pylist()
    stored = getattr(values, "dtype", "")
    if getattr(stored, "categories", None) is not None:
        stored = stored.categories.dtype  # type: ignore[union-attr]
    dtype = str(stored).lower()
    return np.asarray(values, dtype) if dtype in ("float16", "float32") else values


def _nested(values: Any) -> list[Any]:
    return [
        _nested(value) if is_list(value) and not isinstance(value, Mapping) else value
        for value in elements(values)
    ]


def key_of(value: Any) -> int | None:
    """One id's key, or None for an empty cell. Every route gives the keys that this does."""
    if isinstance(value, str):
        return _text_key(value)
    if is_integer(value):
        return signed(int(value)) if _fits_64_bits(value) else _text_key(str(value))
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return None
        if abs(float(value)) >= exact_limit(type(value)):
            raise _lost_digits(float(value))
        return int(value) if value == int(value) else _text_key(str(value))
    if isinstance(value, bytes):
        return _text_key(value.decode())
    if isinstance(value, Tensor) and value.ndim == 0:
        return key_of(elements(value)[()])
    return _text_key(spelt(value) or "")


def to_keys(values: Any) -> Tensor:
    """Turn raw ids into an int64 tensor of keys, of the same shape.

    A whole number that fits 64 bits, signed or unsigned, is its own bit pattern, whether it comes
    as `7`, `7.0` or `" 007"`. Other text is trimmed and hashed with XXH64, and so is the text
    of a date or the like. Empty ids, and floats that have lost digits, raise ValueError.

    Args:
        values: a list, tensor, NumPy array, pandas series or Arrow array.
    """
    if isinstance(values, Tensor):
        if not values.is_floating_point() and values.dtype != torch.bool:
            return check.int64s("values", values)
        return to_keys(elements(values)).to(values.device)
    if not is_list(values) and not isinstance(values, np.ndarray):
        raise TypeError(f"values must be a list or array of ids, got {check.describe(values)}")
    # Lists stay objects: NumPy would give [1, 2**63] or [2**60, 0.5] a type that loses digits.
    is_array = hasattr(values, "__array__")
    if hasattr(values, "to_pylist"):  # Of Arrow's other types, it would drop nulls or time zones.
        is_array = str(values.type).startswith(("int", "uint")) and not values.null_count
    array = np.asarray(values) if is_array else np.array(_nested(values), object)
    if array.dtype.kind in "iu":
        return torch.from_numpy(array.astype(np.int64, order="C"))
    keys = [key_of(value) for value in array.flat]
    if None in keys:
        raise ValueError(f"values[{keys.index(None)}] is empty; expected an id")
    return torch.from_numpy(np.array(keys, np.int64).reshape(array.shape))
