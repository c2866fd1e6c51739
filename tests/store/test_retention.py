import shutil
import threading

import pytest

import jdelta
from jdelta.store import retention
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit
from tests.arrays import assert_same, versions
from tests.servers import on_small_disk
from tests.sync.streams import corrupt, fail, folder, intercepted, parts, publish


def collect(url, keep=None, **options):
    return retention.collect(Stream(Store(url)), keep, **options)


def readable(url):
    return [v.version for v in audit.verify(Stream(Store(url))) if v.readable and not v.damage]


def test_keep_leaves_what_the_last_versions_need(tmp_path, rng):
    trees, subscriber = versions(rng, 12), jdelta.Subscriber(tmp_path)
    publish(tmp_path, trees[:1])
    subscriber.sync()
    publish(tmp_path, trees[1:], keep=4, snapshot_every=3)
    assert readable(tmp_path) == list(range(6, 12))
    # tensorstore may leave an empty folder behind.
    held = [path for path in tmp_path.glob("*/*s/0*") if any(x.is_file() for x in path.rglob("*"))]
    assert sorted(int(path.name) for path in held) == [6, 6, 7, 8, 9, 9, 10, 11]
    with pytest.raises(jdelta.FormatError, match="version 5 is no longer kept; the oldest is 6"):
        subscriber.sync(5)
    subscriber.sync()
    assert_same(subscriber.params, trees[-1])


def test_a_snapshot_that_never_committed_frees_nothing(tmp_path, rng):
    publish(tmp_path, versions(rng, 8), snapshot_every=3)
    (folder(tmp_path, 6, "snapshot") / "manifest").unlink()
    assert collect(tmp_path, keep=1).oldest == 3
    assert readable(tmp_path) == [3, 4, 5, 6, 7]


def test_a_stale_publisher_cannot_win_a_deleted_number(tmp_path, rng):
    trees = versions(rng, 6)
    with jdelta.Publisher(tmp_path) as stale:
        stale.publish(trees[0]).result()
        publish(tmp_path, trees[1:], keep=1, snapshot_every=2)
        with pytest.raises(jdelta.ConflictError):
            stale.publish(trees[1]).result()
    assert readable(tmp_path) == [4, 5]


def test_abandoned_uploads_go_and_live_ones_stay(tmp_path, rng):
    trees = versions(rng, 4)
    with jdelta.Publisher(tmp_path, snapshot_every=2) as publisher:
        publisher.publish(trees[0]).result()
        with intercepted(fail("write", "manifest")):
            assert publisher.publish(trees[1]).exception()
        assert collect(tmp_path).uploads_deleted == 0  # For all that anyone knows, it is live.
        publisher.publish(trees[1]).result()
        assert collect(tmp_path).uploads_deleted == 1
        assert len(parts(tmp_path, 1)) == 1

        found, lock = [], threading.Lock()

        def collect_before_each_commit(verb, key):
            if verb == "write" and key.endswith("manifest"):
                with lock:
                    found.append(collect(tmp_path, keep=1).uploads_deleted)

        with intercepted(collect_before_each_commit):
            publisher.publish(trees[2])
            publisher.close()
    assert found == [0, 0]
    assert readable(tmp_path) == [0, 1, 2]
    with intercepted(fail("write", "manifest")), pytest.raises(jdelta.StoreError):
        publish(tmp_path, trees[3:])
    assert collect(tmp_path, grace=0).uploads_deleted == 1


def test_verify_names_the_damage(tmp_path, rng):
    publish(tmp_path, versions(rng, 10), snapshot_every=3)
    corrupt(part := parts(tmp_path, 1)[0])
    corrupt(parts(tmp_path, 6, "snapshot")[0])
    shutil.rmtree(folder(tmp_path, 8))
    verdicts = list(audit.verify(Stream(Store(tmp_path))))
    assert [v.version for v in verdicts if not v.readable] == [1, 2, 8]
    damage = [message for verdict in verdicts for message in verdict.damage]
    assert len(damage) == 3
    assert f"{part.relative_to(tmp_path)} is damaged at tensor 'c'" in damage[0]
    assert "the snapshot of version 6" in damage[1]
    assert "version 8 is missing" in damage[2]


ON_A_SMALL_DISK = """
import contextlib, shutil, sys
from jdelta import cli
shutil.copytree("stream", "disk/stream")
with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
    while True:
        filler.write(bytes(4096))
assert shutil.disk_usage("disk").free == 0
sys.argv[1:] = ["gc", "disk/stream", "--keep", "1"]
try:
    cli.main()
finally:
    assert shutil.disk_usage("disk").free > 0
    shutil.copytree("disk/stream", "after")
"""


def test_gc_frees_a_full_disk(tmp_path, rng):
    trees = versions(rng, 5)
    publish(tmp_path / "stream", trees, snapshot_every=3)
    (tmp_path / "disk").mkdir()
    on_small_disk(tmp_path / "disk", ON_A_SMALL_DISK)
    assert readable(tmp_path / "after") == [3, 4]


def test_gc_spares_what_is_not_the_streams(tmp_path, rng):
    publish(tmp_path, versions(rng, 5), snapshot_every=3)
    mine = [folder(tmp_path, 1) / "manifest.bak", parts(tmp_path, 2)[0].with_name("notes.txt")]
    for path in mine:
        path.write_text("mine")
    assert collect(tmp_path, keep=1).versions_deleted == 3
    old = [path for path in tmp_path.glob("*/versions/*[012]/**/*") if path.is_file()]
    assert sorted(old) == mine
