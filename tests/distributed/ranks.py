"""The worlds that sharding is tested in, and a small model to train on their ranks."""

import contextlib
import random
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import distributed
from torch.nn import functional
from torch.testing import assert_close

import embkit as ek
from tests import reference

SLOTS = ["a", "b", "c"]
KEYS = reference.vocabulary(60)
GPUS = torch.cuda.device_count()
TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}


class World(NamedTuple):
    kind: str
    size: int
    interpreted: bool = False
    shares_a_gpu: bool = False


def _case(name, world, *marks):
    """One xdist worker takes all of a world's tests, so that its ranks start once."""
    return pytest.param(world, id=name, marks=[pytest.mark.xdist_group(name), *marks])


WORLDS = [
    _case("cpu-2", World("cpu", 2)),
]
if GPUS:
    WORLDS.append(_case(f"cuda-{GPUS}", World("cuda", GPUS)))
if GPUS == 1:  # NCCL then has no other rank to send rows to
    WORLDS.append(_case("cuda-over-gloo-2", World("cuda:0", 2, shares_a_gpu=True)))
_INTERPRETED = _case("interpreter-2", World("cpu", 2, interpreted=True), pytest.mark.interpreter)
_MORE = [*WORLDS, _case("cpu-3", World("cpu", 3), pytest.mark.slow)]
also_on_three = pytest.mark.parametrize("rank_device", _MORE, indirect=True)
also_interpreted = pytest.mark.parametrize("rank_device", [*_MORE, _INTERPRETED], indirect=True)
only_interpreted = pytest.mark.parametrize("rank_device", [_INTERPRETED], indirect=True)


def place():
    return distributed.get_rank(), distributed.get_world_size()


def cut(batch, start, stop):
    return ek.Dataset(batch)._samples.pack(torch.arange(start, stop))


def joined_batches(ranks, steps=5, weighted=False, seed=0):
    """Each step's whole batch and its shares, which are uneven, and some empty."""
    rng, draw = random.Random(seed), torch.Generator().manual_seed(seed)
    for step in range(steps):
        sizes = [0 if step == rank + 1 else rng.randint(1, 9) for rank in range(ranks)]
        sizes[0] += not sum(sizes)
        total = sum(sizes)
        sparse = reference.random_batch(rng, ["x", *SLOTS], total, KEYS, weighted=weighted)
        labels = torch.randint(2, (total,), generator=draw).float()
        whole = ek.Batch(sparse, torch.randn(total, 2, generator=draw), labels)
        yield whole, [cut(whole, sum(sizes[:r]), sum(sizes[: r + 1])) for r in range(ranks)]


def build(device, optimizer=ek.optim.Adagrad, kind=ek.models.DCNv2, **table):
    torch.manual_seed(1)
    model = kind(SLOTS, 4, num_dense=2, hidden=[8], device=device, **table)
    return model, [optimizer(model), torch.optim.SGD(model.parameters(), 0.1)]


def step(model, optimizers, batch, scale, clip=None):
    for optimizer in optimizers:
        optimizer.zero_grad()
    logits = model(batch)
    loss = functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
    (loss * scale).backward()
    if clip:
        ek.clip_grad_norm_(model, clip)
    for optimizer in optimizers:
        optimizer.step()


def train_whole(model, optimizers, batches, device, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "an unsharded")
        for whole, _ in batches:
            step(model, optimizers, whole.to(device), 1 / len(whole.labels), **options)


def train_shares(model, optimizers, batches, device, **options):
    (rank, ranks), replica = place(), torch.nn.parallel.DistributedDataParallel(model)
    for whole, shares in batches:
        step(replica, optimizers, shares[rank].to(device), ranks / len(whole.labels), **options)


def assert_same(found, expected, **tolerance):
    assert_close(list(found.parameters()), list(expected.parameters()), **tolerance)
    for slot in SLOTS:
        ours, theirs = found.bag.table(slot), expected.bag.table(slot)
        keys = theirs.keys()
        assert torch.equal(keys, ours.keys()) and len(keys)
        assert_close(ours.get(keys), theirs.get(keys), **tolerance)
        if theirs.counters:
            assert_close(ours.counts(keys), theirs.counts(keys))


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        distributed.all_gather_object(folders := [None] * place()[1], own)
        yield Path(folders[0])
        distributed.all_gather_object(folders, own)
