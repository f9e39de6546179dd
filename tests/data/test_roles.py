"""Which columns are ids, which are numbers, and what is said about the doubtful ones."""

import itertools
import math

import numpy as np
import pyarrow as pa
import pytest

import embkit as ek
from tests.data.helpers import bags, dense, hashed, labels, read, slot
from tests.reference import bags_of

PRICES = ["1,7,3.0\n", "0,8,\n", "1,9,2.5\n"]


@pytest.mark.parametrize("cut", [1, 2])
@pytest.mark.parametrize("rows", list(itertools.permutations(PRICES)))
def test_roles_do_not_depend_on_how_rows_are_cut_into_files(tmp_path, rows, cut):
    (tmp_path / "a.csv").write_text("click,user,price\n" + "".join(rows[:cut]))
    (tmp_path / "b.csv").write_text("click,user,price\n" + "".join(rows[cut:]))
    data = ek.read(tmp_path, label="click", scale=False)
    assert data.slots == ("user",)
    assert sorted(dense(data)) == [[0], [2.5], [3]]


def log_of(values):
    rows = (f'{row % 2},{row % 3},"{value}"\n' for row, value in enumerate(values))
    return "click,user,odd\n" + "".join(rows)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (["$3.90", "$12.50"], "amounts.*ignore="),
        (["3,90 €", "12,50 €"], "amounts"),
        (["2.5 kg", "12.50 kg"], "amounts"),
        (["12%", "7.5%"], "amounts"),
        (["[11, 12]", "[]"], "lists="),
        (["7,0", "8,0"], "dense="),
        (range(100), "row numbers or times.*ignore="),
        (range(1_700_000_000, 1_700_000_600, 6), "row numbers or times.*ignore="),
        (range(1_700_000_000_000, 1_700_000_006_000, 60), "row numbers or times"),
        ([f"2024-01-02 03:04:{second:02}" for second in range(60)], "row numbers or times"),
    ],
)
def test_doubtful_ids_keep_their_role_and_give_a_warning(values, advice):
    with pytest.warns(UserWarning, match=f"column 'odd'.*{advice}") as caught:
        data = read(log_of(values), label="click")
    assert data.slots == ("user", "odd")
    assert [warning.filename.endswith("helpers.py") for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_stated_roles_and_ordinary_ids_give_no_warning():
    assert read(log_of(range(100)), label="click", ignore=["odd"]).slots == ("user",)
    assert read(log_of(range(100)), label="click", sparse=["odd"]).slots == ("odd",)
    shuffled = np.random.default_rng(0).permutation(100)
    assert read(log_of(shuffled), label="click").slots == ("user", "odd")


def test_printing_lists_the_columns_left_out():
    data = read("click,user,price\n1,7,2.5\n", label="click", sparse=["user"])
    assert "sparse=['user'], dense=[], ignore=['price']" in repr(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": ["prize"]}, "no column 'prize'"),
        ({"ignore": ["User"], "sparse": ["user"]}, "also have a role"),
        ({"ignore": ["user", "price"]}, "no column"),
    ],
)
def test_a_wrong_ignore_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        read("click,user,price\n1,7,2.5\n", label="click", **options)


@pytest.mark.parametrize(
    ("cell", "separator", "expected"),
    [
        ("[11, 12, 13]", ",", [11, 12, 13]),
        ("[]", ",", []),
        ("(11,)", ",", [11]),
        ("['a', 'b c']", ",", [hashed("a"), hashed("b c")]),
        ("[np.int64(11), np.int64(12)]", ",", [11, 12]),
        ("[ 11 120\n  13]", " ", [11, 120, 13]),
        ("(none)", ",", [hashed("(none)")]),
    ],
)
def test_lists_as_pandas_writes_them(cell, separator, expected):
    data = read(f'click,hist\n1,"{cell}"\n', label="click", lists={"hist": separator})
    assert bags(data) == [[expected]]
    assert bags_of(data.schema.encode({"hist": cell}).sparse) == [[expected]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("[11 12]", "by spaces"), ("[1, 2, ..., 9]", "cut short"), ("['a,b']", "holds the separator")],
)
def test_a_printed_list_that_cannot_be_split_is_refused(cell, message):
    with pytest.raises(ValueError, match=f"line 2, column 'hist': .*{message}"):
        read(f'click,hist\n1,"{cell}"\n', label="click", lists={"hist": ","})


