"""The Pallas kernels, interpreted with race detection, and their XLA references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdelta
from jdelta.backends import choice
from jdelta.backends.device import slabs
from jdelta.backends.device.kernels import XLA
from jdelta.format import digest
from jdelta.format.affine import Piece
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from jdelta.pallas.hashing import ROW
from jdelta.pallas.window import Window
from tests.arrays import changed, random
from tests.format import reader

if not choice.HAS_PALLAS:
    pytest.skip("the kernels need jax 0.11.2", allow_module_level=True)

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from jdelta.backends.device import pallas

every_word = pytest.mark.parametrize("word", ["uint8", "uint16", "uint32"])


@pytest.fixture(params=[XLA, pallas.INTERPRETED], ids=["xla", "pallas"])
def run(request):
    """Runs the kernel of a name. For Pallas, it must not have handed its work on to XLA."""

    def launch(name, arrays, **static):
        kernel = functools.partial(getattr(request.param, name), **static)
        program = jax.jit(lambda arrays: kernel(**arrays))
        is_pallas = "mpmd_map" in str(jax.make_jaxpr(program)(arrays))
        assert is_pallas == (request.param is not XLA)
        return jax.tree.map(np.asarray, request.param.launch(program, arrays))

    yield launch
    assert not (gpu_callbacks._races and gpu_callbacks._races.races_found)  # jax 0.11 only prints.


@every_word
def test_scan(rng, run, word):
    tensor = Tensor("w", word, (7, 90, 224))
    chunks = [
        Chunk(tensor, (range(1, 4), range(5, 45), range(96, 192))),
        Chunk(tensor, (range(1), range(1), range(32))),
    ]
    sizes = [slabs.padded(chunk.size) for chunk in chunks]
    old = random(rng, (sum(sizes),), word)
    new = changed(rng, old, 0.1)
    arrays = {"old": old, "new": new, "table": slabs.descriptors(chunks)}
    bitmap, sums = run("scan", arrays, run=ROW)
    np.testing.assert_array_equal(bitmap.view(np.uint8), np.packbits(old != new, bitorder="little"))
    parts = zip(chunks, np.split(new, sizes[:1]), np.split(sums, [2]), strict=True)
    for chunk, words, blocks in parts:
        positions = np.ravel_multi_index(np.ix_(*chunk.box), tensor.shape).reshape(-1)
        expected = reader.tensor_sum("w", words[: chunk.size], positions)
        assert blocks.sum(0, dtype=np.uint32).tobytes() == expected


@every_word
@pytest.mark.parametrize(
    ("view", "shape", "corners", "strides"),
    [
        ((60, 512), (48, 256), [[5, 128]], (256, 1)),
        ((60, 512), (17, 144), [[0, 0], [43, 368]], (1, 17)),
        ((20, 3, 256), (19, 2, 128), [[1, 1, 16]], (1, 128 * 19, 19)),
        ((3, 40, 128), (2, 16, 128), [[1, 24, 0]], (9000, 128, 1)),
    ],
    ids=["whole tiles", "ragged and transposed", "fused and transposed", "stacked"],
)
def test_digest(rng, run, word, view, shape, corners, strides):
    shard = random(rng, view, word)
    ((key, _),) = digest.segments("w", Piece(0, 0, ()))
    firsts = [7 + 100_000 * index for index in range(len(corners))]
    sources = np.uint32([(*key, first, *strides) for first in firsts])
    arrays = {"words": shard, "corners": np.int32(corners), "sources": sources}
    sums = run("digest", arrays, window=Window(view, shape, aligned=True))
    for corner, first, total in zip(corners, firsts, sums, strict=True):
        words = shard[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]
        positions = first + np.tensordot(strides, np.indices(shape), 1).reshape(-1)
        assert total.tobytes() == reader.tensor_sum("w", words.copy(), positions)


@every_word
def test_xor(rng, run, word):
    window = Window(view=(60, 512), shape=(48, 256), aligned=True)
    shard, masks = random(rng, window.view, word), random(rng, window.shape, word)
    arrays = {"words": jnp.array(shard), "corner": np.int32([5, 128]), "masks": masks}
    got = run("xor", arrays, window=window)
    shard[5:53, 128:384] ^= masks
    np.testing.assert_array_equal(got, shard)


def test_kernels_that_fail_their_check(monkeypatch):
    monkeypatch.setattr(choice, "is_nvidia", lambda device: True)
    monkeypatch.setattr(choice, "_pallas", choice._pallas.__wrapped__)
    device = jax.devices()[0]
    monkeypatch.setattr(pallas, "COMPILED", pallas.INTERPRETED)
    assert choice.select(device, "pallas").kernels == pallas.INTERPRETED
    monkeypatch.setattr(pallas, "COMPILED", XLA._replace(xor=lambda words, **_: words))
    with pytest.raises(jdelta.UsageError, match="the xor kernel differs from XLA"):
        jdelta.digest(jnp.ones(3), backend="pallas")
    with pytest.warns(UserWarning, match="the xor kernel differs from XLA"):
        assert choice._pallas_or_xla.__wrapped__(device).kernels == XLA
