"""Prints where the device's time goes in a step of each workload, kernel by kernel."""

import argparse
import collections

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from embkit.bench._records import hardware
from embkit.bench._run import BATCHES, known_for, one_step, starting_point
from embkit.bench._workloads import WORKLOADS, shrunk


def microseconds_a_step(spec, device):
    """By kernel, in the order of their first launch. On the CPU, these are torch's operators."""
    random = np.random.default_rng(0)
    vectors, upstream = starting_point(spec, device)
    contender = known_for(spec)["embkit"](spec, vectors)
    inputs = [contender.prepare(spec._sample(random, device)) for _ in range(BATCHES)]
    for prepared in inputs:  # This compiles the kernels, and lets the table reach its size.
        one_step(contender, upstream, prepared)

    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
        for prepared in inputs:
            one_step(contender, upstream, prepared)
    times = collections.Counter()
    for event in run.events():
        is_nested = not on_gpu and event.cpu_parent is not None  # Its parent's time includes it.
        if event.device_type.name == device.type.upper() and not is_nested:
            times[event.name] += event.time_range.elapsed_us() / BATCHES
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1)
    options = parser.parse_args()
    device = torch.device(options.device)
    print(f"{hardware(device)}: microseconds a step, the mean of {BATCHES}")
    for name in options.workloads:
        spec = shrunk(WORKLOADS[name], options.shrink)
        times = microseconds_a_step(spec, device)
        for kernel, time in [*times.items(), ("in all", times.total())]:
            print(f"{spec.name:<10}{time:8.1f}  {kernel[:60]}")


if __name__ == "__main__":
    main()
