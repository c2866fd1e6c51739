"""The stream beside a folder of checkpoints, and the references to it inside them."""

import os
import pathlib
import posixpath
import time
from concurrent.futures import Future
from typing import Any, Self

import jax
import msgspec
from etils import epath
from orbax.checkpoint.utils import TMP_DIR_SUFFIX

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.layout.trees import PyTree
from jdelta.orbax import cleanup, links
from jdelta.store import pins
from jdelta.store.kv import Store
from jdelta.store.pins import Pin, Reference
from jdelta.store.stream import Stream
from jdelta.sync.jobs import Job, JobQueue
from jdelta.sync.publisher import Publisher
from jdelta.sync.report import PublishReport


class DeltaWriter:
    """The writer of the stream that `DeltaSave` items refer to.

    Close it after the checkpoint manager.

    Args:
        folder: The stream's folder: inside the checkpoints' root, so that the two move together.
        keep: Versions to keep besides those that checkpoints refer to, for subscribers that lag.
        options: Any others of `jdelta.Publisher`, such as `dtype` and `codec`.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int = 1, **options: Any) -> None:
        self._folder = _absolute(folder)
        cleanup.protect(self._folder)
        self._publisher = Publisher(self._folder, keep=keep, **options)
        self._stream = Stream(Store(self._folder))
        self._pins = JobQueue("pin")
        self._warnings = notices.Once()
        self._last: Job[PublishReport] | None = None

    def close(self) -> None:
        """Waits for the last version to be written. The end of a `with` block does so too."""
        self._pins.close()
        self._publisher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def begin(writer: DeltaWriter, params: PyTree, directory: Any) -> Future[PublishReport]:
    """Scans `params`. The version is published and pinned in the background."""
    names = _names(_absolute(directory))
    folders = [_relative(name, writer._folder) for name in names]
    if writer._last:
        writer._last.failed()  # Only as the newest is a version safe without its pin.
    else:
        cleanup.protect(writer._folder, folders[-1])
    label = posixpath.basename(posixpath.dirname(names[-1])).rpartition("_")[2]
    published = writer._publisher.publish(params, step=int(label) if label.isdecimal() else None)
    snapshot = writer._publisher._snapshot

    def pin() -> PublishReport:
        report = published.result()
        if jax.process_index() == 0:
            pins.write(writer._stream, report.version, Pin(folders, pending_since=time.time()))
        if snapshot and writer._stream.store.is_local:
            snapshot.failed()  # The step is linked to it, and so keeps nothing from before it.
        return report

    writer._last = writer._pins.submit("saving a checkpoint", pin)
    return writer._last


def finish(writer: DeltaWriter, report: PublishReport, directory: Any) -> None:
    """Writes the reference, and on a disk the links, into a directory that by now exists."""
    if jax.process_index() == 0:
        if writer._stream.store.is_local:
            _link(writer, report.version, pathlib.Path(_absolute(directory)))
        names = _names(_absolute(directory))
        reference = Reference(_relative(writer._folder, names[-1]), report.version, report.digest)
        (epath.Path(directory) / pins.REFERENCE).write_bytes(msgspec.json.encode(reference))
        folders = [_relative(name, writer._folder) for name in names]
        pins.write(writer._stream, report.version, Pin(folders, pending_since=None))


def _link(writer: DeltaWriter, version: int, item: pathlib.Path) -> None:
    try:
        links.link(writer._stream, version, item)
    except OSError as error:  # As on a mounted bucket, or between two disks.
        writer._warnings.warn(
            f"cannot make hard links from {writer._folder} ({error.strerror}), so as in a bucket, "
            "a copy of a step restores only within the checkpoints' root"
        )


def _names(directory: str) -> list[str]:
    """Lists each name that an item's folder will have, in order of time.

    Orbax saves under temporary names, and then renames the item and after it the step.
    """
    names, parts = [directory], directory.split("/")
    for i in reversed(range(len(parts))):
        if TMP_DIR_SUFFIX in parts[i]:
            parts[i] = parts[i].partition(TMP_DIR_SUFFIX)[0]
            names.append("/".join(parts))
    return names


def _absolute(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else str(pathlib.Path(text).expanduser().resolve())


def _relative(path: str, start: str) -> str:
    (scheme, _, ours), (other, _, theirs) = (x.rpartition("://") for x in (path, start))
    if scheme != other:
        raise UsageError(f"{path} and {start} must be in one file system, to refer to each other")
    return posixpath.relpath(f"/{ours.lstrip('/')}", f"/{theirs.lstrip('/')}")
