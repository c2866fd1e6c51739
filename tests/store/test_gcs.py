"""Streams on `gs://`, through tensorstore's real driver and a fake of the service."""

import threading

import pytest

import jdelta
from jdelta.store import retention
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from tests.arrays import assert_same, versions
from tests.sync.streams import at, publish


def test_a_quick_run_with_retention_never_writes_the_head_too_soon(gcs, gs_url, rng, small_chunks):
    trees = versions(rng, 7)
    subscriber = jdelta.Subscriber(gs_url)
    for run in (range(5), range(5, 7)):  # Each must write the head, however quick it is.
        with jdelta.Publisher(gs_url, snapshot_every=3, keep=2) as publisher:
            for version in run:
                publisher.publish(trees[version]).result()
                if version in (0, 1, 6):  # At 6, not all the versions that follow 1 are kept.
                    assert subscriber.sync().version == version
                    assert_same(subscriber.params, trees[version])

    heads = [r for r in gcs.requests if r.method == "POST" and r.name.endswith("/head")]
    assert len(heads) > 2
    assert {request.status for request in heads} == {200}

    def kept():
        return {int(name.split("/")[3]) for name in gcs.objects if "/versions/" in name}

    assert kept() == {3, 4, 5, 6}
    assert retention.collect(Stream(Store(gs_url)), keep=1).versions_deleted == 3
    assert kept() == {6}
    assert_same(at(gs_url, None).params, trees[6])


def test_one_of_two_publishers_wins(gcs, gs_url, rng):
    both = threading.Barrier(2, timeout=60)

    def meet(method, name):
        """Holds each commit until the other has come too, so that only generations decide."""
        if method == "POST" and name.endswith("/manifest"):
            both.wait()

    gcs.before = meet
    trees = versions(rng, 2)
    with jdelta.Publisher(gs_url) as first, jdelta.Publisher(gs_url) as second:
        futures = [first.publish(trees[0]), second.publish(trees[1])]
        outcomes = [type(future.exception()) for future in futures]
    assert set(outcomes) == {type(None), jdelta.ConflictError}
    commits = [r for r in gcs.requests if r.method == "POST" and r.name.endswith("/manifest")]
    assert [request.status for request in commits] == [200, 412]
    assert_same(at(gs_url, None).params, trees[outcomes.index(type(None))])


def test_a_truncated_part(gcs, gs_url, rng):
    publish(gs_url, versions(rng, 1))
    (name,) = (name for name in gcs.objects if name.endswith(".safetensors"))
    whole = gcs.objects[name].data
    for length in (len(whole) - 1, 1):  # The range is answered in part, and then not at all.
        gcs.put(name, whole[:length])
        with pytest.raises(jdelta.FormatError, match=r"safetensors in gs://.* is truncated"):
            jdelta.Subscriber(gs_url).sync()


def test_a_missing_bucket(gcs):
    with pytest.raises(jdelta.StoreError, match=r"gs://missing/run.*bucket does not exist"):
        jdelta.Publisher("gs://missing/run")
    with pytest.raises(jdelta.WaitError, match="gs://missing/run"):
        jdelta.Subscriber("gs://missing/run").sync(timeout=0)


def test_a_write_that_comes_too_soon_is_tried_again(gcs, gs_url):
    store = Store(gs_url)
    store.write("key", b"first")
    store.write("key", b"second")
    assert store.read("key") == b"second"
    assert 429 in {request.status for request in gcs.requests}
