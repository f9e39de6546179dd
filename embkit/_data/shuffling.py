"""Which samples go where: their order, their batches, and their ranks."""

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import BY_HASH, Partition

from .._base.batch import offsets_from
from .._base.notes import filled, tensors_in
from .._base.ranks import Ranks
from .samples import Samples


def sample_order(size: int, shuffle: bool, random: torch.Generator | None) -> Tensor:
    if shuffle:
        return torch.randperm(size, generator=random, device="cpu")
    return torch.arange(size, device="cpu")


def batch_sizes(num_samples: int, batch_size: int, world_size: int) -> list[int]:
    """The sizes of all batches, for the ranks to take in turn. Each rank gets the same number."""
    full_steps, rest = divmod(num_samples, batch_size * world_size)
    if not rest:
        return [batch_size] * (full_steps * world_size)
    short_batches = world_size
    if rest < 2 * world_size and full_steps and world_size > 1:
        # Too few are left for a step of their own, so the last two steps share them out.
        full_steps -= 1
        rest += batch_size * world_size
        short_batches = 2 * world_size
    short_size, extra = divmod(rest, short_batches)
    last_sizes = [short_size] * short_batches
    last_sizes[0] += extra
    return [batch_size] * (full_steps * world_size) + last_sizes


def target_ranks(
    samples: Samples, by: str | None, world_size: int, random: torch.Generator
) -> Tensor:
    """Each sample's rank: by its first id in the slot `by`, or at random if it has none."""
    # A random first rank keeps the remainder from always going to the low ranks.
    first_rank = int(torch.randint(world_size, (), generator=random, device="cpu"))
    order = sample_order(samples.size, shuffle=True, random=random)
    targets = ((order + first_rank) % world_size).int()
    if by is not None:
        slot = samples.slots.index(by)
        has_id = samples.lengths[:, slot] > 0
        bag_starts = samples.starts[:-1] + samples.lengths[:, :slot].sum(1)
        keys = samples.keys[bag_starts[has_id]]
        owners = torch.empty_like(keys, dtype=torch.int32)
        backend_for(keys.device).owners(keys, Partition(BY_HASH, world_size, None), owners)
        targets[has_id] = owners
    return targets


def exchange_samples(samples: Samples, targets: Tensor, ranks: Ranks) -> Samples:
    """Send each sample to its target rank, and return those that arrive here. Collective.

    Kept columns stay behind.
    """
    device = ranks.device
    # All ranks must send the same tensors, so if one has weights, all need them.
    held = ranks.all_gather_object((samples.weights is not None, set(tensors_in(samples.notes))))
    if any(has_weights for has_weights, _ in held):
        samples = samples.with_weights()
    notes = filled(samples.notes, set().union(*(names for _, names in held)), samples.size)
    by_sample = ranks.routing(targets.to(device))
    by_id = ranks.routing(targets.repeat_interleave(samples.starts.diff()).to(device))

    lengths = by_sample.send(samples.lengths.to(device)).cpu()
    keys = by_id.send(samples.keys.to(device)).cpu()
    weights = dense = labels = None
    if samples.weights is not None:
        weights = by_id.send(samples.weights.to(device)).cpu()
    if samples.dense is not None:
        dense = by_sample.send(samples.dense.to(device)).cpu()
    if samples.labels is not None:
        labels = by_sample.send(samples.labels.to(device)).cpu()
    for name, values in tensors_in(notes).items():
        notes[name] = by_sample.send(values.to(device)).cpu()
    starts = offsets_from(lengths.sum(1))
    return Samples(samples.slots, starts, lengths, keys, weights, dense, labels, notes)
