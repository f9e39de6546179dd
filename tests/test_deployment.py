"""Where embkit is deployed: forks, thread pools, old processors and read-only disks.

Each test has a process of its own, since a failure here kills the interpreter.
"""

import os

import pytest

from tests.test_product import python

pytestmark = pytest.mark.slow

TABLE = """
import os, torch, embkit as ek
torch.set_num_threads(2)
keys = torch.arange(200_000)
rows = keys[:, None].float().expand(-1, 4)

def look_up(table):
    with torch.no_grad():
        assert torch.equal(table(keys), rows)

def filled():
    table = ek.HashEmbedding(4)
    table.set(keys, rows)
    return table
"""


def check(script, **environment):
    done = python("-c", TABLE + script, **{"NUMBA_NUM_THREADS": "2", **environment})
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_large_lookups_work_after_a_fork_and_leave_the_start_method_open():
    check("""
import multiprocessing, signal
tables = [filled(), ek.freeze(filled())]
for table in tables:
    look_up(table)
multiprocessing.set_start_method("spawn")

if (child := os.fork()) == 0:
    signal.alarm(100)
    for table in tables:
        look_up(table)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
look_up(tables[0])
""")


def test_threads_may_make_their_first_large_lookups_at_once():
    check(
        """
import threading, numba
from concurrent.futures import ThreadPoolExecutor
from embkit_kernels.cpu.threads import pool
pool.most_threads = 1  # Fill the table without starting Numba's threads.
table = filled()
pool.most_threads = 2
start = threading.Barrier(4)

def serve(_):
    start.wait()
    for _ in range(20):
        look_up(table)

list(ThreadPoolExecutor(4).map(serve, range(4)))
assert numba.threading_layer() == "workqueue"
""",
        NUMBA_THREADING_LAYER="workqueue",
    )


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_a_lookup_that_needs_few_threads_leaves_the_others_running():
    check(
        """
torch.set_num_threads(8)
table = filled()

def threads_after(count):
    with torch.no_grad():
        assert torch.equal(table(keys[:count]), rows[:count])
    keys.neg()  # torch starts any threads that it lacks.
    return set(os.listdir("/proc/self/task"))

counts = [len(keys), 5_000, 9_000, 13_000]
before = set.union(*map(threads_after, counts))
assert set.union(*map(threads_after, counts)) <= before
""",
        NUMBA_NUM_THREADS="8",
    )


def test_float16_works_on_a_processor_with_no_instructions_for_it():
    check(
        """
torch.set_num_threads(1)
halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).float()
between = (halves[:-1] + halves[1:]) / 2  # These are the ties.
values = torch.cat([halves, between, torch.randn(4096) * 1e-5, torch.randn(4097) * 1e5]).view(-1, 4)
table = ek.HashEmbedding(4, dtype=torch.float16).eval()
table.set(keys[: len(values)], values)
for found in (table.get(keys[: len(values)]), table(keys[: len(values)])):
    torch.testing.assert_close(found.float(), values.half().float(), rtol=0, atol=0, equal_nan=True)
""",
        NUMBA_CPU_NAME="generic",
    )


def test_with_no_writable_folder_kernels_compile_and_say_how_to_keep_them():
    done = check("""
import numba.core.caching

def read_only(locator):
    raise PermissionError("a read-only disk")

numba.core.caching._CacheLocator.ensure_cache_path = read_only
assert ek.HashMap().find(keys[:2]).tolist() == [-1, -1]
""")
    assert done.stderr.count("set NUMBA_CACHE_DIR") == 1


def test_importing_the_lab_leaves_matplotlibs_back_end():
    pytest.importorskip("ipywidgets")
    check("""
import matplotlib
matplotlib.use("svg")
import embkit.lab
embkit.lab.panel
assert matplotlib.get_backend() == "svg"
""")
