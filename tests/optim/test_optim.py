import copy
import random
import warnings

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SLOTS, KEYS = ["a", "b"], reference.vocabulary(24)
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
RULES = {
    "sgd": (ek.optim.SGD, torch.optim.SGD, {}),
    "adagrad": (ek.optim.Adagrad, torch.optim.Adagrad, {}),
    "adagrad-options": (
        ek.optim.Adagrad,
        torch.optim.Adagrad,
        {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 0.01},
    ),
    "rowwise": (
        ek.optim.RowwiseAdagrad,
        reference.RowwiseAdagrad,
        {"initial_accumulator_value": 0.1},
    ),
    "adam": (ek.optim.Adam, torch.optim.SparseAdam, {"betas": (0.8, 0.95), "eps": 1e-3}),
}


class Pair:
    """A bag and a dense reference, trained alike."""

    def __init__(self, device, rule, dim=4, weight_decay=0.0):
        ours, theirs, options = RULES[rule]
        self.bag = ek.HashEmbeddingBag(SLOTS, dim, seed=3, init=1, capacity=0, device=device)
        self.dense = reference.DenseBag(SLOTS, dim, KEYS, seed=3, init=1)
        self.ours = ours(self.bag, lr=0.1, weight_decay=weight_decay, **options)
        self.theirs = theirs(self.dense.parameters(), lr=0.1, **options)
        self.rng, self.weight_decay = random.Random(0), weight_decay

    def losses(self, size=5):
        batch = reference.random_batch(self.rng, SLOTS, size, KEYS, 3)
        target = torch.randn(size, 2, self.bag.dim)
        outputs = self.bag(batch.to(self.bag.device)).cpu(), self.dense(batch)
        return [(out - target).square().sum() / 8 for out in outputs]

    def backward(self):
        for loss in self.losses():
            loss.backward()

    def step(self):
        for table in self.dense.parameters():
            table.grad = table.grad.coalesce()
            table.grad.values().add_(table.detach()[table.grad.indices()[0]] * self.weight_decay)
        self.ours.step()
        self.theirs.step()
        self.theirs.zero_grad()

    def check(self):
        self.dense.assert_matches(self.bag, **TOLERANCE)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("dim", "weight_decay", "steps"), [(16, 0, 25), (5, 0.1, 6), (130, 0.1, 2)]
)
def test_rows_match_torch_under_a_scheduler(device, rule, dim, weight_decay, steps):
    pair = Pair(device, rule, dim, weight_decay)
    schedulers = [
        torch.optim.lr_scheduler.StepLR(each, 4, 0.7) for each in (pair.ours, pair.theirs)
    ]
    for _ in range(steps):
        pair.backward()
        pair.step()
        for scheduler in schedulers:
            scheduler.step()
    pair.check()


@pytest.mark.parametrize("rule", RULES)
def test_rows_match_torch_after_hundreds_of_steps(fast_device, rule):
    pair = Pair(fast_device, rule, 16)
    for _ in range(300):
        pair.backward()
        pair.step()
    pair.check()


@pytest.mark.parametrize("rule", ["adagrad", "adam"])
def test_accumulation_and_reuse_make_one_step_on_the_sum(device, rule):
    pair = Pair(device, rule)
    for passes in (2, 6, 1):
        for _ in range(passes):
            pair.backward()
        for first, second in zip(pair.losses(), pair.losses(2), strict=True):
            (first + second).backward()
        pair.step()
    pair.check()


def test_step_clears_and_zero_grad_discards(device):
    pair = Pair(device, "adam")
    pair.backward()
    pair.step()
    pair.ours.step()
    for discard in (pair.ours.zero_grad, pair.bag.zero_grad):
        pair.losses()[0].backward()
        discard()
    pair.backward()
    pair.step()
    pair.check()


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler(device, unscale):
    pair, scaler = Pair(device, "sgd"), torch.amp.GradScaler(device.type, init_scale=1024)
    for factor in (1, torch.inf, 1):
        ours, theirs = pair.losses()
        scaler.scale(ours.to(device) * factor).backward()
        if unscale:
            scaler.unscale_(pair.ours)
            ek.clip_grad_norm_(pair.bag, 1e9)
        scaler.step(pair.ours)
        scaler.update()
        if factor == 1:
            theirs.backward()
            pair.theirs.step()
            pair.theirs.zero_grad()
        pair.check()
    assert scaler.get_scale() == 512


def test_clipping_covers_dense_parameters_and_tables(device):
    pair, layer = Pair(device, "sgd"), torch.nn.Linear(1, 1, bias=False, device=device)
    for _ in range(2):
        layer.weight.grad = torch.full((1, 1), 3.0, device=device)
        pair.backward()
        pair.backward()
        norm = (9 + sum(t.grad.to_dense().square().sum() for t in pair.dense.parameters())).sqrt()
        assert_close(ek.clip_grad_norm_(torch.nn.ModuleList([pair.bag, layer]), 0.5).cpu(), norm)
        assert_close(layer.weight.grad.cpu().squeeze(), 3 * 0.5 / norm)
        for table in pair.dense.parameters():
            table.grad *= 0.5 / norm
        pair.step()
    pair.check()


