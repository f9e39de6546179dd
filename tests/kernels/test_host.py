"""Watch the host: no forgotten `device=`, no stall in a step, and few launches."""

import contextlib
import random

import pytest
import torch

import embkit as ek
from embkit._distributed.exchange import AllToAllShards
from tests import reference
from tests.simulated import is_simulated
from tests.simulated.streams import covers

CUDA = torch.device("cuda:0")


@contextlib.contextmanager
def watched(simulation):
    """Gives two lists, which the block's end fills with its stalls and its device operations."""
    simulation.stalls.clear()
    simulation.operations.clear()
    stalls, operations = [], []
    yield stalls, operations
    stalls += simulation.stalls
    operations += simulation.operations


def launches_in(operations):
    return [name for name in operations if name.endswith("_kernel")]


@pytest.mark.parametrize("ragged", [False, True])
def test_a_fused_step_is_at_most_ten_operations_and_no_stall(simulation, monkeypatch, ragged):
    monkeypatch.setattr("embkit_kernels.gpu.pooling.SPANS_FROM", 8)  # As in a large batch.
    monkeypatch.setattr("embkit_kernels.gpu.pooling.SPAN", 8)
    bags = [[1, 2, 3], [], [1]] if ragged else [1, 2, 1]
    batch = ek.SparseBatch.from_lists(dict.fromkeys("abc", bags)).to(CUDA)
    bag = ek.HashEmbeddingBag(batch.slots, 16, device=CUDA)
    optimizer, upstream = (
        ek.optim.RowwiseAdagrad(bag, fused=True),
        torch.ones(3, 3, 16, device=CUDA),
    )
    for _ in range(2):
        with watched(simulation) as (stalls, operations):
            optimizer.zero_grad()
            bag(batch).backward(upstream)
            optimizer.step()
    assert stalls == [] and len(operations) == 9 + ragged, operations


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
def test_a_step_never_stalls_and_launches_do_not_grow_with_slots(simulation, optimizer, sequence):
    for slots in (1, 9):
        _, step = make_step(slots, optimizer, CUDA, sequence)
        with watched(simulation) as (stalls, operations):
            step()
        assert stalls == []
        launches = launches_in(operations)
        assert len(launches) == (9 if not sequence else 22), launches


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


def test_a_step_with_counters_and_attention_never_stalls(simulation):
    step = make_counting_step(CUDA)
    with watched(simulation) as (stalls, _):
        step()
    assert stalls == []


@pytest.mark.parametrize("cvm", [None, ek.CVM()])
def test_a_frozen_lookup_is_one_launch_and_no_stall(simulation, cvm):
    batch = reference.random_batch(random.Random(0), ["a", "b"], 4, range(9)).to(CUDA)
    frozen = ek.freeze(ek.HashEmbeddingBag(["b", "a"], 4, cvm=cvm, device=CUDA), torch.int8)
    frozen(batch)
    with watched(simulation) as (stalls, launches):
        frozen(batch)
    assert stalls == [] and len(launches) == 1


@pytest.mark.parametrize("sketch", [None, 4096])
def test_admission_and_ageing_do_not_stall(simulation, sketch):
    policies = {"admit": ek.MinCount(2, sketch), "evict": ek.LRU(5000)}
    _, step = make_step(3, ek.optim.SGD, CUDA, sequence=True, **policies)
    step(), step()
    with watched(simulation) as (stalls, _):
        step()
    assert stalls == []


def test_a_sharded_step_stalls_once(simulation):
    counts = set()
    for slots in (1, 9):
        bag, step = make_step(slots, ek.optim.SGD, CUDA)
        bag._store.shards = AllToAllShards(None, 0)
        step()
        with watched(simulation) as (stalls, launches):
            step()
        assert stalls == ["copy_"]
        counts.add(len(launches))
    assert len(counts) == 1


def test_the_next_batch_is_copied_and_routed_without_waiting_for_this_one(simulation):
    data = ek.datasets.synthetic(12, num_slots=2, ids_per_slot=9)
    bag, plain = (ek.HashEmbeddingBag(data.slots, 2, seed=0, device=each) for each in (CUDA, "cpu"))
    bag._store.shards = AllToAllShards(None, 0)
    first, second, third = (batch.sparse for batch in data.batches(4, device=CUDA))
    main = torch.cuda.current_stream()

    def waits_for_the_lookup(coming):
        bag(first)
        bag.prefetch(coming)
        waited = covers(simulation.host_clock, {main: main.clock[main]})
        torch.testing.assert_close(bag(coming).cpu(), plain(coming.to("cpu")))
        return waited

    waits_for_the_lookup(first)  # A first lookup copies its plans.
    assert not waits_for_the_lookup(second)
    third.keys.add_(1)  # Now it is ready only when the current stream has got this far.
    assert waits_for_the_lookup(third)


def test_each_lookup_has_a_leaf_of_its_own_on_its_device(gpu):
    """Only then does `backward()` end by waiting for the stream that the lookup ran on."""
    bag, batch = ek.HashEmbeddingBag(["a"], 2, device=gpu), ek.SparseBatch.from_lists({"a": [1]})
    one, other = (bag(batch.to(gpu)).grad_fn.next_functions[0][0].variable for _ in range(2))
    assert one is not other and one.device == gpu


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_backward_waits_for_a_lookup_on_a_side_stream_cuda():
    table, keys = ek.HashEmbedding(4, init=0, device=CUDA), torch.arange(64, device=CUDA)
    optimizer, side = ek.optim.SGD(table, 1.0), torch.cuda.Stream()
    for steps in (1, 2):  # Compiling hides any race in the first.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = table(keys)
            out.register_hook(lambda _: torch.cuda._sleep(200_000_000))
            loss = (out * steps).sum()
        loss.backward()
        optimizer.step()
    assert table.get(keys).eq(-3).all()


def test_the_watcher_sees_stalls(simulation):
    bag, _ = make_step(2, ek.optim.SGD, CUDA)
    for stalling in (
        bag.num_keys,
        bag.table("s0").keys,
        lambda: bag.table("s0").erase(torch.arange(3, device=CUDA)),
    ):
        with watched(simulation) as (stalls, _):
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
    keys = torch.arange(
        3000 if device.type == "cuda" and not is_simulated(device) else 90, device=device
    )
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
