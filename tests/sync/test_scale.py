"""Metadata for many hosts and chunks. Threads stand in for hosts, which meet only in the store."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import jdelta
from benchmarks import scale
from jdelta.backends.host import backend, sums
from jdelta.format import affine, envelope, grid, index, manifest, parts
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import ALONE, Hosts
from jdelta.store import retention
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit, upload
from jdelta.sync.reader import StreamReader
from jdelta.sync.writer import StreamWriter
from jdelta.weights import replica
from tests.arrays import assert_same, random, versions
from tests.format import reader
from tests.sync import streams
from tests.sync.streams import at, corrupt, fail, intercepted, publish

HOSTS = 21


@pytest.fixture
def tree(rng):
    return {f"w{i}": random(rng, (2 * HOSTS, 8), "uint16") for i in range(12)}


def publish_from_all_hosts(url, tree):
    """The first version, with two shards on each host. Returns each host's future."""
    tensors = [Tensor(name, "uint16", x.shape) for name, x in tree.items()]
    catalog = scale.sharded(tensors, 2 * HOSTS, HOSTS)
    writer = StreamWriter(Store(url), codec="fast", snapshot_every=None)
    position = writer.with_position(ALONE, lambda position: position)
    pending = writer.plan_version(
        position, catalog, ALONE, step=None, metadata="{}", files=None, outline=None
    )

    def outgoing(chunk):
        words = tree[chunk.tensor.name][grid.slices(chunk.box)].reshape(-1)
        return parts.OutgoingChunk(
            chunk, sums.of_chunk(words, chunk), parts.encode_values(chunk, words)
        )

    def run(host):
        hosts = Hosts()
        hosts.count, hosts.index = HOSTS, host
        ours = pending._replace(version=dataclasses.replace(pending.version, hosts=hosts))
        return writer.commit(ours, map(outgoing, catalog.written_by(host).chunks))

    with ThreadPoolExecutor(HOSTS) as pool:
        return [pool.submit(run, host) for host in range(HOSTS)]


def test_hosts_add_up_a_version_through_a_tree(tmp_path, tree, index_place, monkeypatch):
    monkeypatch.setattr(upload, "FANOUT", 3)
    commits = [future.result() for future in publish_from_all_hosts(tmp_path, tree)]
    assert {commit.digest for commit in commits} == {jdelta.digest(tree)}
    folder = streams.folder(tmp_path, 0)
    stored = [*streams.parts(tmp_path, 0), folder / "manifest"]
    assert commits[0].nbytes == sum(path.stat().st_size for path in stored)
    assert_same(at(tmp_path, 0).params, tree)
    assert_same(next(reader.read_stream(tmp_path, "version", 0)), tree)
    publish(tmp_path, [tree, tree], snapshot_every=2, keep=1)
    assert not [path for path in folder.rglob("*") if path.is_file()]


def test_a_failure_deep_in_the_tree_reaches_every_host(tmp_path, tree, monkeypatch):
    monkeypatch.setattr(upload, "FANOUT", 3)
    with intercepted(fail("write", "/20-0.safetensors")):
        futures = publish_from_all_hosts(tmp_path, tree)
    assert all("injected" in str(future.exception()) for future in futures)
    assert jdelta.Subscriber(tmp_path).latest is None
    assert retention.collect(Stream(Store(tmp_path)), None, grace=0).uploads_deleted == 1


@pytest.mark.parametrize("share", ["two hosts' shards", "two tensors"])
def test_a_reader_reads_only_its_share_of_the_index(tmp_path, tree, monkeypatch, share):
    monkeypatch.setattr(index, "INLINE_RECORDS", 0)
    monkeypatch.setattr(index, "PART_RECORDS", 7)
    publish_from_all_hosts(tmp_path, tree)
    stream = Stream(Store(tmp_path))
    head = stream.existing()
    commit = stream.version(head.id, 0)
    everything = commit.catalog.everything()
    is_ours = [
        3 <= chunk.box[0].start < 6 if "shards" in share else chunk.tensor.name in ("w3", "w7")
        for chunk in everything.chunks
    ]
    words = replica.blank([everything.chunks[i] for i in np.flatnonzero(is_ours)])
    payloads = commit.payloads(everything)
    before = stream.store.bytes_read
    copy = replica.Replica.of_chunks(commit.tensors, words)
    StreamReader(stream, head, commit, copy)._follow(None)
    ours = [payloads[i] for i in np.flatnonzero(is_ours)]
    assert stream.store.bytes_read - before == sum(x.size + index.RECORD_BYTES for x in ours)
    for chunk, flat in words.items():
        assert_same(flat, tree[chunk.tensor.name][grid.slices(chunk.box)].reshape(-1))


