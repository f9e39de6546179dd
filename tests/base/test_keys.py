import numpy as np
import pytest
import torch

import embkit as ek

ABC = 0x44BC2CF5AD770999  # the published XXH64 of "abc"


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ([7, 7.0, "7", " 007 ", "7.", "7.000", b"7", np.int8(7), np.float32(7)], 7),
        ([-1, "-1", 2**64 - 1, str(2**64 - 1), np.uint64(2**64 - 1), "-01.0"], -1),
        ([2**63, -(2**63), str(2**63)], -(2**63)),
        ([0, "-0", -0.0, "0" * 5000], 0),
        (["abc", "\tabc\r\n", b"abc"], ABC),
    ],
)
def test_a_key_depends_on_the_value_alone(values, key):
    assert ek.to_keys(values).tolist() == [key] * len(values)


def test_other_text_is_hashed():
    import xxhash

    texts = [
        "662641e6",
        "1e5",
        "+7",
        "7.5",
        "\u0663",
        "é",
        str(2**64),
        str(-(2**63) - 1),
        "9" * 5000,
    ]
    expected = [xxhash.xxh64_intdigest(text.encode()) for text in texts]
    assert ek.to_keys(texts).numpy().view(np.uint64).tolist() == expected
    assert torch.equal(ek.to_keys([7.5, 2**64]), ek.to_keys(["7.5", str(2**64)]))


def test_neighbours_in_a_list_do_not_matter():
    assert ek.to_keys([2**60 + 1, 2.0, 2**63 + 1]).tolist() == [2**60 + 1, 2, 1 - 2**63]


@pytest.mark.parametrize(
    "make",
    [
        np.array,
        torch.tensor,
        lambda v: np.array(v, np.uint16),
        lambda v: np.array(v, float),
        lambda v: np.array(v).astype(str),
        lambda v: torch.tensor(v).float(),
    ],
)
def test_arrays_keep_their_shape(make):
    keys = ek.to_keys(make([[1, 2], [3, 400]]))
    assert keys.dtype == torch.int64 and keys.tolist() == [[1, 2], [3, 400]]


def test_arrow_and_pandas_columns():
    arrow, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    assert ek.to_keys(arrow.array(["abc", "7"])).tolist() == [ABC, 7]
    assert ek.to_keys(pandas.Series([2**60 + 1, 7], dtype="Int64")).tolist() == [2**60 + 1, 7]
    column = pandas.Series([2**60 + 1, None], dtype="Int64")
    assert ek.SparseBatch.from_lists({"a": column}).keys.tolist() == [2**60 + 1]
    cells = arrow.array([[2**60 + 1, None], None, [7]])
    assert ek.SparseBatch.from_lists({"a": cells}).keys.tolist() == [2**60 + 1, 7]


@pytest.mark.parametrize(
    "value", ["1.5E+19", "1.5e19", "1e+19", 1.5e19, 2.0**53, np.float32(2**24), float("inf")]
)
def test_floats_that_lost_digits_are_refused(value):
    with pytest.raises(ValueError, match="lost digits"):
        ek.to_keys([1, value])


@pytest.mark.parametrize("value", ["", " ", None, float("nan")])
def test_an_empty_id_is_an_empty_bag_and_has_no_key(value):
    assert ek.SparseBatch.from_lists({"a": [value, [value, 3]]}).offsets.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"values\[1\] is empty"):
        ek.to_keys([1, value])


@pytest.mark.parametrize("values", ["abc", 7, [1j], [{}], [[1], [2, 3]], torch.tensor([1j])])
def test_other_types_are_refused(values):
    with pytest.raises(TypeError):
        ek.to_keys(values)


def test_float32_that_lost_digits_is_refused_in_any_container():
    arrow, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    ids = np.array([2**24 + 1, 2**24], np.float32)
    flat = [
        pandas.Series(ids),
        pandas.Series(ids, dtype="Float32"),
        arrow.array(ids),
        torch.tensor(ids),
    ]
    for column in [*flat, [ids, ids], arrow.array([ids, ids]), list(torch.tensor(ids))]:
        with pytest.raises(ValueError, match="lost digits"):
            ek.SparseBatch.from_lists({"a": column})
    for column in [*flat, [ids, ids]]:
        with pytest.raises(ValueError, match="lost digits"):
            ek.to_keys(column)


def test_nan_in_a_tensor_is_an_empty_bag():
    assert ek.SparseBatch.from_lists({"a": torch.tensor([torch.nan, 3])}).keys.tolist() == [3]
