"""The JAX processes that hold some leaves. With one process, none of this touches a device."""

from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.backends import words
from jdelta.backends.base import Device
from jdelta.errors import UsageError
from jdelta.layout.hosts import Hosts
from jdelta.layout.shards import PlacedTensor


class Processes(Hosts):
    """`Hosts` that agree through JAX's collectives."""

    def __init__(self, leaves: Iterable[PlacedTensor] = ()) -> None:
        shardings = {leaf.sharding for leaf in leaves if leaf.is_global}
        devices: set[Device] = {
            device for sharding in shardings if sharding for device in sharding.device_set
        }
        first = {d.process_index: d for d in sorted(devices, key=lambda device: -device.id)}
        self._ours = jax.process_index()
        self._processes = sorted(first) or [self._ours]
        if self._ours not in self._processes:
            raise UsageError("this process holds no shard of these arrays")
        self.count = len(self._processes)
        self._indexes = {process: index for index, process in enumerate(self._processes)}
        self.index = self._indexes[self._ours]
        if self.count > 1:
            mesh = Mesh(np.array([first[process] for process in self._processes]), "hosts")
            self._rows = NamedSharding(mesh, PartitionSpec("hosts"))
            self._share = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def holds(self, device: Device) -> bool:
        """Returns whether a device is this host's. It is no collective."""
        return device is None or device.process_index == self._ours

    def answers_for(self, leaf: PlacedTensor, device: Device) -> bool:
        """Returns whether this host speaks for a shard. It is no collective.

        Each host has its own copy of a local array, and the first speaks for them all.
        """
        return self.holds(device) if leaf.is_global else self.index == 0

    def speaker(self, leaf: PlacedTensor, device: Device) -> int:
        """Returns the index of the host that `answers_for` a shard. It is no collective."""
        return self._indexes[device.process_index] if leaf.is_global else 0

    def gather(self, row: np.ndarray) -> np.ndarray:
        if self.count == 1 or not row.size:
            return np.stack([row] * self.count)
        data = np.frombuffer(row.tobytes(), np.uint8)[None]  # JAX would truncate 64-bit integers.
        with words.local():
            rows = self._share(jax.make_array_from_process_local_data(self._rows, data))
        return words.fetch(rows).view(row.dtype).reshape(self.count, *row.shape)
