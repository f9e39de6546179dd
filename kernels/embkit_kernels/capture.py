"""Whether work is being recorded into a CUDA graph, rather than run."""

import torch


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_lasting_memory(device: torch.device) -> None:
    """A capture runs nothing, so memory that outlasts a step would never be filled."""
    if is_capturing(device):
        raise RuntimeError(
            "a table cannot set memory aside during a CUDA graph's capture. Warm up first: "
            "make the same calls a few times, with batches of the same shape"
        )
