"""The bytes match docs/format.md, and what earlier releases stored still opens."""

import numpy as np
import pytest
import safetensors.numpy

import jdelta
from tests.arrays import assert_same, changed, random
from tests.format import golden, reader

RELEASES = sorted(golden.FOLDER.iterdir())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "uint8", "int64", "complex128"])
@pytest.mark.parametrize("share", [0, 0.03, 0.6])
def test_the_plain_reader_reads_deltas(rng, small_chunks, dtype, share):
    old = {"w": random(rng, (30, 40), dtype), "scalar": random(rng, (), dtype)}
    new = changed(rng, old, share)
    delta = jdelta.diff(old, new)
    assert_same(reader.apply_delta(old, delta.to_bytes()), new)
    assert delta.digest == reader.digest(new)


def test_the_plain_reader_reads_streams(tmp_path, small_chunks):
    with jdelta.Publisher(tmp_path, snapshot_every=2) as publisher:
        for version in range(4):
            publisher.publish(golden.weights(version))
    expected = [golden.weights(version) for version in range(4)]
    assert_same(list(reader.read_stream(tmp_path, "version", 0)), expected)
    assert_same(list(reader.read_stream(tmp_path, "snapshot", 2)), expected[2:])


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_golden_delta(release):
    data = (release / "delta.safetensors").read_bytes()
    assert_same(jdelta.apply(golden.weights(0), jdelta.Delta.from_bytes(data)), golden.weights(1))
    manifest = reader.read_manifest(safetensors.numpy.load(data)["manifest"].tobytes())
    assert {p[0] for entry in manifest["entries"] for p in entry["payloads"] if p} == {1, 2, 3}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_golden_stream(release):
    subscriber = jdelta.Subscriber(release / "stream")
    for version in (3, 0, 1, 2):
        report = subscriber.sync(version)
        assert (report.step, report.metadata) == (10 * version, {"run": "golden"})
        assert_same(subscriber.params, golden.weights(version))


def test_a_newer_format_asks_for_an_upgrade():
    data = jdelta.diff(np.zeros(3), np.ones(3)).to_bytes()
    for old, new in [(b'"jdelta":"1"', b'"jdelta":"2"'), (b"JDLT\1", b"JDLT\2")]:
        with pytest.raises(jdelta.FormatError, match=r"format version 2.*upgrade jdelta"):
            jdelta.Delta.from_bytes(data.replace(old, new))


def test_single_steps_cost_little_more_than_their_entropy(rng):
    """At 1% changed, a position holds 8.1 bits and the mask of one step 2."""
    old = random(rng, (1000, 1000), "uint16")
    delta = jdelta.diff(old, old + (rng.random(old.shape) < 0.01))
    assert 8 * len(delta.to_bytes()) / delta.changed < 10.7
