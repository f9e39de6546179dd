"""Running the CPU's kernels on chosen numbers of threads and tasks."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embkit_kernels.cpu import runtime


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[(3, 1), (7, 1), (5, 5), (9, 1), (8, 5)], ids=str)
def many_tasks(request, monkeypatch):
    """Make more tasks than there are cores, and give them to some threads in a random order.

    On one thread, the first task finds the others' runs unclaimed, and so takes them all.
    """
    most_tasks, threads = request.param
    launch, rng = runtime.Kernel.__call__, random.Random(0)

    def launch_shuffled(kernel, tasks, *arguments):
        if tasks == 1:
            return launch(kernel, 1, *arguments)
        kind = id(arguments[0]) if kernel._has_kind else 0
        body = kernel._serial.get(kind) or kernel._compile_serial(kind, arguments)
        order = rng.sample(range(tasks), tasks)
        list(executor.map(lambda task: body.call(task, tasks, *arguments), order))

    monkeypatch.setattr(runtime.Kernel, "__call__", launch_shuffled)
    monkeypatch.setattr(runtime, "_MIN_WORK", 64)
    monkeypatch.setattr(runtime.pool, "most_threads", most_tasks)
    monkeypatch.setattr(torch, "get_num_threads", lambda: most_tasks)
    with ThreadPoolExecutor(threads) as executor:
        yield
