"""A relay's cache: blocks of immutable objects, each fetched once however many ask."""

import asyncio
import collections
from collections.abc import AsyncIterator, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jdelta.errors import FormatError, StoreError
from jdelta.format import envelope, parts
from jdelta.format.manifest import MAX_PART_BYTES
from jdelta.store.kv import Store

T = TypeVar("T")

BLOCK_BYTES = 256 << 10  # What has to arrive before it can be forwarded.
_BLOCKS_AHEAD = 4
_ENTRY_BYTES = 512  # Counted for each entry, so that many small ones are bounded too.


class Shared:
    """Runs blocking calls in threads. Callers who overlap in time share one call."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "jdelta-relay")
        self._running: dict[Hashable, asyncio.Future[Any]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._running

    def start(self, name: Hashable, fn: Callable[[], T]) -> asyncio.Future[T]:
        """The call goes on for the others if this caller gives up."""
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


class Cache:
    def __init__(self, upstream: Store, capacity: int) -> None:
        self.nbytes = 0
        self._upstream, self._capacity = upstream, capacity
        self._entries: collections.OrderedDict[tuple[str, range], bytes] = collections.OrderedDict()
        self._truncated: collections.deque[str] = collections.deque(maxlen=1024)
        self._calls = Shared(64)

    async def size(self, key: str) -> int | None:
        """The object's length, which its header gives, or None if it is missing."""
        if key in self._truncated:
            self._truncated.remove(key)  # The next request looks again, in case it was repaired.
            raise FormatError(f"{key} is truncated")
        start = await self._read(key, range(_header_bytes(key)))
        if start is None:
            return None
        try:
            return len(start) + _body_bytes(start, key)
        except FormatError:
            self.drop(key)
            raise

    def drop(self, key: str) -> None:
        """Forgets every block of an object."""
        for name in [name for name in self._entries if name[0] == key]:
            self._forget(name)

    async def stream(self, key: str, span: range, size: int) -> AsyncIterator[bytes]:
        """Yields the bytes in `span` as their blocks arrive."""
        header = _header_bytes(key)
        first = max(span.start - header, 0) // BLOCK_BYTES * BLOCK_BYTES + header
        blocks = [range(header)] if span.start < header else []
        blocks += [
            range(at, min(at + BLOCK_BYTES, size)) for at in range(first, span.stop, BLOCK_BYTES)
        ]
        ahead: collections.deque[asyncio.Task[bytes | None]] = collections.deque()
        try:
            for i, block in enumerate(blocks):
                for later in blocks[i + len(ahead) : i + _BLOCKS_AHEAD]:
                    ahead.append(asyncio.create_task(self._read(key, later)))
                data = await ahead.popleft()
                if data is None:
                    self._forget((key, range(header)))
                    raise StoreError(f"{key} was deleted while it was being read")
                yield data[max(span.start - block.start, 0) : span.stop - block.start]
        except FormatError:
            self._truncated.append(key)  # The response may have begun; the client's retry is told.
            raise
        finally:
            for task in ahead:
                if not task.cancel():
                    task.exception()

    def close(self) -> None:
        self._calls.close()

    async def _read(self, key: str, span: range) -> bytes | None:
        name, loop = (key, span), asyncio.get_running_loop()
        if name in self._entries:
            self._entries.move_to_end(name)
            return self._entries[name]

        def fetch() -> bytes | None:
            data = self._upstream.read(key, span)
            if data is not None:  # This is queued before the call's end, so there is no gap.
                loop.call_soon_threadsafe(self._remember, name, data)
            return data

        joined = name in self._calls
        data = await self._calls.start(name, fetch)
        if data is None and joined:  # That call may have looked before the object was written.
            return await self._calls.start(name, fetch)
        return data

    def _remember(self, name: tuple[str, range], data: bytes) -> None:
        self._forget(name)
        self._entries[name] = data
        self.nbytes += len(data) + _ENTRY_BYTES
        while self.nbytes > self._capacity:
            self._forget(next(iter(self._entries)))

    def _forget(self, name: tuple[str, range]) -> None:
        if name in self._entries:
            self.nbytes -= len(self._entries.pop(name)) + _ENTRY_BYTES


def _header_bytes(key: str) -> int:
    return parts.DATA_START if key.endswith(".safetensors") else envelope.HEADER_BYTES


def _body_bytes(header: bytes, key: str) -> int:
    if len(header) == envelope.HEADER_BYTES:
        return envelope.body_bytes(header, key)
    size = sum(parts.sizes(header, key))
    if size > MAX_PART_BYTES:
        raise FormatError(f"{key} declares {size} bytes, and the limit is {MAX_PART_BYTES}")
    return size
