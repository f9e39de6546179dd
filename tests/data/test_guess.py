"""The format, the header and the dialect are guessed once, and never wrongly without a word."""

import io
import json

import pytest

import embkit as ek
from tests.data.helpers import bags, contents, dense, hashed, labels, read, slot

TIMES = "click,user,time\n" + "".join(f"{i % 2},{i},2024-01-02 03:04:0{i}\n" for i in range(4))


def stored(data):
    """Its schema, after a trip through JSON."""
    return ek.Schema.from_dict(json.loads(json.dumps(data.schema.to_dict())))


@pytest.mark.parametrize("options", [{}, {"label": "click"}, {"format": "csv"}])
def test_a_last_column_of_times_is_not_libffm(options):
    data = read(TIMES, **options)
    assert slot(data, "time") == [[hashed(f"2024-01-02 03:04:0{i}")] for i in range(4)]


def test_a_lone_column_of_times_is_not_libffm():
    assert bags(read("time\n2024-01-02 03:04:05\n")) == [[[hashed("2024-01-02 03:04:05")]]]


def test_the_schema_keeps_the_format_and_the_dialect():
    schema = stored(read(TIMES, label="click", format="csv"))
    assert (schema.format, schema.delimiter) == ("csv", ",")
    assert slot(read(TIMES, like=schema), "user") == [[0], [1], [2], [3]]


def test_a_headerless_file_of_times_is_scored_as_it_was_trained():
    rows = TIMES.partition("\n")[2]
    data = read(rows, names=["click", "user", "time"], label="click")
    assert contents(read(rows, like=stored(data))) == contents(data)
    assert labels(data) == [0, 1, 0, 1]


def test_like_takes_another_format_where_its_own_does_not_fit():
    schema = read("1 3:1\n0 4:2\n").schema
    assert bags(read('{"features": [3, 4]}\n', like=schema)) == [[[3, 4]]]
    schema = read("y:1 a:3 b:4\ny:0 a:5 b:6\n", label="y").schema
    assert bags(read("b,a\n7,8\n", like=schema)) == [[[8], [7]]]


@pytest.mark.parametrize("label", ["click:float", None])
def test_colons_in_a_header_are_not_paddle_text(label):
    data = read("user:token\tclick:float\n7\t1\n8\t0\n", label=label)
    assert slot(data, "user:token") == [[7], [8]]


@pytest.mark.parametrize(
    "text",
    ["item,user\n20,10\n", "user,item\n10,20\n", "1,10,x,20\n", "10,x,20\n", "User;ITEM\n10;20\n"],
)
def test_after_training_with_names_a_header_is_matched_by_name(text):
    names = ["click", "user", "note", "item"]
    data = read("1,1,a,2\n0,3,b,4\n", names=names, label="click", sparse=["user", "item"])
    assert bags(read(text, like=stored(data))) == [[[10], [20]]]


CRITEO = "".join("\t".join([str(i), *"5" * 13, *["68fd1e64"] * 26]) + "\n" for i in (0, 1, 0))


@pytest.mark.parametrize("options", [{}, {"label": "click"}, {"sparse": ["user"]}])
@pytest.mark.parametrize(
    "text", ["1::500::7\n2::501::8\n3::502::9\n", "1,ann,2.5\n0,bo,3.5\n", "1\t5\n", CRITEO]
)
def test_a_headerless_file_asks_for_names(text, options):
    with pytest.raises(ValueError, match=r"names=.*format='criteo'"):
        read(text, **options)


def test_a_delimiter_may_end_each_line_of_a_headerless_file():
    data = read("1|7|\n0|8|\n", names=["click", "user"], label="click")
    assert contents(data) == ([[[7]], [[8]]], None, [1, 0])
    with pytest.raises(ValueError, match="3 fields, for 2 names"):
        read("1|7|\n0|8|9\n", names=["click", "user"], label="click")


def test_the_numbers_that_pandas_gives_unnamed_columns_are_a_header():
    assert bags(read("0,1,2\n5,6,7\n8,9,10\n")) == [[[5], [6], [7]], [[8], [9], [10]]]


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        ("y,a,b\n1,1,2\n", "a,b\n5,\n,\n7,\n"),
        ("y,a,b\n1,1,2\n", "y,a,b\n,5,\n,,\n,7,\n"),
        ("y,a,b\n1,1,2\n", "a\tb\n5\t\n\t\n7\t\n"),
        ("y,a,b\n1,1,2\n", "a,b\n5,\nNA,null\n7,\n"),
        ("y,a,b\n1,1,2\n", '{"a": 5}\n{}\n{"a": 7}\n'),
        ("y,a\n1,1\n", "a\n5\n\n7\n"),
        ("y,a\n1,1\n", 'a\n5\n""\n7\n'),
        ("1 1:1\n", "5:1\n\n7:1\n"),
        ("y:1 a:1\n", "a:5\n\na:7\n"),
    ],
)
def test_a_blank_row_to_score_is_a_sample(trained, scored):
    data = read(scored, like=read(trained, label="y"))
    assert [sample[0] for sample in bags(data)] == [[5], [], [7]]


