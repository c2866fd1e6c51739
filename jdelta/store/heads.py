"""Opening a stream for writing: its head is begun, or rebuilt from the versions that remain."""

import itertools

from jdelta.errors import FormatError
from jdelta.format import envelope
from jdelta.format.head import Head
from jdelta.notices import logger
from jdelta.store import keys, retention
from jdelta.store.stream import Stream


def open_head(stream: Stream) -> Head:
    """Returns the head, with `newest` exact, once there is a sound one."""
    try:
        head = stream.head()
    except FormatError:
        if not _rebuild(stream):
            raise
    else:
        if head is None and not _rebuild(stream):
            stream.replace_head(Head(keys.new_id(), -1, 0), generation=None)
    return stream.existing()


def _rebuild(stream: Stream) -> bool:
    """Writes the head that the stored versions imply. Returns whether there is now a sound one."""
    data, generation = stream.store.read_stamped(keys.HEAD)
    if data is not None and envelope.is_intact(data):
        return _is_readable(data)  # Another publisher was quicker, or a newer release wrote it.
    head = _implied(stream)
    if head is None:
        return False
    versions = range(head.newest, head.oldest - 1, -1)
    if data is None and not any(retention.has_snapshot(stream, head, v) for v in versions):
        return False  # The folder was wiped under a publisher, which then wrote these deltas.
    stream.replace_head(head, generation)
    logger.warning(
        "the head in %s was %s, and is rebuilt from versions %d to %d",
        stream.store,
        "missing" if data is None else "damaged",
        head.oldest,
        head.newest,
    )
    return True


def _is_readable(data: bytes) -> bool:
    try:
        Head.from_bytes(data, keys.HEAD)
    except FormatError:
        return False
    return True


def _implied(stream: Stream) -> Head | None:
    """Works out the head of the latest stream in the folder that has a version."""
    matches = map(keys.OBJECT.fullmatch, stream.store.list(keys.ID_PREFIX))
    committed = [
        (match["stream"], int(match["version"]))
        for match in matches
        if match and match["kind"] == "version" and not match["attempt"]
    ]
    if not committed:
        return None
    latest, newest = max(committed)
    versions = sorted(version for stream_id, version in committed if stream_id == latest)
    head = Head(latest, newest, versions[0])
    # Retention leaves a gap only after a pinned version. Any other is damage, and what comes
    # before it must not be given up.
    pinned = set(stream.pinned(head))
    for before, after in itertools.pairwise(versions):
        if after > before + 1:
            if before not in pinned:
                break
            head = head._replace(oldest=after)
    return head
