"""The parts of the host loops that are written in LLVM's own terms.

Numba widens integer arithmetic to 64 bits, which makes the hash five times slower. Left alone, LLVM
also uses only half of a wide vector unit, and the CPU waits for memory at each new page.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jdelta.format.digest import FIRST, SECOND, STEP

GROUP = 64  # Words compared at once.
LANES = 32  # Words hashed at once.
_AHEAD = 2048  # Words by which fetching leads hashing.

_I32 = ir.IntType(32)
_VECTOR = ir.VectorType(_I32, LANES)
_SUM = types.UniTuple(types.uint32, 2)


@intrinsic
def differences(_: Any, old: Any, new: Any, start: Any) -> Any:
    """Returns a bitmap of which of the `GROUP` words from `start` differ between two arrays."""

    def lower(context: Any, ops: Any, signature: Any, args: Any) -> Any:
        arrays = _arrays(context, ops, signature, args)
        loaded = (_load(ops, array, args[2], GROUP) for array in arrays)
        return ops.bitcast(ops.icmp_unsigned("!=", *loaded), ir.IntType(GROUP))

    return types.uint64(old, new, start), lower


@intrinsic
def mix(_: Any, word: Any, base: Any, index: Any, stride: Any, key0: Any, key1: Any) -> Any:
    """Returns the hash of a word at position `base + index * stride`."""

    def lower(context: Any, ops: Any, signature: Any, args: Any) -> Any:
        word, base, index, stride, *key = args
        terms = _hash(ops, word, *_salts(ops, ops.add(base, ops.mul(index, stride)), *key))
        return context.make_tuple(ops, _SUM, terms)

    return _SUM(*[types.uint32] * 6), lower


@intrinsic
def mix_vectors(
    _: Any, words: Any, other: Any, base: Any, stride: Any, key0: Any, key1: Any
) -> Any:
    """Returns the sum of `mix` over the whole vectors in `words`.

    It prefetches from `words` and from `other`.
    """

    def lower(context: Any, ops: Any, signature: Any, args: Any) -> Any:
        arrays, zero = _arrays(context, ops, signature, args), _VECTOR(0)
        base, stride, *key = (
            ops.shuffle_vector(ops.insert_element(zero, x, _I32(0)), zero, zero) for x in args[2:]
        )
        first = ops.add(base, ops.mul(_VECTOR(list(range(LANES))), stride))
        # The salts are affine in the position, so they are stepped. LLVM would multiply each time.
        salts = [cgutils.alloca_once_value(ops, x) for x in _salts(ops, first, *key)]
        steps = _salts(ops, ops.mul(stride, _VECTOR(LANES)), zero, zero)
        sums = [cgutils.alloca_once_value(ops, zero) for _ in range(2)]
        size = arrays[0].nitems
        with cgutils.for_range(ops, ops.udiv(size, size.type(LANES))) as loop:
            at = ops.mul(loop.index, size.type(LANES))
            here = [ops.load(salt) for salt in salts]
            for array in arrays:
                _prefetch(ops, ops.gep(array.data, [ops.add(at, size.type(_AHEAD))]))
            loaded = ops.zext(_load(ops, arrays[0], at, LANES), _VECTOR)
            for total, term in zip(sums, _hash(ops, loaded, *here), strict=True):
                ops.store(ops.add(ops.load(total), term), total)
            for salt, value, step in zip(salts, here, steps, strict=True):
                ops.store(ops.add(value, step), salt)
        name = f"llvm.vector.reduce.add.v{LANES}i32"
        return context.make_tuple(ops, _SUM, [_call(ops, name, _I32, ops.load(x)) for x in sums])

    return _SUM(words, other, *[types.uint32] * 4), lower


def _salts(ops: Any, position: Any, key0: Any, key1: Any) -> tuple[Any, Any]:
    """Returns what a position and the key bring to each of the hash's two rounds."""
    return ops.add(ops.mul(position, position.type(STEP)), key0), ops.add(position, key1)


def _hash(ops: Any, word: Any, salt0: Any, salt1: Any) -> tuple[Any, Any]:
    """Emits `jdelta.pallas.hashing.mix`, on 32-bit scalars or vectors."""
    const = word.type
    a = ops.mul(ops.xor(word, salt0), const(FIRST))
    a = ops.xor(a, ops.lshr(a, const(16)))
    b = ops.mul(ops.xor(a, salt1), const(SECOND))
    b = ops.xor(b, ops.lshr(b, const(15)))
    return b, ops.mul(a, b)


def _arrays(context: Any, ops: Any, signature: Any, args: Any) -> list[Any]:
    """Returns an intrinsic's first two arguments as Numba's array structures."""
    return [context.make_array(signature.args[i])(context, ops, args[i]) for i in range(2)]


def _load(ops: Any, array: Any, start: Any, count: int) -> Any:
    vector = ir.VectorType(array.data.type.pointee, count)
    return ops.load(ops.bitcast(ops.gep(array.data, [start]), vector.as_pointer()), align=1)


def _prefetch(ops: Any, address: Any) -> None:
    """Emits a prefetch into the second-level cache. An address past an array's end does no harm."""
    address = ops.bitcast(address, cgutils.voidptr_t)
    _call(ops, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


def _call(ops: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in args])
    return ops.call(cgutils.get_or_insert_function(ops.module, kind, name), args)
