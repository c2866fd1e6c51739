"""The `fast` codec, which needs no base.

A weight that moves one step up or down flips a run of its lowest bits. So a mask is read as a
*run* of ones above a *tail*: the tail starts at the highest zero below the run, and is usually
empty. Gaps, runs and the few tails are each Rice-coded with a parameter of their own.
"""

import numpy as np

from jdelta.format.bits import (
    as_array,
    bit_length,
    get,
    get_rice,
    padded,
    put,
    put_rice,
    signed,
    to_bytes,
)
from jdelta.native import jit

_COUNT_BITS = 23


def encode(positions: np.ndarray, masks: np.ndarray) -> bytes:
    return to_bytes(*_encode(positions, masks.astype(np.uint32)))  # It then compiles once.


def decode(data: bytes | memoryview, size: int, word: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns positions and masks, or raises a `ValueError`."""
    positions, masks = _decode(as_array(data), size, 8 * word.itemsize)
    return positions, masks.astype(word)


@jit
def _encode(positions: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, int]:
    count = positions.size
    gaps, runs = np.empty(count, np.int32), np.empty(count, np.int32)
    skips, lengths = np.empty(count, np.int32), np.empty(count, np.int32)
    tails = np.empty(count, np.int64)
    tailed, previous, previous_tailed = 0, -1, -1
    for i in range(count):
        mask = signed(masks[i])
        width = bit_length(mask)
        length = bit_length(mask ^ (1 << width) - 1)
        gaps[i], runs[i] = positions[i] - previous - 1, width - length - 1
        previous = positions[i]
        if length:
            skips[tailed], lengths[tailed] = i - previous_tailed - 1, length - 1
            tails[tailed] = mask & (1 << length) - 1
            tailed, previous_tailed = tailed + 1, i
    # A Rice code takes at most 3 bits more than the mean value does: 25 + 8 bits for each change,
    # and 25 + 8 + 30 for each tail.
    words = np.zeros((33 * count + 63 * tailed) // 64 + 4, np.uint64)
    put(words, 0, count | tailed << _COUNT_BITS)
    at = 2 * _COUNT_BITS
    for values in (gaps, runs, skips[:tailed], lengths[:tailed]):
        at = put_rice(words, at, values)
    for i in range(tailed):
        put(words, at, tails[i])
        at += lengths[i]
    return words, at


@jit
def _decode(data: np.ndarray, size: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    words, end = padded(data)
    count, tailed = get(words, 0, _COUNT_BITS), get(words, _COUNT_BITS, _COUNT_BITS)
    if not tailed <= count <= size:
        raise ValueError("there are more changes than words")
    positions, at = get_rice(words, 2 * _COUNT_BITS, end, count)
    masks, at = get_rice(words, at, end, count)
    skips, at = get_rice(words, at, end, tailed)
    lengths, at = get_rice(words, at, end, tailed)
    position = -1
    for i in range(count):
        position += positions[i] + 1
        if position >= size or masks[i] >= bits:
            raise ValueError("a change lies outside the chunk")
        positions[i], masks[i] = position, (2 << masks[i]) - 1
    index = -1
    for i in range(tailed):
        index += skips[i] + 1
        length = signed(lengths[i])
        if index >= count or at + length > end or bit_length(masks[index]) + length >= bits:
            raise ValueError("a mask is malformed")
        masks[index] = masks[index] << length + 1 | get(words, at, length)
        at += length
    if end - at >= 8:
        raise ValueError("there are bytes left over")
    return positions, masks
