"""A whole row as one value, so that kernels do SIMD arithmetic in registers.

Kernels are specialised through their `kind` argument: an empty array whose *type* spells out the
rows' width and storage dtype. Numba compiles, and caches, one version for each kind.

A row is held as LLVM vectors whose lengths are powers of two: 24 is 16 + 8. LLVM would take a
vector of any other length apart, element by element, at every branch.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..layout import dtype_name, int8_row_bytes
from . import halves
from .memory import CACHE_LINE

Kind = Any
_FLOAT = ir.FloatType()
_DOUBLE = ir.DoubleType()
_INT = ir.IntType(32)
_STORED = {
    "int8": (ir.IntType(8), 1),
    "float16": (ir.HalfType(), 2),
    "bfloat16": (ir.IntType(16), 2),
    "float32": (_FLOAT, 4),
    "float64": (_DOUBLE, 8),
}


@functools.cache
def kind_of(width: int, dtype: torch.dtype = torch.float32) -> Kind:
    return np.empty(0, [(dtype_name(dtype), np.uint8, (width,))])


def _describe(kind: Any) -> tuple[str, int]:
    return next(iter(kind.dtype.fields)), kind.dtype.size


class _Row(types.Type):
    def __init__(self, width: int, double: bool = False) -> None:
        self.width = width
        self.element = types.float64 if double else types.float32
        self.lengths = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
        super().__init__(f"embkit_row_{width}_{self.element}")

    def llvm(self) -> Any:
        element = _STORED[str(self.element)][0]
        return ir.LiteralStructType([ir.VectorType(element, length) for length in self.lengths])


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: _Row) -> None:
        super().__init__(manager, row, row.llvm())


def splat(builder: Any, value: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT, width)(None))


def _each(builder: Any, function: Callable[..., Any], *rows: Any) -> Any:
    """Apply a function to the matching parts of rows."""
    parts = zip(*(cgutils.unpack_tuple(builder, row) for row in rows), strict=True)
    return cgutils.make_anonymous_struct(builder, [function(*matching) for matching in parts])


def _places(builder: Any, address: Any, row: _Row, dtype: str) -> Iterator[Any]:
    """A pointer to each part of a stored row."""
    element, size = _STORED[dtype]
    for length in row.lengths:
        yield builder.inttoptr(address, ir.VectorType(element, length).as_pointer())
        address = builder.add(address, address.type(length * size))


def _widen(builder: Any, stored: Any, dtype: str) -> Any:
    width = stored.type.count
    floats = ir.VectorType(_FLOAT, width)
    if dtype == "bfloat16":
        bits = builder.zext(stored, ir.VectorType(_INT, width))
        return builder.bitcast(builder.shl(bits, splat(builder, _INT(16), width)), floats)
    if dtype == "int8":
        return builder.sitofp(stored, floats)
    if dtype == "float16" and not halves.has_instructions():
        return halves.widen(builder, stored)
    return (builder.fptrunc if dtype == "float64" else builder.fpext)(stored, floats)


def _narrow(builder: Any, value: Any, dtype: str) -> Any:
    width = value.type.count
    stored = ir.VectorType(_STORED[dtype][0], width)
    if dtype == "float16" and not halves.has_instructions():
        return halves.narrow(builder, value)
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
        row = _Row(width, exact and dtype == "float64")

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.add(args[1], args[1].type(4)) if dtype == "int8" else args[1]
            parts = [builder.load(place, align=1) for place in _places(builder, start, row, dtype)]
            parts = parts if exact else [_widen(builder, part, dtype) for part in parts]
            if dtype == "int8":
                scale = builder.load(builder.inttoptr(args[1], _FLOAT.as_pointer()))
                parts = [builder.fmul(p, splat(builder, scale, p.type.count)) for p in parts]
            return cgutils.make_anonymous_struct(builder, parts)

        return row(kind, types.int64), generate

    return load


def _storer(fixed_dtype: str | None, past_caches: bool = False) -> Any:
    @intrinsic
    def store(typing: Any, kind: Any, address: Any, row: Any) -> Any:
        dtype = fixed_dtype or _describe(kind)[0]

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            places = _places(builder, args[1], row, dtype)
            for part, place in zip(cgutils.unpack_tuple(builder, args[2]), places, strict=True):
                stored = builder.store(_narrow(builder, part, dtype), place, align=1)
                if past_caches:
                    stored.align = CACHE_LINE
                    stored.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

        return types.void(kind, types.int64, row), generate

    return store


def _sizer(fixed_dtype: str | None) -> Any:
    @intrinsic
    def size(typing: Any, kind: Any) -> Any:
        dtype, width = _describe(kind)
        dtype = fixed_dtype or dtype
        count = int8_row_bytes(width) if dtype == "int8" else width * _STORED[dtype][1]
        return types.int64(kind), lambda context, *_: context.get_constant(types.int64, count)

    return size


# Each takes the kind first. The `row` ones use its storage dtype, the others float32.
load_row = _loader(None)
store_row = _storer(None)
row_bytes = _sizer(None)
load = _loader("float32")
store = _storer("float32")
float_bytes = _sizer("float32")
load_exact = _loader(None, exact=True)  # float32 or float64 rows, in their own precision
load_double = _loader("float64", exact=True)
store_double = _storer("float64")
# A row must be whole cache lines and start on one, or this crashes. End with a `fence`.
stream = _storer("float32", past_caches=True)


@intrinsic
def zeros(typing: Any, kind: Any) -> Any:
    row = _Row(_describe(kind)[1])
    return row(kind), lambda *_: row.llvm()(None)


@intrinsic
def scratch(typing: Any, kind: Any) -> Any:
    """The address of stack space for one row of up to 8 bytes an element."""
    row_type = ir.ArrayType(_DOUBLE, _describe(kind)[1])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, row_type), ir.IntType(64))

    return types.int64(kind), generate


def _call(builder: Any, name: str, result: Any, args: list[Any], flags: Any = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{args[-1].type.count}f32"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, args, fastmath=flags)


def _elementwise(name: str) -> Any:
    @intrinsic
    def apply(typing: Any, row: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _each(builder, lambda part: _call(builder, name, part.type, [part]), args[0])

        return row(row), generate

    return apply


sqrt = _elementwise("sqrt")
floor = _elementwise("floor")
trunc = _elementwise("trunc")


@intrinsic
def doubled(typing: Any, row: Any) -> Any:
    """A float32 row as float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _each(builder, lambda part: _narrow(builder, part, "float64"), args[0])

    return _Row(row.width, True)(row), generate


