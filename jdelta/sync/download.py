"""Downloads and decodes the changes along a run of commits, in batches of bounded size."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jdelta import threads
from jdelta.errors import FormatError
from jdelta.format import changes, parts
from jdelta.format.changes import Update
from jdelta.format.codecs import Codec
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Commit, Payload
from jdelta.store import keys
from jdelta.store.kv import Store

Wants = Callable[[Chunk], bool]
# For a chunk that is held whole, a function that reads a copy of its flat words.
Bases = Callable[[Chunk], Callable[[], np.ndarray] | None]
# The flat words of some chunks in the version before a commit.
Recall = Callable[[Commit, Sequence[Chunk]], Mapping[Chunk, np.ndarray]]

_BATCH_BYTES = 16 * threads.CORES << 20
_REQUEST_BYTES = 4 << 20


class DamagedCommitError(FormatError):
    """Some part of a commit cannot be used, so a route around it may help."""

    def __init__(self, message: str, commit: str) -> None:
        super().__init__(message)
        self.commit = commit


class StaleBaseError(FormatError):
    """A sound payload does not decode against the words that are held, so those are suspect."""


class Batch(NamedTuple):
    """Changes of chunks that do not overlap."""

    first: Commit  # Of the run of commits, all on one grid, that they merge.
    updates: list[Update]


class _Step(NamedTuple):
    """One payload on the way to a chunk's final state."""

    commit: Commit
    payload: Payload
    key: str


class _Request(NamedTuple):
    span: range  # Of the part's data.
    steps: list[_Step]


_Histories = list[tuple[Chunk, list[_Step]]]


def updates(
    store: Store,
    stream: str,
    commits: Sequence[Commit],
    *,
    wants: Wants,
    held: Bases = lambda _: None,
    recall: Recall = lambda *_: {},
) -> Generator[Batch, None, None]:
    """One merged change for each chunk that is wanted; or one for each grid, if that changed.

    The compact codec needs a chunk's old words. They come from the chunk's own history, or from
    `held`, which has those from before the first commit, or at worst from `recall`.
    """
    runs = itertools.groupby(commits, lambda c: [entry.cuts for entry in c.entries])
    batches = [
        (run[0], batch)
        for run in (list(same_grid) for _, same_grid in runs)
        for batch in _batches(stream, run, wants)
    ]
    requests = [_requests(batch) for _, batch in batches]

    def fetch(request: _Request) -> memoryview:
        (commit, _, key), span = request.steps[0], request.span
        with _blaming(commit), store.checking(key):
            data = store.read(
                key, range(parts.DATA_START + span.start, parts.DATA_START + span.stop)
            )
            if data is None:
                raise FormatError(f"{key} is missing")
        return memoryview(data)

    fetched = threads.transfer(fetch, itertools.chain(*requests), lambda request: len(request.span))
    with contextlib.closing(fetched):
        for (first, batch), asked in zip(batches, requests, strict=True):
            data = {
                (key, payload): body[payload.offset - span.start :][: payload.size]
                for (span, steps), body in zip(asked, fetched, strict=False)
                for _, payload, key in steps
            }
            needy = [chunk for chunk, steps in batch if _needs_base(steps)]
            live = {c: read for c in needy if first is commits[0] and (read := held(c))}
            rest = [chunk for chunk in needy if chunk not in live]
            recalled = recall(first, rest) if rest else {}
            merge = functools.partial(_merge, store, data, live, recalled)
            yield Batch(first, threads.compute_all(merge, batch))


def _needs_base(steps: Sequence[_Step]) -> bool:
    codecs = [step.payload.codec for step in steps]
    return Codec.COMPACT in codecs and codecs[0] != Codec.VALUES


def _merge(
    store: Store,
    data: Mapping[tuple[str, Payload], memoryview],
    live: Mapping[Chunk, Callable[[], np.ndarray]],
    recalled: Mapping[Chunk, np.ndarray],
    item: tuple[Chunk, list[_Step]],
) -> Update:
    chunk, steps = item
    scratch = live[chunk]() if chunk in live else recalled.get(chunk)
    merged: changes.Change | None = None
    for commit, payload, key in steps:
        with _blaming(commit):
            with store.checking(key):
                parts.check(payload, data[key, payload], chunk, key)
            base = merged.words if isinstance(merged, changes.Values) else scratch
            try:
                change = parts.decode(payload, data[key, payload], chunk, key, base)
            except FormatError as error:
                if chunk in live:
                    raise StaleBaseError(f"cannot apply {commit}: {error}") from None
                raise
        if scratch is not None and commit is not steps[-1].commit:
            assert not isinstance(change, changes.Values)  # That would begin the history.
            changes.xor_into(scratch, change)
        merged = change if merged is None else changes.compose(merged, change, chunk.size)
    assert merged is not None
    return Update(chunk, merged)


def _batches(stream: str, commits: Sequence[Commit], wants: Wants) -> Iterator[_Histories]:
    histories: dict[Chunk, list[_Step]] = {}
    for commit in commits:
        prefix = keys.attempt(stream, commit.kind, commit.version, commit.id)
        for chunk, payload in commit.payloads.items():
            if wants(chunk):
                step = _Step(commit, payload, keys.part(prefix, payload.host, payload.part))
                earlier = [] if payload.codec == Codec.VALUES else histories.get(chunk, [])
                histories[chunk] = [*earlier, step]
    batch: _Histories = []
    size = 0
    for chunk, steps in histories.items():
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append((chunk, steps))
        decoded = min(16 * sum(step.payload.changed for step in steps), 4 * chunk.size)
        size += decoded + sum(step.payload.size for step in steps)
    yield batch


def _requests(batch: _Histories) -> list[_Request]:
    """Payloads that lie side by side in a part are fetched together."""
    steps = (step for _, history in batch for step in history)
    found: list[_Request] = []
    for step in sorted(steps, key=lambda step: (step.key, step.payload.offset)):
        start, stop = step.payload.offset, step.payload.offset + step.payload.size
        last = found[-1] if found and found[-1].steps[0].key == step.key else None
        if (
            last
            and start <= last.span.stop
            and stop <= max(last.span.stop, last.span.start + _REQUEST_BYTES)
        ):
            last.steps.append(step)
            found[-1] = last._replace(span=range(last.span.start, max(stop, last.span.stop)))
        else:
            found.append(_Request(range(start, stop), [step]))
    return found


@contextlib.contextmanager
def _blaming(commit: Commit) -> Iterator[None]:
    try:
        yield
    except StaleBaseError:
        raise
    except FormatError as error:
        raise DamagedCommitError(f"cannot read {commit}: {error}", commit.id) from None
