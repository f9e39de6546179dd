"""Raw memory inside kernels: typed pointers, prefetching and addresses in columns."""

from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from ..layout import BLOCK_ROWS, BLOCK_SHIFT
from .compiling import helper

Pointer = Any
CACHE_LINE = 64


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """View an address as unchecked, indexable values of a Numba scalar type."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@intrinsic
def address_of(typing: Any, values: Any) -> Any:
    """The reverse of `pointer`."""
    return types.int64(values), lambda _, b, __, args: b.ptrtoint(args[0], ir.IntType(64))


@intrinsic
def shifted(typing: Any, values: Any, count: Any) -> Any:
    """A pointer so many values further on. Unlike with an address, LLVM still knows the array."""
    return values(values, types.int64), lambda _, b, __, args: b.gep(args[0], [args[1]])


def _prefetcher(locality: int, to_write: bool = False) -> Any:
    @intrinsic
    def start_loading(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            int32 = cgutils.int32_t
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            target = builder.inttoptr(args[0], cgutils.voidptr_t)
            is_data = int32(1)
            builder.call(function, [target, int32(int(to_write)), int32(locality), is_data])

        return types.void(types.int64), generate

    return start_loading


# These start loading any address, valid or not.
prefetch = _prefetcher(2)  # Into the L2 cache, which can await far more misses than L1.
prefetch_near = _prefetcher(3)  # Into L1, for what is in L2 already.
NEAR = 40  # How many items ahead to use the latter.
# Before a core writes to a line, it must take it from any other that has read it. Between cores
# that share no cache, that is as slow as a miss. This prefetches into L1, and takes the line too.
prefetch_to_write = _prefetcher(3, to_write=True)


@intrinsic
def keep_branch(typing: Any) -> Any:
    """Keep the loop or the `if` around this as it is written.

    Unrolled, a short loop mispredicts twice, not once. Flattened, an `if` pays for both its sides.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=["convergent"])

    return types.void(), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def clear_bytes(typing: Any, target: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def fetch_and_add(typing: Any, address: Any, amount: Any) -> Any:
    """Atomically add to an int64, and give what it was before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], args[1].type.as_pointer())
        return builder.atomic_rmw("add", target, args[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def fence(typing: Any) -> Any:
    """Wait until other threads can see what this one has stored past the caches."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic(prefer_literal=True)
def stack(typing: Any, dtype: Any, count: Any) -> Any:
    """Uninitialised values on the stack, which last until this function returns."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_data_type(dtype.instance_type)
        return cgutils.alloca_once(builder, element, size=count.literal_value)

    return result(dtype, count), generate


def _chooser(comparison: str) -> Any:
    @intrinsic
    def choose(typing: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.select(builder.icmp_signed(comparison, *args), *args)

        return types.int64(types.int64, types.int64), generate

    return choose


# `min` and `max` of two integers. Numba compiles its own anew for each pair of types.
smaller = _chooser("<")
larger = _chooser(">")


@intrinsic
def to_bits(typing: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _, b, __, args: b.bitcast(args[0], ir.IntType(32))


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, b, __, args: b.bitcast(args[0], ir.FloatType())


def _span_prefetcher(prefetch_line: Any) -> Any:
    @helper
    def start_loading(address: int, count: int) -> None:
        for offset in range(0, smaller(count, 8 * CACHE_LINE), CACHE_LINE):
            prefetch_line(address + offset)
        if count % CACHE_LINE and CACHE_LINE % count:  # such rows straddle lines
            prefetch_line(address + count - 1)

    return start_loading


# These take a row's address and bytes. In a wide row, the hardware follows on from its start.
prefetch_span = _span_prefetcher(prefetch)
prefetch_span_to_write = _span_prefetcher(prefetch_to_write)


@helper
def cell(blocks: int, row: int, row_bytes: int) -> int:
    """The address of a row in a column."""
    return pointer(blocks, int64)[row >> BLOCK_SHIFT] + (row & (BLOCK_ROWS - 1)) * row_bytes


def whole_lines(nbytes: int) -> int:
    """Rounded up, so that two threads' memory never shares a cache line."""
    return -(-nbytes // CACHE_LINE) * CACHE_LINE