def test_a_split_column_may_be_a_dense_vector():
    text = "click,user,v\n1,7,0.5|0.25\n0,8,\n"
    data = read(text, label="click", lists={"v": "|"}, dense=["v"], scale=False)
    assert (data.slots, dense(data)) == (("user",), [[0.5, 0.25], [0, 0]])
    assert data.schema.encode({"user": 7, "v": [1, 2]}).dense.tolist() == [[1, 2]]


def test_close_unix_times_stay_distinct():
    times = range(1_700_000_000, 1_700_003_600, 6)
    found = np.array(dense(read(log_of(times), label="click", dense=["odd"])))[:, 0]
    logs = np.log1p(np.array(times, float))
    assert len(set(found)) == 600
    assert found == pytest.approx((logs - logs.mean()) / logs.std(), abs=1e-5)


COUNTRIES = "click,country,price\n1,NA,-999\n0,DE,2.5\n1,?,NA\n0,,\n"


def test_na_is_missing_by_default_and_is_counted():
    data = read(COUNTRIES, label="click")
    assert slot(data, "country") == [[], [hashed("DE")], [hashed("?")], []]
    assert "taken as missing: {'country': 1, 'price': 1}" in repr(data)
    assert ek.SparseBatch.from_lists({"country": ["NA"]}).keys.tolist() == [hashed("NA")]


def test_missing_chooses_the_words_and_is_kept_in_the_schema():
    data = read(COUNTRIES, label="click", missing=["?", -999], scale=False)
    schema = ek.Schema.from_dict(data.schema.to_dict())
    for each in (data, read(COUNTRIES, like=schema)):
        assert slot(each, "country") == [[hashed("NA")], [hashed("DE")], [], []]
        assert dense(each) == [[0], [2.5], [0], [0]]
    request = schema.encode({"country": "NA", "price": -999})
    assert (request.sparse.keys.tolist(), request.dense.item()) == ([hashed("NA")], 0)


def test_an_empty_missing_keeps_namibia_in_a_table():
    table = pa.table({"country": ["NA", None]})
    assert bags(ek.Dataset.from_arrow(table)) == [[[]], [[]]]
    assert bags(ek.Dataset.from_arrow(table, missing=[])) == [[[hashed("NA")]], [[]]]


def test_zero_may_mark_a_missing_id_and_still_be_a_label():
    data = read("click,user\n0,0\n1,5\n", label="click", missing=[0])
    assert (bags(data), labels(data)) == ([[[]], [[5]]], [0, 1])


DRIFTING = log_of([1.5] * 40 + [2.5] * 40 + [1e6] * 20)


def test_a_split_keeps_the_scale_of_all_rows_by_default():
    data = read(DRIFTING, label="click")
    assert data.schema.mean == pytest.approx([3.63], abs=0.005)
    assert [part.schema for part in data.split(0.8)] == [data.schema] * 2


def test_rescale_fits_the_first_part_alone():
    data = read(DRIFTING, label="click")
    before = dense(data)
    train, held_out = data.split(0.8, rescale=True)
    mean = (math.log(2.5) + math.log(3.5)) / 2  # 1.08
    std = (math.log(3.5) - math.log(2.5)) / 2
    assert train.schema == held_out.schema
    assert [*train.schema.mean, *train.schema.std] == pytest.approx([mean, std])
    assert np.ravel(dense(train)) == pytest.approx([-1] * 40 + [1] * 40, abs=1e-5)
    expected = (math.log1p(1e6) - mean) / std
    assert np.ravel(dense(held_out)) == pytest.approx([expected] * 20)
    assert train.schema.encode({"user": 1, "odd": 1e6}).dense.item() == pytest.approx(expected)
    assert dense(data) == before


def test_rescale_leaves_a_missing_value_at_the_mean():
    train, held_out = read(log_of([1.5, "", 2.5, "", 1e6]), label="click").split(0.6, rescale=True)
    assert np.ravel(dense(train)) == pytest.approx([-1, 0, 1], abs=1e-5)
    assert dense(held_out)[0] == [0]


@pytest.mark.parametrize("first", [[2.5] * 4, [""] * 4])
def test_rescale_on_a_first_part_that_does_not_vary(first):
    train, held_out = read(log_of([*first, 9.5]), label="click").split(0.8, rescale=True)
    mean = math.log(3.5) if first[0] else 0
    assert np.ravel(dense(train)) == pytest.approx([0] * 4, abs=1e-6)
    assert dense(held_out) == [[pytest.approx(math.log(10.5) - mean)]]
