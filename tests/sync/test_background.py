"""Background work beside a trainer that keeps the one compute stream of a GPU busy."""

import contextlib
import shutil
import threading
import weakref

import jax
import numpy as np
import pytest
from jax._src import pjit
from jax._src.interpreters import pxla

import jdelta
from jdelta import threads
from jdelta.backends import words
from jdelta.backends.device import slabs
from jdelta.format import grid
from jdelta.sync.jobs import Job
from jdelta.weights import baseline, replica
from tests.arrays import assert_same, changed, mesh, put, trained, versions
from tests.sync.streams import at, folder, intercepted, parts, publish

# No other test has these shapes, so none has left a program that launches without Python.
SHAPES = {
    f"{layer}.{name}": (88, width) for layer in range(3) for name, width in [("k", 40), ("q", 168)]
}


class OneStream:
    """Stands for a GPU's compute stream: a launch waits for all that the trainer has queued."""

    def __init__(self):
        self.launches = 0
        self.held_up = 0  # The launches that came while the trainer was busy.
        self._is_busy = False

    def launch(self):
        self.launches += 1
        self.held_up += self._is_busy

    @contextlib.contextmanager
    def training(self):
        self._is_busy = True
        yield
        self._is_busy = False


@pytest.fixture
def stream(monkeypatch):
    """Sends every launch of every program through a `OneStream`."""
    found, execute = OneStream(), pxla.ExecuteReplicated.__call__
    monkeypatch.setattr(pjit, "_get_fastpath_data", lambda *_, **__: None)
    monkeypatch.setattr(
        pxla.ExecuteReplicated, "__call__", lambda *args: found.launch() or execute(*args)
    )
    return found


@pytest.fixture
def several_slabs(monkeypatch):
    """Spreads `SHAPES` over slabs that each have several chunks, of several tensors."""
    monkeypatch.setattr(grid, "TARGET_CHUNK_WORDS", 8192)
    monkeypatch.setattr(slabs, "SHARDS_PER_PROGRAM", 3)


@pytest.fixture
def held_back(monkeypatch):
    """An event for which a publisher's background jobs wait before they begin."""
    go, run = threading.Event(), Job.run
    monkeypatch.setattr(Job, "run", lambda *args: go.wait(60) and run(*args))
    return go


@pytest.mark.parametrize(("codec", "devices"), [("compact", 2), ("fast", 1)])
def test_background_work_launches_nothing(
    tmp_path, rng, several_slabs, monkeypatch, stream, held_back, codec, devices
):
    monkeypatch.setattr(replica, "_BASE_BYTES", 20_000)
    trees = trained(rng, 3, SHAPES)
    trees.append(changed(rng, trees[-1], 0.9))  # A dense delta reads the baseline too.
    on = mesh((devices,))
    options = {"codec": codec, "snapshot_every": 1, "backend": "xla"}
    like = put(trees[0], on, None, "x")
    with (
        jdelta.Publisher(tmp_path, **options) as publisher,
        jdelta.Subscriber(tmp_path, like=like, backend="xla") as subscriber,
    ):
        for version, tree in enumerate(trees):
            held_back.clear()
            before = stream.launches
            future = publisher.publish(put(tree, on, "x"))
            assert stream.launches > before
            with stream.training():
                held_back.set()
                future.result()
                if version:
                    publisher._snapshot.result()
                    assert subscriber.prefetch(version).result() == version
            subscriber.sync(version)
            assert_same(subscriber.params, tree)
    assert stream.held_up == 0
    shutil.rmtree(folder(tmp_path, 0))
    assert_same(at(tmp_path, 2).params, trees[2])


def test_a_launch_beside_the_trainer_would_be_counted(stream):
    array = jax.device_put(np.zeros((88, 3)))
    for _ in range(2):
        with stream.training():
            thread = threading.Thread(target=jax.lax.neg, args=[array])
            thread.start()
            thread.join()
    assert stream.held_up == 2


def test_a_snapshot_copies_each_slab_once_and_keeps_few(tmp_path, rng, monkeypatch):
    def counted(shard):
        most.append(sum(copy() is not None for copy in copies))
        flat = download(shard).copy()  # As from a GPU.
        copies.append(weakref.ref(flat))
        return flat

    copies, most, download = [], [], words.download
    monkeypatch.setattr(words, "download", counted)
    tree = versions(rng, 1, {f"w{i}": (256, 256) for i in range(6)})[0]
    monkeypatch.setattr(slabs, "SLAB_BYTES", tree["w0"].nbytes)
    monkeypatch.setattr(grid, "TARGET_CHUNK_WORDS", 8192)
    publish(tmp_path, [jax.device_put(tree)], backend="xla")
    assert len(copies) == 6
    assert max(most) <= 2


@pytest.mark.parametrize("codec", ["fast", "compact"])
def test_a_device_writes_the_same_parts_as_the_host(tmp_path, rng, several_slabs, codec):
    """Its slabs hold the chunks in another order than that in which subscribers read them."""
    trees = jax.device_put(trained(rng, 2, SHAPES))
    stored = []
    for name in ("host", "xla"):
        publish(tmp_path / name, trees, codec=codec, backend=name)
        stored.append(
            [x.read_bytes() for version in (0, 1) for x in parts(tmp_path / name, version)]
        )
    assert stored[0] == stored[1]


def test_payloads_that_cannot_wait_go_out_of_order(tmp_path, rng, several_slabs, monkeypatch):
    monkeypatch.setattr(baseline, "_REORDER_BYTES", 3000)
    trees = trained(rng, 2, SHAPES, rate=1e-2)
    publish(tmp_path, jax.device_put(trees), codec="compact", backend="xla")
    assert_same(at(tmp_path, 1).params, trees[1])


def waits_for_snapshots(url, trees, monkeypatch, **options):
    """Publishes to a store that takes 25 steps over a snapshot. Returns the steps that waited."""
    gate, waited, wait = threading.Event(), [], threads.Latch.wait

    def spy(latch):
        snapshot = publisher._snapshot
        if snapshot and latch is snapshot.ended and not (latch.is_open or gate.is_set()):
            waited.append(step)
            gate.set()
        wait(latch)

    # Without its floor, the limit is to this model what it is to a large one.
    monkeypatch.setattr(baseline, "_LEAST_MASK_BYTES", 0)
    monkeypatch.setattr(threads.Latch, "wait", spy)
    with (
        intercepted(lambda verb, key: verb == "write" and "snapshots/" in key and gate.wait(60)),
        jdelta.Publisher(url, **options) as publisher,
    ):
        for step, tree in enumerate(trees):
            if step % 50 == 0:
                gate.clear()
            if step % 50 == 25 and publisher._snapshot:
                gate.set()
                publisher._snapshot.result()
            publisher.publish(tree).result()
        gate.set()
    return waited


@pytest.mark.parametrize("name", [None, "xla"])
def test_no_publish_of_120_waits_for_a_snapshot(tmp_path, rng, monkeypatch, name):
    trees = versions(rng, 120, {"w": (256, 256)}, share=0.01)
    assert waits_for_snapshots(tmp_path, jax.device_put(trees), monkeypatch, backend=name) == []
    for version in (50, 100):
        shutil.rmtree(folder(tmp_path, version - 1))
        assert_same(at(tmp_path, version).params, trees[version])


def test_masks_as_large_as_the_model_hold_publish_back(tmp_path, rng, monkeypatch):
    """A change takes 6 bytes, so a tenth of bf16 weights take 0.3 of the model."""
    trees = versions(rng, 60, {"w": (256, 256)}, share=0.1)
    assert waits_for_snapshots(tmp_path, trees, monkeypatch) == [55]
