"""Sums of live arrays, computed where they are."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jdelta import threads
from jdelta.backends import choice as backends
from jdelta.backends.base import Array, Buffer, Device
from jdelta.format import affine, digest
from jdelta.format.affine import Piece
from jdelta.format.digest import Segment
from jdelta.format.grid import Box
from jdelta.layout import shards
from jdelta.layout.hosts import Hosts
from jdelta.layout.shards import Placed

_TASK_WORDS = 1 << 25  # A larger piece is summed on several cores.

Task = tuple[int, Buffer, Segment]  # The row that a segment's sum is added to.


def segments(name: str, piece: Piece) -> list[Segment]:
    return [s for part in affine.split(piece, _TASK_WORDS) for s in digest.segments(name, part)]


def add_up(tasks: Sequence[Task], rows: int) -> np.ndarray:
    totals = np.zeros((rows, 2), np.uint32)
    found = threads.compute_all(lambda task: task[1].digest(task[2]), tasks)
    np.add.at(totals, [row for row, _, _ in tasks], np.array(found, np.uint32).reshape(-1, 2))
    return totals


def of_tree(arrays: Mapping[str, Array], backend: str | None) -> np.ndarray:
    """Each tensor's sum, from one copy of each shard. A collective, if the arrays are global."""
    leaves = [shards.placed(name, array) for name, array in arrays.items()]
    hosts = Hosts(leaves)
    tasks: list[Task] = []
    for row, (leaf, array) in enumerate(zip(leaves, arrays.values(), strict=True)):
        ours = {
            b: ds[:1] for b, ds in leaf.boxes.items() if hosts.owner(leaf, ds[0]) == hosts.index
        }
        tasks += _tasks(row, leaf, array, ours, backend)
    return hosts.sum(add_up(tasks, len(leaves)))


def of_local_shards(arrays: Sequence[Array], backend: str | None) -> np.ndarray:
    """For each array, the total over every copy of every shard on this host."""
    tasks: list[Task] = []
    for row, array in enumerate(arrays):
        leaf = shards.placed("", array)
        tasks += _tasks(row, leaf, array, leaf.boxes, backend)
    return add_up(tasks, len(arrays))


def _tasks(
    row: int, leaf: Placed, array: Array, boxes: Mapping[Box, list[Device]], backend: str | None
) -> Iterator[Task]:
    parts = shards.split(array)
    for box, devices in boxes.items() if leaf.tensor.size else ():
        piece = affine.from_box(leaf.tensor.word_shape, box)
        for device in filter(shards.is_local, devices):
            buffer = backends.select(device, backend).open(
                parts[device], leaf.shard(box), donate=False
            )
            yield from ((row, buffer, segment) for segment in segments(leaf.tensor.name, piece))
