"""Objects in a tensorstore KvStore, with a deadline on every request."""

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorstore as ts

from jdelta.errors import FormatError, StoreError, UsageError
from jdelta.store import keys, specs
from jdelta.store.specs import Url

DEFAULT_TIMEOUT = 60.0


class Stamped(NamedTuple):
    data: bytes | None  # None if the key is missing.
    generation: bytes


class Endpoint:
    """One store or relay."""

    def __init__(self, url: Url, timeout: float) -> None:
        self._timeout = timeout
        spec = specs.make(url.spec() if isinstance(url, ts.KvStore) else url)
        self.name = specs.describe(spec)
        self.is_relay = spec.get("driver") == "http"
        if isinstance(url, ts.KvStore):  # Used as it is, as it may share its context.
            self._store = url if not url.path or url.path.endswith("/") else url + "/"
        else:
            try:
                self._store = ts.KvStore.open(spec).result(timeout)
            except ValueError as error:
                raise UsageError(f"cannot open {self.name}: {_brief(error)}") from None

    def request(self, verb: str, key: str, send: Callable[[ts.KvStore], ts.Future]) -> Any:
        """Every operation on a store goes through here."""
        future = send(self._store)
        try:
            return future.result(self._timeout)
        except (ValueError, OSError, RuntimeError) as error:
            if not future.done():  # tensorstore waits for a silent server forever.
                future.cancel()
                problem = f"no answer within {self._timeout:g} s"
            elif str(error).startswith("OUT_OF_RANGE"):
                raise FormatError(f"{key} in {self.name} is truncated") from None
            else:
                problem = _brief(error)
            raise StoreError(f"cannot {verb} {key} in {self.name}: {problem}") from None


class Store:
    """Given several URLs, reads go to the one that last worked, and then to the others in turn."""

    def __init__(self, url: Url | Sequence[Url], timeout: float = DEFAULT_TIMEOUT) -> None:
        urls: Sequence[Any] = url if isinstance(url, list | tuple) else [url]
        if not urls:
            raise UsageError("the list of URLs is empty")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"the store's timeout must be a positive number, not {timeout!r}")
        self.timeout = timeout
        self.bytes_read = 0
        self._endpoints = [Endpoint(url, timeout) for url in urls]
        self._current = self._endpoints[0]
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._current.name

    @property
    def is_relay(self) -> bool:
        return self._current.is_relay

    def read(self, key: str, span: range | None = None) -> bytes | None:
        """None if the key is missing. An object that ends within `span` is a `FormatError`."""
        return self.read_stamped(key, span).data

    def read_stamped(self, key: str, span: range | None = None) -> Stamped:
        part = None if span is None else slice(span.start, span.stop)
        first, problems, missing = self._endpoints.index(self._current), [], None
        for endpoint in self._endpoints[first:] + self._endpoints[:first]:
            try:
                found = endpoint.request("read", key, lambda kv: kv.read(key, byte_range=part))
            except StoreError as error:
                problems.append(str(error))
                continue
            data = found.value if found.state == "value" else None
            if data is None and key == keys.HEAD:  # This one may lead to the wrong folder.
                missing = missing or Stamped(None, found.stamp.generation)
                continue
            with self._lock:
                self.bytes_read += len(data or b"")
                if problems or missing:
                    self._current = endpoint
            return Stamped(data, found.stamp.generation)
        if missing:
            return missing
        raise StoreError("; ".join(problems))

    def fail_over(self, tried: int) -> bool:
        """Turns to the next URL, unless there are no more than have been `tried`."""
        if tried >= len(self._endpoints):
            return False
        with self._lock:
            following = self._endpoints.index(self._current) + 1
            self._current = self._endpoints[following % len(self._endpoints)]
        return True

    def write(self, key: str, data: bytes, generation: bytes | None = None) -> bool:
        """With a `generation`, writes only if the object still has it, and says whether it did."""
        stamp = self._current.request(
            "write", key, lambda kv: kv.write(key, data, if_equal=generation)
        )
        if not stamp.generation and generation is None:
            raise StoreError(f"cannot write {key} in {self}; does the bucket exist?")
        return bool(stamp.generation)

    def create(self, key: str, data: bytes) -> bool:
        """Writes a key unless it exists. Returns whether it now holds `data`."""
        found = self.read_stamped(key)
        if found.data is None:
            if self.write(key, data, found.generation):
                return True
            # A missing bucket, and a write that landed but was retried, both look like losing.
            found = self.read_stamped(key)
        if found.data is None:
            raise StoreError(f"cannot write {key} in {self}; does the bucket exist?")
        return found.data == data

    def list(self, prefix: str) -> Sequence[str]:
        found = self._current.request("list", prefix, lambda kv: kv.list(_under(prefix)))
        return sorted(key.decode(errors="replace") for key in found)

    def delete(self, start: str, stop: str | None = None) -> None:
        """Deletes from `start` up to `stop`, or else everything that begins with `start`."""
        span = ts.KvStore.KeyRange(start, stop) if stop else _under(start)
        self._current.request("delete", start, lambda kv: kv.delete_range(span))

    def check_writable(self) -> None:
        if len(self._endpoints) > 1 or self.is_relay:
            raise UsageError(f"{self} is read-only; use the store itself, not its relays")

    def check_atomic(self) -> None:
        """Raises unless creating one key twice fails the second time, which commits rely on."""
        folder = f"probes/{secrets.token_hex(16)}/"
        key = f"{folder}key"
        missing = self.read_stamped(key).generation
        self.create(key, b"first")
        self.write(key, b"second", missing)
        atomic = self.read(key) == b"first"
        self.delete(folder)
        if not atomic:
            raise StoreError(
                f"{self} overwrites an object when asked only to create it, so two publishers "
                "could corrupt a stream; use a store with conditional writes (If-None-Match)"
            )


def _under(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))


def _brief(error: Exception) -> str:
    """tensorstore appends its source locations and its spec, which may hold a token."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0][:500]
