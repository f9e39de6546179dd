"""Steps replayed by a CUDA graph, against the same steps taken eagerly on the CPU."""

import copy
import gc
import io
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embkit as ek
from embkit._distributed.exchange import AllToAllShards

SLOTS = ["a", "b"]
WARM_UP = 2


def batch_of(rng, vocabulary):
    """Always 12 ids in 8 bags, as a graph needs."""
    keys = torch.tensor(rng.choices(vocabulary, k=12))
    offsets = torch.tensor([0, *sorted(rng.choices(range(13), k=7)), 12])
    return ek.SparseBatch(SLOTS, keys, offsets)


def batches(count):
    """Each brings some new keys."""
    rng = random.Random(0)
    return [batch_of(rng, range(4 + 3 * number)) for number in range(count)]


def plain_loss(bag, batch):
    return (bag(batch) + 1).square().sum()


class Trainer:
    """Takes steps eagerly until `capture`, and by replays from then on."""

    def __init__(self, device, optimizer, loss=plain_loss, clip=None, make=None, **options):
        make = make or partial(ek.HashEmbeddingBag, SLOTS, 4, seed=0, capacity=0, **options)
        self.model = make(device=device)
        self.optimizer = optimizer(self.model, capturable=device != "cpu")
        self.batch = batches(1)[0].to(device)
        self.graph = None
        self._loss, self._clip = loss, clip

    def run(self):
        self.optimizer.zero_grad()
        loss = self._loss(self.model, self.batch)
        loss.backward()
        if self._clip:
            ek.clip_grad_norm_(self.model, self._clip)
        self.optimizer.step()
        self.loss = loss.detach()

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.run()

    def step(self, batch, eager=False):
        self.batch.keys.copy_(batch.keys)
        self.batch.offsets.copy_(batch.offsets)
        self.run() if eager or self.graph is None else self.graph.replay()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["modules"]


def tables(trainer):
    return [each for each in trainer.model.modules() if isinstance(each, ek.HashEmbeddingBag)]


def started(gpu, optimizer=ek.optim.Adam, reserved=100, **options):
    """A trainer whose step has been captured, and its twin on the CPU."""
    pair = Trainer(gpu, optimizer, **options), Trainer("cpu", optimizer, **options)
    for table in tables(pair[0]):
        table.reserve(reserved)
    step_both(pair, batches(WARM_UP))
    pair[0].capture()
    return pair


def step_both(pair, some):
    for batch in some:
        for trainer in pair:
            trainer.step(batch)


def assert_same(trainer, twin, **tolerances):
    assert_close(trainer.state(), twin.state(), check_device=False, **tolerances)


def counting_loss(bag, batch):
    clicks = torch.ones(4, device=bag.device)
    return (bag(batch, clicks=clicks) + 1).square().sum()


def two_lookups(bag, batch):
    return plain_loss(bag, batch) + bag.table("a")(batch.keys + 1).sum()


CASES = {
    "sgd": {"optimizer": partial(ek.optim.SGD, lr=0.01, fused=True)},
    "decay": {"optimizer": partial(ek.optim.Adagrad, lr_decay=0.5, fused=True), "pooling": "mean"},
    "adam": {"optimizer": partial(ek.optim.Adam, lr=0.1, fused=True)},
    "clipped": {"optimizer": ek.optim.RowwiseAdagrad, "clip": 0.1},
    "two-lookups": {"optimizer": partial(ek.optim.Adam, fused=True), "loss": two_lookups},
    "counters": {
        "optimizer": partial(ek.optim.CTRAdagrad, embedx_lr=0.02),
        "loss": counting_loss,
        "rows": ek.CTRRows(embedx_threshold=2),
        "cvm": ek.CVM(),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_replays_equal_eager_steps_under_a_scheduler(gpu, case):
    trainer, twin = pair = started(gpu, **CASES[case])
    assert_same(*pair)  # The capture itself took no step.
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each.optimizer, 0.5) for each in pair]
    for batch in batches(WARM_UP + 3)[WARM_UP:]:
        step_both(pair, [batch])
        assert_close(trainer.loss.cpu(), twin.loss)
        for scheduler in schedulers:
            scheduler.optimizer._opt_called = True  # Or torch warns, having seen no step().
            scheduler.step()
    assert_same(*pair)
    assert trainer.state()[1][0]["steps"] == WARM_UP + 3


def test_stochastic_rounding_follows_the_replayed_step_count(gpu):
    optimizer = partial(ek.optim.SGD, lr=1e-5, fused=True)
    pair = started(gpu, optimizer, loss=lambda bag, batch: bag(batch).sum(), dtype=torch.bfloat16)
    step_both(pair, batches(3))
    assert_same(*pair, rtol=0, atol=0)


