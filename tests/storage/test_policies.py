import copy
import pickle
import random

import pytest
import torch

import embkit as ek
from tests import reference, reference_policies
from tests.simulated import is_simulated

SLOTS = ["a", "b"]
DECAY = ek.ScoreDecay(decay=0.83, delete_after_days=3, keep_days=1, base_threshold=1.45)
POLICIES = {
    "exact": {"admit": ek.MinCount(3)},
    "lru": {"evict": ek.LRU(40)},
    "lfu": {"evict": ek.LFU(40)},
    "ttl": {"evict": ek.TTL(3)},
    "long-ttl": {"evict": ek.TTL(20)},
    "score": {"evict": DECAY},
    "exact-lru": {"admit": ek.MinCount(2), "evict": ek.LRU(25)},
}


def make(device, **policies):
    bag = ek.HashEmbeddingBag(SLOTS, 1, seed=7, device=device, **policies)
    return bag, ek.optim.Adagrad(bag, lr=0.5)


def contents(bag):
    return {
        (key, number): value
        for number, table in enumerate(map(bag.table, SLOTS))
        for key, value in zip(
            table.keys().tolist(), table.get(table.keys())[:, 0].tolist(), strict=True
        )
    }


def step_both(bag, optimizer, plain, rng, start, size=12):
    """Ids drift with `start`, and the two slots share keys, so that ties arise."""
    keys = [[start // 2 + int(60 * rng.random() ** 2) - 30 for _ in range(size)] for _ in SLOTS]
    clicks = [float(rng.random() < 0.3) for _ in range(size)]
    batch = ek.SparseBatch.from_lists(dict(zip(SLOTS, keys, strict=True))).to(bag.device)
    labels = {"clicks": torch.tensor(clicks, device=bag.device)} if len(bag.counters) > 1 else {}
    out = bag(batch, **labels)
    out.sum().backward()
    optimizer.step()
    read = plain.step([(k, s, c) for s in (0, 1) for k, c in zip(keys[s], clicks, strict=True)])
    assert out[..., 0].T.flatten().tolist() == pytest.approx(read, abs=1e-4)


def reopened(how, bag, optimizer, policies, folder):
    if how == "pickle":
        return pickle.loads(pickle.dumps((bag, optimizer)))
    fresh = make(bag.device, **policies)
    if how == "checkpoint":
        ek.save(folder, bag, optimizer)
        ek.load(folder, *fresh)
    elif how == "delta":
        ek.save_delta(folder, bag, optimizer)
        ek.load(folder, *fresh)
    else:
        fresh[0].load_state_dict(bag.state_dict())
        fresh[1].load_state_dict(optimizer.state_dict())
    return fresh


@pytest.mark.parametrize("name", POLICIES)
def test_a_long_run_follows_the_reference(device, name, tmp_path):
    """Values show too that a reused row starts with a new vector, state and counters."""
    policies, rng = POLICIES[name], random.Random(name)
    (bag, optimizer), plain = (
        make(device, **policies),
        reference_policies.Table(SLOTS, 7, 0.5, **policies),
    )
    slow = is_simulated(device)
    ways, every = ["checkpoint", "delta", "state_dict", "pickle"], 6 if slow else 150
    for step in range(4 * every + 2):
        step_both(bag, optimizer, plain, rng, step)
        assert bag.num_keys() == len(plain.rows)
        if name == "score" and step % 5 == 4:
            assert bag.shrink() == plain.shrink()
        if step % 11 == 10:
            bag.compact()
        if step % every == every - 1:
            bag, optimizer = reopened(ways[step // every], bag, optimizer, policies, tmp_path)
    expected = {name: row.value for name, row in plain.rows.items()}
    assert contents(bag) == pytest.approx(expected, abs=1e-4) and expected
    assert contents(ek.freeze(bag)) == contents(bag)


@pytest.mark.parametrize("size", [256, 1 << 16])
def test_a_sketch_follows_a_plain_one(device, size, tmp_path):
    table = ek.HashEmbedding(1, admit=ek.MinCount(4, sketch_bytes=size), device=device)
    rng, cells, admitted, seen = random.Random(size), [0] * (size // 4), set(), {}
    salt, vocabulary = reference.xxhash.xxh64_intdigest(b""), reference.vocabulary(300)

    def places(key):
        stream = reference.splitmix((key & reference.M64) ^ salt)
        mixed = [
            reference.splitmix((stream + j * 0x9E3779B97F4A7C15) & reference.M64) for j in range(4)
        ]
        return [j * (size // 16) + ((m >> 32) * (size // 16) >> 32) for j, m in enumerate(mixed)]

    for step in range(12):
        keys = [vocabulary[int(300 * rng.random() ** 3)] for _ in range(20)]
        table(torch.tensor(keys, device=device))
        waiting = [key for key in keys if key not in admitted]
        for key in waiting:
            seen[key] = seen.get(key, 0) + 1
            for place in places(key):
                cells[place] += 1
        admitted |= {key for key in waiting if min(cells[p] for p in places(key)) >= 4}
        assert set(table.keys().tolist()) == admitted
        if step == 5:
            ek.save(tmp_path, table)
            ek.load(tmp_path, table := copy.deepcopy(table))
    exact = {key for key, count in seen.items() if count >= 4}
    assert exact < admitted if size == 256 else exact == admitted


def test_a_sketch_does_not_load_as_exact_counts(device, tmp_path):
    table = ek.HashEmbedding(1, admit=ek.MinCount(4, sketch_bytes=256), device=device)
    table(torch.arange(3, device=device))
    ek.save(tmp_path, table)
    with pytest.raises(ValueError, match="counts in a sketch"):
        ek.load(tmp_path, ek.HashEmbedding(1, admit=ek.MinCount(4), device=device))


def test_only_training_lookups_count_or_evict(device):
    table = ek.HashEmbedding(2, admit=ek.MinCount(3), evict=ek.LRU(2), device=device)
    optimizer, keys = ek.optim.SGD(table), torch.arange(4, device=device)
    table.set(keys[:2], torch.ones(2, 2, device=device))
    for _ in range(3):
        assert not table.eval()(keys[2:]).any()
        table.train()(keys[2:], mask=keys[2:] < 0)
        optimizer.step()
    assert table.keys().tolist() == [0, 1]
    assert [bool(table(keys[3]).any()) for _ in range(3)] == [False, False, True]


def test_admitted_keys_are_swept_from_the_waiting_counts(fast_device):
    table = ek.HashEmbedding(1, admit=ek.MinCount(2), device=fast_device)
    optimizer, waiting = ek.optim.SGD(table), torch.tensor([-1], device=fast_device)
    table(waiting)
    for start in range(0, 200_000, 1000):
        table(torch.arange(start, start + 1000, device=fast_device).repeat(2)).sum().backward()
        optimizer.step()
    assert table.memory_report()["counters"] < 200_000 * 10 and table(waiting).any()


@pytest.mark.parametrize("evict", [ek.LRU(2), ek.LFU(2), ek.TTL(1)])
def test_a_row_that_awaits_its_gradient_stays(device, evict):
    bag = ek.HashEmbeddingBag(SLOTS, 1, init=0, evict=evict, device=device)
    first, second = (ek.optim.SGD(bag.table(slot), 1.0) for slot in SLOTS)
    keys = torch.arange(9, device=device)
    early = bag.table("a")(keys[:3])
    bag.table("b")(keys[:3]).sum().backward()
    for part in keys[3:].split(3):
        bag.table("a")(part).sum().backward()
        first.step()
    assert bag.table("a").contains(keys[:3]).all() and not bag.table("a").contains(keys[3:6]).any()
    assert bag.table("b").num_keys() == 3
    early.sum().backward()
    assert first.param_groups[0]["params"][0].grad.sum() == 3
    first.step(), second.step()
    assert isinstance(evict, ek.TTL) or bag.num_keys() <= 2
    assert set(contents(bag).values()) == {-1}


@pytest.mark.parametrize("evict", [ek.LFU(5), ek.ScoreDecay()])
def test_a_policy_of_counters_refuses_an_uncounted_step(evict):
    table, key = ek.HashEmbedding(1, init=0, counters=["click"], evict=evict), torch.tensor([1])
    optimizer = ek.optim.SGD(table)
    table(key).sum().backward()
    with pytest.raises(ValueError, match="no lookup in this step was counted"):
        optimizer.step()
    assert table.get(key).item() == 0


def test_a_skipped_step_still_evicts():
    table, scaler = ek.HashEmbedding(1, evict=ek.LRU(10)), torch.amp.GradScaler("cpu")
    optimizer = ek.optim.SGD(table)
    scaler.scale(table(torch.arange(100)).sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert table.num_keys() == 9 and table.get(table.keys()).isfinite().all()


def test_the_worked_example_of_scores(device):
    table, keys = ek.HashEmbedding(1, evict=ek.ScoreDecay(), device=device), [8] * 8 + [9] * 9
    optimizer = ek.optim.SGD(table)
    table(torch.tensor(keys, device=device), clicks=torch.zeros(17, device=device)).sum().backward()
    optimizer.step()
    assert table.shrink() == 1 and table.keys().tolist() == [9]
    assert table.counts(table.keys()).tolist() == [[pytest.approx(8.82), 0]]


def test_exports_follow_the_reference(fast_device, tmp_path, monkeypatch):
    (bag, optimizer), plain = (
        make(fast_device, evict=DECAY),
        reference_policies.Table(SLOTS, 7, 0.5, evict=DECAY),
    )
    rng, served, frozen, deletions = random.Random(0), {}, ek.freeze(bag), 0
    for day in range(12):
        for step in range(6):
            step_both(bag, optimizer, plain, rng, 12 * day + step)
        assert bag.shrink() == plain.shrink()
        delta = day % 8 > 0
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("embkit._checkpoint.folder.Writer.commit", lambda *_: 1 / 0)
            ek.export_by_score(tmp_path, bag, delta=delta)
        ek.export_by_score(tmp_path, bag, delta=delta)
        deletions += delta * len(served.keys() - plain.rows.keys())
        served = {name: v for name, v in served.items() if delta and name in plain.rows}
        served |= plain.export(delta)
        ek.load(tmp_path, frozen)
        assert contents(frozen) == pytest.approx(served, abs=1e-4)
    assert deletions and 0 < len(served) < len(plain.rows)


def test_delta_exports_continue_only_from_a_restored_table(fast_device, tmp_path):
    bag, optimizer = make(fast_device, evict=DECAY)
    plain = reference_policies.Table(SLOTS, 7, 0.5, evict=DECAY)
    rng = random.Random(0)
    for day in range(2):
        step_both(bag, optimizer, plain, rng, day)
        ek.export_by_score(tmp_path, bag, delta=day > 0)
    ek.save(tmp_path / "full", bag)
    restarted = make(fast_device, evict=DECAY)[0]
    with pytest.raises(ValueError, match="not the one that this module wrote last"):
        ek.export_by_score(tmp_path, restarted, delta=True)
    ek.load(tmp_path / "full", restarted)
    ek.export_by_score(tmp_path, restarted, delta=True)


def test_an_export_does_not_overwrite_a_full_checkpoint(fast_device, tmp_path):
    bag, _ = make(fast_device, evict=DECAY)
    ek.save(tmp_path / "full", bag)
    with pytest.raises(ValueError, match="full checkpoint"):
        ek.export_by_score(tmp_path / "full", bag)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ek.MinCount(0), "n must be"),
        (lambda: ek.LRU(2.5), "max_keys must be"),
        (lambda: ek.TTL(0), "steps must be"),
        (lambda: ek.ScoreDecay(decay=2), "decay must be"),
        (lambda: ek.HashEmbedding(1, admit=3), "admit must be"),
        (lambda: ek.HashEmbedding(1, evict=ek.LRU), "evict must be"),
        (lambda: ek.HashEmbedding(1, evict=ek.LRU(5)).shrink(), "ScoreDecay"),
        (lambda: ek.export_by_score("absent", ek.HashEmbedding(1)), "ScoreDecay"),
    ],
)
def test_a_bad_policy_is_named(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
