"""Pins: a checkpoint outside a stream keeps the version that it refers to.

Nobody says when a checkpoint is deleted, so collection looks for each pin's reference. Each side
has the other's relative path, and so the two can be moved together. If they have been moved apart,
or a disk is not mounted, every reference seems to be gone. So a missing one counts as deleted only
if that of another step in the same root is still where it should be, and the root has no copy of
it under another name.
"""

import contextlib
import os
import posixpath
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from jdelta import threads
from jdelta.errors import FormatError, JdeltaError
from jdelta.format import envelope
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.notices import logger
from jdelta.store import keys
from jdelta.store.kv import Store
from jdelta.store.stream import Stream

REFERENCE = "jdelta.json"
OWN_STREAM = "stream"  # Beside it, on a disk: hard links to all that its version needs.


class Reference(Struct, frozen=True):
    """The file in a checkpoint that names its version of a stream."""

    stream: str  # Relative to the file's folder.
    version: Annotated[int, Meta(ge=0)]
    digest: str
    format: int = envelope.FORMAT_VERSION


class Pin(Struct, frozen=True):
    """The record in a stream that keeps a version for the checkpoint that refers to it."""

    folders: list[str]  # Relative to the stream: every name of the reference's, in order of time.
    pending_since: float | None  # Until the reference has been written.


def write(stream: Stream, version: int, pin: Pin) -> None:
    stream.store.write(keys.pin(stream.existing().id, version), envelope.dump(pin))


def hold_only(stream: Stream, head: Head, versions: set[int]) -> None:
    """Makes these the versions that are pinned with no folder, and so until they are let go."""
    pinned = set(stream.pinned(head))
    for version in versions - pinned:
        write(stream, version, Pin([], None))
    for version in pinned - versions:
        with contextlib.suppress(FormatError):
            if not read(stream, head, version).folders:
                _delete(stream, head, version)


def _delete(stream: Stream, head: Head, version: int) -> None:
    key = keys.pin(head.id, version)
    stream.store.delete(key, f"{key}\0")


def read(stream: Stream, head: Head, version: int) -> Pin:
    key = keys.pin(head.id, version)
    return envelope.load(stream.store.read(key) or b"", Pin, key)


def sweep(stream: Stream, head: Head, grace: float) -> list[int]:
    """Deletes the pins whose checkpoints are gone, and returns the versions of the others."""
    versions = stream.pinned(head)
    missing: dict[int, str] = {}
    roots: set[str] = set()  # Those that have been found to belong to this stream.
    for version in versions:
        with contextlib.suppress(JdeltaError):  # What cannot be shown to be unused is kept.
            pin = read(stream, head, version)
            is_pending = pin.pending_since is not None and time.time() - pin.pending_since < grace
            references = _references(stream, pin, version)
            if any(
                _leads_to(stream, folder, reference) for folder, reference in references.items()
            ):
                roots.add(root_of(pin.folders[-1]))
            elif pin.folders and not references and not is_pending:
                missing[version] = root_of(pin.folders[-1])
    gone = {version for version, root in missing.items() if root in roots}
    if unsure := sorted(missing.keys() - gone):
        logger.info(
            "%d pinned versions are kept, since no step was found in %s. If those checkpoints are "
            "gone for good, delete their pins, such as %s%s",
            len(unsure),
            resolve(str(stream.store), missing[unsure[0]]),
            stream.store,
            keys.pin(head.id, unsure[0]),
        )
    for root in {missing[version] for version in gone}:
        ours = {version for version in gone if missing[version] == root}
        try:
            gone -= _copied(stream, head, resolve(str(stream.store), root), ours)
        except JdeltaError as error:
            logger.warning("%s; so the versions of deleted steps are kept, for any copies", error)
            gone -= ours
    for version in gone:
        _delete(stream, head, version)
    return [version for version in versions if version not in gone]


def read_reference(folder: str) -> Reference | None:
    what, data = posixpath.join(folder, REFERENCE), Store(folder).read(REFERENCE)
    if data is None:
        return None
    try:
        envelope.check_version(msgspec.json.decode(data, type=dict).get("format", 0), what)
        return msgspec.json.decode(data, type=Reference)
    except msgspec.MsgspecError as error:
        raise FormatError(f"{what} is damaged: {error}") from None


