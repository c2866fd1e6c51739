"""One token of the gated delta rule, for Hopper. `models/delta_rule.py` describes the rule.

Decoding is bound by the states' bytes. This reads each once and writes it in place, where XLA
gathers, multiplies and scatters them in several passes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas.tiles import Ref

_ROWS = 64  # Of a head's state, that one block of threads takes.
_MATRIX = plgpu.Layout.WGMMA


def takes(key_dim: int, value_dim: int) -> bool:
    """Returns whether the kernel supports heads of these sizes."""
    return key_dim in (64, 128) and value_dim % _ROWS == 0


def advance(
    matrices: jax.Array,
    states: jax.Array,
    lengths: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    log_decays: jax.Array,
    rates: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Moves each row's state on by one token. The last five are `DeltaInputs` with no token axis.

    Args:
        matrices: float32[states, heads, value_dim, key_dim]
        states: int32[rows]: each row's place there. One with 0 is skipped, and gets zeros.
        lengths: int32[rows]: the tokens that it has seen. With none, it starts from zeros.

    Returns:
        The outputs, in the shape of `values`, and the matrices.
    """
    (rows, heads, value_dim), key_dim = values.shape, keys.shape[2]
    shape = _ROWS, key_dim

    def kernel(matrices: Ref, states: Ref, lengths: Ref, *refs: Ref) -> None:
        queries, keys, values, decays, rates, outputs = refs
        row, head = lax.axis_index("row"), lax.axis_index("head")
        part = pl.ds(lax.axis_index("part") * _ROWS, _ROWS)
        key_head, state = lax.div(head, np.int32(heads // keys.shape[1])), states[row]

        @pl.when(state > 0)
        def _() -> None:
            query, key = (
                lax.broadcast_in_dim(_load(x.at[row, key_head], _MATRIX.reduce(0)), shape, [1])
                for x in (queries, keys)
            )
            own = matrices.at[state, head, part]
            held = _load(own, _MATRIX)
            matrix = lax.cond(lengths[row] > 0, lambda: held * decays[row, head], _zeros(shape))
            error = _load(values.at[row, head, part], _MATRIX.reduce(1)) - (matrix * key).sum(1)
            matrix += lax.broadcast_in_dim(error * rates[row, head], shape, [0]) * key
            own[...] = matrix
            outputs[row, head, part] = (matrix * query).sum(1)

    ref = jax.new_ref(matrices)  # A kernel cannot alias an output to an input.
    outputs = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(values.shape, jnp.float32),
        grid=(rows, heads, value_dim // _ROWS),
        grid_names=("row", "head", "part"),
    )(ref, states, lengths, queries, keys, values, jnp.exp(log_decays), rates)
    return jnp.where(states[:, None, None] > 0, outputs, 0), jax.freeze(ref)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]


def _zeros(shape: tuple[int, int]) -> Any:
    return lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _MATRIX)
