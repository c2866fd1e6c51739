"""`checkout --follow` beside its users' files, other followers, and a disk that fails."""

import threading

import pytest

import jdelta
from jdelta.interop import follow
from tests.arrays import versions
from tests.servers import on_small_disk
from tests.sync.streams import publish


@pytest.mark.parametrize("kind", ["hf", "trl"])
def test_a_second_follower_is_refused(tmp_path, rng, kind):
    publish(tmp_path / "stream", versions(rng, 1))
    first = follow.follow(tmp_path / "stream", tmp_path / "live", kind)
    next(first)
    with pytest.raises(jdelta.UsageError, match="another checkout --follow"):
        next(follow.follow(tmp_path / "stream", tmp_path / "live", kind))
    first.close()
    assert next(follow.follow(tmp_path / "stream", tmp_path / "live", kind)).version == 0


def test_what_a_user_puts_in_a_version_outlives_it(tmp_path, rng, caplog):
    trees, link = versions(rng, 4), tmp_path / "live"
    following = follow.follow(tmp_path / "stream", link)
    for version, tree in enumerate(trees):
        publish(tmp_path / "stream", [tree])
        next(following)
        if version == 0:
            (notes := link.resolve() / "notes.txt").write_text("mine")
    assert [path.read_text() for path in notes.parent.iterdir()] == ["mine"]
    assert [str(notes.parent) in said for said in caplog.messages] == [True]
    assert len(list(notes.parent.parent.iterdir())) == 3

    link.unlink()
    link.write_text("mine too")
    publish(tmp_path / "stream", trees[:1])
    with pytest.raises(jdelta.UsageError, match="not made by --follow"):
        next(following)
    assert link.read_text() == "mine too"


def test_a_mistyped_stream_is_mentioned_once(tmp_path, rng, impatient, monkeypatch, caplog):
    monkeypatch.setattr(follow, "_LOOK_SECONDS", 0.02)
    threading.Timer(0.5, publish, (tmp_path / "stream", versions(rng, 1))).start()
    next(follow.follow(tmp_path / "stream", tmp_path / "live"))
    assert ["there is no stream" in said for said in caplog.messages] == [True]


FOLLOWING = """
import subprocess, sys, time
subprocess.run({spoil!r}, shell=True)
command = [sys.executable, "-m", "jdelta", "checkout", "stream", "disk/live", "--follow"]
pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
with subprocess.Popen([*command, "--format", {kind!r}], **pipes) as follower:
    try:
        line = follower.stdout.readline()
        assert line.startswith("jdelta: cannot write disk/live: ") and {reason!r} in line, line
        time.sleep(3)  # It fails again, and says no more.
        subprocess.run({mend!r}, shell=True, check=True)
        line = next(line for line in follower.stdout if ":absl:" not in line)
        assert line.startswith("disk/live has version 0"), line
    finally:
        follower.kill()
"""
FULL = {"spoil": "cat /dev/zero > disk/filler", "mend": "rm disk/filler", "reason": "No space"}
READ_ONLY = {
    "spoil": "mount -o remount,bind,ro disk",
    "mend": "mount -o remount,bind,rw disk",
    "reason": "Read-only",
}


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "kind"), [(FULL, "hf"), (FULL, "orbax"), (READ_ONLY, "hf")])
def test_a_disk_that_cannot_be_written_gets_one_line(tmp_path, rng, trouble, kind):
    publish(tmp_path / "stream", versions(rng, 1))
    (tmp_path / "disk").mkdir()
    on_small_disk(tmp_path / "disk", FOLLOWING.format(kind=kind, **trouble))
