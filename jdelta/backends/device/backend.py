"""A device backend: a scanner and buffers over one set of kernels."""

import dataclasses
from collections.abc import Mapping, Sequence

from jdelta.backends.base import Array, Group, Scan, Shard
from jdelta.backends.device import scanner
from jdelta.backends.device.buffers import DeviceBuffers
from jdelta.backends.device.kernels import Kernels
from jdelta.backends.device.scanner import DeviceScanner
from jdelta.format.digest import Segment
from jdelta.format.grid import Chunk


@dataclasses.dataclass(eq=False)
class DeviceBackend:
    """A `Backend` that runs jitted programs, built from `kernels`."""

    kernels: Kernels
    on_device = True

    def scanner(self, groups: Sequence[Group]) -> DeviceScanner:
        return DeviceScanner(groups, self.kernels)

    def compare(
        self, group: Group, old: Sequence[Array], new: Sequence[Array]
    ) -> dict[Chunk, Scan]:
        return scanner.compare(group, old, new, self.kernels)

    def buffers(
        self, shards: Mapping[int, Shard], segments: Sequence[tuple[int, Segment]]
    ) -> DeviceBuffers:
        return DeviceBuffers(shards, segments, self.kernels)
