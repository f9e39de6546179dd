import copy
import random
from collections import defaultdict

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference

BOTH = ("show", "click")


def test_a_batch_never_sees_its_own_labels_and_is_counted_once(device):
    bag = ek.HashEmbeddingBag(["a"], 4, cvm=ek.CVM(fix_ctr_to_click=True), device=device)
    optimizer, scaler = ek.optim.SGD(bag), torch.amp.GradScaler(device.type, init_scale=1024)
    batch = ek.SparseBatch.from_lists({"a": [[7, 7], [7]]}).to(device)
    clicks, key = torch.tensor([1.0, 0.0], device=device), batch.keys[0]
    out = bag(batch, clicks=clicks)
    optimizer.zero_grad()
    clicks.fill_(9)
    for _ in range(2):
        scaler.scale(out.sum()).backward(retain_graph=True)
    assert not out[..., :2].any() and not bag(batch)[..., :2].any()
    ek.clip_grad_norm_(bag, 0.1)
    scaler.step(optimizer)
    assert bag.table("a").counts(key).tolist() == [3, 2]
    assert_close(bag(batch)[1, 0, :2].exp().tolist(), [4.0, 3.0], rtol=1e-5, atol=0)


def test_neither_an_unlabelled_nor_a_discarded_lookup_is_counted(device):
    bag = ek.HashEmbeddingBag(["a"], 4, cvm=ek.CVM(fix_ctr_to_click=True), device=device)
    optimizer = ek.optim.SGD(bag)
    batch = ek.SparseBatch.from_lists({"a": [[7, 7], [7]]}).to(device)
    clicks = torch.tensor([1.0, 0.0], device=device)
    key = batch.keys[0]
    bag(batch, clicks=clicks).sum().backward()
    optimizer.step()
    bag(batch).sum().backward()  # no labels
    optimizer.step()
    bag(batch, clicks=clicks).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert bag.table("a").counts(key).tolist() == [3, 2]


