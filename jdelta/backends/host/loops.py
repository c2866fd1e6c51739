"""The host backend's inner loops, in Numba. They release the GIL and compile to vector code.

Numba checks signed indices for negatives, so the hot loops index from zero into slices.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from jdelta.backends.host.intrinsics import GROUP, LANES, differences, mix, mix_vectors
from jdelta.native import inline, jit

u32 = np.uint32

_STRIP = 2048  # Words hashed and then compared while they are in the first-level cache.
# A table's columns of strides. Numba would compile a callee again for each of Python's own ints.
_TENSOR, _FIRST, _SECOND = np.arange(1, 4, dtype=np.int64)


@inline
def _add_run(
    sums: np.ndarray,
    words: np.ndarray,
    other: np.ndarray,  # Words that will be read soon.
    position: int,
    stride: int,
    key: tuple[int, int],
) -> None:
    """Adds to `sums` the hashes of `words`, which are at `position` and every `stride` after."""
    first, second = mix_vectors(words, other, position, stride, key[0], key[1])
    for i in range(words.size - words.size % LANES, words.size):
        x, y = mix(words[i], position, i, stride, key[0], key[1])
        first, second = u32(first + x), u32(second + y)
    sums[0] += first
    sums[1] += second


@jit
def _count(table: np.ndarray) -> int:
    """Counts the runs in a table."""
    count = 1
    for k in range(table.shape[0] - 1):
        count *= table[k, 0]
    return count


@jit
def _start(table: np.ndarray, run: int, column: int) -> int:
    """Returns where a run starts in one array.

    `table` has a column of extents and then one of strides for each array. Its first row has the
    offsets, its last describes one run, and those between are the axes along which runs repeat.
    """
    at = table[0, column]
    for k in range(table.shape[0] - 2, 0, -1):
        at, run = at + run % table[k, 0] * table[k, column], run // table[k, 0]
    return at


@jit
def digest(words: np.ndarray, table: np.ndarray, key: tuple[int, int]) -> np.ndarray:
    """Returns the sum of equally long runs. The arrays of `table` are the tensor and `words`."""
    sums = np.zeros(2, np.uint32)
    repeats = table[-2, 0]  # Finding a start divides, which takes longer than a short run's sum.
    for run in range(0, _count(table), repeats):
        position, at = _start(table, run, _TENSOR), _start(table, run, _FIRST)
        for _ in range(repeats):
            held = words[at:][: table[-1, 0]]
            _add_run(sums, held, held, position, table[-1, 1], key)
            position, at = position + table[-2, _TENSOR], at + table[-2, _FIRST]
    return sums


@jit
def shift(
    old: np.ndarray, new: np.ndarray, positions: np.ndarray, key: tuple[int, int]
) -> np.ndarray:
    """Returns how far the sum moves when the words at `positions` go from `old` to `new`."""
    first, second = u32(0), u32(0)
    for i in range(positions.size):
        before = mix(old[i], positions[i], 0, 0, key[0], key[1])
        after = mix(new[i], positions[i], 0, 0, key[0], key[1])
        first, second = u32(first + after[0] - before[0]), u32(second + after[1] - before[1])
    return np.array([first, second], np.uint32)


@jit
def scan(
    old: np.ndarray, new: np.ndarray, table: np.ndarray, key: tuple[int, int], limit: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the new runs' sum, the old runs' sum, and the changes' indices and masks.

    The old sum is worked out from the changes. The arrays of `table` are the tensor, `old` and
    `new`. It stops listing changes soon after it has more than `limit`.
    """
    sums, moved, count, length = np.zeros(2, np.uint32), np.zeros(2, np.uint32), 0, table[-1, 0]
    indices, masks = np.empty(limit + _STRIP, np.uint32), np.empty(limit + _STRIP, old.dtype)
    changed = np.empty(_STRIP + 1, np.uint16)
    for run in range(_count(table)):
        position = _start(table, run, _TENSOR)
        olds, news = _start(table, run, _FIRST), _start(table, run, _SECOND)
        for offset in range(0, length, _STRIP):
            size, listed = min(_STRIP, length - offset), np.uint64(0)
            a, b = old[olds + offset :][:size], new[news + offset :][:size]
            _add_run(sums, b, a, position + offset, 1, key)
            if count > limit:
                continue
            groups = size // GROUP
            for group in range(groups):
                bits = differences(a, b, group * GROUP)
                for _ in range(2):  # Without a branch, which at 1% changed cannot be predicted.
                    changed[listed] = group * GROUP + trailing_zeros(bits)
                    listed, bits = listed + np.uint64(bits != 0), bits & bits - np.uint64(1)
                while bits:
                    changed[listed] = group * GROUP + trailing_zeros(bits)
                    listed, bits = listed + np.uint64(1), bits & bits - np.uint64(1)
            for j in range(groups * GROUP, size):
                changed[listed] = j
                listed += np.uint64(a[j] != b[j])
            first, second = u32(0), u32(0)
            for i in changed[:listed]:
                indices[count], masks[count] = run * length + offset + i, a[i] ^ b[i]
                before = mix(a[i], position + offset, i, 1, key[0], key[1])
                after = mix(b[i], position + offset, i, 1, key[0], key[1])
                first = u32(first + after[0] - before[0])
                second = u32(second + after[1] - before[1])
                count += 1
            moved[0] += first
            moved[1] += second
    return sums, sums - moved, indices[:count].copy(), masks[:count].copy()


@jit
def scan_runs(
    old: np.ndarray, new: np.ndarray, runs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Does `scan` for each row of `runs`: a start in both arrays, a length, a position and a key.

    Returns:
        Each run's new sum, its old sum and where its changes stop; and all the indices and masks.
    """
    totals, bases = np.empty((len(runs), 2), np.uint32), np.empty((len(runs), 2), np.uint32)
    stops, count = np.empty(len(runs), np.int64), 0
    indices, masks = np.empty(old.size, np.uint32), np.empty(old.size, old.dtype)
    for i in range(len(runs)):
        start, length, position, key0, key1 = runs[i]
        table = np.array(((1, position, start, start), (length, 1, 1, 1)))
        total, base, ours, our_masks = scan(old, new, table, (key0, key1), length)
        for k in range(2):
            totals[i, k], bases[i, k] = total[k], base[k]
        for j in range(ours.size):
            indices[count + j], masks[count + j] = ours[j], our_masks[j]
        count += ours.size
        stops[i] = count
    return totals, bases, stops, indices[:count].copy(), masks[:count].copy()


@jit
def patch(words: np.ndarray, positions: np.ndarray, masks: np.ndarray) -> None:
    """XORs `masks` into `words` at `positions`."""
    for i in range(positions.size):
        words[np.uint64(positions[i])] ^= masks[i]


@jit
def route(
    positions: np.ndarray, src: int, dst: int, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the source `positions` that a piece holds, and their destinations.

    `axes` is by falling source stride.
    """
    held, moved, count = np.empty(positions.size, np.uint32), np.empty(positions.size, np.int64), 0
    for i in range(positions.size):
        rest, at, inside = u32(positions[i] - src), dst, True
        for k in range(axes.shape[0]):
            stride = u32(axes[k, 1])
            index = rest if stride == 1 else u32(rest // stride)
            inside &= index < axes[k, 0]
            rest, at = u32(rest - index * stride), at + index * axes[k, 2]
        held[count], moved[count] = i, at
        count += inside and rest == 0
    return held[:count], moved[:count]
