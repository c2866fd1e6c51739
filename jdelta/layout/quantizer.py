"""Quantising a batch of weights to block-scaled fp8, on the devices that hold them.

Each quantiser gives the words of all the weights' codes, and then those of all their scales.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jdelta.backends import words
from jdelta.backends.base import Array
from jdelta.format import fp8
from jdelta.layout import shards
from jdelta.layout.graph import Computation
from jdelta.layout.shards import PlacedTensor


class InlineQuantizer:
    """Quantises what a computation gives on one device, and stores nothing but the scales.

    A program finds those. The scan's own program then writes the codes straight into its slab.
    """

    def __init__(self, computation: Computation, starts: np.ndarray, inputs: Sequence[Any]) -> None:
        def find_scales(starts: jax.Array, *inputs: Any) -> list[jax.Array]:
            with jax.named_scope("quantize"):
                return [fp8.scales(fp8.maxima(x)) for x in computation(inputs, starts)]

        with words.local():
            self.executable = jax.jit(find_scales).lower(starts, *inputs).compile()
        self.compute = _InlineCodes(computation)

    def __call__(self, starts: np.ndarray, *inputs: Array) -> list[Array]:
        """Returns what `compute` takes: the inputs, and then the scales."""
        with words.unguarded():
            return [*inputs, *self.executable(starts, *inputs)]


@dataclasses.dataclass(frozen=True)
class _InlineCodes:
    """The codes of a computation's results, as `Inline.compute`."""

    computation: Computation

    def __call__(self, inputs: Sequence[Any], starts: Any) -> list[Any]:
        count = len(self.computation.outputs)
        weights, scales = self.computation(inputs[:-count], starts), inputs[-count:]
        with jax.named_scope("quantize"):
            return [*map(fp8.codes, weights, scales), *scales]