def test_a_replaced_grad_is_followed(device):
    table, key = ek.HashEmbedding(1, init=0, device=device), torch.tensor([1], device=device)
    optimizer = ek.optim.SGD(table, lr=1)
    (handle,) = optimizer.param_groups[0]["params"]
    for change in (lambda grad: grad * 3, lambda grad: None):
        table(key).sum().backward()
        handle.grad = change(handle.grad)
        optimizer.step()
        assert table.get(key).item() == -3


@pytest.mark.parametrize("rule", ["sgd", "adagrad-options", "rowwise", "adam"])
@pytest.mark.parametrize("order", [1, -1])
def test_two_steps_save_load_one_step_is_three_steps(device, rule, order):
    pair, fresh = Pair(device, rule), Pair(device, rule)
    for step in range(3):
        if step == 2:
            for new, old in [(fresh.bag, pair.bag), (fresh.ours, pair.ours)][::order]:
                new.load_state_dict(old.state_dict())
            pair.bag, pair.ours = fresh.bag, fresh.ours
        pair.backward()
        pair.step()
    pair.check()


def test_a_reused_row_inherits_nothing(device):
    table, keys = ek.HashEmbedding(4, init=0, device=device), torch.arange(3, device=device)
    optimizer = ek.optim.Adagrad(table, lr=1)
    table(keys[:2]).sum().backward()
    optimizer.step()
    (table(keys[:2]).sum() * 100).backward()
    table.erase(keys[:1])
    (-table(keys[2:])).sum().backward()
    optimizer.step()
    assert_close(table.get(keys)[:, 0].tolist(), [0.0, -1 - 100 / 10001**0.5, 1.0], **TOLERANCE)


def test_gradients_piling_up_warn_and_stay_bounded(device):
    table, keys = ek.HashEmbedding(4, device=device), torch.arange(8, device=device)
    with warnings.catch_warnings(action="error"):
        (table(keys) + table(keys)).sum().backward()
    with pytest.warns(UserWarning, match=r"embkit\.optim\.Adagrad"):
        for _ in range(12):
            out = table(keys)
            assert table.num_keys() == 8  # on a GPU, this also brings the size bound up to date
            out.sum().backward()
    assert table._store.pending.groups[0].gradients._buffer.size < 40


def test_training_on_several_ranks_warns(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.warns(UserWarning, match="several ranks"):
        ek.HashEmbedding(4)(torch.arange(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: ek.optim.SGD(t.parameters()), TypeError, r"not model\.parameters"),
        (lambda t: ek.optim.SGD(torch.nn.Linear(1, 1)), ValueError, "holds no embkit table"),
        (
            lambda t: ek.optim.Adagrad(t, lr=-1),
            ValueError,
            "lr must be finite and at least 0, got -1",
        ),
        (lambda t: ek.optim.Adam(t, betas=(0.9, 1)), ValueError, "betas"),
    ],
    ids=["parameters", "no-table", "lr", "betas"],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ek.HashEmbedding(4))


@pytest.mark.parametrize(
    ("kind", "dim"), [(ek.optim.Adam, 4), (ek.optim.RowwiseAdagrad, 4), (ek.optim.Adagrad, 5)]
)
def test_the_state_of_another_rule_or_width_is_refused(kind, dim):
    optimizer = ek.optim.Adagrad(ek.HashEmbedding(4), lr=0.5)
    with pytest.raises((TypeError, ValueError), match=r"lacks|sum"):
        optimizer.load_state_dict(kind(ek.HashEmbedding(dim)).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_one_state_can_be_loaded_twice():
    saved = ek.optim.Adagrad(ek.HashEmbedding(4), lr=0.5).state_dict()
    optimizer = ek.optim.Adagrad(ek.HashEmbedding(4), lr=0.1)
    for _ in range(2):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_state_with_a_bad_option_is_refused_and_changes_nothing():
    optimizer = ek.optim.Adagrad(ek.HashEmbedding(4), lr=0.5)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    saved["param_groups"][0]["lr"] = "x"
    with pytest.raises(TypeError, match="lr must be a number"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_copy_of_a_loaded_optimiser_can_be_copied_again():
    optimizer = ek.optim.Adagrad(ek.HashEmbedding(4), lr=0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    assert copy.deepcopy(copy.deepcopy(optimizer)).param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("rule", RULES)
def test_the_rate_may_be_a_tensor_that_changes_in_place(rule):
    ours, _, options = RULES[rule]
    pair = Pair("cpu", rule)
    rate = torch.tensor(0.1)
    pair.ours = ours(pair.bag, lr=rate, **options)
    for value in (0.1, 0.03):
        rate.fill_(value)
        pair.theirs.param_groups[0]["lr"] = value
        pair.backward()
        pair.step()
    assert_close(*pair.losses(), **TOLERANCE)


@pytest.mark.parametrize("fused", [False, True])
def test_a_zero_gradient_moves_no_row_even_if_lr_over_eps_overflows(device, fused):
    table = ek.HashEmbedding(4, device=device)
    keys = torch.tensor([7], device=device)
    table.set(keys, torch.ones(1, 4, device=device))
    optimizer = ek.optim.RowwiseAdagrad(table, lr=1e3, eps=1e-36, fused=fused)
    table(keys).backward(torch.zeros(1, 4, device=device))
    optimizer.step()
    assert table.get(keys).tolist() == [[1.0] * 4]
