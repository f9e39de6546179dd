"""Who is timed: embkit and its peers, each with its best ordinary settings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import optim
from .._frozen.freeze import freeze
from .._nn.bag import HashEmbeddingBag
from ._workloads import Sample, Workload

LR = 0.05
EPS = 1e-8


class Contender(nn.Module):
    """Subclass this to time your own embedding. Raise ImportError if it needs an absent package.

    Args:
        workload: the shapes.
        vectors: each slot's starting rows, `[ids_per_slot, dim]`, on the device to use.

    Attributes:
        name: its label in the records; by default the class's name.
        exact: whether `forward` must pool exactly those rows. If so, that is checked first.
        trains: False times the forward pass alone.
        rule: "sgd", "adagrad" or "rowwise_adagrad", to have a step at `lr` checked too.
    """

    name = ""
    exact = True
    _slack = 1  # How many times the usual rounding its answers may have.
    trains = True
    rule: str | None = None
    lr = LR

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        super().__init__()
        self.workload = workload

    def prepare(self, sample: Sample) -> Any:
        """What `forward` takes. Not timed."""
        return sample.batch

    def forward(self, prepared: Any) -> Tensor:
        """Pooled vectors, `[B, slots, dim]`."""
        raise NotImplementedError

    def step(self) -> None:
        """Apply and clear the gradients, unless backward already has."""

    def _whole_step(self, prepared: Any, upstream: Tensor) -> None:
        """What is checked and timed as a step."""
        self(prepared).backward(upstream)
        self.step()


class Embkit(Contender):
    name = "embkit"
    fused = True
    capturable = False

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        super().__init__(workload, vectors)
        self.bag = HashEmbeddingBag(
            workload.slot_names, workload.dim, seed=0, device=vectors[0].device
        )
        for slot, name in enumerate(workload.slot_names):
            self.bag.table(name).set(workload.keys(slot).to(self.bag.device), vectors[slot])
        self.rule = workload.optimizer
        flags = {"fused": self.fused, "capturable": self.capturable}
        self.optimizer: torch.optim.Optimizer
        if self.rule == "sgd":
            self.optimizer = optim.SGD(self.bag, LR, **flags)
        else:
            self.optimizer = optim.RowwiseAdagrad(self.bag, LR, eps=EPS, **flags)

    def forward(self, prepared: Any) -> Tensor:
        return self.bag(prepared)

    def step(self) -> None:
        self.optimizer.step()


class EmbkitGraph(Embkit):
    """The step as a CUDA graph. Its time includes copying each batch to the graph's inputs."""

    name = "embkit-graph"
    capturable = True

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        if not vectors[0].is_cuda or workload.min_ids != workload.max_ids or workload.new_ids:
            raise ValueError(f"{self.name} needs a GPU, bags of one length, and no new ids")
        super().__init__(workload, vectors)
        self.bag.reserve(self.bag.num_keys())
        self._inputs: Any = None
        self._graph: Any = None

    def _whole_step(self, prepared: Any, upstream: Tensor) -> None:
        if self._inputs is None:  # The first step is the warm-up.
            self._inputs = prepared._map(Tensor.clone)
            super()._whole_step(prepared, upstream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                super()._whole_step(self._inputs, upstream)
        self._inputs.keys.copy_(prepared.keys)
        self._inputs.offsets.copy_(prepared.offsets)
        self._graph.replay()


class EmbkitFrozen(Contender):
    name = "embkit-frozen"
    trains = False

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        super().__init__(workload, vectors)
        self.bag = freeze(Embkit(workload, vectors).bag)

    def forward(self, prepared: Any) -> Tensor:
        return self.bag(prepared)


class TorchBag(Contender):
    """One `nn.EmbeddingBag` for all slots, with sparse gradients. torch has no row-wise Adagrad."""

    name = "nn.EmbeddingBag"

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        super().__init__(workload, vectors)
        self.bag = nn.EmbeddingBag.from_pretrained(
            torch.cat(list(vectors)),
            freeze=False,
            mode="sum",
            sparse=True,
            include_last_offset=True,
        )
        self.rule = "sgd" if workload.optimizer == "sgd" else "adagrad"
        self.optimizer: torch.optim.Optimizer
        if self.rule == "sgd":
            self.optimizer = torch.optim.SGD(self.bag.parameters(), LR)
        else:
            self.optimizer = torch.optim.Adagrad(self.bag.parameters(), LR, eps=EPS)

    def prepare(self, sample: Sample) -> Any:
        counts = sample.batch.offsets[:: self.workload.batch_size].diff()
        slots = torch.repeat_interleave(counts)
        return sample.rows + slots * self.workload.ids_per_slot, sample.batch.offsets

    def forward(self, prepared: Any) -> Tensor:
        return self.bag(*prepared).view(self.workload.slots, -1, self.workload.dim).transpose(0, 1)

    def step(self) -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            self.optimizer.step()
        self.optimizer.zero_grad()


class Fbgemm(Contender):
    """TorchRec's engine: fixed tables, with the optimiser fused into backward."""

    name = "fbgemm"

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        super().__init__(workload, vectors)
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        device = vectors[0].device
        self.rule = workload.optimizer
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if device.type == "cuda":
            place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        self.tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.ids_per_slot, workload.dim, *place)] * workload.slots,
            optimizer=getattr(tbe.OptimType, f"EXACT_{self.rule.upper()}"),
            learning_rate=LR,
            eps=EPS,
            device=device,
        )
        for table, rows in zip(self.tables.split_embedding_weights(), vectors, strict=True):
            table.copy_(rows)

    def prepare(self, sample: Sample) -> Any:
        return sample.rows, sample.batch.offsets

    def forward(self, prepared: Any) -> Tensor:
        return self.tables(*prepared).view(-1, self.workload.slots, self.workload.dim)


class TorchRecMch(Fbgemm):
    """How TorchRec takes raw ids: managed collision hashing in front of FBGEMM."""

    name = "torchrec-mch"
    exact = False  # it chooses its own rows, and ids share one until they are admitted

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        from torchrec.modules import mc_modules

        super().__init__(workload, vectors)
        self.maps = nn.ModuleList(
            mc_modules.MCHManagedCollisionModule(
                zch_size=workload.ids_per_slot,
                device=vectors[0].device,
                eviction_policy=mc_modules.LFU_EvictionPolicy(),
                eviction_interval=4,
            )
            for _ in vectors
        )

    def prepare(self, sample: Sample) -> Any:
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

        batch = sample.batch
        jagged = KeyedJaggedTensor(list(batch.slots), batch.keys, offsets=batch.offsets)
        return [{slot: ids} for slot, ids in jagged.to_dict().items()], batch.offsets

    def forward(self, prepared: Any) -> Tensor:
        slots, offsets = prepared
        remapped = [remap(slot) for remap, slot in zip(self.maps, slots, strict=True)]
        rows = torch.cat([ids.values() for slot in remapped for ids in slot.values()])
        return super().forward((rows, offsets))


CONTENDERS = {kind.name: kind for kind in (Embkit, EmbkitFrozen, Fbgemm, TorchBag, TorchRecMch)}
ON_REQUEST = {EmbkitGraph.name: EmbkitGraph}  # These suit only some devices and workloads.