def test_counters_follow_a_dict_whatever_the_pooling_and_weights(device):
    rng, keys, expected = (
        random.Random(0),
        reference.vocabulary(12),
        defaultdict(lambda: torch.zeros(3)),
    )
    options = {
        "pooling": "mean",
        "shared": {"b": "a"},
        "counters": ["conversion"],
        "device": device,
    }
    bag = ek.HashEmbeddingBag(["a", "b"], 4, **options)
    optimizer, table = ek.optim.SGD(bag), bag.table("a")
    for step in range(8):
        batch = reference.random_batch(rng, ["b", "x", "a"], 6, keys, weighted=True)
        events = torch.cat([torch.ones(6, 1), torch.randint(2, (6, 2))], 1)
        clicks, conversions = events.to(device).T[1:]
        bag(batch.to(device), clicks=clicks, conversions=conversions).sum().backward()
        for key, owner in zip(
            batch.keys.tolist(), torch.repeat_interleave(batch.offsets.diff()), strict=True
        ):
            expected[key] += events[owner % 6] * (owner // 6 != 1)
        if step == 4:
            table.erase(torch.tensor(keys[:1], device=device))
            del expected[keys[0]]
            bag.half()
        if step % 2:
            optimizer.step()
    for each in (table, copy.deepcopy(bag).table("b")):
        found = each.counts(torch.tensor(keys, device=device))
        assert found.tolist() == [expected[key].tolist() for key in keys]
    bag.reset_counts()
    assert not table.counts(table.keys()).any() and table.get(table.keys()).any()


def test_counters_are_exact_past_two_to_the_24(device):
    table, keys = (
        ek.HashEmbedding(4, counters=BOTH, device=device),
        torch.zeros(1, 1, dtype=torch.int64, device=device),
    )
    table(keys)
    table.load_state_dict(table.state_dict() | {"counts": torch.tensor([[2**40, 2**24]])})
    optimizer = ek.optim.SGD(table)
    table(keys.expand(1, 3), clicks=torch.ones(1, device=device)).sum().backward()
    optimizer.step()
    assert table.counts(keys).flatten().tolist() == [2**40 + 3, 2**24 + 3]


def test_counters_are_exact_past_two_to_the_24_within_one_step(fast_device):
    count = 2**24 + 3
    bag = ek.HashEmbeddingBag(["a"], 1, counters=["show"], device=fast_device)
    batch = ek.SparseBatch.from_tensors(
        {"a": torch.zeros(1, 1, dtype=torch.int64).expand(count, 1)}
    )
    optimizer = ek.optim.SGD(bag)
    bag(batch.to(fast_device)).sum().backward()
    optimizer.step()
    assert bag.table("a").counts(bag.table("a").keys()).tolist() == [[count]]


def test_the_worked_push_and_adagrad_step(device):
    table = ek.HashEmbedding(3, rows=ek.CTRRows(), device=device)
    optimizer, keys = ek.optim.CTRAdagrad(table), torch.tensor([5, 5], device=device)
    table.set(keys[:1], torch.tensor([[0.5, 0.1, 0.2]], device=device))
    state = optimizer.state_dict()
    state["modules"][0]["tables"][""]["g2sum"][0, 0] = 1
    optimizer.load_state_dict(state)
    out = table(keys, clicks=torch.tensor([1, 0], device=device))
    out.backward(torch.tensor([[0.1, 0.2, -0.1], [0.3, 0, 0.3]], device=device))
    assert_close(
        (-2 * optimizer.param_groups[0]["params"][0].grad.sum(0)).tolist(), [-0.8, -0.4, -0.4]
    )
    optimizer.step()
    assert table.counts(keys[0]).tolist() == [2, 1]
    assert_close(table.get(keys[0]).tolist(), [0.4827, 0.09, 0.19], rtol=0, atol=6e-5)
    assert_close(
        optimizer.state_dict()["modules"][0]["tables"][""]["g2sum"][0].tolist(), [1.16, 0.04]
    )


@pytest.mark.parametrize(("share", "each"), [(1, 8), (2, 8), (3, 0), (1, 129)])
def test_ctr_rows_and_adagrad_match_a_plain_loop(device, share, each):
    rng, dim, size = random.Random(0), share * (1 + each), 6
    layout = ek.CTRRows(share=share, embedx_threshold=4)
    bag = ek.HashEmbeddingBag(
        ["a"], dim, seed=0, init=0.2, rows=layout, cvm=ek.CVM(), device=device
    )
    optimizer = ek.optim.CTRAdagrad(bag, lr=0.1, bound=0.3, embedx_lr=0.02, embedx_initial_g2sum=1)
    first = torch.stack([reference.first_row(0, "a", key, dim, 0.2) for key in range(8)])
    rows = torch.cat([first[:, :share], torch.zeros(8, dim - share)], 1)
    sums, counts, earned = torch.zeros(8, 2 * share), torch.zeros(8, 2), set()
    parts = [(slice(j, j + 1), 0.1, 3) for j in range(share)]
    parts += [(slice(share + j * each, share + (j + 1) * each), 0.02, 1) for j in range(share)]
    for step in range(7):
        batch = reference.random_batch(rng, ["a"], size, range(8), 3)
        clicks, mask, upstream = (
            torch.randint(2, (size,)),
            torch.rand(size) < 0.8,
            torch.randn(size, 1, 2 + dim),
        )
        out = bag(batch.to(device), clicks=clicks.to(device), grad_mask=mask.to(device))
        samples = torch.repeat_interleave(batch.offsets.diff())
        pooled = torch.zeros(size, dim).index_add(0, samples, rows[batch.keys])
        assert_close(out[:, 0, 2:].cpu(), pooled, rtol=1e-4, atol=1e-5)
        out.backward(upstream.to(device))
        optimizer.step()
        if step == 3:
            bag, optimizer = copy.deepcopy((bag, optimizer))
        for key in range(8):
            own = samples[(batch.keys == key) & mask[samples]]
            if not len(own):
                continue
            counts[key] += torch.tensor([len(own), clicks[own].sum()])
            for j, (part, lr, start) in enumerate(parts[: None if key in earned else share]):
                u = -size * upstream[own, 0, 2:].sum(0)[part] / len(own)
                rows[key, part] = (
                    rows[key, part] + lr * (start / (start + sums[key, j])).sqrt() * u
                ).clamp(-0.3, 0.3)
                sums[key, j] += u.square().mean().nan_to_num()
            if key not in earned and 0.1 * (counts[key, 0] - counts[key, 1]) + counts[key, 1] >= 4:
                earned.add(key)
                rows[key, share:] = first[key, share:]
    keys = bag.table("a").keys()
    assert 0 < len(earned) < len(keys)
    assert_close(bag.table("a").get(keys).cpu(), rows[keys.cpu()], rtol=1e-4, atol=1e-5)


def test_an_unearned_vector_gets_no_gradient_from_any_optimiser(device):
    table = ek.HashEmbedding(3, rows=ek.CTRRows(embedx_threshold=2), device=device)
    optimizer, key = ek.optim.Adam(table, weight_decay=0.1), torch.tensor([1], device=device)
    for norm, has_vector in [(1, False), (1, True), (3**0.5, True)]:
        table(key, clicks=key).sum().backward()
        assert ek.clip_grad_norm_(table, 9).item() == pytest.approx(norm)
        optimizer.step()
        assert table.get(key)[0, 1:].any() == has_vector
    table.erase(key)
    assert not table(key + 1)[0, 1:].any()


ONE_ID = ek.SparseBatch.from_lists({"a": [1]})
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda bag: bag(ONE_ID, clicks=ONE),
            r"clicks were given, but the table's counters are \(\)",
        ),
        (lambda bag: bag.table("a").counts(ONE_ID.keys), "no counters"),
        (ek.optim.CTRAdagrad, "needs tables with counters"),
    ],
    ids=["clicks", "counts", "CTRAdagrad"],
)
def test_what_needs_counters_says_so(call, message):
    bag = ek.HashEmbeddingBag(["a"], 4)
    with pytest.raises(ValueError, match=message):
        call(bag)
    assert bag.num_keys() == 0


