"""Downloads and decodes the changes along a run of commits, in batches of bounded size."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from jdelta import threads
from jdelta.delta.patcher import Update
from jdelta.errors import FormatError
from jdelta.format import changes, parts
from jdelta.format.codecs import Codec
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Commit, Payload
from jdelta.sync import keys
from jdelta.sync.store import Store

Wants = Callable[[Chunk], bool]

_BATCH_BYTES = 16 * threads.CORES << 20
_REQUEST_BYTES = 4 << 20


class DamagedCommitError(FormatError):
    """Some part of a commit cannot be used, so a route around it may help."""

    def __init__(self, message: str, commit: str) -> None:
        super().__init__(message)
        self.commit = commit


class _Step(NamedTuple):
    """One payload on the way to a chunk's final state."""

    commit: Commit
    payload: Payload
    key: str


class _Request(NamedTuple):
    span: range  # Of the part's data.
    steps: list[_Step]


_Batch = list[tuple[Chunk, list[_Step]]]


def updates(
    store: Store, stream: str, commits: Sequence[Commit], wants: Wants
) -> Generator[list[Update], None, None]:
    """One merged change for each chunk that is wanted; or one for each grid, if that changed."""
    batches = list(_batches(stream, commits, wants))
    requests = [_requests(batch) for batch in batches]

    def fetch(request: _Request) -> memoryview:
        (commit, _, key), span = request.steps[0], request.span
        with _blaming(commit):
            data = store.read(
                key, range(parts.DATA_START + span.start, parts.DATA_START + span.stop)
            )
            if data is None:
                raise FormatError(f"{key} is missing")
        return memoryview(data)

    fetched = threads.transfer(fetch, itertools.chain(*requests), lambda request: len(request.span))
    with contextlib.closing(fetched):
        for batch, asked in zip(batches, requests, strict=True):
            data = {
                (key, payload): body[payload.offset - span.start :][: payload.size]
                for (span, steps), body in zip(asked, fetched, strict=False)
                for _, payload, key in steps
            }
            yield threads.compute_all(functools.partial(_merge, data), batch)


def _merge(data: dict[tuple[str, Payload], memoryview], item: tuple[Chunk, list[_Step]]) -> Update:
    chunk, steps = item

    def decode(step: _Step) -> changes.Change:
        with _blaming(step.commit):
            return parts.decode(step.payload, data[step.key, step.payload], chunk, step.key)

    compose = functools.partial(changes.compose, size=chunk.size)
    return chunk, functools.reduce(compose, map(decode, steps))


def _batches(stream: str, commits: Sequence[Commit], wants: Wants) -> Iterator[_Batch]:
    for _, same_grid in itertools.groupby(commits, lambda c: [entry.cuts for entry in c.entries]):
        histories: dict[Chunk, list[_Step]] = {}
        for commit in same_grid:
            prefix = keys.attempt(stream, commit.kind, commit.version, commit.id)
            for chunk, payload in commit.payloads.items():
                if wants(chunk):
                    step = _Step(commit, payload, keys.part(prefix, payload.host, payload.part))
                    earlier = [] if payload.codec == Codec.VALUES else histories.get(chunk, [])
                    histories[chunk] = [*earlier, step]
        batch: _Batch = []
        size = 0
        for chunk, steps in histories.items():
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append((chunk, steps))
            decoded = min(16 * sum(step.payload.changed for step in steps), 4 * chunk.size)
            size += decoded + sum(step.payload.size for step in steps)
        yield batch


def _requests(batch: _Batch) -> list[_Request]:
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
    except FormatError as error:
        raise DamagedCommitError(f"cannot read {commit}: {error}", commit.id) from None
