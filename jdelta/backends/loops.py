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


@_jit
def digest(
    words: np.ndarray,
    starts: np.ndarray,  # Of each run, in `words`.
    positions: np.ndarray,  # Of each run's first word, in its tensor.
    length: int,
    stride: int,  # Between the positions of neighbouring words.
    key: tuple[int, int],
) -> np.ndarray:
    """The sum of equally long runs of words."""
    sums = np.zeros(2, np.uint32)
    for run in range(starts.size):
        _add_run(sums, words[starts[run] : starts[run] + length], positions[run], stride, key)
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
    old: np.ndarray,
    new: np.ndarray,
    starts: np.ndarray,  # [3, runs]: where each run starts in `old`, `new` and the tensor.
    length: int,
    key: tuple[int, int],
    limit: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The sum of the new runs, and each change's index, old word and new word.

    It stops listing changes soon after it has more than `limit`.
    """
    sums, count = np.zeros(2, np.uint32), 0
    indices = np.empty(limit + _STRIP, np.uint32)
    before, after = np.empty(indices.size, old.dtype), np.empty(indices.size, old.dtype)
    for run in range(starts.shape[1]):
        for offset in range(0, length, _STRIP):
            size, index = min(_STRIP, length - offset), run * length + offset
            a, b = old[starts[0, run] + offset :][:size], new[starts[1, run] + offset :][:size]
            _add_run(sums, b, starts[2, run] + offset, 1, key)
            if count > limit:
                continue
            for group in range(0, size - _GROUP + 1, _GROUP):
                bits = _differences(a, b, group)
                while bits:
                    i = np.uint64(group) + trailing_zeros(bits)
                    indices[count], before[count], after[count] = index + np.int64(i), a[i], b[i]
                    count += 1
                    bits &= bits - np.uint64(1)
            for j in range(size - size % _GROUP, size):
                if a[j] != b[j]:
                    indices[count], before[count], after[count] = index + j, a[j], b[j]
                    count += 1
    return sums, indices[:count].copy(), before[:count].copy(), after[:count].copy()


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
