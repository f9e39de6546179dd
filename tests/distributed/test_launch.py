"""Starting ranks: by `launch`, and by torchrun."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import distributed

import embkit as ek

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}", "GLOO_SOCKET_IFNAME": "lo"}


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def misbehave(folder, how):
    (folder / str(os.getpid())).touch()
    distributed.barrier()
    if distributed.get_rank() == 1 and how != "sleep":
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("planted")
    if how == "raise":
        distributed.barrier()  # fails too, but later
    time.sleep(600)


def pids(folder):
    return [path.name for path in folder.iterdir()]


@pytest.mark.slow
def test_a_local_function_runs_on_each_rank(capsys):
    offset = 10

    def job(factor):
        print("héllo from", distributed.get_rank())
        distributed.all_reduce(total := torch.tensor(distributed.get_rank() + 1))
        return distributed.get_rank() + offset, total * factor, os.sched_getaffinity(0)

    first, second = ek.launch(job, 2, 5, device="cpu")
    assert (first[:2], second[:2]) == ((10, 15), (11, 15))
    assert len(os.sched_getaffinity(0)) < 2 or not first[2] & second[2]
    assert sorted(capsys.readouterr().out.splitlines()) == ["héllo from 0", "héllo from 1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)rank 1 raised.*misbehave.*planted"),
        ("kill", "rank 1 was killed by signal 9"),
    ],
)
def test_a_failing_rank_stops_the_others(tmp_path, how, message):
    with pytest.raises(RuntimeError, match=message):
        ek.launch(misbehave, 2, tmp_path, how, device="cpu")
    assert len(pids(tmp_path)) == 2 and not any(map(is_running, pids(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_parent(tmp_path, ending):
    script = (
        "import embkit, pathlib, signal, sys; from tests.distributed.test_launch import misbehave;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "embkit.launch(misbehave, 2, pathlib.Path(sys.argv[1]), 'sleep', device='cpu')"
    )
    (folder := tmp_path / "pids").mkdir()
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script, folder], env=environment) as parent:
        wait_for(lambda: len(pids(folder)) == 2)
        parent.send_signal(ending)
    wait_for(lambda: not any(map(is_running, pids(folder))))


def test_arguments_must_be_picklable():
    with pytest.raises(TypeError, match="picklable"):
        ek.launch(print, 1, threading.Lock())


def test_a_world_needs_a_rank():
    with pytest.raises(ValueError, match="world_size"):
        ek.launch(print, 0)


def test_each_rank_needs_a_gpu_of_its_own():
    with pytest.raises(ValueError, match="GPUs"):
        ek.launch(print, 99, device="cuda")


# A thread of Gloo's that frees a tensor while Python shuts down aborts the process, now and then.
COUNT_THREADS_AT_EXIT = """
import atexit, time
from pathlib import Path

@atexit.register
def count():
    time.sleep(1)  # The system lists a thread for a moment after it has ended.
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    print(f"{sum('gloo_runloop' in name for name in names)} of Gloo's threads left")
"""


def test_gloos_threads_end_before_a_rank_does(capsys):
    def train():
        exec(COUNT_THREADS_AT_EXIT, {})
        torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports much of torch.

    ek.launch(train, 1)
    assert capsys.readouterr().out == "0 of Gloo's threads left\n"


@pytest.mark.slow
def test_train_runs_on_two_nodes(tmp_path):
    worker = COUNT_THREADS_AT_EXIT + "import runpy; runpy.run_module('embkit', run_name='__main__')"
    (tmp_path / "worker.py").write_text(worker)
    lines = [f"{int(n % 7 < 3)},u{n % 7},i{n % 31}" for n in range(2000)]
    (tmp_path / "log.csv").write_text("\n".join(["click,user,item", *lines]))
    listener = socket.create_server(("127.0.0.1", 0))
    port, command = listener.getsockname()[1], "worker.py train log.csv --label click --out model"
    # torchrun's store would listen on every interface. It shares one that its process has already.
    first = (
        "from torch.distributed import TCPStore, run;"
        f"store = TCPStore('127.0.0.1', {port}, None, True, multi_tenant=True,"
        f"master_listen_fd={listener.fileno()}); run.main()"
    )
    nodes = [
        subprocess.Popen(
            [
                *(sys.executable, *start, "--nnodes=2", f"--node-rank={node}"),
                *(
                    "--master-addr=127.0.0.1",
                    f"--master-port={port}",
                    *command.split(),
                    "--device=cpu",
                ),
            ],
            cwd=tmp_path,
            env=os.environ | ENVIRONMENT,
            pass_fds=[listener.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, start in enumerate([("-c", first), ("-m", "torch.distributed.run")])
    ]
    output = ""
    try:
        for node in reversed(nodes):  # If the second fails, the first waits minutes for it.
            output += node.communicate(timeout=240)[0]
            assert node.returncode == 0, output
    finally:
        for node in nodes:
            node.terminate()
        listener.close()
    assert output.count("0 of Gloo's threads left") == 2, output
    assert output.count("held-out AUC 1.0000") == output.count("saved 38 keys") == 1, output
    model = ek.models.DCNv2(["user", "item"], rank=32)
    ek.load(tmp_path / "model", model)
    assert model.bag.num_keys() == 38


def test_a_ranks_traceback_shows_the_line_of_a_notebooks_cell():
    shell = pytest.importorskip("IPython.core.compilerop").CachingCompiler()
    source = "def fail():\n    return 1 / 0  # the cell's own words\n"
    scope = {}
    exec(compile(source, shell.cache(source), "exec"), scope)
    with pytest.raises(RuntimeError, match="the cell's own words"):
        ek.launch(scope["fail"], 1)
