import pytest
import torch
from torch.testing import assert_close

import embkit as ek


def losses_of_a_small_dcn(device):
    torch.manual_seed(0)
    data = ek.datasets.synthetic(192, num_slots=3, num_dense=2, ids_per_slot=40)
    model = ek.models.DCNv2(data.slots, 4, num_dense=2, hidden=[8], init=0.3).to(device)
    losses = []
    ek.fit(
        model, data, epochs=3, batch_size=48, progress=False, on_step=lambda _, x: losses.append(x)
    )
    return torch.stack(losses).cpu()


def test_dcn_trains_to_the_same_losses_on_each_back_end(device, monkeypatch):
    found = losses_of_a_small_dcn(device)
    monkeypatch.delenv("EMBKIT_BACKEND", raising=False)
    assert_close(found, losses_of_a_small_dcn("cpu"), rtol=1e-4, atol=0)
    assert found[-4:].mean() < found[:4].mean()


def test_the_worked_cross_layers():
    model = ek.models.DCNv2(["a"], 1, num_dense=1, hidden=[]).requires_grad_(False).eval()
    for parameter in model.parameters():
        parameter.zero_()
    for layer in model.cross:
        layer.weight.copy_(torch.tensor([[0, 1], [1, 0]]))
    model.cross_head.weight.copy_(torch.tensor([[100, 1]]))
    model.bag.table("a").set(torch.tensor([5]), torch.ones(1, 1))
    batch = ek.Batch(ek.SparseBatch.from_lists({"a": [5]}), torch.tensor([[2.0]]))
    assert model(batch).tolist() == [710]  # (1, 2) -> (3, 4) -> (7, 10)


def test_missing_dense_features_are_named():
    model = ek.models.DCNv2(["a"], 1, num_dense=1, hidden=[])
    with pytest.raises(ValueError, match="0 dense features, but the model has num_dense=1"):
        model(ek.Batch(ek.SparseBatch.from_lists({"a": [5]})))


def test_dense_layers_under_autocast(fast_device):
    device = fast_device
    batch = next(ek.datasets.synthetic(16, num_slots=2).batches(16)).to(device)
    model = ek.models.DCNv2(batch.sparse.slots, 4, num_dense=13, rank=2, device=device)
    optimizer, gradients = ek.optim.SGD(model), []
    for enabled in (False, True):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled):
            logits = model(batch)
        logits.sum().backward()
        gradients.append(optimizer.param_groups[0]["params"][0].grad.clone())
    assert logits.dtype == torch.bfloat16
    assert_close(*gradients, rtol=0.1, atol=0.05)
