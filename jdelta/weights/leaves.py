"""JAX and NumPy arrays as the slots of a replica."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdelta.backends import choice, words
from jdelta.backends.base import Array, Buffers, Device, Shard
from jdelta.format.digest import Segment
from jdelta.layout import plan, shards, slots
from jdelta.layout.hosts import Hosts
from jdelta.layout.processes import Processes
from jdelta.layout.shards import PlacedTensor
from jdelta.layout.slots import Slots
from jdelta.weights.replica import Replica


class _Joined(NamedTuple):
    """The leaves that were last joined, and the shards that they were joined from."""

    shards: dict[int, Array]  # By slot.
    arrays: list[Array]


class Leaves:
    """Affine leaves, taken apart into the shards that `replica` patches and joined on demand.

    The shards stay in their buffers between syncs, so a sync takes nothing apart.
    """

    def __init__(
        self, cut: Slots, hosts: Hosts, backend: str | None, constants: Sequence[np.ndarray] = ()
    ) -> None:
        self._cut = cut
        self._backend = backend
        by_backend: dict[object, list[int]] = {}
        self._slots: list[list[tuple[int, Device]]] = [[] for _ in cut.leaves]  # Of each leaf.
        for slot, (leaf, shard) in enumerate(cut.slots):
            self._slots[leaf].append((slot, shard.device))
            chosen = choice.select(shard.device, backend, shard.layout)
            device = shard.device if chosen.on_device else None
            by_backend.setdefault((chosen, device), []).append(slot)
        self._groups = list(by_backend.values())
        self.replica = Replica(cut.placement, self._groups, self._open, hosts, constants)
        self.latest: list[Array | None] = [None] * len(cut.leaves)  # As last taken or given.
        self._joined: _Joined | None = None

    def hold(self, arrays: Sequence[Array | None], *, donated: bool) -> None:
        """Takes an array for each leaf. One that is None, or has been deleted, begins blank."""
        self._joined = None
        parts = [shards.split(x) if x is not None and not shards.is_gone(x) else {} for x in arrays]
        for group, buffers in zip(self._groups, self.replica.buffers, strict=True):
            missing: dict[Shard, list[int]] = {}
            for slot in group:
                leaf, shard = self._cut.slots[slot]
                if parts[leaf]:
                    buffers.hold(slot, parts[leaf][shard.device], donated=donated)
                else:
                    missing.setdefault(shard, []).append(slot)
            for shard, alike in missing.items():
                for slot, blank in zip(alike, words.blanks(shard, len(alike)), strict=True):
                    buffers.hold(slot, blank, donated=True)
        self.latest = list(arrays)

    def arrays(self, *, donated: bool) -> list[Array]:
        """Returns the leaves as they are now. With `donated`, the next patch may overwrite them."""
        held: dict[int, Array] = {}
        for buffers in self.replica.buffers:
            held |= buffers.arrays(donated=donated)
        joined = self._joined
        if joined is None or any(held[slot] is not x for slot, x in joined.shards.items()):
            arrays = [
                shards.join(leaf, {device: held[slot] for slot, device in ours})
                for leaf, ours in zip(self._cut.leaves, self._slots, strict=True)
            ]
            self._joined = joined = _Joined(held, arrays)
        self.latest = list(joined.arrays)
        return list(joined.arrays)

    def _open(self, group: Sequence[int], segments: Sequence[tuple[int, Segment]]) -> Buffers:
        ours = {slot: self._cut.slots[slot].shard for slot in group}
        _, device, layout = ours[group[0]]
        return choice.select(device, self._backend, layout).buffers(ours, segments)


@functools.lru_cache(16)
def as_they_are(leaves: tuple[PlacedTensor, ...], *, replicas: bool) -> Slots:
    """Returns the slots of leaves that are the tensors of their own names.

    Working them out takes as long as summing a small model, and a loop asks for the same each time.
    """
    tensors = [leaf.tensor for leaf in leaves]
    return slots.cut(list(map(plan.copy_of, leaves)), tensors, Processes(leaves), replicas=replicas)
