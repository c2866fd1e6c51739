"""Live affine leaves: patched in place, and checked against the sender's digests.

The sum of every piece on every host must equal each chunk's sum times the number of copies that
are held of it. That fails for a chunk of which `convert` drops or repeats only a part. A host
keeps a *spare* of such a chunk in its memory, checks the spare against the sender, and checks its
pieces against the spare. Constants, such as padding, are checked like pieces of a spare.

The compact codec decodes against whole chunks, so under it a host also keeps a spare of each chunk
of which it holds only a part.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jdelta.backends import choice as backends
from jdelta.backends import words
from jdelta.backends.base import Array, Buffer, Device
from jdelta.backends.host import sums
from jdelta.format import affine, compact, digest, grid
from jdelta.format.affine import Axis, Piece
from jdelta.format.changes import Change, Values
from jdelta.format.digest import Segment
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Commit, Manifest
from jdelta.layout import shards
from jdelta.layout.hosts import Hosts
from jdelta.layout.placement import Layout
from jdelta.layout.plan import Affine, Plan
from jdelta.weights import tree_sums
from jdelta.weights.host_copy import chunk_pieces, host_buffer
from jdelta.weights.patch import Bases, Patcher, Routes, Slot, Update

_CONSTANTS = "the constants of convert"


class Replica:
    """`arrays` has an item for each leaf; None starts it blank. Patch inside `editing()`."""

    def __init__(
        self,
        plan: Plan,
        leaves: Sequence[Affine],
        arrays: Sequence[Array | None],
        hosts: Hosts,
        backend: str | None,
    ) -> None:
        self.arrays = list(arrays)
        self._hosts, self._backend = hosts, backend
        self._layout = layout = Layout(leaves, plan.sources, hosts)
        self._rows = {name: row for row, name in enumerate(plan.sources)}
        self._spares: dict[Chunk, np.ndarray] = {}
        self._shard_routes = self._routes = Routes(layout.pieces())
        self._constants: dict[Slot, list[tuple[Piece, Change]]] = {}
        self._constant_sum = np.zeros(2, np.uint32)
        self._tasks: list[tuple[int, int, Segment]] = []
        for slot, shard in enumerate(layout.shards):
            for source, piece in shard.pieces:
                name, row = (source, self._rows[source]) if isinstance(source, str) else ("", -1)
                self._tasks += [(row, slot, segment) for segment in tree_sums.segments(name, piece)]
                if isinstance(source, int):
                    constant = plan.constants[source]
                    self._constants.setdefault(slot, []).append((piece, Values(constant)))
                    self._constant_sum += sums.of_piece(constant, "", _in_source(piece))

    def holding(self, arrays: Sequence[Array]) -> Self:
        """Another replica of the same layout, which is not worked out again."""
        other = copy.copy(self)
        other.arrays = list(arrays)
        return other

    @contextlib.contextmanager
    def editing(self, *, donate: bool, undo: bool = True) -> Iterator[None]:
        """If the block raises, every patch is undone. Either way `arrays` is up to date after.

        Entering it is a collective.
        """
        spares = dict(self._spares)
        with self._hosts.together():
            self._patcher = self._open(donate)
        if not undo:
            self._patcher.blank |= self._patcher.buffers.keys()
        try:
            yield
        except BaseException:
            self._patcher.undo()
            self._set_spares(spares)
            raise
        finally:
            self.arrays = list(self.current())
            del self._patcher

    def current(self) -> list[Array]:
        """The leaves as they are now."""
        parts: list[dict[Device, Array]] = [{} for _ in self.arrays]
        for slot, shard in enumerate(self._layout.shards):
            parts[shard.leaf][shard.device] = self._patcher.buffers[slot].result()
        return list(map(shards.join, self._layout.leaves, parts))

    def wants(self, chunk: Chunk) -> bool:
        """Whether the chunk touches anything that this host holds."""
        return bool(self._routes(chunk))

    def can_follow(self, manifest: Manifest) -> bool:
        """Whether deltas alone can reach `manifest`. New spares need a snapshot."""
        return all(chunk in self._spares for chunk in self._needed_spares(manifest))

    def add_spares(self, manifest: Manifest) -> None:
        new = {c: np.zeros(c.size, c.tensor.word) for c in self._needed_spares(manifest)}
        new = {chunk: spare for chunk, spare in new.items() if chunk not in self._spares}
        self._set_spares(self._spares | new)
        self._patcher.buffers |= {chunk: host_buffer(spare) for chunk, spare in new.items()}
        self._patcher.blank |= new.keys()

    def drop_spares(self, manifest: Manifest) -> None:
        """Keeps only those that `manifest` needs."""
        self._set_spares({chunk: self._spares[chunk] for chunk in self._needed_spares(manifest)})

    def apply(self, updates: Sequence[Update]) -> None:
        self._patcher.apply(updates, self._routes)

    def bases(self) -> Bases:
        """Reads the words as they are now, until the next `editing` begins or ends."""
        patcher = self._patcher if hasattr(self, "_patcher") else self._open(donate=False)
        return self._routes.bases(patcher.buffers)

    def write_constants(self) -> None:
        self._patcher.apply_pieces(self._constants)

    def measure(self, manifest: Manifest) -> np.ndarray:
        """Reads every live word. Returns a sum for each source, and one for the constants."""
        with self._hosts.together():
            buffers = self._patcher.buffers
            tasks = [(row, buffers[slot], segment) for row, slot, segment in self._tasks]
            totals = tree_sums.add_up(tasks, len(self._rows) + 1)
            totals[-1] -= self._constant_sum
            for entry in manifest.entries if self._spares else ():
                for chunk, expected in zip(entry.chunks, entry.chunk_sums, strict=True):
                    if chunk in self._spares:
                        totals[self._rows[entry.name]] += self._spare_excess(chunk) - expected
        return self._hosts.sum(totals)

    def mismatches(self, measured: np.ndarray, manifest: Manifest) -> list[str]:
        """What differs between `manifest` and the weights that gave `measured`."""
        pairs = [(self._rows[e.name], chunk) for e in manifest.entries for chunk in e.chunks]
        copies = np.array([self._layout.copies(chunk) or 0 for _, chunk in pairs], np.uint32)
        chunk_sums = digest.from_hex("".join(entry.sums for entry in manifest.entries))
        expected = np.zeros_like(measured)
        np.add.at(expected, [row for row, _ in pairs], copies[:, None] * chunk_sums)
        wrong = (measured != expected).any(1)
        found = [f"tensor {e.name!r}" for e in manifest.entries if wrong[self._rows[e.name]]]
        return [*found, _CONSTANTS] if measured[-1].any() else found

    def wrong_bases(self, measured: np.ndarray, manifest: Manifest) -> list[str]:
        """The tensors that are not what a `Delta` was made from. They must be held whole."""
        entries = [entry for entry in manifest.entries if entry.chunks]
        copies = np.array([self._layout.copies(e.chunks[0]) for e in entries], np.uint32)
        expected = copies[:, None] * digest.from_hex("".join(entry.base for entry in entries))
        wrong = (measured[[self._rows[entry.name] for entry in entries]] != expected).any(1)
        return [entry.name for entry in itertools.compress(entries, wrong)]

    def _spare_excess(self, chunk: Chunk) -> np.ndarray:
        """The spare's sum, less what this host's pieces add if the copies cannot be counted."""
        spare, (name, *_), shape = self._spares[chunk], chunk.tensor, chunk.tensor.word_shape
        extents, strides = grid.extents(chunk.box), affine.strides(shape)
        first = affine.dot((span.start for span in chunk.box), strides)
        total = sums.of_chunk(spare, chunk)
        for _, piece in self._shard_routes(chunk) if self._layout.copies(chunk) is None else ():
            for part in affine.move(_in_source(piece), extents, first, strides):
                total -= sums.of_piece(spare, name, part.flip().tidy())
        return total

    def _needed_spares(self, manifest: Manifest) -> list[Chunk]:
        routes = self._shard_routes
        whole = isinstance(manifest, Commit) and manifest.codec == "compact"
        return [
            chunk
            for entry in manifest.entries
            for chunk in filter(routes, entry.chunks)
            if self._layout.copies(chunk) is None
            or (whole and compact.serves(entry.dtype) and not routes.cover(chunk))
        ]

    def _set_spares(self, spares: dict[Chunk, np.ndarray]) -> None:
        if spares.keys() != self._spares.keys():
            self._routes = Routes(itertools.chain(self._layout.pieces(), chunk_pieces(spares)))
        self._spares = spares

    def _open(self, donate: bool) -> Patcher:
        held = [{} if x is None or is_gone(x) else shards.split(x) for x in self.arrays]
        buffers: dict[Slot, Buffer] = {c: host_buffer(spare) for c, spare in self._spares.items()}
        blank = set()
        for slot, (leaf, device, tensor, _) in enumerate(self._layout.shards):
            if not held[leaf]:
                blank.add(slot)
            shard = words.blank(tensor, device) if slot in blank else held[leaf][device]
            backend = backends.select(device, self._backend)
            buffers[slot] = backend.open(shard, tensor, donate=donate or slot in blank)
        return Patcher(buffers, blank)


def is_gone(array: Any) -> bool:
    return array is None or (isinstance(array, jax.Array) and array.is_deleted())


def _in_source(piece: Piece) -> Piece:
    """The piece that reads the same positions, from the source itself."""
    return Piece(piece.src, piece.src, tuple(Axis(n, src, src) for n, src, _ in piece.axes)).tidy()
