"""Ctrl-C at every call inside `publish` and `sync`, and inside the thread pools."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import jax
import pytest
import tensorstore as ts

import jdelta
from jdelta import threads
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit
from tests.arrays import assert_same, changed, versions
from tests.sync.streams import publish

PACKAGE = os.path.dirname(jdelta.__file__)
SHAPES = {"a": (30, 20), "b": (50,)}

# An interrupt that lands in a generator which is being collected is dropped, as a real one is.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(at, fn, *args, **options):
    """Calls `fn`, with a `KeyboardInterrupt` at point number `at`. Returns whether it got there.

    Python looks for signals as a function starts, and as one that is written in C returns. The
    points are those two events, for every call that jdelta makes on this thread.
    """
    points = itertools.count()

    def profile(frame, event, _):
        caller = {"call": frame.f_back, "c_return": frame}.get(event)
        is_ours = caller and any(x.f_code.co_filename.startswith(PACKAGE) for x in (caller, frame))
        if is_ours and next(points) == at:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            fn(*args, **options)
        finally:
            sys.setprofile(None)
    return next(points) > at


def in_memory():
    return ts.KvStore.open("memory://").result()


def assert_sound(url, trees):
    """Every version replays, and the newest holds the tree of its step."""
    assert all(v.readable and not v.damage for v in audit.verify(Stream(Store(url))))
    subscriber = jdelta.Subscriber(url)
    step = subscriber.sync().step
    assert step == len(trees) - 1
    assert_same(subscriber.params, trees[step])


@pytest.mark.parametrize(
    ("name", "before", "snapshot_every"),
    [
        ("host", 1, None),
        pytest.param("host", 0, None, marks=pytest.mark.slow),
        pytest.param("host", 1, 1, marks=pytest.mark.slow),
        pytest.param("xla", 1, 1, marks=pytest.mark.slow),
    ],
)
def test_a_stream_stays_sound(rng, name, before, snapshot_every):
    trees = jax.device_put(versions(rng, before + 2, SHAPES))
    for at in itertools.count():
        url = in_memory()
        with jdelta.Publisher(url, backend=name, snapshot_every=snapshot_every) as publisher:
            for step in range(before):
                publisher.publish(trees[step], step).result()
            was_interrupted = interrupted(at, publisher.publish, trees[before], before)
            publisher.publish(trees[-1], before + 1).result()
        assert_sound(url, trees)
        if not was_interrupted:
            break
    assert at > 200


@pytest.mark.parametrize(
    ("name", "prefetch", "share"),
    [
        ("host", True, 0.05),
        pytest.param("host", False, 1, marks=pytest.mark.slow),
        pytest.param("xla", True, 0.05, marks=pytest.mark.slow),
        pytest.param("xla", False, 0.05, marks=pytest.mark.slow),
    ],
)
def test_version_and_params_agree(rng, name, prefetch, share):
    url = in_memory()
    trees = versions(rng, 2, SHAPES, share)
    publish(url, trees)
    outcomes = set()
    for at in itertools.count():
        with jdelta.Subscriber(url, backend=name) as subscriber:
            subscriber.sync(0)
            if prefetch:
                subscriber.prefetch(1).result()
            was_interrupted = interrupted(at, subscriber.sync, 1)
            outcomes.add((was_interrupted, subscriber.version))
            assert_same(subscriber.params, trees[subscriber.version])
            subscriber.sync(1)
            assert_same(subscriber.params, trees[1])
        if not was_interrupted:
            break
    assert outcomes == {(True, 0), (True, 1), (False, 1)}


@pytest.mark.slow
def test_a_first_sync_can_be_tried_again(rng):
    url = in_memory()
    (old,) = versions(rng, 1, SHAPES)
    trees = [old, changed(rng, old)]
    publish(url, trees)
    for at in itertools.count():
        with jdelta.Subscriber(url, like=jax.tree.map(jax.numpy.array, old), adopt=True) as ours:
            was_interrupted = interrupted(at, ours.sync)
            if ours.version is not None:
                assert_same(ours.params, trees[ours.version])
            ours.sync()
            assert_same(ours.params, trees[1])
        if not was_interrupted:
            break
    assert at > 200


def compute(fn, items):
    """One call is small, and so is not handed to the pool."""
    return threads.compute(fn, items, words=lambda item: 0 if item == 2 else 2**20)


@pytest.mark.parametrize("run", [compute, threads.compute_all, threads.transfer])
def test_a_pool_leaves_no_task_running_and_goes_on_working(run):
    running = set()

    def work(item):
        running.add(item)
        time.sleep(0.001)
        running.remove(item)
        return -item

    for at in itertools.count():
        was_interrupted = interrupted(at, lambda: list(run(work, range(4))))
        assert not running
        assert list(run(work, range(4))) == [0, -1, -2, -3]
        if not was_interrupted:
            break
    assert at > 20


def test_pools_that_have_no_threads_yet(monkeypatch, rng):
    trees = versions(rng, 2, SHAPES)
    for at in itertools.count():
        for name in ("_COMPUTE", "_IO", "_UNINTERRUPTED"):
            monkeypatch.setattr(threads, name, threads._Pool("new", getattr(threads, name)._size))
        if not interrupted(at, threads.uninterrupted, lambda: None):
            break
        url = in_memory()
        publish(url, trees)
        assert_sound(url, trees)
    assert at > 5


def test_a_wait_ends_on_a_signal_that_another_thread_got():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    never = Future()
    try:
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        # A wait that missed the signal would end only with this, and raise then.
        (late := threading.Timer(20, never.set_result, [None])).start()
        with pytest.raises(KeyboardInterrupt):
            threads.result_of(never)
        assert not never.done()
    finally:
        late.cancel()
        signal.signal(signal.SIGINT, previous)


def test_digest_in_a_forked_child():
    script = """
import multiprocessing, numpy as np, jdelta
tree = {name: np.arange(100_000) for name in "abc"}
expected = jdelta.digest(tree)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(jdelta.digest, [tree]).get(60) == expected)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
