import copy
import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests import reference

SLOTS, KEYS = ["a", "b", "c"], reference.vocabulary(200)


@pytest.mark.parametrize("on_disk", [False, True])
def test_passes_match_dense_tables(device, on_disk, tmp_path):
    """Some batches are not staged, and gradients cross the edges of passes."""
    rng, shared = random.Random(on_disk), {"c": "a"}
    bag = ek.HashEmbeddingBag(SLOTS, 3, seed=2, shared=shared, device=device)
    dense = reference.DenseBag(SLOTS, 3, KEYS, 2, shared=shared)
    optimizers = ek.optim.Adam(bag, 0.1), torch.optim.SparseAdam(dense.parameters(), 0.1)
    ek.tier(bag, scratch=tmp_path if on_disk else None)
    for _ in range(4):
        batches = [reference.random_batch(rng, ["x", *SLOTS], 5, KEYS) for _ in range(3)]
        with ek.stage(bag, batches[:2]):
            for number, batch in enumerate(batches):
                bag(batch.to(device)).sin().sum().backward()
                dense(batch).sin().sum().backward()
                for optimizer in optimizers if number < 2 else ():
                    optimizer.step()
                    optimizer.zero_grad()
            held = bag.num_keys()
        assert bag.num_keys() == held and bag.device.type == "cpu"
    for optimizer in optimizers:
        optimizer.step()
    dense.assert_matches(bag, rtol=1e-4, atol=1e-5)
    assert not list(tmp_path.iterdir())


def test_fit_stages_by_itself(fast_device, tmp_path):
    train, valid = ek.datasets.synthetic(6000, num_slots=3, skew=0.5).split(0.9)
    results, largest = [], []
    for tiered in (False, True):
        torch.manual_seed(0)
        model = ek.models.DCNv2(train.slots, 4, num_dense=13, cvm=ek.CVM(), device=fast_device)
        if tiered:
            ek.tier(model, scratch=tmp_path, pass_size=400)
        largest.clear()
        options = {"on_step": lambda *_, m=model: largest.append(m.bag.memory_report().num_keys)}
        history = ek.fit(
            model, train, valid=valid, epochs=3, batch_size=100, progress=False, **options
        )
        results.append((history, {k: v.cpu() for k, v in model.state_dict().items()}))
    exact = {"rtol": 0, "atol": 0} if fast_device.type == "cpu" else {"rtol": 1e-2, "atol": 1e-3}
    assert_close(results[1], results[0], **exact)
    assert 0 < max(largest) < model.bag.num_keys() / 10


def test_an_exception_loses_no_completed_step(device):
    table = ek.tier(ek.HashEmbedding(1, init=0, device=device))
    optimizer, keys = ek.optim.SGD(table, 1.0), torch.arange(5, device=device)
    with pytest.raises(KeyboardInterrupt), ek.stage(table, keys):
        table(keys).sum().backward()
        optimizer.step()
        raise KeyboardInterrupt
    assert table.get(keys.cpu()).flatten().tolist() == [-1] * 5

    def interrupt(step, loss):
        if step == 3:
            raise KeyboardInterrupt

    data = ek.datasets.synthetic(50, num_slots=1)
    model = ek.tier(ek.models.DCNv2(data.slots, 2, num_dense=13, counters=["show"], device=device))
    with pytest.raises(KeyboardInterrupt) as caught:
        ek.fit(model, data, batch_size=4, progress=False, on_step=interrupt)
    table = model.bag.table("C1")
    assert caught.traceback and table.counts(table.keys()).sum() == 12


def test_calls_inside_a_pass(device, tmp_path):
    table, keys = ek.HashEmbedding(1, device=device), torch.arange(6, device=device)
    table.set(keys, keys[:, None].float())
    ek.save(tmp_path, ek.tier(table))
    with ek.stage(table, keys[:2]):
        assert table.memory_report().num_keys == 2
        assert table.eval()(keys[2:4]).flatten().tolist() == [2, 3]
        table.erase(keys[[0, 5]])
        table.set(keys[4:5] + 5, torch.ones(1, 1, device=device))
        assert table.contains(keys).tolist() == [False, True, True, True, True, False]
        assert table.num_keys() == 5
        for action in (
            table.keys,
            table.half,
            table.compact,
            lambda: ek.save(tmp_path, table),
            lambda: ek.optim.Adam(table),
            ek.stage(table, keys).__enter__,
        ):
            with pytest.raises(RuntimeError, match="inside stage"):
                action()
    ek.save_delta(tmp_path, table)
    ek.load(tmp_path, loaded := ek.HashEmbedding(1))
    for each in (table, loaded, ek.freeze(table), twin := copy.deepcopy(table).half()):
        assert each.keys().tolist() == [1, 2, 3, 4, 9]
    with ek.stage(twin, keys):
        assert twin.memory_report().num_keys == 4 and twin.device == device


def test_what_tiering_refuses(tmp_path):
    for table in (ek.HashEmbedding(1, evict=ek.TTL(1)), ek.ShardedEmbedding(3, 1)):
        with pytest.raises(ValueError, match="cannot have admit or evict, or be sharded"):
            ek.tier(table)
    with pytest.raises(ValueError, match="scratch"):
        ek.tier(ek.HashEmbedding(1), scratch=tmp_path / "absent")
    with pytest.raises(TypeError, match="data must be"):
        ek.stage(ek.tier(ek.HashEmbedding(1)), iter([torch.arange(3)])).__enter__()
