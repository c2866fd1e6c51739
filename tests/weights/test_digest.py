import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jdelta
from tests.arrays import mesh, put, random
from tests.format import reader


def test_sharding_and_backend_do_not_matter(backend, rng):
    tree = {"w": random(rng, (64, 128)), "f": random(rng, (8, 4), "float32")}
    expected = reader.digest(tree)
    for spec in [(), ("x",), ("y", "x"), (None, ("x", "y"))]:
        sharded = {name: put(x, mesh(), *spec) for name, x in tree.items()}
        assert jdelta.digest(sharded, backend=backend) == expected


def test_names_shapes_and_dtypes_matter():
    x = np.zeros(6, np.float16)
    trees = [
        {"a": x},
        {"b": x},
        {"a": x.reshape(2, 3)},
        {"a": x.view(np.int16)},
        {"a": x, "b": x[:0]},
    ]
    assert len({jdelta.digest(tree) for tree in trees}) == len(trees)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("constant", [False, True])
def test_sign_flips_swaps_and_negation_all_differ(rng, dtype, constant):
    x = (np.ones(24) if constant else rng.permutation(24) / 8 + 2**4 * rng.random(24)).astype(
        jnp.dtype(dtype)
    )
    variants = [x, -x]
    for i, j in itertools.combinations(range(x.size), 2):
        flipped, swapped = x.copy(), x.copy()
        flipped[[i, j]], swapped[[i, j]] = -x[[i, j]], x[[j, i]]
        variants += [flipped, swapped]
    assert len({jdelta.digest(v) for v in variants}) == len({v.tobytes() for v in variants})


@pytest.mark.parametrize("mask", [1, 1 << 15, 1 << 31])
def test_the_same_flip_at_a_million_places_never_cancels(mask):
    """Two faults go unseen if they move the sum by opposite amounts."""
    before, after = (reader.terms("w", np.full(1 << 20, word, np.uint32)) for word in (0, mask))
    up, down = (np.ascontiguousarray(x).view(np.uint64) for x in (after - before, before - after))
    assert np.intersect1d(up, down).size == 0
