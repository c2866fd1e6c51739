"""The HTTP client for one vLLM server. Its errors say what to do."""

import base64
import contextlib
import http.client
import io
import json
import math
import os
import re
import resource
import socket
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec
import numpy as np

from jdelta.errors import JdeltaError, UsageError
from jdelta.notices import printable
from jdelta.vllm import protocol
from jdelta.vllm.protocol import Status

KEY_VARIABLE = "VLLM_API_KEY"
_CONNECT_SECONDS = 5.0
_QUICK_SECONDS = 30.0  # For a request that waits only for the engine's step.
_MAX_ANSWER_BYTES = 4 << 20
_ROUTE_BYTES = 4096  # The most that one token's experts take in an answer.
_MAX_MESSAGE = 1000  # Characters of a server's text in an error.
_OPEN_FILES = 65536  # Each request in flight has a connection, and the usual limit is 1,024.
_LEAST_TEMPERATURE = 0.01  # vLLM raises any lower one to this, 0 aside.
_PROBED_TOKENS = 5
_MINUS_INFINITY = -9999.0  # As vLLM writes it in JSON.
_ROUNDING = 1e-3  # Of a log-probability.

# What vLLM puts around an error on its way from a worker.
_WRAPPING = re.compile(
    r"^Call to \w+ method failed: |Worker failed with error '|', please check the stack trace.*"
)
_COMPLETIONS = "/v1/completions"
_GENERATE = "/inference/v1/generate"  # The only route that streams, and gives experts too.
_ROUTE_FLAGS = {
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
    _COMPLETIONS: "a model that generates text",
    _GENERATE: "--enable-scale-out",
}
_UNAVAILABLE = (429, 502, 503, 504)  # From a full server, or a proxy whose server is not up.


class ServerError(JdeltaError):
    """Raised when a server refuses a request, or fails at it."""


class DownError(ServerError):
    """Raised when a server cannot be reached, or does not answer in time."""


class NoRouteError(ServerError):
    """Raised when a server does not have a route."""


class Sampling(NamedTuple):
    """How to sample a completion. No default of a server's applies, as every field is sent."""

    model: str | None  # An adapter's name, or None for the server's own model.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    stream_interval: int = 1  # Tokens in a chunk.

    def check(self, needs_logprobs: bool) -> None:
        """Raises if vLLM cannot sample so, or cannot give log-probabilities that are needed."""
        if 0 < self.temperature < _LEAST_TEMPERATURE:
            raise UsageError(
                f"vLLM needs a temperature of at least {_LEAST_TEMPERATURE}, not {self.temperature}"
            )
        if needs_logprobs and not self.logprobs_modes():
            raise UsageError(
                "vLLM has no log-probabilities that are after temperature and before top_k, top_p, "
                "min_p and repetition_penalty; leave out either, or set "
                "vllm_importance_sampling_correction=False"
            )

    def logprobs_modes(self) -> list[str]:
        """Returns each `--logprobs-mode` that gives log-probabilities after temperature alone.

        vLLM's raw ones come before all the settings, and its processed ones after all.
        """
        is_truncated = self.top_k > 0 or self.top_p < 1 or self.min_p > 0
        is_right = {
            "raw_logprobs": self.temperature in (0, 1),
            "processed_logprobs": not is_truncated and self.repetition_penalty == 1,
        }
        return [mode for mode in is_right if is_right[mode]]

    def request(self, prompt: list[int], max_tokens: int, seed: int) -> dict[str, Any]:
        """Returns the body of a request for token ids, which needs no tokenizer on the server."""
        return self._asdict() | {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "seed": seed,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "watermarking": False,
            "ignore_eos": True,  # The server's own. Those in `stop_token_ids` still end it.
            "logprobs": 0 if self.logprobs_modes() else None,  # 0 gives the sampled token's.
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
            "stream": True,
        }


def as_token_request(body: dict[str, Any]) -> dict[str, Any]:
    """Turns a `Sampling.request` into the body that vLLM's route for tokens takes."""
    outer = ("model", "prompt", "stream")
    params = {k: x for k, x in body.items() if not (k in outer or k.startswith("return_"))}
    return {
        "model": body["model"],
        "token_ids": body["prompt"],
        "sampling_params": params,
        "stream": True,
    }


class _TokenLogprob(msgspec.Struct):
    logprob: float


class Logprobs(msgspec.Struct):
    """The `logprobs` of a `Chunk`. The server's `--logprobs-mode` decides what they mean."""

    token_logprobs: list[float] = []
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")  # Left as JSON, since it is seldom read.
    content: list[_TokenLogprob] | None = None  # As the route for tokens gives them.

    def __post_init__(self) -> None:
        self.token_logprobs = self.token_logprobs or [x.logprob for x in self.content or ()]


