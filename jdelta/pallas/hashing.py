"""The digest's arithmetic in plain `jax.numpy`, shared by the kernels and their XLA references."""

from collections.abc import Sequence

import jax
import numpy as np

from jdelta.format.digest import FIRST, SECOND, STEP

BLOCK = 8192  # Words in a block of a slab. Every chunk starts on a block.


def mix(words: jax.Array, positions: jax.Array, key: Sequence[jax.Array]) -> list[jax.Array]:
    """Each word's term in the two lanes of the sum. Everything is uint32."""
    a = (words ^ (positions * np.uint32(STEP) + key[0])) * np.uint32(FIRST)
    a ^= a >> np.uint32(16)
    b = (a ^ (positions + key[1])) * np.uint32(SECOND)
    b ^= b >> np.uint32(15)
    return [b, a * b]


def mix_block(words: jax.Array, offsets: jax.Array, row: Sequence[jax.Array]) -> list[jax.Array]:
    """`mix` for the words at `offsets` in a block of a slab. Padding adds nothing.

    `row` is the block's affine descriptor: how far into its chunk the block starts; the chunk's
    size, key and first position in its tensor; and then, innermost axis first, the stride and the
    extent of each axis. The outermost needs no extent.
    """
    first, size, key0, key1, positions, *axes, outermost = row
    rest = index = first + offsets
    for stride, extent in zip(axes[::2], axes[1::2], strict=True):
        quotient = rest // extent
        positions, rest = positions + (rest - quotient * extent) * stride, quotient
    live = (index < size).astype(np.uint32)
    return [lane * live for lane in mix(words, positions + rest * outermost, (key0, key1))]
