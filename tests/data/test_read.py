import gzip
import io
import json
import math
import os
import random
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import embkit as ek
from embkit._base.keys import key_of
from embkit._data import cells, sources
from tests.data.helpers import contents, read
from tests.reference import bags_of

CLEAN = (
    "click,user,city,price,tags\n1,7,Málaga,2.5,a|b\n"
    "0,18446744073709551615,,10.25,\n1,009,Oslo,,b\n"
)
OPTIONS = {"label": "click", "lists": {"tags": "|"}, "scale": False}
MALAGA, OSLO, A, B = ek.to_keys(["Málaga", "Oslo", "a", "b"]).tolist()
EXPECTED = (
    [[[7], [MALAGA], [A, B]], [[-1], [], []], [[9], [OSLO], [B]]],
    [[2.5], [10.25], [0]],
    [1, 0, 1],
)


def each_line(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(CLEAN.splitlines()))


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no-final-newline": CLEAN[:-1],
    "tabs": CLEAN.replace(",", "\t"),
    "decimal-commas": CLEAN.replace(",", ";").replace(".", ","),
    "sep-line": "sep=;\n" + CLEAN.replace(",", ";"),
    "index": each_line(lambda number, line: f"{number or ''},{line}"),
    "unnamed-index": each_line(lambda number, line: f"{number or 'Unnamed: 0'},{line}"),
    "trailing-separator": each_line(lambda _, line: line + ","),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "latin-1": CLEAN.encode("latin-1"),
    "utf-8-then-latin-1": CLEAN.encode().replace(b"Oslo", b"Oslo\xa0"),
    "title": "Clicks, by day,,,\n\n" + CLEAN,
    "blank-rows": CLEAN.replace("\n1", "\n\n,,,,\n  \n1") + "\n\n",
    "names": CLEAN.replace("click,user", " Click , USER").replace("tags", "Tags"),
    "missing": CLEAN.replace(",,10", ",NA,10").replace("Oslo,,", "Oslo,null,"),
    "signed-labels": CLEAN.replace("\n0", "\n-1"),
    "float-labels": CLEAN.replace("\n1", "\n1.0"),
    "word-labels": CLEAN.replace("\n1", "\nTRUE").replace("\n0", "\nfalse"),
    "quotes-and-spaces": each_line(
        lambda _, line: ", ".join(f'"{cell}"' for cell in line.split(","))
    ),
    "newline-in-a-cell": CLEAN.replace("Oslo", '"Oslo\n"'),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name):
    assert contents(read(SAVED[name], **OPTIONS)) == EXPECTED


def test_blocks_may_end_anywhere(monkeypatch):
    body = SAVED["newline-in-a-cell"].partition("\n")[2].replace("\n", "\r\n")
    for size in (7, 61, 500):
        monkeypatch.setattr(sources, "BLOCK_BYTES", size)
        assert contents(read(CLEAN + body * 99, **OPTIONS)) == tuple(
            part * 100 for part in EXPECTED
        )
        with pytest.raises(ValueError, match="line 401, column 'click'"):
            read(CLEAN + body * 99 + "3,1,a,1,a", **OPTIONS)


