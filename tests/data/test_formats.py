"""Containers, codecs and folders: each is read, or refused for its true cause."""

import bz2
import gzip
import io
import lzma
import pickle
import uuid
import zipfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import embkit as ek
from tests.data.helpers import bags, contents, hashed, labels, read, slot

TABLE = pa.table({"click": [1, 0], "user": ["ann", "7"], "price": [2.5, None]})
EXPECTED = ([[[hashed("ann")]], [[7]]], [[2.5], [0]], [1, 0])
CSV = b"click,user,price\n1,ann,2.5\n0,7,\n"


def written(write):
    sink = io.BytesIO()
    write(TABLE, sink)
    return sink.getvalue()


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)


FILES = {
    "csv": CSV,
    "jsonl": b'{"click": 1, "user": "ann", "price": 2.5}\n\n{"user": "7", "click": 0}\n',
    "parquet": written(pyarrow.parquet.write_table),
    "feather": written(pyarrow.feather.write_feather),
    "arrow-stream": written(write_stream),
}
CODECS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("format", FILES)
def test_each_format_under_each_codec(tmp_path, format, codec):
    data = CODECS[codec](FILES[format])
    (tmp_path / "log").write_bytes(data)
    assert contents(ek.read(tmp_path / "log", label="click", scale=False)) == EXPECTED
    assert contents(read(data, label="click", scale=False)) == EXPECTED


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4"])
def test_joined_archives_are_read_whole_and_cut_ones_are_refused(codec):
    compress = CODECS[codec]
    assert labels(read(compress(CSV) + compress(b"1,8,3.5\n"), label="click")) == [1, 0, 1]
    with pytest.raises(ValueError, match=f"damaged {codec} file"):
        read(compress(CSV)[:-9], label="click")


def zipped(data):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("log.csv", data)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (zipped(CSV), "is a zip or Excel file"),
        (lzma.compress(CSV), "is an xz file"),
        (pickle.dumps([1]), "is a pickle"),
        (b"\7\0\0\0\0\0\0\0" * 50, "is not text"),
        (b'[{"click": 1, "user": 7}]', "one JSON array"),
        (b'{"click": 1, "user": {"id": 7}}', "column 'user'.*ignore="),
        (b"// a comment\n" + FILES["jsonl"] * 2, "line 1 is not one JSON object"),
        (FILES["feather"][:-20], "not a readable Feather file"),
        (FILES["parquet"][:-20], "not a readable Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_for_its_true_cause(data, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read(data, label="click")
    assert str(caught.value).isprintable()


def test_uuids_are_their_text():
    if not hasattr(pa, "uuid"):
        pytest.skip("this pyarrow has no UUID type")
    text = "12345678-1234-5678-1234-567812345678"
    column = pa.array([uuid.UUID(text).bytes, None], pa.uuid())
    assert bags(ek.Dataset.from_arrow(pa.table({"id": column}))) == [[[hashed(text)]], [[]]]


def test_a_dictionary_of_string_views():
    words = pa.array(["ann", "7"], pa.string_view())
    column = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.uint32()), words)
    data = ek.Dataset.from_arrow(pa.table({"id": column}))
    assert bags(data) == [[[7]], [[]], [[hashed("ann")]]]


@pytest.mark.parametrize("words", ["t f", "T F", "yes no", "Y N", "TRUE false"])
def test_labels_as_databases_write_them(words):
    yes, no = words.split()
    assert labels(read(f"click,user\n{yes},1\n{no},2\n", label="click")) == [1, 0]


@pytest.mark.parametrize("text", ["1 3:1\n0 4:1\n", "1 0:3:1\n0 0:4:1\n"])
def test_the_bare_label_of_libsvm_takes_any_name(text):
    data = read(text, label="click")
    assert (data.schema.label, bags(data), labels(data)) == ("click", [[[3]], [[4]]], [1, 0])


def test_json_text_that_looks_like_a_date_stays_text():
    data = read('{"day": "2024-01-02", "days": ["2024-01-02T03:04:05"]}\n')
    assert bags(data) == [[[hashed("2024-01-02")], [hashed("2024-01-02T03:04:05")]]]


def test_json_ids_keep_all_their_digits():
    data = read(f'{{"id": {2**64 - 1}}}\n{{"id": {2**60 + 1}}}\n')
    assert bags(data) == [[[-1]], [[2**60 + 1]]]


def test_a_json_field_may_change_its_type():
    text = '{"y": 1, "id": 7, "tags": 1}\n{"y": false, "id": "ann", "tags": ["a", 2]}\n'
    data = read(text, label="y")
    assert bags(data) == [[[7], [1]], [[hashed("ann")], [hashed("a"), 2]]]
    assert labels(data) == [1, 0]


@pytest.mark.parametrize("line", ['{"id": 2', "[2]", '{"id": 2, "id": 3}'])
def test_damaged_json_names_its_line(line):
    with pytest.raises(ValueError, match="<stream>, line 3 is not one JSON object"):
        read(f'{{"id": 1}}\n\n{line}\n{{"id": 3}}\n')


@pytest.mark.parametrize("id", [7, 2**64 - 1])
def test_a_nested_json_field_can_be_left_out(id):
    text = f'{{"id": {id}, "page": {{"url": "a"}}}}\n'
    with pytest.raises(ValueError, match=r"column 'page'.*ignore="):
        read(text)
    assert read(text, ignore=["page"]).slots == ("id",)


@pytest.fixture
def partitioned(tmp_path):
    table = pa.table({"click": [1, 0, 1], "user": [1, 2, 3], "country": ["DE", "a/b", None]})
    pyarrow.parquet.write_to_dataset(table, tmp_path, partition_cols=["country"])
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/*.parquet"])
def test_a_partition_is_a_column(partitioned, pattern):
    data = ek.read(partitioned / pattern, label="click")
    assert data.slots == ("user", "country")
    assert sorted(bags(data)) == [[[1], [hashed("DE")]], [[2], [hashed("a/b")]], [[3], []]]


def test_folders_above_the_one_named_are_no_columns(partitioned):
    assert ek.read(partitioned / "country=DE", label="click").slots == ("user",)


def test_the_label_may_be_a_partition(tmp_path):
    pyarrow.parquet.write_to_dataset(TABLE, tmp_path, partition_cols=["click"])
    data = ek.read(tmp_path, label="click")
    assert (slot(data, "user"), labels(data)) == ([[7], [hashed("ann")]], [0, 1])


def test_a_linked_subfolder_is_read(tmp_path):
    for name, user in [("logs", 1), ("elsewhere", 2)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").write_text(f"click,user\n1,{user}\n")
    (tmp_path / "logs/more").symlink_to(tmp_path / "elsewhere")
    assert bags(ek.read(tmp_path / "logs", label="click")) == [[[1]], [[2]]]


@pytest.mark.parametrize("pattern", ["", "table", "table/*.parquet"])
@pytest.mark.parametrize(("log", "kind"), [("_delta_log", "Delta Lake"), (".hoodie", "Hudi")])
def test_a_table_with_a_log_of_removed_files_is_refused(tmp_path, log, kind, pattern):
    (tmp_path / "table" / log).mkdir(parents=True)
    (tmp_path / "table/part.parquet").write_bytes(FILES["parquet"])
    with pytest.raises(ValueError, match=f"{kind} table.*from_arrow"):
        ek.read(tmp_path / pattern, label="click")
