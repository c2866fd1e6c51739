"""Files and folders to read, on this machine or in a bucket, behind the methods of a `Path`."""

import dataclasses
import errno
import fnmatch
import os
import pathlib
import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from jdelta.errors import FormatError, UsageError
from jdelta.store.kv import Store

SCHEMES = ("s3://", "gs://")

# What is under a name: nothing for a file, and for a folder at least one name. That may be the
# empty one, from an object that ends in a slash, which is how some tools mark a folder.
_Listing = dict[str, "_Listing"]


class _Bucket:
    """A bucket's objects, each of which must stay the same for as long as it is being read."""

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        self._url = url
        self._generations: dict[str, bytes] = {}

    def read(self, key: str, span: range | None = None) -> bytes:
        data, generation = self.store.read_stamped(key, span)
        if data is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if self._generations.setdefault(key, generation) != generation:
            raise UsageError(f"{self._url}/{key} was replaced while it was being read")
        return data

    def list(self, key: str) -> _Listing | None:
        """Returns the tree of names under `key`, or None if it is neither a file nor a folder.

        A file needs no right to list.
        """
        if key and self._has_data(key):
            return {}
        prefix = f"{key}/" if key else ""
        listing: _Listing = {}
        for full_key in self.store.list(prefix):
            node = listing
            for name in full_key.removeprefix(prefix).split("/"):
                node = node.setdefault(name, {})
        return listing or None

    def _has_data(self, key: str) -> bool:
        try:
            return self.store.read(key, range(1)) is not None
        except FormatError:  # It is empty, which is another way to mark a folder.
            return False


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """A name in a bucket. It answers questions from one listing, which `parse` makes."""

    root: str  # As in "s3://bucket".
    key: str
    bucket: _Bucket = dataclasses.field(compare=False, repr=False)
    listing: _Listing | None = dataclasses.field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.root}/{self.key}"

    def __truediv__(self, relative: str) -> "BucketPath":
        listing = self.listing
        for name in relative.split("/"):
            listing = (listing or {}).get(name)
        return dataclasses.replace(self, key=posixpath.join(self.key, relative), listing=listing)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    def exists(self) -> bool:
        return self.listing is not None

    def is_file(self) -> bool:
        return self.listing == {}

    def is_dir(self) -> bool:
        return bool(self.listing)

    def iterdir(self) -> Iterator["BucketPath"]:
        return (self / name for name in self.listing or () if name)

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.key)


Location = pathlib.Path | BucketPath


def parse(given: str | os.PathLike[str]) -> Location:
    """Returns the location of a path or a URL. A bucket's folder is listed now, to any depth."""
    text = os.fspath(given)
    scheme, separator, rest = text.partition("://")
    if not separator or scheme == "file":
        return pathlib.Path(unquote(rest) if separator else text).expanduser()
    if not text.startswith(SCHEMES):
        raise UsageError(
            f"cannot read a checkpoint from {scheme}://; use a path, s3:// or gs://, or download "
            "it first"
        )
    name, _, key = rest.rstrip("/").partition("/")
    root = f"{scheme}://{name}"
    bucket = _Bucket(root)
    return BucketPath(root, key, bucket, bucket.list(key))


def read_into(file: Location, start: int, buffers: Sequence[memoryview]) -> bool:
    """Fills `buffers` in turn with the bytes from `start` on, in one request.

    Returns:
        Whether the file was long enough.
    """
    if isinstance(file, pathlib.Path):
        with file.open("rb") as opened:
            opened.seek(start)
            return all(opened.readinto(buffer) == len(buffer) for buffer in buffers)
    span = range(start, start + sum(map(len, buffers)))
    try:
        rest = memoryview(file.bucket.read(file.key, span))
    except FormatError:
        return False
    for buffer in buffers:
        buffer[:] = rest[: len(buffer)]
        rest = rest[len(buffer) :]
    return True


def read_span(file: Location, start: int, size: int) -> bytearray | None:
    """Returns `size` bytes from `start` on, or None if the file ends too soon."""
    data = bytearray(size)
    return data if read_into(file, start, [memoryview(data)]) else None
