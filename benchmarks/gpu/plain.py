"""The same step with no library: `device_get`, XOR on the host, and `device_put`.

It is spared what jdelta also does: it changes no layout, codes and stores nothing, and verifies
nothing. Only the transfers count as pauses, and the XORs run on all cores.
"""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import job as jobs
from benchmarks import probes
from jdelta.threads import CORES

_PIECE = 1 << 24  # Words, for one thread.


@jax.jit
def _cast(params):
    halves = (x.astype(jnp.bfloat16).reshape(-1) for x in jax.tree.leaves(params))
    return [jax.lax.bitcast_convert_type(x, jnp.uint16) for x in halves]


def figures(toy):
    params = jobs.Job(jobs.TOY if toy else jobs.QWEN_7B).random()
    # This warms up both transfers. The one copy on the host is the trainer's and the sampler's.
    held = [np.array(x) for x in jax.device_get(_cast(params))]
    jax.block_until_ready(jax.device_put(held))
    params = jobs.step(params, 0)

    new, getting = probes.timed(lambda: jax.device_get(_cast(params)))
    yield "trainer paused, ms", 1e3 * getting
    _, xoring = probes.timed(_xor, held, new)
    _, putting = probes.timed(lambda: jax.block_until_ready(jax.device_put(held)))
    assert np.array_equal(held[-1], new[-1])
    yield "sampler paused, ms", 1e3 * putting
    yield "whole step, ms", 1e3 * (getting + xoring + putting)


def _xor(held, new):
    def send(old, new):
        masks = old ^ new
        places = np.flatnonzero(masks != 0)
        old[places] ^= masks[places]

    def pieces(arrays):
        return [x[start : start + _PIECE] for x in arrays for start in range(0, x.size, _PIECE)]

    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        list(pool.map(send, pieces(held), pieces(new)))
