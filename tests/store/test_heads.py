"""A stream whose head is lost, while its versions are whole."""

import shutil

import pytest

import jdelta
from jdelta.format import envelope
from jdelta.store import keys, retention
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from tests.arrays import assert_same, versions
from tests.orbax import test_handlers as orbax
from tests.sync.streams import at, folder, publish

DAMAGE = {
    "a flipped bit": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
    "its version": lambda data: data[:7] + b"\1" + data[8:],
    "zeroed": lambda data: bytes(len(data)),
    "cut short": lambda data: data[:20],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize(("damage", "where"), [*((x, "folder") for x in DAMAGE), ("empty", "s3")])
def test_the_next_publisher_rebuilds_a_damaged_head(tmp_path, rng, request, caplog, damage, where):
    url = request.getfixturevalue("s3_url") if where == "s3" else tmp_path
    trees, store = versions(rng, 5), Store(url)
    publish(url, trees[:4], snapshot_every=2, keep=2)
    subscriber, before = at(url, 2), Stream(store).existing()
    store.write("head", DAMAGE[damage](store.read("head")))
    with pytest.raises(jdelta.FormatError, match="a publisher rebuilds"):
        subscriber.sync()
    with jdelta.Publisher(url) as publisher:
        assert Stream(store).existing() == before == (before.id, 3, 2)
        report = publisher.publish(trees[4]).result()
    assert "was damaged, and is rebuilt from versions 2 to 3" in caplog.text
    assert (report.version, report.changed) == (4, jdelta.diff(*trees[3:]).changed)
    subscriber.sync()
    assert_same(subscriber.params, trees[4])


def test_a_running_publisher_rebuilds_it(tmp_path, rng):
    trees = versions(rng, 2)
    with jdelta.Publisher(tmp_path) as publisher:
        publisher.publish(trees[0]).result()
        publisher._commits.submit("waiting for the head", int).result()
        (tmp_path / "head").write_bytes(b"?")
        assert publisher.publish(trees[1]).result().version == 1
    assert_same(at(tmp_path, None).params, trees[1])


def test_a_missing_head_is_rebuilt_around_pinned_versions(tmp_path, rng):
    orbax.save(tmp_path, versions(rng, 11), max_to_keep=1, keep_period=7)
    stream = Stream(Store(tmp_path / "stream"))
    retention.collect(stream, keep=1)
    before = stream.existing()
    (tmp_path / "stream/head").unlink()
    with pytest.raises(jdelta.FormatError, match="has versions, but no head"):
        retention.collect(stream, keep=1)
    jdelta.Publisher(tmp_path / "stream").close()
    assert stream.existing() == before == (before.id, 10, 9)


def test_versions_before_a_lost_one_stay_kept(tmp_path, rng):
    publish(tmp_path, trees := versions(rng, 5), snapshot_every=3)
    shutil.rmtree(folder(tmp_path, 2))
    (tmp_path / "head").write_bytes(b"")
    jdelta.Publisher(tmp_path).close()
    retention.collect(Stream(Store(tmp_path)), keep=None)
    for version in (1, 4):
        assert_same(at(tmp_path, version).params, trees[version])


def test_of_two_streams_in_a_folder_the_later_gets_the_head(tmp_path, rng, monkeypatch):
    trees = versions(rng, 3)
    with monkeypatch.context() as patched:
        patched.setattr(keys.time, "time", lambda: 1.7e9)
        publish(tmp_path / "old", trees[:2])
    publish(tmp_path / "new", trees[2:])
    shutil.copytree(tmp_path / "old", tmp_path / "new", dirs_exist_ok=True)
    (tmp_path / "new/head").write_bytes(b"")
    jdelta.Publisher(tmp_path / "new").close()
    assert_same(at(tmp_path / "new", None).params, trees[2])


@pytest.mark.parametrize("is_newer", [True, False], ids=["a newer release's", "the user's own"])
def test_a_head_that_is_somebody_elses_is_left_alone(tmp_path, rng, is_newer):
    data = envelope.seal(bytes(40), version=9) if is_newer else b"my notes"
    if is_newer:
        publish(tmp_path, versions(rng, 1))
    (tmp_path / "head").write_bytes(data)
    with pytest.raises(jdelta.FormatError, match="upgrade jdelta" if is_newer else "head"):
        jdelta.Publisher(tmp_path)
    assert (tmp_path / "head").read_bytes() == data
