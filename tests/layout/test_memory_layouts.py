"""Arrays that do not lie in memory row by row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding, PartitionSpec

import jdelta
from tests.arrays import mesh
from tests.orbax.test_handlers import restore, save
from tests.sync.streams import publish

BY_COLUMN = Layout((1, 0))
# One word of the first shard changes, and then all words.
TREES = [{"w": np.arange(32, dtype=np.float32).reshape(8, 4)} for _ in range(3)]
TREES[1]["w"][1, 2] = -1
TREES[2]["w"] += 0.1


def by_column():
    return Format(BY_COLUMN, NamedSharding(mesh((2,)), PartitionSpec("x")))


def assert_holds(got, want):
    """A jitted function reads memory in the layout that the array claims, and NumPy may not."""
    assert {x.data.format.layout.major_to_minor for x in got.addressable_shards} == {(1, 0)}
    np.testing.assert_array_equal(jax.jit(lambda x: x * 1)(got), want)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", ["abstract", "array", "adopted"])
@pytest.mark.parametrize("convert", [None, lambda tree: {"w": jnp.abs(tree["w"])}])
def test_a_subscriber_keeps_the_layout_of_like(tmp_path, caplog, backend, kind, convert):
    publish(tmp_path, TREES)
    like = jax.device_put(TREES[0], by_column())
    if kind == "abstract":
        like = {"w": jax.ShapeDtypeStruct((8, 4), "float32", sharding=by_column())}
    options = {"like": like, "convert": convert, "adopt": kind == "adopted", "backend": backend}
    subscriber = jdelta.Subscriber(tmp_path, **options)
    for version, tree in enumerate(TREES):
        subscriber.sync(version)
        assert_holds(subscriber.params["w"], (convert or dict)(tree)["w"])
    assert "reloading" not in caplog.text


@pytest.mark.parametrize("donate", [False, True])
def test_diff_apply_and_publish(tmp_path, backend, donate):
    old, new = jax.device_put(TREES[:2], by_column())
    delta = jdelta.diff(old, new, backend=backend)
    assert delta.changed == 1
    assert publish(tmp_path, [old, new], backend=backend)[1].digest == jdelta.digest(TREES[1])
    assert_holds(jdelta.apply(old, delta, donate=donate, backend=backend)["w"], TREES[1]["w"])


def test_orbax_restores_into_it(tmp_path):
    save(tmp_path, TREES[:2])
    assert_holds(restore(tmp_path, 1, jax.device_put(TREES[0], by_column()))["w"], TREES[1]["w"])
