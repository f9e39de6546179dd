"""Dense tensors that `fully_shard` has split over ranks, as torch's `DTensor`."""

import sys
from typing import Any

from torch import Tensor


def mesh_of(value: Any) -> Any:
    """The ranks that a value is split over; or None, if it is no DTensor."""
    # Importing this takes long, and no DTensor can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return value.device_mesh if module and isinstance(value, module.DTensor) else None


def whole(value: Any) -> Any:
    """A DTensor gathered from its ranks, which is collective. Anything else is left as it is."""
    return value if mesh_of(value) is None else value.full_tensor()


def split_like(value: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that every rank has whole, if `like` is a DTensor."""
    mesh = mesh_of(like)
    if mesh is None:
        return value
    from torch.distributed.tensor import distribute_tensor

    placements = like.placements if value.shape == like.shape else None  # None replicates it.
    return distribute_tensor(value, mesh, placements, src_data_rank=None)
