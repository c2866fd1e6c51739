"""What the device backends compile and move."""

import contextlib
import itertools
import logging

import jax
import numpy as np
import pytest

import jdelta
from jdelta.backends import choice, words
from jdelta.backends.base import ChunkView, Group, Points, Shard
from jdelta.backends.device import buffers, scan, scanner
from jdelta.backends.host import sums
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from tests.arrays import assert_same, changed, mesh, put, random, versions
from tests.format import reader
from tests.sync.streams import publish


@contextlib.contextmanager
def compilations():
    """Yields the list of programs that XLA compiles, on any thread."""
    names = []
    handler = logging.Handler()
    handler.emit = lambda record: names.extend(
        record.args[:1] if record.msg.startswith("Compiling") else ()
    )
    logger = logging.getLogger("jax._src.interpreters.pxla")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield names
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@pytest.mark.slow
def test_ten_times_the_tensors_compile_no_more(tmp_path, rng):
    shapes = [(8, 32), (64,), (3, 5)]
    counts = []
    for count in (192, 1920):
        trees = versions(rng, 2, {f"t{i}": shapes[i % 3] for i in range(count)})
        on_device = jax.device_put(trees)
        jax.clear_caches()
        with compilations() as names:
            publish(tmp_path / str(count), on_device, backend="xla")
            subscriber = jdelta.Subscriber(tmp_path / str(count), backend="xla")
            subscriber.sync(0)
            subscriber.sync(1)
        assert_same(subscriber.params, trees[-1])
        counts.append(len(names))
    assert 0 < counts[0] == counts[1] < 30


@pytest.mark.parametrize("name", ["host", "xla"])
@pytest.mark.slow
def test_experts_that_are_unstacked_share_a_compilation(tmp_path, rng, name):
    def unstack(tree):
        return {f"{i}.{j}": tree["w"][i, j].T for i in range(4) for j in range(96)}

    trees = versions(rng, 2, {"w": (4, 96, 32, 4)})
    with compilations() as names:
        reports = publish(tmp_path, jax.device_put(trees), convert=unstack, backend=name)
    assert reports[1].digest == jdelta.digest(unstack(trees[1]))
    assert sum("convert" in name or "scan_slab" in name for name in names) == 1


@pytest.mark.slow
def test_nothing_compiles_as_the_number_of_changes_drifts(tmp_path, rng):
    tree, on = {"w": random(rng, (256, 512)), "b": random(rng, (512,))}, mesh()
    subscriber = jdelta.Subscriber(tmp_path, like=put(tree, on, "y"), backend="xla")
    with jdelta.Publisher(tmp_path, backend="xla") as publisher:
        for shares in ([0, 0.05, 0.4, 1], [0.01, 0, 0.0001, 0.003, 0.1, 0.24, 0.5, 1, 0.02]):
            with compilations() as names:
                for share in shares:
                    tree = changed(rng, tree, share)
                    publisher.publish(put(tree, on, "x")).result()
                    subscriber.sync()
            assert_same(subscriber.params, tree)
            assert bool(names) == (len(shares) == 4)


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_any_number_of_changes_with_any_room_for_them(tmp_path, rng, monkeypatch, room):
    monkeypatch.setattr(scanner, "WAITING_BYTES", room)
    monkeypatch.setattr(buffers, "STAGED_BYTES", room)
    tree = {name: random(rng, (512, 256), "uint16") for name in "ab"}
    batch = scan.capacity(2 * 512 * 256)
    with (
        jdelta.Publisher(tmp_path, backend="xla") as publisher,
        jdelta.Subscriber(tmp_path, backend="xla") as subscriber,
    ):
        publisher.publish(jax.device_put(tree)).result()
        subscriber.sync()
        for count in (0, 1, batch - 1, batch, batch + 1, 2 * batch, 8193, 30000, 512 * 256):
            tree = {name: x.copy() for name, x in tree.items()}
            tree["b"].reshape(-1)[rng.permutation(512 * 256)[:count]] ^= 1
            params = jax.tree.map(jax.numpy.array, tree)
            future = publisher.publish(params)
            jax.tree.map(lambda x: x.delete(), params)
            assert future.result().changed == count
            subscriber.prefetch().result()
            subscriber.sync()
            assert_same(subscriber.params, tree)


@pytest.fixture
def no_stray_transfers():
    """On every thread, as a training script sets it."""
    jax.config.update("jax_transfer_guard", "disallow")
    yield
    jax.config.update("jax_transfer_guard", "allow")


