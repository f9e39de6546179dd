import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference, reference_cvm

BAG = [[10, 2, 0.3, -0.2], [3, 0, 0.1, 0.4], [5, 1, -0.004, 0.01]]
PLAIN = {"use_cvm": False, "quant_ratio": 128}
KEPT = PLAIN | {"embedx_concate_size": 3, "need_filter": True, "embedx_concate_filter": True}


def close(found, expected):
    assert_close(found.cpu(), torch.tensor(expected, dtype=found.dtype), rtol=0, atol=6e-5)


def one_bag(device, rows=BAG, **options):
    rows = torch.tensor(rows, device=device, requires_grad=True)
    offsets = torch.tensor([0, len(rows)], device=device)
    return rows, ek.ops.fused_seqpool_cvm(rows, offsets, 1, **options)[0, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2.9444, -1.5581, 0.396, 0.21]),
        ({"fix_ctr_to_click": True}, [2.9444, 1.3863, 0.396, 0.21]),
        ({"clk_filter": True, "fix_ctr_to_click": True}, [2.9444, 0.396, 0.21]),
        ({"use_cvm": False, "clk_filter": True}, [0.396, 0.21]),
        ({"use_cvm": False, "embed_thres_size": 1}, [0.21]),
        ({"quant_ratio": 128}, [2.9444, -1.5581, 0.3984, 0.2109]),
        ({"quant_ratio": 128, "rounding": "nearest"}, [2.9444, -1.5581, 50 / 128, 26 / 128]),
        ({"need_filter": True}, [2.7726, -1.3863, 0.2969, -0.1875]),
        ({"need_filter": True, "threshold": 1.8}, [2.7726, -1.3863, 0.2969, -0.1875]),
        ({"need_filter": True, "quant_ratio": 0, "pad_value": 9}, [2.7726, -1.3863, 0.296, -0.19]),
        (
            {"need_filter": True, "embed_threshold_filter": True, "embed_threshold": 0.1},
            [2.3979, -1.2993, 0.2969, -0.1953],
        ),
        ({"need_filter": True, "threshold": 5}, [0, 0, 0, 0]),
        ({"need_filter": True, "threshold": 5, "pad_value": 1}, [0.6931, 0, 1, 1]),
        (PLAIN | {"embedx_concate_size": 2}, [0.2969, -0.1953, 0.1016, 0.3984]),
        (PLAIN | {"embedx_concate_size": 2, "overflow": "add"}, [0.2969, -0.1953, 0.1016, 0.4062]),
        (KEPT, [0.2969, -0.1953, 0, 0, 0, 0.0078]),
        (KEPT | {"fill_zero": False}, [0.2969, -0.1953, 0, 0.0078, 0, 0]),
    ],
)
def test_worked_examples(device, options, expected):
    close(one_bag(device, **options)[1], expected)


def test_the_worked_threshold_for_each_slot(device):
    rows, offsets = torch.tensor(BAG * 2, device=device), torch.tensor([0, 3, 6], device=device)
    out = ek.ops.fused_seqpool_cvm(rows, offsets, 1, threshold_vec=[0.5, 2])
    close(out[0], [[2.9444, -1.5581, 0.3984, 0.2109], [2.3979, -1.2993, 0.2969, -0.1953]])


def test_the_worked_conversion_counter(device):
    conversions = [[10, 2, 1, 0.3], [3, 1, 0, 0.1]]
    close(one_bag(device, conversions, cvm_offset=3)[1], [2.6391, 1.3863, -0.6931, 0.4])
    close(one_bag(device, conversions, cvm_offset=3, show_filter=True)[1], [1.3863, -0.6931, 0.4])


def test_the_worked_cvm_without_pooling(device):
    rows = torch.tensor(BAG * 2, device=device)
    close(ek.ops.cvm(rows)[0], [2.3979, -1.2993, 0.3, -0.2])
    close(ek.ops.cvm(rows[:3], use_cvm=False), [row[2:] for row in BAG])


