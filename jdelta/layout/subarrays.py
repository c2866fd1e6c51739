"""Selecting from a sharded param on the devices that hold the selection, and no others.

With experts spread over devices, `w[layer, expert]` under `jit` sends that expert to all of them,
and compiles anew for each. So the shards that hold it are taken as an array of their own, over a
smaller mesh, in which the expert's axis is whole.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.format import grid
from jdelta.format.grid import Box
from jdelta.layout import shards
from jdelta.layout.shards import PartOfGlobal, PlacedTensor


class Selection(NamedTuple):
    """The result of any chain of slices, squeezes, transposes and casts of one param."""

    param: str
    box: Box  # Of the param.
    axes: tuple[int, ...]  # The param's axis for each of its own.
    casts: tuple[np.dtype, ...] = ()

    def sliced(self, corner: Sequence[int], sizes: Sequence[int]) -> Self:
        box = list(self.box)
        for axis, start, size in zip(self.axes, corner, sizes, strict=True):
            box[axis] = box[axis][start : start + size]
        return self._replace(box=tuple(box))

    def squeezed(self, gone: Sequence[int]) -> Self:
        return self._replace(axes=tuple(a for i, a in enumerate(self.axes) if i not in gone))

    def transposed(self, order: Sequence[int]) -> Self:
        return self._replace(axes=tuple(self.axes[i] for i in order))


class Subarray(NamedTuple):
    """Some whole shards of a param, as an array over only their devices."""

    param: str
    box: Box  # Of the param.
    placed: PlacedTensor  # Under a name of its own.

    @property
    def devices(self) -> set[jax.Device]:
        return {device for devices in self.placed.boxes.values() for device in devices}

    @property
    def is_here(self) -> bool:
        """Whether this host holds any of it."""
        return any(map(shards.is_local, self.devices))

    def of(self, array: Any) -> Any:
        """Returns this subarray of the param, or of its `ShapeDtypeStruct`. No shard moves."""
        if isinstance(array, jax.ShapeDtypeStruct):
            return self.placed.abstract
        held = self.devices
        return shards.join(self.placed, {d: x for d, x in shards.split(array).items() if d in held})

    def sharding_of(self, selection: Selection) -> NamedSharding:
        """Returns the sharding that leaves each of a selection's elements where it is."""
        sharding: Any = self.placed.sharding
        return sharding.update(spec=PartitionSpec(*(sharding.spec[a] for a in selection.axes)))


def holding(selection: Selection, param: PlacedTensor) -> Subarray | None:
    """Returns the shards that hold a selection, as a subarray.

    It returns None if that is all of them, or if the selection spans several shards of an axis and
    not all of each.
    """
    shard = grid.extents(next(iter(param.boxes)))
    box = []
    for span, size in zip(selection.box, shard, strict=True):
        whole = range(span.start - span.start % size, span.stop + -span.stop % size)
        if len(whole) > size and whole != span:
            return None
        box.append(whole)
    return None if tuple(box) == grid.whole(param.tensor.shape) else _subarray(param, tuple(box))


@functools.lru_cache(1 << 12)
def _subarray(param: PlacedTensor, box: Box) -> Subarray:
    sharding = shards.over_own_mesh(param)
    shard = grid.extents(next(iter(param.boxes)))
    places = tuple(slice(s.start // n, s.stop // n) for s, n in zip(box, shard, strict=True))
    mesh: Any = sharding.mesh
    smaller = sharding.update(mesh=Mesh(mesh.devices[places], mesh.axis_names))
    tensor = param.tensor._replace(name=f"{param.tensor.name}{box}", shape=grid.extents(box))
    kind = PartOfGlobal if param.is_global else PlacedTensor
    return Subarray(param.tensor.name, box, kind(tensor, smaller, param.layout))
