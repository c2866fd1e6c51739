"""The bytes match docs/format.md, and what earlier releases stored still opens."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit
from tests.arrays import assert_same, changed, random
from tests.format import golden, reader
from tests.sync import streams

STREAMS = sorted(str(path.relative_to(golden.FOLDER)) for path in golden.FOLDER.glob("*/stream*"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "uint8", "int64", "complex128"])
@pytest.mark.parametrize("share", [0, 0.03, 0.6])
def test_the_plain_reader_reads_deltas(rng, small_chunks, dtype, share):
    old = {"w": random(rng, (30, 40), dtype), "scalar": random(rng, (), dtype)}
    new = changed(rng, old, share)
    delta = jdelta.diff(old, new)
    assert_same(reader.apply_delta(old, delta.to_bytes()), new)
    assert delta.digest == reader.digest(new)


def test_the_plain_reader_reads_streams(tmp_path, small_chunks, index_place):
    with jdelta.Publisher(tmp_path, snapshot_every=2) as publisher:
        for version in range(4):
            publisher.publish(golden.weights(version))
    expected = [golden.weights(version) for version in range(4)]
    assert_same(list(reader.read_stream(tmp_path, "version", 0)), expected)
    assert_same(list(reader.read_stream(tmp_path, "snapshot", 2)), expected[2:])


@pytest.mark.parametrize("release", golden.DELTAS, ids=lambda path: path.name)
def test_golden_delta(release):
    data = (release / "delta.safetensors").read_bytes()
    assert_same(jdelta.apply(golden.weights(0), jdelta.Delta.from_bytes(data)), golden.weights(1))
    manifest = reader.read_manifest(safetensors.numpy.load(data)["manifest"].tobytes())
    assert {p[0] for entry in manifest["entries"] for p in entry["payloads"] if p} == {1, 2, 3}


@pytest.mark.parametrize("name", STREAMS)
def test_golden_stream(name):
    subscriber = jdelta.Subscriber(golden.FOLDER / name)
    for version in (3, 0, 1, 2):
        report = subscriber.sync(version)
        assert (report.step, report.metadata) == (10 * version, {"run": "golden"})
        assert_same(subscriber.params, golden.weights(version))


@pytest.mark.parametrize("name", STREAMS)
def test_a_golden_stream_is_continued(tmp_path, name, caplog):
    url = shutil.copytree(golden.FOLDER / name, tmp_path / "stream")
    follower = streams.at(url, 2)
    with jdelta.Publisher(url) as publisher:
        report = publisher.publish(golden.weights(4), step=40).result()
    assert report.changed == jdelta.diff(golden.weights(3), golden.weights(4)).changed
    assert ("goes on in format 2" in caplog.text) == name.startswith("v1")
    for subscriber in (follower, jdelta.Subscriber(url)):
        assert subscriber.sync().version == 4
        assert_same(subscriber.params, golden.weights(4))
    assert follower.sync(step=10).version == 1
    assert [v.damage for v in audit.verify(Stream(Store(url)))] == [[]] * 5
    assert_same(list(reader.read_stream(url, "version", 0))[-1], golden.weights(4))


def test_a_newer_manifest_asks_for_an_upgrade(tmp_path):
    streams.publish(tmp_path, [golden.weights(0)])
    path = streams.folder(tmp_path, 0) / "manifest"
    path.write_bytes(path.read_bytes().replace(b"JDLT\2", b"JDLT\3", 1))
    with pytest.raises(jdelta.FormatError, match=r"format version 3.*upgrade jdelta"):
        streams.at(tmp_path, 0)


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
