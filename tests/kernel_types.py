"""A Numba kernel keeps the types of its first call, and would silently truncate a later float."""

import numpy as np

_FIRST_TYPES = {}


def _types(value):
    if isinstance(value, tuple):
        return tuple(map(_types, value))
    return type(value.item() if isinstance(value, np.generic) else value)


def check_kernel_types(monkeypatch):
    """Fail if a kernel is called with other types than before, in this test or an earlier one."""
    from embkit_kernels.cpu.runtime import Kernel

    original = Kernel.__call__

    def checked(kernel, tasks, *arguments):
        types = _types(arguments)
        assert types == _FIRST_TYPES.setdefault(kernel, types), kernel._body.__name__
        return original(kernel, tasks, *arguments)

    monkeypatch.setattr(Kernel, "__call__", checked)
