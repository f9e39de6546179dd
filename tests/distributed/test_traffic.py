"""What ranks send one another, and when."""

import pytest
import torch
from torch import distributed

import embkit as ek
from tests import reference
from tests.distributed.ranks import place


def test_traffic_is_fixed_and_can_start_early(rank_device):
    rank, ranks = place()
    calls, original = [], distributed.all_to_all_single

    def counted(out, sent, *rest, **options):
        calls.append(sent.numel())
        return original(out, sent, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "all_to_all_single", counted)
        for count in (1, 9):
            names = [str(slot) for slot in range(count)]
            bag = ek.shard(ek.HashEmbeddingBag(names, 4, seed=0, device=rank_device))
            optimizer = ek.optim.SGD(bag)
            batch = ek.SparseBatch.from_lists(dict.fromkeys(names, [[1, 2, 1]] * 50)).to(
                rank_device
            )
            calls.clear()
            bag(batch).sum().backward()
            abroad = sum(reference.owner(key, ranks) != rank for key in (1, 2)) * count
            assert len(calls) == 4 and calls[1::2] == [abroad * 8, abroad * 16]
            bag.prefetch(batch)
            optimizer.step()
            assert len(calls) == 6
            early = bag(batch)
            assert len(calls) == 7 and torch.equal(early, bag(batch))


def test_a_batch_changed_after_prefetch_is_refused(rank_device):
    bag = ek.shard(ek.HashEmbeddingBag(["a"], 4, seed=0, device=rank_device))
    batch = ek.SparseBatch.from_lists({"a": [[1, 2, 1]] * 50}).to(rank_device)
    bag.prefetch(batch)
    batch.keys.add_(1)
    with pytest.raises(ValueError, match="after prefetch"):
        bag(batch)
