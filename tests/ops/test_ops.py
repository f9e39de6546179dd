import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.simulated import is_simulated


def test_the_worked_seq_tensor(device):
    history, ad = (
        torch.tensor([[2.0, 0, 5, 0]], device=device),
        torch.tensor([[3.0]], device=device),
    )
    outs = [out[0].tolist() for out in ek.ops.fused_seq_tensor(history, ad, 1, 2, 2, 1, 1, 0)]
    assert outs == [[[2, 3, -1, 6], [0, 3, -3, 0]], [1, 0], [[5], [0]], [[2], [0]]]


def test_a_step_whose_values_cancel_is_not_padding(device):
    ad = torch.tensor([[3.0]], device=device)
    cancelling = ad.new_tensor([[1, -0.0, -1, 0]])
    assert ek.ops.fused_seq_tensor(cancelling, ad, 1, 2, 2, 1, 1)[1].tolist() == [[1, 0]]


def plain_seq_tensor(history, ads, first):
    count = ads.shape[2]
    steps = history.permute(1, 0, 3, 2, 4)  # [G, B, T, S, D]
    seen = steps[..., first : first + count, :].flatten(3)
    side = torch.cat([steps[..., :first, :], steps[..., first + count :, :]], 3).flatten(3)
    candidate = ads.transpose(0, 1).flatten(2)[:, :, None].expand_as(seen)
    attention = torch.cat([seen, candidate, seen - candidate, seen * candidate], 3)
    return attention, (steps != 0).flatten(3).any(3).float(), side, seen


@pytest.mark.parametrize(
    ("size", "groups", "slots", "steps", "dim", "ads", "first"),
    [
        (3, 1, 2, 5, 16, 1, 0),
        (2, 3, 5, 35, 4, 2, 3),
        (1, 2, 10, 3, 130, 1, 9),
        (0, 1, 2, 2, 4, 1, 1),
    ],
)
def test_seq_tensor_and_its_gradients_match_plain_operators(
    device, size, groups, slots, steps, dim, ads, first
):
    history = torch.randn(size, groups, slots, steps, dim) * (
        torch.rand(size, groups, 1, steps, 1) < 0.7
    )
    theirs = [history.requires_grad_(), torch.randn(size, groups, ads, dim, requires_grad=True)]
    ours = [part.detach().flatten(1).to(device).requires_grad_() for part in theirs]
    sizes = (groups, steps, slots, dim, ads, first)
    outs = ek.ops.fused_seq_tensor(*ours, *sizes)
    lead = (size, steps) if groups == 1 else (groups, size * steps)
    assert outs[0].shape == (*lead, 4 * ads * dim) and outs[2].shape == (*lead, (slots - ads) * dim)
    assert (
        outs[3].shape[2:] == ((ads * dim,) if groups == 1 else (ads, dim))
        and not outs[1].requires_grad
    )
    expected = [
        part.reshape(out.shape)
        for part, out in zip(plain_seq_tensor(*theirs, first), outs, strict=True)
    ]
    assert_close([out.cpu() for out in outs], expected)
    if size and not is_simulated(device):
        compiled = torch.compile(
            ek.ops.fused_seq_tensor, fullgraph=True, dynamic=False, backend="eager"
        )
        assert_close([out.cpu() for out in compiled(*ours, *sizes)], expected)
    for results in (outs, expected):
        sum(out.sin().sum() for out in results).backward()
    assert_close(
        [p.grad.cpu() for p in ours], [p.grad.flatten(1) for p in theirs], rtol=1e-4, atol=1e-4
    )
    lengths = torch.randint(steps + 1, (size, groups), device=device)
    assert torch.equal(
        ek.ops.fused_seq_tensor(*ours, *sizes, lengths=lengths)[1].sum(-1).view(groups, size),
        lengths.T.float(),
    )


def test_the_worked_batch_fc(fast_device):
    values = [[[[1.0, 2]], [[3, 4]]], [[1.0, 2], [3, 4]], [[10.0, 20]]]
    tensors = [torch.tensor(value, device=fast_device, requires_grad=True) for value in values]
    out = ek.ops.batch_fc(*tensors, batchcount=2, transpose_weight=True)
    assert out.tolist() == [[[17]], [[42]]]
    out.backward(out.new_tensor([[[1]], [[2]]]))
    assert [t.grad.tolist() for t in tensors] == [[[[1, 3]], [[4, 8]]], [[1, 6], [2, 8]], [[1, 2]]]


def test_batch_fc_layouts_are_independent_linear_layers():
    x, w, b = torch.randn(3, 5, 4), torch.randn(3, 4, 2), torch.randn(3, 2)
    expected = torch.stack([x[g] @ w[g] + b[g] for g in range(3)])
    packed = torch.cat(list(w), 1), b.view(1, -1)
    assert_close(ek.ops.batch_fc(x, w, b), expected)
    assert_close(ek.ops.batch_fc(torch.cat(list(x), 1), *packed, 3), torch.cat(list(expected), 1))
    assert_close(ek.ops.batch_fc(x, *packed, 3, transpose_weight=True), expected)


def test_the_worked_gather_is_index_select(fast_device):
    source = torch.tensor([10.0, 20, 30], device=fast_device, requires_grad=True)
    out = source.index_select(0, torch.tensor([2, 0, 2], device=fast_device))
    out.backward(out.new_tensor([1, 2, 3]))
    assert out.tolist() == [30, 10, 30] and source.grad.tolist() == [2, 0, 4]


def test_the_worked_log_loss(fast_device):
    p = torch.tensor([0.12, 0.42, 0.45, 0.8], device=fast_device, requires_grad=True)
    loss = ek.ops.log_loss(p, p.new_tensor([0, 1, 0, 1]))
    assert loss.tolist() == pytest.approx([0.1277, 0.8673, 0.5977, 0.2230], abs=6e-5)
    assert loss.double().mean().item() == pytest.approx(0.4539, abs=6e-5)
    loss.sum().backward()
    assert p.grad[:2].tolist() == pytest.approx([1 / 0.8801, -1 / 0.4201])


ones = torch.ones


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ek.ops.fused_seq_tensor(ones(1, 5), ones(1, 1), 1, 2, 2, 1, 1), "input has shape"),
        (
            lambda: ek.ops.fused_seq_tensor(ones(1, 4), ones(2, 1), 1, 2, 2, 1, 1),
            "ad_input has shape",
        ),
        (
            lambda: ek.ops.fused_seq_tensor(ones(1, 4), ones(1, 2), 1, 2, 2, 1, 2),
            "ad_slot_num.*slot_num",
        ),
        (
            lambda: ek.ops.fused_seq_tensor(ones(1, 3), ones(1, 1), 1, 1, 3, 1, 1, 1),
            "ad_slot_offset",
        ),
        (lambda: ek.ops.batch_fc(ones(2, 1, 3), ones(2, 4, 1), ones(2, 1)), "input has shape"),
        (lambda: ek.ops.batch_fc(ones(2, 1, 3), ones(2, 3, 1), ones(1, 2)), "bias has shape"),
        (lambda: ek.ops.batch_fc(ones(1, 6), ones(3, 5), ones(1, 5), 2), "weight has shape"),
        (
            lambda: ek.ops.batch_fc(ones(1), ones(1), ones(1), 0, True),
            "transpose_weight needs batchcount",
        ),
    ],
)
def test_wrong_shapes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
