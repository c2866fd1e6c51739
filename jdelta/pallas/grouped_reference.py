"""Grouped products, in plain XLA: each row by its own expert. `grouped_product.py` has the kernels.

Rows are sorted by expert, and each expert's are padded to whole tiles. So a tile has one expert, no
product needs a mask, and the work follows the routed tokens. `lax.ragged_dot` would copy the rows
once for each expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.format import fp8
from jdelta.pallas.products import einsum


class Groups(NamedTuple):
    """Where each choice of an expert lies among the sorted and padded rows."""

    places: jax.Array  # int32[tokens, top_k]: each choice's row, or past the last if it has none.
    sources: jax.Array  # int32[rows]: each row's choice, or past the last for padding.
    owners: jax.Array  # int32[tiles]: each tile's expert, or past the last if it is not used.
    bounds: jax.Array  # int32[experts + 1]: each expert's first tile, and the number in use.


class Matrices(NamedTuple):
    """A weight, or a stack of experts' weights, which may be fp8 codes."""

    values: jax.Array  # [..., outputs, inputs]
    scales: jax.Array | None = None  # float32[..., blocks of 128 inputs, outputs]

    def take(self, index: jax.Array) -> "Matrices":
        """Returns the experts at an index of any shape."""
        return jax.tree.map(lambda x: x.at[index].get(mode="clip"), self)

    def dequantized(self) -> jax.Array:
        """Returns the values, times any scales, in float32."""
        if self.scales is None:
            return self.values.astype(jnp.float32)
        scales = self.scales.swapaxes(-1, -2).repeat(fp8.BLOCK, -1)[..., : self.values.shape[-1]]
        return self.values.astype(jnp.float32) * scales


def group(routes: jax.Array, experts: int, tile: int) -> Groups:
    """Sorts int[tokens, top_k] choices into tiles. One that names none of `experts` gets no row."""
    flat = routes.ravel().astype(jnp.int32)
    flat = jnp.where((flat >= 0) & (flat < experts), flat, experts)
    choices, ids = jnp.arange(flat.size, dtype=jnp.int32), jnp.arange(experts, dtype=jnp.int32)
    tiles = (flat.size + min(experts, flat.size) * (tile - 1)) // tile  # The most there can be.
    counts = (flat[:, None] == ids[None]).sum(0, dtype=jnp.int32)
    firsts = jnp.cumulative_sum(counts, include_initial=True)
    bounds = jnp.cumulative_sum(-(-counts // tile), include_initial=True)
    chosen, order = lax.sort_key_val(flat, choices)
    rows = jnp.where(chosen < experts, (bounds * tile - firsts)[chosen] + choices, tiles * tile)
    return Groups(
        places=jnp.zeros_like(flat).at[order].set(rows).reshape(routes.shape),
        sources=jnp.full(tiles * tile, flat.size, jnp.int32).at[rows].set(order, mode="drop"),
        owners=(jnp.arange(tiles)[:, None] >= bounds[None, 1:]).sum(1, dtype=jnp.int32),
        bounds=bounds,
    )


def dispatch(x: jax.Array, groups: Groups) -> jax.Array:
    """Copies [tokens, width] into the rows of their experts. Padding is zero."""
    return _move(x, groups.sources // groups.places.shape[1], groups.places)


def collect(y: jax.Array, groups: Groups) -> jax.Array:
    """Returns each choice's row of `y`: [tokens, top_k, width], with zeros where it has none."""
    return _move(y, groups.places.ravel(), groups.sources[:, None]).reshape(
        *groups.places.shape, -1
    )


def _rows(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _move(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Gathers rows. `targets` lists each one's copies, so the gradient needs no atomic addition."""
    return _rows(x, sources)


_move.defvjp(
    lambda x, sources, targets: (_rows(x, sources), targets),
    lambda targets, d: (_rows(d, targets).sum(1, dtype=jnp.float32).astype(d.dtype), None, None),
)


@jax.custom_vjp
def multiply(x: jax.Array, weights: Matrices, groups: Groups) -> jax.Array:
    """Multiplies each tile of `x`, [rows, inputs], by the transpose of its expert's matrix.

    The result has the dtype of `x`. What it holds in unused tiles is not defined. Codes and scales
    have no gradient.
    """
    return _by_tile("ti,oi->to", x, weights, groups, weights.values.shape[1])


def _backward(residuals: tuple[jax.Array, Matrices, Groups], d_y: jax.Array) -> tuple[Any, ...]:
    x, weights, groups = residuals

    def add(total: jax.Array, index: jax.Array, x: jax.Array, d_y: jax.Array) -> jax.Array:
        return total.at[groups.owners[index]].add(einsum("to,ti->oi", d_y, x))

    d_weights = _fold(add, jnp.zeros(weights.values.shape, jnp.float32), groups, x, d_y)
    d_x = _by_tile("to,oi->ti", d_y, weights, groups, x.shape[1])
    return d_x, Matrices(d_weights.astype(weights.values.dtype)), None


multiply.defvjp(lambda *inputs: (multiply(*inputs), inputs), _backward)


def _by_tile(spec: str, x: jax.Array, weights: Matrices, groups: Groups, width: int) -> jax.Array:
    def put(y: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
        matrix = weights.take(groups.owners[index]).dequantized().astype(rows.dtype)
        return y.at[index].set(einsum(spec, rows, matrix))

    tiles = len(groups.owners)
    zeros = jnp.zeros((tiles, len(x) // tiles, width), jnp.float32)
    return _fold(put, zeros, groups, x).reshape(len(x), width).astype(x.dtype)


def _fold(step: Callable[..., jax.Array], start: jax.Array, groups: Groups, *rows: Any) -> Any:
    """Folds `step` over the tiles that are in use, with each one's index and its `rows`."""
    tiled = [x.reshape(len(groups.owners), -1, x.shape[1]) for x in rows]
    return lax.fori_loop(
        0, groups.bounds[-1], lambda i, y: step(y, i, *(x[i] for x in tiled)), start
    )
