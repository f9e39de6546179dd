"""Whole tables on ranks, and rounded traffic. `test_sharding.py` trains with this partition too."""

import copy
import pickle
import random
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import embkit as ek
from tests import reference
from tests.distributed.ranks import (
    KEYS,
    SLOTS,
    TOLERANCE,
    also_on_three,
    assert_same,
    build,
    joined_batches,
    place,
    shared_folder,
    train_shares,
    train_whole,
)


@also_on_three
def test_tables_lie_whole_and_share_the_work_evenly(rank_device):
    """Six slots of width 2 in one bag are as much work as each of the other tables."""
    rank, ranks = place()
    bag = ek.HashEmbeddingBag([*"abcdef"], 2, shared=dict.fromkeys("bcdef", "a"))
    model = torch.nn.ModuleList([bag, *(ek.HashEmbedding(12) for _ in range(2 * ranks - 1))])
    tables = [bag.table("a"), *model[1:]]
    for table in tables:
        table.set(torch.tensor(KEYS), torch.ones(60, table.dim))
    ek.shard(model.to(rank_device), partition="table")
    expected = [60 * (number // 2 == rank) for number in range(2 * ranks)]
    assert [len(table.local_keys()) for table in tables] == expected
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(model.state_dict())
        assert twin[1](torch.tensor(KEYS, device=rank_device)).sum() == 60 * 12


@pytest.mark.parametrize("partition", ["hash", "table"])
def test_a_step_stays_fused_while_the_transport_still_holds_its_buffers(rank_device, partition):
    """Gloo's thread lets go of them a moment after `wait()` returns. Here the mock holds them."""
    table = ek.shard(ek.HashEmbedding(2, init=0, device=rank_device), partition=partition)
    optimizer = ek.optim.SGD(table, 1.0, fused=True)
    keys = torch.tensor(KEYS, device=rank_device)
    with mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single):
        table(keys).sum().backward()
    assert table._store.pending.groups[0].unsummed is not None
    optimizer.step()
    assert_close(table.eval()(keys).cpu(), torch.full((len(KEYS), 2), -1.0))


@also_on_three
def test_ranks_may_differ_in_slot_order_weights_and_masks(rank_device):
    rank, ranks = place()
    bag = ek.shard(ek.HashEmbeddingBag(SLOTS, 3, seed=3, device=rank_device), partition="table")
    dense, optimizer = reference.DenseBag(SLOTS, 3, KEYS, 3), ek.optim.SGD(bag, 1.0, fused=True)
    orders = [random.Random(r).sample(["x", *SLOTS], 4) for r in range(ranks)]
    batches = [
        reference.random_batch(random.Random(r), orders[r], 4, KEYS, weighted=r == 0)
        for r in range(ranks)
    ]
    masks = [torch.tensor([1.0, 0, 1, 1]) if r == 1 else torch.ones(4) for r in range(ranks)]
    own = copy.deepcopy(batches[rank]).to(rank_device)
    batches[0].weights.requires_grad_()
    if rank == 0:
        own.weights.requires_grad_()
    out = bag(own, grad_mask=masks[1].to(rank_device) if rank == 1 else None)
    assert_close(out.cpu(), dense(batches[rank]))
    out.sum().backward()
    assert bag._store.pending.groups[0].unsummed is not None  # The step will be a fused one.
    optimizer.step()
    sum(dense(b).sum((1, 2)) @ mask for b, mask in zip(batches, masks, strict=True)).backward()
    if rank == 0:
        assert_close(own.weights.grad.cpu(), batches[0].weights.grad)
    torch.optim.SGD(dense.parameters(), 1 / ranks).step()
    dense.assert_matches(bag)

    keys = torch.tensor(KEYS[:3], device=rank_device)
    mask = torch.tensor([True, False, True], device=rank_device)
    found = bag.table("b")(keys, mask if rank == 0 else None)
    assert found.any(1).tolist() == [True, rank > 0, True]


@pytest.mark.parametrize("wire_dtype", [None, torch.bfloat16])
def test_traffic_is_ids_lengths_pooled_vectors_and_their_gradients(rank_device, wire_dtype):
    _, ranks = place()
    calls, original = [], distributed.all_to_all_single
    names = [str(slot) for slot in range(2 * ranks)]
    bag = ek.HashEmbeddingBag(names, 4, seed=0, device=rank_device)
    ek.optim.SGD(ek.shard(bag, partition="table", wire_dtype=wire_dtype))
    batch = ek.SparseBatch.from_lists(dict.fromkeys(names, [[1, 2, 3]] * 50)).to(rank_device)

    def counted(out, sent, *rest, **options):
        calls.append(sent.numel())
        return original(out, sent, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "all_to_all_single", counted)
        bag.prefetch(batch)
        assert len(calls) == 3
        # Weights may be worked out after the prefetch.
        weighted = ek.SparseBatch(names, batch.keys, batch.offsets, torch.ones_like(batch.keys) / 2)
        out = bag(weighted)
        out.sum().backward()
    bags, vector_bytes = 2 * (ranks - 1) * 50, 8 if wire_dtype else 16
    assert calls[1:] == [bags * each for each in (3 * 8, 4, 3 * 4, vector_bytes, vector_bytes)]
    assert_close(2 * out, bag(batch))


@pytest.mark.parametrize("partition", ["hash", "table"])
@pytest.mark.parametrize("wire_dtype", [torch.bfloat16, torch.float16])
def test_a_wire_dtype_rounds_only_what_travels(rank_device, partition, wire_dtype):
    rank, ranks = place()
    table = ek.HashEmbedding(1, counters=["click"], device=rank_device)
    ek.shard(table, partition=partition, wire_dtype=wire_dtype)
    optimizer, key = ek.optim.SGD(table, 1.0), torch.tensor([7], device=rank_device)
    third = torch.tensor(1 / 3, device=rank_device)
    table.set(key, third.view(1, 1))
    out = table(key, clicks=third.view(1))
    assert out.item() == (third if len(table.local_keys()) else third.to(wire_dtype)).item()
    (out * third * ranks).sum().backward()
    optimizer.step()
    assert_close(table.get(key)[0, 0], -(ranks - 1) * third.to(wire_dtype).float())
    assert_close(table.counts(key)[0, 1], ranks * third.double())

    scaler = torch.amp.GradScaler(rank_device.type, 1e6)  # too large for float16 alone
    scaler.scale(table(key, clicks=third.view(1)).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale() < 1e6) == (wire_dtype == torch.float16 and ranks > 1), rank


@also_on_three
def test_a_checkpoint_goes_through_every_partition_and_order_of_tables(rank_device):
    options = {"admit": ek.MinCount(2), "evict": ek.LRU(40)}
    batches = list(joined_batches(place()[1], steps=8))
    train_whole(*(alone := build(rank_device, **options)), batches, rank_device)
    with shared_folder() as folder:
        for number, partition in enumerate(["table", "table", "hash", "table"]):
            model, optimizers = build(rank_device, **options)
            ek.shard(model, partition=partition)
            (ek.load if number else ek.save)(folder, model, *optimizers)
            train_shares(model, optimizers, batches[2 * number :][:2], rank_device)
            ek.save_delta(folder, model, *optimizers)
        assert_same(model, alone[0], **TOLERANCE)
        ek.save(folder, model.bag)
        model.bag = ek.HashEmbeddingBag(SLOTS[::-1], 4, device=rank_device, **options)
        ek.load(folder, ek.shard(model.bag, partition="table"))
    assert_same(model, alone[0], **TOLERANCE)


def test_a_copy_frozen_on_ranks_takes_their_deltas(rank_device):
    table = ek.shard(ek.HashEmbedding(2, device=rank_device))
    keys = torch.arange(40, device=rank_device)
    table(keys[:30])
    with shared_folder() as folder:
        ek.save(folder, table)
        old = ek.freeze(table)
        table.erase(keys[:10])
        table(keys[20:])
        ek.save_delta(folder, table)
        new = ek.refresh(old, folder)
    assert new._store.vectors is old._store.vectors
    assert_close(new(keys), table.get(keys))


def test_a_wire_dtype_must_be_a_16_bit_float():
    with pytest.raises(ValueError, match="wire_dtype must be one of"):
        ek.shard(ek.HashEmbedding(1), wire_dtype=torch.int8)
