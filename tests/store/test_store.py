import http.server
import pathlib
import socket
import threading

import pytest

import jdelta
from jdelta.store import retention, specs
from jdelta.store.endpoint import UnavailableError
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from tests.arrays import assert_same, versions
from tests.servers import free_port, proxy, run_minio, serve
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


@pytest.mark.slow
def test_an_outage_is_waited_out_and_mentioned_once(s3_url, minio, monkeypatch, rng, caplog):
    with proxy(minio["AWS_ENDPOINT_URL"]) as (endpoint, down):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        with jdelta.Publisher(s3_url, store_timeout=600) as publisher:
            down.set()
            threading.Timer(16, down.clear).start()
            digest = publisher.publish(versions(rng, 1)[0]).result().digest
        assert jdelta.Subscriber(s3_url).sync().digest == digest
    (message,) = caplog.messages
    assert "503" in message
    assert "trying again for up to 600 s" in message


@pytest.mark.parametrize("status", [499, 520, 522, 524, 530])
def test_a_proxys_own_statuses_are_tried_again(s3_url, minio, monkeypatch, rng, status):
    """The store has done each of these requests, and only its answer is lost."""
    unlucky = {"GET", "PUT", "DELETE"}

    def once(method, _):
        return method in unlucky and (unlucky.discard(method) or status)

    with proxy(minio["AWS_ENDPOINT_URL"], after=once) as (endpoint, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        (report,) = publish(s3_url, versions(rng, 1))
        assert not unlucky
        unlucky.add("GET")
        assert jdelta.Subscriber(s3_url).sync().digest == report.digest


@pytest.mark.parametrize(("status", "error"), [(522, UnavailableError), (501, jdelta.StoreError)])
def test_a_status_in_front_of_a_relay(minio, status, error):
    with (
        proxy(minio["AWS_ENDPOINT_URL"], after=lambda *_: status) as (url, _),
        pytest.raises(jdelta.StoreError, match=str(status)) as caught,
    ):
        jdelta.Subscriber(url, store_timeout=0.3).sync()
    assert caught.type is error


@pytest.mark.parametrize(
    ("refused", "right"),
    [
        (("GET", 404), "s3:ListBucket"),
        (("PUT", 200), "s3:PutObject"),
        (("DELETE", 204), "s3:Delete"),
    ],
)
def test_a_right_that_the_role_lacks_is_named(s3_url, minio, monkeypatch, rng, refused, right):
    """AWS answers 403 for a missing key to a role that may not list, where MinIO answers 404."""
    publish(s3_url, versions(rng, 1))
    opening = jdelta.Publisher if refused[0] != "GET" else lambda x: jdelta.Subscriber(x).sync()
    with proxy(minio["AWS_ENDPOINT_URL"], after=lambda *x: x == refused and 403) as (endpoint, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        with pytest.raises(jdelta.StoreError, match=f"the role needs .*{right}"):
            opening(s3_url)


def test_a_wrong_key_is_not_blamed_on_the_role(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(jdelta.StoreError, match="SignatureDoesNotMatch") as caught:
        jdelta.Subscriber(s3_url).sync()
    assert "role" not in str(caught.value)


def test_a_silent_store_is_mentioned_before_the_timeout(impatient, caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(jdelta.StoreError):
        jdelta.Subscriber(s3_spec(listener.getsockname()[1]), store_timeout=0.5).sync()
    assert caplog.messages == ["s3://streams/run/ is slow to answer; waiting for up to 0.5 s"]


def test_a_bucket_in_another_region(minio, tmp_path, monkeypatch, rng):
    monkeypatch.setenv("MINIO_SITE_REGION", "eu-west-1")
    with run_minio(tmp_path) as variables:
        for name, value in (variables | {"AWS_REGION": "us-west-2"}).items():
            monkeypatch.setenv(name, value)
        (report,) = publish("s3://streams/run", versions(rng, 1))
        assert jdelta.Subscriber("s3://streams/run").sync().digest == report.digest


def test_a_redirect_to_another_region_as_aws_gives_it(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(
                404 if "/eu-west-1/" in self.headers.get("Authorization", "") else 301
            )
            self.send_header("x-amz-bucket-region", "eu-west-1")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    with serve(Handler) as port:
        assert Store(s3_spec(port) | {"aws_credentials": {"type": "environment"}}).read("a") is None


@pytest.mark.parametrize(
    ("published", "message"), [(0, "there is no stream in"), (1, "waiting for version 5 in")]
)
def test_a_long_wait_says_once_what_it_is_for(tmp_path, rng, impatient, caplog, published, message):
    if published:
        publish(tmp_path, versions(rng, published))
    with pytest.raises(jdelta.WaitError):
        jdelta.Subscriber(tmp_path).sync(5, timeout=1)
    assert [said.startswith(f"{message} {tmp_path}") for said in caplog.messages] == [True]


def test_the_manual_gives_the_mount_option_for_nfs():
    manual = pathlib.Path(__file__).parents[2] / "docs" / "operations.md"
    assert "lookupcache=positive" in manual.read_text()