def test_csv_parquet_pandas_and_arrow_give_identical_keys(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.read_csv(io.StringIO(CLEAN))
    listed = frame.assign(tags=frame.tags.str.split("|"), city=frame.city.astype("category"))
    listed.set_axis([5, 3, 4]).to_parquet(tmp_path / "log.parquet")
    mixed = frame.assign(user=["7", 2**64 - 1, 9.0], click=[True, False, True])
    sets = [ek.Dataset.from_pandas(each, **OPTIONS) for each in (frame, listed, mixed)]
    sets += [
        ek.read(tmp_path, label="click", scale=False),
        ek.Dataset.from_arrow(pa.table(frame), **OPTIONS),
    ]
    assert [contents(data) for data in sets] == [EXPECTED] * 5


def test_a_stored_schema_gives_a_request_the_keys_of_its_file():
    data = ek.Dataset.from_pandas(
        pytest.importorskip("pandas").read_csv(io.StringIO(CLEAN)), **OPTIONS
    )
    schema = ek.Schema.from_dict(json.loads(json.dumps(data.schema.to_dict())))
    for tags in ("a|b", ["a", "b"]):
        batch = schema.encode(
            {"User": 7.0, "city": "Málaga", "price": "2.5", "tags": tags, "other": {}}
        )
        assert (bags_of(batch.sparse), batch.dense.tolist(), batch.labels) == (
            EXPECTED[0][:1],
            [[2.5]],
            None,
        )


def test_a_request_that_lacks_a_column_is_refused():
    schema = read(CLEAN, **OPTIONS).schema
    with pytest.raises(ValueError, match="the request: there is no column 'city'"):
        schema.encode({"user": 7})


def test_the_text_kernel_agrees_with_python():
    rng = random.Random(0)
    pieces = [
        "0",
        "7",
        "-",
        ".",
        "e",
        "E",
        "+",
        "f",
        " ",
        "é",
        "\u00a0",
        "00",
        "922337203685477580",
        "1844674407370955161",
        "x" * 13,
    ]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 7))) for _ in range(20_000)]
    texts += [str(edge + step) for edge in (2**63, -(2**63), 2**64) for step in (-1, 0, 1)]
    texts += ["-1e+1900", "-1.5e190", "1E+00019", "1.234567e9", "12345678e", "e1234567"]
    expected = {}
    for text in texts:
        try:
            expected[text] = key_of(text)
        except ValueError:
            with pytest.raises(ValueError, match="lost digits"):
                cells.keys(pa.array([text], pa.large_string()))
    keys, present, _ = cells.keys(pa.array(["sliced off", *expected], pa.large_string())[1:])
    assert [int(key) if has else None for key, has in zip(keys, present, strict=True)] == [
        *expected.values()
    ]


MIXED = (
    "y,id,whole,hex,rate,flag\n1,a,260.0,662641e6,-3.5,true\n0,b,3,123456e7,,False\n1,c,,1e5,8,true"
)


def test_roles_are_inferred_from_the_cells():
    data = read(MIXED, label="y")
    assert "sparse=['id', 'whole', 'hex'], dense=['rate', 'flag']" in repr(data)


def test_dense_columns_are_scaled():
    data = read(MIXED, label="y")
    assert [row[0] for row in contents(data)[1]] == pytest.approx([-1, 0, 1])


def test_like_keeps_the_first_files_roles_and_scale():
    data = read(MIXED, label="y")
    later = read("RATE;flag;hex;whole;id;new\n0;1;;;a;x", like=data)
    low, high = -math.log(4.5), math.log(9)
    assert (
        contents(later)[1][0][0] == pytest.approx(-(high + low) / (high - low))
        and contents(later)[2] is None
    )


