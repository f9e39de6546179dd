import copy
import pickle
import random

import pytest
import torch

import embkit as ek


def small_and_old(rows):
    return rows.vectors.norm(dim=1) - 0.25 * rows.age + rows.counts[:, 0] / 8 + rows.keys % 2


def make(device, score=small_and_old, max_keys=10, **options):
    policy = ek.LowestScore(score, max_keys=max_keys)
    table = ek.HashEmbedding(1, init=0, evict=policy, device=device, **options)
    return table, ek.optim.SGD(table, 1.0)


def take_step(table, optimizer, keys):
    table(torch.tensor(keys, device=table.device)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("threshold", [1, 2])
def test_a_run_follows_a_dict(device, threshold, tmp_path):
    options = {"counters": ["show"], "admit": ek.MinCount(threshold)}
    table, optimizer = make(device, **options)
    ek.save(tmp_path, table, optimizer)
    rng = random.Random(threshold)
    shows, last, waiting = {}, {}, {}
    evictions = 0
    for step in range(1, 13):
        keys = [int(30 * rng.random() ** 1.5) - 9 for _ in range(8)]
        take_step(table, optimizer, keys)
        for key in set(keys):
            waiting[key] = waiting.get(key, 0) + keys.count(key)
            if key in shows or waiting[key] >= threshold:
                shows[key], last[key] = shows.get(key, 0) + keys.count(key), step
        if len(shows) > 10:
            scores = {k: n * 9 / 8 - 0.25 * (step - last[k]) + k % 2 for k, n in shows.items()}
            for key in sorted(scores, key=lambda k: (scores[k], k))[:-9]:
                del shows[key], waiting[key]
                evictions += 1
        assert table.keys().tolist() == sorted(shows)
        if step % 4 == 0:
            ek.save_delta(tmp_path, table, optimizer)
            table, optimizer = make(device, **options)
            ek.load(tmp_path, table, optimizer)
    assert evictions > 3
    table, optimizer = pickle.loads(pickle.dumps((table, optimizer)))
    assert table.get(table.keys()).view(-1).tolist() == [-shows[key] for key in sorted(shows)]


def test_rows_come_in_chunks_and_integer_scores_are_exact():
    sizes = []

    def score(rows):
        sizes.append(len(rows))
        return -rows.keys

    table = ek.HashEmbedding(4096, evict=ek.LowestScore(score, 1000))
    keys = [(1 << 62) + i for i in range(2500)]
    take_step(table, ek.optim.SGD(table), keys)
    assert table.keys().tolist() == keys[:900] and sizes == [1024, 1024, 452]


@pytest.mark.parametrize(
    ("score", "kind", "message"),
    [
        (lambda rows: 1 / 0, ZeroDivisionError, "score function. The step was taken"),
        (lambda rows: rows.vectors, ValueError, r"score has shape \(4, 1\); expected \(4,\)"),
        (lambda rows: 0.5, TypeError, "score must be a dense tensor"),
        (lambda rows: (rows.keys - 2.0).sqrt(), ValueError, "NaN for key 1"),
        (lambda rows: rows.counts[:, 0], AttributeError, "counters="),
    ],
)
def test_a_failing_score_leaves_the_table_usable(device, score, kind, message):
    scores = [score, lambda rows: rows.keys]
    table, optimizer = make(device, lambda rows: scores.pop(0)(rows), max_keys=2)
    with pytest.raises(kind, match=message):
        take_step(table, optimizer, [1, 2, 3, 4])
    assert table.get(table.keys()).view(-1).tolist() == [-1] * 4
    take_step(table, optimizer, [4])
    assert table.keys().tolist() == [3, 4] and table.get(table.keys()).tolist() == [[-1], [-2]]


def test_a_lambda_can_be_copied_but_not_pickled():
    table, _ = make("cpu", lambda rows: rows.keys, max_keys=1)
    twin = copy.deepcopy(table)
    take_step(twin, ek.optim.SGD(twin), [1, 2])
    assert twin.keys().tolist() == [2]
    with pytest.raises(pickle.PicklingError, match=r"evict= .* importable function"):
        pickle.dumps(table)


def test_the_score_must_be_a_function():
    with pytest.raises(TypeError, match="score must be a function"):
        ek.LowestScore(100, 100)


def test_other_tables_finish_their_step_when_a_score_fails():
    failing, _ = make("cpu", lambda rows: 1 / 0, max_keys=1)
    other = ek.HashEmbedding(2, rows=ek.CTRRows(embedx_threshold=1))
    optimizer = ek.optim.SGD(torch.nn.ModuleList([failing, other]))
    keys = torch.tensor([1, 2, 3])
    (failing(keys).sum() + other(keys, clicks=torch.ones(3)).sum()).backward()
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert other.state_dict()["has_vector"].all() and other.get(keys).all()


LARGE_SCORES = {
    "distinct": lambda keys: (keys * 7919 % 100_003).double(),
    "few values": lambda keys: keys * 7919 % 100_003 % 50,
    "mostly tied": lambda keys: (keys % 13 == 0) * keys,
    "infinite": lambda keys: torch.where(keys % 3 == 0, -torch.inf, torch.inf),
    # A sample of every tenth row sees only the lowest of these, or only the highest.
    "lowest in step": lambda keys: (keys % 10) * 100_000 + keys,
    "highest in step": lambda keys: (keys % 10) * -100_000 + keys,
}


@pytest.mark.parametrize("max_keys", [10, 20_000, 40_959])
@pytest.mark.parametrize("name", LARGE_SCORES)
def test_a_large_table_keeps_exactly_its_best_keys(fast_device, name, max_keys):
    score = LARGE_SCORES[name]
    policy = ek.LowestScore(lambda rows: score(rows.keys), max_keys)
    table = ek.HashEmbedding(1, evict=policy, device=fast_device)
    optimizer = ek.optim.SGD(table)
    keys = torch.arange(40_960, device=fast_device)
    table(keys).sum().backward()
    optimizer.step()
    ranked = sorted(zip(score(keys).tolist(), keys.tolist(), strict=True))
    best = ranked[-(max_keys - max_keys // 10) :]
    assert table.keys().tolist() == sorted(key for _, key in best)
