"""Keeping a stream safe from Orbax's `cleanup_tmp_directories`.

Where Orbax commits with a file rather than by renaming, as on `gs://`, it takes every folder of
its root that lacks that file for an unfinished step, and deletes it.
"""

import contextlib
import posixpath

from jdelta.errors import JdeltaError, StoreError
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
    item = item or _pinned_item(Stream(Store(stream)))
    root = pins.root_of(item)
    has_step = root != posixpath.dirname(item)
    if has_step and set(root.split("/")) == {".."}:  # The stream is somewhere inside the root.
        while root := posixpath.dirname(root):
            with contextlib.suppress(StoreError):  # Then Orbax cannot delete it either.
                Store(pins.resolve(stream, root)).create(_COMMIT_FILE, _TEXT)


def _pinned_item(stream: Stream) -> str:
    """Returns the folder of the newest pin's item, relative to the stream. It is empty if none."""
    with contextlib.suppress(JdeltaError, IndexError):
        head = stream.existing()
        return pins.read(stream, head, stream.pinned(head)[-1]).folders[-1]
    return ""
