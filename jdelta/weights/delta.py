"""`diff`, `apply` and `digest`: deltas between two pytrees, with no store involved."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from jdelta import threads
from jdelta.backends import choice as backends
from jdelta.backends.base import Array, Scan
from jdelta.errors import DigestError, FormatError, UsageError
from jdelta.format import affine, codecs, envelope, grid, parts
from jdelta.format.digest import tree_digest
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Manifest, Payload
from jdelta.format.tensor import check_same
from jdelta.layout import aliases, plan, shards, trees
from jdelta.layout.chunking import Chunking
from jdelta.layout.hosts import Hosts
from jdelta.layout.shards import Placed
from jdelta.layout.trees import PyTree
from jdelta.weights import tree_sums
from jdelta.weights.patch import Bases, Update
from jdelta.weights.replica import Replica

_WHAT = "the delta"


@dataclasses.dataclass(frozen=True, repr=False)
class Delta:
    """The bits that changed between two pytrees. Make one with `diff` or `Delta.from_bytes`."""

    _data: bytes
    _manifest: Manifest = dataclasses.field(compare=False)

    @property
    def changed(self) -> int:
        """The number of elements whose bits changed."""
        return self._manifest.changed

    @property
    def changed_by_tensor(self) -> dict[str, int]:
        """That number for each tensor."""
        entries = self._manifest.entries
        return {entry.name: sum(p.changed for p in entry.payloads if p) for entry in entries}

    @property
    def digest(self) -> str:
        """The digest of the tree that `apply` returns."""
        return self._manifest.digest

    def to_bytes(self) -> bytes:
        """The delta as a safetensors file."""
        return self._data

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Reads what `to_bytes` wrote. Damage to any byte raises a `FormatError`."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"from_bytes takes bytes, not a {type(data).__name__}")
        data = bytes(data)
        chunks, sealed = parts.split(data, _WHAT)
        delta = cls(data, envelope.load(sealed, Manifest, _WHAT))
        if any(len(entry.base) != 16 for entry in delta._manifest.entries):
            raise FormatError(f"{_WHAT} is damaged: it does not name its base")
        for chunk, payload in delta._manifest.payloads.items():
            parts.check(payload, chunks[payload.offset :][: payload.size], chunk, _WHAT)
        return delta

    def __repr__(self) -> str:
        total = sum(tensor.size for tensor in self._manifest.tensors)
        return f"<Delta: {self.changed:,} of {total:,} elements changed, {len(self._data):,} bytes>"

    def _decode(self, base: Bases) -> list[Update]:
        chunks, _ = parts.split(self._data, _WHAT)

        def decode(item: tuple[Chunk, Payload]) -> Update:
            chunk, payload = item
            read = base(chunk) if payload.codec == codecs.Codec.COMPACT else None
            data = chunks[payload.offset :][: payload.size]
            return chunk, parts.decode(payload, data, chunk, _WHAT, read() if read else None)

        return threads.compute_all(decode, self._manifest.payloads.items())


def diff(old: PyTree, new: PyTree, *, codec: str = "fast", backend: str | None = None) -> Delta:
    """Finds the bits that differ between two pytrees of the same names, shapes and dtypes.

    Leaves are JAX or NumPy arrays, with any sharding within this process. The "compact" codec is
    smaller than "fast", and brings all of every changed tensor to the host at both ends.

    >>> old = {"w": np.zeros(1000, np.float32)}
    >>> new = {"w": np.where(np.arange(1000) == 7, -old["w"], old["w"])}
    >>> delta = diff(old, new)
    >>> delta.changed
    1
    >>> digest(apply(old, delta)) == digest(new)
    True
    """
    codec_name = codecs.checked_name(codec)
    before, after = (trees.arrays(trees.flatten(tree)) for tree in (old, new))
    old_leaves, new_leaves = _local(before), _local(after)
    tensors = [[leaf.tensor for leaf in side.values()] for side in (old_leaves, new_leaves)]
    check_same(tensors[0], tensors[1], ("old", "new"))
    for name, leaf in new_leaves.items():
        if old_leaves[name].boxes != leaf.boxes:
            before[name] = shards.reshard(before[name], leaf)
    leaves = tuple(new_leaves[name] for name in sorted(new_leaves))
    chunking = _chunking(leaves, backends.resolve(backend), grid.TARGET_CHUNK_WORDS)
    old_views, new_views = chunking.views(before), chunking.views(dict(sorted(after.items())))
    scans: dict[Chunk, Scan] = {}
    for scanner, views in chunking.by_backend(new_views).items():
        scans |= scanner.compare({chunk: old_views[chunk] for chunk in views}, views)

    def values(chunk: Chunk) -> np.ndarray:
        array, box = new_views[chunk]
        shard = trees.describe("", array)
        buffer = chunking.homes[chunk].backend.open(array, shard, donate=False)
        return buffer.read(affine.from_box(shard.word_shape, box).flip())

    def encode(chunk: Chunk) -> parts.Encoded | None:
        change = scans[chunk].change
        return change and parts.encode(chunk, change, functools.partial(values, chunk), codec_name)

    packer = parts.Packer()
    encoded = zip(new_views, threads.compute_all(encode, new_views), strict=True)
    payloads = {chunk: packer.add(item) for chunk, item in encoded if item}
    sums = {chunk: scan.sum for chunk, scan in scans.items()}
    bases = {chunk: scan.base for chunk, scan in scans.items()}
    manifest = Manifest(chunking.entries(sums, payloads, bases))
    return Delta(packer.finish(envelope.dump(manifest)), manifest)


def apply(old: PyTree, delta: Delta, *, donate: bool = False, backend: str | None = None) -> PyTree:
    """Returns `old` with a delta applied, in the same structure and shardings.

    `old` is checked before anything is written and the result afterwards, so a wrong base or a
    damaged delta raises a `JdeltaError` and changes nothing. With `donate=True` the arrays are
    patched in place, and `old` must not be used again. Otherwise the result shares with `old`
    only the leaves that did not change.
    """
    if not isinstance(delta, Delta):
        raise UsageError(f"apply takes a Delta, not a {type(delta).__name__}; see Delta.from_bytes")
    tree, manifest, backend = trees.flatten(old), delta._manifest, backends.resolve(backend)
    arrays = trees.arrays(tree)
    leaves = _local(arrays)
    check_same((leaf.tensor for leaf in leaves.values()), manifest.tensors, ("old", _WHAT))
    arrays = aliases.separate(arrays) if donate else arrays
    names = [entry.name for entry in manifest.entries]
    layout = _replica(tuple(leaves[name] for name in names), backend)
    replica = layout.holding([arrays[name] for name in names])

    def result() -> PyTree:
        pairs = zip(names, replica.arrays, strict=True)
        return tree.rebuild({name: _as_leaf(x, tree.leaves[name]) for name, x in pairs})

    try:
        with replica.editing(donate=donate):
            for name in replica.wrong_bases(replica.measure(manifest), manifest):
                raise DigestError(f"tensor {name!r} is not the one that the delta was made from")
            replica.apply(delta._decode(replica.bases()))
            if wrong := replica.mismatches(replica.measure(manifest), manifest):
                raise DigestError(f"{wrong[0]} has the wrong digest after applying the delta")
    except DigestError as error:
        error.restored = result()
        raise
    return result()


def digest(tree: PyTree, *, backend: str | None = None) -> str:
    """A hex string of every name, dtype, shape and bit, whatever the sharding or backend.

    It detects faults, and does not authenticate. If the arrays span hosts, all must call it.
    """
    arrays = trees.arrays(trees.flatten(tree))
    tensors = [trees.describe(name, array) for name, array in arrays.items()]
    sums = tree_sums.of_tree(arrays, backends.resolve(backend))
    return tree_digest(zip(tensors, sums, strict=True))


@functools.lru_cache(4)
def _chunking(leaves: tuple[Placed, ...], backend: str | None, chunk_words: int) -> Chunking:
    """Planning takes as long as scanning a small model, and a loop asks for the same each time."""
    return Chunking(leaves, Hosts(), backend)


@functools.lru_cache(4)
def _replica(leaves: tuple[Placed, ...], backend: str | None) -> Replica:
    made = plan.make([leaf.tensor for leaf in leaves], None, {x.tensor.name: x for x in leaves})
    return Replica(made, made.affine, [None] * len(leaves), Hosts(), backend)


def _local(arrays: dict[str, Array]) -> dict[str, Placed]:
    leaves = {name: shards.placed(name, array) for name, array in arrays.items()}
    for name, leaf in leaves.items():
        if leaf.is_global:
            raise UsageError(f"tensor {name!r} spans hosts; use a Publisher and a Subscriber")
    return leaves


def _as_leaf(array: Any, original: Any) -> Any:
    """A scalar comes back as the kind of scalar that it was."""
    if isinstance(original, np.generic):
        return array[()]
    return array.item() if isinstance(original, int | float | complex) else array
