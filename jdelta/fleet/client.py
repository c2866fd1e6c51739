"""The HTTP client for one vLLM server. Its errors say what to do."""

import base64
import contextlib
import http.client
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from jdelta.errors import JdeltaError, UsageError
from jdelta.notices import printable
from jdelta.vllm import protocol
from jdelta.vllm.protocol import Status

KEY_VARIABLE = "VLLM_API_KEY"
_CONNECT_SECONDS = 5.0
_QUICK_SECONDS = 30.0  # For a request that waits only for the engine's step.
_MAX_ANSWER_BYTES = 4 << 20
_MAX_MESSAGE = 1000  # Characters of a server's text in an error.

# What vLLM puts around an error on its way from a worker.
_WRAPPING = re.compile(
    r"^Call to \w+ method failed: |Worker failed with error '|', please check the stack trace.*"
)
_ROUTE_FLAGS = {"/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"}


class ServerError(JdeltaError):
    """Raised when a server refuses a request, or fails at it."""


class DownError(ServerError):
    """Raised when a server cannot be reached, or does not answer in time."""


class NoRouteError(ServerError):
    """Raised when a server does not have a route."""


class Client:
    """Calls the routes of one server. It uses no proxy and follows no redirect."""

    def __init__(self, url: str, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and not parts.query
        except ValueError:
            is_usable = False
        if not is_usable:
            shown = url.rpartition("@")[2].partition("?")[0]
            raise UsageError(f"a server's URL is like http://host:8000, and {shown!r} is not")
        self._is_secure = parts.scheme == "https"
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")  # As OpenAI's clients take it.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._prefix}"
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):  # Python's refusal would quote it.
            raise UsageError(f"{KEY_VARIABLE} must be one line of ASCII")
        self._secrets = [key]
        if parts.username is not None:  # For a proxy in front of the server.
            password = unquote(parts.password or "")
            login = base64.b64encode(f"{unquote(parts.username)}:{password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
            self._secrets += [login, password]
        elif key:
            self._headers["Authorization"] = f"Bearer {key}"

    def status(self) -> Status:
        """Asks the plug-in what the server holds."""
        try:
            return self._call(protocol.STATUS, {})
        except ServerError as error:
            if protocol.STATUS not in str(error):  # The workers were asked, and lack the method.
                raise
            raise ServerError(
                "it is not running jdelta's plug-in; install this release of jdelta beside vLLM, "
                """and start it with --weight-transfer-config '{"backend": "jdelta"}'"""
            ) from None

    def init(self, init_info: dict[str, Any]) -> None:
        """Tells the plug-in which stream to read."""
        self._request("/init_weight_transfer_engine", {"init_info": init_info})

    def stage(self, version: int) -> Status:
        """Has the plug-in start to download a version."""
        return self._call(protocol.STAGE, {"version": version})

    def update(self, update_info: dict[str, Any]) -> Status:
        """Has the plug-in pause the server, update it and resume it."""
        return self._call(protocol.UPDATE, update_info, is_slow=True)

    def adapter_path(self, name: str) -> str | None:
        """Returns the folder from which the server loaded an adapter, or None if it lacks it."""
        with _reading("/v1/models"):
            models = json.loads(self._request("/v1/models"))["data"]
            return next((x["root"] for x in models if x["id"] == name and x["parent"]), None)

    def load_adapter(self, name: str, path: str) -> None:
        """Loads an adapter, in place of any with that name."""
        body = {"lora_name": name, "lora_path": path, "load_inplace": True}
        self._request("/v1/load_lora_adapter", body, is_slow=True)

    def is_sleeping(self) -> bool:
        """Returns whether it is asleep or paused, which vLLM's own route does not tell apart."""
        with contextlib.suppress(NoRouteError), _reading("/is_sleeping"):
            return bool(json.loads(self._request("/is_sleeping"))["is_sleeping"])
        return False  # Without the routes for development, nothing can put it to sleep.

    def _call(self, method: str, kwargs: dict[str, Any], *, is_slow: bool = False) -> Status:
        body = {"method": method, "kwargs": kwargs}
        answer = self._request("/collective_rpc", body, is_slow=is_slow)
        with _reading(method):
            return msgspec.convert(json.loads(answer)["results"][0], Status)

    def _request(self, route: str, body: Any = None, *, is_slow: bool = False) -> bytes:
        """Posts `body`, or without one gets the route. Returns the answer if it is a success."""
        seconds = self._timeout if is_slow else min(self._timeout, _QUICK_SECONDS)
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        verb, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with contextlib.closing(kind(*self._address, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(seconds)
                try:
                    connection.request(verb, self._prefix + route, data, self._headers)
                    response = connection.getresponse()
                    answer = response.read(_MAX_ANSWER_BYTES)
                except TimeoutError:
                    raise DownError(f"it did not answer within {seconds:g} s") from None
        except (OSError, http.client.HTTPException) as error:
            reason = self._as_text(getattr(error, "strerror", None) or str(error))
            raise DownError(f"it cannot be reached: {reason}") from None
        if response.status != http.HTTPStatus.OK:
            raise self._refusal(route, response.status, answer)
        return answer

    def _refusal(self, route: str, status: int, answer: bytes) -> ServerError:
        try:
            message, is_vllms = str(json.loads(answer)["error"]["message"]), True
        except (ValueError, LookupError, TypeError):
            message, is_vllms = answer.decode(errors="replace"), False
        if status == http.HTTPStatus.UNAUTHORIZED:
            return ServerError(f"it refused the login; set {KEY_VARIABLE} to its --api-key")
        # vLLM answers 404 for an adapter's folder that it cannot find, too.
        if status == http.HTTPStatus.NOT_FOUND and (message == "Not Found" or not is_vllms):
            flags = _ROUTE_FLAGS.get(route, "VLLM_SERVER_DEV_MODE=1")
            return NoRouteError(f"it has no route {route}; start vLLM with {flags}")
        text = self._as_text(_WRAPPING.sub("", message))
        return ServerError(text if is_vllms else f"it answered {route} with {status}: {text}")

    def _as_text(self, text: str) -> str:
        """Returns a server's text as one short line, with any credentials in it masked."""
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return printable(" ".join(text.split())[:_MAX_MESSAGE])


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError):
        raise ServerError(f"its answer to {what} is not one that vLLM gives") from None
