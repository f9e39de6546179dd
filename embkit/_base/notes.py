"""What travels beside a batch's three fields: its samples' weights and users, and its task.

Notes are a plain dict, which any loader can pickle. A tensor in it has one value a sample.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor

from . import checks as check
from .keys import signed

Notes = dict[str, Any]

NO_NOTES: Notes = {}  # Notes are replaced, never changed, so batches share this one.
TASKS = ("binary", "regression")
NO_USER = signed(xxhash.xxh64_intdigest(b""))  # Empty text has no key, so its hash is free.
# What a sample has if others have the note and it does not.
_NEUTRAL = {"sample_weight": (1.0, torch.float32), "user": (NO_USER, torch.int64)}


def mapped(change: Callable[[Tensor], Any], notes: Notes) -> Notes:
    return {name: change(v) if isinstance(v, Tensor) else v for name, v in notes.items()}


def tensors_in(notes: Notes) -> dict[str, Tensor]:
    return {name: notes[name] for name in _NEUTRAL if name in notes}


def filled(notes: Notes, names: set[str], size: int) -> Notes:
    """Host notes that have a tensor of each of those names."""
    added = {
        name: torch.full((size,), value, dtype=dtype, device="cpu")
        for name, (value, dtype) in _NEUTRAL.items()
        if name in names and name not in notes
    }
    return notes | added


def checked_weights(weights: Any, size: int, device: torch.device) -> Tensor:
    """Their values are checked on the CPU alone, since looking would stall a GPU."""
    weights = check.tensor("sample_weight", weights, device).detach().float()
    check.shaped("sample_weight", weights, (size,))
    if weights.is_cpu:
        wrong = weights[~((weights >= 0) & (weights < math.inf))]
        if len(wrong):
            raise ValueError(f"sample_weight holds {wrong[0]:g}; expected finite and at least 0")
    return weights


def check_labels(name: str, labels: Tensor, task: str) -> None:
    """On a GPU this stalls."""
    is_right = labels.isfinite() if task == "regression" else (labels >= 0) & (labels <= 1)
    if is_right.all():
        return
    expected = "finite values"
    if task != "regression":
        expected = "0 or 1, or a probability. Other values need batch.annotated(task='regression')"
    raise ValueError(f"{name} holds {labels[~is_right][0].item()}; expected {expected}")
