"""Small servers on loopback that answer as vLLM with the plug-in does, and fail on request.

`tests/engines/test_serving.py` has the real ones.
"""

import contextlib
import dataclasses
import http.server
import json
import pathlib
import threading

import safetensors.numpy

from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.vllm import protocol
from jdelta.vllm.protocol import Status


class RefusalError(Exception):
    """Its arguments are a status and a message."""


class FakeVllm:
    """`before` maps a method or a route to a function that runs first, and may wait or raise."""

    def __init__(self):
        self.before = {}
        self.calls = []
        self.logins = set()
        self.released = threading.Event()  # At the end, for any call that hangs.
        self._port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        """Starts with nothing, as after a restart."""
        self.status, self.init_info, self.update_info = Status(), None, None
        self.adapter_path = self.adapter = None
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._server.fake, self._port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def set(self, **fields):
        self.status = dataclasses.replace(self.status, **fields)

    def hang_at(self, name):
        self.before[name] = self.released.wait

    def fail_at(self, name, message, status=500):
        def fail():
            raise RefusalError(status, message)

        self.before[name] = fail

    def answer(self, route, body):
        name = body["method"] if route == "/collective_rpc" else route
        self.calls.append(name)
        self.before.get(name, lambda: None)()
        match name:
            case "/init_weight_transfer_engine":
                self.init_info = body["init_info"]
                self.status = Status(stream=protocol.stream_name(self.init_info["url"]))
                self.set(scratch=self.init_info["scratch"])
            case protocol.UPDATE:
                self._update(body["kwargs"])
            case "/v1/load_lora_adapter":
                weights = pathlib.Path(body["lora_path"], "adapter_model.safetensors")
                self.adapter = safetensors.numpy.load_file(weights)
                self.adapter_path = body["lora_path"]
            case "/v1/models":
                card = {"id": "policy", "root": self.adapter_path, "parent": "base"}
                return {"data": [card] if self.adapter_path else []}
            case "/is_sleeping":
                raise RefusalError(404, "Not Found")
        return {"results": [dataclasses.asdict(self.status)]}

    def _update(self, info):
        stream = Stream(Store(self.init_info["url"]))
        commit = stream.version(stream.existing().id, info["version"])
        self.update_info = info
        self.set(version=commit.version, step=commit.step, digest=commit.digest)
        self.set(bytes_read=1000, paused_seconds=0.25)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.fake.logins.add(self.headers.get("Authorization"))
        try:
            status, answer = 200, self.server.fake.answer(self.path, body)
        except RefusalError as refusal:
            status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running(count):
    servers = [FakeVllm() for _ in range(count)]
    try:
        yield servers
    finally:
        for server in servers:
            server.released.set()
            server.stop()
