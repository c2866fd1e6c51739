import http.server
import socket

import pytest

import jdelta
from jdelta.store import retention, specs
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from tests.arrays import assert_same, versions
from tests.servers import free_port, serve
from tests.sync.streams import publish


def s3_spec(port):
    return {
        "driver": "s3",
        "bucket": "streams",
        "path": "run",
        "endpoint": f"http://127.0.0.1:{port}",
        "aws_region": "us-east-1",
        "aws_credentials": {"type": "anonymous"},
    }


def test_a_stream_on_s3(s3_url, rng, small_chunks):
    assert specs.make(s3_url)["endpoint"].startswith("http://127.0.0.1:")
    trees, subscriber = versions(rng, 7), jdelta.Subscriber(s3_url)
    publish(s3_url, trees[:2])
    subscriber.sync()
    publish(s3_url, trees[2:], snapshot_every=3, keep=2)
    assert subscriber.sync().version == 6
    assert_same(subscriber.params, trees[6])
    store = Store(s3_url)
    head = Stream(store).existing()
    assert head.oldest == 3
    assert not store.list(f"{head.id}/versions/000000000002/")
    assert retention.collect(Stream(store), keep=1).versions_deleted == 3

    part = next(key for key in store.list(f"{head.id}/snapshots/") if key.endswith("safetensors"))
    store.write(part, store.read(part)[:-1])
    with pytest.raises(jdelta.FormatError, match=f"{part}.* is truncated"):
        jdelta.Subscriber(s3_url).sync()


def test_one_of_two_publishers_wins_on_s3(s3_url, rng):
    with jdelta.Publisher(s3_url) as first, jdelta.Publisher(s3_url) as second:
        futures = [
            p.publish(tree) for p, tree in zip((first, second), versions(rng, 2), strict=True)
        ]
        assert {type(future.exception()) for future in futures} == {
            type(None),
            jdelta.ConflictError,
        }


def test_a_missing_bucket(s3_url):
    with pytest.raises(jdelta.StoreError, match="does the bucket exist"):
        jdelta.Publisher("s3://missing/run")


def test_a_store_that_ignores_conditions_is_refused():
    objects = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status, body=b""):
            self.send_response(status)
            self.send_header("ETag", f'"{hash(objects.get(self.path)):x}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_GET(self):
            if "?" in self.path:
                self.answer(200, b"<ListBucketResult></ListBucketResult>")
            else:
                self.answer(200 if self.path in objects else 404, objects.get(self.path, b""))

        do_HEAD = do_GET

        def do_PUT(self):
            objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200)

    with serve(Handler) as port, pytest.raises(jdelta.StoreError, match="conditional writes"):
        jdelta.Publisher(s3_spec(port))


@pytest.mark.parametrize("silent", [False, True])
def test_a_dead_or_silent_store_is_an_error(silent):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spec = s3_spec(listener.getsockname()[1] if silent else free_port())
        with pytest.raises(jdelta.StoreError, match="s3://streams/run/"):
            jdelta.Publisher(spec, store_timeout=0.3)
        with pytest.raises(jdelta.StoreError, match="cannot read head"):
            jdelta.Subscriber(spec, store_timeout=0.3).sync()


def test_a_gs_url_becomes_a_spec():
    spec = specs.make("gs://bucket/a/b")
    assert (spec["driver"], spec["bucket"], spec["path"]) == ("gcs", "bucket", "a/b/")
