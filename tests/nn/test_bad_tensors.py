"""Kernels read raw memory. A tensor that has none, or too little, must raise before they run."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import embkit as ek

SIZE = 10_000


def emptied(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def faked(tensor):
    return FakeTensorMode().from_tensor(tensor)


@pytest.fixture
def table():
    table = ek.HashEmbedding(4)
    table.set(torch.arange(8), torch.ones(8, 4))
    return table


def batch_of(weights=None):
    batch = ek.SparseBatch(["a"], torch.arange(SIZE), torch.arange(0, SIZE + 1, 2), weights)
    batch.offsets.data = batch.offsets.clone()  # NumPy has seen the first, which fixed its size.
    return batch


CALLS = {
    "training": lambda table, keys: table(keys),
    "eval": lambda table, keys: table.eval()(keys),
    "get": lambda table, keys: table.get(keys),
    "set": lambda table, keys: table.set(keys, torch.zeros(SIZE, 4)),
    "erase": lambda table, keys: table.erase(keys),
    "contains": lambda table, keys: table.contains(keys),
    "insert": lambda _, keys: ek.HashMap().insert(keys),
    "static": lambda _, keys: ek.StaticHashMap(keys),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("spoil", [emptied, faked])
def test_keys_with_no_memory_are_refused(table, call, spoil):
    with pytest.raises((TypeError, ValueError), match=r"values are gone|no memory of its own"):
        CALLS[call](table, spoil(torch.arange(SIZE)))
    assert_close(table.get(table.keys()), torch.ones(8, 4))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("part", ["keys", "offsets", "weights"])
def test_a_batch_that_is_emptied_after_its_checks_is_refused(part, frozen):
    bag = ek.HashEmbeddingBag(["a"], 4)
    batch = batch_of(torch.ones(SIZE))
    emptied(getattr(batch, part))
    with pytest.raises(ValueError, match=f"{part} needs .* values are gone"):
        (ek.freeze(bag) if frozen else bag)(batch)


def test_vectors_and_masks_with_no_memory_are_refused(table):
    keys = torch.arange(SIZE)
    with pytest.raises(ValueError, match="values are gone"):
        table.set(keys, emptied(torch.zeros(SIZE, 4)))
    with pytest.raises(ValueError, match="values are gone"):
        table(keys, mask=emptied(torch.ones(SIZE, dtype=torch.bool)))
    assert table.num_keys() == 8


@pytest.mark.parametrize("tracer", [torch.func.functionalize, make_fx])
def test_a_tracer_is_told_to_freeze(table, tracer):
    with pytest.raises(RuntimeError, match=r"embkit\.freeze"):
        tracer(lambda keys: table(keys + 1))(torch.arange(SIZE))
    assert table.num_keys() == 8


@pytest.mark.parametrize("part", ["offsets", "weights"])
@pytest.mark.parametrize("change", ["replaced", "emptied"])
def test_a_batch_that_changes_before_backward_is_refused(part, change):
    batch = batch_of(torch.ones(SIZE))
    out = ek.HashEmbeddingBag(["a"], 4)(batch)
    tensor = getattr(batch, part)
    if change == "replaced":
        tensor.data = tensor.repeat(100)
    else:
        emptied(tensor)
    with pytest.raises((RuntimeError, ValueError), match=f"{part} (was replaced|needs)"):
        out.sum().backward()


@pytest.mark.parametrize("change", ["replaced", "emptied"])
def test_a_gradient_that_changes_before_a_fused_step_is_never_read_out_of_bounds(change):
    table = ek.HashEmbedding(4, init=0.0)
    optimizer = ek.optim.SGD(table, 1.0, fused=True)
    keys = torch.arange(SIZE)
    gradient = torch.ones(SIZE, 4)
    table(keys).backward(gradient)
    if change == "replaced":
        gradient.data = torch.zeros(1)
        optimizer.step()
    else:
        emptied(gradient)
        with pytest.raises((RuntimeError, ValueError), match="gradient"):
            optimizer.step()
    assert_close(table.get(keys), torch.full((SIZE, 4), -1.0 if change == "replaced" else 0.0))


def test_vmap_refuses_a_training_lookup_before_it_inserts():
    table = ek.HashEmbedding(4)
    scaled = torch.vmap(lambda scale: table(torch.arange(3)) * scale)
    with pytest.raises(RuntimeError, match=r"training lookup cannot run under torch\.vmap"):
        scaled(torch.ones(2))
    assert table.num_keys() == 0
    table.eval().set(torch.arange(3), torch.ones(3, 4))
    assert scaled(torch.tensor([2.0, 5.0])).sum((1, 2)).tolist() == [24, 60]
