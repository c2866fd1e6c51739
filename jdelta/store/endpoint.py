"""One attempt at a request to a store or a relay, and what its failure means."""

import contextlib
import math
import re
import time
from collections.abc import Callable
from typing import Any

import tensorstore as ts

from jdelta import notices
from jdelta.errors import FormatError, StoreError, UsageError
from jdelta.store import keys, specs
from jdelta.store.specs import Url

Send = Callable[[ts.KvStore], ts.Future]

REST_SECONDS = 1.0  # Before one that has failed is asked again. It doubles if it soon fails anew.
_MOST_REST_SECONDS = 300.0

# tensorstore raises `ValueError` for everything, so its messages are all that tell causes apart.
_PASSING = ("ABORTED", "UNAVAILABLE", "DEADLINE_EXCEEDED")
_FULL = ("RESOURCE_EXHAUSTED", "http_response_code='507'", "Disk quota exceeded")
_WRONG_REGION = ("http_response_code='301'", "PermanentRedirect", "AuthorizationHeaderMalformed")
_STATUS = re.compile(r"\[(?:http_response_code='|HTTP code )(\d{3})")
# tensorstore knows only the standard statuses. Proxies add others, as Cloudflare does from 520 on.
_PASSING_STATUSES = {499, *range(500, 600)} - {501, 505}

_S3_RIGHTS = {
    "read": "s3:GetObject, and s3:ListBucket, without which S3 hides that a key is missing",
    "write": "s3:PutObject",
    "list": "s3:ListBucket",
    "delete": "s3:ListBucket and s3:DeleteObject",
}
_GCS_RIGHTS = {
    "read": "storage.objects.get",
    "write": "storage.objects.create, and storage.objects.delete to replace an object",
    "list": "storage.objects.list",
    "delete": "storage.objects.list and storage.objects.delete",
}
_BAD_LOGIN = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "RequestTimeTooSkewed")


class UnavailableError(StoreError):
    """An error for a store that is busy, down or silent, which may pass."""


class FullError(StoreError):
    """An error for a store that has no room."""


class Endpoint:
    """One store or relay."""

    def __init__(self, url: Url, timeout: float) -> None:
        self._timeout = timeout
        self._warnings = notices.Once()
        spec = specs.make(url.spec() if isinstance(url, ts.KvStore) else url)
        self.name = specs.describe(spec)
        self.is_relay = spec.get("driver") == "http"
        self.is_local = spec.get("driver") in ("file", "memory")
        self._rights = {"s3": _S3_RIGHTS, "gcs": _GCS_RIGHTS}.get(spec.get("driver", ""), {})
        self._discovering: ts.KvStore | None = None  # The same, but it asks for its region.
        self._left_at = -math.inf
        self._rest = REST_SECONDS
        self._probe: ts.Future | None = None  # A read of its head, since it was left.
        self._probed_at = -math.inf
        if isinstance(url, ts.KvStore):  # Used as it is, as it may share its context.
            self._store = url if not url.path or url.path.endswith("/") else url + "/"
        else:
            self._store = self._open(spec)
            if spec.pop("aws_region", None):
                self._discovering = self._open(spec)

    def request(self, verb: str, key: str, send: Send) -> Any:
        """Makes one attempt at a request, and turns its failure into one of jdelta's errors.

        Every operation on a store goes through here.
        """
        store = self._store
        future = send(store)
        try:
            return self._await(future)
        except (ValueError, OSError, RuntimeError) as error:
            what = f"cannot {verb} {key} in {self.name}"
            if not future.done():  # tensorstore waits for a silent server forever.
                future.cancel()
                raise UnavailableError(f"{what}: no answer within {self._timeout:g} s") from None
            message, reason = str(error), _brief(error)
        if message.startswith("OUT_OF_RANGE"):
            raise FormatError(f"{key} in {self.name} is truncated")
        # AWS_REGION is where the program runs, which need not be where the bucket is. It is tried
        # first, since asking takes a global endpoint that some networks cannot reach.
        can_ask = self._discovering is not None and store is not self._discovering
        if can_ask and any(sign in message for sign in _WRONG_REGION):
            assert self._discovering is not None
            self._store = self._discovering
            return self.request(verb, key, send)
        if any(sign in message for sign in _FULL):
            raise FullError(f"{what}: {reason}")
        status = max(map(int, _STATUS.findall(message)), default=None)
        if message.startswith(_PASSING) or status in _PASSING_STATUSES:
            raise UnavailableError(f"{what}: {reason}")
        if status == 403 and self._rights and not any(sign in message for sign in _BAD_LOGIN):
            rights = self._rights.get(verb, self._rights["read"])  # Opening an array reads it.
            raise StoreError(f"{what}: the role needs {rights}. {reason}")
        raise StoreError(f"{what}: {reason}")

    def leave(self) -> None:
        """Notes that reads have gone elsewhere, since this one failed them."""
        now = time.monotonic()
        is_again = now - self._left_at < 2 * _MOST_REST_SECONDS
        self._rest = min(2 * self._rest, _MOST_REST_SECONDS) if is_again else REST_SECONDS
        self._left_at = now
        self._probe = None

    def is_back(self) -> bool:
        """Returns whether it has served a head since it was left. It probes, and never waits."""
        probe = self._probe
        is_answered = probe is None or probe.done()
        if probe and is_answered and not probe.exception() and probe.result().state == "value":
            return True
        now = time.monotonic()
        interval = REST_SECONDS if is_answered else self._timeout
        if now >= max(self._left_at + self._rest, self._probed_at + interval):
            self._probe = self._store.read(keys.HEAD)  # Dropping the last one cancels it.
            self._probed_at = now
        return False

    def _await(self, future: ts.Future) -> Any:
        """Returns a future's result within the timeout, and warns if it is slow to come."""
        if self._timeout <= 2 * notices.PATIENCE_SECONDS:
            return future.result(self._timeout)
        with contextlib.suppress(TimeoutError):
            return future.result(2 * notices.PATIENCE_SECONDS)
        message = f"{self.name} is slow to answer; waiting for up to {self._timeout:g} s"
        self._warnings.warn(message)
        return future.result(self._timeout - 2 * notices.PATIENCE_SECONDS)

    def _open(self, spec: dict[str, Any]) -> ts.KvStore:
        try:
            return ts.KvStore.open(spec).result(self._timeout)
        except ValueError as error:
            raise UsageError(f"cannot open {self.name}: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    """Returns tensorstore's message less its source locations and spec, which may hold a token."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0][:500]
