"""The places of an array's shards, and splitting and joining arrays without moving them."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jdelta.backends import words
from jdelta.backends.base import Array, Device, Layout
from jdelta.errors import UsageError
from jdelta.format import grid
from jdelta.format.grid import Box
from jdelta.format.tensor import Shape, Tensor, dtype_name, item_bytes
from jdelta.layout import trees


class PlacedTensor(NamedTuple):
    """A tensor and where its words are."""

    tensor: Tensor
    sharding: Sharding | None  # None for NumPy.
    layout: Layout = None

    @property
    def boxes(self) -> Mapping[Box, list[Device]]:
        """Each distinct shard, in words, and the devices of all hosts that hold it."""
        try:
            return _boxes(self.tensor.shape, self.tensor.word_shape, self.sharding)
        except ValueError as error:
            raise UsageError(f"tensor {self.tensor.name!r}: {error}") from None

    @property
    def is_global(self) -> bool:
        """Whether other hosts hold some of it."""
        return self.sharding is not None and not self.sharding.is_fully_addressable

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        """The `ShapeDtypeStruct` of the tensor, with its sharding."""
        return jax.ShapeDtypeStruct(self.tensor.shape, self.tensor.dtype, sharding=self.sharding)

    @property
    def sharded_axes(self) -> frozenset[int]:
        """The axes along which a shard is smaller than the tensor."""
        shape = self.shard(next(iter(self.boxes))).shape
        return frozenset(axis for axis, size in enumerate(shape) if size < self.tensor.shape[axis])

    def describes(self, array: Array) -> bool:
        """Returns whether `placed` would give this for an array, in a fraction of the time."""
        return (
            array.shape == self.tensor.shape
            and dtype_name(array.dtype) == self.tensor.dtype
            and getattr(array, "sharding", None) == self.sharding
            and _layout(array) == self.layout
        )

    def shard(self, box: Box) -> Tensor:
        """Returns the dtype and shape of one shard, with no name."""
        return Tensor("", self.tensor.dtype, grid.extents(box)[: len(self.tensor.shape)])


class PartOfGlobal(PlacedTensor):
    """A part of an array that spans hosts. If one host holds it all, the others have no copy."""

    __slots__ = ()
    is_global = True


def placed(name: str, leaf: Any) -> PlacedTensor:
    """Returns the `PlacedTensor` of an array or a `ShapeDtypeStruct`.

    A `ShapeDtypeStruct` with no sharding is on the default device.
    """
    sharding = getattr(leaf, "sharding", None)
    if sharding is None and isinstance(leaf, jax.ShapeDtypeStruct):
        sharding = default_sharding()
    if sharding and sharding.memory_kind == "pinned_host":
        raise UsageError(f"tensor {name!r} is offloaded to pinned_host; put it on a device first")
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh()  # `jax.eval_shape` gives only abstract meshes.
        if mesh.abstract_mesh != sharding.mesh:
            raise UsageError(f"tensor {name!r} is sharded over an abstract mesh; give it devices")
        sharding = default_sharding() if mesh.empty else sharding.update(mesh=mesh)
    return PlacedTensor(trees.describe(name, leaf), sharding, _layout(leaf))


def is_gone(array: Any) -> bool:
    """Returns whether an array is None, or was donated or deleted."""
    return array is None or (isinstance(array, jax.Array) and array.is_deleted())


def _layout(leaf: Any) -> Layout:
    """Returns the layout that a leaf has or asks for, unless that is row-major."""
    layout = getattr(getattr(leaf, "format", None), "layout", None)
    order = tuple(getattr(layout, "major_to_minor", ()))
    return None if order == tuple(range(len(order))) else layout


def default_sharding() -> Sharding:
    return jax.sharding.make_single_device_sharding(jax.local_devices()[0])


def over_own_mesh(leaf: PlacedTensor) -> jax.NamedSharding:
    """Returns a sharding with a leaf's shards, over a mesh of its axes and then the replicas."""
    boxes = sorted(leaf.boxes, key=lambda box: [span.start for span in box])
    counts = [size // len(span) for size, span in zip(leaf.tensor.shape, boxes[0], strict=True)]
    devices = np.array([leaf.boxes[box] for box in boxes]).reshape(*counts, -1)
    names = [f"axis{axis}" for axis in range(len(counts))]
    mesh = jax.sharding.Mesh(devices, (*names, "replicas"))
    return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*names))


def _is_single_device(sharding: Sharding) -> bool:
    return sharding.num_devices == 1 and not isinstance(sharding, jax.NamedSharding)


def is_local(device: Device) -> bool:
    return device is None or device.process_index == jax.process_index()


def split(array: Array) -> dict[Device, Array]:
    """Returns this host's shards, by device. They share their memory with `array`."""
    if not isinstance(array, jax.Array):
        return {None: array}
    sharding = array.sharding
    if _is_single_device(sharding):
        (device,) = sharding.device_set
        is_settled = array.committed or device == jax.local_devices()[0]
        return {device: array if is_settled else words.upload(array, device)}
    with _precision(array.dtype.itemsize):
        return {shard.device: shard.data for shard in array.addressable_shards}


def join(leaf: PlacedTensor, shards: Mapping[Device, Array]) -> Array:
    """Returns the array that has these shards, without copying them: the inverse of `split`."""
    if leaf.sharding is None or _is_single_device(leaf.sharding):
        (only,) = shards.values()
        return only
    _, dtype, shape = leaf.tensor
    arrays: Any = list(shards.values())
    with _precision(item_bytes(dtype)):
        return jax.make_array_from_single_device_arrays(
            shape, leaf.sharding, arrays, dtype=words.jax_dtype(dtype)
        )


def _precision(nbytes: int) -> contextlib.AbstractContextManager[None]:
    """Returns a context that keeps elements of `nbytes` whole.

    It is empty unless they need x64, since enabling that takes longer than a `join` does.
    """
    return words.local(x64=True) if nbytes > 4 else contextlib.nullcontext()


def reshard(array: Array, target: PlacedTensor) -> Array:
    """Moves an array that this host holds in full. It goes by way of words, so it stays exact."""
    flat = words.on_host(array)
    shards = {
        device: words.restore(np.asarray(flat[grid.slices(box)]), target.shard(box), device)
        for box, devices in target.boxes.items()
        for device in filter(is_local, devices)
    }
    return join(target, shards)


@functools.lru_cache(4096)
def _boxes(shape: Shape, word_shape: Shape, sharding: Sharding | None) -> dict[Box, list[Device]]:
    if sharding is None:
        return {grid.whole(word_shape): [None]}
    holders: dict[Box, list[Device]] = {}
    indices: Mapping[Device, Any] = sharding.devices_indices_map(shape)
    for device in sorted(indices, key=lambda device: device.id):
        box = tuple(range(size)[part] for size, part in zip(shape, indices[device], strict=True))
        holders.setdefault(box + grid.whole(word_shape[len(shape) :]), []).append(device)
    return holders
