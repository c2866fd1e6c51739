"""A prefetch beside other calls, and the end of a subscriber."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import jdelta
from tests.arrays import assert_same, versions
from tests.servers import wait_for
from tests.sync.streams import at, intercepted, publish


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name == "jdelta-prefetch"]


def test_paused_counts_a_wait_for_a_prefetch(tmp_path, rng):
    publish(tmp_path, versions(rng, 2))
    subscriber = at(tmp_path, 0)
    downloading = threading.Event()

    def slow(verb, key):
        if key.endswith(".safetensors"):
            downloading.set()
            time.sleep(1)

    with intercepted(slow):
        subscriber.prefetch(1)
        downloading.wait()
        started = time.perf_counter()
        paused = subscriber.sync(1).paused
        blocked = time.perf_counter() - started
    assert blocked / 2 < paused <= blocked


def test_paused_leaves_out_a_wait_for_the_version(tmp_path, rng):
    trees = versions(rng, 2)
    publish(tmp_path, trees[:1])
    subscriber = at(tmp_path, 0)
    later = threading.Timer(1, publish, [tmp_path, trees[1:]])
    started = time.perf_counter()
    later.start()
    paused = subscriber.sync(1).paused
    assert paused < time.perf_counter() - started - 0.5
    later.join()


def test_closing_ends_a_prefetch_and_keeps_the_params(tmp_path, rng):
    trees = versions(rng, 1)
    publish(tmp_path, trees)
    with at(tmp_path, 0) as subscriber:
        future = subscriber.prefetch(5)
    assert future.result(timeout=0) is None
    assert_same(subscriber.params, trees[0])
    subscriber.close()
    for call in (subscriber.sync, subscriber.prefetch):
        with pytest.raises(jdelta.UsageError, match="closed"):
            call()


def test_a_dropped_subscriber_takes_its_thread_and_its_weights_along(tmp_path, rng):
    publish(tmp_path, versions(rng, 1))
    others = prefetching()
    subscriber = at(tmp_path, 0)
    weights = weakref.ref(subscriber.params["a"])
    future = subscriber.prefetch(5)
    del subscriber
    assert future.result(60) is None
    wait_for(lambda: set(prefetching()) <= set(others), "the thread's end")
    gc.collect()
    assert weights() is None


def test_prefetch_and_close_beside_a_waiting_sync(tmp_path, rng):
    trees = versions(rng, 2)
    publish(tmp_path, trees[:1])
    subscriber = at(tmp_path, 0)

    def waiting_for(version):
        with intercepted() as seen:
            waiting = pool.submit(subscriber.sync, version)
            wait_for(lambda: len(seen) > 3, "the polling")
        return waiting

    with ThreadPoolExecutor(1) as pool, subscriber:
        waiting = waiting_for(1)
        subscriber.prefetch(1)  # The version appears only once this has returned.
        publish(tmp_path, trees[1:])
        assert waiting.result(60).version == 1
        waiting = waiting_for(2)
        subscriber.close()
        with pytest.raises(jdelta.UsageError, match="closed"):
            waiting.result(60)
    assert_same(subscriber.params, trees[1])
