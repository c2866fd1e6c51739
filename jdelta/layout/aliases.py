"""Arrays that share memory, such as a tied head, must be patched and donated only once each."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.array_utils import byte_bounds

from jdelta.backends import words
from jdelta.backends.base import Array
from jdelta.layout import shards


def separate(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The same arrays, with a copy for each one that overlaps another."""
    spans = sorted((*span, name) for name, array in arrays.items() for span in _spans(array))
    shared, reach = set(), 0
    for start, stop, name in spans:
        if start < reach:
            shared.add(name)
        reach = max(reach, stop)
    return {name: copy(array) if name in shared else array for name, array in arrays.items()}


def copy(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array.copy()
    leaf = shards.placed("", array)
    with words.local(x64=array.dtype.itemsize > 4):
        parts = {device: words.copy(x, leaf.layout) for device, x in shards.split(array).items()}
    return shards.join(leaf, parts)


def _spans(array: Array) -> list[tuple[int, int]]:
    """Address ranges. A process's devices share one address space, or at worst cause a copy."""
    if isinstance(array, np.ndarray):
        return [byte_bounds(array)] if array.size else []
    if not array.size or not words.is_plain(str(array.dtype)):  # These are never patched in place.
        return []
    parts: list = list(shards.split(array).values())
    return [
        (part.unsafe_buffer_pointer(), part.unsafe_buffer_pointer() + part.nbytes) for part in parts
    ]
