"""How many requests a version takes, and how often a waiting subscriber asks."""

import threading

import pytest

import jdelta
from jdelta.store import keys, polling, stream
from jdelta.store.kv import Store
from tests.arrays import assert_same, versions
from tests.servers import proxy
from tests.sync.streams import at, intercepted, publish


@pytest.mark.parametrize("asked", [{}, {"version": 1}, {"step": 10}], ids=str)
def test_a_version_takes_five_requests_in_sequence(s3_url, minio, monkeypatch, rng, asked):
    """They are counted as the server gets them, so any that the driver adds count too."""
    monkeypatch.setattr(stream.Stream, "is_head_free", False)  # That write is in the background.
    trees, seen, meeting = versions(rng, 2), [], []

    def before(method, path):
        name = path.rpartition("/")[2]
        seen.append((method, "part" if name.endswith(".safetensors") else name))
        if meeting and name in ("head", "manifest"):
            meeting[0].wait()  # None is answered until all three have come.

    with proxy(minio["AWS_ENDPOINT_URL"], before) as (endpoint, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        with jdelta.Publisher(s3_url) as publisher:
            publisher.publish(trees[0], step=0).result()
            subscriber = at(s3_url, 0)
            seen.clear()
            publisher.publish(trees[1], step=10).result()
            assert seen == [("PUT", "part"), ("PUT", "manifest"), ("GET", "head")]
            seen.clear()
            meeting.append(threading.Barrier(3, timeout=30))
            subscriber.sync(**asked)
            meeting.clear()
            assert sorted(seen[:3]) == [("GET", "head"), *[("GET", "manifest")] * 2]
            assert seen[3:] == [("GET", "part")]
    assert_same(subscriber.params, trees[1])


def test_polling_backs_off_and_adds_little_to_a_wait(s3_url, monkeypatch):
    store, clock, looks = Store(s3_url), [1.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.append(clock.pop() + seconds))
    poll = polling.Poll(store, "version 1", timeout=None)
    while poll.seconds < 600:
        waited = poll.seconds
        poll.pause(None, 1)
        looks.append(poll.seconds)
        assert poll.seconds - waited <= 1.001 * min(max(waited / 20, 0.005), 1)
    assert sum(seconds > 540 for seconds in looks) <= 81


def test_the_head_is_left_alone_between_quick_versions(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(stream, "HEAD_SECONDS", 3600)
    trees = versions(rng, 6)
    with jdelta.Publisher(tmp_path) as publisher, intercepted() as seen:
        for version, tree in enumerate(trees):
            publisher.publish(tree).result()
            assert jdelta.Subscriber(tmp_path).latest == version
        assert ("write", keys.HEAD) not in seen
    assert stream.Stream(Store(tmp_path)).head().newest == 5


def test_the_head_keeps_up_with_slow_versions(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(stream, "HEAD_SECONDS", 0)
    with intercepted() as seen:
        publish(tmp_path, versions(rng, 3))
    assert seen.count(("write", keys.HEAD)) == 1 + 3
