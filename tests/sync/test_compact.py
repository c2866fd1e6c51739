"""Streams in the compact codec, which decodes against the old words of whole chunks."""

import jax.numpy as jnp
import numpy as np
import pytest

import jdelta
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit
from jdelta.weights import replica
from tests.arrays import assert_same, mesh, put, trained
from tests.sync.streams import at, corrupt, intercepted, parts, parts_read, publish

CONVERTS = {
    "none": lambda w: w,
    "fused": lambda w: {"x": jnp.concatenate([w["a"].T, w["c"].reshape(16, 32).repeat(3, 0)], 1)},
    "sliced": lambda w: {"x": w["a"][4:12, 8:40], "y": w["b"][::2]},
    "cast": lambda w: {"x": w["a"].astype("float32")},
}


@pytest.mark.parametrize("name", CONVERTS)
def test_each_sync_reads_only_its_deltas(tmp_path, rng, small_chunks, name):
    trees, convert = trained(rng, 6, rate=3e-4), CONVERTS[name]
    publish(tmp_path, [put(tree, mesh(), "y") for tree in trees], codec="compact")
    subscriber = at(tmp_path, 0, convert=convert, like=put(convert(trees[0]), mesh(), "x"))
    for version, expected in [(1, {"v1"}), (4, {"v2", "v3", "v4"}), (5, {"v5"})]:
        with intercepted() as seen:
            if version == 5:
                assert subscriber.prefetch().result() == 5
            subscriber.sync(version)
        assert parts_read(seen) == expected
        assert_same(subscriber.params, convert(trees[version]))
    assert_same(at(tmp_path, None, convert=convert).params, convert(trees[5]))


def test_weights_that_hold_whole_chunks_need_no_copy(tmp_path, rng, monkeypatch):
    publish(tmp_path, trees := trained(rng, 2), codec="compact")
    kept, blank = [], replica.blank
    monkeypatch.setattr(replica, "blank", lambda chunks: kept.extend(chunks) or blank(chunks))
    at(tmp_path, 0, like=put(trees[0], mesh(), "x")).sync()
    assert not kept
    at(tmp_path, 0, convert=CONVERTS["sliced"])
    assert kept


def test_restarts_that_change_the_grid_and_the_codec(tmp_path, rng):
    trees = trained(rng, 8, rate=3e-4)
    runs = [("compact", ()), ("compact", ("x",)), ("fast", (("x", "y"),)), ("compact", ())]
    for i, (codec, spec) in enumerate(runs):
        publish(tmp_path, [put(t, mesh(), *spec) for t in trees[2 * i : 2 * i + 2]], codec=codec)
    for convert in (CONVERTS["none"], CONVERTS["sliced"]):
        subscriber = at(tmp_path, 0, convert=convert)
        for version in (2, 5, 7, 3, 7):
            subscriber.sync(version)
            assert_same(subscriber.params, convert(trees[version]))
    assert [v.damage for v in audit.verify(Stream(Store(tmp_path)))] == [[]] * 8


def test_altered_weights_are_not_mistaken_for_a_damaged_delta(tmp_path, rng):
    publish(tmp_path, trees := trained(rng, 2, rate=3e-4), codec="compact")
    subscriber = at(tmp_path, 0, like={name: np.copy(x) for name, x in trees[0].items()})
    subscriber.params["a"][...] = 0
    subscriber.sync()
    assert_same(subscriber.params, trees[1])


def test_a_damaged_delta_leaves_the_old_version(tmp_path, rng):
    publish(tmp_path, trees := trained(rng, 3, rate=3e-4), codec="compact")
    corrupt(parts(tmp_path, 1)[0])
    subscriber = at(tmp_path, 0)
    with pytest.raises(jdelta.FormatError, match="cannot read version 1"):
        subscriber.sync()
    assert_same(subscriber.params, trees[0])
    assert [v.readable for v in audit.verify(Stream(Store(tmp_path)))] == [True, False, False]
