"""Whether work is being recorded into a CUDA graph, rather than run."""

import ctypes

import torch

_CPU = torch.device("cpu")


def is_capturing(device: torch.device) -> bool:
    if device == _CPU:  # A step asks several times, and reading `type` is slow.
        return False
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def capture_id(device: torch.device) -> int:
    """The running capture's number. torch does not show it, but the driver does."""
    stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
    status = ctypes.c_int()
    number = ctypes.c_uint64()
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuStreamGetCaptureInfo(stream, ctypes.byref(status), ctypes.byref(number))
    return number.value


def refuse_lasting_memory(device: torch.device) -> None:
    """A capture runs nothing, so memory that outlasts a step would never be filled."""
    if is_capturing(device):
        raise RuntimeError(
            "a table cannot set memory aside during a CUDA graph's capture. Warm up first: "
            "make the same calls a few times, with batches of the same shape"
        )
