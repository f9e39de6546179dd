"""Raw ids to int64 keys. A key depends on the id's value alone, never on its type."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from . import _checks as check

_WHOLE = re.compile(r"(-?)([0-9]+)(?:\.0*)?")
# What a spreadsheet makes of a long id. It has a point or a plus: 662641e6 is hexadecimal text.
_ROUNDED = re.compile(r"-?[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9]+")


def signed(bits: int) -> int:
    return bits - (1 << 64) if bits >= 1 << 63 else bits


def _lost_digits(value: Any) -> ValueError:
    return ValueError(
        f"the id {value!r} is a float that has lost digits; read ids as integers or text"
    )


def _text_key(text: str) -> int | None:
    text = text.strip()
    if not text:
        return None
    if whole := _WHOLE.fullmatch(text):
        digits = whole[2].lstrip("0") or "0"
        if len(digits) <= 20 and -(1 << 63) <= (value := int(whole[1] + digits)) < 1 << 64:
            return signed(value)
    elif _ROUNDED.fullmatch(text):
        raise _lost_digits(text)
    return signed(xxhash.xxh64_intdigest(text.encode()))


def from_arrow(values: Any) -> Any:
    """An Arrow array as a list. Anything else is left as it is."""
    return values.to_pylist() if hasattr(values, "to_pylist") else values


def key_of(value: Any) -> int | None:
    """One id's key, or None for an empty cell."""
    if isinstance(value, str):
        return _text_key(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return signed(int(value)) if -(1 << 63) <= value < 1 << 64 else _text_key(str(value))
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return None
        if abs(float(value)) >= 2.0 ** (np.finfo(type(value)).nmant + 1):
            raise _lost_digits(float(value))
        return int(value) if value == int(value) else _text_key(str(value))
    if isinstance(value, bytes):
        return _text_key(value.decode())
    if isinstance(value, Tensor) and value.ndim == 0:
        return int(to_keys(value))
    if value is None or type(value).__name__ == "NAType":  # pandas.NA, without importing pandas
        return None
    raise TypeError(f"an id must be an integer or text, got {check.describe(value)}")


def to_keys(values: Any) -> Tensor:
    """Turn raw ids into an int64 tensor of keys, of the same shape.

    A whole number that fits 64 bits, signed or unsigned, is its own bit pattern, whether it comes
    as `7`, `7.0` or `" 007"`. Other text is trimmed and hashed with XXH64. Empty ids, and floats
    that have lost digits, raise ValueError.

    Args:
        values: a list, tensor, NumPy array, pandas series or Arrow array.
    """
    if isinstance(values, Tensor):
        if not values.is_floating_point():
            return check.int64s("values", values)
        if values.dtype == torch.bfloat16:
            raise TypeError("values must be integers or text, got bfloat16, which loses digits")
        return to_keys(values.detach().cpu().numpy()).to(values.device)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"values must be a list or array of ids, got {check.describe(values)}")
    # Lists stay objects: NumPy would give [1, 2**63] or [2**60, 0.5] a type that loses digits.
    if getattr(values, "null_count", 0):
        values = from_arrow(values)
    array = np.asarray(values) if hasattr(values, "__array__") else np.array(list(values), object)
    if array.dtype.kind in "iu":
        return torch.from_numpy(array.astype(np.int64, order="C"))
    keys = [key_of(value) for value in array.flat]
    if None in keys:
        raise ValueError(f"values[{keys.index(None)}] is empty; expected an id")
    return torch.from_numpy(np.array(keys, np.int64).reshape(array.shape))
