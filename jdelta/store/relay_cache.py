"""A relay's cache: blocks of immutable objects, each fetched once however many ask."""

import asyncio
import collections
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jdelta.errors import FormatError, StoreError
from jdelta.format import envelope, manifest, parts
from jdelta.store.kv import Store

T = TypeVar("T")
BlockRange = range | None  # Of an object's bytes. None is all of them.

BLOCK_BYTES = 256 << 10  # What has to arrive before it can be forwarded.
_BLOCKS_AHEAD = 16  # A subscriber's request, so that all of one is on its way at once.
_ENTRY_BYTES = 512  # Counted for each entry, so that many small ones are bounded too.


class SingleFlight:
    """A thread pool for blocking calls, in which callers who overlap in time share one call."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "jdelta-relay")
        self._running: dict[Hashable, asyncio.Future[Any]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._running

    def start(self, name: Hashable, fn: Callable[[], T]) -> asyncio.Future[T]:
        """Starts or joins the call `name`. It goes on for the others if this caller gives up."""
        if name not in self._running:
            call = asyncio.get_running_loop().run_in_executor(self._pool, fn)
            call.add_done_callback(lambda _: self._finish(name))
            self._running[name] = call
        return asyncio.shield(self._running[name])

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _finish(self, name: Hashable) -> None:
        call = self._running.pop(name)
        if not call.cancelled():
            call.exception()  # Or asyncio complains when every caller has left.


class BlockCache:
    """A least-recently-used cache of blocks of a store's objects, of up to `capacity` bytes."""

    def __init__(self, upstream: Store, capacity: int) -> None:
        self.nbytes = 0
        self._upstream, self._capacity = upstream, capacity
        self._entries: collections.OrderedDict[tuple[str, BlockRange], bytes] = (
            collections.OrderedDict()
        )
        self._truncated: collections.deque[str] = collections.deque(maxlen=1024)
        self._calls = SingleFlight(64)

    async def size(self, key: str, asked: range) -> int | None:
        """Returns an object's length, or None if it is missing, and prefetches what was `asked`."""
        if key in self._truncated:
            self._truncated.remove(key)  # The next request looks again, in case it was repaired.
            raise FormatError(f"{key} is truncated")
        first = _first_block(key)
        if first is not None and (key, first) not in self._entries:
            for block in _blocks(asked, asked.stop)[:_BLOCKS_AHEAD]:  # They save a round trip.
                if (key, block) not in self._entries:
                    self._start(key, block).cancel()
        start = await self._read(key, first)
        if start is None:
            return None
        try:
            return _size(start, key)
        except FormatError:
            self.drop(key)
            raise

    def drop(self, key: str) -> None:
        """Forgets every block of an object."""
        for name in [name for name in self._entries if name[0] == key]:
            self._forget(name)

    async def stream(self, key: str, span: range, size: int) -> AsyncIterator[bytes]:
        """Yields the bytes in `span` as their blocks arrive."""
        first = _first_block(key)
        blocks: Sequence[BlockRange] = [None] if first is None else _blocks(span, size)
        ahead: collections.deque[asyncio.Task[bytes | None]] = collections.deque()
        try:
            for i, block in enumerate(blocks):
                for later in blocks[i + len(ahead) : i + _BLOCKS_AHEAD]:
                    ahead.append(asyncio.create_task(self._read(key, later)))
                data = await ahead.popleft()
                if data is None:
                    self._forget((key, first))
                    raise StoreError(f"{key} was deleted while it was being read")
                start = block.start if block else 0
                yield data[max(span.start - start, 0) : span.stop - start]
        except FormatError:
            self._truncated.append(key)  # The response may have begun; the client's retry is told.
            raise
        finally:
            for task in ahead:
                if not task.cancel():
                    task.exception()

    def close(self) -> None:
        self._calls.close()

    async def _read(self, key: str, block: BlockRange) -> bytes | None:
        name = (key, block)
        if name in self._entries:
            self._entries.move_to_end(name)
            return self._entries[name]
        joined = name in self._calls
        data = await self._start(key, block)
        if data is None and joined:  # That call may have looked before the object was written.
            return await self._start(key, block)
        return data

    def _start(self, key: str, block: BlockRange) -> asyncio.Future[bytes | None]:
        """Starts or joins the fetch of a block, which goes on even if its future is cancelled."""
        loop = asyncio.get_running_loop()

        def fetch() -> bytes | None:
            data = self._upstream.read(key, block)
            if data is not None:  # This is queued before the call's end, so there is no gap.
                loop.call_soon_threadsafe(self._remember, (key, block), data)
            return data

        return self._calls.start((key, block), fetch)

    def _remember(self, name: tuple[str, BlockRange], data: bytes) -> None:
        self._forget(name)
        self._entries[name] = data
        self.nbytes += len(data) + _ENTRY_BYTES
        while self.nbytes > self._capacity:
            self._forget(next(iter(self._entries)))

    def _forget(self, name: tuple[str, BlockRange]) -> None:
        if name in self._entries:
            self.nbytes -= len(self._entries.pop(name)) + _ENTRY_BYTES


def _first_block(key: str) -> BlockRange:
    """Returns the block that gives an object's size: a part's header, or all of any other."""
    return range(parts.DATA_START) if key.endswith(".safetensors") else None


def _blocks(span: range, size: int) -> list[range]:
    """Returns the blocks of a part that hold `span`."""
    header = parts.DATA_START
    first = max(span.start - header, 0) // BLOCK_BYTES * BLOCK_BYTES + header
    starts = range(first, min(span.stop, header + parts.MAX_BYTES), BLOCK_BYTES)
    blocks = [range(at, min(at + BLOCK_BYTES, size)) for at in starts]
    return [range(header), *blocks] if span.start < header else blocks


def _size(start: bytes, key: str) -> int:
    """Returns an object's size from its first block, or raises if that is damaged."""
    if _first_block(key) is None:
        envelope.unseal(start, key, newest=manifest.FORMAT_VERSION)
        return len(start)
    size = sum(parts.sizes(start, key))
    if size > parts.MAX_BYTES:
        raise FormatError(f"{key} declares {size} bytes, and the limit is {parts.MAX_BYTES}")
    return parts.DATA_START + size
