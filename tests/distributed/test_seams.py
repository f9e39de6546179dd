"""A user's optimiser, score and initialiser, and fused steps, in a sharded table."""

import pytest
import torch

import embkit as ek
from tests.distributed import ranks
from tests.distributed.ranks import TOLERANCE, also_interpreted, place


def build(device):
    return ranks.build(
        device,
        lambda model: ek.optim.FTRL(model, 0.5, beta=0.1, l1=0.01),
        init=lambda keys, uniform: 0.1 * torch.special.ndtri(uniform),
        admit=ek.MinCount(2),
        evict=ek.LowestScore(lambda rows: -rows.age, max_keys=1000),
    )


@also_interpreted
def test_ftrl_resumes_on_another_number_of_ranks(rank_device):
    """It goes from one process to all ranks, and back again through a delta."""
    batches = list(ranks.joined_batches(place()[1], steps=5))
    expected = build(rank_device)
    ranks.train_whole(*expected, batches[:2], rank_device)
    with ranks.shared_folder() as folder:
        if place()[0] == 0:
            ek.save(folder, expected[0], *expected[1])
        torch.distributed.barrier()
        model, optimizers = build(rank_device)
        ek.load(folder, ek.shard(model), *optimizers)
        ranks.train_shares(model, optimizers, batches[2:4], rank_device)
        ek.save_delta(folder, model, *optimizers)
        model, optimizers = build(rank_device)
        ek.load(folder, model, *optimizers)
    ranks.train_whole(model, optimizers, batches[4:], rank_device)
    ranks.train_whole(*expected, batches[2:], rank_device)
    ranks.assert_same(model, expected[0], **TOLERANCE)


def test_the_highest_scores_of_all_ranks_stay(rank_device):
    policy = ek.LowestScore(lambda rows: rows.keys, max_keys=9)
    table = ek.shard(ek.HashEmbedding(1, evict=policy, device=rank_device), partition="remainder")
    optimizer = ek.optim.SGD(table)
    table(torch.arange(120, device=rank_device)).sum().backward()
    optimizer.step()
    assert table.keys().tolist() == list(range(111, 120))


def test_an_initialiser_that_fails_on_one_rank_raises_on_all(rank_device):
    def init(keys, uniform):
        assert 13 not in keys, "unlucky"
        return keys[:, None].float()

    table = ek.shard(ek.HashEmbedding(1, init=init, device=rank_device))
    keys = torch.arange(20, device=rank_device)
    with pytest.raises(AssertionError, match="unlucky"):
        table(keys)
    assert table(keys[:13]).view(-1).tolist() == list(range(13))
    fixed = ek.ShardedEmbedding(9, 1, init=init, device=rank_device)
    assert fixed.all_get_embedding().view(-1).tolist() == list(range(9))


@pytest.mark.parametrize("clip", [None, 0.05])
def test_fused_ranks_equal_one_unfused_process(rank_device, clip):
    batches = list(ranks.joined_batches(place()[1]))
    expected = ranks.build(rank_device, ek.optim.Adagrad)
    ranks.train_whole(*expected, batches, rank_device, clip=clip)
    model, optimizers = ranks.build(rank_device, lambda m: ek.optim.Adagrad(m, fused=True))
    ranks.train_shares(ek.shard(model), optimizers, batches, rank_device, clip=clip)
    ranks.assert_same(model, expected[0], **TOLERANCE)
