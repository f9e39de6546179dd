"""Every kind of table, and a short run on it, through public names alone.

`write.py` runs these under a release's own code, and `test_stored.py` under today's.
Changing a case would part it from its fixture, so add new ones instead.
"""

import random

import torch

import embkit as ek

SLOTS = ["user", "item", "seen"]
KEYS = [0, -1, -(1 << 63), (1 << 63) - 1, *range(1, 21)]
DECAY = ek.ScoreDecay(decay=0.9, delete_threshold=0.3, base_threshold=0.5)


def embedding(optimizer, **options):
    table = ek.HashEmbedding(4, seed=5, init=0.5, **options)
    return table, [optimizer(table)]


def bag(optimizer=ek.optim.Adagrad, **options):
    table = ek.HashEmbeddingBag(SLOTS, 4, seed=6, init=0.5, shared={"seen": "item"}, **options)
    return table, [optimizer(table)]


def two_optimizers():
    table = ek.HashEmbeddingBag(SLOTS, 4, seed=7, pooling={"item": "mean", "seen": "sqrtn"})
    table.table("seen").set(torch.tensor(KEYS), torch.ones(len(KEYS), 4))
    table.table("seen").requires_grad_(False)
    return table, [ek.optim.Adam(table.table("user")), ek.optim.SGD(table.table("item"))]


def cast():
    table, optimizers = bag()
    return table.double(), optimizers


def tiered():
    table, optimizers = bag()
    return ek.tier(table, pass_size=5), optimizers


def fixed_range(**options):
    table = ek.ShardedEmbedding(21, 4, seed=8, reduce="mean", **options)
    return table, [ek.optim.Adagrad(table)]


def model(kind, **options):
    torch.manual_seed(0)
    network = kind(SLOTS, 2, num_dense=1, hidden=[3], seed=9, **options)
    return network, [ek.optim.Adagrad(network), torch.optim.SGD(network.parameters(), 0.01, 0.9)]


def sharded(**options):
    table, optimizers = bag(**options)
    return ek.shard(table), optimizers


TABLES = {
    "float32": lambda: embedding(ek.optim.SGD),
    "float16": lambda: embedding(ek.optim.Adagrad, dtype=torch.float16),
    "bfloat16": lambda: embedding(ek.optim.RowwiseAdagrad, dtype=torch.bfloat16),
    "float64": lambda: embedding(ek.optim.Adam, dtype=torch.float64),
    "two-optimizers": two_optimizers,
    "cast": cast,
    "counters": lambda: bag(counters=["conversion"]),
    "cvm": lambda: bag(
        ek.optim.CTRAdagrad,
        cvm=ek.CVM(threshold_vec=[0.3, 0.5, 0.1], quant_ratio=0),
        rows=ek.CTRRows(share=2, embedx_threshold=2),
    ),
    "exact-lru": lambda: bag(admit=ek.MinCount(2), evict=ek.LRU(16)),
    "sketch-ttl": lambda: bag(admit=ek.MinCount(2, sketch_bytes=512), evict=ek.TTL(2)),
    "lfu": lambda: bag(evict=ek.LFU(16)),
    "score-decay": lambda: bag(evict=DECAY),
    "tiered": tiered,
    "fixed-range": fixed_range,
    "dcnv2": lambda: model(ek.models.DCNv2, rank=2),
    "din": lambda: model(ek.models.DIN, history="seen", target="item", max_len=2, attention=[2]),
}
ON_TWO_RANKS = {
    "sharded": lambda: sharded(admit=ek.MinCount(2), evict=ek.TTL(2), counters=["click"]),
    "sharded-range": lambda: fixed_range(bounds=[0, 6, 21]),
}
# The table to freeze, and the options of `freeze`.
FROZEN = {
    "frozen-float32": ("float32", {}),
    "frozen-float16": ("two-optimizers", {"dtype": torch.float16}),
    "frozen-bfloat16": ("bfloat16", {}),
    "frozen-float64": ("cast", {}),
    "frozen-int8": ("cvm", {"dtype": torch.int8, "min_count": 2}),
    "frozen-din": ("din", {}),
}


def batch(step, size=6):
    rng = random.Random(step)

    def bags(most):
        # `random()` alone is promised to give the same numbers in every Python.
        lengths = [1 + int(most * rng.random()) for _ in range(size)]
        return [[KEYS[int(len(KEYS) * rng.random() ** 2)] for _ in range(n)] for n in lengths]

    sparse = ek.SparseBatch.from_lists({"user": bags(1), "item": bags(1), "seen": bags(3)})
    dense = torch.tensor([[rng.random()] for _ in range(size)])
    labels = torch.tensor([float(rng.random() < 0.4) for _ in range(size)])
    return ek.Batch(sparse, dense, labels)


def forward(module, inputs):
    if hasattr(module, "bag"):
        return module(inputs)
    if isinstance(module, ek.ShardedEmbedding):
        return module(inputs.sparse.keys % 21)
    if not hasattr(module, "slots"):
        return module(inputs.sparse.keys)
    names = ["clicks", "conversions"][: max(len(module.counters) - 1, 0)]
    return module(inputs.sparse, **dict.fromkeys(names, inputs.labels))


def train(module, optimizers, steps, device="cpu"):
    for step in steps:
        for optimizer in optimizers:
            optimizer.zero_grad()
        (forward(module, batch(step).to(device)) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


def state_of(module, optimizers):
    return {"module": module.state_dict(), "optimizers": [o.state_dict() for o in optimizers]}


LOG = "click,user,genres,price\n" + "".join(
    f"{int(n % 3 == 0)},u{n % 7},g{n % 3}|g{n % 5},{n % 11}.5\n" for n in range(40)
)
REQUEST = {"user": "u3", "genres": "g1|g4", "price": 2.5}
