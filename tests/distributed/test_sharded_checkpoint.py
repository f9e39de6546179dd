"""Checkpoints that ranks write and read together."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.distributed.ranks import (
    GPUS,
    KEYS,
    TOLERANCE,
    assert_same,
    build,
    cut,
    joined_batches,
    place,
    shared_folder,
    train_shares,
    train_whole,
)


def save_on_ranks(folder, kind):
    model, optimizers = build(kind, ek.optim.Adam, counters=["click"])
    batches, special = list(joined_batches(place()[1])), torch.tensor(KEYS[:7], device=kind)
    train_shares(ek.shard(model), optimizers, batches[:3], kind)
    ek.save(folder, model, *optimizers)
    train_shares(model, optimizers, batches[3:], kind)
    model.bag.table("a").erase(special[:2])
    model.bag.table("b").set(special, torch.arange(28.0, device=kind).view(7, 4) / 50)
    ek.save_delta(folder, model, *optimizers)
    return continue_on_ranks(folder, kind, "hash", (model, optimizers))


def continue_on_ranks(folder, kind, partition, trained=None):
    model, optimizers = trained or build(kind, ek.optim.Adam, counters=["click"])
    if trained is None:
        ek.load(folder, ek.shard(model, partition=partition), *optimizers)
    _, ranks = place()
    batches = [
        (whole, [cut(whole, n * r // ranks, n * (r + 1) // ranks) for r in range(ranks)])
        for whole, _ in joined_batches(4, seed=9)
        for n in [len(whole.labels)]
    ]
    train_shares(model, optimizers, batches, kind)
    return ek.freeze(model).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu"] + ["cuda"] * bool(GPUS))
def test_a_checkpoint_continues_on_any_number_of_ranks(tmp_path, kind):
    folder, most = tmp_path / "checkpoint", GPUS if kind == "cuda" else 4
    uninterrupted = ek.launch(save_on_ranks, most, folder, kind, device=kind)[0]
    model, optimizers = build("cpu", ek.optim.Adam, counters=["click"])
    ek.load(folder, model, *optimizers)
    special = torch.tensor(KEYS[:7])
    assert model.bag.table("a").contains(special[:2]).tolist() == [False, False]
    assert_close(model.bag.table("b").get(special), torch.arange(28.0).view(7, 4) / 50)
    train_whole(model, optimizers, joined_batches(4, seed=9), "cpu")
    assert_same(uninterrupted, model, **TOLERANCE)
    for ranks, partition in [(1, "hash"), (2, "remainder"), (3, "table")] * (kind == "cpu"):
        continued = ek.launch(continue_on_ranks, ranks, folder, kind, partition, device=kind)
        assert_same(continued[-1], model, **TOLERANCE)


def test_ranks_must_save_to_one_folder(rank_device):
    rank, ranks = place()
    model = ek.shard(build(rank_device)[0])
    refused = pytest.raises(OSError, match="ranks must share one")
    with shared_folder() as folder, refused if ranks > 1 else contextlib.nullcontext():
        ek.save(folder / f"apart-{rank}", model)


def test_a_folder_that_one_rank_cannot_find_fails_the_load_on_all(rank_device):
    rank, _ = place()
    model = ek.shard(build(rank_device)[0])
    with shared_folder() as folder:
        ek.save(folder, model)
        with pytest.raises(OSError):
            ek.load(folder if rank else folder / "absent", model)
