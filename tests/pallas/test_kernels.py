"""The Pallas kernels: interpreted with race detection, and compiled to machine code."""

import importlib.util
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from jdelta.backends import choice as backends
from jdelta.backends.device import slabs
from jdelta.backends.device.buffers import XLA
from jdelta.backends.device.windows import Window
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from tests.arrays import changed, random
from tests.format import reader

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the kernels need jax 0.11.2", allow_module_level=True)

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from jdelta.backends.device import kernels as pallas

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the kernel-check extra"
)


@pytest.fixture(params=["uint8", "uint16", "uint32"])
def word(request):
    yield request.param
    assert not (gpu_callbacks._races and gpu_callbacks._races.races_found)  # jax 0.11 only prints.


def compiled(sm, what):
    command = [sys.executable, "-m", "tests.backends.absent_gpu", str(sm), what]
    return json.loads(subprocess.check_output(command))


def test_scan(rng, word):
    tensor = Tensor("w", word, (7, 90, 200))
    chunks = [
        Chunk(tensor, (range(1, 4), range(5, 45), range(100, 191))),
        Chunk(tensor, (range(1), range(1), range(9))),
    ]
    slab = slabs.Slab(chunks, None, blocks=4, rank=3)
    old = random(rng, (4 * slabs.BLOCK,), word)
    new = changed(rng, old, 0.1)
    bitmap, stats = map(np.asarray, pallas.INTERPRETED.scan(old, new, slab.table))
    np.testing.assert_array_equal(bitmap.view(np.uint8), np.packbits(old != new, bitorder="little"))
    np.testing.assert_array_equal(stats[:, 0], (old != new).reshape(4, -1).sum(1))
    for chunk, blocks in slab.spans.items():
        positions = np.ravel_multi_index(np.ix_(*chunk.box), tensor.shape).reshape(-1)
        expected = reader.tensor_sum(
            "w", new[blocks.start * slabs.BLOCK :][: chunk.size], positions
        )
        assert stats[blocks, 1:].sum(0, dtype=np.uint32).tobytes() == expected


@pytest.mark.parametrize(
    "window",
    [Window(np.int32([5, 128]), (60, 512), (48, 256)), Window(np.int32([4096]), (16384,), (8192,))],
)
def test_digest_and_xor(rng, word, window):
    assert pallas.as_tiles(window, np.dtype(word))
    shard, masks = random(rng, window.view, word), random(rng, window.shape, word)
    source = random(rng, (3 + len(window.shape),), "uint32")
    expected = XLA.digest(shard, window, source)
    np.testing.assert_array_equal(
        pallas.INTERPRETED.digest(jax.device_put(shard), window, source), expected
    )
    got = pallas.INTERPRETED.xor(jax.numpy.array(shard), window, masks)
    shard[tuple(slice(at, at + n) for at, n in zip(window.corner, window.shape, strict=True))] ^= (
        masks
    )
    np.testing.assert_array_equal(got, shard)


def test_kernels_that_fail_their_check_step_aside(monkeypatch):
    monkeypatch.setattr(backends, "_is_nvidia", lambda device: True)
    choose = backends._pallas.__wrapped__
    monkeypatch.setattr(pallas, "COMPILED", pallas.INTERPRETED)
    assert choose(jax.devices()[0]).kernels == pallas.INTERPRETED
    monkeypatch.setattr(pallas, "COMPILED", XLA._replace(xor=lambda shard, *_: shard))
    with pytest.warns(UserWarning, match="the xor kernel differs from XLA"):
        assert choose(jax.devices()[0]).kernels == XLA


@needs_compiler
@pytest.mark.parametrize("sm", [80, 90, 100])
def test_machine_code(sm):
    for dtype, found in compiled(sm, "kernels").items():
        for name, arrays in (("scan", 2), ("digest", 1), ("xor", 2)):
            kernel = found[name]
            assert (kernel["target"], kernel["spilled"]) == (str(sm), 0), (dtype, name)
            assert sum(".128" in load for load in kernel["loads"]) >= arrays, (dtype, name)
            # Single words are loaded only from the descriptor, and those are 32 bits wide.
            assert not any(".U8" in load or ".U16" in load for load in kernel["loads"]), (
                dtype,
                name,
            )
        for name in ("digest", "xor", "patch"):
            assert found[name]["scratch"] + found[name]["output"] < 0.05 * found["bytes"], (
                dtype,
                name,
            )


@needs_compiler
def test_a_70b_llama_on_eight_h100s():
    found = compiled(90, "llama_70b")
    assert (found["affine_share"], found["collectives"]) == (1, 0)
    assert found["baseline"] < 1.05 * found["weights"]
    assert max(found["publisher_scratch"], found["subscriber_scratch"]) < 1 << 30
