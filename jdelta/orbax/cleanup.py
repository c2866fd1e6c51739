"""Keeping a stream safe from Orbax's `cleanup_tmp_directories`.

Where Orbax commits with a file rather than by renaming, as on `gs://`, it takes every folder of
its root that lacks that file for an unfinished step, and deletes it.
"""

import contextlib
import itertools
import posixpath

from jdelta.errors import JdeltaError
from jdelta.store import pins
from jdelta.store.kv import Store
from jdelta.store.stream import Stream

_COMMIT_FILE = "commit_success.txt"
_TEXT = b"This folder holds the weights of jdelta's checkpoints. Orbax must not delete it.\n"


def protect(stream: str, item: str = "") -> None:
    """Marks a stream's folder, and those between it and the root that has the steps.

    Args:
        stream: Its path or URL.
        item: The path of some step's item, relative to the stream. By default, a pinned one's.
    """
    Store(stream).create(_COMMIT_FILE, _TEXT)
    names = (item or _pinned_item(Stream(Store(stream)))).split("/")
    depth = len(list(itertools.takewhile("..".__eq__, names)))
    if len(names) == depth + 2:  # The rest is a step and an item, so the stream is in their root.
        for level in range(1, depth):
            Store(pins.resolve(stream, posixpath.join(*names[:level]))).create(_COMMIT_FILE, _TEXT)


def _pinned_item(stream: Stream) -> str:
    with contextlib.suppress(JdeltaError, IndexError):
        head = stream.existing()
        return pins.read(stream, head, pins.listed(stream, head)[-1]).folders[-1]
    return ""
