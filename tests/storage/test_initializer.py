"""`init=` as a function."""

import copy
import pickle

import cloudpickle
import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference

KEYS = reference.vocabulary(20)


def normal(keys, uniform):
    return 0.01 * torch.special.ndtri(uniform)


class Recorded:
    """Each row is filled with its key."""

    def __init__(self):
        self.keys = []

    def __call__(self, keys, uniform):
        self.keys += keys.tolist()
        return keys[:, None].float().expand_as(uniform)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_numbers_are_those_behind_the_default_rows(device, dtype):
    options = {"seed": 4, "dtype": dtype, "device": device}
    bag = ek.HashEmbeddingBag(["a", "b"], 5, init=lambda keys, uniform: uniform, **options)
    batch = ek.SparseBatch.from_lists({"a": KEYS * 2, "b": KEYS[::-1] * 2}).to(device)
    out = bag(batch).cpu()
    for column, (name, keys) in enumerate([("a", KEYS), ("b", KEYS[::-1])]):
        expected = torch.stack([reference.first_row(4, name, key, 5, 1) for key in keys * 2])
        assert_close(out[:, column], ((expected + 1) / 2).to(dtype).float())


def test_the_extremes_are_strictly_between_0_and_1(device):
    """These two keys draw 24 zeros and 24 ones for their first value."""
    golden, salt = 0x9E3779B97F4A7C15, reference.xxhash.xxh64_intdigest(b"", 0)
    streams = reference.keys_hashing_to([0, reference.M64])
    mixed = reference.keys_hashing_to([(stream - golden) & reference.M64 for stream in streams])
    keys = ek.to_keys([(key & reference.M64) ^ salt for key in mixed]).to(device)
    table = ek.HashEmbedding(1, seed=0, init=lambda keys, uniform: uniform, device=device)
    assert table(keys).view(-1).tolist() == [2**-25, 1 - 2**-24]


def test_normal_rows_have_their_spread():
    rows = ek.HashEmbedding(16, init=normal)(torch.arange(5000))
    assert rows.std().item() == pytest.approx(0.01, rel=0.02) and rows.abs().max() > 0.035


def test_it_runs_only_for_keys_that_get_a_row(device, tmp_path):
    init = Recorded()
    table = ek.HashEmbedding(2, init=init, admit=ek.MinCount(2), device=device)
    keys = torch.tensor([1, 1, 1, 2, 3, 3], device=device)
    table.eval()(keys)
    table.set(keys[:1] + 8, torch.zeros(1, 2, device=device))
    assert table.train()(keys, mask=keys < 3)[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
    table(keys[:4])
    ek.save(tmp_path, table)
    ek.load(tmp_path, ek.HashEmbedding(2, init=init, device=device))
    assert init.keys == [1, 2]


def test_earned_values_come_from_it_too(device):
    rows = ek.CTRRows(embedx_threshold=2)
    table = ek.HashEmbedding(3, init=Recorded(), rows=rows, device=device)
    optimizer = ek.optim.SGD(table, 0.0)
    keys = torch.tensor([4, 4, 5], device=device)
    table(keys, clicks=torch.ones(3, device=device)).sum().backward()
    optimizer.step()
    assert table.get(keys[1:]).tolist() == [[4, 4, 4], [5, 0, 0]]


def test_it_works_inside_a_pass(device):
    table = ek.tier(ek.HashEmbedding(1, init=Recorded(), device=device))
    keys = torch.tensor([4, 5], device=device)
    with ek.stage(table, keys):
        table(keys)
    assert table.get(keys.cpu()).tolist() == [[4], [5]]


@pytest.mark.parametrize(
    ("init", "kind", "message"),
    [
        (lambda keys, uniform: 1 / 0, ZeroDivisionError, "init function"),
        (lambda keys, uniform: uniform[0], ValueError, r"init has shape \(2,\); expected \(2, 2\)"),
        (lambda keys, uniform: None, TypeError, "init must be a dense tensor"),
        (lambda keys, uniform: uniform / 0, ValueError, "NaN or infinity"),
    ],
)
def test_a_failure_inserts_nothing_and_loses_nothing(device, init, kind, message):
    inits = [Recorded(), init, Recorded()]
    table = ek.HashEmbedding(
        2, init=lambda *given: inits.pop(0)(*given), admit=ek.MinCount(2), device=device
    )
    optimizer = ek.optim.SGD(table, 1.0)
    keys = torch.tensor([1, 2, 3], device=device)
    earlier = table(keys[:1].repeat(2))
    with pytest.raises(kind, match=message):
        table(keys.repeat(2))
    assert table.keys().tolist() == [1]
    earlier.sum().backward()
    optimizer.step()
    assert table(keys)[:, 0].tolist() == [-1, 2, 3]


def test_copies_keep_the_function():
    key = torch.tensor([3])
    named = ek.HashEmbedding(2, seed=1, init=normal)
    assert torch.equal(pickle.loads(pickle.dumps(named))(key), named(key))
    table = ek.HashEmbedding(2, init=lambda keys, uniform: uniform * 0 + 7)
    for twin in (copy.deepcopy(table), pickle.loads(cloudpickle.dumps(table))):
        assert twin(key).tolist() == [[7, 7]]
    with pytest.raises(pickle.PicklingError, match=r"init= .* importable function"):
        pickle.dumps(table)


class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = ek.HashEmbedding(2, init=self.first)

    def first(self, keys, uniform):
        return uniform * 0 + 7


def test_a_method_of_the_model_can_be_pickled():
    assert pickle.loads(pickle.dumps(Owner())).table(torch.tensor([3])).tolist() == [[7, 7]]
