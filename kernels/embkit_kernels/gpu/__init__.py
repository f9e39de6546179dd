"""The Triton back end. `embkit_kernels.Backend` says what each function does."""

from .attention import attention_inputs, attention_inputs_backward
from .counting import sketch_rows, tally
from .cvm import cvm_pool, cvm_spread
from .entries import Entries
from .frozen import frozen_find
from .fused import reduce_and_update
from .gradients import reduce_gradients, scatter_gradients, weight_gradients
from .grouping import detach_ids
from .hashmap import erase, find, insert, rebuild
from .optim import ctr_update, update
from .pooling import frozen_pool, pool
from .routing import owners, route
from .rows import init_rows, read_rows, write_rows

new_entries = Entries

__all__ = [
    "attention_inputs",
    "attention_inputs_backward",
    "ctr_update",
    "cvm_pool",
    "cvm_spread",
    "detach_ids",
    "erase",
    "find",
    "frozen_find",
    "frozen_pool",
    "init_rows",
    "insert",
    "new_entries",
    "owners",
    "pool",
    "read_rows",
    "rebuild",
    "reduce_and_update",
    "reduce_gradients",
    "route",
    "scatter_gradients",
    "sketch_rows",
    "tally",
    "update",
    "weight_gradients",
    "write_rows",
]