@pytest.mark.parametrize(
    ("options", "upstream", "expected"),
    [
        ({}, [9, 9, 0.5, -1], [[1, 1, 0.5, -1]] * 3),
        ({"need_filter": True}, [9, 9, 0.5, -1], [[1, 1, 0.5, -1]] * 3),
        ({"use_cvm": False, "embed_thres_size": 1}, [2], [[0, 0, 0, 2]] * 3),
        (
            PLAIN | {"embedx_concate_size": 2},
            [1, 2, 3, 4],
            [[1, 1, 1, 2], [1, 1, 3, 4], [1, 1, 0, 0]],
        ),
        (
            KEPT | {"fill_zero": False},
            [1, 2, 3, 4, 5, 6],
            [[1, 1, 1, 2], [1, 1, 0, 0], [1, 1, 3, 4]],
        ),
    ],
)
@pytest.mark.parametrize("mask", [1, 0])
def test_paddlebox_counts_ride_on_the_gradient(device, options, upstream, expected, mask):
    extra = {
        "cvm": torch.ones(1, 2, device=device),
        "grad_mask": torch.tensor([mask], device=device),
    }
    rows, out = one_bag(device, **options, **extra)
    out.backward(out.new_tensor(upstream))
    assert rows.grad.tolist() == (torch.tensor(expected) * mask).tolist()


def compare(device, seed, values, size, max_ids):
    """The operator, and a bag that holds the same rows, against the reference."""
    rng, slots, num_keys = random.Random(seed), ["a", "b"], 12
    options = reference_cvm.draw_options(rng, 2, values)
    counters = options.get("cvm_offset", 2)
    table = torch.cat(
        [reference_cvm.draw_counters(num_keys, counters), torch.randn(num_keys, values)], 1
    )
    batch = reference.random_batch(rng, slots, size, range(num_keys), max_ids)
    mask = torch.rand(size) < 0.8

    theirs = table[batch.keys].requires_grad_()
    expected = reference_cvm.seqpool_cvm(theirs, batch.offsets, size, **options)
    upstream = torch.randn_like(expected)
    expected.backward(upstream * mask[:, None, None])
    batch, mask, upstream = batch.to(device), mask.to(device), upstream.to(device)
    ours = theirs.detach().to(device).requires_grad_()
    out = ek.ops.fused_seqpool_cvm(ours, batch.offsets, size, grad_mask=mask, **options)
    out.backward(upstream)
    assert_close(out.cpu(), expected, msg=lambda text: f"{options}\n{text}")
    assert_close(ours.grad.cpu(), theirs.grad)

    bag = ek.HashEmbeddingBag(
        slots, values, shared={"b": "a"}, cvm=ek.CVM(**options), device=device
    )
    keys, parts = torch.arange(num_keys, device=device), table.split([counters, values], 1)
    bag.load_state_dict(
        {"a.keys": keys, "a.counts": parts[0], "a.vectors": parts[1], "a.seed": keys[0]}
    )
    optimizer, events = ek.optim.SGD(bag, lr=1), torch.randint(2, (counters, size), device=device)
    events[0] = 1
    labels = dict(zip(["clicks", "conversions"], events[1:], strict=False))
    out = bag(batch, grad_mask=mask, **labels)
    assert_close(out.cpu(), expected)
    assert bag.width == out.shape[2] and torch.equal(bag.eval()(batch), out)
    out.backward(upstream)
    optimizer.step()
    samples = torch.repeat_interleave(batch.offsets.diff()) % size
    moved = torch.cat([(events * mask).T[samples].cpu(), -theirs.grad[:, counters:]], 1)
    found = torch.cat([bag.table("a").counts(keys).float(), bag.table("a").get(keys)], 1)
    assert_close(found.cpu(), table.index_add(0, batch.keys.cpu(), moved), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_option_combinations_match_the_reference(device, seed):
    compare(device, seed, values=4, size=5, max_ids=5)


def test_many_more_option_combinations():
    for seed in range(100, 400):
        compare(torch.device("cpu"), seed, values=4, size=4, max_ids=5)


@pytest.mark.parametrize(("values", "size", "max_ids"), [(1, 37, 2), (16, 3, 20), (130, 3, 3)])
def test_other_shapes(device, values, size, max_ids):
    compare(device, values, values, size, max_ids)


def test_threads_share_the_bags(fast_device):
    compare(fast_device, 3, values=16, size=1101, max_ids=8)


def test_sums_are_taken_in_float64(device):
    rows = [[0, 0, 2.0**30], [0, 0, 1.0], [0, 0, -(2.0**30)]]
    assert one_bag(device, rows, use_cvm=False)[1].tolist() == [1]


def test_the_pad_fills_empty_bags_as_a_float32_and_is_never_quantised(device):
    rows = torch.tensor([[3, 1, 0.5], [0, 0, 0.5], [3, 1, 0.5]], device=device)
    offsets = torch.tensor([0, 0, 1, 1, 2, 3, 3], device=device)  # The second row is filtered.
    options = {"need_filter": True, "quant_ratio": 10, "pad_value": -0.999999}
    out = ek.ops.fused_seqpool_cvm(rows, offsets, 6, **options)
    full = [1.38629, -0.69315, 0.5]
    padded = [-13.80232, 0, -0.999999]  # In float64, the first would be -13.8155.
    close(out[:, 0], [padded, full, padded, padded, full, padded])


@pytest.mark.parametrize("size", [0, 2])
def test_the_operator_takes_no_rows_at_all(device, size):
    rows = torch.zeros(0, 4, device=device, requires_grad=True)
    offsets = torch.zeros(3 * size + 1, dtype=torch.int64, device=device)
    out = ek.ops.fused_seqpool_cvm(
        rows, offsets, size, threshold_vec=[1, 2, 3], embedx_concate_size=2
    )
    out.sum().backward()
    assert out.shape == (size, 3, 8) and not out.any() and rows.grad.shape == (0, 4)


@pytest.mark.parametrize("size", [0, 2])
def test_a_bag_with_cvm_takes_no_ids_at_all(device, size):
    bag = ek.HashEmbeddingBag(["a"], 4, cvm=ek.CVM(embedx_concate_size=2), device=device)
    optimizer, batch = ek.optim.CTRAdagrad(bag), ek.SparseBatch.from_lists({"a": [[]] * size})
    out = bag(batch.to(device), clicks=torch.ones(size, device=device))
    out.sum().backward()
    optimizer.step()
    assert out.shape == (size, 1, 12) and not out.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embed_threshold_filter": True}, "embed_threshold_filter needs need_filter"),
        (
            {"embedx_concate_size": 2, "embed_thres_size": 1},
            "embedx_concate_size .* embed_thres_size",
        ),
        ({"show_filter": True}, "show_filter needs cvm_offset=3"),
        ({"cvm_offset": 3, "quant_ratio": 128}, "quant_ratio .* cvm_offset=3"),
        ({"cvm_offset": 3, "clk_filter": True}, "clk_filter .* cvm_offset=3"),
        ({"xbox_diff_thres_filter": True}, "xbox_diff_thres_filter .* threshold_vec"),
        ({"threshold_vec": [1, 2]}, "threshold_vec has 2 entries; expected 1"),
        ({"use_cvm": False, "embed_thres_size": 2}, "embed_thres_size is 2"),
        ({"quant_ratio": -1}, "quant_ratio"),
        ({"overflow": "keep"}, "overflow"),
        ({"threshold": float("nan")}, "threshold"),
        ({"cvm": torch.ones(1, 3)}, r"cvm has shape \(1, 3\); expected \(1, 2\)"),
        ({"grad_mask": torch.ones(2)}, "grad_mask has shape"),
    ],
)
def test_contradictions_and_wrong_shapes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        one_bag("cpu", **options)


