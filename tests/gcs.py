"""A small fake of Google Cloud Storage on loopback, after the JSON API's reference.

It has the four methods of `objects` that tensorstore calls: get, insert, delete and list.
"""

import contextlib
import http.server
import itertools
import json
import re
import threading
import time
import uuid
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.servers import serve

BUCKET = "streams"
_PAGE = 20  # GCS lists up to 1,000 objects at a time, and may list fewer.
_PATH = re.compile(r"(?:/upload)?/storage/v1/b/([^/]+)/o(?:/(.+))?")


class Request(NamedTuple):
    method: str
    name: str | None  # The object's. A listing has none.
    time: float  # When it arrived, by `time.monotonic`.
    status: int
    size: int  # Of the answer's body.


class Stored(NamedTuple):
    data: bytes
    generation: int


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple[tuple[str, object], ...] = ()


class Gcs:
    """One bucket. A test may look at and change its `objects`, and read its `requests`."""

    def __init__(self):
        self.objects = {}
        self.requests = []
        self.strays = []  # Paths that are not the JSON API's, such as the metadata server's.
        self.before = lambda method, name: None  # Runs in each request's own thread.
        self._generations = itertools.count(1_700_000_000_000_000)
        self._written = {}
        self._lock = threading.Lock()

    def put(self, name, data):
        self.objects[name] = Stored(data, next(self._generations))

    def answer(self, method, target, byte_range, body):
        url = urlsplit(target)
        if not (match := _PATH.fullmatch(url.path)):
            self.strays.append(url.path)
            return _error(404, "notFound", "Not Found")
        query = dict(parse_qsl(url.query))
        name = unquote(match[2]) if match[2] else query.get("name")
        arrived = time.monotonic()
        self.before(method, name)
        with self._lock:
            if match[1] != BUCKET:
                answer = _error(404, "notFound", "The specified bucket does not exist.")
            elif name is None:
                answer = self._list(query)
            elif method == "GET":
                answer = self._get(name, query, byte_range)
            else:
                answer = self._change(method, name, query, body)
            self.requests.append(Request(method, name, arrived, answer.status, len(answer.body)))
        return answer

    def _list(self, query):
        start = query.get("pageToken") and bytes.fromhex(query["pageToken"]).decode()
        start = start or query.get("startOffset", "")
        end = query.get("endOffset")
        names = sorted(n for n in self.objects if start <= n and (end is None or n < end))
        page = {"kind": "storage#objects"}
        if names:
            page["items"] = [self._resource(name) for name in names[:_PAGE]]
        if names[_PAGE:]:
            page["nextPageToken"] = names[_PAGE].encode().hex()
        return _json(200, page)

    def _get(self, name, query, byte_range):
        if name not in self.objects:
            return _error(404, "notFound", f"No such object: {BUCKET}/{name}")
        data, generation = self.objects[name]
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return _error(412, "conditionNotMet", "A precondition did not hold.")
        if query.get("ifGenerationNotMatch") == str(generation):
            return Answer(304)
        if query.get("alt") != "media":
            return _json(200, self._resource(name))
        headers = (("x-goog-generation", generation), ("x-goog-metageneration", 1))
        if byte_range is None:
            return Answer(200, data, headers)
        first, last = byte_range.removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(data) - int(last), 0)
        stop = min(int(last) + 1, len(data)) if first and last else len(data)
        if start >= len(data):
            return _error(416, "requestedRangeNotSatisfiable", "The range cannot be satisfied.")
        where = ("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
        return Answer(206, data[start:stop], (*headers, where))

    def _change(self, method, name, query, body):
        generation = self.objects[name].generation if name in self.objects else 0
        if method == "DELETE" and not generation:
            return _error(404, "notFound", f"No such object: {BUCKET}/{name}")
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return _error(412, "conditionNotMet", "A precondition did not hold.")
        if method == "DELETE":
            del self.objects[name]
            return Answer(204)
        if name in self._written and time.monotonic() - self._written[name] < 1:
            message = f"The object {name} exceeded the rate limit for object mutation operations."
            return _error(429, "rateLimitExceeded", message)
        self._written[name] = time.monotonic()
        self.put(name, body)
        return _json(200, self._resource(name))

    def _resource(self, name):
        data, generation = self.objects[name]
        numbers = {"generation": str(generation), "metageneration": "1", "size": str(len(data))}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, **numbers}


def _json(status, value):
    return Answer(status, json.dumps(value).encode(), (("Content-Type", "application/json"),))


def _error(status, reason, message):
    details = [{"domain": "global", "reason": reason, "message": message}]
    return _json(status, {"error": {"code": status, "message": message, "errors": details}})


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    gcs: Gcs

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.gcs.answer(self.command, self.path, self.headers.get("Range"), body)
        with contextlib.suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in (*answer.headers, ("Content-Length", len(answer.body))):
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(answer.body)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def gcs_address():
    with serve(_Handler) as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture
def gcs(gcs_address, monkeypatch):
    """An empty fake, to which every `gs://` URL of this process and its children leads."""
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://{gcs_address}")
    # Given a token, tensorstore looks for no credentials. If it ever did, it would find no file,
    # and would take the fake for the metadata server.
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "dummy")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", "/dev/null")
    monkeypatch.setenv("GCE_METADATA_ROOT", gcs_address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _Handler.gcs = fake = Gcs()
    yield fake
    assert not fake.strays


@pytest.fixture
def gs_url(gcs):
    return f"gs://{BUCKET}/{uuid.uuid4().hex}"
