"""`fused=True` gives the rows of an unfused step, which test_optim.py holds to torch's."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from embkit_kernels import backend_for
from tests import reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SLOTS = ["a", "b", "c"]
KEYS = reference.vocabulary(30)
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
RULES = [ek.optim.SGD, ek.optim.Adagrad, ek.optim.RowwiseAdagrad, ek.optim.Adam]
TABLES = {
    "shared": {"shared": {"c": "a"}, "pooling": {"b": "mean", "c": "sqrtn"}},
    "bfloat16": {"dtype": torch.bfloat16},
    "lru": {"admit": ek.MinCount(2), "evict": ek.LRU(20)},
    "lfu": {"evict": ek.LFU(20)},
    "decay": {"evict": ek.ScoreDecay()},
    "positions": {"cvm": ek.CVM(embedx_concate_size=2, quant_ratio=0)},
    "earned": {"cvm": ek.CVM(quant_ratio=0), "rows": ek.CTRRows(embedx_threshold=2)},
}


@pytest.fixture
def fused_calls(device, monkeypatch):
    kernels, calls = backend_for(device), []
    original = kernels.reduce_and_update
    monkeypatch.setattr(kernels, "reduce_and_update", lambda *a: calls.append(1) or original(*a))
    return calls


def loss_of(bag, rng):
    weighted = not bag.counters and rng.random() < 0.3
    batch = reference.random_batch(rng, ["x", *SLOTS], 4, KEYS, 3, weighted).to(bag.device)
    labels = {"clicks": torch.ones(4, device=bag.device)} if len(bag.counters) > 1 else {}
    return (bag(batch, **labels) - rng.random()).square().sum() / 8


def run(bag, optimizer, seed, folder):
    """Every habit of a training loop, in a random order, between plain steps."""
    rng = random.Random(seed)
    parameters = optimizer.param_groups[0]["params"]
    scaler = torch.amp.GradScaler(bag.device.type, 64.0)
    habits = ["accumulate", "clip", "torch-clip", "scale", "unscale", "overflow", "discard"]
    habits += ["erase", "compact"]
    ek.save(folder, bag, optimizer)
    for habit in ["plain", *rng.sample(habits, len(habits)), "plain"]:
        scaled = habit in ("scale", "unscale", "overflow")
        loss = loss_of(bag, rng) * (torch.inf if habit == "overflow" else 1)
        (scaler.scale(loss) if scaled else loss).backward()
        if habit == "discard":
            optimizer.zero_grad()
        if habit in ("accumulate", "discard"):
            loss_of(bag, rng).backward()
        if habit == "unscale":
            scaler.unscale_(optimizer)
        if habit in ("clip", "unscale"):
            assert ek.clip_grad_norm_(bag, 0.1) > 0.1
        if habit == "torch-clip":
            assert torch.nn.utils.clip_grad_norm_(parameters, 0.1) > 0.1
        if habit == "erase":
            bag.table("a").erase(torch.tensor(KEYS[:2], device=bag.device))
        if habit == "compact":
            bag.compact()
        if scaled:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        if habit == "plain":
            ek.save_delta(folder, bag, optimizer)
    ek.load(folder, bag, optimizer)  # What follows is equal only if the deltas missed nothing.
    return bag.state_dict(), optimizer.state_dict()["modules"]


@pytest.mark.parametrize("table", TABLES)
def test_fused_equals_unfused_whatever_the_loop_does(device, table, fused_calls, tmp_path):
    seed = list(TABLES).index(table)
    slow = backend_for(device).__name__.endswith("gpu")
    for rule in [RULES[seed % 4]] if slow else RULES:
        results = []
        for fused in (False, True):
            fused_calls.clear()
            bag = ek.HashEmbeddingBag(SLOTS, 4, seed=1, init=0.5, device=device, **TABLES[table])
            results.append(run(bag, rule(bag, 0.1, weight_decay=0.01, fused=fused), seed, tmp_path))
            assert len(fused_calls) == (3 if fused and table != "earned" else 0)
        # A last bit of difference may tip the stochastic rounding of a 16-bit row.
        assert_close(
            *results, **({"rtol": 0.02, "atol": 0.01} if table == "bfloat16" else TOLERANCE)
        )


@pytest.mark.parametrize(
    ("sizes", "weighted"),
    [([9000], False), ([3000, 30_000, 10], False), ([3000] * 5, True), ([70_000], False)],
    ids=["one-table", "one-busy", "weighted", "large"],
)
def test_large_steps_match_dense_tables_at_any_thread_count(sizes, weighted):
    slots = [f"s{i}" for i in range(len(sizes))]
    lengths = torch.stack([torch.randint(500, (n,)).bincount(minlength=500) for n in sizes])
    keys = (torch.rand(sum(sizes)) ** 3 * 5000).long()
    offsets = torch.nn.functional.pad(lengths.view(-1).cumsum(0), (1, 0))
    weights = torch.rand(len(keys)) if weighted else None
    batch, upstream = ek.SparseBatch(slots, keys, offsets, weights), torch.rand(500, len(slots), 16)
    bags = torch.repeat_interleave(lengths.view(-1))
    per_id = upstream[bags % 500, bags // 500].double() * (weights[:, None] if weighted else 1)
    expected = torch.zeros(len(slots) * 5000, 16).double()
    expected.index_add_(0, bags // 500 * 5000 + keys, -per_id)

    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            bag = ek.HashEmbeddingBag(slots, 16, init=0)
            optimizer = ek.optim.SGD(bag, 1.0, fused=True)
            bag(batch).backward(upstream)
            optimizer.step()
            results.append(torch.cat([bag.table(slot).get(torch.arange(5000)) for slot in slots]))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    assert_close(results[0], expected.float(), **TOLERANCE)


@pytest.mark.parametrize("count", [8, 12_288, 12_290, 300_000])
@pytest.mark.parametrize("history", [[1, 1], [2, 0]])
def test_one_hot_and_longer_bags_meet_in_a_shared_table(count, history):
    """Long slots are cut into runs, and offsets are dropped if all bags have one id."""
    size = count // 2
    lengths = torch.tensor([1] * (count - 2) + history)
    keys = torch.arange(count).clamp(max=count - 2)
    keys[size] = 0
    batch = ek.SparseBatch(["a", "b"], keys, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    bag = ek.HashEmbeddingBag(["a", "b"], 2, init=0, shared={"b": "a"}, pooling="mean")
    optimizer, upstream = ek.optim.SGD(bag, 1.0, fused=True), torch.rand(size, 2, 2)
    bag(batch).backward(upstream)
    optimizer.step()

    bags = torch.repeat_interleave(lengths)
    per_id = upstream[bags % size, bags // size] / lengths[bags, None]
    expected = torch.zeros(count, 2).index_add_(0, keys, -per_id)
    assert_close(bag.table("a").get(torch.arange(count)), expected)


def one_key(device="cpu", **options):
    table = ek.HashEmbedding(2, init=0, device=device)
    return table, ek.optim.SGD(table, 1.0, **options), torch.tensor([7], device=device)


def test_a_masked_lookup_and_an_empty_one(device, fused_calls):
    table, optimizer, _ = one_key(device, fused=True)
    keys = torch.tensor([1, 2, 1], device=device)
    for some in (keys[:0], keys):
        table(some, some < 2).sum().backward()
        optimizer.step()
    assert table.get(keys[:2]).tolist() == [[-2, -2], [0, 0]] and len(fused_calls) == 2


@pytest.mark.parametrize("change", [lambda g: g.zero_(), lambda g: g.numpy().fill(0)])
def test_a_gradient_changed_before_the_step_raises(change):
    table, optimizer, key = one_key(fused=True)
    upstream = torch.ones(1, 2)
    table(key).backward(upstream)
    change(upstream)
    with pytest.raises(RuntimeError, match="changed in place"):
        optimizer.step()
    optimizer.zero_grad()
    table(key).sum().backward()
    optimizer.step()
    assert table.get(key).tolist() == [[-1, -1]]


def test_a_gradient_that_numpy_can_change_is_summed_at_once():
    table, optimizer, key = one_key(fused=True)
    upstream = torch.ones(1, 2)
    shared = upstream.numpy()
    table(key).backward(upstream)
    shared.fill(9)
    optimizer.step()
    assert table.get(key).tolist() == [[-1, -1]]


def test_dense_parameters_may_change_before_the_step():
    """One shares its gradient with the table, and the other holds the ids' weights."""
    bag = ek.HashEmbeddingBag(["a"], 2, init=0)
    optimizer = ek.optim.SGD(bag, 1.0, fused=True)
    bias = torch.zeros(1, 1, 2, requires_grad=True)
    weights = torch.tensor([3.0], requires_grad=True)
    batch = ek.SparseBatch(["a"], torch.tensor([7]), torch.tensor([0, 1]), weights)
    ((bag(batch) + bias) * 2).sum().backward()
    bias.grad.zero_()
    weights.detach().zero_()
    optimizer.step()
    assert bag.table("a").get(batch.keys).tolist() == [[-6, -6]]


