"""Compiling and caching with Numba, without the work that kernels never use.

This is the one file that reaches into Numba's compiler. Plain `numba.njit` would give the same
results, more slowly.
"""

import contextlib
import copy
import functools
import gc
import hashlib
import logging
import re
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import cgutils, codegen, compiler, event, typed_passes
from numba.core.registry import cpu_target
from numba.extending import intrinsic

# Wrappers for C callers are never used, and would take a good part of the time to compile.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_log = logging.getLogger("embkit_kernels")


@functools.cache
def _remembering(typing: Any) -> Any:
    """A copy of Numba's typing context that works out each call's type only once.

    The original tries all the known meanings of `+` again at every addition.
    """

    @functools.cache
    def remembered(function: Any, *args: Any) -> Any:
        return typing.resolve_function_type(function, args, {})

    def resolve_function_type(function: Any, args: Any, keywords: Any) -> Any:
        # Other calls' `args` can hold values, such as a slice, and not only types.
        if isinstance(function, numba.types.Function) and not keywords:
            return remembered(function, *args)
        return typing.resolve_function_type(function, args, keywords)

    remembering = copy.copy(typing)
    remembering.resolve_function_type = resolve_function_type
    remembering.refresh = typing.refresh  # They share registries, which must point at the original.
    return remembering


class _Pipeline(compiler.Compiler):
    """Numba's own, less its search for whole-array expressions to fuse. Kernels have none."""

    def __init__(self, typing: Any, *rest: Any) -> None:
        super().__init__(_remembering(typing), *rest)

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        passes = pipeline.passes
        passes[:] = [each for each in passes if each[0] is not typed_passes.NopythonRewrites]
        return [pipeline]


class _ForInlining(codegen.JITCodeLibrary):
    """Holds a helper's LLVM code as it is. Only the kernels that take it in need optimising."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _widened(kind: Any) -> Any:
    """Numba would compile a helper again for each width of integer, and even for each constant."""
    return numba.int64 if isinstance(kind, numba.types.Integer) and kind.signed else kind


def helper(function: Callable[..., Any]) -> Any:
    """Decorates a function that only kernels call. It takes every signed integer as int64."""

    @functools.cache
    def version(*kinds: Any) -> Any:
        flags = compiler.Flags()
        options = {"nopython": True, "forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        target = cpu_target.target_context
        library = _ForInlining(target.codegen(), function.__name__)
        pipeline = _Pipeline(cpu_target.typing_context, target, library, kinds, None, flags, {})
        return pipeline.compile_extra(function)

    def call(typing: Any, *kinds: Any) -> Any:
        compiled = version(*map(_widened, kinds))
        inner = compiled.signature

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            context.add_linking_libs([compiled.library])
            arguments = cgutils.unpack_tuple(builder, args[0])
            return context.call_internal(builder, compiled.fndesc, inner, arguments)

        return inner.return_type(numba.types.StarArgTuple.from_types(inner.args)), generate

    call.__name__ = function.__name__
    return intrinsic(call)


@functools.cache
def digest(path: Path) -> str:
    """Changes when this file does, or any file of ours that it imports."""
    source = path.read_text()
    imports = re.findall(r"^from (\.+)(\w*) import (\w*)", source, re.MULTILINE)
    for dots, module, name in imports:
        source += digest(path.parents[len(dots) - 1] / f"{module or name}.py")
    return hashlib.sha256(source.encode()).hexdigest()[:10]


def _dispatcher(function: Any, name: str, scope: dict[str, Any]) -> Any:
    renamed = types.FunctionType(function.__code__, scope)
    renamed.__qualname__ = name
    try:
        return numba.njit(renamed, cache=True, pipeline_class=_Pipeline, **_OPTIONS)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
    _say_uncached()
    return numba.njit(renamed, pipeline_class=_Pipeline, **_OPTIONS)


@functools.cache
def _say_uncached() -> None:
    _log.warning(
        "embkit has no folder that it can write compiled kernels to, so every process compiles "
        "them again. To keep them, set NUMBA_CACHE_DIR to a writable folder"
    )


@functools.cache
def _say_compiling() -> None:
    _log.info(
        "compiling kernels for this machine. That takes some seconds, and later runs reuse them"
    )


class _Announcer(event.Listener):
    """Numba tells this when it compiles, but not when it loads from its cache."""

    def on_start(self, _: Any) -> None:
        _say_compiling()

    def on_end(self, _: Any) -> None:
        pass


@contextlib.contextmanager
def _while_compiling() -> Iterator[None]:
    # The compiler's many objects would set off collections that walk through all of torch.
    was_collecting = gc.isenabled()
    try:
        if was_collecting:
            gc.disable()
        with event.install_listener("numba:compile", _Announcer()):
            yield
    finally:
        if was_collecting:
            gc.enable()


class Version(NamedTuple):
    """A function, compiled for one choice of types."""

    call: Callable[..., Any]  # For Python. It converts its arguments to those types.
    address: int  # For other compiled code.
    dispatcher: Any  # Numba's own object, which keeps the machine code alive.


def type_of(value: Any) -> Any:
    """Numba's type for an argument. A tuple's is that of its parts."""
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([type_of(part) for part in value])
    # A user's setting may be one of NumPy's narrow numbers, which later values would not fit.
    return numba.typeof(value.item() if isinstance(value, np.generic) else value)


def compiled(function: Any, name: str, scope: dict[str, Any], signature: tuple) -> Version:
    """Compile for these argument types, with `scope` as globals; or load it from the cache."""
    dispatcher = _dispatcher(function, name, scope)
    with _while_compiling():
        call = dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    return Version(call, address, dispatcher)
