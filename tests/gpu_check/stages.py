"""What each stage runs, the most valuable first. Limits allow for compiling every kernel afresh."""

from pathlib import Path
from typing import NamedTuple

from tests.gpu_check.jobs import Job

SHRINK = 2048  # How many times smaller a dry run's workloads are.
NO_TESTS = 5  # pytest's exit code when it selects nothing
# The contenders of these do not fit on the card together.
ONE_AT_A_TIME = {"sequence"}
HEADLINE = {"small": 180, "sequence": 330, "find": 240}  # with their limits, in seconds
OTHERS = {"ragged": 150, "large": 150, "cvm": 150}
ROUNDS = 5


class Setting(NamedTuple):
    out: Path
    gpus: int  # 0 in a dry run

    @property
    def dry(self) -> bool:
        return self.gpus == 0


def _timing_options(setting: Setting, rounds: int) -> list[str]:
    if setting.dry:
        return ["--out", str(setting.out), *f"--device cpu --rounds 1 --shrink {SHRINK}".split()]
    return ["--out", str(setting.out), *f"--device cuda --rounds {rounds}".split()]


def _benchmark(setting: Setting, workload: str, seconds: float, *options: str) -> Job:
    arguments = ["embkit", "bench", "-w", workload, "--back-to-back", *options]
    if workload in ONE_AT_A_TIME:
        arguments.append("--one-at-a-time")
    return Job(arguments + _timing_options(setting, ROUNDS), seconds)


def _pytest(path: Path | str, selection: str) -> list[str]:
    """With `-v`, the log names each failure at once. With `-s`, a rank's traceback reaches it."""
    options = ["-v", "-s", "--no-header", "--tb=short", "-p", "no:cacheprovider"]
    return ["pytest", str(path), "-k", selection, *options]


def memory(setting: Setting) -> list[Job]:
    """Each workload's peak device memory at full size, by arithmetic."""
    return [Job(["tests.gpu_check.memory"], 120)]


def headline(setting: Setting) -> list[Job]:
    """The benchmarks small, sequence and find."""
    return [_benchmark(setting, name, seconds) for name, seconds in HEADLINE.items()]


def graphs(setting: Setting) -> list[Job]:
    """The steps of small, sequence and large, replayed by a CUDA graph."""
    contender = "embkit" if setting.dry else "embkit-graph"
    names = ["small"] if setting.dry else ["small", "sequence", "large"]
    return [_benchmark(setting, name, 180, "-c", contender) for name in names]


def kernels(setting: Setting) -> list[Job]:
    """Each kernel's time in a step of small, large, ragged and sequence."""
    arguments = ["small", "large", "ragged", "sequence"]
    if setting.dry:
        arguments = ["small", "--device", "cpu", "--shrink", str(SHRINK)]
    return [Job(["tests.gpu_check.kernel_times", *arguments], 180)]


def tests(setting: Setting) -> list[Job]:
    """The GPU tests of one process, several files at once."""
    if setting.dry:
        return [
            Job(_pytest("tests/nn/test_hashmap.py", "numba and tags_collide"), 420),
            Job(_pytest("tests/base/test_keys.py", "cuda"), 420, (0, NO_TESTS)),
        ]
    files = [path for path in Path("tests").rglob("test_*.py") if "distributed" not in path.parts]
    files.sort(key=lambda path: -path.stat().st_size)  # The longest should not start last.
    return [Job(_pytest(path, "cuda"), 420, (0, NO_TESTS)) for path in files]


def others(setting: Setting) -> list[Job]:
    """The benchmarks ragged, large, cvm, dcnv2 and serve."""
    jobs = [_benchmark(setting, name, seconds) for name, seconds in OTHERS.items()]
    jobs.append(_benchmark(setting, "dcnv2", 150))
    serve = ["embkit", "bench", "serve", "--threads", "0", "--json"]
    if setting.dry:
        serve += ["--devices", "0", "--iterations", "20"]
    return [*jobs, Job(serve, 120, output_file=str(setting.out / "gpu-serve.json"))]


def nccl(setting: Setting) -> list[Job]:
    """A sharded step over NCCL, on one rank and on all GPUs; then the tests of several ranks."""
    scale = ["embkit", "bench", "scale", *_timing_options(setting, 3)]
    sizes = [1, setting.gpus] if setting.gpus > 1 else [1]
    jobs = [Job([*scale, "--ranks", str(size)], 180) for size in sizes]
    if setting.dry:
        path = "tests/distributed/test_sharded_embedding.py"
        return [*jobs, Job(_pytest(path, "numba and no_process_group"), 450)]
    # These tests share a process, so that their ranks start once.
    return [*jobs, Job(_pytest("tests/distributed", "cuda"), 450)]


STAGES = {
    stage.__name__: stage for stage in (memory, headline, tests, graphs, kernels, others, nccl)
}
