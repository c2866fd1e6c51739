"""A publisher's baseline: the last version on its devices, and ways back from a failure."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jdelta import threads
from jdelta.backends.base import View
from jdelta.backends.host import sums as host_sums
from jdelta.errors import DigestError
from jdelta.format import changes, codecs, parts
from jdelta.format.changes import Xor
from jdelta.format.grid import Chunk
from jdelta.format.parts import Encoded
from jdelta.layout.chunking import Chunking, Scanner

Sums = dict[Chunk, np.ndarray]


@dataclasses.dataclass
class Bookmark:
    """Keeps a version readable while the baseline moves on, by holding the masks since."""

    sums: Sums
    since: list[dict[Chunk, Xor]] = dataclasses.field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for found in self.since for change in found.values() for x in change)


class Baseline:
    def __init__(self, chunking: Chunking, batches: Iterable[Mapping[Chunk, View]]) -> None:
        self._scanner = Scanner(chunking)
        self.sums = self._scanner.fill(batches)
        self.bookmark: Bookmark | None = None
        self._before: Sums = self.sums
        self._changes: dict[Chunk, Xor] = {}
        self._lock = threading.Lock()

    def advance(self, batches: Iterable[Mapping[Chunk, View]]) -> None:
        """Takes the next version. If this raises, the baseline is of no more use."""
        with self._lock:
            scans = self._scanner.advance(batches)
            for chunk, scan in scans.items():
                if not np.array_equal(scan.base, self.sums[chunk]):
                    raise DigestError(
                        f"the changes found in {chunk} do not account for its new digest, so "
                        "nothing was published; suspect the device, or try another backend"
                    )
            self._before, self.sums = self.sums, {chunk: scan.sum for chunk, scan in scans.items()}
            self._changes = {chunk: scan.change for chunk, scan in scans.items() if scan.change}
            self._note(self._changes)

    def retreat(self) -> None:
        """Undoes the last `advance`, whose commit failed."""
        with self._lock:
            for chunk, change in self._changes.items():
                self._scanner.xor(chunk, change)
            self._note(self._changes)
            self.sums, self._changes = self._before, {}

    def settle(self) -> None:
        """Forgets the last `advance`, which was committed."""
        self._before, self._changes = self.sums, {}

    def delta(self, codec: codecs.Name) -> Iterator[tuple[Chunk, Encoded]]:
        """Encodes the last `advance`. It must be consumed before the next."""

        def encode(chunk: Chunk) -> tuple[Chunk, Encoded]:
            return chunk, parts.encode(
                chunk, self._changes[chunk], lambda: self._scanner.read(chunk), codec
            )

        return threads.compute(encode, _by_name(self._changes))

    def values(self, bookmark: Bookmark) -> Iterator[tuple[Chunk, Encoded]]:
        """Encodes all of a bookmarked version."""

        def read(chunk: Chunk) -> tuple[Chunk, np.ndarray]:
            with self._lock:  # Not in the pool, which `advance` needs while it holds the lock.
                words, since = self._scanner.read(chunk), list(bookmark.since)
            for found in since:
                if chunk in found:
                    changes.xor_into(words, found[chunk])
            return chunk, words

        def encode(item: tuple[Chunk, np.ndarray]) -> tuple[Chunk, Encoded]:
            chunk, words = item
            if not np.array_equal(host_sums.of_chunk(words, chunk), bookmark.sums[chunk]):
                raise DigestError(f"the publisher's copy of {chunk} does not have its digest")
            return chunk, parts.encode_values(chunk, words)

        return threads.compute(encode, map(read, _by_name(bookmark.sums)))

    def _note(self, found: dict[Chunk, Xor]) -> None:
        if bookmark := self.bookmark:
            bookmark.since.append(found)


def _by_name(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The order in which subscribers read, so that their requests run together."""
    return sorted(chunks, key=lambda chunk: chunk.tensor.name)
