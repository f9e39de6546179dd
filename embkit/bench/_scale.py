"""Sharded steps on real ranks: where their time goes, and what they send."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from .._base import checks as check
from .._base.ranks import Ranks
from .._base.torch_internals import TorchDispatchMode
from .._distributed.launch import cores, launch
from .._distributed.sharding import shard
from .._nn import lookup, pooling
from ..models._base import tower as tower_of
from ._check import check_answer
from ._contenders import EPS, LR, Contender, Embkit
from ._records import Record, environment
from ._run import BATCHES, one_step, starting_point, summary, timed
from ._stages import StageTimer
from ._workloads import Sample, Workload, resolve

MODES = ("strong", "weak", "table")
STAGES = ("routing", "exchange", "lookup", "dense")


class Sharded(Embkit):
    def __init__(self, workload: Workload, vectors: Sequence[Tensor], **options: Any) -> None:
        super().__init__(workload, vectors)
        shard(self.bag, **options)
        if options.get("wire_dtype"):
            self._slack = 30


class TorchRecTableWise(Contender):
    """Whole tables dealt evenly to the ranks, with the fused optimiser."""

    name = "torchrec"

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        import torchrec
        from fbgemm_gpu.split_embedding_configs import EmbOptimType
        from torchrec.distributed import embeddingbag, sharding_plan, types

        super().__init__(workload, vectors)
        device = vectors[0].device
        names = workload.slot_names
        self.rule = workload.optimizer
        shape = {"num_embeddings": workload.ids_per_slot, "embedding_dim": workload.dim}
        tables = [torchrec.EmbeddingBagConfig(name=n, feature_names=[n], **shape) for n in names]
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        rule = getattr(EmbOptimType, f"EXACT_{self.rule.upper()}")
        sharder = embeddingbag.EmbeddingBagCollectionSharder(
            fused_params={"optimizer": rule, "learning_rate": LR, "eps": EPS}
        )
        size = distributed.get_world_size()
        places = {
            name: sharding_plan.table_wise(i * size // len(names), compute_kernel="fused")
            for i, name in enumerate(names)
        }
        plan = sharding_plan.construct_module_sharding_plan(
            bags, places, sharder, size, size, device.type
        )
        self.bags = torchrec.distributed.DistributedModelParallel(
            bags, device=device, plan=types.ShardingPlan({"": plan}), sharders=[sharder]
        )
        state = self.bags.state_dict()
        for name, rows in zip(names, vectors, strict=True):
            for part in state[f"embedding_bags.{name}.weight"].local_shards():
                part.tensor.copy_(rows)

    def prepare(self, sample: Sample) -> Any:
        from torchrec import KeyedJaggedTensor

        batch = sample.batch
        return KeyedJaggedTensor(
            list(batch.slots), sample.rows, lengths=batch.offsets.diff()
        ).sync()

    def forward(self, prepared: Any) -> Tensor:
        pooled = self.bags(prepared).wait()
        return pooled.values().view(-1, self.workload.slots, self.workload.dim)


class _Traffic(TorchDispatchMode):
    """Counts the bytes that all-to-all calls hand over for other ranks."""

    sent = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.__name__.startswith(("alltoall_base", "all_to_all_single")):
            given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False))
            values = given["input"]
            splits = given["input_split_sizes"]
            own = splits[distributed.get_rank()] if splits else len(values) // Ranks().size
            self.sent += (len(values) - own) * math.prod(values.shape[1:]) * values.element_size()
        return operator(*args, **(kwargs or {}))


class _Model:
    """The sharded bag under a tower."""

    def __init__(self, tables: Sharded) -> None:
        self.tables = tables
        self.device = tables.bag.device
        tower = tower_of([tables.workload.slots * tables.workload.dim, 128, 64], 1, self.device)
        self.tower = nn.parallel.DistributedDataParallel(tower)
        self.optimizer = torch.optim.SGD(tower.parameters(), 1e-4)

    def step(self, batch: Any) -> None:
        self.optimizer.zero_grad()
        self.tower(self.tables(batch).flatten(1)).tanh().mean().backward()
        self.optimizer.step()
        self.tables.step()

    def stages(self, batches: Sequence[Any]) -> dict[str, float]:
        """Mean milliseconds by stage, from steps of their own: a GPU must stop after each stage."""
        shards = self.tables.bag._store.shards
        timer = StageTimer(self.device, rest="dense")
        with (
            timer.watching("lookup", self.tables, "forward"),
            timer.watching("lookup", lookup._Pool, "backward"),
            timer.watching("lookup", pooling, "add_pending"),
            timer.watching("lookup", self.tables, "step"),
            timer.watching("routing", shards, "begin_lookup"),
            timer.watching_transfer("exchange", shards, "start_all_to_all"),
            timer.watching_transfer("exchange", shards, "start_all_reduce"),
        ):
            for batch in batches:
                self.step(batch)
            timer.settle()
        return {stage: timer.seconds[stage] * 1e3 / len(batches) for stage in STAGES}


def _measure(spec: Workload, modes: Sequence[str], peer: bool, rounds: int) -> list[Record]:
    ranks = Ranks()
    device = check.resolve_device("cuda" if torch.cuda.is_available() else "cpu")
    vectors, upstream = starting_point(spec, device)
    same = spec._sample(np.random.default_rng(0), device)
    built = dict[str, Any]()
    kinds: dict[str, Any] = {"embkit": Sharded}
    if peer:
        kinds["embkit-table"] = partial(Sharded, partition="table")
        kinds["embkit-table-bf16"] = partial(Sharded, partition="table", wire_dtype=torch.bfloat16)
        kinds["torchrec"] = TorchRecTableWise
    for name, kind in kinds.items():
        try:
            built[name] = kind(spec, vectors)
        except ImportError:
            continue
        check_answer(name, built[name], same, vectors, upstream)  # equal gradients, averaged
    bag = built["embkit"].bag
    model = _Model(built["embkit"])
    held = ranks.all_gather_object(len(bag._store.index))

    records = []
    for mode in modes:
        size = max(1, spec.batch_size // ranks.size) if mode == "strong" else spec.batch_size
        own = dataclasses.replace(spec, batch_size=size)
        random = np.random.default_rng(ranks.rank)
        samples = [own._sample(random, device) for _ in range(BATCHES)]
        actions: dict[str, Callable[..., None]] = {"embkit": model.step}
        if mode == "table":
            actions = {name: partial(one_step, each, upstream) for name, each in built.items()}
        times = {name: list[float]() for name in actions}
        sent = {}
        for turn in range(rounds + 1):
            for name, action in actions.items():
                inputs = [built[name].prepare(sample) for sample in samples]
                ranks.all_gather_object(None)  # start together
                if turn:
                    times[name] += [timed(partial(action, each), device) for each in inputs]
                    continue
                with _Traffic() as traffic:
                    for each in inputs:
                        action(each)
                sent[name] = traffic.sent
        spent = model.stages([sample.batch for sample in samples]) if mode != "table" else {}

        ids = sum(len(sample.rows) for sample in samples) // BATCHES
        shape = dataclasses.asdict(own) | {"ids_per_batch": ids, "ranks": ranks.size}
        label = f"{shape.pop('name')}-x{ranks.size}"
        for name in kinds if mode == "table" else actions:
            record: Record = {
                "workload": label,
                "mode": mode,
                "contender": name,
                "status": "absent",
            }
            if name in actions:
                record |= {"status": "ok"} | summary(
                    np.max(ranks.all_gather_object(times[name]), 0)
                )
                record["sent_bytes"] = int(np.mean(ranks.all_gather_object(sent[name]))) // BATCHES
            if name == "embkit":
                # Each id that another rank owns would go out, and fetch a row, and send a gradient.
                record["naive_bytes"] = ids * (ranks.size - 1) * (8 + 8 * spec.dim) // ranks.size
                record["largest_share"] = round(max(held) / sum(held), 4)
            for stage, taken in spent.items():
                record[f"{stage}_ms"] = float(f"{np.mean(ranks.all_gather_object(taken)):.4g}")
            records.append(record | shape | environment(device))
    return records


def scale(
    workload: str | Workload = "ragged",
    ranks: Sequence[int] = (1, 2),
    modes: Sequence[str] = MODES,
    *,
    device: str | None = None,
    rounds: int = 3,
    **changes: Any,
) -> list[Record]:
    """Launch each number of ranks, and time a sharded training step: its slowest rank's.

    Records are as for `run`, with the `sent_bytes` of one rank's all-to-all calls a step, and the
    `naive_bytes` of a row for each occurrence. `cores` says how many the ranks had between them.

    Args:
        workload, rounds, **changes: as for `run`.
        ranks: the numbers of ranks to try.
        modes: "strong" splits the workload's batch among the ranks, and "weak" gives it to each.
            Both add a tower under DDP, and split the time into `routing_ms`, `exchange_ms`,
            `lookup_ms` and `dense_ms`. "table" is "weak" with no tower. It adds
            `partition="table"`, exact and with bfloat16 traffic, and TorchRec's table-wise plan.
        device: as for `launch`. By default GPUs, if there are enough for the most ranks.
    """
    spec = resolve(workload, changes)
    modes = check.names("modes", modes)
    if spec.cvm or spec.new_ids:
        raise ValueError(f"workload {spec.name!r} cannot be sharded; expected one such as 'ragged'")
    for mode in modes:
        check.choice("each of modes", mode, MODES)
    sizes = [check.integer("each of ranks", size, 1) for size in ranks]
    device = device or ("cuda" if torch.cuda.device_count() >= max(sizes, default=1) else "cpu")
    check.integer("rounds", rounds, 1)
    return [
        record | {"cores": len(cores())}
        for size in sizes
        for record in launch(
            _measure, size, spec, modes, "table" in modes and size > 1, rounds, device=device
        )[0]
    ]
