"""The programs of a publish: one converts, packs, scans and compacts a slab.

Shapes alone decide what is compiled. Changes are listed in batches of a fixed capacity, so no
number of them causes a compilation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdelta.backends import words
from jdelta.backends.device.kernels import Kernels
from jdelta.backends.device.slabs import Packing
from jdelta.format import grid
from jdelta.pallas.hashing import BLOCK, ROW

_SPAN = 16  # The bitmap's words are counted in spans of this many, which memory reads at once.


class ChangeBatch(NamedTuple):
    """A batch of a slab's changes, in order. The entries past the last change hold junk."""

    positions: Any
    old: Any
    new: Any


class SlabScan(NamedTuple):
    """The results of one slab's program."""

    words: jax.Array  # The new slab.
    sums: jax.Array  # uint32[blocks, 2]
    bitmap: jax.Array
    changes: jax.Array  # How many there are.
    listed: ChangeBatch  # The first batch of them.


def capacity(size: int) -> int:
    """Returns how many changes a batch holds, for a slab of `size` words.

    A usual step fits in one batch.
    """
    return max(size // 72, 1024)


def batch_bytes(size: int, word: np.dtype) -> int:
    """Returns the bytes in one batch of changes, for a slab of `size` words."""
    return capacity(size) * (4 + 2 * word.itemsize)


@functools.lru_cache(256)
def program(kernels: Kernels, compute: Callable[..., Any] | None, packing: Packing) -> Any:
    """Returns the jitted scan of a slab, which gives a `SlabScan`.

    Its arguments are the old slab, its table, the inputs and `compute`'s starts.
    """

    def scan_slab(old: jax.Array, table: jax.Array, inputs: Sequence[Any], starts: Any) -> SlabScan:
        with jax.named_scope("convert"):
            shards = compute(inputs, starts) if compute else inputs
        with jax.named_scope("pack"):
            boxes = [
                words.to_words(shards[index])[grid.slices(box)] for index, box in packing.views
            ]
            new = jnp.concatenate([jnp.pad(x.reshape(-1), (0, -x.size % BLOCK)) for x in boxes])
        with jax.named_scope("scan"):
            bitmap, sums = kernels.scan(old, new, table, run=packing.run)
        count, listed = compact(old, new, bitmap, np.int32(0))
        return SlabScan(words=new, sums=sums, bitmap=bitmap, changes=count, listed=listed)

    return jax.jit(scan_slab)


@jax.jit
@jax.named_scope("compact")
def compact(
    old: jax.Array, new: jax.Array, bitmap: jax.Array, skip: jax.Array
) -> tuple[jax.Array, ChangeBatch]:
    """Lists a batch of changes from the bitmap. `jnp.nonzero` needs more scratch than the slab.

    Returns:
        The number of all changes, and the batch that follows the first `skip` of them.
    """
    size = capacity(old.size)
    counts = _ones(bitmap.reshape(-1, _SPAN)).sum(axis=1)
    ends = lax.cumsum(counts)
    firsts = ends - counts - skip  # Where in the batch each span's changes begin.
    # Each span marks its first entry, and the entries after it inherit the mark. That takes a
    # third of the memory traffic of a binary search for each entry.
    marked = jnp.where((counts > 0) & (ends > skip), jnp.maximum(firsts, 0), size)
    marks = (
        jnp.full(size, -1, jnp.int32).at[marked].set(lax.iota(jnp.int32, ends.size), mode="drop")
    )
    spans = jnp.maximum(lax.cummax(marks), 0)
    ranks = lax.iota(jnp.int32, size) - _take(firsts, spans)
    candidates = [_take(bitmap, spans * _SPAN + index) for index in range(_SPAN)]
    positions = spans * (_SPAN * ROW) + _nth_one(candidates, ranks)
    return ends[-1], ChangeBatch(positions, _take(old, positions), _take(new, positions))


def _nth_one(bitmaps: list[jax.Array], ranks: jax.Array) -> jax.Array:
    """Returns the position of the set bit that has `ranks` set bits before it.

    It is a binary search of `bitmaps`, a run of uint32s.
    """
    places = jnp.zeros_like(ranks)
    width = ROW * len(bitmaps)
    while width > 1:
        width //= 2
        if len(bitmaps) > 1:
            lower = bitmaps[: len(bitmaps) // 2]
            upper = bitmaps[len(bitmaps) // 2 :]
        else:
            lower = [bitmaps[0] & np.uint32(2**width - 1)]
            upper = [bitmaps[0] >> np.uint32(width)]
        ones = functools.reduce(jnp.add, map(_ones, lower))
        is_upper = ranks >= ones
        bitmaps = [jnp.where(is_upper, high, low) for low, high in zip(lower, upper, strict=True)]
        ranks = jnp.where(is_upper, ranks - ones, ranks)
        places += is_upper.astype(jnp.int32) * width
    return places


def _ones(bitmap: jax.Array) -> jax.Array:
    return lax.population_count(bitmap).astype(jnp.int32)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