def test_a_learning_rate_tensor_may_be_changed_in_place(gpu):
    def optimizer(bag, **flags):
        return ek.optim.SGD(bag, torch.tensor(0.01, device=bag.device), **flags)

    pair = started(gpu, optimizer)
    for trainer in pair:
        trainer.optimizer.param_groups[0]["lr"].mul_(3)
    step_both(pair, batches(2))
    assert_same(*pair)


def test_a_capture_straight_after_loading_has_the_loaded_learning_rate(gpu):
    trainer, twin = pair = started(gpu, ek.optim.SGD)
    for each in pair:
        state = each.optimizer.state_dict()
        state["param_groups"][0]["lr"] = 0.5
        each.optimizer.load_state_dict(state)
    trainer.model.reserve(100)
    trainer.capture()
    step_both(pair, batches(1))
    assert_same(trainer, twin)


@pytest.mark.parametrize("name", ["betas", "lr"])
def test_a_setting_that_a_replay_cannot_follow_ends_the_graph(gpu, name):
    trainer, twin = pair = started(gpu)
    group = trainer.optimizer.param_groups[0]
    group.update(eps=group["eps"], initial_lr=1.0)  # Neither is a change.
    step_both(pair, batches(1))
    group[name] = (0.5, 0.9) if name == "betas" else torch.tensor(0.1, device=gpu)
    trainer.graph.replay()
    with pytest.raises(RuntimeError, match=f"^1 replayed step .* optimiser's {name} was replaced"):
        trainer.model.num_keys()
    assert_same(trainer, twin)


def test_a_graph_keeps_the_state_of_a_dropped_optimiser(gpu):
    trainer, twin = pair = started(gpu)
    columns = len(trainer.model._store.index.columns)
    del trainer.optimizer
    gc.collect()
    assert len(trainer.model._store.index.columns) == columns
    step_both(pair, batches(1))
    assert_close(trainer.model.state_dict(), twin.model.state_dict(), check_device=False)


def test_ids_after_the_last_bag_are_padding(gpu):
    trainer, twin = started(gpu, **CASES["adam"])
    short = ek.SparseBatch(SLOTS, torch.arange(50, 58), torch.arange(9))
    trainer.batch.keys.fill_(999)[:8] = short.keys.to(gpu)
    trainer.batch.offsets.copy_(short.offsets)
    trainer.graph.replay()
    twin.batch = short
    twin.run()
    assert_same(trainer, twin)


def test_a_small_eager_step_leaves_room_for_the_graphs_larger_one(gpu):
    trainer, _ = started(gpu, ek.optim.SGD)
    index = trainer.model._store.index
    trainer.model.table("a")(trainer.batch.keys[:1]).sum().backward()
    trainer.optimizer.step()
    reserved = index.room - 1
    trainer.model.reserve(reserved)
    assert index.room >= reserved + len(trainer.batch.keys)


def test_eager_steps_and_lookups_may_come_between_replays(gpu):
    trainer, twin = started(gpu)
    for number, batch in enumerate(batches(6)[2:]):
        trainer.step(batch, eager=number % 2 == 1)
        twin.step(batch)
        with torch.no_grad():
            assert_close(trainer.model(batch.to(gpu)).cpu(), twin.model(batch))
    assert_same(trainer, twin)


@pytest.mark.parametrize("case", ["adam", "two-lookups", "counters"])
def test_steps_beyond_the_reserved_room_change_nothing_and_are_reported(gpu, case):
    trainer, twin = started(gpu, reserved=24, **CASES[case])
    lost = 0
    for batch in batches(8)[WARM_UP:]:
        trainer.step(batch)
        if twin.model.num_keys() <= 24:
            twin.step(batch)
        else:
            lost += 1
    assert 1 < lost < 6
    with torch.no_grad():  # The dense part still gets the rows that exist.
        assert_close(trainer.loss.cpu(), twin._loss(twin.model, batch))
    with pytest.raises(
        RuntimeError, match=rf"^{lost} replayed steps .* Call reserve\(\) with more"
    ):
        trainer.model.num_keys()
    assert_same(trainer, twin)

    trainer.model.reserve(200)
    trainer.capture()
    step_both((trainer, twin), [batch])
    assert_same(trainer, twin)


