"""Agreement among the hosts that hold a tree. With one host, none of this touches a device."""

import contextlib
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta import errors
from jdelta.backends import words
from jdelta.backends.base import Device
from jdelta.layout.shards import Placed

_MESSAGE_BYTES = 512


class Hosts:
    """The processes that share some arrays. Every method but `owner` is a collective."""

    def __init__(self, leaves: Iterable[Placed] = ()) -> None:
        shardings = {leaf.sharding for leaf in leaves if leaf.is_global}
        devices: set[Device] = {
            device for sharding in shardings if sharding for device in sharding.device_set
        }
        first = {d.process_index: d for d in sorted(devices, key=lambda device: -device.id)}
        self._processes = sorted(first) or [jax.process_index()]
        if jax.process_index() not in self._processes:
            raise errors.UsageError("this process holds no shard of these arrays")
        self.count = len(self._processes)
        self.index = self._processes.index(jax.process_index())
        if self.count > 1:
            mesh = Mesh(np.array([first[process] for process in self._processes]), "hosts")
            self._rows = NamedSharding(mesh, PartitionSpec("hosts"))
            self._share = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def owner(self, leaf: Placed, device: Device) -> int:
        """The host that answers for a shard. Each host has its own copy of a local array."""
        return self._processes.index(device.process_index) if device and leaf.is_global else 0

    def gather(self, row: np.ndarray) -> np.ndarray:
        """Stacks every host's `row`. It travels as bytes, since JAX truncates 64-bit integers."""
        if self.count == 1 or not row.size:
            return np.stack([row] * self.count)
        data = np.frombuffer(row.tobytes(), np.uint8)[None]
        with words.local():
            rows = self._share(jax.make_array_from_process_local_data(self._rows, data))
        return np.asarray(rows).view(row.dtype).reshape(self.count, *row.shape)

    def sum(self, sums: np.ndarray) -> np.ndarray:
        return self.gather(sums).sum(0, dtype=np.uint32)

    def any(self, flag: bool) -> bool:
        return bool(self.gather(np.array([flag])).any())

    def first(self, text: str) -> str:
        """The first host's `text`."""
        return self._texts(text)[0]

    def differ(self, text: str) -> bool:
        return len(set(self._texts(text))) > 1

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any host, it raises on all. It must hold no collective."""
        try:
            yield
        except Exception as error:
            kind = next(
                k for k in type(error).__mro__ if k.__module__ in ("builtins", errors.__name__)
            )
            self._texts(f"{kind.__name__} {error}")
            raise
        for host, report in enumerate(self._texts("")):
            if report:
                name, _, message = report.partition(" ")
                raise getattr(errors, name, errors.JdeltaError)(f"host {host} failed: {message}")

    def _texts(self, text: str) -> list[str]:
        data = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        rows = self.gather(np.frombuffer(data, np.uint8))
        return [row.tobytes().decode(errors="ignore").strip() for row in rows]
