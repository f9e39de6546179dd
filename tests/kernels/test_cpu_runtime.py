"""Launching a Numba kernel, which is compiled for the types of its first call."""

import numpy as np
import pytest
from numba import float64

from embkit_kernels.cpu.memory import pointer
from embkit_kernels.cpu.runtime import Kernel
from embkit_kernels.cpu.threads import pool
from tests.kernel_types import check_kernel_types

TASKS = sorted({1, min(2, pool.most_threads)})


@Kernel
def _write(task, tasks, out, numbers):
    pointer(out, float64)[task] = numbers[0] + numbers[1] + task


@Kernel
def _allocate_in_last_task(task, tasks, size):
    return len(np.empty(size if task == tasks - 1 else 1, np.uint8))


@pytest.mark.parametrize("tasks", TASKS)
def test_narrow_numbers_in_a_first_call_do_not_narrow_later_ones(tasks):
    out = np.zeros(tasks)
    _write(tasks, out.ctypes.data, (np.int8(3), np.float32(0.5)))
    assert out.tolist() == [3.5 + task for task in range(tasks)]
    _write(tasks, out.ctypes.data, (2**40, 0.1))
    assert out.tolist() == [2**40 + 0.1 + task for task in range(tasks)]


@pytest.mark.parametrize("tasks", TASKS)
def test_a_task_that_runs_out_of_memory_raises_in_the_caller(tasks):
    _allocate_in_last_task(tasks, 8)
    with pytest.raises(MemoryError):
        _allocate_in_last_task(tasks, 2**62)


def test_threads_convert_numbers_to_the_types_of_a_first_call_on_one():
    out, write = np.zeros(TASKS[-1]), Kernel(_write._body)
    write(1, out.ctypes.data, (1, 0.5))
    write(len(out), out.ctypes.data, (2, 3))
    assert out.tolist() == [5 + task for task in range(len(out))]


def test_the_check_sees_a_float_where_there_was_an_int(monkeypatch):
    check_kernel_types(monkeypatch)
    out = np.zeros(1)
    _write(1, out.ctypes.data, (1, 0.5))
    with pytest.raises(AssertionError, match="_write"):
        _write(1, out.ctypes.data, (1.5, 0.5))
