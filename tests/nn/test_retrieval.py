"""`topk` against a sort in Python, `to_arrow`, and the way from keys back to ids."""

import pyarrow as pa
import pytest
import torch

import embkit as ek
from embkit._base.torch_internals import TorchDispatchMode
from embkit._nn import retrieval
from tests.data.helpers import read


def small_integers(size, device="cpu"):
    """A table whose scores are exact, and often tie."""
    bag = ek.HashEmbeddingBag(["other", "item"], 4, counters=["show"], device=device)
    keys = torch.randint(-(2**63), 2**63 - 1, (size,))
    vectors = torch.randint(-2, 3, (size, 4)).float()
    bag.table("other").set(keys.to(device) + 1, torch.full((size, 4), 9.0, device=device))
    bag.table("item").set(keys.to(device), vectors.to(device))
    return bag, keys, vectors


def by_sorting(queries, keys, vectors, k):
    lines = [
        sorted(zip((-vectors @ query).tolist(), keys.tolist(), strict=True))[:k]
        for query in queries
    ]
    scores = [[-score for score, _ in line] for line in lines]
    return [scores, [[key for _, key in line] for line in lines]]


@pytest.mark.parametrize("size", [0, 3, 300])
@pytest.mark.parametrize("k", [1, 7, 90])
def test_topk_is_exact_over_any_chunks(size, k, monkeypatch, fast_device):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 16 * 40)
    monkeypatch.setattr(retrieval, "_QUERIES_AT_ONCE", 4)
    bag, keys, vectors = small_integers(size, fast_device)
    bag.table("item").erase(keys[: size // 3].to(fast_device))
    queries = torch.randint(-2, 3, (6, 4)).float()
    expected = by_sorting(queries, keys[size // 3 :], vectors[size // 3 :], k)
    for each in (bag, ek.freeze(bag)):
        found = each.table("item").topk(queries.to(fast_device), k)
        assert [part.tolist() for part in found] == expected


def test_topk_on_each_back_end_keeps_the_queries_shape(device):
    bag, keys, vectors = small_integers(20, device)
    query = torch.tensor([1.0, 10, 100, 1000])
    _, (expected,) = by_sorting([query], keys, vectors, 3)
    scores, found = bag.table("item").topk(query.to(device), 3)
    assert found.tolist() == expected and scores.shape == (3,)
    assert bag.table("item").topk(torch.ones(0, 2, 4, device=device), 3)[1].shape == (0, 2, 3)


def test_topk_of_int8_uses_the_scales():
    table = ek.HashEmbedding(4)
    table.set(torch.arange(3), torch.tensor([[1.0], [5.0], [3.0]]).expand(3, 4))
    scores, keys = ek.freeze(table, torch.int8).topk(torch.ones(4), 2)
    assert keys.tolist() == [1, 2] and scores.tolist() == pytest.approx([20, 12])


def test_topk_makes_no_tensor_that_grows_with_the_table(monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 1 << 12)
    monkeypatch.setattr("embkit._storage.index.CHUNK_ROWS", 1 << 8)

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and not function.is_view:
                self.size = max(self.size, out.nbytes)
            return out

    bag, _, _ = small_integers(20_000)
    for table in (bag.table("item"), ek.freeze(bag).table("item")):
        with Largest() as largest:
            table.topk(torch.randn(16, 4), 5)
        assert 0 < largest.size <= 8 << 12


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [
        (torch.ones(2, 5), 1, "queries has shape"),
        (torch.full((4,), torch.nan), 1, "NaN"),
        (torch.ones(4), 0, "k must be"),
    ],
)
def test_a_bad_search_is_refused(queries, k, message):
    with pytest.raises(ValueError, match=message):
        ek.HashEmbedding(4).topk(queries, k)


@pytest.mark.parametrize("size", [0, 9])
def test_a_table_becomes_arrow(size):
    bag, keys, vectors = small_integers(size)
    pairs = sorted(zip(keys.tolist(), vectors.tolist(), strict=True))
    expected = [{"key": key, "vector": vector, "show": 0} for key, vector in pairs]
    for each in (bag, ek.freeze(bag)):
        assert each.table("item").to_arrow().to_pylist() == expected


LOG = "y,film,tags\n1,Up,a|b\n0,007,\n1,NA,=c\n0,7,a\n1,Amélie,b\n"


@pytest.mark.parametrize("pass_size", [None, 2])
def test_keys_turn_back_into_ids(pass_size):
    data = read(LOG, label="y", lists={"tags": "|"}, keep_ids=True, pass_size=pass_size)
    list(data.batches(9))
    keys = ek.to_keys([["Amélie", 7], ["Up", "NA"]])
    assert data.schema.ids("film", keys) == [["Amélie", "007"], ["Up", None]]
    assert data.schema.ids("tags", ek.to_keys(["=c", "a"]).tolist()) == ["=c", "a"]
    assert data.schema.ids("tags", []) == []


def test_later_data_adds_ids_to_its_own_schema_alone():
    first = ek.Dataset.from_arrow(pa.table({"film": [5, 2**63 - 1]}), keep_ids=["Film"])
    later = ek.Dataset.from_arrow(pa.table({"film": [6]}), like=first)
    first.schema.encode({"film": 6})
    keys = [2**63 - 1, 6]
    assert first.schema.ids("film", keys) == [2**63 - 1, None]
    assert later.schema.ids("film", keys) == keys
    with pytest.raises(ValueError, match=r"keep_ids has \['y'\]"):
        read(LOG, label="y", keep_ids=["y"])


@pytest.mark.parametrize("stored", [False, True])
def test_ids_are_stored_only_on_request(stored, tmp_path):
    data = read(LOG, label="y", keep_ids=["film"])
    model = ek.models.DCNv2(data.slots, 4)
    ek.save_model(tmp_path, model, data, keep_ids=stored)
    ek.save_delta(tmp_path, model)
    holding = [path.suffix for path in tmp_path.iterdir() if b"lie" in path.read_bytes()]
    assert holding == [".safetensors"] * stored
    schema = ek.load_model(tmp_path)[1]
    if stored:
        assert schema.ids("film", ek.to_keys(["Amélie"])) == ["Amélie"]
        return
    with pytest.raises(ValueError, match="keep_ids=True"):
        schema.ids("film", [7])
