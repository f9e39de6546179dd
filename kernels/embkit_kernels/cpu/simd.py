"""A whole row as one LLVM vector, so that kernels do SIMD arithmetic in registers.

Kernels are specialised through their `kind` argument: an empty array whose *type* spells out the
rows' width and storage dtype. Numba compiles, and caches, one version for each kind.
"""

import functools
import operator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from ..layout import dtype_name

Kind = Any
Vector = Any
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_STORED = {
    "float16": (ir.HalfType(), 2),
    "bfloat16": (ir.IntType(16), 2),
    "float32": (_FLOAT, 4),
    "float64": (ir.DoubleType(), 8),
}


@functools.cache
def kind_of(width: int, dtype: torch.dtype = torch.float32) -> Kind:
    return np.empty(0, [(dtype_name(dtype), np.uint8, (width,))])


class _VectorType(types.Type):
    def __init__(self, width: int, double: bool = False) -> None:
        self.width, self.element = width, types.float64 if double else types.float32
        super().__init__(f"embkit_vector_{width}_{self.element}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = _STORED[str(vector.element)][0]
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _describe(kind: Any) -> tuple[str, int]:
    return next(iter(kind.dtype.fields)), kind.dtype.size


def splat(builder: Any, value: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT, width)(None))


def _widen(builder: Any, stored: Any, dtype: str, width: int) -> Any:
    floats = ir.VectorType(_FLOAT, width)
    if dtype == "bfloat16":
        bits = builder.zext(stored, ir.VectorType(_INT, width))
        return builder.bitcast(builder.shl(bits, splat(builder, _INT(16), width)), floats)
    return (builder.fptrunc if dtype == "float64" else builder.fpext)(stored, floats)


def _narrow(builder: Any, value: Any, dtype: str, width: int) -> Any:
    stored = ir.VectorType(_STORED[dtype][0], width)
    if dtype != "bfloat16":
        return (builder.fpext if dtype == "float64" else builder.fptrunc)(value, stored)
    one, shift, half, nan = (splat(builder, _INT(c), width) for c in (1, 16, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(value, ir.VectorType(_INT, width))
    to_even = builder.add(half, builder.and_(builder.lshr(bits, shift), one))
    rounded = builder.lshr(builder.add(bits, to_even), shift)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, nan, rounded), stored)


def _loader(fixed_dtype: str | None, exact: bool = False) -> Any:
    @intrinsic
    def load(typing: Any, kind: Any, address: Any) -> Any:
        dtype, width = _describe(kind)
        dtype = fixed_dtype or dtype

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            stored = ir.VectorType(_STORED[dtype][0], width)
            value = builder.load(builder.inttoptr(args[1], stored.as_pointer()), align=1)
            return value if exact else _widen(builder, value, dtype, width)

        return _VectorType(width, exact and dtype == "float64")(kind, types.int64), generate

    return load


def _storer(fixed_dtype: str | None) -> Any:
    @intrinsic
    def store(typing: Any, kind: Any, address: Any, value: Any) -> Any:
        dtype, width = _describe(kind)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            stored = _narrow(builder, args[2], fixed_dtype or dtype, width)
            builder.store(stored, builder.inttoptr(args[1], stored.type.as_pointer()), align=1)

        return types.void(kind, types.int64, value), generate

    return store


def _sizer(fixed_dtype: str | None) -> Any:
    @intrinsic
    def size(typing: Any, kind: Any) -> Any:
        dtype, width = _describe(kind)
        count = width * _STORED[fixed_dtype or dtype][1]
        return types.int64(kind), lambda context, *_: context.get_constant(types.int64, count)

    return size


# Each takes the kind first. The `row` ones use its storage dtype, the others float32.
load_row, store_row, row_bytes = _loader(None), _storer(None), _sizer(None)
load, store, float_bytes = _loader("float32"), _storer("float32"), _sizer("float32")
load_exact = _loader(None, exact=True)  # float32 or float64 rows, in their own precision


@intrinsic
def zeros(typing: Any, kind: Any) -> Any:
    width = _describe(kind)[1]
    return _VectorType(width)(kind), lambda *_: ir.VectorType(_FLOAT, width)(None)


@intrinsic
def scratch(typing: Any, kind: Any) -> Any:
    """The address of stack space for one row of up to 8 bytes an element."""
    row = ir.ArrayType(ir.DoubleType(), _describe(kind)[1])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, row), ir.IntType(64))

    return types.int64(kind), generate


def _call(builder: Any, name: str, result: Any, args: list[Any], flags: Any = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{args[-1].type.count}f32"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, args, fastmath=flags)


def _elementwise(name: str) -> Any:
    @intrinsic
    def apply(typing: Any, value: Any) -> Any:
        return value(value), lambda _, builder, __, args: _call(
            builder, name, args[0].type, list(args)
        )

    return apply


sqrt, floor, trunc = _elementwise("sqrt"), _elementwise("floor"), _elementwise("trunc")


@intrinsic
def doubled(typing: Any, value: Any) -> Any:
    """A float32 vector as float64."""
    result = ir.VectorType(ir.DoubleType(), value.width)
    return _VectorType(value.width, True)(value), lambda _, b, __, args: b.fpext(args[0], result)


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of a vector's elements."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "vector.reduce.fadd", _FLOAT, [_FLOAT(-0.0), args[0]], ["reassoc"])

    return types.float32(value), generate


def _define(symbol: Any, instruction: str) -> None:
    """Define `vector <symbol> other`, where the other is a vector or a number."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            other = args[1] if right == left else splat(builder, args[1], left.width)
            return getattr(builder, instruction)(args[0], other)

        return left(left, left if right == left else left.element), generate

    @overload(symbol, jit_options={"forceinline": True}, strict=False)
    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if isinstance(left, _VectorType) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
