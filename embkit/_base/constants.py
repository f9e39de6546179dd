"""Small tensors that kernels read at every call."""

import functools

import torch
from torch import Tensor


@functools.cache
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once, as a copy to a GPU stalls. Never freed, as a CUDA graph may point at it."""
    return torch.tensor(values, dtype=dtype, device=device)
