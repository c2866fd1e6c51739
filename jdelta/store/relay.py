"""The relay: a read-only HTTP cache in front of a store or of other relays."""

import asyncio
import contextlib
import functools
import hmac
from collections.abc import Awaitable, Callable, Iterator, Sequence

import prometheus_client
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jdelta.errors import FormatError, StoreError, WaitError
from jdelta.format.head import Head
from jdelta.notices import Wait, logger
from jdelta.store import keys
from jdelta.store.kv import Store
from jdelta.store.relay_cache import BlockCache, SingleFlight
from jdelta.store.specs import Url
from jdelta.store.stream import Stream

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_WATCH_SECONDS = 2.0
_MAX_NEWS_SECONDS = 30.0


class Relay:
    """An HTTP server of one stream's objects, and of its own metrics."""

    def __init__(
        self, upstreams: Sequence[Url], *, cache_bytes: int, token: str | None, timeout: float
    ) -> None:
        self._stream = Stream(Store(list(upstreams), timeout))
        self._cache = BlockCache(self._stream.store, cache_bytes)
        self._heads, self._watches = SingleFlight(1), SingleFlight(16)
        # One wait spans the watches for a version, so that the polling of the store backs off.
        self._wait_for = functools.lru_cache(16)(lambda version: Wait(is_quiet=True))
        self._token = token
        self._stream_id = ""
        self._newest = -1  # That has passed through. A scrape must not wait on an upstream.
        self._bytes_out = 0
        self._failures = {"upstream": 0, "damage": 0}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/stats", self._stats)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get(f"/{keys.HEAD}", self._head)
        app.router.add_get("/news/{version:[0-9]{1,18}}/{millis:[0-9]{1,9}}", self._news)
        app.router.add_get(f"/{keys.damaged('{key:.+}')}", self._damaged)
        app.router.add_get("/{key:.+}", self._object)
        app.on_cleanup.append(self._close)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks a request's token, and turns store and format errors into HTTP statuses."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if self._token and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            raise web.HTTPUnauthorized(text="set JDELTA_RELAY_TOKEN to this relay's token")
        try:
            return await handler(request)
        except StoreError as error:
            logger.warning("%s", error)
            self._count_failure(error)
            raise web.HTTPBadGateway(text="no upstream answered") from None
        except FormatError as error:
            logger.warning("%s", error)
            self._count_failure(error)
            # Clients read this status as damage to the object, and look for a way around it.
            raise web.HTTPRequestRangeNotSatisfiable(text="the object is damaged") from None

    async def _stats(self, request: web.Request) -> web.Response:
        return web.json_response(
            {
                "upstream": str(self._stream.store),
                "bytes_in": self._stream.store.bytes_read,
                "bytes_out": self._bytes_out,
                "bytes_cached": self._cache.nbytes,
            }
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(self), headers=headers)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics, as `prometheus_client` asks of a collector."""
        if self._newest >= 0:
            yield GaugeMetricFamily("jdelta_relay_version", "The newest seen.", self._newest)
        received = self._stream.store.bytes_read
        yield CounterMetricFamily("jdelta_relay_received_bytes", "From upstreams.", received)
        yield CounterMetricFamily("jdelta_relay_sent_bytes", "To clients.", self._bytes_out)
        yield GaugeMetricFamily("jdelta_relay_cached_bytes", "In memory.", self._cache.nbytes)
        failures = CounterMetricFamily("jdelta_relay_failures", "Failed reads.", labels=["cause"])
        for cause, count in self._failures.items():
            failures.add_metric([cause], count)
        yield failures

    def _count_failure(self, error: StoreError | FormatError) -> None:
        self._failures["upstream" if isinstance(error, StoreError) else "damage"] += 1

    async def _head(self, request: web.Request) -> web.StreamResponse:
        head = await self._revalidate()
        if head is None:
            raise web.HTTPNotFound
        data = head.to_bytes()
        span, response = _response(request, len(data))
        await self._send(request, response, data[span.start : span.stop])
        return response

    async def _news(self, request: web.Request) -> web.Response:
        """Answers a long poll: 200 as soon as the version exists, or 404 when time is up."""
        version = int(request.match_info["version"])
        seconds = min(int(request.match_info["millis"]) / 1000, _MAX_NEWS_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not await self._watches.start(version, lambda: self._watch(version)):
                    pass
                self._newest = max(self._newest, version)
                return web.Response()
        raise web.HTTPNotFound

    async def _damaged(self, request: web.Request) -> web.Response:
        """Drops an object that a reader reports as damaged. Only readers have the checksums."""
        key = request.match_info["key"]
        if not keys.OBJECT.fullmatch(key):
            raise web.HTTPNotFound
        await asyncio.to_thread(self._stream.store.report_damage, key)
        self._cache.drop(key)
        self._failures["damage"] += 1
        return web.Response()

    async def _object(self, request: web.Request) -> web.StreamResponse:
        """Streams an object of the current stream, or a range of it, through the cache."""
        key = request.match_info["key"]
        match = keys.OBJECT.fullmatch(key)
        if match and match["stream"] != self._stream_id:
            await self._revalidate()
        ours = match and match["stream"] == self._stream_id and not match["note"]
        size = await self._cache.size(key, _asked(request)) if ours else None
        if size is None:
            raise web.HTTPNotFound
        if match and match["version"]:  # The head is only a hint, and may be behind.
            self._newest = max(self._newest, int(match["version"]))
        span, response = _response(request, size)
        try:
            async for data in self._cache.stream(key, span, size):
                await self._send(request, response, data)
        except (StoreError, FormatError, ConnectionError) as error:
            if not response.prepared:
                raise
            if not isinstance(error, ConnectionError):  # That is a client that left.
                self._count_failure(error)
            if request.transport:  # The status has gone out, so only a cut can say that it failed.
                request.transport.close()
        return response

    async def _send(self, request: web.Request, response: web.StreamResponse, data: bytes) -> None:
        await response.prepare(request)
        if request.method != "HEAD":
            self._bytes_out += len(data)
            await response.write(data)

    async def _revalidate(self) -> Head | None:
        """Reads the head from upstream, and notes the stream's id and newest version."""
        self._stream.store.go_back()
        head = await self._heads.start(keys.HEAD, self._stream.head)
        seen = self._newest if head and head.id == self._stream_id else -1
        self._newest = max(seen, head.newest) if head else -1
        self._stream_id = head.id if head else ""
        return head

    def _watch(self, version: int) -> bool:
        """Waits up to `_WATCH_SECONDS` for a version, and returns whether it exists."""
        try:
            self._stream.wait(version, _WATCH_SECONDS, within=self._wait_for(version))
        except WaitError:
            return False
        return True

    async def _close(self, app: web.Application) -> None:
        for calls in (self._cache, self._heads, self._watches):
            calls.close()


def _asked(request: web.Request) -> range:
    """Returns the bytes that were asked for, if that is clear without the object's size."""
    with contextlib.suppress(ValueError, TypeError):
        return range(request.http_range.start, request.http_range.stop)
    return range(0)


def _response(request: web.Request, size: int) -> tuple[range, web.StreamResponse]:
    """Returns the bytes that were asked for, and a response that is ready to take them."""
    try:
        asked = request.http_range
    except ValueError:
        raise web.HTTPRequestRangeNotSatisfiable from None
    span, response = range(size)[asked], web.StreamResponse(headers={"Accept-Ranges": "bytes"})
    if not span:
        raise web.HTTPRequestRangeNotSatisfiable
    if "Range" in request.headers:
        response.set_status(web.HTTPPartialContent.status_code)
        response.headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    response.content_length = len(span)
    return span, response
