"""Ids in Arrow's string layout to keys. Files are read on the host, so this has no Triton twin."""

from numba import int64, uint8, uint32, uint64

from .compiling import helper
from .memory import Pointer, pointer
from .runtime import Kernel

# The caller decides on a WORD, which is one of MISSING, and on what may be a rounded float.
BLANK, WORD, KEY, DOUBTFUL = range(4)
MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "\\n")
_MISSING = tuple(int.from_bytes(word.encode(), "big") for word in MISSING)

# `ord` inside a kernel would have Numba compile its support for text.
_MINUS, _ZERO, _NINE, _POINT, _PLUS, _LETTER_E = b"-09.+e"

# The primes of the XXH64 specification.
_P1 = 0x9E3779B185EBCA87
_P2 = 0xC2B2AE3D27D4EB4F
_P3 = 0x165667B19E3779F9
_P4 = 0x85EBCA77C2B2AE63
_P5 = 0x27D4EB2F165667C5


@helper
def _turn(value: int, bits: int) -> int:
    return value << uint64(bits) | value >> uint64(64 - bits)


@helper
def _round(state: int, word: int) -> int:
    return _turn(state + word * uint64(_P2), 31) * uint64(_P1)


@helper
def _xxh64(at: int, size: int) -> int:
    end = at + size
    zero = uint64(0)
    state = uint64(_P5)
    if size >= 32:
        a = uint64(_P1) + uint64(_P2)
        b = uint64(_P2)
        c = zero
        d = zero - uint64(_P1)
        while at + 32 <= end:
            words = pointer(at, uint64)
            at = at + 32
            a = _round(a, words[0])
            b = _round(b, words[1])
            c = _round(c, words[2])
            d = _round(d, words[3])
        state = _turn(a, 1) + _turn(b, 7) + _turn(c, 12) + _turn(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(zero, lane)) * uint64(_P1) + uint64(_P4)
    state += uint64(size)
    while at + 8 <= end:
        state = _turn(state ^ _round(zero, pointer(at, uint64)[0]), 27) * uint64(_P1) + uint64(_P4)
        at += 8
    if at + 4 <= end:
        state = _turn(state ^ uint64(pointer(at, uint32)[0]) * uint64(_P1), 23) * uint64(
            _P2
        ) + uint64(_P3)
        at += 4
    for rest in range(at, end):
        state = _turn(state ^ uint64(pointer(rest, uint8)[0]) * uint64(_P5), 11) * uint64(_P1)
    state = (state ^ state >> uint64(33)) * uint64(_P2)
    state = (state ^ state >> uint64(29)) * uint64(_P3)
    return state ^ state >> uint64(32)


@helper
def _is_space(byte: int) -> bool:
    return byte <= 32 and (byte >= 28 or 9 <= byte <= 13)


@helper
def _is_missing(text: Pointer, size: int) -> bool:
    word = 0
    for j in range(size):
        word = word << 8 | (text[j] | 32 if 65 <= text[j] <= 90 else text[j])
    return size == 0 or (text[0] != 0 and word in _MISSING)


@helper
def _is_surely_no_number(start: int) -> bool:
    """From 8 bytes at once: one is a letter, and none of the first four is a point or a plus.

    A whole number has no letter, and a rounded one, such as -1e+19, has such a sign that early.
    """
    has_letter = start & uint64(0x4040404040404040) != 0  # Letters have bit 6, and digits bit 4.
    alphanumeric = (start | start >> uint64(2)) & uint64(0x10101010)
    return has_letter & (alphanumeric == uint64(0x10101010))


@helper
def _whole(text: Pointer, size: int) -> tuple[bool, int]:
    """Whether text is a whole number that fits 64 bits, and its bits."""
    at = first = int64(text[0] == _MINUS)
    value = uint64(0)
    limit = uint64(1 << 63) if first else ~uint64(0)
    while at < size and _ZERO <= text[at] <= _NINE:
        digit = uint64(text[at] - _ZERO)
        if at > 17 and value > (limit - digit) // uint64(10):
            return False, value
        value = value * uint64(10) + digit
        at = at + 1
    if at == first:
        return False, value
    if at < size and text[at] == _POINT:
        at += 1
        while at < size and text[at] == _ZERO:
            at += 1
    return at == size, uint64(0) - value if first else value


@Kernel
def _text_keys(
    task: int, tasks: int, bounds: int, data: int, count: int, out: int, states: int
) -> None:
    offsets = pointer(bounds, int64)
    keys = pointer(out, uint64)
    state = pointer(states, uint8)
    for i in range(count):
        at = data + offsets[i]
        size = offsets[i + 1] - offsets[i]
        while size and _is_space(pointer(at, uint8)[size - 1]):
            size -= 1
        while size and _is_space(pointer(at, uint8)[0]):
            at = at + 1
            size = size - 1
        text = pointer(at, uint8)
        if size <= 4 and _is_missing(text, size):
            keys[i] = _xxh64(at, size)
            state[i] = WORD if size else BLANK
            continue
        if size >= 8 and _is_surely_no_number(pointer(at, uint64)[0]):
            keys[i] = _xxh64(at, size)
            state[i] = KEY
            continue
        others = signs = exponents = 0
        for j in range(size):  # counted with no branch, as hexadecimal ids are unpredictable
            others += text[j] > _NINE
            signs += (text[j] == _POINT) | (text[j] == _PLUS)
            exponents += text[j] | 32 == _LETTER_E
        is_whole, value = (False, uint64(0)) if others else _whole(text, size)
        keys[i] = value if is_whole else _xxh64(at, size)
        state[i] = KEY + ((signs > 0) & (exponents == 1) & (others == 1))


def text_keys(offsets: int, data: int, count: int, keys: int, states: int) -> None:
    """From the addresses of int64 offsets and UTF-8 bytes, fill int64 keys and uint8 states."""
    _text_keys(1, offsets, data, count, keys, states)
