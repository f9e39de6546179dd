"""A table that is made and called as `nn.EmbeddingBag` is."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from embkit_kernels.layout import MEAN, SUM

from .._base import checks as check
from .._base.batch import check_offsets, offsets_from
from .._base.guards import eager
from .embedding import HashEmbedding
from .lookup import look_up
from .pooling import Feedback, OutputLayout
from .retrieval import SingleTable

_TABLE_OPTIONS = ("seed", "init", "capacity", "admit", "evict")
_NO_SIZE = "a hash table has no num_embeddings, since it grows as ids arrive"
_REFUSED = {
    "num_embeddings": f"{_NO_SIZE}; leave it out",
    "_weight": "in place of _weight, use EmbeddingBag.from_pretrained(weight, freeze=False)",
}


class TorchCall(SingleTable):
    """`nn.EmbeddingBag`'s forward pass, on a table that trains or on a frozen one."""

    OPTIONS = (
        "mode",
        "padding_idx",
        "include_last_offset",
        "max_norm",
        "norm_type",
        "scale_grad_by_freq",
    )
    mode: str
    padding_idx: int | None
    include_last_offset: bool
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool

    @property
    def embedding_dim(self) -> int:
        return self.dim

    def _pooled(self, keys: Tensor, offsets: Tensor, weights: Tensor | None, how: int) -> Tensor:
        raise NotImplementedError

    def _vectors(self, keys: Tensor) -> Tensor:
        """One for each id, within `max_norm`."""
        raise NotImplementedError

    def _within_max_norm(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors, shortened by torch's formula; and which of them that changed."""
        assert self.max_norm is not None
        norms = vectors.norm(self.norm_type, dim=1, keepdim=True)
        is_long = norms > self.max_norm
        return torch.where(is_long, vectors * self.max_norm / (norms + 1e-7), vectors), is_long[
            :, 0
        ]

    def _offsets(self, keys: Tensor, offsets: Tensor | None) -> Tensor:
        """Where each bag starts, and where the last one ends."""
        if keys.ndim == 2:
            if offsets is not None:
                raise ValueError("input is 2-D, with a bag in each line, so offsets must be None")
            return torch.arange(keys.shape[0] + 1, device=keys.device) * keys.shape[1]
        if keys.ndim != 1:
            raise ValueError(f"input must be 1-D or 2-D, got {check.describe(keys)}")
        offsets = check.int64s("offsets", offsets, keys.device)
        check.shaped("offsets", offsets, (offsets.numel(),))
        if not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), keys.shape[0])])
        # Looking would stall a GPU, and kernels are safe with any offsets.
        if not offsets.numel() or (offsets.is_cpu and not is_compiling()):
            check_offsets("offsets", offsets, keys.shape[0])
        return offsets

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool bags into `[B, dim]`: the lines of a 2-D input, or a 1-D one cut at `offsets`."""
        keys = check.int64s("input", input, self.device)
        offsets = self._offsets(keys, offsets)
        weights = per_sample_weights
        if weights is not None:
            if self.mode != "sum":
                raise ValueError(f"per_sample_weights need mode='sum', got {self.mode!r}")
            weights = check.float32s("per_sample_weights", weights, keys.shape, self.device)
            weights = weights.view(-1)
        keys = keys.view(-1)
        if self.padding_idx is not None:
            is_id = keys != self.padding_idx
            offsets = offsets_from(is_id)[offsets.clamp(0, keys.shape[0])]
            keys = keys[is_id]
            weights = None if weights is None else weights[is_id]

        if self.mode != "max" and self.max_norm is None and not self.scale_grad_by_freq:
            return self._pooled(keys, offsets, weights, SUM if self.mode == "sum" else MEAN)
        # The pooling kernel has none of those options, so torch pools.
        vectors = self._vectors(keys)
        return functional.embedding_bag(
            torch.arange(keys.shape[0], device=keys.device),
            vectors,
            offsets.clamp(0, keys.shape[0]),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(vectors.dtype),
            include_last_offset=True,
        )

    def extra_repr(self) -> str:
        return f"{self.dim}, mode={self.mode!r}"


class EmbeddingBag(TorchCall, HashEmbedding):  # type: ignore[misc]
    """`nn.EmbeddingBag` for any int64 ids, with the methods of a `HashEmbedding`.

    Its rows are not parameters, so train them with an optimiser from `embkit.optim`.

    Args:
        dim: the width of a vector. It may be given as `embedding_dim`.
        mode: "sum", "mean" or "max".
        padding_idx: a key that is left out of its bag. Here -1 is that key, and not the last row.
        include_last_offset, max_norm, norm_type, scale_grad_by_freq, device, dtype: as in torch.
        sparse: has no effect, since gradients are always sparse.
        **table: `seed`, `init`, `capacity`, `admit` or `evict`, as for `HashEmbedding`.
    """

    def __init__(
        self,
        dim: int | None = None,
        mode: str = "mean",
        *,
        embedding_dim: int | None = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **table: Any,
    ) -> None:
        for name in table:
            if name not in _TABLE_OPTIONS:
                raise TypeError(_REFUSED.get(name, f"EmbeddingBag has no argument {name!r}"))
        if isinstance(mode, int) or (dim is not None and embedding_dim is not None):
            raise TypeError(f"{_NO_SIZE}; write EmbeddingBag({embedding_dim or mode})")
        check.choice("mode", mode, ("sum", "mean", "max"))
        check.choice("include_last_offset", include_last_offset, (False, True))
        check.choice("scale_grad_by_freq", scale_grad_by_freq, (False, mode != "max"))
        check.choice("sparse", sparse, (False, True))
        if padding_idx is not None:
            padding_idx = check.integer("padding_idx", padding_idx, -(1 << 63), (1 << 63) - 1)
        if getattr(table.get("evict"), "_COUNTERS", 0) > 1:
            raise ValueError("this evict needs clicks, which only a HashEmbeddingBag's call takes")
        width: Any = embedding_dim if dim is None else dim
        dtype = dtype or torch.float32
        HashEmbedding.__init__(self, width, device=device, dtype=dtype, **table)
        self.to(dtype)  # As in torch, outputs have that dtype too.
        self.mode = mode
        self.padding_idx = padding_idx
        self.include_last_offset = include_last_offset
        self.max_norm = None if max_norm is None else check.number("max_norm", max_norm)
        self.norm_type = (
            norm_type if norm_type == torch.inf else check.number("norm_type", norm_type)
        )
        self.scale_grad_by_freq = scale_grad_by_freq

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A copy in which row i is the key i. With `freeze`, it neither learns nor adds keys.

        The options are the constructor's. A negative `padding_idx` counts from the last row.
        """
        if check.floats("embeddings", embeddings).ndim != 2:
            raise ValueError(f"embeddings must be 2-D, got {check.describe(embeddings)}")
        size, dim = embeddings.shape
        if (padding := options.get("padding_idx")) is not None:
            options["padding_idx"] = check.integer("padding_idx", padding, -size, size - 1) % size
        like: Any = {"device": embeddings.device, "dtype": embeddings.dtype, "capacity": size}
        bag = cls(dim, **like | options)
        bag.set(torch.arange(size, device=bag.device), embeddings.to(bag.device))
        return bag.requires_grad_(not freeze)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "num_embeddings"):
            raise AttributeError(f"a hash table has no {name}; use get, set, keys and num_keys")
        return super().__getattr__(name)

    @eager
    def _pooled(self, keys: Tensor, offsets: Tensor, weights: Tensor | None, how: int) -> Tensor:
        size = len(offsets) - 1
        layout = OutputLayout(((self._table_id, 0, how),), 1, self._table_ids)
        feedback = Feedback(self._events((size,), None, None), size)
        out = look_up(self._store, layout, self.training, keys, offsets, weights, feedback=feedback)
        return out.view(size, self.dim)

    @eager
    def _vectors(self, keys: Tensor) -> Tensor:
        looked_up = self._look_up(keys, None, (None, None))
        values = looked_up.detach()
        carrier = looked_up - values  # It is zero, and carries the gradient.
        if self.max_norm is not None:  # torch shortens the stored rows, outside autograd.
            values, changed = self._within_max_norm(values)
            self.set(keys[changed], values[changed])
        if self.scale_grad_by_freq:
            _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
            carrier = carrier / counts[inverse, None]
        return values + carrier
