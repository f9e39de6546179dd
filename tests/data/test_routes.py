"""An id has one key by every route. Each case gives a value with its text, written apart."""

import datetime
import io
import json
import random
import uuid
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import embkit as ek
from tests.data.helpers import hashed, read, slot
from tests.reference import bags_of

pd = pytest.importorskip("pandas")
COUNT = 12
DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


class Case(NamedTuple):
    values: list[Any]  # As Python objects.
    keys: list[int]
    dtype: Any = object  # That of a frame's column.
    arrow: Any = None  # That of a table's column, if it is not what Arrow makes of the frame's.
    in_csv: bool = True  # Whether pandas writes the text that the key is made of.
    in_json: bool = False


def key(text):
    """A whole number is its own key."""
    return int(text) if text.removeprefix("-").isdigit() else hashed(text)


def fraction(number, digits):
    """What follows a whole number, as in ".25"."""
    return f".{number:0{digits}}".rstrip("0").rstrip(".")


def integers(rng, dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.max, *(rng.randint(limits.min, limits.max) for _ in range(COUNT))]
    return Case(values, [(value + 2**63) % 2**64 - 2**63 for value in values], dtype, in_json=True)


def floats(rng, dtype):
    quarters = [rng.randrange(8000) for _ in range(COUNT)]
    keys = [key(f"{each // 4}{fraction(each % 4 * 25, 2)}") for each in quarters]
    values = [np.dtype(dtype).type(each / 4) for each in quarters]
    return Case([*values, np.dtype(dtype).type(0.1)], [*keys, hashed("0.1")], dtype, in_json=True)


def categories_of_floats(rng, dtype):
    case = floats(rng, dtype)
    # In a CSV, pandas writes these with the digits of a float64.
    return case._replace(dtype=pd.CategoricalDtype(np.unique(case.values)), in_csv=False)


def words(rng, dtype):
    texts = ["x" + "".join(rng.choices('ab é字,";7.', k=rng.randrange(40))) + "y" for _ in range(9)]
    values = [*texts, " 007 ", "2024-01-02"]
    return Case(values, [*map(hashed, texts), 7, hashed("2024-01-02")], dtype, in_json=True)


def binary(rng, _):
    case = words(rng, object)
    return Case([text.encode() for text in case.values], case.keys, in_csv=False)


def booleans(rng, dtype):
    values = [rng.random() < 0.5 for _ in range(COUNT)]
    keys = [hashed("True" if value else "False") for value in values]
    return Case(values, keys, dtype, in_json=True)


def dates(rng, arrow):
    parts = [(rng.randint(1900, 2100), rng.randint(1, 12), rng.randint(1, 28)) for _ in range(9)]
    keys = [hashed(f"{year}-{month:02}-{day:02}") for year, month, day in parts]
    return Case([datetime.date(*each) for each in parts], keys, arrow=arrow)


def times(rng, unit):
    steps = [rng.randrange(1000) * (unit != "s") for _ in range(COUNT)]
    values = [datetime.time(3, 4, 5, 1000 * step) for step in steps]
    arrow = pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
    keys = [hashed(f"03:04:05{fraction(step, 3)}") for step in steps]
    return Case(values, keys, arrow=arrow, in_csv=unit == "s")


def instants(rng, how):
    unit, zone, is_whole = how
    values = []
    keys = []
    for _ in range(COUNT):
        second = rng.randrange(60)
        part = 0 if is_whole else rng.randrange(10 ** DIGITS[unit])
        text = f"2024-01-02 03:04:{second:02}{fraction(part, DIGITS[unit])}"
        value = pd.Timestamp(text, tz=zone and "UTC").as_unit(unit)
        values.append(value.tz_convert(ZoneInfo(zone)) if zone else value)
        keys.append(hashed(text + "+00:00" * bool(zone)))
    dtype = f"datetime64[{unit}, {zone}]" if zone else f"datetime64[{unit}]"
    return Case(values, keys, dtype, in_csv=is_whole and zone in (None, "UTC"))


def durations(rng, unit):
    parts = [(rng.randrange(10**6), rng.randrange(10 ** DIGITS[unit])) for _ in range(COUNT)]
    values = [pd.Timedelta(whole * 10 ** DIGITS[unit] + part, unit) for whole, part in parts]
    keys = [key(f"{whole}{fraction(part, DIGITS[unit])}") for whole, part in parts]
    return Case(values, keys, f"timedelta64[{unit}]", in_csv=False)


def decimals(rng, scale):
    parts = [(0, 0), (7, 50), *((rng.randrange(1000), rng.randrange(100)) for _ in range(COUNT))]
    values = [Decimal(f"{whole}.{cents:02}") for whole, cents in parts]
    keys = [key(f"{whole}{fraction(cents, 2)}") for whole, cents in parts]
    return Case(values, keys, arrow=pa.decimal128(38, scale), in_csv=False)


