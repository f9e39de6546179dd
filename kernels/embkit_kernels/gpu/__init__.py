"""The Triton back end. `embkit_kernels.Backend` says what each function does."""

from .gradients import reduce_gradients, weight_gradients
from .hashmap import erase, find, insert, rebuild
from .optim import update
from .pooling import pool
from .rows import init_rows, read_rows, write_rows

__all__ = [
    "erase",
    "find",
    "init_rows",
    "insert",
    "pool",
    "read_rows",
    "rebuild",
    "reduce_gradients",
    "update",
    "weight_gradients",
    "write_rows",
]
