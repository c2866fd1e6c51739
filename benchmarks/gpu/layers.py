"""The kernels for experts, fp8, windowed pages and the delta rule, each beside XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import probes
from benchmarks.gpu import checks
from jdelta.engine.recurrent import KernelRecurrence, RecurrentStates, TreeRecurrence
from jdelta.models import kernels, sharding
from jdelta.models.attention import KV, PagedAttention, paged_mask
from jdelta.models.delta_rule import DeltaInputs
from jdelta.models.matmul import Matmuls
from jdelta.pallas.grouped_reference import Matrices


def experts(toy):
    """One layer of Qwen3-30B-A3B, with uniform routes."""
    count, hidden, inner = (8, 128, 128) if toy else (128, 2048, 768)

    def milliseconds(has_kernels, tokens, is_fp8, is_training):
        matmuls = Matmuls(
            sharding.make_mesh(),
            has_kernels=has_kernels,
            is_training=is_training,
            fuses_sums=not (has_kernels or is_training),
        )
        weights = (
            _weights((count, 2 * inner, hidden), is_fp8),
            _weights((count, hidden, inner), is_fp8),
        )
        routes = jnp.asarray(np.random.default_rng(0).random((1, tokens, count)).argsort()[..., :8])

        def layer(x, weights):
            return matmuls.experts(x, routes, jnp.ones(routes.shape), weights, jax.nn.silu)

        both = jax.grad(lambda *inputs: jnp.square(layer(*inputs)).sum(), (0, 1))
        return _milliseconds(both if is_training else layer, _normal(1, tokens, hidden), weights)

    cases = {
        f"{n} rows{' in fp8' * fp8}": (n, fp8, False) for n in _rows(toy) for fp8 in (False, True)
    }
    return _each(milliseconds, cases | {"both passes": (64 if toy else 8192, False, True)})


def fp8(toy):
    """The largest product of a 7B."""
    shape = (256, 128) if toy else (2 * 18944, 3584)

    def milliseconds(has_kernels, rows, is_fp8):
        matmuls = Matmuls(sharding.make_mesh(), has_kernels=has_kernels, fuses_sums=not has_kernels)
        return _milliseconds(matmuls.linear, _normal(rows, shape[1]), _weights(shape, is_fp8))

    return _each(
        milliseconds,
        {f"{n} rows in {x}": (n, x == "fp8") for n in _rows(toy) for x in ("bf16", "fp8")},
    )


def paged_attention(toy):
    """One layer of Gemma 3 12B, whose heads are 256 wide, for rows of 8,192 tokens."""
    rows, columns = (2, 4) if toy else (64, 128)

    def milliseconds(has_kernel, window):
        attention = PagedAttention(sharding.make_mesh(), has_kernel)
        table = jnp.arange(rows * columns, dtype=jnp.int32).reshape(rows, columns)
        lengths = jnp.full(rows, 64 * columns - 1, jnp.int32)
        mask = paged_mask(table, lengths, jnp.ones((rows, 1, 1), bool), window)
        pages = KV(*[_normal(table.size, 8, 64, 256)] * 2)
        return _milliseconds(lambda *x: attention(*x, 1), _normal(rows, 8, 2, 1, 256), pages, mask)

    return _each(milliseconds, {"all keys": (None,), "in a window": (8 * columns,)})


def delta_step(toy):
    """One layer of Qwen3.5-9B, for 8 steps."""

    def milliseconds(has_kernel, rows):
        shapes = (16, 128), (16, 128), (32, 128), (32,), (32,)
        inputs = DeltaInputs(*(jnp.full((rows, 1, *shape), -0.01) for shape in shapes))
        batch = jnp.arange(1, rows + 1), jnp.ones(rows, "int32"), jnp.ones((rows, 1, 1), bool)

        def step(matrices, _):
            given = RecurrentStates(None, matrices), *batch
            layer = (
                KernelRecurrence(*given, sharding.make_mesh())
                if has_kernel
                else TreeRecurrence(*given)
            )
            outputs = layer.delta_rule(inputs)
            return layer._matrices_after(jnp.zeros(rows, "int32")), outputs

        matrices = jnp.zeros((rows + 1, 32, 128, 128))
        return _milliseconds(lambda x: jax.lax.scan(step, x, length=8), matrices)

    return _each(milliseconds, {f"{n} rows": (n,) for n in _rows(toy)})


def _each(milliseconds, cases):
    versions = ["xla"] if kernels.obstacle(jax.devices()[0]) else ["pallas", "xla"]
    return checks.each(
        {
            f"{name}, {label}, ms": functools.partial(milliseconds, name == "pallas", *case)
            for name in versions
            for label, case in cases.items()
        }
    )


def _rows(toy):
    return (1,) if toy else (1, 16, 256)


def _normal(*shape):
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def _weights(shape, is_fp8):
    if not is_fp8:
        return Matrices(_normal(*shape))
    scales = jnp.ones((*shape[:-2], shape[-1] // 128, shape[-2]))
    return Matrices(_normal(*shape).astype(jnp.float8_e4m3fn), scales)


def _milliseconds(function, *arrays):
    program = jax.jit(function)
    return 1e3 * probes.median_seconds(lambda: jax.block_until_ready(program(*arrays)))