class ShardQuantizer:
    """Quantises arrays of any sharding into stored codes. Each device works on its own shards.

    Args:
        weights: The 16-bit tensors that the arrays are cast to, and where they are.
        arrays: The arrays, or their like.
    """

    def __init__(self, weights: Sequence[PlacedTensor], arrays: Sequence[Any]) -> None:
        self._weights = [leaf._replace(sharding=_on_mesh(leaf)) for leaf in weights]
        self._is_renamed = [a != b for a, b in zip(weights, self._weights, strict=True)]
        by_mesh: dict[Mesh | None, list[int]] = {}
        for place, leaf in enumerate(self._weights):
            by_mesh.setdefault(getattr(leaf.sharding, "mesh", None), []).append(place)
        self._places = list(by_mesh.values())  # Of the arrays that each program takes.
        self.executables = [self._compile(places, arrays) for places in self._places]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """Returns the codes of all the arrays, and then their scales."""
        results: list[Any] = [None] * (2 * len(arrays))
        for places, executable in zip(self._places, self.executables, strict=True):
            pairs = executable(*(self._input(place, arrays[place]) for place in places))
            for place, pair in zip(places, pairs, strict=True):
                results[place], results[len(arrays) + place] = pair
        return results

    def _input(self, place: int, array: Any) -> Any:
        """Returns the array with the sharding that its program takes. No shard moves."""
        if not self._is_renamed[place]:
            return array
        leaf = self._weights[place]
        if isinstance(array, jax.ShapeDtypeStruct):
            return array.update(sharding=leaf.sharding)
        return shards.join(leaf._replace(tensor=leaf.tensor.cast(array.dtype)), shards.split(array))

    def _compile(self, places: Sequence[int], arrays: Sequence[Any]) -> Any:
        leaves = [self._weights[place] for place in places]

        def quantize(*inputs: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            with jax.named_scope("quantize"):
                return list(map(_quantize, leaves, inputs))

        results = [(leaf.sharding, _scale_sharding(leaf)) for leaf in leaves]
        inputs = [self._input(place, arrays[place]) for place in places]
        with words.local():
            return jax.jit(quantize, out_shardings=results).lower(*inputs).compile()


def shardings(weights: Sequence[PlacedTensor]) -> list[Sharding | None]:
    """Returns the shardings of these weights' codes, and then those of their scales."""
    leaves = [leaf._replace(sharding=_on_mesh(leaf)) for leaf in weights]
    return [leaf.sharding for leaf in leaves] + list(map(_scale_sharding, leaves))


def quantize_on_host(arrays: Sequence[Any]) -> list[Array]:
    """Does for NumPy arrays of 16-bit floats what a `ShardQuantizer` does for JAX's."""
    codes, scales = zip(*map(fp8.quantize, arrays), strict=True)
    return [*codes, *scales]


def _quantize(leaf: PlacedTensor, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and the scales of one array, inside `jit`."""
    sharding: Any = leaf.sharding
    each_shard = functools.partial(_quantize_shard, leaf)
    if not leaf.sharded_axes:
        return each_shard(x)
    specs = (sharding.spec, _scale_sharding(leaf).spec)
    return jax.shard_map(
        each_shard, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=specs, check_vma=False
    )(x)


def _quantize_shard(leaf: PlacedTensor, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the codes of one shard, and its part of the scales.

    Where the edges of shards cut through blocks, the shard is taken in smaller tiles that each lie
    within one block. Devices then exchange one maximum for each block.
    """
    x = x.astype(leaf.tensor.dtype)
    cut = _axes_that_cut_blocks(leaf)
    rows, columns = (math.gcd(x.shape[a], fp8.BLOCK) if a in cut else fp8.BLOCK for a in (-2, -1))
    tile = (rows, columns)
    maxima = fp8.maxima(x, tile)
    blocks = {}  # Along each of those axes, the block that each tile is in.
    for axis, names in cut.items():
        starts = jnp.arange(0, x.shape[axis], tile[axis], dtype=jnp.int32)
        blocks[axis] = (lax.axis_index(names) * x.shape[axis] + starts) // fp8.BLOCK
        count = fp8.scale_shape(leaf.tensor.shape)[axis]
        merged = jax.ops.segment_max(jnp.moveaxis(maxima, axis, 0), blocks[axis], count)
        maxima = jnp.moveaxis(merged, 0, axis)
    if cut:
        maxima = lax.pmax(maxima, tuple(name for names in cut.values() for name in names))
    scales = tile_scales = fp8.scales(maxima)
    for axis, indices in blocks.items():
        tile_scales = jnp.take(tile_scales, indices, axis, mode="clip")
    return fp8.codes(x, tile_scales, tile), scales


def _axes_that_cut_blocks(leaf: PlacedTensor) -> dict[int, tuple[str, ...]]:
    """Returns the mesh axes of each matrix axis, -2 or -1, along which blocks span shards."""
    sharding: Any = leaf.sharding
    rank = len(leaf.tensor.shape)
    shard = leaf.shard(next(iter(leaf.boxes))).shape
    cut = {}
    for axis in (-2, -1):
        if rank + axis in leaf.sharded_axes and shard[axis] % fp8.BLOCK:
            names = sharding.spec[rank + axis]
            cut[axis] = names if isinstance(names, tuple) else (names,)
    return cut


def _scale_sharding(leaf: PlacedTensor) -> Any:
    """Returns the scales' sharding: the weights', but replicated where blocks span shards."""
    sharding: Any = leaf.sharding
    cut = _axes_that_cut_blocks(leaf)
    if not cut:
        return sharding
    rank = len(leaf.tensor.shape)
    spec = [None if axis - rank in cut else names for axis, names in enumerate(sharding.spec)]
    return sharding.update(spec=PartitionSpec(*spec))


def _on_mesh(leaf: PlacedTensor) -> Sharding | None:
    """Returns a leaf's sharding, or an equal one over a mesh, which `shard_map` needs.

    XLA may shard what `convert` gives in a way that the params' mesh has no axes for.
    """
    is_fine = isinstance(leaf.sharding, NamedSharding) or not leaf.sharded_axes
    return leaf.sharding if is_fine else shards.over_own_mesh(leaf)
