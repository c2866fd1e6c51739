"""The compact codec, on its own and in deltas."""

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

import jdelta
from tests.arrays import assert_same, changed, mesh, put, random, trained
from tests.format import golden, reader

FLOATS = ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"]


def round_trip(old, new):
    data = jdelta.diff(old, new, codec="compact").to_bytes()
    assert_same(jdelta.apply(old, jdelta.Delta.from_bytes(data)), new)
    assert_same(reader.apply_delta(old, data), new)
    return data


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "float64"])
@hypothesis.settings(max_examples=15)
@hypothesis.given(
    seed=strategies.integers(0, 2**32),
    size=strategies.integers(0, 9000),
    share=strategies.floats(0, 0.3),
)
def test_any_bit_patterns(dtype, seed, size, share):
    rng = np.random.default_rng(seed)
    old = {"w": random(rng, (size,), dtype)}
    round_trip(old, changed(rng, old, share))


@pytest.mark.parametrize("dtype", FLOATS)
def test_small_updates_take_fewer_bytes_than_with_fast(rng, dtype):
    rate = 0.01 * float(jnp.finfo(dtype).eps)
    old, new = trained(rng, 2, {"w": (300, 400)}, dtype, rate)
    assert len(round_trip(old, new)) < 0.85 * len(jdelta.diff(old, new).to_bytes())


def test_a_class_in_which_every_weight_changes_costs_almost_nothing_to_place(rng):
    old = rng.choice([1.0, 64.0], 200_000, p=[0.1, 0.9]).astype(jnp.bfloat16)
    new = (old.view(np.uint16) + (old == 1)).view(old.dtype)
    assert 8 * len(round_trip({"w": old}, {"w": new})) < 1.3 * np.sum(old == 1)


def test_every_backend_and_sharding_gives_the_same_bytes(rng, backend):
    old, new = trained(rng, 2, {"w": (32, 128)})
    placed = [put(tree, mesh(), "x") for tree in (old, new)]
    delta = jdelta.diff(*placed, codec="compact", backend=backend)
    assert delta == jdelta.diff(*placed, codec="compact")
    assert_same(jdelta.apply(put(old, mesh(), None, "y"), delta, backend=backend), new)


def test_the_wrong_base_is_named(rng):
    old, new = trained(rng, 2, {"w": (32, 128)})
    with pytest.raises(jdelta.DigestError, match="'w' is not the one"):
        jdelta.apply(new, jdelta.diff(old, new, codec="compact"))


@pytest.mark.parametrize("release", golden.DELTAS, ids=lambda path: path.name)
def test_golden_compact_delta(release):
    delta = jdelta.Delta.from_bytes((release / "compact.safetensors").read_bytes())
    assert_same(jdelta.apply(golden.weights(0), delta), golden.weights(1))
