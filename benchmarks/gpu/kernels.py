"""Each kernel's memory traffic, beside a copy's.

One launch runs a kernel many times, so the host's dispatch is no part of the time. Each array is
1 GiB, twenty times an H100's L2 cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdelta
from benchmarks import probes
from benchmarks.gpu import checks
from jdelta.backends import choice
from jdelta.backends.device import slabs
from jdelta.backends.device.kernels import XLA
from jdelta.format import grid
from jdelta.format.tensor import Tensor
from jdelta.pallas.hashing import BLOCK, ROW
from jdelta.pallas.window import LINE_BYTES, Window

SHAPE = (32768, 16384)
ROUNDS = 50


class Case(NamedTuple):
    """A `ShapeDtypeStruct` among its arrays stands for random words."""

    step: Callable[..., Any]  # From the state and the inputs to the next state.
    state: Any
    inputs: tuple[Any, ...]
    nbytes: int  # That a step must read and write.


def figures(toy):
    backends = {"xla": XLA}
    if choice.HAS_PALLAS:
        try:
            backends["pallas"] = choice.select(jax.devices()[0], "pallas").kernels
        except jdelta.UsageError as error:  # The conformance part says which kernel is wrong.
            yield "pallas", str(error)
    shape, rounds = ((32, 512), 2) if toy else (SHAPE, ROUNDS)
    rates = {
        name: functools.partial(_rate, backends.get(name.split()[0], XLA), case, rounds, toy)
        for name, case in cases(backends, shape).items()
    }
    measured = {}
    for name, rate in checks.each(rates):
        yield f"{name}, GB/s", rate
        if isinstance(rate, float):
            measured[name] = rate
            if name != "copy" and "copy" in measured:
                yield f"{name}, % of copy", 100 * rate / measured["copy"]


def _rate(kernels, case, rounds, toy):
    """A case's GB/s, counting reads and writes."""
    program = loop(case.step, rounds)
    state, inputs = jax.tree.map(_make, (case.state, case.inputs))

    def run():
        nonlocal state
        state = jax.block_until_ready(kernels.launch(program, state, inputs))

    return case.nbytes * rounds / probes.median_seconds(run, 1 if toy else 5) / 1e9


def cases(backends, shape):
    rows, columns = shape
    tensor = Tensor("w", "uint16", shape)
    lines = (tensor.size * 2 // LINE_BYTES, LINE_BYTES // 2)  # As a contiguous piece is framed.
    matrix = jax.ShapeDtypeStruct(lines, np.uint16)
    slab = jax.ShapeDtypeStruct((tensor.size,), np.uint16)
    table = slabs.descriptors(grid.chunks(tensor, grid.cut(tensor, [grid.whole(shape)])))
    whole = Window(view=lines, shape=lines, aligned=True)
    # Like a fused weight, it has several runs in a row; and no extent is a whole number of tiles.
    ragged = Window((rows, 4, columns // 4), (rows - 2, 4, columns // 4 - 8), aligned=True)
    found = {"copy": Case(jnp.invert, matrix, (), 2 * tensor.nbytes)}
    for name, kernels in backends.items():
        found[f"{name} scan"] = Case(
            step=functools.partial(_scan, kernels),
            state=(_zeros(tensor.size // ROW), _zeros(tensor.size // BLOCK, 2)),
            inputs=(slab, slab, table),
            nbytes=2 * tensor.nbytes + tensor.size // 8,
        )
        for label, window in {"digest": whole, "ragged digest": ragged}.items():
            rank = len(window.shape)
            found[f"{name} {label}"] = Case(
                step=functools.partial(_digest, kernels, window),
                state=_zeros(1, 2),
                inputs=(matrix, np.zeros((1, rank), np.int32), _zeros(1, 3 + rank)),
                nbytes=2 * math.prod(window.shape),
            )
        found[f"{name} xor"] = Case(
            step=functools.partial(_xor, kernels, whole),
            state=matrix,
            inputs=(np.zeros(2, np.int32), matrix),
            nbytes=3 * tensor.nbytes,
        )
    return found


def loop(step, rounds):
    """A jitted function of a donated state and the inputs."""

    def body(_, carried):
        # The barrier ties the inputs to the state, or XLA would hoist the work out of the loop.
        state, inputs = lax.optimization_barrier(carried)
        return step(state, *inputs), inputs

    def run(state, inputs):
        return lax.fori_loop(0, rounds, body, (state, inputs))[0]

    return jax.jit(run, donate_argnums=0)


def _scan(kernels, _, old, new, table):
    return tuple(kernels.scan(old, new, table, run=ROW))


def _digest(kernels, window, _, words, corners, sources):
    return kernels.digest(words, window, corners, sources)


def _xor(kernels, window, words, corner, masks):
    return kernels.xor(words, window, corner, masks)


def _zeros(*shape):
    return np.zeros(shape, np.uint32)


def _make(x):
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.random.bits(jax.random.key(np.random.randint(2**31)), x.shape, x.dtype)
    return jnp.array(x)