@pytest.mark.parametrize("fused", [False, True])
def test_loading_leaves_the_flag_and_copies_keep_it(device, fused, fused_calls):
    table, optimizer, key = one_key(device, fused=fused)
    optimizer.load_state_dict(one_key(device, fused=not fused)[1].state_dict())
    for each, update in [(table, optimizer), copy.deepcopy((table, optimizer))]:
        each(key).sum().backward()
        update.step()
    assert len(fused_calls) == 2 * fused


def test_ctr_adagrad_accepts_the_flag():
    results = []
    for fused in (False, True):
        bag = ek.HashEmbeddingBag(SLOTS, 4, seed=0, counters=["click"])
        optimizer = ek.optim.CTRAdagrad(bag, fused=fused)
        loss_of(bag, random.Random(0)).backward()
        optimizer.step()
        results.append(bag.state_dict())
    assert_close(*results, rtol=0, atol=0)


def test_hooks_and_the_profiler_still_see_a_step():
    _, optimizer, _ = one_key(fused=True)
    seen = []
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
    optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    optimizer.step()
    assert seen == ["before", "after"]


def test_the_flag_is_checked():
    with pytest.raises(ValueError, match="fused must be one of"):
        one_key(fused="yes")


def test_a_dense_gradient_in_the_same_memory_may_be_unscaled_first():
    table, optimizer, key = one_key(fused=True)
    shift = torch.nn.Parameter(torch.zeros(1, 2))
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    scaler.scale(((table(key[None]) + shift.unsqueeze(0)) * 5).sum()).backward()
    scaler.step(torch.optim.SGD([shift], 1.0))
    scaler.step(optimizer)
    assert table.get(key).tolist() == [[-5, -5]]


