"""`lazy=False` against torch's dense optimisers, and `combine` against its parts."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

import embkit as ek
from tests.training.helpers import assert_same_state, batch_of, small_model


@pytest.mark.parametrize(
    ("rule", "settings"),
    [("Adam", {"eps": 1e-3, "betas": (0.8, 0.9)}), ("Adam", {}), ("SGD", {})],
)
def test_every_row_moves_as_in_torch(rule, settings, device, monkeypatch):
    monkeypatch.setattr("embkit.optim._dense._VALUES_AT_ONCE", 4 * 9)
    weight = torch.randn(20, 4, requires_grad=True)
    keys = torch.arange(20, device=device)
    bag = ek.HashEmbeddingBag(["fixed", "ours", "other"], 4, device=device)
    for slot in bag.slots:
        bag.table(slot).set(keys, weight.to(device))
    first = weight.detach().clone()
    bag.table("fixed").requires_grad_(False)
    own = torch.nn.ModuleList([bag.table("fixed"), bag.table("ours")])
    ours = getattr(ek.optim, rule)(own, 0.05, weight_decay=0.1, lazy=False, fused=True, **settings)
    theirs = getattr(torch.optim, rule)([weight], 0.05, weight_decay=0.1, **settings)
    for _ in range(4):
        chosen = torch.randint(12, (5,))
        upstream = torch.randn(5, 4)
        bag.table("ours")(chosen.to(device)).backward(upstream.to(device))
        weight[chosen].backward(upstream)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert_close(bag.table("ours").get(keys).cpu(), weight)
    assert_close([bag.table(slot).get(keys).cpu() for slot in ("fixed", "other")], [first] * 2)


def test_deltas_hold_every_row_and_ages_go_by_lookups(tmp_path):
    table = ek.HashEmbedding(4, evict=ek.TTL(3))
    table.set(torch.arange(5), torch.ones(5, 4))
    table, optimizer = copy.deepcopy((table, ek.optim.SGD(table, 0.5, weight_decay=1, lazy=False)))
    optimizer.load_state_dict(ek.optim.SGD(table, 0.5, weight_decay=1).state_dict())
    ek.save(tmp_path, table)
    for step in range(3):
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
        if step == 0:
            ek.save_delta(tmp_path, table)
    ek.load(tmp_path, loaded := ek.HashEmbedding(4, evict=ek.TTL(3)))
    assert loaded.get(torch.arange(5))[:, 0].tolist() == [0, 0.5, 0.5, 0.5, 0.5]
    assert table.keys().tolist() == [0]


def test_what_cannot_move_every_row_is_refused():
    table = ek.HashEmbedding(4)
    with pytest.raises(ValueError, match="not capturable"):
        ek.optim.Adam(table, lazy=False, capturable=True)
    optimizer = ek.optim.Adam(table, lazy=False)
    with pytest.raises(ValueError, match="tiered"):
        ek.tier(table)
    with pytest.raises(ValueError, match="tiered"):
        ek.optim.SGD(ek.tier(ek.HashEmbedding(4)), lazy=False)
    twin, optimizer = copy.deepcopy((table, optimizer))
    with pytest.raises(ValueError, match="tiered"):
        ek.tier(twin)


def parts_for(model):
    return [ek.optim.Adagrad(model, fused=True), torch.optim.Adam(model.parameters(), 0.01)]


def loss_of(model, seed):
    batch = batch_of(16, seed=seed)
    return binary_cross_entropy_with_logits(model(batch), batch.labels)


def train_by_hand(seeds, clip=0.05):
    """With the parts, clipping, and rates that halve at every step."""
    model = small_model()
    optimizers = parts_for(model)
    for seed in seeds:
        loss_of(model, seed).backward()
        ek.clip_grad_norm_(model, clip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] /= 2
    return model


@pytest.mark.parametrize("carried_by", ["state_dict", "pickle", "checkpoint"])
def test_a_combined_optimizer_is_scaled_clipped_scheduled_and_resumed(carried_by, tmp_path):
    def train(model, optimizer, seeds):
        scaler = torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for seed in seeds:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, seed or 1) * (1 if seed else torch.inf)).backward()
            scaler.unscale_(optimizer)
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, 0.05)
            scaler.step(optimizer)
            scaler.update()
            if seed:
                scheduler.step()

    model = small_model()
    optimizer = ek.optim.combine(*parts_for(model))
    train(model, optimizer, [1, 0, 2])  # Seed 0 overflows.
    resumed = small_model()
    again = ek.optim.combine(*parts_for(resumed))
    if carried_by == "state_dict":
        resumed.load_state_dict(model.state_dict())
        again.load_state_dict(optimizer.state_dict())
    elif carried_by == "pickle":
        resumed, again = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        ek.save(tmp_path, model, optimizer)
        ek.load(tmp_path, resumed, again)
    train(resumed, again, [3, 4])
    assert_same_state(resumed, train_by_hand([1, 2, 3, 4]))


def test_a_closure_runs_once_and_bad_parts_are_refused():
    model = small_model()
    parts = parts_for(model)
    calls = []
    combined = ek.optim.combine(*parts)
    assert combined.step(lambda: calls.append(loss_of(model, 1).backward()) or 7) == 7
    assert len(calls) == 1
    assert_same_state(model, train_by_hand([1], clip=1e9))

    wrong = copy.deepcopy(combined.state_dict())
    wrong["optimizers"][1]["param_groups"][0]["lr"] = 9
    del wrong["optimizers"][0]["modules"]
    with pytest.raises(ValueError, match="modules"):
        combined.load_state_dict(wrong)
    assert parts[1].param_groups[0]["lr"] == 0.01
    with pytest.raises(ValueError, match="stepped twice"):
        ek.optim.combine(combined, ek.optim.SGD(model.bag.table("b")))
    with pytest.raises(TypeError, match="one by one"):
        ek.optim.combine(parts)
