"""Large and hostile files. Work and memory are counted, never timed."""

import cProfile
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import embkit as ek
from tests.data.helpers import hashed, read, slot

MIB = 1 << 20


def calls_in(work, monkeypatch):
    """How many functions it calls. The profiler sees one thread, so all of it runs in this one."""
    monkeypatch.setattr("embkit._data.reading.ahead", iter)
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_work_is_linear_in_columns(tmp_path, monkeypatch, format, named):
    def calls(num_columns):
        names = [f"c{number}" for number in range(num_columns)]
        path = tmp_path / "wide"
        if format == "parquet":
            pyarrow.parquet.write_table(pa.table({name: [1, 2] for name in names}), path)
        else:
            path.write_text(",".join(names) + "\n" + ",".join("1" * num_columns))
        return calls_in(lambda: ek.read(path, sparse=names if named else None), monkeypatch)

    calls(2)  # Imports and compilation are not counted.
    assert calls(400) < 10.5 * calls(40)


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of each batch that Parquet decodes."""
    sizes = []
    iter_batches = pyarrow.parquet.ParquetFile.iter_batches

    def counted(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            sizes.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", counted)
    return sizes


@pytest.mark.parametrize(
    ("start", "filler", "cause"),
    [
        (b"PAR1", b"\0", "not a readable Parquet"),
        (b"", b"\0", "not text"),
        (b"click,user\n", b"x", "line 2 is longer than"),
    ],
)
def test_a_gzip_bomb_is_refused_before_it_is_unpacked(start, filler, cause):
    class Counted(io.BytesIO):
        furthest = 0

        def read(self, size=-1):
            data = super().read(size)
            self.furthest = max(self.furthest, self.tell())
            return data

    bomb = gzip.compress(start + filler * MIB) + gzip.compress(filler * MIB) * 1023
    stream = Counted(bomb)
    with pytest.raises(ValueError, match=cause):
        ek.read(stream)
    assert stream.furthest < len(bomb) / 5


def write_bags(path, lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    ids = pa.array(np.zeros(offsets[-1], np.int8))
    pyarrow.parquet.write_table(pa.table({"hist": pa.ListArray.from_arrays(offsets, ids)}), path)


def test_a_huge_bag_is_refused_before_it_is_decoded(tmp_path, decoded):
    write_bags(tmp_path / "bag", [5_000_000])
    with pytest.raises(ValueError, match=r"column 'hist': 5,000,000 values.* limit of 100,000"):
        ek.read(tmp_path / "bag")
    assert decoded == []


def test_a_bag_may_reach_the_limit_but_not_pass_it(tmp_path):
    write_bags(tmp_path / "bag", [100_000, 0])
    assert len(next(ek.read(tmp_path / "bag").batches(2)).sparse.keys) == 100_000
    write_bags(tmp_path / "bag", [0, 100_001])
    with pytest.raises(ValueError, match=r"row 2, column 'hist': 100,001 values"):
        ek.read(tmp_path / "bag")


@pytest.mark.parametrize("short_rows", [0, 20])
def test_long_ids_are_decoded_a_pass_at_a_time(tmp_path, decoded, short_rows):
    ids = ["a"] * short_rows + ["x" * MIB] * 100
    words = pa.array(["a", "x" * MIB])
    column = pa.DictionaryArray.from_arrays([int(each != "a") for each in ids], words)
    pyarrow.parquet.write_table(pa.table({"id": column}), tmp_path / "log", store_schema=False)
    data = ek.read(tmp_path / "log", pass_size=10)
    assert slot(data, "id") == [[hashed(each)] for each in ids]
    assert max(decoded) < 12 * MIB


def test_unused_parquet_columns_are_not_decoded(tmp_path, decoded):
    table = pa.table({"id": [1, 2], "page": ["x" * MIB] * 2})
    pyarrow.parquet.write_table(table, tmp_path / "log")
    for options in ({"sparse": ["id"]}, {"ignore": ["page"]}):
        assert ek.read(tmp_path / "log", **options).schema.ignored == ("page",)
    assert max(decoded) < 100


def test_a_request_costs_no_more_for_fields_that_are_not_used(monkeypatch):
    schema = read("user\n7\nann\n", sparse=["user"]).schema
    request = {"user": 7, "history": list(range(10_000))}
    assert calls_in(lambda: schema.encode(request), monkeypatch) < 1000
