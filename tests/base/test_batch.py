import pickle

import pytest
import torch
from torch import tensor
from torch.utils import _pytree as pytree

import embkit as ek


def parts(batch):
    return batch.slots, batch.keys.tolist(), batch.offsets.tolist()


EXPECTED = (("user", "history"), [7, 9, 4, 5], [0, 1, 2, 4, 4])


def test_every_constructor_gives_the_same_layout():
    listed = ek.SparseBatch.from_lists({"user": [7, ["9"]], "history": [[4, 5], []]})
    assert parts(listed) == EXPECTED and listed.batch_size == 2
    bags = (tensor([4, 5], dtype=torch.int32), tensor([0, 2]), tensor([0.5, 2.0]))
    for users in (tensor([7, 9]), tensor([[7], [9]])):
        batch = ek.SparseBatch.from_tensors({"user": users, "history": bags})
        assert parts(batch) == EXPECTED and batch.weights.tolist() == [1, 1, 0.5, 2]


def test_a_batch_survives_pickling():
    listed = ek.SparseBatch.from_lists({"user": [7, 9], "history": [[4, 5], []]})
    assert parts(pickle.loads(pickle.dumps(listed))) == EXPECTED


def test_from_torchrec():
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor").KeyedJaggedTensor
    source = jagged(["user", "history"], tensor([7, 9, 4, 5]), lengths=tensor([1, 1, 2, 0]))
    assert parts(ek.SparseBatch.from_torchrec(source)) == EXPECTED


def test_a_pytree_is_rebuilt_without_validation():
    batch = ek.Batch(ek.SparseBatch.from_lists({"a": [[1, 2]]}), None, tensor([1.0]))
    mapped = pytree.tree_map_only(torch.Tensor, lambda part: part + 1, batch)
    assert parts(mapped.sparse) == (("a",), [2, 3], [1, 3]) and mapped.sparse.weights is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((["a"], tensor([1, 2, 3]), tensor([0, 2])), ValueError, "0 to 2; expected 0 to 3"),
        ((["a"], tensor([1]), tensor([0, 2])), ValueError, "0 to 2; expected 0 to 1"),
        ((["a"], tensor([1, 2]), tensor([1, 2])), ValueError, "from 1 to 2"),
        ((["a"], tensor([1, 2]), tensor([0, 2, 1, 2])), ValueError, r"not decrease, got \[2, 1\]"),
        ((["a"], tensor([1]), tensor([0])), ValueError, "no bags"),
        ((["a", "b"], tensor([1]), tensor([0, 1])), ValueError, "2 slots"),
        ((["a", "a"], tensor([1]), tensor([0, 1, 1])), ValueError, "repeats"),
        (([], tensor([1]), tensor([0, 1])), ValueError, "slots is empty"),
        (("ab", tensor([1]), tensor([0, 1])), TypeError, "slots"),
        ((["a"], tensor([1.0]), tensor([0, 1])), TypeError, "keys must be an integer"),
        ((["a"], [1], tensor([0, 1])), TypeError, "keys must be a dense tensor"),
        ((["a"], tensor([[1]]), tensor([0, 1])), ValueError, "keys must be 1-D"),
        ((["a"], tensor([1]), tensor([0, 1]), tensor([1.0, 2.0])), ValueError, "weights has shape"),
        ((["a"], tensor([1]), tensor([0, 1]), tensor([1])), TypeError, "weights"),
    ],
)
def test_bad_layouts_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ek.SparseBatch(*arguments)


def test_slots_of_unequal_length_are_named():
    with pytest.raises(ValueError, match="'a': 1, 'b': 2"):
        ek.SparseBatch.from_lists({"a": [[1]], "b": [[1], [2]]})


def test_a_bad_id_names_its_slot_and_sample():
    with pytest.raises(ValueError, match=r"slot 'a', sample 1: .* lost digits"):
        ek.SparseBatch.from_lists({"a": [[1], ["1.5E+19"]]})


def test_bad_offsets_name_their_slot():
    with pytest.raises(ValueError, match="offsets of slot 'a' must not decrease"):
        ek.SparseBatch.from_tensors({"a": (tensor([1]), tensor([0, 2]))})
