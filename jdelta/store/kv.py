"""Objects in a tensorstore KvStore. A request is retried until its deadline, and no longer."""

import contextlib
import functools
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorstore as ts

from jdelta import notices
from jdelta.errors import FormatError, StoreError, UsageError
from jdelta.store import keys
from jdelta.store.endpoint import Endpoint, Send, UnavailableError
from jdelta.store.specs import Url

T = TypeVar("T")

DEFAULT_TIMEOUT = 60.0
_MAX_DELAY_SECONDS = 4.0


class Stamped(NamedTuple):
    """An object's bytes, and its generation for a conditional write."""

    data: bytes | None  # None if the key is missing.
    generation: bytes


class Store:
    """A stream's folder, at one URL or at several, of which reads use the first that works."""

    def __init__(self, url: Url | Sequence[Url], timeout: float = DEFAULT_TIMEOUT) -> None:
        urls: Sequence[Any] = url if isinstance(url, list | tuple) else [url]
        if not urls:
            raise UsageError("the list of URLs is empty")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"the store's timeout must be a positive number, not {timeout!r}")
        self.timeout = timeout
        self.bytes_read = 0
        self._warnings = notices.Once()
        self._endpoints = [Endpoint(url, timeout) for url in urls]
        self._current = self._endpoints[0]
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._current.name

    @property
    def is_relay(self) -> bool:
        return self._current.is_relay

    @property
    def is_local(self) -> bool:
        """Whether it is a folder or memory, where requests are quick, free and not rationed."""
        return self._current.is_local

    def read(self, key: str, span: range | None = None) -> bytes | None:
        """Returns an object's bytes, or those in `span`, or None if the key is missing.

        An object that ends within `span` is a `FormatError`.
        """
        return self.read_stamped(key, span).data

    def read_stamped(self, key: str, span: range | None = None) -> Stamped:
        """Reads as `read` does, and returns the object's generation too."""
        return self._retrying(lambda: self._read_from_any(key, span))

    def report_damage(self, key: str) -> None:
        """Has the relays on the way forget an object, so that a repair can get through."""
        if self.is_relay:
            notice = keys.damaged(key)
            with contextlib.suppress(StoreError, FormatError):
                self._current.request("read", notice, lambda kv: kv.read(notice))

    @contextlib.contextmanager
    def checking(self, key: str) -> Iterator[None]:
        """Reports `key` as damaged if the block finds it so."""
        try:
            yield
        except FormatError:
            self.report_damage(key)
            raise

    def fail_over(self, tried: int) -> bool:
        """Turns to the next URL, unless there are no more than have been `tried`."""
        if tried >= len(self._endpoints):
            return False
        with self._lock:
            following = self._endpoints.index(self._current) + 1
            self._turn_to(self._endpoints[following % len(self._endpoints)])
        return True

    def go_back(self) -> None:
        """Returns to the first of the earlier URLs that works again.

        Call it between syncs, so that one that is trying each URL in turn gets to the last.
        """
        with self._lock:
            for endpoint in self._endpoints[: self._endpoints.index(self._current)]:
                if endpoint.is_back():
                    notices.logger.info("%s answers again, and is read from", endpoint.name)
                    self._current = endpoint
                    break

    def write(self, key: str, data: bytes, generation: bytes | None = None) -> bool:
        """Writes an object, if it still has any `generation` given. Returns whether it did."""
        stamp = self.request("write", key, lambda kv: kv.write(key, data, if_equal=generation))
        if not stamp.generation and generation is None:
            raise StoreError(f"cannot write {key} in {self}; does the bucket exist?")
        return bool(stamp.generation)

    def create(self, key: str, data: bytes) -> bool:
        """Writes a key unless it exists. Returns whether it now holds `data`."""
        if self.write(key, data, _no_generation()):
            return True
        # A missing bucket, and a write that landed but was retried, both look like losing.
        stored = self.read(key)
        if stored is None:
            raise StoreError(f"cannot write {key} in {self}; does the bucket exist?")
        return stored == data

    def list(self, prefix: str) -> Sequence[str]:
        """Returns the keys that begin with `prefix`, in order."""
        span = ts.KvStore.KeyRange(prefix, _after(prefix) if prefix else "")
        listed = self.request("list", prefix, lambda kv: kv.list(span))
        return sorted(key.decode(errors="replace") for key in listed)

    def delete(self, start: str, stop: str | None = None, sparing: Iterable[str] = ()) -> None:
        """Deletes from `start` up to `stop`, or else everything that begins with `start`."""
        stop = stop or _after(start)
        spared = sorted(key for key in sparing if start <= key < stop)
        lows = [start, *(f"{key}\0" for key in spared)]
        for span in map(ts.KvStore.KeyRange, lows, [*spared, stop]):
            self.request("delete", start, functools.partial(_delete_range, span))

    def check_writable(self) -> None:
        if len(self._endpoints) > 1 or self.is_relay:
            raise UsageError(f"{self} is read-only; use the store itself, not its relays")

    def check_atomic(self) -> None:
        """Raises unless creating one key twice fails the second time, which commits rely on."""
        folder = f"probes/{secrets.token_hex(16)}/"
        key = f"{folder}key"
        self.create(key, b"first")
        self.write(key, b"second", _no_generation())
        atomic = self.read(key) == b"first"
        self.delete(folder)
        if not atomic:
            raise StoreError(
                f"{self} overwrites an object when asked only to create it, so two publishers "
                "could corrupt a stream; use a store with conditional writes (If-None-Match)"
            )

    def request(self, verb: str, key: str, send: Send) -> Any:
        """Awaits any operation on the KvStore, with this store's retries, timeout and errors."""
        return self._retrying(lambda: self._current.request(verb, key, send))

    def _turn_to(self, endpoint: Endpoint) -> None:
        """Leaves the current URL, and any between it and that one. The caller has the lock."""
        first, last = map(self._endpoints.index, (self._current, endpoint))
        for passed in self._endpoints[first:last]:
            passed.leave()
        self._current = endpoint

    def _retrying(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt`, and again while the store is unavailable, until the timeout."""
        started, delay, has_warned = time.monotonic(), 0.1, False
        while True:
            try:
                result = attempt()
            except UnavailableError as error:
                waited = time.monotonic() - started
                if waited >= self.timeout:
                    raise
                if waited > notices.PATIENCE_SECONDS:
                    has_warned = True
                    message = f"{error}; trying again for up to {self.timeout:g} s"
                    self._warnings.warn(message, topic="an outage")
                # At random, so that many clients do not all come back at once.
                time.sleep(min(delay * random.uniform(0.5, 1), self.timeout - waited))
                delay = min(2 * delay, _MAX_DELAY_SECONDS)
            else:
                if has_warned:
                    self._warnings.reset()
                return result

    def _read_from_any(self, key: str, span: range | None) -> Stamped:
        """Reads from the first URL that answers, starting at the current one, and stays there."""
        part = None if span is None else slice(span.start, span.stop)
        first = self._endpoints.index(self._current)
        problems: list[StoreError] = []
        missing = None
        for endpoint in self._endpoints[first:] + self._endpoints[:first]:
            try:
                result = endpoint.request("read", key, lambda kv: kv.read(key, byte_range=part))
            except StoreError as error:
                problems.append(error)
                continue
            data = result.value if result.state == "value" else None
            if data is None and key == keys.HEAD:  # This one may lead to the wrong folder.
                missing = missing or Stamped(None, result.stamp.generation)
                continue
            with self._lock:
                self.bytes_read += len(data or b"")
                if (problems or missing) and endpoint is not self._current:
                    reason = problems[0] if problems else f"{self} has no stream"
                    notices.logger.warning("%s; reading from %s instead", reason, endpoint.name)
                    self._turn_to(endpoint)
            return Stamped(data, result.stamp.generation)
        if missing:
            return missing
        may_pass = any(isinstance(error, UnavailableError) for error in problems)
        raise (UnavailableError if may_pass else StoreError)("; ".join(map(str, problems)))


@functools.cache
def _no_generation() -> bytes:
    """Returns the generation of a missing key, for which tensorstore has no name in Python."""
    return ts.KvStore.open("memory://").result().read("missing").result().stamp.generation


def _delete_range(span: ts.KvStore.KeyRange, kv: ts.KvStore) -> ts.Future:
    return kv.delete_range(span)


def _after(prefix: str) -> str:
    """Returns the first key past all that begin with `prefix`."""
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)
