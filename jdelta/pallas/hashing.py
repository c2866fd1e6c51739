"""The digest's arithmetic in plain `jax.numpy`, shared by the kernels and their references."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jdelta.format.digest import FIRST, SECOND, STEP

BLOCK = 8192  # Words in a block of a slab. Every chunk starts on a block.
ROW = 32  # Words that share one uint32 of the bitmap.

_ONE = np.uint32(1)


def mix(
    words: jax.Array, positions: jax.Array, key: Sequence[jax.Array], counts: ArrayLike = _ONE
) -> list[jax.Array]:
    """Returns each word's term in the two components of the sum. Everything is uint32.

    Where `counts` is 0 rather than 1, both terms are 0. It goes into a constant factor, so a mask
    that is the same for a run of words costs no instruction for each.
    """
    a = (words ^ (positions * np.uint32(STEP) + key[0])) * np.uint32(FIRST)
    a ^= a >> np.uint32(16)
    b = (a ^ (positions + key[1])) * (counts * np.uint32(SECOND))
    b ^= b >> np.uint32(15)
    return [b, a * b]


def mix_runs(
    words: jax.Array, starts: jax.Array, within: jax.Array, descriptor: Sequence[jax.Array]
) -> list[jax.Array]:
    """Does `mix` for a block of a slab. Padding adds nothing.

    The block is taken as runs of words that are neighbours in their tensor too, so a position is
    divided out once for each run. A run's length is a power of two that divides its position.

    Args:
        words: The block's words.
        starts: For each word, where in the block its run starts.
        within: For each word, how far into its run it is.
        descriptor: How far into its chunk the block starts; the chunk's size, key and first
            position in its tensor; and then, innermost axis first, the stride and the extent of
            each of the chunk's axes. The outermost needs no extent.

    Returns:
        Each word's term in the two components of the sum.
    """
    offset, size, key0, key1, positions, *axes, outermost_stride = descriptor
    index = offset + starts
    rest = index
    for stride, extent in zip(axes[::2], axes[1::2], strict=True):
        quotient = rest // extent
        positions += (rest - quotient * extent) * stride
        rest = quotient
    positions += rest * outermost_stride
    is_live = (index < size).astype(np.uint32)
    # LLVM would move an addition inside the products above, and so repeat them for each word.
    return mix(words, positions | within, (key0, key1), counts=is_live)
