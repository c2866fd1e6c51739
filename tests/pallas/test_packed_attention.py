"""Packed attention: the kernels, interpreted with race detection, and the XLA version."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdelta.pallas import packed_reference
from tests.pallas.test_paged_attention import interpreted, needs_interpreter


def packed(*groups):
    """The ends and the dense mask of groups, each a prompt's length and its completions'."""
    ends, owners = [], []
    for number, (prompt, *completions) in enumerate(groups):
        stops = len(ends) + prompt + np.cumsum(completions)
        ends += np.repeat([stops[-1], *stops], [prompt, *completions]).tolist()
        owners += [(number, i) for i, n in enumerate([prompt, *completions]) for _ in range(n)]
    group, part = np.array(owners).T
    is_kin = (group[:, None] == group) & ((part == 0) | (part[:, None] == part))
    return np.int32(ends), is_kin & np.tri(len(ends), dtype=bool)


def dense(queries, keys, values, mask):
    scores = jnp.einsum("hgqd,hkd->hgqk", queries, keys) / queries.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(mask[None, None], scores, -jnp.inf))
    return jnp.einsum("hgqk,hkd->hgqd", weights, values)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(attend, queries, keys, values, slope, *mask):
    mixed, back = jax.vjp(lambda *arrays: attend(*arrays, *mask), queries, keys, values)
    return mixed, *back(slope)


def compare(rng, run, groups, shape, dtype, tolerance, size=None):
    ends, mask = packed(*groups)
    positions, window = np.int32(mask.sum(1) - 1), None
    if size:
        mask &= positions[:, None] - positions < size
        window = packed_reference.Window(positions, positions + size)
    heads, group, width = shape
    queries, slope = (2 * rng.normal(size=(2, heads, group, len(ends), width))).astype(dtype)
    keys, values = rng.normal(size=(2, heads, len(ends), width)).astype(dtype)
    arrays = queries, keys, values, slope
    expected = both_passes(dense, *map(np.float32, arrays), mask)
    for ours, theirs in zip(run(*arrays, ends, window), expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 0.015)])
@pytest.mark.parametrize("window", [None, 11])
def test_xla_matches_dense_attention_both_ways(rng, dtype, tolerance, window):
    run = functools.partial(both_passes, functools.partial(packed_reference.attend, tile=8))
    compare(rng, run, [(19, 30, 1, 9), (0, 3), (7, 2, 9)], (2, 3, 8), dtype, tolerance, window)


@needs_interpreter
@pytest.mark.parametrize(
    ("groups", "shape", "window"),
    [
        pytest.param(
            [(150, 140, 1, 200), (9, 12)],
            (1, 2, 128),
            None,
            id="more tiles than stages",
            marks=pytest.mark.slow,
        ),
        pytest.param([(5, 100, 23)], (2, 1, 64), None, id="one tile"),
        pytest.param(
            [(100, 200, 84)],
            (1, 1, 256),
            70,
            id="a window, and heads of 256",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_kernels_match_dense_attention_both_ways(rng, groups, shape, window):
    from jdelta.pallas import packed_attention

    run = functools.partial(interpreted, both_passes, packed_attention.attend)
    compare(rng, run, groups, shape, jnp.bfloat16, 0.015, window)


def test_only_tiles_that_see_each_other_meet():
    ends, mask = packed((16, 24, 24), (3, 13))
    tiles = mask.reshape(10, 8, 10, 8)
    order, unmasked, count = packed_reference.tile_schedule(ends, 8, 8)
    for tile in range(10):
        assert set(order[tile, : count[tile]].tolist()) == set(tiles[tile].any((0, 2)).nonzero()[0])
        assert order[tile, : unmasked[tile]].tolist() == list(tiles[tile].all((0, 2)).nonzero()[0])
