"""Tables under `torch.utils.checkpoint` train as they do without it, or refuse."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embkit as ek

KEYS = torch.tensor([3, 5, 3])


def loss_of(table, scale):
    return (table(KEYS.to(table.device)) * scale).square().sum()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_is_that_of_torchs_embedding(reentrant, fused):
    plain = torch.nn.Embedding(6, 4)
    plain.device = "cpu"
    table = ek.HashEmbedding(4, counters=["show"])
    table.set(torch.arange(6), plain.weight.detach())
    scales = [torch.tensor(2.0, requires_grad=True) for _ in range(2)]

    loss_of(plain, scales[0]).backward()
    torch.optim.SGD(plain.parameters(), 0.01).step()
    optimizer = ek.optim.SGD(table, 0.01, fused=fused)
    checkpoint(loss_of, table, scales[1], use_reentrant=reentrant).backward()
    optimizer.step()

    assert_close(table.get(torch.arange(6)), plain.weight.detach())
    assert_close(scales[1].grad, scales[0].grad)
    assert table.counts(KEYS[:2]).tolist() == [[2], [1]]


def test_new_keys_get_their_rows_in_the_first_run():
    table = ek.HashEmbedding(4)
    scale = torch.tensor(2.0, requires_grad=True)
    loss = checkpoint(loss_of, table, scale, use_reentrant=False)
    loss.backward()
    assert loss > 0
    assert_close(scale.grad, loss.detach())  # The loss is c * scale ** 2, and scale is 2.


def test_the_reentrant_mode_refuses_new_keys():
    table = ek.HashEmbedding(4)
    loss = checkpoint(loss_of, table, torch.ones(1, requires_grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        loss.backward()
    assert table.num_keys() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_admission_never_counts_a_sighting_twice(reentrant):
    table = ek.HashEmbedding(4, admit=ek.MinCount(2))
    loss = checkpoint(loss_of, table, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match=r"admit=.* count twice"):
        loss.backward()
    assert 5 not in table.keys().tolist()