def test_a_blank_row_among_labelled_ones_is_skipped_with_a_warning():
    with pytest.warns(UserWarning, match="line 3 is blank"):
        data = read("y,a\n1,5\n,\n0,7\n", like=read("y,a\n1,1\n", label="y"))
    assert contents(data) == ([[[5]], [[7]]], None, [1, 0])


STRAY_QUOTES = 'click\tuser\ttitle\n1\t1\t"Big\n0\t2\tsmall\n1\t3\tTV 40"\n0\t4\tlast\n'


def test_stray_quotes_do_not_join_rows():
    with pytest.raises(ValueError, match=r"line 2: .* closes on line 4.*quoted=False"):
        read(STRAY_QUOTES, label="click")
    data = read(STRAY_QUOTES, label="click", quoted=False)
    titles = ['"Big', "small", 'TV 40"', "last"]
    assert bags(data) == [[[user], [hashed(title)]] for user, title in enumerate(titles, 1)]
    assert contents(read(STRAY_QUOTES, like=stored(data))) == contents(data)


def test_quoted_says_that_such_lines_are_one_cell():
    assert slot(read(STRAY_QUOTES, label="click", quoted=True), "user") == [[1], [4]]


def test_a_quoted_tsv_from_pandas_reads():
    titles = ['"Big', "two\nlines", 'TV 40"', "a\ttab"]
    frame = pytest.importorskip("pandas").DataFrame({"click": [1, 0, 1, 0], "title": titles})
    data = ek.read(io.StringIO(frame.to_csv(sep="\t", index=False)), label="click")
    assert bags(data) == [[[hashed(title)]] for title in titles]


def test_decimal_commas_leave_ids_alone():
    data = read("click;geo\n1;12,34\n0;7,0\n", label="click", sparse=["geo"])
    assert bags(data) == [[[hashed("12,34")]], [[hashed("7,0")]]]


@pytest.mark.parametrize(
    ("prices", "options", "expected"),
    [
        (["1.250", "17,5"], {}, [1250, 17.5]),
        (["1.250,5", "3"], {}, [1250.5, 3]),
        (["1,250.5", "2,000"], {}, [1250.5, 2000]),
        (["1,250", "2,500"], {}, [1.25, 2.5]),
        (["1.250", "17.5"], {}, [1.25, 17.5]),
        (["1.250", "2.500"], {"decimal": ","}, [1250, 2500]),
        (["1.250", "2.500"], {"decimal": "."}, [1.25, 2.5]),
        (["1,250", "2,500"], {"decimal": "."}, [1250, 2500]),
    ],
)
def test_marks_in_a_file_of_semicolons(prices, options, expected):
    text = "click;user;price\n" + "".join(f"1;7;{price}\n" for price in prices)
    data = read(text, label="click", dense=["price"], scale=False, **options)
    assert dense(data) == [[value] for value in expected]


def test_a_point_among_decimal_commas_groups_thousands_with_no_roles_given():
    data = read("click;user;price\n1;7;1.250\n0;8;17,5\n", label="click", scale=False)
    assert dense(data) == [[1250], [17.5]]
    assert dense(read("user;price\n7;2.500\n", like=stored(data))) == [[2500]]
    assert dense(read("user,price\n7,2.500\n", like=stored(data))) == [[2.5]]
    assert data.schema.encode({"user": 7, "price": 2.125}).dense.tolist() == [[2.125]]


@pytest.mark.parametrize(
    "text",
    ["y;u;price\n1;7;1.250\n0;8;2.500\n", 'y,u,price\n1,7,"1,250"\n0,8,3.5\n'],
)
def test_a_mark_with_two_readings_asks_for_decimal(text):
    with pytest.raises(ValueError, match=r"column 'price'.*give decimal="):
        read(text, label="y")


def test_points_that_seem_to_group_thousands_give_a_warning():
    with pytest.warns(UserWarning, match=r"column 'views'.*give decimal="):
        data = read("user\tviews\n7\t888\n8\t1.250\n", scale=False)
    assert dense(data) == [[888], [1.25]]


def test_whole_numbers_that_are_dense_only_for_their_groups_give_a_warning():
    with pytest.warns(UserWarning, match=r"column 'item' is read as dense.*sparse="):
        data = read("user;item;price\n7;1.234;2,5\n8;9;3\n", scale=False)
    assert dense(data) == [[1234, 2.5], [9, 3]]