EAGER_CALLS = {
    "lookup": lambda trainer, _: trainer.model.eval()(trainer.batch),
    "step": lambda trainer, _: trainer.optimizer.step(),
    "state_dict": lambda trainer, _: trainer.model.state_dict(),
    "save": lambda trainer, folder: ek.save(folder, trainer.model),
    "freeze": lambda trainer, _: ek.freeze(trainer.model),
    "reserve": lambda trainer, _: trainer.model.reserve(50),
}


def test_any_eager_call_reports_lost_steps_once(gpu, tmp_path):
    trainer, _ = started(gpu, ek.optim.SGD, reserved=1)
    for call in EAGER_CALLS.values():
        trainer.graph.replay()
        with pytest.raises(RuntimeError, match=r"^1 replayed step of"):
            call(trainer, tmp_path)
        call(trainer, tmp_path)


CHANGES = {
    "grow": lambda trainer: trainer.model.reserve(40_000),
    "erase": lambda trainer: trainer.model.table("a").erase(trainer.batch.keys),
    "compact": lambda trainer: trainer.model.compact(),
    "load": lambda trainer: trainer.model.load_state_dict(trainer.model.state_dict()),
    "load-optimizer": lambda t: t.optimizer.load_state_dict(t.optimizer.state_dict()),
    "cast": lambda trainer: trainer.model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_that_the_table_has_outlived_touches_nothing(gpu, change):
    case = CASES["counters" if change == "compact" else "adam"]
    pair = started(gpu, **case)
    trainer = pair[0]
    old = trainer.graph
    for each in pair:
        CHANGES[change](each)
    old.replay()
    with pytest.raises(RuntimeError, match=r"^1 replayed step .* after the capture.* reserve"):
        trainer.model.num_keys()
    assert_same(*pair, rtol=1e-4, atol=1e-5)

    # A new capture works, and does not bring the old graph back to life.
    trainer.graph = None
    step_both(pair, batches(1))
    trainer.capture()
    step_both(pair, batches(4)[3:])
    old.replay()
    with pytest.raises(RuntimeError, match=r"^1 replayed step "):
        trainer.model.num_keys()
    assert_same(*pair, rtol=1e-4, atol=1e-5)


def test_the_tables_of_one_optimiser_stop_together(gpu):
    def make(device):
        return nn.ModuleList(ek.HashEmbeddingBag(SLOTS, d, seed=0, device=device) for d in (2, 4))

    def loss(model, batch):
        return sum(plain_loss(bag, batch) for bag in model)

    trainer, twin = pair = [Trainer(each, ek.optim.SGD, loss, make=make) for each in (gpu, "cpu")]
    step_both(pair, batches(WARM_UP))
    trainer.model[0].reserve(100)
    trainer.model[1].reserve(twin.model[1].num_keys())
    trainer.capture()
    step_both(pair, batches(5)[4:])
    trainer.step(batches(9)[8])
    with pytest.raises(RuntimeError, match=r"^1 replayed step "):
        trainer.model[1].num_keys()
    assert_same(trainer, twin)


def test_two_optimisers_may_share_a_bag(gpu):
    class Both:
        def __init__(self, bag, **flags):
            self.parts = [
                ek.optim.SGD(bag.table("a"), **flags),
                ek.optim.Adam(bag.table("b"), **flags),
            ]
            self.zero_grad = lambda: [part.zero_grad() for part in self.parts]
            self.step = lambda: [part.step() for part in self.parts]
            self.state_dict = self.parts[1].state_dict

    pair = started(gpu, partial(Both, fused=True))
    step_both(pair, batches(4)[2:])
    assert_same(*pair)


@pytest.mark.parametrize("saved_before_capture", [False, True])
def test_a_delta_holds_what_replays_changed(gpu, tmp_path, saved_before_capture):
    trainer, _ = started(gpu)
    ek.save(tmp_path, trainer.model, trainer.optimizer)
    if saved_before_capture:
        trainer.capture()
    for batch in batches(5)[3:]:
        trainer.step(batch)
        ek.save_delta(tmp_path, trainer.model, trainer.optimizer)
    loaded = Trainer("cpu", ek.optim.Adam)
    ek.load(tmp_path, loaded.model, loaded.optimizer)
    assert_same(trainer, loaded, rtol=0, atol=0)


def _sharded(trainer):
    trainer.model._store.shards = AllToAllShards(None, 0)


REFUSALS = {
    "capturable=True": ({"optimizer": lambda bag, **_: ek.optim.SGD(bag)}, None),
    "a built-in optimiser": ({"optimizer": lambda bag, **_: ek.optim.FTRL(bag)}, None),
    "eviction": ({"evict": ek.LFU(50)}, None),
    "admission": ({"admit": ek.MinCount(2, 64)}, None),
    "an init function": ({"init": lambda keys, uniform: uniform}, None),
    "sharding": ({}, _sharded),
    "gradients are pending": ({"loss": None}, None),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("reason", REFUSALS)
def test_a_step_that_cannot_be_replayed_refuses_capture(gpu, reason):
    options, prepare = REFUSALS[reason]
    options = {"optimizer": ek.optim.SGD} | options | {"loss": plain_loss}
    trainer = Trainer(gpu, **options)
    if prepare:
        prepare(trainer)
    trainer.model.reserve(100)
    trainer.run()
    if reason == "gradients are pending":
        plain_loss(trainer.model, trainer.batch).backward()
    before = trainer.state()
    with pytest.raises(RuntimeError, match=reason), torch.cuda.graph(torch.cuda.CUDAGraph()):
        trainer.model(trainer.batch)
    assert_close(trainer.state(), before)
    trainer.run()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_capture_needs_first_is_named(gpu):
    trainer, twin = pair = [Trainer(each, ek.optim.Adam) for each in (gpu, "cpu")]
    with pytest.raises(RuntimeError, match=r"call reserve\(num_keys\)"):
        trainer.capture()
    trainer.model.reserve(100)
    with pytest.raises(RuntimeError, match="warm up"):
        trainer.capture()
    trainer.graph = None
    step_both(pair, batches(2))
    assert_same(trainer, twin)

    tiered = ek.tier(ek.HashEmbedding(2, device=gpu))
    keys, table = trainer.batch.keys, ek.HashMap(100, gpu)
    table.insert(keys)
    with pytest.raises(RuntimeError, match="whole step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        table.insert(keys)
    refused = pytest.raises(RuntimeError, match="tiering")
    with ek.stage(tiered, keys), refused, torch.cuda.graph(torch.cuda.CUDAGraph()):
        tiered(keys)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_part_of_a_step_cannot_be_captured(gpu):
    trainer, twin = pair = started(gpu)
    trainer.graph = None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plain_loss(trainer.model, trainer.batch).backward()
    graph.replay()
    with pytest.raises(RuntimeError, match=r"ended before the table's step\(\)"):
        trainer.optimizer.step()
    step_both(pair, batches(1))

    plain_loss(trainer.model, trainer.batch).backward()
    with (
        pytest.raises(RuntimeError, match="same capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        trainer.optimizer.step()
    step_both(pair, batches(1))
    assert_same(trainer, twin)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("rest", ["step", "lookup"])
def test_a_step_cannot_span_two_captures(gpu, rest):
    trainer, twin = pair = started(gpu)
    trainer.graph = None
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        plain_loss(trainer.model, trainer.batch).backward()
    with pytest.raises(RuntimeError, match="began in another"), torch.cuda.graph(second):
        trainer.optimizer.step() if rest == "step" else trainer.model(trainer.batch)
    with pytest.raises(RuntimeError, match=r"ended before the table's step\(\)"):
        trainer.model.num_keys()
    step_both(pair, batches(1))
    assert_same(trainer, twin)


@pytest.mark.parametrize("case", CASES)
def test_capturable_changes_no_result_on_the_cpu(case):
    def capturable(bag, **_):
        return CASES[case]["optimizer"](bag, capturable=True)

    pair = [Trainer("cpu", **CASES[case] | change) for change in ({"optimizer": capturable}, {})]
    pair[0].model.reserve(3)  # Eager steps grow past it.
    step_both(pair, batches(8))
    assert_same(*pair)


def test_the_flag_survives_a_copy_and_is_not_loaded():
    table = ek.HashEmbedding(2, init=0)
    optimizer = ek.optim.SGD(table, 1.0, capturable=True)
    assert "capturable" not in optimizer.state_dict()["param_groups"][0]
    optimizer.load_state_dict(ek.optim.SGD(table, 2.0).state_dict())
    torch.save(optimizer.param_groups[0] | {"params": []}, io.BytesIO())
    assert type(copy.deepcopy(optimizer.param_groups[0])) is dict
    table, optimizer = copy.deepcopy((table, optimizer))
    table(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert optimizer._capturable and table.get(torch.tensor(7)).tolist() == [-2, -2]


def test_reserve_makes_all_the_room_at_once(fast_device):
    table = ek.HashEmbedding(8, device=fast_device)
    table.reserve(100_000)
    before = table.memory_report()["vectors"]
    table(torch.arange(100_000, device=fast_device))
    assert table.memory_report()["vectors"] == before >= 100_000 * 32
    for bad, error in ((-1, ValueError), (2**31, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="num_keys"):
            table.reserve(bad)
