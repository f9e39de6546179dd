"""Compile recorded launches for a GPU that is not there. Reads JSON, and prints JSON.

It runs in a process of its own, because Triton cannot both interpret and compile in one.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature


def restore(argument):
    if isinstance(argument, dict):
        return torch.empty(4, dtype=getattr(torch, argument["dtype"]))[argument["misaligned"] :]
    return argument


def report(launch, architecture):
    kernel = getattr(importlib.import_module(launch["module"]), launch["name"])
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    # Triton's own binder decides types and specialisations, as it would at a real launch.
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*map(restore, launch["arguments"]), **launch["options"])
    options, *source = kernel._pack_args(backend, launch["options"], *bound)
    compiled = triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return launch | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)", ptx)),
        "wide_stores": len(re.findall(r"st\.global\S*\.(v4\.[bf]32|v2\.[bf]64)", ptx)),
        "barriers": len(re.findall(r"\bbar(rier)?\.sync", ptx)),
        "atomics": len(re.findall(r"\b(atom|red)\.global", ptx)),
    }


if __name__ == "__main__":
    reports = [report(launch, int(sys.argv[1])) for launch in json.load(sys.stdin)]
    json.dump({"version": triton.__version__, "reports": reports}, sys.stdout)
