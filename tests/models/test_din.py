import functools

import pytest
import torch

import embkit as ek

pytestmark = pytest.mark.xdist_group("din")


@functools.cache
def trained_on_matches(device):
    """A model and its test data, in which the label is whether the candidate is in the history."""
    size = 12_000
    history = torch.randint(20, (size, 6))
    noise = torch.randint(20, (size,))
    movie = torch.where(torch.rand(size) < 0.3, history[:, 2], torch.randint(20, (size,)))
    sparse = ek.SparseBatch.from_tensors({"movie": movie, "history": history, "noise": noise})
    train, test = ek.Dataset(ek.Batch(sparse, None, (history == movie[:, None]).any(1))).split(0.9)
    model = ek.models.DIN(train.slots, max_len=8, init=0.5, device=device)
    ek.fit(model, train, epochs=8, batch_size=128, progress=False)
    return model, test


def test_din_learns_whether_the_candidate_is_in_the_history(fast_device):
    model, test = trained_on_matches(fast_device)
    assert model.bag.num_keys() == 40 and ek.evaluate(model, test)["auc"] > 0.95
