"""Hard links that make a step on a disk whole by itself, and take no more space.

Nobody says when a step is copied or moved, so no pin could follow it everywhere. Each item has a
small stream of its own instead, whose files are those that its version needs of the shared one.
"""

import contextlib
import os
import pathlib
import shutil

from jdelta.format.head import Head
from jdelta.store import keys, pins, retention
from jdelta.store.stream import Stream


def link(stream: Stream, version: int, item: pathlib.Path) -> None:
    """Gives `item` its own stream of a pinned version. An `OSError` leaves none of it behind.

    No snapshot up to that version may be under way, or retention could delete what is being linked.
    """
    own = item / pins.OWN_STREAM
    head = stream.existing()
    start = retention.snapshot_before(stream, head, version)
    try:
        _link_versions(stream, head.id, range(start, version + 1), own)
        (own / keys.HEAD).write_bytes(Head(head.id, version, start).to_bytes())
    except OSError:
        shutil.rmtree(own, ignore_errors=True)
        raise


def _link_versions(stream: Stream, stream_id: str, versions: range, own: pathlib.Path) -> None:
    shared = pathlib.Path(str(stream.store))
    folders = [
        keys.files(stream_id, ""),
        keys.folder(stream_id, "snapshot", versions.start),
        *(keys.folder(stream_id, "version", version) for version in versions),
    ]
    for folder in folders:
        for key in filter(keys.OBJECT.fullmatch, stream.store.list(folder)):
            (own / key).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # An abandoned upload, just collected.
                os.link(shared / key, own / key)
