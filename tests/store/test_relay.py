import concurrent.futures
import contextlib
import functools
import http.server
import shutil
import threading
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import jdelta
from jdelta.store import endpoint
from jdelta.store.kv import Store
from jdelta.store.relay_cache import BLOCK_BYTES
from tests.arrays import assert_same, versions
from tests.servers import get, serve, wait_for
from tests.sync.streams import corrupt, folder, intercepted, parts, publish

SHAPES = {"a": (1000, 1000), "b": (500, 1000)}


@pytest.fixture
def gated(tmp_path):
    """Serves `tmp_path` over HTTP, holding back all but the first block of a part until told."""
    gate = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path.lstrip("/")
            if not path.is_file():
                return self.send_error(404)
            data = path.read_bytes()
            asked = self.headers.get("Range", f"bytes=0-{len(data) - 1}")
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            if first > BLOCK_BYTES:
                gate.wait(120)
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            return self.wfile.write(data[first : last + 1])

    with serve(Handler) as port:
        yield f"http://127.0.0.1:{port}", gate
        gate.set()


def status(url, **headers):
    try:
        get(url, **headers)
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def test_sixteen_subscribers_cost_the_root_link_one_copy(tmp_path, rng, relays):
    trees, root = versions(rng, 4, SHAPES), relays(tmp_path)
    middles = [relays(root.url) for _ in range(2)]
    subscribers = [jdelta.Subscriber(middles[i % 2].url) for i in range(16)]
    sent = 0
    with jdelta.Publisher(tmp_path) as publisher, concurrent.futures.ThreadPoolExecutor(16) as pool:
        for version, tree in enumerate(trees):
            waiting = [pool.submit(subscriber.sync, version, 120) for subscriber in subscribers]
            sent += publisher.publish(tree).result().bytes
            assert all(future.result().version == version for future in waiting)
    for subscriber in subscribers:
        assert_same(subscriber.params, trees[-1])
    assert sent <= root.stats()["bytes_in"] < 1.02 * sent
    assert root.stats()["bytes_out"] < 2.04 * sent
    assert middles[0].stats()["bytes_out"] > 7.9 * sent


def test_killing_a_middle_relay_mid_transfer_loses_nothing(tmp_path, rng, relays, gated):
    (upstream, gate), trees = gated, versions(rng, 2, SHAPES)
    publish(tmp_path, trees)
    root = relays(upstream)
    middle = relays(root.url)
    leaf = relays(middle.url, root.url)
    subscribers = [jdelta.Subscriber([middle.url, root.url]), jdelta.Subscriber(leaf.url)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(subscriber.sync) for subscriber in subscribers]
        # The first block gets through all three relays while the rest has yet to reach the root.
        wait_for(lambda: leaf.stats()["bytes_out"] > BLOCK_BYTES, "the first block")
        assert root.stats()["bytes_in"] < 2 * BLOCK_BYTES
        middle.kill()
        gate.set()
        assert [future.result().version for future in futures] == [1, 1]
    for subscriber in subscribers:
        assert_same(subscriber.params, trees[1])
    assert leaf.stats()["upstream"].startswith(root.url)


def test_subscribers_and_relays_go_back_to_a_relay_that_restarts(tmp_path, rng, relays, caplog):
    def follow(tree):
        publish(tmp_path, [tree])
        for subscriber in subscribers:
            subscriber.sync()
            assert_same(subscriber.params, tree)

    def is_back():
        for subscriber in subscribers:
            subscriber.sync()
        return "answers again" in caplog.text and leaf.stats()["upstream"].startswith(root.url)

    caplog.set_level("INFO", "jdelta")
    trees, root = versions(rng, 3, SHAPES), relays(tmp_path)
    leaf = relays(root.url, tmp_path)
    subscribers = [jdelta.Subscriber([root.url, tmp_path]), jdelta.Subscriber(leaf.url)]
    follow(trees[0])
    root.kill()
    follow(trees[1])
    assert caplog.text.count(f"reading from {tmp_path}/ instead") == 1
    root = relays(tmp_path, port=int(root.url.rpartition(":")[2]))
    wait_for(is_back, "both to go back")
    follow(trees[2])
    assert root.stats()["bytes_out"] > 2 * parts(tmp_path, 2)[0].stat().st_size - 1000


