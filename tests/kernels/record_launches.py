"""Launch by `runtime.launch` and by Triton's own way, and print what reaches the driver, as JSON.

The driver is a stand-in that runs nothing. Like `compile_launches.py`, this needs its own process.
"""

import json
import sys
import types

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from embkit_kernels.gpu import runtime


class Driver:
    def __init__(self):
        self.launches = []
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 7

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        def launcher(*given):
            grid_and_stream = given[:4]
            arguments = given[-len(source.signature) :]
            values = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
            self.launches.append([metadata.hash, len(given), *grid_and_stream, *values])

        return launcher


@runtime.kernel("number")
def _store_kernel(out, number, extra=0.25, SCALE: tl.constexpr = 1, SHIFT: tl.constexpr = 0):
    tl.store(out, number)


def calls():
    """Each differs from the first in one way, which may or may not need another binary."""
    floats = torch.empty(8)
    for out in (floats, floats[4:], floats[1:], floats.int()):
        yield (1,), (out, 5), {}
    for number in (0, 1, 16, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63, 1.0, True):
        yield (2,), (floats, number), {}
    for extra in (None, floats, 0.5):
        yield (2, 3), (floats, 5, extra), {}
    for options in ({"SCALE": 2}, {"SCALE": 3}, {"SHIFT": 2}, {"num_warps": 2}):
        yield (1,), (floats, 5), options


if __name__ == "__main__":
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    twice = list(calls()) * 2
    for grid, arguments, options in twice:
        _store_kernel[grid](*arguments, maxnreg=runtime.MOST_REGISTERS, **options)
    expected = driver.launches

    driver.launches = []
    choices = []
    _store_kernel.add_pre_run_hook(lambda *_, **__: choices.append(len(driver.launches)))
    for grid, arguments, options in twice:
        runtime.launch(_store_kernel, grid, *arguments, **options)
    json.dump({"expected": expected, "found": driver.launches, "choices": choices}, sys.stdout)
