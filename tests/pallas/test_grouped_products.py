"""Experts and fp8 products: the kernels, interpreted with race detection, and the XLA versions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdelta.models import sharding
from jdelta.models.matmul import Matmuls, check_grouped_kernels
from jdelta.pallas.grouped_reference import Matrices
from tests.pallas.test_paged_attention import interpreted, needs_interpreter

WIDTH = 128
pallas = pytest.param("pallas", marks=needs_interpreter)


def run(way, program, *arrays):
    return interpreted(jax.jit(program), *arrays) if way == "pallas" else jax.jit(program)(*arrays)


def matmuls(way, tp=1, is_training=False):
    mesh = sharding.make_mesh(tp=tp) if way != "pallas" else None
    return Matmuls(
        mesh, has_kernels=way == "pallas", is_training=is_training, fuses_sums=way == "sums"
    )


def quantized(rng, *shape):
    """Returns random codes and scales, and the float32 weights that they stand for."""
    codes = rng.normal(size=shape).astype(jnp.float8_e4m3fn)
    scales = np.float32(2.0 ** rng.integers(-5, -2, (*shape[:-1], -(-shape[-1] // 128))))
    weights = np.float32(codes) * scales.repeat(128, -1)[..., : shape[-1]]
    return Matrices(codes, scales.swapaxes(-1, -2)), weights


def inputs(rng, tokens):
    """No token goes to expert 1, and the first is padding."""
    routes = np.int32([rng.permutation([0, 2, 3])[:2] for _ in range(tokens)])
    routes[0] = -1
    x = np.float32(rng.normal(size=(1, tokens, WIDTH)).astype(jnp.bfloat16))
    return x, routes[None], rng.random((1, tokens, 2), np.float32)


def plain(x, routes, gates, gate_up, down):
    gate, up = jnp.split(jnp.einsum("btd,btkfd->btkf", x, gate_up[routes]), 2, -1)
    gates = jnp.where(routes < 0, 0, gates)
    return jnp.einsum("btk,btkf,btkdf->btd", gates, jax.nn.silu(gate) * up, down[routes])


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.linalg.norm(np.float32(ours) - theirs) < 0.015 * np.linalg.norm(theirs)


@pytest.mark.parametrize("way", ["tiles", pallas])
def test_experts_match_a_plain_gather_both_ways(rng, way):
    x, routes, gates = inputs(rng, 110)
    weights = [quantized(rng, 4, rows, WIDTH)[1] for rows in (2 * WIDTH, WIDTH)]

    def ours(x, routes, gates, *weights):
        pair = tuple(Matrices(w.astype(jnp.bfloat16)) for w in weights)
        return matmuls(way, tp=2, is_training=True).experts(x, routes, gates, pair, jax.nn.silu)

    def both_passes(layer):
        def program(x, *rest):
            y, back = jax.vjp(lambda x, *rest: layer(x, jnp.asarray(routes), *rest), x, *rest)
            return y, *back(y)

        return program

    expected = both_passes(plain)(*map(jnp.asarray, (x, gates, *weights)))
    assert_close(run(way, both_passes(ours), x, gates, *weights), expected)


@pytest.mark.parametrize("way", ["tiles", "sums", pallas])
def test_experts_multiply_from_fp8(rng, way):
    arrays = inputs(rng, 6)
    pair, weights = zip(
        *(quantized(rng, 4, rows, WIDTH) for rows in (2 * WIDTH, WIDTH)), strict=True
    )
    y = run(way, lambda *x: matmuls(way, tp=2).experts(*x, jax.nn.silu), *arrays, pair)
    assert_close([y], [plain(*arrays, *weights)])


@pytest.mark.parametrize(("rows", "width"), [(3, 1280), (140, 256), (5, 200)])
@pytest.mark.parametrize("way", ["sums", pallas])
def test_a_dense_layer_multiplies_from_fp8(rng, way, rows, width):
    codes, weights = quantized(rng, 128, width)
    x = rng.normal(size=(rows, width)).astype(np.float32)
    ours = Matmuls(sharding.make_mesh(), has_kernels=way == "pallas", fuses_sums=way == "sums")
    assert_close([run(way, ours.linear, x, codes)], [x @ weights.T])


@needs_interpreter
@pytest.mark.slow
def test_the_check_at_first_use_tells_a_wrong_kernel(monkeypatch):
    from jdelta.pallas import grouped_product, grouped_reference

    interpreted(check_grouped_kernels, "bfloat16", [16, 128])
    monkeypatch.setattr(grouped_product, "multiply", lambda *x: 2 * grouped_reference.multiply(*x))
    with pytest.raises(RuntimeError, match="differs from XLA"):
        check_grouped_kernels("bfloat16", [8])