def uuids(rng, _):
    texts = [f"{rng.getrandbits(32):08x}-1234-5678-9abc-def012345678" for _ in range(COUNT)]
    return Case([*map(uuid.UUID, texts)], [*map(hashed, texts)])


def intervals(rng, dtype):
    lows = [rng.randrange(100) for _ in range(COUNT)]
    values = [pd.Interval(low + 0.5, low + 2.0) for low in lows]
    return Case(values, [hashed(f"({low}.5, {low + 2}.0]") for low in lows], dtype)


def periods(rng, dtype):
    texts = [f"2024-{rng.randint(1, 12):02}" for _ in range(COUNT)]
    return Case([pd.Period(text, "M") for text in texts], [*map(hashed, texts)], dtype)


KINDS = {
    integers: ["int8", "int32", "int64", "uint32", "uint64"],
    floats: ["float32", "float64"],
    categories_of_floats: ["float32"],
    words: [object, "string", "category"],
    binary: [None],
    booleans: [bool, "boolean", "category", object],
    dates: [pa.date32(), pa.date64()],
    times: list(DIGITS),
    instants: [
        (unit, zone, is_whole)
        for unit in DIGITS
        for zone in (None, "UTC", "Asia/Kolkata")
        for is_whole in (True, False)
    ],
    durations: list(DIGITS),
    decimals: [2, 10],
    uuids: [None],
    intervals: ["interval[float64, right]", "category", object],
    periods: ["period[M]", "category", object],
}
CASES = [
    pytest.param(make, how, id=f"{make.__name__}-{getattr(how, '__name__', how)}")
    for make, hows in KINDS.items()
    for how in hows
]


def through_a_file(write, table):
    sink = io.BytesIO()
    write(table, sink)
    return read(sink.getvalue(), sparse=["id"])


def json_line(value):
    plain = float(str(value)) if isinstance(value, np.floating) else value
    return json.dumps({"id": plain}) + "\n"


def bags_by_route(case):
    frame = pd.DataFrame({"id": pd.Series(case.values, dtype=case.dtype)})
    typed = frame["id"].infer_objects()  # Arrow takes intervals and periods only with their dtype.
    table = pa.table({"id": pa.array(typed, case.arrow)})
    sets = {
        "from_pandas": ek.Dataset.from_pandas(frame, sparse=["id"]),
        "from_arrow": ek.Dataset.from_arrow(table, sparse=["id"]),
    }
    # Arrow cannot write these, or cannot read back what it wrote.
    if not str(table["id"].type).startswith("dictionary<values=extension"):
        sets["feather"] = through_a_file(pyarrow.feather.write_feather, table)
        sets["parquet"] = through_a_file(pyarrow.parquet.write_table, table)
    if case.in_csv:
        sets["csv"] = read(frame.to_csv(index=False), sparse=["id"])
    if case.in_json:
        sets["jsonl"] = read("".join(map(json_line, case.values)), sparse=["id"])
    found = {route: slot(data, "id") for route, data in sets.items()}

    holders = {"list": case.values, "series": frame["id"], "arrow": table["id"]}
    holders["numpy"] = frame["id"].to_numpy()
    for name, values in holders.items():
        found[f"to_keys of {name}"] = ek.to_keys(values)[:, None].tolist()
        batch = ek.SparseBatch.from_lists({"id": values})
        found[f"from_lists of {name}"] = [bag for (bag,) in bags_of(batch)]
    encode = sets["from_pandas"].schema.encode
    found["encode"] = [encode({"id": value}).sparse.keys.tolist() for value in case.values]
    found["encode of a bag"] = encode({"id": case.values}).sparse.keys[:, None].tolist()
    bag = ek.Dataset.from_pandas(pd.DataFrame({"id": [case.values]}), sparse=["id"])
    found["from_pandas of a bag"] = [[each] for each in slot(bag, "id")[0]]
    return found


@pytest.mark.parametrize(("make", "how"), CASES)
def test_every_route_gives_one_key(make, how):
    case = make(random.Random(f"{make.__name__} {how}"), how)
    expected = [[each] for each in case.keys]
    assert [route for route, found in bags_by_route(case).items() if found != expected] == []


def test_quantiles_from_pandas_are_ids():
    frame = pd.DataFrame({"band": pd.qcut([0.0, 1.0, np.nan, 2.0], 2)})
    low, high = hashed("(-0.001, 1.0]"), hashed("(1.0, 2.0]")
    assert slot(ek.Dataset.from_pandas(frame), "band") == [[low], [low], [], [high]]


def test_a_column_of_mixed_objects_keeps_each_key():
    values = [datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3), None, pd.NaT]
    frame = pd.DataFrame({"when": values, "what": [2.0, True, pd.NA, 2**63]}, dtype=object)
    data = ek.Dataset.from_pandas(frame, sparse=["when", "what"])
    assert slot(data, "when") == [[hashed("2024-01-02")], [hashed("2024-01-02 03:00:00")], [], []]
    assert slot(data, "what") == [[2], [hashed("True")], [], [-(2**63)]]
