"""float16 to and from float32, on processors that have no instructions for it.

LLVM would call functions of a C runtime there. Numba does not link those, so the call would crash.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target

_INT = ir.IntType(32)
_INFINITY = 0x7F800000
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00
_HALF_SIGN = 0x8000
_EXTRA_BITS = 13  # float32's fraction has this many more.
_EXTRA_BIAS = (127 - 15) << 23  # The difference of the two exponent biases, in float32's bits.
_SMALLEST_NORMAL = (127 - 14) << 23
_TOO_LARGE = (127 + 16) << 23
# From 0.5 up, float32 has the spacing of float16's subnormals. Adding 0.5 rounds to one of those.
_ONE_HALF = 0x3F000000


@functools.cache
def has_instructions() -> bool:
    """Whether the processor that Numba compiles for converts float16 by itself."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return not triple.startswith("x86") or {"+avx", "+f16c"} <= set(features.split(","))


def _lanes(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count)


def _repeated(like: Any, number: int) -> Any:
    return _lanes(like, _INT)([_INT(number)] * like.type.count)


def widen(builder: Any, halves: Any) -> Any:
    each = functools.partial(_repeated, halves)
    integers = _lanes(halves, _INT)
    floats = _lanes(halves, ir.FloatType())
    bits = builder.zext(builder.bitcast(halves, _lanes(halves, ir.IntType(16))), integers)
    size = builder.and_(bits, each(_HALF_SIGN - 1))
    shifted = builder.shl(size, each(_EXTRA_BITS))

    normal = builder.add(shifted, each(_EXTRA_BIAS))
    not_finite = builder.or_(shifted, each(_INFINITY))
    raised = builder.bitcast(builder.add(size, each(_ONE_HALF)), floats)
    subnormal = builder.fsub(raised, builder.bitcast(each(_ONE_HALF), floats))

    is_finite = builder.icmp_unsigned("<", size, each(_HALF_INFINITY))
    is_subnormal = builder.icmp_unsigned("<", normal, each(_SMALLEST_NORMAL))
    result = builder.select(is_finite, normal, not_finite)
    result = builder.select(is_subnormal, builder.bitcast(subnormal, integers), result)
    sign = builder.shl(builder.and_(bits, each(_HALF_SIGN)), each(16))
    return builder.bitcast(builder.or_(result, sign), floats)


def narrow(builder: Any, values: Any) -> Any:
    """Rounds to nearest, and a tie to even, as the instruction does."""
    each = functools.partial(_repeated, values)
    bits = builder.bitcast(values, _lanes(values, _INT))
    size = builder.and_(bits, each(0x7FFFFFFF))

    is_odd = builder.and_(builder.lshr(size, each(_EXTRA_BITS)), each(1))
    to_even = builder.add(is_odd, each((1 << _EXTRA_BITS - 1) - 1))
    rebiased = builder.sub(size, each(_EXTRA_BIAS))
    normal = builder.lshr(builder.add(rebiased, to_even), each(_EXTRA_BITS))
    one_half = builder.bitcast(each(_ONE_HALF), values.type)
    raised = builder.fadd(builder.bitcast(size, values.type), one_half)
    subnormal = builder.sub(builder.bitcast(raised, bits.type), each(_ONE_HALF))

    def if_below(limit: int, chosen: Any, otherwise: Any) -> Any:
        return builder.select(builder.icmp_unsigned("<", size, each(limit)), chosen, otherwise)

    result = if_below(_INFINITY + 1, each(_HALF_INFINITY), each(_HALF_NAN))
    result = if_below(_TOO_LARGE, normal, result)
    result = if_below(_SMALLEST_NORMAL, subnormal, result)
    sign = builder.and_(builder.lshr(bits, each(16)), each(_HALF_SIGN))
    shorts = builder.trunc(builder.or_(result, sign), _lanes(values, ir.IntType(16)))
    return builder.bitcast(shorts, _lanes(values, ir.HalfType()))
