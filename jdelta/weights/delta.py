"""`diff`, `apply` and `digest`: deltas between two pytrees, with no store involved."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from jdelta import threads
from jdelta.backends import choice
from jdelta.backends.base import Array, Device, Group, Scan, Shard
from jdelta.errors import DigestError, FormatError, UsageError
from jdelta.format import affine, codecs, envelope, grid, listing, parts
from jdelta.format.changes import Update
from jdelta.format.grid import Chunk
from jdelta.format.listing import ListedPayload, Listing
from jdelta.format.tensor import Tensor, check_same
from jdelta.layout import aliases, equivalents, shards, trees
from jdelta.layout.chunking import Chunking
from jdelta.layout.hosts import ALONE
from jdelta.layout.processes import Processes
from jdelta.layout.shards import PlacedTensor
from jdelta.layout.trees import PyTree, Tree
from jdelta.weights.leaves import Leaves, as_they_are
from jdelta.weights.replica import Replica

_WHAT = "the delta"


@dataclasses.dataclass(frozen=True, repr=False)
class Delta:
    """The bits that changed between two pytrees. Make one with `diff` or `Delta.from_bytes`."""

    _data: bytes
    _listing: Listing = dataclasses.field(compare=False)

    @property
    def changed(self) -> int:
        """The number of elements whose bits changed."""
        return int(self._listing.manifest.changed.sum())

    @property
    def changed_by_tensor(self) -> dict[str, int]:
        """The number of elements whose bits changed in each tensor, by name."""
        manifest = self._listing.manifest
        return dict(zip(manifest.catalog.rows, manifest.changed.tolist(), strict=True))

    @property
    def digest(self) -> str:
        """The digest of the tree that `apply` returns."""
        return self._listing.manifest.digest

    def to_bytes(self) -> bytes:
        """Returns the delta as a safetensors file."""
        return self._data

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Reads what `to_bytes` wrote. Damage to any byte raises a `FormatError`."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"from_bytes takes bytes, not a {type(data).__name__}")
        data = bytes(data)
        chunks, sealed = parts.split(data, _WHAT)
        delta = cls(data, envelope.load(sealed, Listing, _WHAT))
        if any(len(entry.base) != 16 for entry in delta._listing.entries):
            raise FormatError(f"{_WHAT} is damaged: it does not name its base")
        for chunk, payload in delta._listing.payloads.items():
            parts.check(payload, chunks[payload.offset :][: payload.size], chunk, _WHAT)
        return delta

    def __repr__(self) -> str:
        total = self._listing.catalog.elements
        return f"<Delta: {self.changed:,} of {total:,} elements changed, {len(self._data):,} bytes>"

    def _decode(self, replica: Replica) -> list[Update]:
        """Decodes every payload. `compact` ones take their old words from `replica`."""
        chunks, _ = parts.split(self._data, _WHAT)

        payloads = self._listing.payloads

        def decode(item: tuple[Chunk, Callable[[], np.ndarray] | None]) -> Update:
            chunk, read_base = item
            payload = payloads[chunk]
            data = chunks[payload.offset :][: payload.size]
            base = read_base() if read_base else None
            return Update(chunk, parts.decode(payload, data, chunk, _WHAT, base))

        compact = [chunk for chunk in payloads if payloads[chunk].codec == codecs.Codec.COMPACT]
        updates: list[Update] = []
        for bases in replica.bases(compact):
            updates += threads.compute_all(decode, bases.items())
        done = {update.chunk for update in updates}
        return updates + threads.compute_all(decode, [(c, None) for c in payloads if c not in done])


def diff(old: PyTree, new: PyTree, *, codec: str = "fast", backend: str | None = None) -> Delta:
    """Finds the bits that differ between two pytrees of the same names, shapes and dtypes.

    >>> old = {"w": np.zeros(1000, np.float32)}
    >>> new = {"w": np.where(np.arange(1000) == 7, -old["w"], old["w"])}
    >>> delta = diff(old, new)
    >>> delta.changed
    1
    >>> digest(apply(old, delta)) == digest(new)
    True

    Args:
        old: A pytree of JAX or NumPy arrays, with any sharding within this process.
        new: The pytree that `apply` is to make of `old`.
        codec: "fast", or "compact", which is smaller and brings all of every changed tensor to the
            host at both ends.
        backend: "pallas", "xla" or "host". By default it follows the arrays.

    Returns:
        The delta from `old` to `new`.
    """
    codec_name = codecs.checked_name(codec)
    backend = choice.resolve(backend)
    after = trees.arrays(trees.flatten(new))
    leaves = _local(after)
    tree, old_leaves = _conformed(trees.flatten(old), _tensors(leaves))
    before = tree.leaves
    check_same(_tensors(old_leaves), _tensors(leaves), ("old", "new"))
    old_shards = []
    for old_leaf, leaf in zip(old_leaves, leaves, strict=True):
        array = before[leaf.tensor.name]
        is_beside = old_leaf.boxes == leaf.boxes
        old_shards.append(shards.split(array if is_beside else shards.reshard(array, leaf)))
    new_shards = [shards.split(after[leaf.tensor.name]) for leaf in leaves]
    chunking, groups = _chunking(leaves, grid.TARGET_CHUNK_WORDS)
    scans: dict[Chunk, Scan] = {}
    for group in groups:
        scans |= choice.select(group.device, backend).compare(
            group, old=_on(group.device, old_shards), new=_on(group.device, new_shards)
        )
    arrays = {leaf.tensor: by_device for leaf, by_device in zip(leaves, new_shards, strict=True)}

    def values(chunk: Chunk) -> np.ndarray:
        device, box = chunking.homes[chunk]
        array = arrays[chunk.tensor][device]
        shard = Shard(trees.describe("", array), device)
        buffers = choice.select(device, backend).buffers({0: shard}, segments=())
        buffers.hold(0, array, donated=False)
        return buffers.read(0, affine.from_box(shard.tensor.word_shape, box).flip())

    def encode(chunk: Chunk) -> parts.Encoded | None:
        change = scans[chunk].change
        return change and parts.encode(chunk, change, functools.partial(values, chunk), codec_name)

    packer = parts.Packer()
    encoded = zip(chunking.homes, threads.compute_all(encode, chunking.homes), strict=True)
    payloads = {
        chunk: ListedPayload.of(packer.add(item), item.changed) for chunk, item in encoded if item
    }
    sums = {chunk: scan.sum for chunk, scan in scans.items()}
    bases = {chunk: scan.base for chunk, scan in scans.items()}
    record = listing.of_delta(chunking.catalog, sums=sums, bases=bases, payloads=payloads)
    return Delta(packer.finish(envelope.dump(record)), record)


def apply(old: PyTree, delta: Delta, *, donate: bool = False, backend: str | None = None) -> PyTree:
    """Returns `old` with a delta applied, in the same structure and shardings.

    `old` is checked before anything is written and the result afterwards, so a wrong base or a
    damaged delta raises a `JdeltaError` and changes nothing.

    Args:
        old: The pytree that the delta was made from, with any sharding within this process.
        delta: What `diff` or `Delta.from_bytes` returned.
        donate: Patch the arrays in place, after which `old` must not be used again. Otherwise the
            result shares with `old` only the leaves that did not change.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
    """
    if not isinstance(delta, Delta):
        raise UsageError(f"apply takes a Delta, not a {type(delta).__name__}; see Delta.from_bytes")
    backend = choice.resolve(backend)
    record = delta._listing.manifest
    original = trees.flatten(old)
    tree, placed = _conformed(original, record.tensors)
    arrays = tree.leaves
    originals = dict(zip(arrays, original.leaves.values(), strict=True))
    check_same(_tensors(placed), record.tensors, ("old", _WHAT))
    arrays = aliases.separate(arrays) if donate else arrays
    names = list(record.catalog.rows)
    leaves = Leaves(as_they_are(placed, replicas=True), ALONE, backend)
    leaves.hold([arrays[name] for name in names], donated=donate)
    replica = leaves.replica

    def result() -> PyTree:
        pairs = zip(names, leaves.arrays(donated=False), strict=True)
        return tree.rebuild({name: _as_leaf(x, originals[name]) for name, x in pairs})

    replica.begin()
    try:
        if wrong := replica.wrong_bases(replica.measure(), record, delta._listing.bases):
            raise DigestError(f"tensor {wrong[0]!r} is not the one that the delta was made from")
        replica.apply(replica.stage(delta._decode(replica)))
        if wrong := replica.mismatches(replica.measure(), record):
            raise DigestError(f"{wrong[0]} has the wrong digest after applying the delta")
    except BaseException as error:
        replica.undo()
        if isinstance(error, DigestError):
            error.restored = result()
        raise
    return result()


def digest(tree: PyTree, *, backend: str | None = None) -> str:
    """Returns a hex hash of every name, dtype, shape and bit, whatever the sharding or backend.

    It detects faults, and does not authenticate. If the arrays span hosts, all must call it.

    Args:
        tree: A pytree of JAX or NumPy arrays.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
    """
    arrays = trees.arrays(trees.flatten(tree))
    placed = tuple(shards.placed(name, array) for name, array in arrays.items())
    leaves = Leaves(as_they_are(placed, replicas=False), Processes(placed), choice.resolve(backend))
    leaves.hold(list(arrays.values()), donated=False)
    return leaves.replica.digest(leaves.replica.measure())


@functools.lru_cache(4)
def _chunking(leaves: tuple[PlacedTensor, ...], chunk_words: int) -> tuple[Chunking, list[Group]]:
    """Returns the chunks and scan groups of some leaves.

    It is cached: planning takes as long as scanning a small model, and a loop asks for the same
    each time.
    """
    chunking = Chunking(leaves, Processes())
    return chunking, chunking.groups(leaves)


def _conformed(tree: Tree, tensors: Sequence[Tensor]) -> tuple[Tree, tuple[PlacedTensor, ...]]:
    """Returns a tree of arrays, in the forms of `tensors` where equivalent, and its leaves."""
    tree = tree._replace(leaves=trees.arrays(tree))
    leaves = _local(tree.leaves)
    if _tensors(leaves) == list(tensors):
        return tree, leaves
    tree = equivalents.conform(tree, equivalents.match(_tensors(leaves), tensors))
    return tree, _local(tree.leaves)


def _local(arrays: dict[str, Array]) -> tuple[PlacedTensor, ...]:
    """Returns the leaves in order of name, and raises if any spans hosts."""
    leaves = tuple(shards.placed(name, arrays[name]) for name in sorted(arrays))
    for leaf in leaves:
        if leaf.is_global:
            name = leaf.tensor.name
            raise UsageError(f"tensor {name!r} spans hosts; use a Publisher and a Subscriber")
    return leaves


def _on(device: Device, leaves: list[dict[Device, Array]]) -> list[Any]:
    """Returns each leaf's shard on a device, or None if it has none there."""
    return [by_device.get(device) for by_device in leaves]


def _tensors(leaves: tuple[PlacedTensor, ...]) -> list[Tensor]:
    return [leaf.tensor for leaf in leaves]


def _as_leaf(array: Any, original: Any) -> Any:
    """Returns `array` as the kind of scalar that `original` was, if any, while the dtype fits."""
    if isinstance(original, np.generic):
        return array[()]
    is_number = trees.is_number(original) and np.asarray(original).dtype == array.dtype
    return array.item() if is_number else array
