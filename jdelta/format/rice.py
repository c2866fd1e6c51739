"""The bit stream of the `fast` codec, in Numba.

A weight that moves one step up or down flips a run of its lowest bits. So a mask is read as a
*run* of ones above a *tail*: the tail starts at the highest zero below the run, and is usually
empty. Gaps, runs and the few tails are each Rice-coded with a parameter of their own.

Bits fill little-endian 64-bit words from the lowest up. The decoder trusts nothing: it checks its
cursor before each read, and every value before it is used.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

_jit = njit(nogil=True, cache=True)
_inline = njit(inline="always")
_signed: Any = np.int64  # Numba would make a float of a signed plus an unsigned integer.

_PARAMETER_BITS = 5
_MAX_PARAMETER = 22
_COUNT_BITS = 23


def encode(positions: np.ndarray, masks: np.ndarray) -> bytes:
    words, bits = _encode(positions, masks.astype(np.uint32))
    return words.view(np.uint8)[: -(-bits // 8)].tobytes()


def decode(data: bytes | memoryview, size: int, word: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns positions and masks, or raises a `ValueError`."""
    words = np.zeros(len(data) // 8 + 4, np.uint64)  # With room to read past the end.
    words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    positions, masks = _decode(words, 8 * len(data), size, 8 * word.itemsize)
    return positions, masks.astype(word)


@_inline
def _bit_length(value: int) -> int:
    return 64 - leading_zeros(_signed(value))


@_inline
def _put(words: np.ndarray, at: int, value: int) -> None:
    index, shift = np.uint64(at >> 6), np.uint64(at & 63)
    words[index] |= np.uint64(value) << shift
    words[index + np.uint64(1)] = (np.uint64(value) >> np.uint64(1)) >> (np.uint64(63) - shift)


@_inline
def _peek(words: np.ndarray, at: int) -> np.uint64:
    index, shift = np.uint64(at >> 6), np.uint64(at & 63)
    high = (words[index + np.uint64(1)] << np.uint64(1)) << (np.uint64(63) - shift)
    return words[index] >> shift | high


@_inline
def _get(words: np.ndarray, at: int, bits: int) -> int:
    return _signed(_peek(words, at)) & (1 << bits) - 1


@_jit
def _put_rice(words: np.ndarray, at: int, values: np.ndarray) -> int:
    """Writes the best parameter k, every value's low k bits, and then the rest of each in unary."""
    guess = _bit_length(values.sum() // max(values.size, 1))
    k, least = 0, 1 << 62
    for candidate in range(max(guess - 2, 0), min(guess, _MAX_PARAMETER) + 1):
        cost = candidate * values.size
        for i in range(values.size):
            cost += values[i] >> candidate
        if cost < least:
            k, least = candidate, cost
    _put(words, at, k)
    at += _PARAMETER_BITS
    if k:
        for value in values:
            _put(words, at, value & (1 << k) - 1)
            at += k
    for value in values:
        at += value >> k
        words[np.uint64(at >> 6)] |= np.uint64(1) << np.uint64(at & 63)
        at += 1
    return at


@_jit
def _get_rice(words: np.ndarray, at: int, end: int, count: int) -> tuple[np.ndarray, int]:
    k = _get(words, at, _PARAMETER_BITS)
    low = at + _PARAMETER_BITS
    at = low + count * k
    if k > _MAX_PARAMETER or at + count > end:
        raise ValueError("the bits end early")
    values = np.empty(count, np.uint32)
    base, window = at, _peek(words, at)
    for i in range(count):
        while not window:
            base += 64
            if base >= end:
                raise ValueError("the bits end early")
            window = _peek(words, base)
        one = base + _signed(trailing_zeros(window))
        window &= window - np.uint64(1)
        values[i] = min((one - at) << k | _get(words, low + i * k, k), 1 << 31)
        at = one + 1
    return values, at


@_jit
def _encode(positions: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, int]:
    count = positions.size
    gaps, runs = np.empty(count, np.int32), np.empty(count, np.int32)
    skips, lengths = np.empty(count, np.int32), np.empty(count, np.int32)
    tails = np.empty(count, np.int64)
    tailed, previous, previous_tailed = 0, -1, -1
    for i in range(count):
        mask = _signed(masks[i])
        width = _bit_length(mask)
        length = _bit_length(mask ^ (1 << width) - 1)
        gaps[i], runs[i] = positions[i] - previous - 1, width - length - 1
        previous = positions[i]
        if length:
            skips[tailed], lengths[tailed] = i - previous_tailed - 1, length - 1
            tails[tailed] = mask & (1 << length) - 1
            tailed, previous_tailed = tailed + 1, i
    # A Rice code takes at most 3 bits more than the mean value does: 25 + 8 bits for each change,
    # and 25 + 8 + 30 for each tail.
    words = np.zeros((33 * count + 63 * tailed) // 64 + 4, np.uint64)
    _put(words, 0, count | tailed << _COUNT_BITS)
    at = 2 * _COUNT_BITS
    for values in (gaps, runs, skips[:tailed], lengths[:tailed]):
        at = _put_rice(words, at, values)
    for i in range(tailed):
        _put(words, at, tails[i])
        at += lengths[i]
    return words, at


@_jit
def _decode(words: np.ndarray, end: int, size: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    count, tailed = _get(words, 0, _COUNT_BITS), _get(words, _COUNT_BITS, _COUNT_BITS)
    if not tailed <= count <= size:
        raise ValueError("there are more changes than words")
    positions, at = _get_rice(words, 2 * _COUNT_BITS, end, count)
    masks, at = _get_rice(words, at, end, count)
    skips, at = _get_rice(words, at, end, tailed)
    lengths, at = _get_rice(words, at, end, tailed)
    position = -1
    for i in range(count):
        position += positions[i] + 1
        if position >= size or masks[i] >= bits:
            raise ValueError("a change lies outside the chunk")
        positions[i], masks[i] = position, (2 << masks[i]) - 1
    index = -1
    for i in range(tailed):
        index += skips[i] + 1
        length = _signed(lengths[i])
        if index >= count or at + length > end or _bit_length(masks[index]) + length >= bits:
            raise ValueError("a mask is malformed")
        masks[index] = masks[index] << length + 1 | _get(words, at, length)
        at += length
    if end - at >= 8:
        raise ValueError("there are bytes left over")
    return positions, masks
