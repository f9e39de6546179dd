"""Labels, weights, users, kept columns, buckets and crosses, by every route into a batch."""

import datetime
import itertools
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import embkit as ek
from tests.data.helpers import bags, contents, dense, hashed, labels, read, slot

OPTIONS = {
    "label": ["click", "buy"],
    "sample_weight": "w",
    "user": "user",
    "keep": ["time"],
    "dense": ["age", "price"],
    "lists": {"tags": "|"},
    "buckets": {"price": 4, "score": [-1, 0.7]},
    "cross": [("user", "tags"), ("price", "item", "tags")],
}


def samples(seed, count=60):
    rng = random.Random(seed)

    def sometimes(value):
        return None if rng.random() < 0.15 else value

    return [
        {
            "click": rng.choice([0, 1, 0.25]),
            "buy": rng.randrange(2),
            "w": rng.choice([0, 0.5, 2]),
            "time": rng.randrange(20),
            "user": sometimes(f"u{rng.randrange(5)}"),
            "item": sometimes(rng.randrange(-3, 2**40)),
            "tags": "|".join(rng.sample("abcd", rng.randrange(3))),
            "age": sometimes(rng.randrange(90)),
            "price": sometimes(round(rng.expovariate(0.1), 2)),
            "score": sometimes(rng.choice([-2, -1, 0.7, 0.71])),
        }
        for _ in range(count)
    ]


def as_csv(rows):
    lines = [",".join("" if v is None else str(v) for v in row.values()) for row in rows]
    return "\n".join([",".join(rows[0]), *lines]) + "\n"


def everything(data):
    batch = data if isinstance(data, ek.Batch) else data.to_batch()
    parts = (batch.sparse.keys, batch.sparse.offsets, *batch[1:], batch.sample_weight, batch.user)
    return batch.sparse.slots, [None if each is None else each.tolist() for each in parts]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("extra", [{}, {"task": "regression"}, {"threshold": 0.2, "scale": False}])
def test_a_request_gets_what_a_file_would_give(seed, extra, tmp_path):
    trained = read(as_csv(samples(seed)), **OPTIONS, **extra).schema
    schema = ek.Schema.from_dict(json.loads(json.dumps(trained.to_dict())))
    assert schema == trained == pickle.loads(pickle.dumps(trained))
    rows = samples(seed + 10)
    later = read(as_csv(rows), like=schema)
    expected = everything(later)
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "later.parquet")
    assert everything(schema.encode(rows)) == expected
    assert everything(schema.encode(table)) == expected
    assert everything(ek.read(tmp_path / "later.parquet", like=schema)) == expected
    assert everything(read("\n".join(map(json.dumps, rows)), like=schema)) == expected
    for place in range(10):
        assert everything(schema.encode(rows[place])) == everything(later[place])
    assert contents(read(as_csv(rows), like=schema, pass_size=7)) == contents(later)


def test_candidates_share_the_request():
    schema = read(as_csv(samples(0)), **OPTIONS).schema
    request = {"user": "u1", "age": 30, "tags": ["a", "c"]}
    columns = {"item": [4, 5, None], "price": [1.5, None, 80], "score": [0, 0, 3]}
    candidates = pa.table(columns).to_pylist()
    rows = [request | {"tags": "a|c"} | each for each in candidates]
    expected = everything(read(as_csv(rows), like=schema))
    for form in (candidates, columns, pa.table(columns)):
        assert everything(schema.encode(request, form)) == expected
    assert schema.encode(request, []).sparse.batch_size == 0
    with pytest.raises(ValueError, match=r"both have \['age'\]"):
        schema.encode(request, columns | {"age": [1, 2, 3]})
    with pytest.raises(ValueError, match="candidate 1, column 'price'"):
        schema.encode(request, columns | {"price": [1, "dear", 3]})


def mix(value):
    """SplitMix64, in Python's integers."""
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def test_a_cross_has_the_documented_key_for_each_pair():
    assert mix(0) == 0xE220A8397B1DCDAF  # the generator's published first output
    rows = samples(1)
    data = read(as_csv(rows), **OPTIONS)
    for row, found in zip(rows, slot(data, "user*tags"), strict=True):
        pairs = itertools.product(filter(None, [row["user"]]), filter(None, row["tags"].split("|")))
        expected = [mix(mix(hashed(user) % 2**64) ^ hashed(tag) % 2**64) for user, tag in pairs]
        assert [key % 2**64 for key in found] == expected


def test_buckets_are_those_of_pandas():
    pandas = pytest.importorskip("pandas")
    rows = samples(2, 200)
    data = read(as_csv(rows), **OPTIONS)
    frame = pandas.DataFrame(rows)
    expected = {
        "price": pandas.qcut(frame.price, 4, labels=False),
        "score": pandas.cut(frame.score, [-np.inf, -1, 0.7, np.inf], labels=False),
    }
    for name, codes in expected.items():
        assert slot(data, name) == [[] if np.isnan(code) else [code] for code in codes]


