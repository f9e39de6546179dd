"""Optimisers in plain PyTorch: FTRL, and a user's own."""

import copy
import pickle
import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SLOTS = ["a", "b"]
KEYS = reference.vocabulary(24)


class Signum(ek.optim.RowOptimizer):
    row_state = {"momentum": None}  # noqa: RUF012

    def __init__(self, module, lr=1e-3, beta=0.9):
        super().__init__(module, lr=lr, beta=beta)

    def update(self, vectors, grad, state, settings):
        state["momentum"].lerp_(grad, 1 - settings["beta"])
        vectors -= settings["lr"] * state["momentum"].sign()


class Tally(ek.optim.RowOptimizer):
    """State i, of width i + 1, adds up (i + 1) times the step numbers that a key took part in."""

    def __init__(self, module, states=5):
        self.row_state = {f"s{i}": i + 1 for i in range(states)}
        self.calls = 0
        super().__init__(module, label="any value", shift=-1.0)

    def update(self, vectors, grad, state, settings):
        self.calls += 1
        for name, values in state.items():
            state[name] = values + values.shape[1] * settings["step"]
        vectors += settings["shift"]


def with_rule(rule):
    class Custom(ek.optim.RowOptimizer):
        row_state = {"s": 1}  # noqa: RUF012
        update = staticmethod(rule)

    return Custom


def take_step(table, optimizer, keys, factor=1.0):
    (table(torch.tensor(keys, device=table.device)) * factor).sum().backward()
    optimizer.step()


def rows_of(table):
    return dict(zip(table.keys().tolist(), table.get(table.keys())[:, 0].tolist(), strict=True))


@pytest.mark.parametrize("options", [{}, {"l1": 0.4, "l2": 0.3, "beta": 0.2}])
def test_ftrl_matches_the_paper(device, options):
    bag = ek.HashEmbeddingBag(SLOTS, 3, seed=3, init=1, device=device)
    dense = reference.DenseBag(SLOTS, 3, KEYS, seed=3, init=1)
    ours = ek.optim.FTRL(bag, 0.5, **options)
    theirs = reference.FTRL(dense.parameters(), 0.5, **options)
    rng = random.Random(0)
    for _ in range(12):
        batch = reference.random_batch(rng, SLOTS, 5, KEYS, 3)
        target = torch.randn(5, 2, 3)
        for out in (bag(batch.to(device)).cpu(), dense(batch)):
            ((out - target).square().sum() / 8).backward()
        ours.step()
        theirs.step()
        theirs.zero_grad()
    dense.assert_matches(bag, rtol=1e-4, atol=1e-5)
    assert (bag.state_dict()["a.vectors"] == 0).any() == bool(options)


def test_ftrl_with_no_beta_is_adagrad_and_survives_a_zero_gradient():
    table = ek.HashEmbedding(1, init=0)
    table.set(torch.tensor([1, 2]), torch.ones(2, 1))
    optimizer = ek.optim.FTRL(table, 0.5, beta=0)
    take_step(table, optimizer, [1], 3.0)
    take_step(table, optimizer, [1], 4.0)
    take_step(table, optimizer, [2], 0.0)
    assert rows_of(table) == pytest.approx({1: 1 - 0.5 - 0.5 * 4 / 5, 2: 1})


def test_signum_sums_repeats_and_follows_a_scheduler(device):
    table = ek.HashEmbedding(2, init=0, device=device)
    optimizer = Signum(table, lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    take_step(table, optimizer, [5, 5, -1])
    scheduler.step()
    take_step(table, optimizer, [5, -1], -1.5)  # Momentum: 0.18 - 0.15, and 0.09 - 0.15.
    assert rows_of(table) == {5: -1.5, -1: -0.5}


@pytest.mark.parametrize("states", [0, 1, 5])
@pytest.mark.parametrize("way", ["checkpoint", "state_dict", "pickle", "deepcopy"])
def test_any_number_of_states_travels_with_its_keys(device, states, way, tmp_path):
    def make():
        table = ek.HashEmbedding(2, init=0, admit=ek.MinCount(2), device=device)
        return table, Tally(table, states)

    table, optimizer = make()
    take_step(table, optimizer, [1, 1, 2, 3, 3])
    ek.save(tmp_path, table, optimizer)
    table.erase(torch.tensor([3], device=device))
    take_step(table, optimizer, [1, 2, 4, 4])  # One of the new keys reuses the erased row.
    if way == "checkpoint":
        ek.save_delta(tmp_path, table, optimizer)
        table, optimizer = make()
        ek.load(tmp_path, table, optimizer)
    elif way == "state_dict":
        saved = table.state_dict(), optimizer.state_dict()
        table, optimizer = make()
        optimizer.load_state_dict(saved[1])
        table.load_state_dict(saved[0])
    else:
        clone = copy.deepcopy if way == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))
        table, optimizer = clone((table, optimizer))
        assert optimizer.calls == 2
    take_step(table, optimizer, [1, 4])
    assert rows_of(table) == {1: -3, 2: -1, 4: -2}
    for i in range(states):
        saved = optimizer.state_dict()["modules"][0]["tables"][""][f"s{i}"]
        assert saved.tolist() == [[total * (i + 1)] * (i + 1) for total in (6, 2, 5)]