@pytest.mark.parametrize(
    ("shape", "offsets", "size", "message"),
    [
        ((3, 2), [0, 3], 1, "rows has shape"),
        ((3, 4), [0, 1, 2, 3], 2, "offsets has shape"),
        ((3, 4), [0, 4], 1, "offsets run"),
    ],
)
def test_wrong_layouts_are_named(shape, offsets, size, message):
    with pytest.raises(ValueError, match=message):
        ek.ops.fused_seqpool_cvm(torch.ones(shape), torch.tensor(offsets), size)


@pytest.mark.parametrize("place", [0, 1, 63, 64, 65, 4999, 5000, 5001, 9999, 10_000])
@pytest.mark.parametrize("change", [-5, 5, 1 << 40])
def test_a_bad_offset_is_named_wherever_it_lies(place, change):
    """The CPU's kernel checks them itself, in chunks and on several threads."""
    offsets = torch.arange(10_001) * 2
    offsets[place] += change
    with pytest.raises(ValueError, match=r"offsets (must not decrease|run from)"):
        ek.ops.fused_seqpool_cvm(torch.ones(20_000, 3), offsets, 2500)


@pytest.mark.parametrize("offsets", [[0, 3, 7], [0, 5, 0]])
def test_bad_offsets_are_named_when_there_are_no_rows(offsets):
    with pytest.raises(ValueError, match=r"offsets (must not decrease|run from)"):
        ek.ops.fused_seqpool_cvm(torch.ones(0, 4), torch.tensor(offsets), 2)