@intrinsic
def masked(typing: Any, row: Any, mask: Any) -> Any:
    """The row if `mask` is -1, and zeros if it is 0, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def apply(part: Any) -> Any:
            lanes = part.type.count * row.element.bitwidth // 32
            bits = builder.bitcast(part, ir.VectorType(_INT, lanes))
            return builder.bitcast(builder.and_(bits, splat(builder, args[1], lanes)), part.type)

        return _each(builder, apply, args[0])

    return row(row, types.int32), generate


@intrinsic
def with_span(typing: Any, row: Any, other: Any, start: Any, stop: Any) -> Any:
    """The row, with its elements from `start` to `stop` taken from `other`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = itertools.count()

        def choose(own: Any, others: Any) -> Any:
            length = own.type.count
            lanes = ir.VectorType(_INT, length)([_INT(next(numbers)) for _ in range(length)])
            low, high = (splat(builder, builder.trunc(end, _INT), length) for end in args[2:])
            has_begun = builder.icmp_signed(">=", lanes, low)
            inside = builder.and_(has_begun, builder.icmp_signed("<", lanes, high))
            return builder.select(inside, others, own)

        return _each(builder, choose, *args[:2])

    return row(row, row, types.int64, types.int64), generate


@intrinsic
def clipped(typing: Any, row: Any, bounds: Any) -> Any:
    """A row, with each element held between minus and plus that of `bounds`. NaN stays."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def clip(part: Any, high: Any) -> Any:
            low = builder.fneg(high)
            part = builder.select(builder.fcmp_ordered(">", part, high), high, part)
            return builder.select(builder.fcmp_ordered("<", part, low), low, part)

        return _each(builder, clip, *args)

    return row(row, row), generate


@intrinsic
def total(typing: Any, row: Any) -> Any:
    """The sum of a row's elements."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = _FLOAT(-0.0)
        for part in cgutils.unpack_tuple(builder, args[0]):
            result = _call(builder, "vector.reduce.fadd", _FLOAT, [result, part], ["reassoc"])
        return result

    return types.float32(row), generate


def _define(symbol: Any, instruction: str) -> None:
    """Define `row <symbol> other`, where the other is a row or a number."""

    @type_callable(symbol)
    def result_type(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            fits = right == left or isinstance(right, types.Number)
            return left if isinstance(left, _Row) and fits else None

        return typer

    @lower_builtin(symbol, _Row, _Row)
    @lower_builtin(symbol, _Row, types.Number)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        other = args[1]
        if right != left:
            number = context.cast(builder, other, right, left.element)
            parts = [splat(builder, number, length) for length in left.lengths]
            other = cgutils.make_anonymous_struct(builder, parts)
        return _each(builder, getattr(builder, instruction), args[0], other)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
