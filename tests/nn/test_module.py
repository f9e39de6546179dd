"""Tables among the rest of torch and Python: subclasses, compiling, odd gradients, Ctrl-C."""

import signal

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference


class Projected(ek.HashEmbedding):
    def __init__(self):
        super().__init__(4)
        self.gain, self.layer = torch.nn.Parameter(torch.rand(1)), torch.nn.Linear(4, 1)


def test_a_subclass_keeps_its_own_parameters():
    source, target = Projected(), Projected()
    source(torch.arange(3))
    target.load_state_dict(source.state_dict())
    assert target.gain == source.gain and target.layer.bias == source.layer.bias
    assert target.num_keys() == 3


def test_casts_and_requires_grad_reach_a_subclasss_parameters():
    target = Projected()
    assert len(list(target.parameters())) == 3
    target.half().requires_grad_(False)
    assert all(p.dtype == torch.float16 and not p.requires_grad for p in target.parameters())


def test_ctrl_c_waits_for_the_end_of_an_insert(device, monkeypatch):
    table, keys = ek.HashEmbedding(2, seed=0, device=device), torch.arange(40, device=device)
    kernels = table._store.index.kernels
    insert = kernels.insert

    def interrupted(*arguments):
        new = insert(*arguments)
        signal.raise_signal(signal.SIGINT)
        return new

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernels, "insert", interrupted)
        table(keys)
    assert table._store.index.size_bound() >= 40
    assert_close(table.get(keys[7]).cpu(), reference.first_row(0, "", 7, 2))


def test_gradients_that_have_no_memory_and_batches_from_inference_mode(device):
    with torch.inference_mode():
        batch = ek.SparseBatch.from_lists({"a": [[1, 2]]}).to(device)
    batch.weights = torch.ones(2, device=device, requires_grad=True)
    bag = ek.HashEmbeddingBag(["a"], 4, device=device)
    rows = torch.ones(1, 4, device=device, requires_grad=True)
    attention = ek.ops.fused_seq_tensor(rows, rows[:, :2], 1, 1, 2, 2, 1)[0]
    for out in (bag(batch), bag.table("a")(batch.keys), ek.ops.cvm(rows), attention):
        out.sgn().sum().backward()
    assert ek.clip_grad_norm_(bag, 1) == 0 and not batch.weights.grad.any() and not rows.grad.any()


def test_loading_what_is_already_there_reserves_nothing(device):
    table = ek.HashEmbedding(2, capacity=0, device=device)
    optimizer = ek.optim.Adagrad(table)
    table(torch.arange(200, device=device))
    before = table._store.index.raw.entries.nbytes
    table.load_state_dict(table.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert table._store.index.raw.entries.nbytes == before


def test_a_training_model_compiles_with_lookups_as_graph_breaks(fast_device):
    data, losses = ek.datasets.synthetic(256, num_slots=3), []
    for wrap in (lambda model: torch.compile(model, backend="aot_eager"), lambda model: model):
        torch.manual_seed(0)
        model = ek.models.DIN(data.slots, 4, history="C1", target="C2", num_dense=13, cvm=ek.CVM())
        history = ek.fit(wrap(model.to(fast_device)), data, epochs=2, batch_size=64, progress=False)
        losses.append([epoch["loss"] for epoch in history])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_state_dict_with_no_data_changes_nothing():
    table, other = ek.HashEmbedding(4), ek.HashEmbedding(4)
    table(torch.tensor([1, 2, 3])), other(torch.tensor([8, 9]))
    with pytest.raises(NotImplementedError, match="no data"):
        table.load_state_dict(other.state_dict() | {"vectors": torch.ones(2, 4, device="meta")})
    assert table.keys().tolist() == [1, 2, 3]
