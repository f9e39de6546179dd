"""Compaction, low precision, reports and failed allocations."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from embkit._storage import column, index, relocation
from embkit._storage.features import admission
from embkit_kernels.workspace import allocate
from tests import reference


def test_compacting_returns_memory_and_keeps_what_is_pending(fast_device):
    table = ek.HashEmbedding(8, counters=["show"], capacity=300_000, device=fast_device)
    optimizer, keys = ek.optim.Adagrad(table, lr=1.0), torch.arange(200_000, device=fast_device)
    table.set(keys, keys[:, None].float().expand(-1, 8))
    kept = keys[::50]
    table(kept).sum().backward()
    optimizer.step()
    table.erase(keys[keys % 50 > 0])
    table(kept).sum().backward()
    stale, before = table(kept), table.memory_report().total
    table.compact()
    assert table.memory_report().total < before / 10
    with pytest.raises(RuntimeError, match="stale"):
        stale.sum().backward()
    optimizer.step()
    assert_close(table.get(kept)[:, 3], kept - 1 - 0.5**0.5)
    assert (table.counts(kept) == 2).all() and torch.equal(table.keys(), kept)
    assert table(-1 - keys[:40_000]).abs().max() <= 0.01 and not table.counts(-1 - keys).any()


@pytest.mark.parametrize("optimizer", [ek.optim.SGD, ek.optim.CTRAdagrad])
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, -(2**-6)),
        (torch.float16, 1.0, 2**-10),
        (torch.float16, -(2.0**-20), -(2**-24)),
        (torch.float16, 0.0, 2**-24),
    ],
)
def test_sixteen_bit_rows_round_without_bias(device, dtype, start, spacing, optimizer):
    table, keys = (
        ek.HashEmbedding(13, dtype=dtype, counters=["show"], device=device),
        torch.arange(400, device=device),
    )
    step = optimizer(
        table, lr=1.0, **({"batch_size": 1} if optimizer is ek.optim.CTRAdagrad else {})
    )
    rose = []
    for share in (0.25, 0.25, 0):
        table.set(keys, torch.full((400, 13), start, device=device))
        (table(keys) * -share * spacing).sum().backward()
        step.step()
        moved = (table.get(keys).double().cpu() - start) / spacing
        assert set(moved.unique().tolist()) <= {0, 1} and moved.mean() == pytest.approx(
            share, abs=0.02 * bool(share)
        )
        rose.append(moved)
    for pair in [rose[:2], (rose[0][:, 1:], rose[0][:, :-1]), (rose[0][1:], rose[0][:-1])]:
        assert (pair[0] * pair[1]).mean() == pytest.approx(1 / 16, abs=0.015)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_follows_the_key_not_the_row_or_back_end(interpreter, monkeypatch, dtype):
    results, keys = [], torch.tensor(reference.vocabulary(30))
    gradients = torch.randn(30, 5) * 1e-3
    gradients[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    for backend, order in [("triton", keys), ("numba", keys.flip(0))]:
        monkeypatch.setenv("EMBKIT_BACKEND", backend)
        table = ek.HashEmbedding(5, seed=0, dtype=dtype)
        optimizer = ek.optim.SGD(table, 0.5)
        table(order)
        for _ in range(3):
            table(keys).backward(gradients)
            optimizer.step()
        results.append(table.get(keys))
    assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert results[0][0, :2].tolist() == [-torch.inf, torch.inf] and results[0][0, 2].isnan()


def test_a_drifting_stream_holds_its_memory(fast_device):
    table = ek.HashEmbedding(4, evict=ek.LRU(20_000), device=fast_device)
    optimizer, sizes = ek.optim.Adagrad(table), []
    for start in range(0, 2_000_000, 2000):
        table(torch.arange(start, start + 4000, device=fast_device)).sum().backward()
        optimizer.step()
        assert table.num_keys() <= 20_000
        sizes.append(table.memory_report().total)
    assert max(sizes[500:]) <= max(sizes[:100]) and table.num_keys() >= 18_000


def test_workspaces_are_reused(device):
    bag, dense = (
        ek.HashEmbeddingBag(["a"], 4, seed=0, device=device),
        reference.DenseBag(["a"], 4, range(50), 0),
    )
    batch = reference.random_batch(random.Random(0), ["a"], 20, range(50))
    optimizers, sizes = (ek.optim.SGD(bag, 0.1), torch.optim.SGD(dense.parameters(), 0.1)), []
    for _ in range(4):
        for module, optimizer, own in zip(
            (bag, dense), optimizers, (batch.to(device), batch), strict=True
        ):
            optimizer.zero_grad()
            (module(own).square().sum() + module(own).sum()).backward()
            optimizer.step()
        sizes.append(bag.memory_report()["workspaces"])
    dense.assert_matches(bag)
    assert len(set(sizes[1:])) == 1 and sizes[-1] > 0


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({}, ek.optim.RowwiseAdagrad),
        ({"dtype": torch.bfloat16, "evict": ek.TTL(999)}, ek.optim.Adam),
        ({"counters": ["show"]}, ek.optim.CTRAdagrad),
    ],
)
def test_the_plan_predicts_the_report(options, optimizer, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # The plan leaves out threads' memory.
    table = ek.HashEmbedding(16, **options)
    step = optimizer(table)
    for keys in torch.arange(3_000_000).split(50_000):
        table(keys).sum().backward()
        step.step()
    report = table.memory_report()
    plan = ek.plan_memory(3_000_000, 16, optimizer=optimizer, ids_per_step=50_000, **options)
    assert plan == pytest.approx(report, rel=0.25) and plan.total == pytest.approx(
        report.total, rel=0.07
    )
    assert report["vectors"] >= 3_000_000 * 16 * table.dtype.itemsize
    assert "3,000,000 keys" in report._repr_html_() and "workspaces" in repr(report)
    frozen = ek.freeze(table).memory_report()
    assert frozen["optimizer"] == 0 and frozen["keys"] + frozen["index"] < 9.1 * frozen.num_keys


@pytest.mark.parametrize("fused", [False, True])
def test_the_plan_counts_a_gpus_room_for_lookups_in_flight(simulation, monkeypatch, fused):
    """The keys are all known, so kernels need not run for the host to reserve as it would."""
    monkeypatch.setattr("tests.simulated.device.launch", lambda *_: None)
    monkeypatch.setattr("tests.simulated.streams.LATE", 100)
    table, keys = ek.HashEmbedding(32, device="cuda"), torch.arange(100_000, device="cuda")
    step = ek.optim.RowwiseAdagrad(table, fused=fused)
    for _ in range(16):
        table(keys).sum().backward()
        step.step()
    options = {"optimizer": "RowwiseAdagrad", "ids_per_step": 100_000, "fused": fused}
    plan, report = ek.plan_memory(0, 32, device="cuda", **options), table.memory_report()
    assert report["vectors"] >= 500_000 * 128
    assert report.pop("index") <= plan.pop("index") * 1.001
    for part, size in report.items():  # Each of a part's columns may have a huge page to spare.
        assert (
            0.95 * size - (4 << 20) * (part in ("keys", "optimizer")) <= plan[part] <= 1.05 * size
        )


@pytest.mark.parametrize(
    ("keys", "options"), [(2**31, {}), (2_100_000_000, {"device": "cuda", "ids_per_step": 10**7})]
)
def test_a_plan_past_the_key_limit_is_refused(keys, options):
    with pytest.raises(ValueError, match="at most 2,147,467,264 keys"):
        ek.plan_memory(keys, 16, **options)
    assert ek.plan_memory(2_100_000_000, 16, ids_per_step=10**7).total > 0


def test_a_failed_allocation_says_what_it_needed(fast_device):
    for function in (column.zeros, allocate):
        with pytest.raises(MemoryError, match=r"needed 4,503,599,627,370,496 (more )?bytes on"):
            function(1 << 50, torch.float32, fast_device)


@pytest.mark.parametrize("action", ["grow", "admit", "compact", "tier", "stage", "cast"])
def test_whichever_allocation_fails_the_table_stays_whole(
    fast_device, action, monkeypatch, tmp_path
):
    real, keys = column.zeros, torch.arange(90_000, device=fast_device)
    for allowed in itertools.count():
        table = ek.HashEmbedding(
            2,
            capacity=40_000,
            admit=ek.MinCount(1) if action == "admit" else None,
            device=fast_device,
        )
        optimizer, left = ek.optim.Adagrad(table, lr=1.0), iter(range(allowed))
        table.set(keys[:40_000], keys[:40_000, None].float().expand(-1, 2))
        table.erase(keys[:25_000])
        table(kept := keys[25_000:40_000]).sum().backward()
        if action == "stage":
            ek.tier(table)

        def scarce(*arguments, left=left):
            # A new hash map keeps this function, so it must relent once the patches are gone.
            if column.zeros is not real and next(left, None) is None:
                raise MemoryError
            return real(*arguments)

        with monkeypatch.context() as patch:
            for module in (admission, column, index, relocation):
                patch.setattr(module, "zeros", scarce)
            patch.setattr(table._store.index.raw.entries, "_allocate", scarce)
            try:
                if action == "stage":
                    with ek.stage(table, keys):
                        table(keys[25_000:])
                elif action in ("grow", "admit"):
                    table(keys[25_000:])
                else:
                    {"compact": table.compact, "cast": table.double}.get(
                        action, lambda t=table: ek.tier(t, scratch=tmp_path)
                    )()
                break
            except MemoryError:
                pass
        optimizer.step()
        kept = kept.to(table.device)
        assert torch.equal(table.keys(), kept) and torch.equal(table.get(kept)[:, 1], kept - 1.0)
        assert table(-1 - keys.to(table.device)).abs().max() <= 0.01
    assert allowed


@pytest.mark.parametrize("failing", ["buckets._rehash", "hashmap.read_rows"])
def test_an_interrupted_rebuild_of_the_hash_map_loses_no_key(failing, monkeypatch):
    table, keys = ek.HashEmbedding(1, capacity=0), torch.arange(9000)
    table.set(keys[:100], keys[:100, None].float())
    table.erase(keys[:10])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"embkit_kernels.cpu.{failing}", interrupt)
        table(keys) if "rehash" in failing else table.compact()
    assert table.keys().tolist() == table.get(keys[10:100]).view(-1).tolist() == [*range(10, 100)]
