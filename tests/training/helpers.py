"""Small data sets and models for the tests of `fit`."""

import copy

import torch
from torch.testing import assert_close

import embkit as ek


def batch_of(size=120, num_labels=1, task="binary", seed=0):
    """Slot `a` and the dense feature tell the labels. Its users are slot `b`."""
    draw = torch.Generator().manual_seed(seed)
    a, b = torch.randint(6, (2, size), generator=draw)
    dense = torch.randn(size, 1, generator=draw)
    values = (a[:, None] - 2.5) + dense + torch.randn(size, num_labels, generator=draw)
    labels = values if task == "regression" else (values > 0).float()
    sparse = ek.SparseBatch.from_tensors({"a": a, "b": b})
    return ek.Batch(sparse, dense, labels.squeeze(1)).annotated(user=b, task=task)


def small_model(num_labels=1, **options):
    torch.manual_seed(1)
    return ek.models.DCNv2(["a", "b"], 4, num_dense=1, num_labels=num_labels, hidden=[8], **options)


def plain_optimizers(model):
    """SGD, since Adam and Adagrad would hide a gradient's scale."""
    return [ek.optim.SGD(model, 0.3), torch.optim.SGD(model.parameters(), 0.05)]


def state_of(model):
    return copy.deepcopy(dict(model.state_dict()))


def assert_same_state(found, expected, **tolerance):
    assert_close(state_of(found), state_of(expected), **tolerance)
