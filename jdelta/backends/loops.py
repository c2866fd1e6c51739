"""The host backend's inner loops, in Numba. They release the GIL and compile to vector code.

Numba widens integer arithmetic to 64 bits, which makes the hash five times slower, so that is
written in LLVM's own terms. It also checks signed indices for negatives, so the hot loops index
from zero into slices.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from jdelta.format.digest import FIRST, SECOND, STEP

_jit = njit(nogil=True, cache=True)
_inline = njit(inline="always")
u32 = np.uint32

_GROUP = 64  # Words compared at once.
_STRIP = 2048  # Words hashed and then compared while they are in the first-level cache.


@intrinsic
def _differences(_: Any, old: Any, new: Any, start: Any) -> Any:
    """A bit for each of `_GROUP` words that differs. LLVM does not find this form by itself."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(old.dtype), _GROUP)
        loaded = []
        for kind, value in zip(signature.args[:2], args[:2], strict=True):
            first = builder.gep(context.make_array(kind)(context, builder, value).data, [args[2]])
            loaded.append(builder.load(builder.bitcast(first, vector.as_pointer()), align=1))
        return builder.bitcast(builder.icmp_unsigned("!=", *loaded), ir.IntType(_GROUP))

    return types.uint64(old, new, start), lower


@intrinsic
def _mix(_: Any, word: Any, base: Any, index: Any, stride: Any, key0: Any, key1: Any) -> Any:
    """`jdelta.pallas.hashing.mix` at position `base + index * stride`, all in 32 bits."""

    def lower(context: Any, ops: Any, signature: Any, args: Any) -> Any:
        word, base, index, stride, key0, key1 = args
        const = ir.IntType(32)
        position = ops.add(base, ops.mul(index, stride))
        a = ops.mul(ops.xor(word, ops.add(ops.mul(position, const(STEP)), key0)), const(FIRST))
        a = ops.xor(a, ops.lshr(a, const(16)))
        b = ops.mul(ops.xor(a, ops.add(position, key1)), const(SECOND))
        b = ops.xor(b, ops.lshr(b, const(15)))
        return context.make_tuple(ops, signature.return_type, [b, ops.mul(a, b)])

    return types.UniTuple(types.uint32, 2)(*[types.uint32] * 6), lower


@_inline
def _add_run(
    sums: np.ndarray, words: np.ndarray, position: int, stride: int, key: tuple[int, int]
) -> None:
    first, second = u32(0), u32(0)
    for i in range(words.size):
        x, y = _mix(words[i], position, i, stride, key[0], key[1])
        first, second = u32(first + x), u32(second + y)
    sums[0] += first
    sums[1] += second


@_inline
def _start(table: np.ndarray, run: int, column: int) -> int:
    """Where a run starts in one array.

    `table` has a column of extents and then one of strides for each array. Its first row has the
    offsets, its last describes one run, and those between are the axes along which runs repeat.
    """
    at = table[0, column]
    for k in range(table.shape[0] - 2, 0, -1):
        at, run = at + run % table[k, 0] * table[k, column], run // table[k, 0]
    return at


@_jit
def digest(words: np.ndarray, table: np.ndarray, key: tuple[int, int]) -> np.ndarray:
    """The sum of equally long runs. The arrays of `table` are the tensor and `words`."""
    sums = np.zeros(2, np.uint32)
    for run in range(table[:-1, 0].prod()):
        held = words[_start(table, run, 2) :][: table[-1, 0]]
        _add_run(sums, held, _start(table, run, 1), table[-1, 1], key)
    return sums


@_jit
def shift(
    old: np.ndarray, new: np.ndarray, positions: np.ndarray, key: tuple[int, int]
) -> np.ndarray:
    """How far the sum moves when the words at `positions` go from `old` to `new`."""
    first, second = u32(0), u32(0)
    for i in range(positions.size):
        before = _mix(old[i], positions[i], 0, 0, key[0], key[1])
        after = _mix(new[i], positions[i], 0, 0, key[0], key[1])
        first, second = u32(first + after[0] - before[0]), u32(second + after[1] - before[1])
    return np.array([first, second], np.uint32)


@_jit
def scan(
    old: np.ndarray, new: np.ndarray, table: np.ndarray, key: tuple[int, int], limit: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The sums of the new runs and, by way of the changes, of the old; and their indices and masks.

    The arrays of `table` are the tensor, `old` and `new`. It stops listing changes soon after it
    has more than `limit`.
    """
    sums, moved, count, length = np.zeros(2, np.uint32), np.zeros(2, np.uint32), 0, table[-1, 0]
    indices, masks = np.empty(limit + _STRIP, np.uint32), np.empty(limit + _STRIP, old.dtype)
    lanes = np.empty(_STRIP + 1, np.uint16)
    for run in range(table[:-1, 0].prod()):
        position, olds, news = _start(table, run, 1), _start(table, run, 2), _start(table, run, 3)
        for offset in range(0, length, _STRIP):
            size, found = min(_STRIP, length - offset), np.uint64(0)
            a, b = old[olds + offset :][:size], new[news + offset :][:size]
            _add_run(sums, b, position + offset, 1, key)
            if count > limit:
                continue
            groups = size // _GROUP
            for group in range(groups):
                bits = _differences(a, b, group * _GROUP)
                for _ in range(2):  # Without a branch, which at 1% changed cannot be predicted.
                    lanes[found] = group * _GROUP + trailing_zeros(bits)
                    found, bits = found + np.uint64(bits != 0), bits & bits - np.uint64(1)
                while bits:
                    lanes[found] = group * _GROUP + trailing_zeros(bits)
                    found, bits = found + np.uint64(1), bits & bits - np.uint64(1)
            for j in range(groups * _GROUP, size):
                lanes[found] = j
                found += np.uint64(a[j] != b[j])
            first, second = u32(0), u32(0)
            for i in lanes[:found]:
                indices[count], masks[count] = run * length + offset + i, a[i] ^ b[i]
                before = _mix(a[i], position + offset, i, 1, key[0], key[1])
                after = _mix(b[i], position + offset, i, 1, key[0], key[1])
                first = u32(first + after[0] - before[0])
                second = u32(second + after[1] - before[1])
                count += 1
            moved[0] += first
            moved[1] += second
    return sums, sums - moved, indices[:count].copy(), masks[:count].copy()


@_jit
def patch(words: np.ndarray, positions: np.ndarray, masks: np.ndarray) -> None:
    for i in range(positions.size):
        words[np.uint64(positions[i])] ^= masks[i]


@_jit
def route(
    positions: np.ndarray, src: int, dst: int, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which source `positions` a piece holds, and where. `axes` is by falling source stride."""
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