def test_a_relay_that_hangs_costs_one_timeout_and_is_gone_back_to(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(endpoint, "REST_SECONDS", 0)
    answering = threading.Event()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            answering.wait(120)
            with contextlib.suppress(ConnectionError):
                super().do_GET()

    publish(tmp_path, versions(rng, 1))
    with serve(functools.partial(Handler, directory=tmp_path)) as port:
        store = Store([f"http://127.0.0.1:{port}", tmp_path], timeout=1)
        store.read("head")
        with intercepted() as seen:
            for _ in range(5):
                store.go_back()
                store.read("head")
        assert (len(seen), store.is_relay) == (5, False)
        answering.set()
        wait_for(lambda: store.go_back() or store.is_relay, "it to go back")


def test_a_sync_that_meets_damage_gets_to_the_last_url(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(endpoint.Endpoint, "is_back", lambda _: True)
    publish(tmp_path / "c", trees := versions(rng, 1))
    for name in "ab":
        parts(shutil.copytree(tmp_path / "c", tmp_path / name), 0)[0].unlink()
    subscriber = jdelta.Subscriber([tmp_path / name for name in "abc"])
    assert subscriber.sync().digest == jdelta.digest(trees[0])


def test_a_relay_with_no_token_says_so(tmp_path, relays, monkeypatch, capfd):
    for token in ("secret", ""):
        monkeypatch.setenv("JDELTA_RELAY_TOKEN", token)
        relays(tmp_path)
        assert ("anyone who can reach 127.0.0.1" in capfd.readouterr().err) == (not token)


def test_news_is_pushed(tmp_path, rng, relays):
    relay = relays(relays(tmp_path).url)
    assert status(f"{relay.url}/news/0/10") == 404
    threading.Timer(0.3, publish, (tmp_path, versions(rng, 1))).start()
    assert status(f"{relay.url}/news/0/25000") == 200


def test_the_cache_is_bounded(s3_url, rng, relays):
    trees, relay = versions(rng, 2, SHAPES), relays(s3_url, "--cache-mib", 1)
    publish(s3_url, trees)
    subscriber = jdelta.Subscriber(relay.url)
    subscriber.sync()
    assert_same(subscriber.params, trees[1])
    assert relay.stats()["bytes_cached"] <= 1 << 20 < relay.stats()["bytes_in"]


def test_damage_upstream_is_gone_around(tmp_path, rng, relays):
    trees = versions(rng, 4, SHAPES, 0.2)
    publish(tmp_path, trees, snapshot_every=1)
    corrupt(parts(tmp_path, 1)[0])
    corrupt(parts(tmp_path, 2)[0], at=20)
    (part,) = parts(tmp_path, 3)
    part.write_bytes(part.read_bytes()[:-1])
    subscriber = jdelta.Subscriber(relays(relays(tmp_path).url).url)
    for version, tree in enumerate(trees):
        subscriber.sync(version)
        assert_same(subscriber.params, tree)


def test_a_repair_gets_through_relays_that_cached_the_damage(tmp_path, rng, relays):
    trees = versions(rng, 3, SHAPES)
    url = relays(relays(tmp_path).url).url
    subscriber = jdelta.Subscriber(url)
    damage = [
        ("*/*.safetensors", -1),
        ("*/*.safetensors", 20),  # In its header.
        ("manifest", -1),
    ]
    for version, (pattern, at) in enumerate(damage):
        publish(tmp_path, [trees[version]])
        (path,) = folder(tmp_path, version).glob(pattern)
        corrupt(path, at)
        with pytest.raises(jdelta.FormatError):
            subscriber.sync(version)
        status(f"{url}/{path.relative_to(tmp_path)}")  # Somebody else puts it back in the caches.
        corrupt(path, at)
        subscriber.sync(version)
        assert_same(subscriber.params, trees[version])


def test_it_serves_only_the_stream_and_only_with_the_token(tmp_path, rng, relays, monkeypatch):
    publish(tmp_path, trees := versions(rng, 1))
    (tmp_path / "notes.txt").write_text("private")
    (part,) = parts(tmp_path, 0)
    key = str(part.relative_to(tmp_path))
    (other := tmp_path / ("0" * 32 + key[32:])).parent.mkdir(parents=True)
    other.write_bytes(part.read_bytes())
    monkeypatch.setenv("JDELTA_RELAY_TOKEN", "secret\r\n")  # As from a file.
    relay, login = relays(tmp_path), {"Authorization": "Bearer secret"}
    assert get(f"{relay.url}/{key}", **login) == part.read_bytes()
    for path in ("notes.txt", f"{key[:32]}/../notes.txt", other.relative_to(tmp_path), ""):
        assert status(f"{relay.url}/{path}", **login) == 404
    with pytest.raises(urllib.error.HTTPError, match="405"):
        urllib.request.urlopen(
            urllib.request.Request(f"{relay.url}/head", b"x", login, method="PUT")
        )
    assert jdelta.Subscriber(relay.url).sync().digest == jdelta.digest(trees[0])
    monkeypatch.setenv("JDELTA_RELAY_TOKEN", "guess")
    with pytest.raises(jdelta.StoreError, match="JDELTA_RELAY_TOKEN") as caught:
        jdelta.Subscriber(relay.url).sync()
    assert "guess" not in str(caught.value)
    monkeypatch.setenv("JDELTA_RELAY_TOKEN", "two\nlines")
    with pytest.raises(jdelta.UsageError, match=r"^JDELTA_RELAY_TOKEN must be one line of ASCII$"):
        jdelta.Subscriber(relay.url)


def test_its_metrics_are_behind_the_token(tmp_path, rng, relays, monkeypatch):
    def metrics():
        text = get(f"{relay.url}/metrics", Authorization="Bearer secret").decode()
        samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
        return {" ".join([x.name, *x.labels.values()]): x.value for x in samples}

    reports = publish(tmp_path, versions(rng, 3))
    monkeypatch.setenv("JDELTA_RELAY_TOKEN", "secret")
    relay = relays(tmp_path)
    assert status(f"{relay.url}/metrics") == 401
    assert "jdelta_relay_version" not in metrics()
    jdelta.Subscriber(relay.url).sync()
    found = metrics()
    assert found["jdelta_relay_version"] == 2
    for name in ("received_bytes_total", "sent_bytes_total", "cached_bytes"):
        assert found[f"jdelta_relay_{name}"] > reports[0].bytes / 2
    assert found["jdelta_relay_failures_total damage"] == 0

    corrupt(tmp_path / "head")
    assert status(f"{relay.url}/head", Authorization="Bearer secret") == 416
    assert metrics()["jdelta_relay_failures_total damage"] == 1


def test_each_relay_has_its_ancestors_and_then_the_store():
    names = list("abcdefg")
    assert [jdelta.relay_parents(names, i, "S") for i in (0, 2, 4, 5)] == [
        ["S"],
        ["a", "S"],
        ["b", "a", "S"],
        ["c", "a", "S"],
    ]
    assert jdelta.relay_parents(names, 4, "S", fanout=4) == ["a", "S"]
    with pytest.raises(jdelta.UsageError, match="no relay 7"):
        jdelta.relay_parents(names, 7, "S")