def _raises(vectors, grad, state, settings):
    vectors += 1
    grad.zero_()
    state["s"] += 1
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize(
    ("rule", "kind", "message"),
    [
        (_raises, ZeroDivisionError, r"(?s)planted.*Custom\.update\. No row has changed"),
        (lambda v, g, s, _: v - g, TypeError, "change vectors in place"),
        (lambda v, g, s, _: v.resize_(1, 2), ValueError, r"vectors has shape \(1, 2\)"),
        (lambda v, g, s, _: s.update(s=g), ValueError, r"state\['s'\] has shape \(2, 2\)"),
        (lambda v, g, s, _: s.update(t=g), ValueError, r"row_state declares \['s'\]"),
    ],
)
def test_a_failing_rule_changes_nothing(device, rule, kind, message):
    tables = [ek.HashEmbedding(2, init=0, counters=["show"], device=device) for _ in range(2)]
    rules = [lambda v, g, s, _: v.sub_(g), rule]  # The second table's call is the one that fails.
    optimizer = with_rule(lambda *arguments: rules.pop(0)(*arguments))(torch.nn.ModuleList(tables))
    keys = torch.tensor([1, 2], device=device)
    sum(table(keys).sum() for table in tables).backward()
    with pytest.raises(kind, match=message):
        optimizer.step()
    assert not any(table.get(keys).any() or table.counts(keys).any() for table in tables)
    rules += [lambda v, g, s, settings: v.sub_(g * settings["step"] + s["s"])] * 2
    optimizer.step()
    for table in tables:
        assert rows_of(table) == {1: -1, 2: -1} and (table.counts(keys) == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_rows_round_as_the_built_in_rules_do(device, dtype):
    results = []
    for kind in (ek.optim.SGD, with_rule(lambda v, g, s, _: v.sub_(g))):
        table = ek.HashEmbedding(5, dtype=dtype, device=device)
        keys = torch.arange(60, device=device)
        table.set(keys, torch.ones(60, 5, device=device))
        take_step(table, kind(table, lr=1.0), keys.tolist(), -torch.finfo(dtype).eps / 4)
        results.append(table.get(keys))
    assert torch.equal(*results) and 0.15 < (results[0] > 1).float().mean() < 0.35


def test_values_that_are_not_yet_earned_stay_zero(device):
    table = ek.HashEmbedding(3, init=0, rows=ek.CTRRows(embedx_threshold=5), device=device)
    optimizer = Tally(table)
    keys = torch.tensor([7], device=device)
    table(keys, clicks=torch.ones(1, device=device)).sum().backward()
    optimizer.step()
    assert table.get(keys).tolist() == [[-1, 0, 0]]


def test_a_grad_scaler_is_undone_before_the_rule(device):
    table = ek.HashEmbedding(1, init=0, device=device)
    optimizer = with_rule(lambda v, g, s, _: v.sub_(g))(table)
    scaler = torch.amp.GradScaler(device.type, 1024.0)
    for factor in (3.0, torch.inf):
        scaler.scale(table(torch.tensor([1], device=device)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert rows_of(table) == {1: -3}


def test_the_planner_knows_a_users_state():
    plan = ek.plan_memory(1000, 8, optimizer=Signum)
    assert_close(plan["optimizer"], plan["vectors"])
    assert ek.plan_memory(1000, 8, optimizer="FTRL")["optimizer"] == 2 * plan["vectors"]


@pytest.mark.parametrize(
    ("row_state", "settings", "message"),
    [
        ({"s": 0}, {}, r"row_state\['s'\] must be from 1"),
        ({"keys": 1}, {}, "row_state has 'keys'"),
        (["s"], {}, "row_state must be a dict"),
        ({}, {"step": 1}, "cannot be named 'step'"),
        ({}, {"lr": -1}, "lr must be"),
    ],
)
def test_a_bad_declaration_is_refused(row_state, settings, message):
    kind = with_rule(lambda *_: None)
    kind.row_state = row_state
    with pytest.raises((TypeError, ValueError), match=message):
        kind(ek.HashEmbedding(1), **settings)


def test_a_rule_must_be_given():
    with pytest.raises(TypeError, match="must define update"):
        ek.optim.RowOptimizer(ek.HashEmbedding(1), lr=1)


def test_lowering_ftrls_rate_keeps_what_was_learnt():
    table = ek.HashEmbedding(1, init=0)
    optimizer = ek.optim.FTRL(table, 0.5)
    take_step(table, optimizer, [1], -3.0)
    for lr in (0.05, 0.0):
        optimizer.param_groups[0]["lr"] = lr
        table, optimizer = copy.deepcopy((table, optimizer))
        take_step(table, optimizer, [1], 0.0)
        assert rows_of(table) == pytest.approx({1: 0.5 * 3 / 4})


def test_a_scaled_step_can_be_retried_after_a_failure():
    table = ek.HashEmbedding(1, init=0)
    rules = [_raises, lambda v, g, s, _: v.sub_(g)]
    optimizer = with_rule(lambda *arguments: rules.pop(0)(*arguments))(table)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(table(torch.tensor([1])).sum()).backward()
    with pytest.raises(ZeroDivisionError):
        scaler.step(optimizer)
    scaler.step(optimizer)
    assert rows_of(table) == {1: -1}
