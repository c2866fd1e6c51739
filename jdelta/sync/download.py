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
from jdelta.format.catalog import Catalog, Share
from jdelta.format.changes import Update
from jdelta.format.codecs import Codec
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Commit
from jdelta.format.parts import Payload
from jdelta.store import keys, ranges
from jdelta.store.kv import Store
from jdelta.store.ranges import Request, Wanted

# For a chunk that is held whole, a function that reads a copy of its flat words.
Bases = Callable[[Chunk], Callable[[], np.ndarray] | None]
# The flat words of some chunks in the version before a commit.
Recall = Callable[[Commit, Sequence[Chunk]], Mapping[Chunk, np.ndarray]]

_BATCH_BYTES = 16 * threads.CORES << 20
_RECORDS = 1 << 20  # Of indexes, that are held at once.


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
    place: int  # Among the steps of its batch.


class _Plan(NamedTuple):
    """How to fetch a batch."""

    first: Commit
    histories: list[tuple[Chunk, list[_Step]]]
    steps: list[_Step]
    requests: list[Request]


def updates(
    store: Store,
    stream: str,
    commits: Sequence[Commit],
    *,
    share: Callable[[Catalog], Share],
    held: Bases = lambda _: None,
    recall: Recall = lambda *_: {},
) -> Generator[Batch, None, None]:
    """One merged change for each chunk of a `share`; or one for each grid, if that changed.

    The compact codec needs a chunk's old words. They come from the chunk's own history, or from
    `held`, which has those from before the first commit, or at worst from `recall`.
    """
    plans, ahead = itertools.tee(
        plan for run in _runs(commits) for plan in _plans(stream, run, share(run[0].catalog))
    )

    def fetch(item: tuple[_Plan, Request]) -> memoryview:
        plan, (key, span, serves) = item
        with _blaming(plan.steps[serves[0]].commit), store.checking(key):
            data = store.read(key, span)
            if data is None:
                raise FormatError(f"{key} is missing")
        return memoryview(data)

    asked = ((plan, request) for plan in ahead for request in plan.requests)
    fetched = threads.transfer(fetch, asked, lambda item: len(item[1].span))
    with contextlib.closing(fetched):
        for first, histories, steps, requests in plans:
            data = {}
            for (_, span, serves), body in zip(requests, fetched, strict=False):
                for place in serves:
                    payload = steps[place].payload
                    start = parts.DATA_START + payload.offset - span.start
                    data[place] = body[start : start + payload.size]
            needy = [chunk for chunk, history in histories if _needs_base(history)]
            live = {c: read for c in needy if first is commits[0] and (read := held(c))}
            rest = [chunk for chunk in needy if chunk not in live]
            recalled = recall(first, rest) if rest else {}
            merge = functools.partial(_merge, store, data, live, recalled)
            yield Batch(first, threads.compute_all(merge, histories))


def _needs_base(steps: Sequence[_Step]) -> bool:
    codecs = [step.payload.codec for step in steps]
    return Codec.COMPACT in codecs and codecs[0] != Codec.VALUES


def _merge(
    store: Store,
    data: Mapping[int, memoryview],
    live: Mapping[Chunk, Callable[[], np.ndarray]],
    recalled: Mapping[Chunk, np.ndarray],
    item: tuple[Chunk, list[_Step]],
) -> Update:
    chunk, steps = item
    scratch = live[chunk]() if chunk in live else recalled.get(chunk)
    merged: changes.Change | None = None
    for commit, payload, key, place in steps:
        with _blaming(commit):
            with store.checking(key):
                parts.check(payload, data[place], chunk, key)
            base = merged.words if isinstance(merged, changes.Values) else scratch
            try:
                change = parts.decode(payload, data[place], chunk, key, base)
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


def _runs(commits: Sequence[Commit]) -> list[list[Commit]]:
    """Consecutive commits that have the same chunks."""
    runs: list[list[Commit]] = []
    for commit in commits:
        if not (runs and commit.catalog.is_cut_like(runs[-1][0].catalog)):
            runs.append([])
        runs[-1].append(commit)
    return runs


def _plans(stream: str, commits: Sequence[Commit], share: Share) -> Iterator[_Plan]:
    @functools.cache
    def key_of(commit: Commit, host: int, part: int) -> str:
        return keys.part(keys.attempt(stream, commit.kind, commit.version, commit.id), host, part)

    histories: list[tuple[Chunk, list[_Step]]] = []
    steps: list[_Step] = []
    size = 0
    for chunk, changed in _histories(commits, share):
        if size >= _BATCH_BYTES:
            yield _plan(commits[0], histories, steps)
            histories = []
            steps = []
            size = 0
        start = len(steps)
        for commit, payload in changed:
            key = key_of(commit, payload.host, payload.part)
            steps.append(_Step(commit, payload, key, len(steps)))
        histories.append((chunk, steps[start:]))
        size += _bytes_held(chunk, [payload for _, payload in changed])
    yield _plan(commits[0], histories, steps)


def _histories(
    commits: Sequence[Commit], share: Share
) -> Iterator[tuple[Chunk, list[tuple[Commit, Payload]]]]:
    """The payloads of each chunk that changed, from the last that has its values."""
    count = max(_RECORDS // len(commits), 1)
    for start in range(0, len(share.chunks), count):
        window = share.take(slice(start, start + count))
        columns = []
        for commit in commits:
            with _blaming(commit):
                columns.append(commit.payloads(window))
        for chunk, *payloads in zip(window.chunks, *columns, strict=True):
            changed: list[tuple[Commit, Payload]] = []
            for commit, payload in zip(commits, payloads, strict=True):
                if payload:
                    if payload.codec == Codec.VALUES:
                        changed.clear()
                    changed.append((commit, payload))
            if changed:
                yield chunk, changed


def _bytes_held(chunk: Chunk, payloads: Sequence[Payload]) -> int:
    """Roughly, as they are fetched and decoded. A sparse change takes about a byte to store."""
    stored = sum(payload.size for payload in payloads)
    is_dense = any(payload.codec in (Codec.XOR, Codec.VALUES) for payload in payloads)
    return stored + (4 * chunk.size if is_dense else min(16 * stored, 4 * chunk.size))


def _plan(first: Commit, histories: list[tuple[Chunk, list[_Step]]], steps: list[_Step]) -> _Plan:
    wanted = []
    for _, payload, key, _ in steps:
        start = parts.DATA_START + payload.offset
        wanted.append(Wanted(key, start, start + payload.size))
    return _Plan(first, histories, steps, ranges.requests(wanted))


@contextlib.contextmanager
def _blaming(commit: Commit) -> Iterator[None]:
    try:
        yield
    except StaleBaseError:
        raise
    except FormatError as error:
        raise DamagedCommitError(f"cannot read {commit}: {error}", commit.id) from None
