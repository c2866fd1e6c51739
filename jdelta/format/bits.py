"""Streams of bits and Rice codes, in Numba, for the sparse codecs.

Bits fill little-endian 64-bit words from the lowest up. A reader trusts nothing: it checks its
cursor before each read, and every value before it is used.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from jdelta.native import inline, jit

signed: Any = np.int64  # Numba would make a float of a signed plus an unsigned integer.

_PARAMETER_BITS = 5


def to_bytes(words: np.ndarray, end: int) -> bytes:
    """Returns the first `end` bits of `words`, rounded up to whole bytes."""
    return words.view(np.uint8)[: -(-end // 8)].tobytes()


@jit
def padded(data: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns bytes as 64-bit words, with room to read past the end, and the number of bits."""
    words = np.zeros(data.size // 8 + 4, np.uint64)
    target = words.view(np.uint8)
    for i in range(data.size):
        target[i] = data[i]
    return words, 8 * data.size


def as_array(data: bytes | memoryview) -> np.ndarray:
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)


@inline
def bit_length(value: int) -> int:
    return 64 - leading_zeros(signed(value))


@inline
def put(words: np.ndarray, at: int, value: int) -> None:
    """Writes `value` at bit `at`. All the bits from there on must still be zero."""
    index, shift = np.uint64(at >> 6), np.uint64(at & 63)
    words[index] |= np.uint64(value) << shift
    words[index + np.uint64(1)] = (np.uint64(value) >> np.uint64(1)) >> (np.uint64(63) - shift)


@inline
def _peek(words: np.ndarray, at: int) -> np.uint64:
    """Returns the 64 bits from bit `at` on."""
    index, shift = np.uint64(at >> 6), np.uint64(at & 63)
    high = (words[index + np.uint64(1)] << np.uint64(1)) << (np.uint64(63) - shift)
    return words[index] >> shift | high


@inline
def get(words: np.ndarray, at: int, bits: int) -> int:
    """Returns the integer of `bits` bits that starts at bit `at`."""
    return signed(_peek(words, at)) & (1 << bits) - 1


@jit
def put_rice(words: np.ndarray, at: int, values: np.ndarray) -> int:
    """Writes the best parameter k, every value's low k bits, and then the rest of each in unary."""
    guess = bit_length(values.sum() // max(values.size, 1))
    k, least = 0, 1 << 62
    for candidate in range(max(guess - 2, 0), guess + 1):
        cost = candidate * values.size
        for i in range(values.size):
            cost += values[i] >> candidate
        if cost < least:
            k, least = candidate, cost
    put(words, at, k)
    at += _PARAMETER_BITS
    if k:
        for value in values:
            put(words, at, value & (1 << k) - 1)
            at += k
    for value in values:
        at += value >> k
        words[np.uint64(at >> 6)] |= np.uint64(1) << np.uint64(at & 63)
        at += 1
    return at


@jit
def get_rice(words: np.ndarray, at: int, end: int, count: int) -> tuple[np.ndarray, int]:
    """Reads `count` values that `put_rice` wrote. Returns them and the new cursor."""
    k = get(words, at, _PARAMETER_BITS)
    low = at + _PARAMETER_BITS
    at = low + count * k
    if at + count > end:
        raise ValueError("the bits end early")
    values = np.empty(count, np.uint32)
    base, window = at, _peek(words, at)
    for i in range(count):
        while not window:
            base += 64
            if base >= end:
                raise ValueError("the bits end early")
            window = _peek(words, base)
        one = base + signed(trailing_zeros(window))
        window &= window - np.uint64(1)
        values[i] = min((one - at) << k | get(words, low + i * k, k), 1 << 31)
        at = one + 1
    return values, at