def test_a_model_with_a_flattened_output_is_fused(device, fused_calls):
    bag = ek.HashEmbeddingBag(["a", "b"], 2, device=device)
    optimizer = ek.optim.SGD(bag, fused=True)
    batch = ek.SparseBatch.from_lists({"a": [1, 2], "b": [3, 4]}).to(device)
    torch.nn.Linear(4, 1, device=device)(bag(batch).flatten(1)).sum().backward()
    optimizer.step()
    assert fused_calls == [1]


@pytest.mark.parametrize("weights", [None, torch.ones(3)])
def test_offsets_may_be_reused_and_ids_past_the_last_get_nothing(weights):
    bag = ek.HashEmbeddingBag(["a"], 1)
    bag.table("a").set(torch.arange(3), torch.full((3, 1), 2.0))
    optimizer = ek.optim.SGD(bag, 1.0, weight_decay=0.5, fused=True)
    batch = ek.SparseBatch(["a"], torch.arange(3), torch.tensor([0, 1, 3]), weights)
    batch.offsets[-1] = 2
    bag(batch).backward(torch.tensor([[[1.0]], [[10.0]]]))
    batch.offsets.numpy()[:] = [0, 2, 3]
    optimizer.step()
    assert bag.table("a").get(batch.keys).view(-1).tolist() == [0, -9, 2]


def _no_memory(*_, **__):
    raise MemoryError


def test_an_erase_that_runs_out_of_memory_frees_no_row(monkeypatch):
    table, optimizer, key = one_key(fused=True)
    table(key).sum().backward()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("embkit._storage.sums.allocate", _no_memory)
        table.erase(key)
    table.set(key + 1, torch.zeros(1, 2))
    optimizer.step()
    assert table.get(table.keys()).tolist() == [[-1, -1], [0, 0]]


def test_a_step_that_runs_out_of_memory_counts_once(monkeypatch):
    table, key = ek.HashEmbedding(2, init=0, counters=["show"]), torch.tensor([7])
    optimizer = ek.optim.SGD(table, 1.0, fused=True)
    table(key).sum().backward()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("embkit_kernels.workspace.allocate", _no_memory)
        optimizer.step()
    optimizer.step()
    assert table.counts(key).item() == 1 and table.get(key).tolist() == [[-1, -1]]


def test_the_stand_in_parameter_acts_as_a_tensor(tmp_path):
    table, optimizer, key = one_key()
    (handle,) = optimizer.param_groups[0]["params"]
    table(key).sum().backward()
    assert handle.shape == (1, 2) and copy.deepcopy(handle).grad.tolist() == [[1, 1]]
    torch.save(optimizer.param_groups, tmp_path / "groups.pt")
    handle.grad = torch.full_like(handle, 3)
    optimizer.step()
    table(key).sum().backward()
    del handle.grad
    optimizer.step()
    assert table.get(key).tolist() == [[-3, -3]]
