"""Running a compiled function on several threads.

This calls Numba's thread pool directly. A `prange` loop would use the same pool, but takes a second
to compile for each kernel, and longer to launch.
"""

import contextlib
import multiprocessing
import os
import threading
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(64)
_ADDRESS = cgutils.voidptr_t

# The fields of what a launch's threads share. A task that raises clears the first.
_SUCCEEDED, _BODY, _TASKS, _ARGUMENTS = range(4)


class _Pool:
    """Numba's threads, as this process may use them."""

    def __init__(self) -> None:
        self.most_threads: int = numba.config.NUMBA_NUM_THREADS
        self._starting = threading.Lock()
        self._launching: contextlib.AbstractContextManager[Any] | None = None
        self._is_openmp = False

    def launching(self) -> contextlib.AbstractContextManager[Any]:
        """What a parallel launch must hold. The first call starts the threads."""
        if self._launching is None:
            with self._starting:
                launching = self._launching or _start_threads()
                self._is_openmp = numba.threading_layer() == "omp"
                self._launching = launching
        return self._launching

    def team_size(self, tasks: int) -> int:
        """How many threads to call on. Those beyond the number of tasks do nothing.

        GNU OpenMP ends the threads that a launch leaves out, and torch's next operator would have
        to start them again. So this asks for as many as torch does, up to NUMBA_NUM_THREADS.
        """
        if not self._is_openmp:
            return tasks
        return max(tasks, min(torch.get_num_threads(), self.most_threads))

    def after_fork(self) -> None:
        """OpenMP's threads do not survive a fork, and a child that calls on them dies or hangs."""
        self.most_threads = 1
        # torch may share the runtime whose threads we started.
        if self._is_openmp:
            torch.set_num_threads(1)


def _start_threads() -> contextlib.AbstractContextManager[Any]:
    threads = torch.get_num_threads()
    start_method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if torch.get_num_threads() != threads:  # The two can share one OpenMP runtime.
        torch.set_num_threads(threads)
    if start_method is None:  # Numba asked for it, which settles it. That is the program's choice.
        multiprocessing.set_start_method(None, force=True)
    reentrant = numba.threading_layer() != "workqueue"
    return contextlib.nullcontext() if reentrant else threading.Lock()


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.after_fork)


def _define_worker(context: Any, module: Any, body: Any, shared_type: Any) -> Any:
    """The function that the pool calls on each thread, with the signature of a NumPy ufunc's loop.

    The pool thinks that it is splitting an array of bytes at address 0. So a thread's "address"
    is the number of its first task, and its "length" is how many tasks it has.
    `body` is the signature of the function that does one task.
    """
    signature = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()] * 3 + [shared_type])
    worker = ir.Function(module, signature, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    address, length, _, shared = worker.args
    first = builder.load(address)
    body_address, tasks, arguments = (
        builder.load(cgutils.gep_inbounds(builder, shared, 0, field))
        for field in (_BODY, _TASKS, _ARGUMENTS)
    )
    body_type = context.call_conv.get_function_type(body.return_type, body.args)
    function = builder.inttoptr(body_address, body_type.as_pointer())
    with cgutils.for_range(builder, builder.load(length)) as loop:
        values = [builder.add(first, loop.index), tasks, *cgutils.unpack_tuple(builder, arguments)]
        status, _ = context.call_conv.call_function(
            builder, function, body.return_type, body.args, values
        )
        with builder.if_then(status.is_error):
            builder.store(_WORD(0), cgutils.gep_inbounds(builder, shared, 0, _SUCCEEDED))
    builder.ret_void()
    return worker


@intrinsic
def on_threads(
    typing: Any, team_size: Any, body: Any, body_address: Any, tasks: Any, arguments: Any
) -> Any:
    """Call `body(task, tasks, *arguments)` for each task, at once. Gives 0 if any raised.

    `body` gives only the signature, and the call goes to `body_address`. Linking the body in would
    have LLVM compile all of it again.
    """
    (body_signature,) = body.dispatcher.nopython_signatures

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        num_threads = args[0]
        num_tasks = args[3]
        fields = cgutils.make_anonymous_struct(builder, [_WORD(1), *args[2:]])
        shared = cgutils.alloca_once_value(builder, fields)
        worker = _define_worker(context, builder.module, body_signature, shared.type)
        address, length, stride = (
            cgutils.alloca_once_value(builder, value) for value in (_WORD(0), num_tasks, _WORD(1))
        )
        kind = ir.FunctionType(ir.VoidType(), [_ADDRESS] * 5 + [_WORD] * 3)
        parallel_for = cgutils.get_or_insert_function(builder.module, kind, "numba_parallel_for")
        pointers = [builder.bitcast(p, _ADDRESS) for p in (worker, address, length, stride, shared)]
        # There is no inner dimension, and one array.
        builder.call(parallel_for, [*pointers, _WORD(0), _WORD(1), num_threads])
        return builder.load(cgutils.gep_inbounds(builder, shared, 0, _SUCCEEDED))

    return types.int64(types.int64, body, types.int64, types.int64, arguments), generate
