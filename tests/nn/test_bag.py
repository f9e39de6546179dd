import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import embkit as ek
from tests import reference

SLOTS = ["a", "b", "c"]
POOLING = {"b": "mean", "c": "sqrtn"}


def compare_with_dense(device, dim, size, max_ids, weighted, num_keys=30, shared=None, seed=0):
    rng, keys = random.Random(seed), reference.vocabulary(num_keys)
    options = {"seed": seed, "pooling": POOLING, "shared": shared or {"c": "a"}, "init": 1}
    bag = ek.HashEmbeddingBag(SLOTS, dim, capacity=0, device=device, **options)
    dense = reference.DenseBag(SLOTS, dim, keys, **options)
    optimizers = [ek.optim.SGD(bag, lr=0.1), torch.optim.SGD(dense.parameters(), lr=0.1)]
    batch = reference.random_batch(rng, ["c", "extra", "b", "a"], size, keys, max_ids, weighted)
    ours, upstream = copy.deepcopy(batch).to(device), torch.randn(size, 3, dim)
    for each in (batch, ours) if weighted else ():
        each.weights.requires_grad_()
    out, expected = bag(ours), dense(batch)
    tolerance = {"rtol": 1e-4, "atol": 1e-4}
    assert_close(out.cpu(), expected, **tolerance)
    with torch.no_grad():
        assert_close(bag(ours).cpu(), expected, **tolerance)
    out.backward(upstream.to(device))
    expected.backward(upstream)
    if weighted:
        assert_close(ours.weights.grad.cpu(), batch.weights.grad, **tolerance)
    for optimizer in optimizers:
        optimizer.step()
    dense.assert_matches(bag, **tolerance)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("dim", "size", "max_ids"), [(1, 37, 1), (5, 7, 6), (16, 33, 4), (16, 3, 150), (130, 5, 5)]
)
def test_pooling_and_gradients_match_embedding_bag(device, dim, size, max_ids, weighted):
    compare_with_dense(device, dim, size, max_ids, weighted)


@pytest.mark.parametrize("shared", [{"c": "a"}, {"b": "a", "c": "a"}])
@pytest.mark.parametrize(("size", "max_ids"), [(1501, 9), (3, 5000)])
def test_large_batches_match_embedding_bag(fast_device, size, max_ids, shared):
    compare_with_dense(fast_device, 16, size, max_ids, True, 3000, shared)


def test_results_do_not_depend_on_the_thread_count():
    batch = reference.random_batch(random.Random(0), SLOTS, 4001, reference.vocabulary(5000))
    before, states = torch.get_num_threads(), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        bag = ek.HashEmbeddingBag(SLOTS, 16, seed=0)
        optimizer = ek.optim.Adagrad(bag)
        bag(batch).square().sum().backward()
        optimizer.step()
        states.append(bag.state_dict())
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert_close(states[1:], states[:1] * 2, rtol=0, atol=0)


def test_eval_lookups_from_many_threads():
    keys, rng = reference.vocabulary(500), random.Random(0)
    bag, dense = ek.HashEmbeddingBag(SLOTS, 16, seed=0), reference.DenseBag(SLOTS, 16, keys, 0)
    batches = [reference.random_batch(rng, SLOTS, 2000, keys) for _ in range(4)]
    for batch in batches:
        bag(batch)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(bag.eval(), batches * 5)), [dense(b) for b in batches] * 5)


