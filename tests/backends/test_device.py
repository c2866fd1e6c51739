"""What the device backends compile and move."""

import contextlib
import logging

import jax
import numpy as np
import pytest

import jdelta
from jdelta.backends.base import View
from jdelta.backends.device import programs as xla
from jdelta.backends.device import slabs
from jdelta.backends.device.buffers import XLA, DeviceBackend
from jdelta.backends.host import sums
from jdelta.backends.host.backend import HostBackend
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from tests.arrays import assert_same, changed, mesh, put, random, versions
from tests.format import reader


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


def test_many_tensors_compile_no_more_scans_than_a_few(tmp_path, rng):
    shapes, scans = [(8, 16), (64,), (4, 4, 4), (3, 5), (32, 8)], {}
    for count in (20, 2000):
        trees = versions(rng, 2, {f"t{i}": shapes[i % 5] for i in range(count)})
        xla.scan.clear_cache()
        with (
            compilations() as names,
            jdelta.Publisher(tmp_path / str(count), backend="xla") as publisher,
        ):
            for tree in jax.device_put(trees):
                report = publisher.publish(tree).result()
        assert report.digest == jdelta.digest(trees[-1])
        scans[count] = sum("scan" in name for name in names)
        assert len(names) < 30
    assert scans == {20: 1, 2000: 1}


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


def test_only_changes_leave_the_device(rng, monkeypatch):
    monkeypatch.setattr(
        slabs.Slab, "read", lambda self, array, chunks: chunks and pytest.fail("dense")
    )
    fetched, get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.extend(jax.tree.leaves(x)) or get(x))
    old, new = jax.device_put(versions(rng, 2, {"w": (1024, 1024)}, 0.01))
    jdelta.diff(old, new, backend="xla")
    assert 0 < sum(x.nbytes for x in fetched) < 0.07 * old["w"].nbytes


@pytest.mark.parametrize("implementation", [HostBackend(), DeviceBackend(XLA)])
@pytest.mark.parametrize("first_row", [10, 61350, 122700, 10**8])
def test_chunks_far_into_a_tensor(rng, implementation, first_row):
    """Row 61356 holds position 2**32."""
    chunk = Chunk(
        Tensor("w", "uint16", (10**9, 70000)),
        (range(first_row, first_row + 20), range(47000, 47500)),
    )
    old = random(rng, (20, 500), "uint16")
    new = changed(rng, old)
    views = ({chunk: View(x, (range(20), range(500)))} for x in (old, new))
    scan = implementation.compare(*views)[chunk]
    positions = np.ravel_multi_index(np.ix_(*chunk.box), chunk.tensor.shape).reshape(-1)
    assert scan.sum.tobytes() == reader.tensor_sum("w", new, positions)
    assert scan.base.tobytes() == reader.tensor_sum("w", old, positions)
    buffer = implementation.open(new, Tensor("", "uint16", new.shape), donate=False)
    parts = [buffer.digest(segment) for segment in sums.chunk_segments(chunk)]
    assert np.sum(parts, 0, dtype=np.uint32).tobytes() == scan.sum.tobytes()


def test_a_device_patch_past_31_bit_positions():
    tensor = Tensor("", "uint8", (32800, 65536))
    buffer = DeviceBackend(XLA).open(jax.numpy.zeros(tensor.shape, "uint8"), tensor, donate=True)
    places = np.array([5, 2**31 - 1, 2**31, tensor.size - 1])
    buffer.patch(places, np.uint8([1, 2, 3, 4]))
    got = np.asarray(buffer.result()).reshape(-1)
    assert (got[places].tolist(), np.count_nonzero(got)) == ([1, 2, 3, 4], 4)
