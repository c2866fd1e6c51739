"""The arrays of an Orbax checkpoint: Zarr arrays, in one OCDBT database or in a folder each."""

import contextlib
import math
import os
import pathlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np
import tensorstore as ts

from jdelta import threads
from jdelta.errors import FormatError, StoreError, UsageError
from jdelta.format.tensor import Tensor, numpy_dtype
from jdelta.interop.locations import Location
from jdelta.interop.orbax_metadata import Metadata
from jdelta.layout import trees
from jdelta.store import kv
from jdelta.store.endpoint import UnavailableError
from jdelta.store.kv import Store

CHUNK_BYTES = 16 << 20
_INDEX_CACHE = {"total_bytes_limit": 100_000_000}
# Each commit rewrites the nodes of the index that it touches, so they are kept small.
_DATABASE_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 256 << 10}
_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "zstd", "configuration": {"level": 1}},
]
_NO_RECHECKS = {"recheck_cached_data": False, "recheck_cached_metadata": False}


class Arrays:
    """A checkpoint's arrays. All are opened at the start, and each is read on demand."""

    def __init__(self, folder: Location, metadata: Metadata) -> None:
        self._folder = folder
        self._store = Store(str(folder))
        names = [branch.tensor for branch in metadata.outline if branch.tensor is not None]
        self._arrays = dict(zip(names, self._open(names, metadata), strict=True))
        self.tensors = [
            trees.describe(name, jax.ShapeDtypeStruct(array.shape, array.dtype.numpy_dtype))
            for name, array in self._arrays.items()
        ]
        self._sizes = {tensor.name: tensor.nbytes for tensor in self.tensors}
        # An array is one request, and the usual timeout allows for the usual bytes in flight.
        loads = max(self._sizes.values(), default=0) / threads.TRANSFER_BYTES
        if loads > 1:
            self._store = Store(str(folder), timeout=loads * kv.DEFAULT_TIMEOUT)

    def load(self, names: Sequence[str]) -> list[np.ndarray]:
        """Reads the named arrays, side by side."""

        def read(name: str) -> np.ndarray:
            with self._reading(name):
                return self._store.request("read", name, lambda _: self._arrays[name].read())

        return list(threads.transfer(read, names, self._sizes.__getitem__))

    def _open(self, names: Sequence[str], metadata: Metadata) -> list[ts.TensorStore]:
        # This read settles which region the bucket is in, before the store is handed on.
        if self._store.read("manifest.ocdbt") is None and metadata.is_ocdbt and names:
            raise UsageError(f"{self._folder} has no manifest.ocdbt; has Orbax finished saving it?")

        def open_root(base: ts.KvStore) -> ts.Future:
            spec = base.spec(unbind_context=True).to_json()  # With its credentials and retries.
            database = {"driver": "ocdbt", "base": spec, "cache_pool": _INDEX_CACHE}
            return ts.KvStore.open(database if metadata.is_ocdbt else spec)

        root = self._store.request("open", "the arrays", open_root)
        spec = {
            "driver": "zarr3" if metadata.is_zarr3 else "zarr",
            "fill_missing_data_reads": not metadata.has_every_chunk,
            **_NO_RECHECKS,
        }
        context = ts.Context()

        def open_array(name: str) -> ts.TensorStore:
            def send(_: ts.KvStore) -> ts.Future:
                return ts.open(spec, kvstore=root + _prefix(name), read=True, context=context)

            with self._reading(name):
                return self._store.request("open", name, send)

        return list(threads.transfer(open_array, names))

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Turns a failure that will not pass into a `UsageError` that blames the checkpoint."""
        try:
            yield
        except UnavailableError:
            raise
        except (StoreError, FormatError) as error:
            raise UsageError(f"cannot read {name!r} from an Orbax checkpoint: {error}") from None


class Database:
    """A new checkpoint's arrays, which are added a group at a time."""

    def __init__(self, folder: pathlib.Path) -> None:
        spec = {
            "driver": "ocdbt",
            "base": {"driver": "file", "path": f"{folder.resolve()}/"},
            "config": _DATABASE_CONFIG,
            "cache_pool": _INDEX_CACHE,
        }
        self._context = ts.Context()
        self._root = ts.KvStore.open(spec, context=self._context).result()

    def add(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes some arrays in one commit, which makes one file."""
        with _as_os_error(), ts.Transaction(atomic=True) as transaction:
            root = self._root.with_transaction(transaction)
            created = [self._create(root + _prefix(name), array) for name, array in arrays.items()]
            writes = [
                stored.result().write(array, can_reference_source_data_indefinitely=True)
                for stored, array in zip(created, arrays.values(), strict=True)
            ]
            for write in writes:
                write.result()

    def _create(self, place: ts.KvStore, array: np.ndarray) -> ts.Future:
        spec = {
            "driver": "zarr3",
            "metadata": {"codecs": _CODECS},
            "store_data_equal_to_fill_value": True,
            **_NO_RECHECKS,
        }
        return ts.open(
            spec,
            kvstore=place,
            create=True,
            dtype=array.dtype,
            shape=array.shape,
            chunk_layout=ts.ChunkLayout(chunk_shape=_chunk_shape(array)),
            context=self._context,
        )


def check(tensor: Tensor) -> None:
    """Raises unless a checkpoint can hold the tensor."""
    if not tensor.size:
        raise UsageError(f"Orbax cannot hold the empty tensor {tensor.name!r}")
    try:
        ts.dtype(numpy_dtype(tensor.dtype))
    except ValueError:
        raise UsageError(f"Orbax cannot hold the {tensor.dtype} tensor {tensor.name!r}") from None


def check_apart(names: Iterable[str]) -> None:
    """Raises if two arrays would be stored in one place, on which a transaction hangs."""
    seen: dict[str, str] = {}
    for name in names:
        if (prefix := _prefix(name)) in seen:
            raise UsageError(f"Orbax cannot hold both {seen[prefix]!r} and {name!r}; rename one")
        seen[prefix] = name


def _prefix(name: str) -> str:
    """Returns an array's key prefix.

    Like Orbax, it adds no slash after a slash or an empty name.
    """
    return posixpath.join(name, "")


def _chunk_shape(array: np.ndarray) -> list[int]:
    """Returns an array's Zarr chunk shape, halving the longest axis until it is small enough."""
    shape = list(array.shape)
    while math.prod(shape) * array.itemsize > CHUNK_BYTES:
        longest = shape.index(max(shape))
        shape[longest] = -(-shape[longest] // 2)
    return shape


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Turns tensorstore's `ValueError` for an OS error, such as a full disk, into an `OSError`."""
    try:
        yield
    except ValueError as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
