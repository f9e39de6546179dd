"""The one text of an id that is neither text nor a plain number, such as a date.

It depends on the value alone, and where it can, it is what pandas writes in a CSV file.
"""

import datetime
import decimal
import uuid
from typing import Any

import numpy as np

from . import checks as check

UTC_SUFFIX = "+00:00"


def _without_trailing_zeros(text: str) -> str:
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _decimal(value: decimal.Decimal) -> str:
    digits = _without_trailing_zeros(format(value, "f"))
    # A fraction that a float also stands for is spelt as that float is, as in 1e-07.
    is_a_float = "." in digits and decimal.Decimal(str(float(value))) == value
    return str(float(value)) if is_a_float else digits


def _seconds(nanoseconds: int) -> str:
    return _decimal(decimal.Decimal(f"{nanoseconds}e-9"))


def _instant(value: datetime.datetime) -> str:
    is_zoned = value.utcoffset() is not None
    if is_zoned:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return _without_trailing_zeros(value.isoformat(" ")) + UTC_SUFFIX * is_zoned


def _numpy_instant(value: np.datetime64) -> str:
    unit, _ = np.datetime_data(value.dtype)
    if unit in ("Y", "M", "W", "D"):
        return str(value.astype("datetime64[D]"))
    if unit in ("h", "m"):
        value = value.astype("datetime64[s]")
    return _without_trailing_zeros(str(value).replace("T", " "))


def spelt(value: Any) -> str | None:
    """That text, or None for a value that stands for a missing one."""
    kind = type(value).__name__  # pandas' types, without importing pandas
    if value is None or kind in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        return None
    if isinstance(value, bool | np.bool_ | uuid.UUID) or kind in ("Interval", "Period"):
        return str(value)
    if isinstance(value, decimal.Decimal):
        return None if value.is_nan() else _decimal(value)
    if isinstance(value, datetime.datetime):
        return _instant(value)
    if isinstance(value, np.datetime64):
        return _numpy_instant(value)
    if isinstance(value, datetime.date | datetime.time):
        return _without_trailing_zeros(value.isoformat())
    if isinstance(value, datetime.timedelta):
        microseconds = value // datetime.timedelta(microseconds=1)
        return _seconds(1000 * microseconds + getattr(value, "nanoseconds", 0))
    if isinstance(value, np.timedelta64):
        return _seconds(int(value.astype("timedelta64[ns]").astype(np.int64)))
    raise TypeError(f"an id must be a number, text, date or the like, got {check.describe(value)}")
