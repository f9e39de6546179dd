"""Running the GPU's kernels in Triton's interpreter, as quickly as it will go."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock


def start_interpreter() -> None:
    """Triton chooses between compiling and interpreting once, when it is imported."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("counting needs TRITON_INTERPRET=1, set before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Inside, tensors on the CPU go to the GPU's kernels.

    The interpreter patches `triton.language` anew for every call that a kernel makes, which takes
    much of its time. Here it does so once in a launch for each module.
    """
    from triton.runtime.interpreter import InterpretedFunction

    original_run = InterpretedFunction.run
    original_call = InterpretedFunction.__call__
    patched: set[str] = set()

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()  # The launch before this one undid its patches as it ended.
        return original_run(kernel, *args, **kwargs)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return original_call(function, *args, **kwargs)

    with (
        mock.patch.dict(os.environ, EMBKIT_BACKEND="triton"),
        mock.patch.multiple(InterpretedFunction, run=run, __call__=call),
    ):
        yield