@pytest.mark.parametrize(
    ("batch", "labels", "message"),
    [
        (ONE_ID, {"clicks": ONE}, "conversions must be given too"),
        (ONE_ID, {"clicks": torch.ones(2), "conversions": ONE}, "clicks has shape"),
        (ek.SparseBatch(["a"], ONE_ID.keys, ONE_ID.offsets, ONE), {}, "weights"),
    ],
    ids=["no-conversions", "shape", "weights"],
)
def test_a_bad_counted_lookup_inserts_nothing(batch, labels, message):
    bag = ek.HashEmbeddingBag(["a"], 4, cvm=ek.CVM(cvm_offset=3))
    with pytest.raises(ValueError, match=message):
        bag(batch, **labels)
    assert bag.num_keys() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ek.HashEmbeddingBag(["a"], 4, cvm=ek.CVM(), pooling="mean"), "cvm needs pooling"),
        (lambda: ek.HashEmbedding(4, counters=["view"]), "counters .* got 'view'"),
        (lambda: ek.HashEmbedding(9, rows=ek.CTRRows(share=2)), "multiple of share=2"),
    ],
    ids=["pooling", "counters", "share"],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_ctr_adagrad_refuses_a_step_without_clicks():
    bag = ek.HashEmbeddingBag(["a"], 4, cvm=ek.CVM(cvm_offset=3))
    optimizer = ek.optim.CTRAdagrad(bag)
    bag(ONE_ID).sum().backward()
    with pytest.raises(ValueError, match="no lookup in this step was given clicks"):
        optimizer.step()


def test_ctr_adagrad_takes_the_same_step_however_a_batch_is_looked_up(device):
    keys, clicks = torch.arange(8, device=device).view(4, 2), torch.ones(4, device=device)
    for calls in ([[keys]], [keys.unbind(1)], [[keys[:2]], [keys[2:]]]):
        table = ek.HashEmbedding(2, init=0, counters=BOTH, device=device)
        optimizer = ek.optim.CTRAdagrad(table)
        for together in calls:
            (sum(table(part, clicks=clicks[: len(part)]).sum() for part in together) / 4).backward()
        optimizer.step()
        assert_close(table.get(keys).cpu(), torch.full((4, 2, 2), -0.05))


def test_a_sequence_counts_only_on_request(device):
    bag = ek.HashEmbeddingBag(["a"], 2, counters=["show"], device=device)
    optimizer, batch = ek.optim.SGD(bag), ek.SparseBatch.from_lists({"a": [7]}).to(device)
    for count, shows in [(False, 1), (True, 3)]:
        (bag(batch).sum() + bag.sequence(batch, "a", 2, count=count)[0].sum()).backward()
        optimizer.step()
        assert bag.table("a").counts(batch.keys).item() == shows
