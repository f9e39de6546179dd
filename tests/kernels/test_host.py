"""Watch the host: no forgotten `device=`, no stall in a step, and few launches."""

import contextlib
import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import embkit as ek
from embkit._distributed.exchange import AllToAllShards
from tests import reference
from tests.kernels.tour import around_launches

READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "tensor",
}
WAITS = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "repeat_interleave", "isin")


@contextlib.contextmanager
def watched(monkeypatch):
    """Lists what would stall a GPU, and the launches. The interpreter's own work is left out."""
    stalls, launches, paused = [], [], []

    def unwatched(action):
        paused.append(True)
        try:
            return action()
        finally:
            paused.pop()

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if not paused and getattr(function, "__name__", "") in READS:
                stalls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):  # unlike the above, this one sees inside backward()
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.__name__
            masks = name.startswith("index.") and any(
                i is not None and i.dtype == torch.bool for i in args[1]
            )
            if not paused and (masks or any(wait in name for wait in WAITS)):
                stalls.append(name)
            return operator(*args, **(kwargs or {}))

    def launch(run, kernel, *_):
        launches.append(kernel.__name__)
        return unwatched(run)

    # A size that has arrived is read from host memory. test_hashmap.py covers one that has not.
    from embkit._storage.size import Reading

    wait = Reading.wait
    monkeypatch.setattr(Reading, "wait", lambda self: unwatched(lambda: wait(self)))
    with around_launches(launch), Functions(), Operators():
        yield stalls, launches


def make_step(slots, optimizer, device, sequence=False, **options):
    names = [f"s{slot}" for slot in range(slots)]
    with torch.device("cpu"):
        batch = reference.random_batch(random.Random(0), names, 4, range(50)).to(device)
    bag = ek.HashEmbeddingBag(names, 8, capacity=5000, device=device, **options)
    update = optimizer(bag)

    def step():
        update.zero_grad()
        loss = bag(batch).sum()
        if sequence:
            loss = loss + bag.sequence(batch, "s0", 3)[0].sum()
        loss.backward()
        ek.clip_grad_norm_(bag, 1.0)
        update.step()

    step()
    return bag, step


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("optimizer", [ek.optim.RowwiseAdagrad, ek.optim.Adam])
def test_a_step_never_stalls_and_launches_do_not_grow_with_slots(
    interpreter, monkeypatch, optimizer, sequence
):
    for slots in (1, 9):
        _, step = make_step(slots, optimizer, "cpu", sequence)
        with watched(monkeypatch) as (stalls, launches):
            step()
        assert stalls == []
        assert len(launches) == 8 if not sequence else len(launches) <= 16, launches


def make_counting_step(device):
    with torch.device("cpu"):
        batch = reference.random_batch(random.Random(0), ["movie", "history"], 4, range(9))
        batch = ek.Batch(batch, None, torch.ones(4)).to(device)
    cvm = ek.CVM(need_filter=True, embedx_concate_size=2)
    model = ek.models.DIN(
        batch.sparse.slots, 4, cvm=cvm, rows=ek.CTRRows(), capacity=5000, device=device
    )
    update = ek.optim.CTRAdagrad(model)

    def step():
        model(batch).sum().backward()
        update.step()

    step()
    return step


def test_a_step_with_counters_and_attention_never_stalls(interpreter, monkeypatch):
    step = make_counting_step("cpu")
    with watched(monkeypatch) as (stalls, _):
        step()
    assert stalls == []


@pytest.mark.parametrize("cvm", [None, ek.CVM()])
def test_a_frozen_lookup_is_one_launch_and_no_stall(interpreter, monkeypatch, cvm):
    batch = reference.random_batch(random.Random(0), ["a", "b"], 4, range(9))
    frozen = ek.freeze(ek.HashEmbeddingBag(["b", "a"], 4, cvm=cvm), torch.int8)
    frozen(batch)
    with watched(monkeypatch) as (stalls, launches):
        frozen(batch)
    assert stalls == [] and len(launches) == 1


@pytest.mark.parametrize("sketch", [None, 4096])
def test_admission_and_ageing_do_not_stall(interpreter, monkeypatch, sketch):
    policies = {"admit": ek.MinCount(2, sketch), "evict": ek.LRU(5000)}
    _, step = make_step(3, ek.optim.SGD, "cpu", sequence=True, **policies)
    step(), step()
    with watched(monkeypatch) as (stalls, _):
        step()
    assert stalls == []


def test_a_sharded_step_stalls_once(interpreter, monkeypatch):
    counts = set()
    for slots in (1, 9):
        bag, step = make_step(slots, ek.optim.SGD, "cpu")
        bag._store.shards = AllToAllShards(None, 0)
        step()
        with watched(monkeypatch) as (stalls, launches):
            step()
        assert stalls == ["tolist"]
        counts.add(len(launches))
    assert len(counts) == 1


def test_the_watcher_sees_stalls(interpreter, monkeypatch):
    bag, _ = make_step(2, ek.optim.SGD, "cpu")
    for stalling in (
        bag.num_keys,
        bag.table("s0").keys,
        lambda: bag.table("s0").erase(torch.arange(3)),
    ):
        with watched(monkeypatch) as (stalls, _):
            stalling()
        assert stalls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_never_synchronises_cuda():
    _, step = make_step(3, ek.optim.Adam, "cuda", sequence=True)
    counting_step = make_counting_step("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            step()
            counting_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_nothing_lands_on_the_default_device(device, tmp_path):
    keys = torch.arange(3000 if device.type == "cuda" else 90, device=device)
    with torch.device("meta"):
        bag, step = make_step(2, ek.optim.Adam, device, sequence=True)
        table = bag.table("s0")
        table(keys)
        table.set(keys, table.get(keys) + 1)
        table.erase(keys[::2])
        bag.load_state_dict(bag.state_dict())
        step()
        make_counting_step(device)
        rows = torch.ones(3, 4, device=device, requires_grad=True)
        ek.ops.cvm(rows).sum().backward()
        ek.save(tmp_path, bag)
        for each in (bag, frozen := ek.freeze(bag, torch.int8)):
            ek.load(tmp_path, each)
        assert frozen.table("s0")(keys[1::2]).min() > 0.9
        assert ek.StaticHashMap(keys).find(keys[3]) == 3
        for policies in (
            {"admit": ek.MinCount(2), "evict": ek.LFU(5)},
            {"admit": ek.MinCount(2, 64), "evict": ek.TTL(1)},
        ):
            make_step(2, ek.optim.SGD, device, **policies)[0].compact()
        ek.ShardedEmbedding(5, 2, device=device)(keys[:3]).sum().backward()
        with ek.stage(tiered := ek.tier(ek.HashEmbedding(2, device=device)), keys):
            tiered(keys)
        bag.half()
        assert bag.eval().table("s0")(keys[1::2]).min() > 0.9