@pytest.mark.parametrize("name", ["host", "xla"])
@pytest.mark.parametrize("devices", [1, 2])
def test_under_a_transfer_guard(tmp_path, rng, no_stray_transfers, name, devices):
    def unstack(tree):
        return {str(index): x for index, x in enumerate(tree["w"])}

    (tree,) = versions(rng, 1, {"w": (2, 128, 128)})
    on = mesh((devices,))
    with (
        jdelta.Publisher(tmp_path, convert=unstack, codec="compact", backend=name) as publisher,
        jdelta.Subscriber(tmp_path, backend=name) as subscriber,
    ):
        for share in (0, 0.01, 0.1, 1):
            tree = changed(rng, tree, share)
            publisher.publish(put(tree, on, None, "x")).result()
            subscriber.sync()
            assert_same(jax.device_get(subscriber.params), unstack(tree))


@pytest.mark.parametrize("few_points", [0, 1 << 20], ids=["a launch each", "padded"])
def test_without_donation_leaves_that_do_not_change_are_shared(rng, monkeypatch, few_points):
    monkeypatch.setattr(buffers, "_FEW_POINTS", few_points)
    (tree,) = versions(rng, 1, dict.fromkeys("abc", (256, 256)))
    new = tree | {"b": changed(rng, tree["b"], 0.2)}
    old = jax.tree.map(jax.numpy.array, tree)
    got = jdelta.apply(old, jdelta.diff(tree, new), backend="xla")
    assert [got[name] is old[name] for name in "abc"] == [True, False, True]
    assert_same([old, got], [tree, new])


def test_only_changes_leave_the_device(rng, monkeypatch):
    monkeypatch.setattr(words, "download", lambda *_: pytest.fail("a slab was fetched"))
    fetched, get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.extend(jax.tree.leaves(x)) or get(x))
    old, new = jax.device_put(versions(rng, 2, {"w": (1024, 1024)}, 0.01))
    jdelta.diff(old, new, backend="xla")
    assert 0 < sum(x.nbytes for x in fetched) < 0.07 * old["w"].nbytes


def test_changes_that_a_device_misses_are_not_published(tmp_path, rng, monkeypatch):
    def dropping_one(launch):
        found = settle(launch)
        found.count -= 1
        return found

    trees = jax.device_put(versions(rng, 3, {"w": (64, 64)}))
    settle = scanner._PendingScan.settle
    with jdelta.Publisher(tmp_path, backend="xla") as publisher:
        publisher.publish(trees[0]).result()
        with monkeypatch.context() as patched:
            patched.setattr(scanner._PendingScan, "settle", dropping_one)
            with pytest.raises(jdelta.DigestError, match="do not account"):
                publisher.publish(trees[1]).result()
        assert publisher.publish(trees[2]).result().version == 1
    subscriber = jdelta.Subscriber(tmp_path)
    subscriber.sync()
    assert_same(subscriber.params, trees[2])


@pytest.mark.parametrize("name", ["host", "xla"])
@pytest.mark.parametrize("first_row", [10, 61350, 122700, 10**8])
def test_chunks_far_into_a_tensor(rng, name, first_row):
    """Row 61356 holds position 2**32."""
    backend = choice.select(None, name)
    tensor = Tensor("w", "uint16", (10**9, 70000))
    chunk = Chunk(tensor, (range(first_row, first_row + 20), range(47000, 47500)))
    old = random(rng, (20, 500), "uint16")
    new = changed(rng, old)
    group = Group(None, {chunk: ChunkView(0, (range(20), range(500)))})
    found = backend.compare(group, [old], [new])[chunk]
    positions = np.ravel_multi_index(np.ix_(*chunk.box), tensor.shape).reshape(-1)
    assert found.sum.tobytes() == reader.tensor_sum("w", new, positions)
    assert found.base.tobytes() == reader.tensor_sum("w", old, positions)
    segments = [(0, segment) for segment in sums.chunk_segments(chunk)]
    held = backend.buffers({0: Shard(Tensor("", "uint16", new.shape), None)}, segments)
    held.hold(0, new, donated=False)
    assert held.sums()().sum(0, dtype=np.uint32).tobytes() == found.sum.tobytes()


@pytest.mark.slow
def test_a_device_patch_past_31_bit_positions():
    shard = Shard(Tensor("", "uint8", (32800, 65536)), jax.devices()[0])
    held = choice.select(shard.device, "xla").buffers({0: shard}, [])
    held.hold(0, jax.numpy.zeros(shard.tensor.shape, "uint8"), donated=True)
    places = np.array([5, 2**31 - 1, 2**31, shard.tensor.size - 1])
    lanes = held.stage({0: [Points(places, np.uint8([1, 2, 3, 4]))]}, upload=True)
    for step in itertools.chain(*lanes):
        step()
    got = np.asarray(held.arrays(donated=True)[0]).reshape(-1)
    assert (got[places].tolist(), np.count_nonzero(got)) == ([1, 2, 3, 4], 4)
