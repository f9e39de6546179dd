"""Benchmarks beside FBGEMM, TorchRec and PyTorch, as records that you can plot or save."""

from ._contenders import Contender
from ._memory import allocations
from ._run import run
from ._scale import scale
from ._serve import serve
from ._workloads import Sample, Workload

__all__ = ["Contender", "Sample", "Workload", "allocations", "run", "scale", "serve"]