def follow(folder: str, reference: Reference) -> tuple[Stream, Head, Commit]:
    """Returns the stream, head and commit that a reference in `folder` stands for."""
    return next(holders(folder, reference))


def holders(folder: str, reference: Reference) -> Iterator[tuple[Stream, Head, Commit]]:
    """Yields each stream that has a reference's version, its own first, or else raises."""
    own, stated = resolve(folder, OWN_STREAM), resolve(folder, reference.stream)
    problems: list[JdeltaError] = []
    has_holder = False
    for place in dict.fromkeys([own, stated, *_guesses(folder, reference.stream)]):
        try:
            holder = _open(place, reference, folder)
        except JdeltaError as error:
            problems += [error] if place in (own, stated) else []
            continue
        if holder:
            has_holder = True
            yield holder
    if problems and not has_holder:
        raise problems[0]
    if not has_holder:
        raise FormatError(
            f"{folder} refers to a stream in {stated}, and there is none. The step has no whole "
            "stream of its own, so it does not restore alone: move the whole root, or copy it out "
            "with jdelta checkout"
        )


def resolve(base: str, relative: str) -> str:
    """Returns `relative` joined to `base` and normalised, for paths and URLs alike."""
    scheme, separator, path = base.rpartition("://")
    path = path if scheme else os.path.realpath(os.path.expanduser(path))
    return scheme + separator + posixpath.normpath(posixpath.join(path, relative))


def _open(url: str, reference: Reference, folder: str) -> tuple[Stream, Head, Commit] | None:
    """Finds a reference's version in the stream at `url`, or returns None if there is no stream."""
    stream = Stream(Store(url))
    if (head := stream.latest()) is None:
        return None
    commit = stream.version(stream.reach(head, reference.version).id, reference.version)
    if commit.digest != reference.digest:
        raise FormatError(f"{commit} in {stream.store} is not what {folder} was saved with")
    return stream, head, commit


def _guesses(folder: str, relative: str) -> list[str]:
    """Lists where `relative` led, if `folder` has moved up or down in its root, as to `best/7`."""
    base = resolve(folder, ".")
    depth = base.rpartition("://")[2].count("/")  # Below the bucket, or the file system's root.
    below = "/".join(name for name in relative.split("/") if name != "..")
    return [resolve(base, "../" * levels + below) for levels in range(1, depth + 1)]


def _copied(stream: Stream, head: Head, root: str, versions: set[int]) -> set[int]:
    """Finds those of `versions` that some item under `root` needs, whatever it is now named."""
    names = set(Store(root).list(""))
    items = [posixpath.dirname(name) for name in names if posixpath.basename(name) == REFERENCE]
    needy = [item for item in items if posixpath.join(item, OWN_STREAM, keys.HEAD) not in names]
    references = threads.transfer(lambda item: read_reference(resolve(root, item)), needy)
    claims = [reference for reference in references if reference and reference.version in versions]
    return {x.version for x in claims if stream.version(head.id, x.version).digest == x.digest}


def _references(stream: Stream, pin: Pin, version: int) -> dict[str, Reference]:
    """Returns the references to `version` that are in a pin's folders, by folder."""
    # In order of time, so that a rename between two looks cannot hide it.
    folders = [resolve(str(stream.store), folder) for folder in pin.folders]
    by_folder = {folder: read_reference(folder) for folder in folders}
    return {folder: ref for folder, ref in by_folder.items() if ref and ref.version == version}


def _leads_to(stream: Stream, folder: str, reference: Reference) -> bool:
    """Returns whether a reference in `folder` names this stream."""
    return resolve(resolve(folder, reference.stream), ".") == resolve(str(stream.store), ".")


def root_of(item: str) -> str:
    """Returns the folder of steps, from an item's path. A step's name ends in its number."""
    folders = item.split("/")[:-1]
    steps = [index for index, name in enumerate(folders) if name[-1:].isdecimal()]
    return "/".join(folders[: max(steps, default=None)])