class VersionSpan(msgspec.Struct):
    """A range of a completion's tokens, and the `weight_version` that sampled them."""

    version: str
    start: int
    end: int


class Chunk(msgspec.Struct):
    """The next tokens of a streamed completion."""

    token_ids: list[int]
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    weight_versions: list[VersionSpan] | None = None  # Only in the last, for all the tokens.
    routed_experts: bytes | None = None  # Likewise, from a server that gives them.

    def routes(self) -> np.ndarray | None:
        """Returns any experts of all but the request's last token: [tokens, layers, top_k]."""
        if not self.routed_experts:
            return None
        with _reading(_GENERATE):
            return np.lib.format.read_array(io.BytesIO(self.routed_experts))


class _Event(msgspec.Struct):
    choices: list[Chunk] = []
    error: Any = None


def open_session() -> aiohttp.ClientSession:
    """Returns a session for `Client.complete`, with no limit on connections or on their time."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it says.
            most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return aiohttp.ClientSession(
        # Closing its connection is what aborts a request, so none is shared.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],
        auto_decompress=False,
        trust_env=False,
    )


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
        self._sockets: set[socket.socket] = set()  # Of the calls in progress.
        self._is_closed = False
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

    def status(self, seconds: float | None = None) -> Status:
        """Asks the plug-in what the server holds. `seconds` replaces the usual timeout."""
        try:
            return self._call(protocol.STATUS, {}, seconds)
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
        return self._call(protocol.UPDATE, update_info, self._timeout)

    def adapter_path(self, name: str, seconds: float | None = None) -> str | None:
        """Returns the folder from which the server loaded an adapter, or None if it lacks it."""
        with _reading("/v1/models"):
            models = json.loads(self._request("/v1/models", None, seconds))["data"]
            return next((x["root"] for x in models if x["id"] == name and x["parent"]), None)

    def model(self) -> str:
        """Returns the name or the folder of the model that the server was started with."""
        with _reading("/v1/models"):
            return self._as_text(str(json.loads(self._request("/v1/models"))["data"][0]["root"]))

    def load_adapter(self, name: str, path: str) -> None:
        """Loads an adapter, in place of any with that name."""
        body = {"lora_name": name, "lora_path": path, "load_inplace": True}
        self._request("/v1/load_lora_adapter", body, self._timeout)

    def is_sleeping(self) -> bool:
        """Returns whether it is asleep or paused, which vLLM's own route does not tell apart."""
        with contextlib.suppress(NoRouteError), _reading("/is_sleeping"):
            return bool(json.loads(self._request("/is_sleeping"))["is_sleeping"])
        return False  # Without the routes for development, nothing can put it to sleep.

    async def complete(
        self, session: aiohttp.ClientSession, body: dict[str, Any], with_routes: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Posts a `Sampling.request`, and yields the chunks of its answer. Closing aborts it."""
        route, left = _GENERATE if with_routes else _COMPLETIONS, body["max_tokens"]
        data = msgspec.json.encode(as_token_request(body) if with_routes else body)
        most = _MAX_ANSWER_BYTES + len(data)  # The first event repeats the prompt.
        most += with_routes * _ROUTE_BYTES * (len(body["prompt"]) + left)
        try:
            async with session.post(
                self.name + route, data=data, headers=self._headers, allow_redirects=False
            ) as response:
                pending = bytearray()
                async for received in response.content.iter_any():
                    pending += received
                    if len(pending) > most:
                        raise ServerError(f"its answer to {route} has too long a line")
                    if response.status == http.HTTPStatus.OK and b"\n" in received:
                        *lines, pending = pending.split(b"\n")
                        for chunk in (x for line in lines for x in self._chunks_in(bytes(line))):
                            left -= len(chunk.token_ids)
                            _check(chunk, left, body["logprobs"])
                            yield chunk
                            if chunk.finish_reason:
                                return
        except (OSError, aiohttp.ClientError) as error:
            raise self._unreachable(error) from None
        if response.status != http.HTTPStatus.OK:
            raise self._refusal(route, response.status, bytes(pending))
        raise ServerError(f"its answer to {route} ended before the completion did")

    async def check_logprobs(self, session: aiohttp.ClientSession, sampling: Sampling) -> None:
        """Samples a token, and raises if log-probabilities would not mean what they should."""
        mode, wanted = await self._logprobs_mode(session, sampling.model), sampling.logprobs_modes()
        if wanted and mode not in wanted:
            raise ServerError(
                f"it returns {mode}, which with the run's sampling settings would give wrong "
                f"importance weights; start it with --logprobs-mode {wanted[0]}"
            )

    async def gives_routes(self, session: aiohttp.ClientSession, model: str | None) -> bool:
        """Samples a token, and returns whether the server said which experts it used."""
        body = Sampling(model).request([0], 1, seed=0)
        try:
            return any([x.routed_experts async for x in self.complete(session, body, True)])
        except DownError:
            raise
        except ServerError:  # The route for tokens is off by default.
            return False

    def close(self) -> None:
        """Makes every call that blocks a thread fail at once, now and later."""
        self._is_closed = True
        for sock in self._sockets.copy():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    async def _logprobs_mode(self, session: aiohttp.ClientSession, model: str | None) -> str:
        """Returns the server's `--logprobs-mode`, which one sampled token gives away.

        Only the likeliest token is allowed, so the processed modes give the others no chance.
        """
        body = Sampling(model, top_k=1).request([0], 1, seed=0) | {"logprobs": _PROBED_TOKENS}
        async with contextlib.aclosing(self.complete(session, body)) as chunks:
            logprobs = (await anext(chunks)).logprobs or Logprobs([])
        with _reading(_COMPLETIONS):
            top = msgspec.json.decode(logprobs.top_logprobs, type=list[dict[str, float]])[0]
            best, worst = max(top.values()), min(top.values())
        are_normalised = best <= _ROUNDING and sum(map(math.exp, top.values())) <= 1 + _ROUNDING
        if worst > _MINUS_INFINITY:
            return "raw_logprobs" if are_normalised else "raw_logits"
        are_normalised &= best >= -math.log(_PROBED_TOKENS)  # The likeliest may be tied.
        return "processed_logprobs" if are_normalised else "processed_logits"

    def _chunks_in(self, line: bytes) -> list[Chunk]:
        """Parses one line of a stream of server-sent events."""
        if not line.startswith(b"data: {"):
            return []
        text = line.removeprefix(b"data: ")
        with _reading(_COMPLETIONS):
            event = msgspec.json.decode(text, type=_Event)
        if event.error is not None:  # It came after the status line, which said that all was well.
            raise self._refusal(_COMPLETIONS, http.HTTPStatus.INTERNAL_SERVER_ERROR, text)
        return event.choices

    def _call(self, method: str, kwargs: dict[str, Any], seconds: float | None = None) -> Status:
        body = {"method": method, "kwargs": kwargs}
        answer = self._request("/collective_rpc", body, seconds)
        with _reading(method):
            return msgspec.convert(json.loads(answer)["results"][0], Status)

    def _request(self, route: str, body: Any = None, seconds: float | None = None) -> bytes:
        """Posts `body`, or without one gets the route. Returns the answer if it is a success."""
        seconds = seconds or min(self._timeout, _QUICK_SECONDS)
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        verb, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with contextlib.closing(kind(*self._address, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                sock = connection.sock
                sock.settimeout(seconds)
                self._sockets.add(sock)
                try:
                    if self._is_closed:
                        raise DownError("its client is closed")
                    connection.request(verb, self._prefix + route, data, self._headers)
                    response = connection.getresponse()
                    answer = response.read(_MAX_ANSWER_BYTES)
                except TimeoutError:
                    raise DownError(f"it did not answer within {seconds:g} s") from None
                finally:
                    self._sockets.discard(sock)
        except (OSError, http.client.HTTPException) as error:
            raise self._unreachable(error) from None
        if response.status != http.HTTPStatus.OK:
            raise self._refusal(route, response.status, answer)
        return answer

    def _unreachable(self, error: Exception) -> DownError:
        reason = self._as_text(getattr(error, "strerror", None) or str(error))
        return DownError(f"it cannot be reached: {reason}")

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
        kind = DownError if status in _UNAVAILABLE else ServerError
        return kind(text if is_vllms else f"it answered {route} with {status}: {text}")

    def _as_text(self, text: str) -> str:
        """Returns a server's text as one short line, with any credentials in it masked."""
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return printable(" ".join(text.split())[:_MAX_MESSAGE])


def _check(chunk: Chunk, tokens_left: int, logprobs_asked: int | None) -> None:
    logprobs = chunk.logprobs.token_logprobs if chunk.logprobs else []
    if tokens_left < 0:
        raise ServerError("it sent more tokens than it was asked for")
    if len(logprobs) != (0 if logprobs_asked is None else len(chunk.token_ids)):
        raise ServerError("it did not send one log-probability for each token")


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, msgspec.DecodeError):
        raise ServerError(f"its answer to {what} is not one that vLLM gives") from None
