"""A simulated GPU, for the host code that only runs on `cuda`.

Tensors on `cuda:0` lie in host memory, and Triton's interpreter runs the kernels. But CUDA's rules
hold, and breaking one raises:

- `operators.py`: devices do not mix, and some operators make the host wait.
- `streams.py`: work finishes late, so memory may be touched only by those that have waited for it.
- `graphs.py`: a capture runs nothing, may not wait, and freezes host values and addresses.

It says nothing about speed. Unlike a real one, it runs all of a backward on the caller's stream.
"""

from .device import is_simulated, simulated_gpu
from .streams import DeviceError

__all__ = ["DeviceError", "is_simulated", "simulated_gpu"]