@pytest.mark.parametrize("pooling", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("cells", [([], []), ([[], []], [[], []]), ([[], []], [[1], []])])
def test_empty_bags_slots_and_batches(device, pooling, cells):
    bag = ek.HashEmbeddingBag(["a", "b"], 4, pooling=pooling, device=device)
    optimizer = ek.optim.Adam(bag)
    batch = ek.SparseBatch.from_lists({"a": cells[0], "b": cells[1]}).to(device)
    for training in (False, True):
        out = bag.train(training)(batch)
        vectors, mask = bag.sequence(batch, "a", 3)
        assert out.shape == (len(cells[0]), 2, 4) and vectors.shape == (len(cells[0]), 3, 4)
        assert not out[:, 0].any() and not out[1:].any() and not vectors.any() and not mask.any()
    (out.sum() + vectors.sum()).backward()
    optimizer.step()
    assert bag.num_keys() == len(batch.keys)


def test_slots_are_separate_unless_shared_and_unknown_keys_count_in_a_mean(device):
    bag = ek.HashEmbeddingBag(SLOTS, 1, pooling="mean", shared={"c": "a"}, device=device).eval()
    bag.table("c").set(torch.tensor([1], device=device), torch.tensor([[6.0]], device=device))
    batch = ek.SparseBatch.from_lists({"a": [[1]], "b": [[1]], "c": [[1, 2, 3]]}).to(device)
    assert_close(bag(batch).flatten().tolist(), [6.0, 0.0, 2.0])
    assert [bag.table(slot).num_keys() for slot in SLOTS] == [1, 0, 1]


def test_a_slots_table_follows_the_bags_mode():
    bag = ek.HashEmbeddingBag(SLOTS, 1, shared={"c": "a"}).eval()
    assert not bag.table("a").training and bag.train().table("a").training


def test_sequence_keeps_the_last_ids_in_order(device):
    bag = ek.HashEmbeddingBag(["item", "seen"], 1, shared={"seen": "item"}, device=device)
    keys = torch.arange(1, 6, device=device)
    bag.table("item").set(keys, keys[:, None].float())
    optimizer = ek.optim.SGD(bag, lr=1)
    batch = ek.SparseBatch.from_lists({"item": [1, 1, 1], "seen": [[9, 3, 2, 5], [], [5]]})
    vectors, mask = bag.sequence(batch.to(device), "seen", 3)
    assert vectors[..., 0].tolist() == [[3, 2, 5], [0, 0, 0], [5, 0, 0]]
    assert mask.tolist() == [[True] * 3, [False] * 3, [True, False, False]]
    vectors.sum().backward()
    optimizer.step()
    assert bag.table("item").get(keys)[:, 0].tolist() == [1, 1, 2, 4, 3] and bag.num_keys() == 5


def test_one_table_can_be_fixed_or_have_its_own_optimiser(device):
    bag = ek.HashEmbeddingBag(SLOTS, 1, init=0, device=device)
    batch = ek.SparseBatch.from_lists({slot: [[1, 1]] for slot in SLOTS}).to(device)
    bag.table("c").requires_grad_(False)
    bag(batch).sum().backward()
    optimizers = [ek.optim.SGD(bag.table("a"), lr=1), ek.optim.SGD(bag.table("b"), lr=10)]
    bag(batch).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [bag.table(slot).get(batch.keys[0]).item() for slot in SLOTS] == [-4, -40, 0]
    assert bag.num_keys() == 2


def test_asking_for_the_weights_gradient_leaves_the_table_alone(device):
    bag = ek.HashEmbeddingBag(["a"], 4, device=device)
    optimizer = ek.optim.SGD(bag, lr=1)
    batch = ek.SparseBatch.from_lists({"a": [[1, 2]]}).to(device)
    batch.weights = torch.ones(2, device=device, requires_grad=True)
    for training in (True, False):
        (gradient,) = torch.autograd.grad(bag.train(training)(batch).sum(), batch.weights)
        optimizer.step()
        assert_close(gradient, bag.table("a").get(batch.keys).sum(1))


def test_the_weights_gradient_needs_the_rows_unchanged(device):
    bag = ek.HashEmbeddingBag(["a"], 4, device=device).eval()
    batch = ek.SparseBatch.from_lists({"a": [[1, 2]]}).to(device)
    batch.weights = torch.ones(2, device=device, requires_grad=True)
    bag.table("a").set(batch.keys, torch.zeros(2, 4, device=device))
    out = bag(batch)
    bag.table("a").set(batch.keys, torch.ones(2, 4, device=device))
    with pytest.raises(RuntimeError, match="as they were at the lookup"):
        out.sum().backward()


def test_an_output_is_never_overwritten_and_may_be_changed_in_place(device):
    bag = ek.HashEmbeddingBag(["a"], 4, device=device)
    first = bag(ek.SparseBatch.from_lists({"a": [1]}).to(device))
    kept = first.clone()
    bag(ek.SparseBatch.from_lists({"a": [2]}).to(device)).relu_().sum().backward()
    assert torch.equal(first, kept)


def test_offsets_that_dodged_validation_stay_in_bounds(device):
    bag, rng = ek.HashEmbeddingBag(SLOTS, 4, shared={"c": "a"}, device=device), random.Random(0)
    optimizer = ek.optim.SGD(bag)
    good = reference.random_batch(rng, SLOTS, 3, range(9), weighted=True).to(device)
    values = [-(2**63), -(2**40), -1, 0, 1, 5, 11, len(good.keys), 10**6, 2**63 - 1]
    for _ in range(10):
        offsets = torch.tensor(rng.choices(values, k=10), device=device)
        parts = [good.keys, offsets, good.weights.clone().requires_grad_()]
        out = bag(pytree.tree_unflatten(parts, pytree.tree_structure(good)))
        out.sum().backward()
        optimizer.step()
        assert out.abs().max() < 1e4 and set(bag.table("a").keys().tolist()) <= set(range(9))


def test_a_parent_state_dict_restores_tables(device):
    model, fresh = (ek.models.DCNv2(SLOTS, 4, shared={"c": "a"}, device=device) for _ in range(2))
    batch = ek.Batch(reference.random_batch(random.Random(0), SLOTS, 4, range(9))).to(device)
    expected = model(batch)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.eval()(batch), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "max"}, "pooling must be one of"),
        ({"pooling": {"z": "sum"}}, "slot in pooling .* got 'z'"),
        ({"shared": {"a": "z"}}, "name in shared .* got 'z'"),
        ({"shared": {"a": "b", "b": "a"}}, "circle"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ek.HashEmbeddingBag(SLOTS, 4, **options)


def test_a_batch_that_lacks_slots_inserts_nothing():
    bag = ek.HashEmbeddingBag(SLOTS, 4)
    with pytest.raises(ValueError, match=r"lacks the slots \['b', 'c'\]"):
        bag(ek.SparseBatch.from_lists({"a": [1]}))
    assert bag.num_keys() == 0


def test_a_dict_is_not_a_batch():
    bag = ek.HashEmbeddingBag(SLOTS, 4)
    with pytest.raises(TypeError, match="batch must be a SparseBatch, got dict"):
        bag({"a": [1]})
    assert bag.num_keys() == 0


def test_deterministic_runs_do_not_depend_on_row_numbers_or_timing(device, monkeypatch):
    """On a GPU, inserts race for rows, and the table's size reaches the host sooner or later."""
    keys, results = reference.vocabulary(40), []
    batch = reference.random_batch(random.Random(0), ["a", "b"], 60, keys, 6).to(device)
    upstream = torch.randn(60, 2, 5).to(device)
    torch.use_deterministic_algorithms(True)
    for order in (keys, keys[::-1]):
        monkeypatch.setattr("embkit._storage.size.Reading.arrived", lambda _: not results)
        bag = ek.HashEmbeddingBag(["a", "b"], 5, seed=0, device=device)
        optimizer = ek.optim.Adagrad(bag)
        for slot in ("a", "b"):
            bag.table(slot)(torch.tensor(order, device=device))
        for _ in range(2):
            (bag(batch) + bag(batch)).backward(upstream)
            ek.clip_grad_norm_(bag, 1.0)
            optimizer.step()
        results.append(bag.state_dict())
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("weighted", [False, True])
def test_long_bags_among_short_ones(device, weighted):
    rng, keys = random.Random(0), reference.vocabulary(30)
    for lengths in ([0, 1] * 400 + [17, 16, 600, 0, 33], [65, 2, 3, 1100, 64] + [3] * 60):
        ids = torch.tensor(rng.choices(keys, k=sum(lengths)))
        offsets, weights = torch.tensor([0, *lengths]).cumsum(0), torch.rand(len(ids))
        batch = ek.SparseBatch(["a"], ids, offsets, weights if weighted else None)
        bag = ek.HashEmbeddingBag(["a"], 4, seed=0, pooling="sqrtn", device=device)
        expected = reference.DenseBag(["a"], 4, keys, 0, "sqrtn")(batch)
        assert_close(bag(batch.to(device)).cpu(), expected)
        assert_close(ek.freeze(bag)(batch.to(device)).cpu(), expected)


@pytest.mark.parametrize("dim", [16, 24, 48])
@pytest.mark.parametrize("missing", [0, 0.4, 1])
def test_a_large_one_hot_output_holds_every_row(dim, missing):
    """Rows that fill whole cache lines are written another way, once the output passes 2 MB."""
    rows, keys = torch.randn(2, 101, dim), torch.randint(101, (2, 20_001))
    rows[:, 100] = 0  # This key is absent.
    bag = ek.HashEmbeddingBag(["a", "b"], dim).eval()
    for slot, values in zip("ab", rows, strict=True):
        bag.table(slot).set(torch.arange(100), values[:100])
    has_id = torch.rand(20_001) >= missing
    starts = has_id.cumsum(0) - has_id.long()
    batch = ek.SparseBatch.from_tensors({"a": (keys[0, has_id], starts), "b": keys[1]})
    expected = torch.stack([rows[0, keys[0]] * has_id[:, None], rows[1, keys[1]]], 1)
    assert torch.equal(bag(batch), expected)
    assert torch.equal(ek.freeze(bag)(batch), expected)