def test_naming_the_sparse_columns_leaves_out_the_others():
    assert read(CLEAN, label="click", sparse=["user"], lists={"tags": "|"}).slots == (
        "user",
        "tags",
    )


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("+1 3:0.5 7:2 # note\n\n-1 qid:4\n", {}, ([[[], [3, 7]], [[4], []]], None, [1, 0])),
        ("1 0:3:0.5 2:7:2\n0 2:8:1\n", {}, ([[[3], [7]], [[], [8]]], None, [1, 0])),
        (
            "y:1 d:.5 d:2 a:0 a:5\ny:0 b:6\n",
            {"label": "y"},
            ([[[0, 5], []], [[], [6]]], [[0.5, 2], [0, 0]], [1, 0]),
        ),
        (
            "0:1 18446744073709551615:3\n1:1 5:2\n",
            {"label": "1"},
            ([[[], [-1]], [[5], []]], None, [0, 1]),
        ),
        (
            "1 1 2 11 12 1 0\n1 0 0 1 4\n",
            {"format": "multislot", "label": "y", "names": [*"yab"]},
            ([[[11, 12], []], [[], [4]]], None, [1, 0]),
        ),
        (
            "1::007::8\n2::9::7\n",
            {"names": [*"uir"], "label": "r", "threshold": 8},
            ([[[1], [7]], [[2], [9]]], None, [1, 0]),
        ),
        (
            "1\t-2" + "\t" * 13 + "a" + "\t" * 25,
            {"format": "criteo"},
            ([[[A]] + [[]] * 25], [[-2] + [0] * 12], [1]),
        ),
    ],
)
def test_formats(text, options, expected):
    data = read(text, scale=False, **options)
    assert contents(data) == contents(read(text, like=data)) == expected
    if "0.5" in text:
        assert {0.5, 2} < set(next(data.batches(2)).sparse.weights.tolist())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN + "\n1,2,3\n", OPTIONS, "line 6 ends before column 'price'"),
        (CLEAN + "1,2,3,4,5,6\n", OPTIONS, "line 5 runs past the last column, 'tags'"),
        (CLEAN + "1,1.5E+19,a,1,a\n", OPTIONS, "line 5, column 'user': .* lost digits"),
        (CLEAN + "1,1,a,1,a|1.5E+19\n", OPTIONS, "line 5, column 'tags': .* lost digits"),
        (CLEAN + "3,1,a,1,a\n", OPTIONS, "line 5, column 'click': the label is 3"),
        (CLEAN + "-1,1,a,1,a\n", OPTIONS, "line 5, column 'click': the label is -1"),
        (CLEAN + ",1,a,1,a\n", OPTIONS, "line 5, column 'click': the label is missing"),
        (CLEAN + "1,1,a,inf,a\n", OPTIONS, "line 5, column 'price': 'inf' is not a finite"),
        (CLEAN + '1,1,a,"1,234",a\n', OPTIONS, "line 5, column 'price': .* comma could be"),
        (CLEAN + "1,1,a,1.5,a\n1,1,a,3.5,a\n1,1,a,#DIV/0!,a\n", OPTIONS, "line 7, column 'price'"),
        (CLEAN + '1,1,a,1,"a\n0,1,a,1,a\n', OPTIONS, "line 5: a quote is not closed"),
        (CLEAN.encode("utf-16") + b"\0\xd8a\0", OPTIONS, "damaged text"),
        (CLEAN.replace("city", "user"), OPTIONS, "more than one column 'user'"),
        (CLEAN, {"label": "y"}, "no column 'y' among"),
        (CLEAN[:27], OPTIONS, "holds no samples"),
        ("", OPTIONS, "holds no samples"),
        (gzip.compress(CLEAN.encode())[:-12], OPTIONS, "damaged gzip"),
        (b"PAR1 and no more", OPTIONS, "not a readable Parquet"),
        (
            CLEAN + "1,1,a,1," + "a|" * 100_001,
            OPTIONS,
            "line 5, column 'tags': .* limit of 100,000",
        ),
        ("1 3:1\n0 4\n", {}, "line 2: '4' is not id:weight"),
        ("1 3:1\n0 :4\n", {}, "line 2: ':4' is not id:weight"),
        ("1 3:1\n0 4:\n", {}, "line 2: '4:' is not id:weight"),
        ("1 3:1\n0 4:x\n", {}, "line 2, id 4: 'x' is not a number"),
        ("1:1 2:2\n", {"label": "1"}, "give the format"),
        (
            "y:1 a:1 d:.5 d:1\ny:1 d:.5\n",
            {"label": "y"},
            "line 2, column 'd': it has 1 values; expected 2",
        ),
        (
            "1 1 3 4 5\n",
            {"format": "multislot", "names": ["y", "a"]},
            "line 1, column 'a': the line ends",
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_damage_is_named(text, options, message):
    with pytest.raises(ValueError, match=f"<stream>.*{message}"):
        read(text, **options)


def test_an_endless_line_is_refused():
    endless = type("Endless", (), {"read": lambda _, size: b"x" * size})()
    with pytest.raises(ValueError, match="line 1 is longer than 4,194,304"):
        ek.read(endless)


def test_a_folder_or_a_glob_reads_each_data_file(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode())
    (tmp_path / "b.csv.gz").write_bytes(SAVED["gzip"])
    (tmp_path / "_SUCCESS").write_text("done")
    twice = tuple(part * 2 for part in EXPECTED)
    assert (
        contents(ek.read(tmp_path, **OPTIONS))
        == contents(ek.read(f"{tmp_path}/*.csv*", **OPTIONS))
        == twice
    )


def test_a_glob_must_match_a_file(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode())
    with pytest.raises(FileNotFoundError, match="no file matches"):
        ek.read(tmp_path / "*.tsv")


def test_a_pipe_is_read_once():
    out, into = os.pipe()
    threading.Thread(target=lambda: (os.write(into, SAVED["gzip"]), os.close(into))).start()
    with open(out, "rb", buffering=0) as pipe:
        data = ek.read(pipe, pass_size=2, **OPTIONS)
        assert contents(data) == EXPECTED
        with pytest.raises(ValueError, match="only once"):
            contents(data)


@pytest.mark.parametrize("seed", range(7))
def test_mutated_lines_give_a_result_or_a_clear_error(seed):
    text, options = [
        (CLEAN, OPTIONS),
        (SAVED["decimal-commas"], {}),
        ("1 3:0.5 7:2\n0 4:1\n", {}),
        ("1 0:3:0.5 2:7:2\n0 2:8:1\n", {"format": "libffm"}),
        ("y:1 d:.5 a:0 a:5\ny:0 d:1 b:6\n", {"label": "y"}),
        ("1 1 2 11 12 1 .5\n1 0 0 1 4\n", {"format": "multislot", "label": "y", "names": [*"yab"]}),
        ('{"y": 1, "a": [1, 2], "d": 0.5}\n{"y": 0, "a": 3, "b": "x"}\n', {"label": "y"}),
    ][seed]
    rng, outcomes = random.Random(seed), set()
    junk = [
        b"",
        b"\n",
        b"\r",
        b'"',
        b",",
        b";",
        b":",
        b" ",
        b"\t",
        b"\0",
        b"\xff",
        b"-",
        b"e999",
        b"9" * 30,
        b"#",
        b"nan",
    ]
    for _ in range(300):
        data = bytearray(text.encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice(junk)
        try:
            batch = next(read(bytes(data), **options).batches(99))
            ek.Dataset(batch)  # checks offsets, dense values and labels
            outcomes.add("read")
        except ValueError as error:
            assert type(error) is ValueError and str(error).startswith("<stream>"), bytes(data)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("pass_size", [None, 300])
@pytest.mark.parametrize("ranks", [1, 3, 7])
def test_ranks_and_passes_see_every_sample_once(tmp_path, monkeypatch, pass_size, ranks):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 1000)
    (tmp_path / "log.csv").write_text("y,id\n" + "".join(f"{i % 2},{i}\n" for i in range(2003)))
    data = ek.read(tmp_path, label="y", sparse=["id"], pass_size=pass_size)
    shares = [list(data.batches(50, True, 1, rank=rank, world_size=ranks)) for rank in range(ranks)]
    seen = [key for share in shares for batch in share for key in batch.sparse.keys.tolist()]
    assert len({len(share) for share in shares}) == 1 and seen != sorted(seen) == list(range(2003))
    assert all(torch.equal(b.sparse.keys % 2, b.labels.long()) for share in shares for b in share)
    assert (
        len(ek.fit(ek.models.DCNv2(data.slots, 4), data, valid=data, epochs=2, progress=False)) == 2
    )


@pytest.fixture
def folder():
    if "EMBKIT_SAMPLES" not in os.environ:
        pytest.skip("EMBKIT_SAMPLES names no folder of real logs")
    return Path(os.environ["EMBKIT_SAMPLES"])


def test_a_real_criteo_log_matches_its_lines(folder):
    bags, dense, labels = contents(ek.read(folder / "criteo_10k.tsv", format="criteo", scale=False))
    rows = [line.split("\t") for line in (folder / "criteo_10k.tsv").read_text().splitlines()]
    assert bags == [[[key_of(cell)] if cell else [] for cell in row[14:]] for row in rows]
    assert np.array_equal(
        np.c_[labels, dense], [[float(cell or 0) for cell in row[:14]] for row in rows]
    )


def test_real_multislot_and_slot_logs_agree(folder):
    names = ["click", "dense_feature", *map(str, range(1, 27))]
    multislot = ek.read(
        folder / "criteo_multislot.txt", format="multislot", names=names, label="click"
    )
    assert contents(multislot) == contents(ek.read(folder / "criteo_slot.txt", label="click"))


def test_a_real_parquet_file_keeps_its_lists(folder):
    history = pyarrow.parquet.read_table(folder / "movietweetings.parquet")["history"].to_pylist()
    with pytest.warns(UserWarning, match="column 'timestamp'"):
        data = ek.read(folder / "movietweetings.parquet", label="label")
    assert [bag[-1] for bag in contents(data)[0]] == history


def test_a_real_feasign_log_matches_its_lines(folder):
    data = ek.read(folder / "feasign_first.txt", label="1")
    for line, own in zip(
        (folder / "feasign_first.txt").read_text().splitlines(), contents(data)[0], strict=True
    ):
        pairs = [token.split(":") for token in line.split()]
        assert own == [
            [key_of(value) for value, name in pairs if name == slot] for slot in data.slots
        ]


def test_a_real_damaged_log_names_its_line(folder):
    with pytest.raises(ValueError, match=r"line 2 .* 25 fields, for 24 names"):
        ek.read(folder / "avazu_damaged.csv", label="click")
