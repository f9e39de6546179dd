"""Plain versions of what the kernels compute, and random inputs for both."""

import itertools
import math
import random

import numpy as np
import torch
import xxhash
from torch.nn import functional

import embkit as ek

M64 = (1 << 64) - 1
SPECIAL_KEYS = [0, -1, -2, -3, -4, -(1 << 63), (1 << 63) - 1]


def splitmix(value):
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & M64
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & M64
    return value ^ value >> 31


def first_row(seed, name, key, dim, init=0.01):
    """A new row, from the formula in docs/concepts.md, in Python's integers."""
    stream = splitmix((key & M64) ^ xxhash.xxh64_intdigest(name.encode(), seed & M64))
    bits = [splitmix((stream + (j + 1) * 0x9E3779B97F4A7C15) & M64) >> 40 for j in range(dim)]
    return torch.tensor([((2 * b + 1) / 2**24 - 1) * init for b in bits])


def owner(key, ranks, partition="hash"):
    if partition == "remainder":
        return key % ranks
    return (splitmix((key & M64) ^ 0x2545F4914F6CDD1D) >> 32) * ranks >> 32


def vocabulary(size, seed=0):
    rng = random.Random(seed)
    return (SPECIAL_KEYS + [rng.getrandbits(64) - (1 << 63) for _ in range(size)])[:size]


def random_batch(rng, slots, size, keys, max_ids=4, weighted=False):
    """Skewed ids in bags of 0 to `max_ids`."""
    lengths = [rng.randint(0, max_ids) for _ in range(len(slots) * size)]
    chosen = [keys[int(len(keys) * rng.random() ** 3)] for _ in range(sum(lengths))]
    weights = torch.tensor([rng.uniform(-1, 2) for _ in chosen]) if weighted else None
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    return ek.SparseBatch(slots, torch.tensor(chosen, dtype=torch.int64), offsets, weights)


def bags_of(batch):
    """The ids of a SparseBatch as lists, by sample and then by slot."""
    keys, offsets, size = batch.keys.tolist(), batch.offsets.tolist(), batch.batch_size
    spans = [range(b, len(offsets) - 1, size) for b in range(size)]
    return [[keys[offsets[i] : offsets[i + 1]] for i in span] for span in spans]


class DenseBag(torch.nn.Module):
    """HashEmbeddingBag as dense tables over a known vocabulary, with sparse gradients."""

    def __init__(self, slots, dim, keys, seed, pooling="sum", shared=None, init=0.01):
        super().__init__()
        self.slots, self.row = slots, {key: row for row, key in enumerate(keys)}
        self.table_of = {slot: (shared or {}).get(slot, slot) for slot in slots}
        self.pooling = pooling if isinstance(pooling, dict) else dict.fromkeys(slots, pooling)
        self.tables = torch.nn.ParameterDict(
            {
                name: torch.stack([first_row(seed, name, key, dim, init) for key in keys])
                for name in set(self.table_of.values())
            }
        )

    def forward(self, batch):
        pooled, size = [], batch.batch_size
        for slot in self.slots:
            first = batch.slots.index(slot) * size
            offsets = batch.offsets[first : first + size + 1]
            span = slice(offsets[0], offsets[-1])
            rows = torch.tensor([self.row[k] for k in batch.keys[span].tolist()], dtype=torch.int64)
            sums = functional.embedding_bag(
                rows,
                self.tables[self.table_of[slot]],
                offsets - offsets[0],
                mode="sum",
                sparse=True,
                per_sample_weights=None if batch.weights is None else batch.weights[span],
                include_last_offset=True,
            )
            power = {"sum": 0, "mean": 1, "sqrtn": 0.5}[self.pooling.get(slot, "sum")]
            pooled.append(sums / offsets.diff().clamp(min=1)[:, None] ** power)
        return torch.stack(pooled, 1)

    def assert_matches(self, bag, **tolerance):
        for name, table in self.tables.items():
            keys = bag.table(name).keys()
            assert len(keys)
            expected = table.detach()[[self.row[key] for key in keys.tolist()]]
            torch.testing.assert_close(bag.table(name).get(keys).cpu(), expected, **tolerance)


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps=1e-10, initial_accumulator_value=0.0):
        super().__init__(parameters, {"lr": lr})
        self.eps, self.initial = eps, initial_accumulator_value

    @torch.no_grad()
    def step(self):
        for table in self.param_groups[0]["params"]:
            gradient = table.grad.to_dense()
            sums = self.state[table].setdefault("sum", torch.full((len(table), 1), self.initial))
            sums += gradient.square().mean(1, keepdim=True)
            table -= self.param_groups[0]["lr"] * gradient / (sums.sqrt() + self.eps)


def keys_hashing_to(hashes):
    def unshift(value, bits):
        return value ^ value >> bits ^ value >> 2 * bits

    def unmix(value):
        value = unshift(value, 31) * pow(0x94D049BB133111EB, -1, 1 << 64) & M64
        return unshift(unshift(value, 27) * pow(0xBF58476D1CE4E5B9, -1, 1 << 64) & M64, 30)

    assert all(splitmix(unmix(hashed)) == hashed for hashed in hashes)
    return np.array([unmix(hashed) for hashed in hashes], np.uint64).view(np.int64).tolist()


def colliding_keys():
    """Keys with the same 32-bit tag, and the same home in a small index.

    Tags 0 and 1 resemble empty and erased entries, and the top home wraps round the index.
    """
    homes = [high - i for high in (9, M64 >> 32) for i in range(6)]
    return keys_hashing_to([home << 32 | tag for tag in (0, 1, 77) for home in homes])


def skip_to_row(table, row):
    """Make the next new key take this row. Those before stay untouched, so cost no host memory."""
    index = table._store.index
    index.reserve(row + 1000)
    index.raw.size.fill_(row)
    index._bound = type(index._bound)(row)


class FTRL(torch.optim.Optimizer):
    """Algorithm 1 of McMahan et al., an element at a time, on the rows that have a gradient."""

    def __init__(self, parameters, lr, beta=1.0, l1=0.0, l2=0.0):
        super().__init__(parameters, {"lr": lr})
        self.beta, self.l1, self.l2 = beta, l1, l2

    @torch.no_grad()
    def step(self):
        alpha = self.param_groups[0]["lr"]
        for table in self.param_groups[0]["params"]:
            gradient, sums = table.grad.coalesce(), self.state[table]
            for row, values in zip(gradient.indices()[0].tolist(), gradient.values(), strict=True):
                for column, g in enumerate(values.tolist()):
                    z, n = sums.get((row, column), (0.0, 0.0))
                    sigma = (math.sqrt(n + g * g) - math.sqrt(n)) / alpha
                    z, n = z + g - sigma * table[row, column].item(), n + g * g
                    sums[row, column] = z, n
                    rate = (self.beta + math.sqrt(n)) / alpha + self.l2
                    shrunk = z - math.copysign(self.l1, z)
                    table[row, column] = 0.0 if abs(z) <= self.l1 else -shrunk / rate