def test_a_damaged_index_is_named_and_gone_around(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(index, "INLINE_RECORDS", 0)
    trees = versions(rng, 4)
    publish(tmp_path, trees, snapshot_every=3)
    first, _ = streams.parts(tmp_path, 1)
    corrupt(first, parts.DATA_START)
    subscriber = at(tmp_path, 0)
    with pytest.raises(jdelta.FormatError, match=f"{first.name} is damaged: a chunk's record"):
        subscriber.sync(1)
    subscriber.sync()
    assert_same(subscriber.params, trees[3])
    assert [bool(v.damage) for v in audit.verify(Stream(Store(tmp_path)))] == [0, 1, 0, 0]


@pytest.mark.parametrize("codec", ["fast", "compact"])
def test_part_of_a_tensor_is_checked_from_the_index(
    tmp_path, rng, small_chunks, index_place, codec
):
    trees = versions(rng, 3, {"w": (64, 32)})
    publish(tmp_path, trees, codec=codec)
    subscriber = jdelta.Subscriber(tmp_path, convert=lambda w: w["w"][:41])
    for version, tree in enumerate(trees):
        subscriber.sync(version)
        assert_same(subscriber.params, np.asarray(tree["w"])[:41])


@pytest.fixture
def part_of_version_0(tmp_path, rng, monkeypatch):
    """A subscriber that needs chunks' sums from the index, and the four versions of its stream."""
    monkeypatch.setattr(index, "INLINE_RECORDS", 0)
    trees = [np.asarray(tree["w"]) for tree in versions(rng, 4, {"w": (64, 32)})]
    publish(tmp_path, [{"w": w} for w in trees], snapshot_every=3)
    return at(tmp_path, 0, convert=lambda w: w["w"][:41]), [w[:41] for w in trees]


def test_going_back_needs_nothing_from_the_store(part_of_version_0):
    subscriber, expected = part_of_version_0

    def only_the_new_index(verb, key):
        if key.endswith(".safetensors") and not ("0001/" in key and "/0-0." in key):
            raise jdelta.StoreError("injected")

    with intercepted(only_the_new_index), pytest.raises(jdelta.StoreError):
        subscriber.sync(1)
    assert subscriber.version == 0
    assert_same(subscriber.params, expected[0])


def test_a_snapshots_index_stands_in_for_a_lost_one(tmp_path, part_of_version_0):
    subscriber, expected = part_of_version_0
    streams.parts(tmp_path, 3)[0].unlink()
    subscriber.sync()
    assert_same(subscriber.params, expected[3])


def test_the_next_snapshot_restores_a_damaged_catalog(tmp_path, rng):
    trees = versions(rng, 3)
    with jdelta.Publisher(tmp_path, snapshot_every=2) as publisher:
        publisher.publish(trees[0]).result()
        corrupt(*tmp_path.glob("*/files/*"))
        with pytest.raises(jdelta.FormatError, match=r"files/\w+ is damaged"):
            at(tmp_path, 0)
        for tree in trees[1:]:
            publisher.publish(tree)
    assert_same(at(tmp_path, 1).params, trees[1])


@pytest.mark.parametrize(
    ("what", "count", "name_bytes"), [("manifest", 2000, 1), ("catalog", 20, 200_000)]
)
def test_a_limit_is_checked_before_anything_is_uploaded(
    tmp_path, monkeypatch, what, count, name_bytes
):
    small = {"w": np.zeros(3)}
    limit = manifest.most_bytes(scale.sharded([Tensor("w", "uint8", (3,))], 1, 1)) + 10_000
    monkeypatch.setattr(envelope, "MAX_BYTES", limit)
    with jdelta.Publisher(tmp_path) as publisher:
        tree = {f"{i:0{name_bytes}}": np.zeros(3) for i in range(count)}
        with intercepted() as seen, pytest.raises(jdelta.UsageError, match=f"the {what} of"):
            publisher.publish(tree)
        assert "write" not in dict(seen)
        assert publisher.publish(small).result().version == 0


@pytest.mark.parametrize("start", ["shapes", "arrays"])
def test_a_first_sync_shares_its_work_among_tensors_of_one_shape(tmp_path, rng, start):
    count, shape = 128, (2, 13)
    trees = [{f"w{i}": random(rng, shape, "uint16") for i in range(count)} for _ in range(2)]
    publish(tmp_path, trees)
    halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    like = dict.fromkeys(trees[0], jax.ShapeDtypeStruct(shape, "uint16", sharding=halves))
    if start == "arrays":
        like = jax.device_put(trees[1], halves)
    subscriber = jdelta.Subscriber(tmp_path, like=like)
    affine.crop.cache_clear()
    with (
        mock.patch.object(affine, "_aligned", wraps=affine._aligned) as crops,
        mock.patch.object(jax, "device_put", wraps=jax.device_put) as puts,
        mock.patch.object(backend, "_donate", wraps=backend._donate) as donations,
    ):
        subscriber.sync(1)
        subscriber.sync(0)
    assert_same(subscriber.params, trees[0])
    assert 0 < crops.call_count <= 4  # Each half, from its tensor and from its chunk.
    assert puts.call_count <= 2
    assert donations.call_count <= 2 * 2 * count // 32  # For two syncs of two halves.


@pytest.mark.slow
def test_a_trillion_weights_on_256_shards():
    found = scale.trillion(scale.mixture(), shards=256, hosts=256)
    assert found["weights"] > 1e12
    assert found["tensors"] > 70_000
    assert max(found["limits"].values()) < 1
    assert found["metadata share"] < 0.05