def test_a_split_by_time_is_stable_and_fits_to_its_first_part():
    rows = samples(3, 200)
    parts = read(as_csv(rows), **OPTIONS).split(by="time", at=[9, 15], rescale=True)
    ordered = sorted(rows, key=lambda row: row["time"])
    spans = [range(9), range(9, 15), range(15, 20)]
    expected = [[row for row in ordered if row["time"] in span] for span in spans]
    first = read(as_csv(expected[0]), **OPTIONS)
    for part, own in zip(parts, expected, strict=True):
        alone = read(as_csv(own), like=first)
        assert part.columns["time"].to_pylist() == [str(row["time"]) for row in own]
        assert (bags(part), labels(part)) == (bags(alone), labels(alone))
        assert np.allclose(dense(part), dense(alone), atol=1e-5)
        assert part.to_batch().sample_weight.tolist() == [row["w"] for row in own]


@pytest.mark.parametrize("cut", ["2024-01-02", datetime.date(2024, 1, 2)])
def test_times_are_compared_as_times(cut):
    text = "y,id,t\n1,1,2024-01-02 00:00\n0,2,2024-01-01T23:59:59\n1,3,2024-01-10\n"
    parts = read(text, label="y", keep=["t"]).split(by="t", at=[cut])
    assert [slot(part, "id") for part in parts] == [[[2]], [[1], [3]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "age", "at": [3]}, "keep=\\['age'\\]"),
        ({"by": "time", "at": [99]}, "leaves a part empty"),
        ({"by": "time", "at": [9, 3]}, "cuts must rise"),
        ({"by": "time", "at": ["2024-01-01"]}, "holds numbers"),
        ({"at": [3]}, "at needs by"),
    ],
)
def test_a_wrong_split_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        read(as_csv(samples(0)), **OPTIONS).split(**options)


def test_samples_are_chosen_as_from_an_array():
    data = read("y,id,t\n" + "".join(f"1,{i},{i}\n" for i in range(9)), label="y", keep=["t"])
    mask = np.arange(9) % 3 == 0
    for index in (4, -1, slice(7, 1, -2), [8, 0, 0], [], mask, torch.tensor([2, -2])):
        expected = np.arange(9)[np.asarray(index) if torch.is_tensor(index) else index].reshape(-1)
        assert data[index].to_batch().sparse["id"][0].tolist() == expected.tolist()
        assert data[index].columns["t"].to_pylist() == list(map(str, expected))
    for index in (9, [0, -10], mask[1:]):
        with pytest.raises(IndexError):
            data[index]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": ["click", "bye"]}, "no column 'bye'"),
        ({"sample_weight": "score"}, "column 'score': the weight is"),
        ({"sample_weight": "click"}, "both label and sample_weight"),
        ({"label": "w"}, "column 'w': the label is 2.*regression"),
        ({"user": "tags"}, "both lists and user"),
        ({"keep": ["when"]}, "no column 'when'"),
        ({"buckets": {"price": 1}}, r"buckets\['price'\]"),
        ({"buckets": {"user": 4}}, "column 'user'"),
        ({"cross": [("user", "price")]}, "'price'"),
        ({"task": "ranking"}, "task must be"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        read(as_csv(samples(0)), **{"label": "click", "lists": {"tags": "|"}} | options)


@pytest.mark.parametrize("reader", [as_csv, lambda rows: "\n".join(map(json.dumps, rows))])
def test_a_later_file_may_lack_the_weights(reader):
    schema = read(as_csv(samples(0)), **OPTIONS).schema
    rows = [{name: row[name] for name in row if name != "w"} for row in samples(1)]
    with pytest.warns(UserWarning, match="no column 'w'"):
        assert read(reader(rows), like=schema).to_batch().sample_weight is None


def test_a_polars_frame_reads_like_its_file():
    polars = pytest.importorskip("polars")
    rows = samples(4)
    frame = polars.DataFrame(rows, infer_schema_length=None).with_columns(
        polars.col("user").cast(polars.Categorical)
    )
    from_file = read(as_csv(rows), **OPTIONS)
    assert everything(ek.Dataset.from_arrow(frame, **OPTIONS)) == everything(from_file)
    assert everything(from_file.schema.encode(frame)) == everything(from_file)


def test_a_stream_of_record_batches_is_read():
    table = pa.Table.from_pylist(samples(5))

    class Stream:
        def __arrow_c_stream__(self, requested_schema=None):
            return table.to_reader(max_chunksize=7).__arrow_c_stream__()

    expected = everything(read(as_csv(samples(5)), **OPTIONS))
    assert everything(ek.Dataset.from_arrow(Stream(), **OPTIONS)) == expected


def test_data_may_have_no_ids():
    data = read("y,a,b\n1,0.5,2.5\n0,1.5,\n", label="y", scale=False)
    assert data.slots == () and len(data[1:]) == 1 and dense(data) == [[0.5, 2.5], [1.5, 0]]
    assert data.schema.encode([{"a": 1, "b": 2}] * 3).sparse.batch_size == 3
