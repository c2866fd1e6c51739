import concurrent.futures
import contextlib
import itertools
import pathlib
import shutil
import threading
import time

import numpy as np
import pytest

import jdelta
from jdelta.format.manifest import ADAPTER_KEY
from jdelta.vllm.protocol import STAGE, STATUS, UPDATE
from tests.arrays import assert_same
from tests.fleet import fakes
from tests.servers import wait_for
from tests.sync.streams import publish

TREES = [{"w": np.full(64, value, np.float32)} for value in range(4)]
DIGESTS = list(map(jdelta.digest, TREES))


def fleet_of(url, servers, **options):
    return jdelta.Fleet(url, [server.url for server in servers], **options)


@contextlib.contextmanager
def following(fleet, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(fleet.follow, *arguments)
        try:
            yield fleet
        finally:
            fleet.close()
            future.result()


def wait_until_held(servers, tree):
    wait_for(lambda: all(x.status.digest == DIGESTS[tree] for x in servers), f"tree {tree}")


def test_a_fleet_moves_to_a_version_a_step_or_the_newest(tmp_path, servers, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jdelta.Publisher("run") as publisher:
        for index, tree in enumerate(TREES):
            publisher.publish(tree, step=10 * index)
    with fleet_of("run", servers, keep_cache=True, strict=False) as fleet:
        for wanted, version in [({"version": 1}, 1), ({"step": 20}, 2), ({}, 3), ({"step": 0}, 0)]:
            expected = ("serving", version, 10 * version, DIGESTS[version], None)
            for report in fleet.sync(**wanted):
                assert (
                    report.state,
                    report.version,
                    report.step,
                    report.digest,
                    report.error,
                ) == expected
        with pytest.raises(jdelta.WaitError, match="version 4 did not appear"):
            fleet.sync(4, timeout=0)
        assert [report.updates for report in fleet.sync(0)] == [4, 4, 4]
    first = servers[0]
    assert first.init_info == {
        "url": f"{tmp_path}/run",
        "prefetch": False,
        "strict": False,
        "scratch": [],
    }
    assert first.update_info.items() >= {"digest": DIGESTS[0], "keep_cache": True}.items()
    assert [x for x in first.calls if x in (STAGE, UPDATE)] == [UPDATE, *[STAGE, UPDATE] * 3]


@pytest.mark.parametrize(("count", "at_once", "expected"), [(3, None, 1), (8, None, 2), (3, 3, 3)])
def test_only_a_few_servers_pause_together(tmp_path, monkeypatch, count, at_once, expected):
    monkeypatch.setattr("jdelta.fleet.server.TURN_SECONDS", 600)
    publish(tmp_path, TREES[:1])
    go_on = threading.Event()
    with fakes.running(count) as servers:
        for server in servers:
            server.before[UPDATE] = lambda: go_on.wait(120)
        with following(fleet_of(tmp_path, servers, at_once=at_once)) as fleet:
            states = ["updating"] * expected + ["waiting"] * (count - expected)
            wait_for(lambda: sorted(report.state for report in fleet.reports) == states, "turns")
            time.sleep(0.1)
            assert sorted(report.state for report in fleet.reports) == states
            go_on.set()
            wait_until_held(servers, 0)


def test_a_server_that_hangs_in_its_turn_holds_up_no_other(tmp_path, servers, monkeypatch):
    monkeypatch.setattr("jdelta.fleet.server.TURN_SECONDS", 0.1)
    stuck, silent, healthy = servers
    stuck.hang_at(UPDATE)
    silent.hang_at(STATUS)
    healthy.before[STATUS] = lambda: wait_for(lambda: UPDATE in stuck.calls, "the first turn")
    publish(tmp_path, TREES[:1])
    with following(fleet_of(tmp_path, servers, at_once=1)) as fleet:
        wait_until_held([healthy], 0)
        publish(tmp_path, TREES[1:2])
        wait_until_held([healthy], 1)
        assert fleet.reports[0].state == "updating"


def test_a_server_is_set_up_again_only_for_other_settings(tmp_path, servers):
    publish(tmp_path, TREES[:1])
    for scratch, inits in [([], 1), ([], 1), (["*.cached"], 2), (["*.cached"], 2)]:
        assert fleet_of(tmp_path, servers[:1], scratch=scratch).sync()[0].error is None
        assert servers[0].init_info["scratch"] == scratch
        assert servers[0].calls.count("/init_weight_transfer_engine") == inits


def test_a_server_that_is_silent_is_reported(tmp_path, servers):
    publish(tmp_path, TREES[:1])
    servers[0].hang_at(STATUS)
    (report,) = fleet_of(tmp_path, servers[:1], timeout=0.1).sync()
    assert (report.state, report.error) == ("down", "it did not answer within 0.1 s")


def test_servers_that_join_late_or_restart_catch_up(tmp_path, servers, caplog):
    publish(tmp_path, TREES[:2])
    late, restarted, _ = servers
    late.stop()
    told = []
    with following(fleet_of(tmp_path, servers), told.append) as fleet:
        wait_for(lambda: len(told) == 2, "the first updates")
        wait_for(lambda: fleet.reports[0].failures > 2, "retries")
        late.start()
        restarted.stop()
        restarted.start()
        wait_for(lambda: len(told) == 4, "every update")
    assert sorted(x.url for x in told) == sorted(x.url for x in [*servers, restarted])
    assert {report.digest for report in told} == {DIGESTS[1]}
    assert caplog.text.count(f"{late.url}: it cannot be reached") == 1


def test_a_server_that_fails_is_tried_less_and_less_often(tmp_path, servers):
    publish(tmp_path, TREES[:1])
    broken, times = servers[0], []
    broken.fail_at(UPDATE, "Call to collective_rpc method failed: no room")
    broken.before["/init_weight_transfer_engine"] = lambda: times.append(time.monotonic())
    with following(fleet_of(tmp_path, servers)) as fleet:
        wait_for(lambda: fleet.reports[0].failures >= 5, "retries")
        assert fleet.reports[0].error == "no room"
        wait_until_held(servers[1:], 0)
        del broken.before[UPDATE]
        wait_for(lambda: fleet.reports[0].error is None, "its recovery")
    for count, (earlier, later) in enumerate(itertools.pairwise(times)):
        assert later - earlier >= 0.02 * 2**count


def test_an_update_is_sent_again_until_all_engines_have_answered(tmp_path, servers):
    """With data parallelism, the status is the first engine's and an error may be another's."""
    publish(tmp_path, TREES[:2])
    server, fleet = servers[0], fleet_of(tmp_path, servers[:1])
    fleet.sync(0)
    server.set(version=1, digest=DIGESTS[1])
    server.fail_at(UPDATE, "the second engine failed")
    assert [fleet.sync()[0].error for _ in range(2)] == ["the second engine failed"] * 2


def test_a_server_with_another_digest_has_failed(tmp_path, servers, monkeypatch):
    publish(tmp_path, TREES[:1])
    monkeypatch.setattr(servers[0], "_update", lambda _: servers[0].set(version=0, digest="0" * 32))
    bad, *good = fleet_of(tmp_path, servers).sync()
    assert (bad.state, bad.digest) == ("failed", "0" * 32)
    assert DIGESTS[0] in bad.error
    assert [report.error for report in good] == [None, None]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [({"staging_error": "no route"}, "no route"), ({"is_staging": True}, "check that it can read")],
)
def test_a_server_that_cannot_download_is_not_paused(tmp_path, servers, trouble, message):
    publish(tmp_path, TREES[:2])
    fleet_of(tmp_path, servers[:1]).sync(0)
    servers[0].set(**trouble)
    (report,) = fleet_of(tmp_path, servers[:1], timeout=1.5).sync()
    assert message in report.error
    assert (report.version, servers[0].calls.count(UPDATE)) == (0, 1)


def test_a_sleeping_server_is_updated_once_its_owner_wakes_it(tmp_path, servers):
    publish(tmp_path, TREES[:1])
    servers[0].set(is_asleep=True)
    with following(fleet_of(tmp_path, servers)) as fleet:
        wait_for(lambda: servers[0].calls.count(STATUS) > 2, "a few looks")
        assert set(servers[0].calls) == {STATUS}
        assert (fleet.reports[0].state, fleet.reports[0].failures) == ("asleep", 0)
        servers[0].set(is_asleep=False)
        wait_until_held(servers, 0)


def test_a_fleet_outlasts_a_damaged_head_and_follows_a_new_stream(tmp_path, servers, caplog):
    url = tmp_path / "run"
    with following(fleet_of(url, servers)):
        publish(url, TREES[:1])
        wait_until_held(servers, 0)
        (url / "head").write_bytes(b"x" * 100)
        wait_for(lambda: "staying at version 0" in caplog.text, "a warning")
        shutil.rmtree(url)
        publish(url, TREES[2:3])
        wait_until_held(servers, 2)


def test_credentials_are_sent_and_never_shown(tmp_path, servers, monkeypatch, caplog):
    publish(tmp_path, TREES[:1])
    monkeypatch.setenv("VLLM_API_KEY", "k3y\n")
    for server in servers:
        server.fail_at(STATUS, "k3y and \x1b[2Jpa$$ are wrong")
    with_login = servers[1].url.replace("//", "//me:pa%24%24@")
    keyed, proxied = jdelta.Fleet(tmp_path, [f"{servers[0].url}/v1/", with_login]).sync()
    assert (servers[0].logins, servers[1].logins) == ({"Bearer k3y"}, {"Basic bWU6cGEkJA=="})
    assert (keyed.url, proxied.url) == (servers[0].url, servers[1].url)
    assert proxied.error == "*** and \\x1b[2J*** are wrong"
    assert "k3y" not in caplog.text


@pytest.mark.parametrize(
    ("urls", "options", "message"),
    [
        ("http://127.0.0.1:1", {}, "a list of one or more"),
        ([], {}, "a list of one or more"),
        (["me:secret@127.0.0.1:1"], {}, "and '127.0.0.1:1' is not"),
        (["http://127.0.0.1:port"], {}, "like http://host:8000"),
        (["http://127.0.0.1:1", "http://127.0.0.1:1/"], {}, "named once"),
        (["http://127.0.0.1:1"], {"at_once": 0}, "at_once must be"),
        (["http://127.0.0.1:1"], {"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_arguments(tmp_path, urls, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        jdelta.Fleet(tmp_path, urls, **options)


@pytest.fixture
def lora_url(tmp_path):
    with jdelta.Publisher(tmp_path / "run") as publisher:
        for tree in TREES:
            publisher.publish(tree, metadata={ADAPTER_KEY: {"r": 8}})
    return tmp_path / "run"


def test_each_version_of_an_adapter_has_a_new_folder(tmp_path, lora_url, servers):
    with pytest.raises(jdelta.UsageError, match="give --adapter-dir"):
        fleet_of(lora_url, servers).sync()
    paths = []
    with fleet_of(lora_url, servers, adapter_dir=tmp_path / "adapters") as fleet:
        for version in (0, 2, 0):
            assert {report.digest for report in fleet.sync(version)} == {DIGESTS[version]}
            assert_same(servers[0].adapter, TREES[version])
            paths.append(servers[0].adapter_path)
        servers[0].adapter_path = None  # A restart.
        assert [report.updates for report in fleet.sync(0)] == [4, 3, 3]
        with pytest.raises(jdelta.UsageError, match="another follower"):
            fleet_of(lora_url, servers, adapter_dir=tmp_path / "adapters").sync()
    assert len(set(paths)) == 3
    assert all(pathlib.Path(path, "adapter_config.json").exists() for path in paths)


def test_an_adapter_is_deleted_only_once_no_server_can_hold_it(
    tmp_path, lora_url, servers, monkeypatch
):
    monkeypatch.setattr("jdelta.fleet.adapters.KEEP_SECONDS", 0)
    folder, stuck = tmp_path / "adapters", servers[0]

    def kept():
        return sorted(int(path.name.split("-")[1]) for path in folder.glob("version-*"))

    with fleet_of(lora_url, servers, adapter_dir=folder) as fleet:
        fleet.sync(0)
        stuck.fail_at("/v1/load_lora_adapter", "Not Found", status=404)
        fleet.sync(1)
        assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in fleet.sync(2)[0].error
        assert kept() == [0, 2]
    stuck.fail_at("/v1/models", "busy")
    pathlib.Path(stuck.adapter_path, "notes.txt").write_text("mine")
    with fleet_of(lora_url, servers, adapter_dir=folder) as fleet:
        fleet.sync(3)
        assert kept() == [0, 2, 3]  # This fleet has yet to learn what one server holds.
        stuck.before.clear()
        fleet.sync(3)
    assert kept() == [0, 3]
    assert [path.name for path in folder.glob("version-0-*/*")] == ["notes.txt"]


def test_a_server_that_refused_a_stream_is_not_paused_for_it_again(tmp_path, servers):
    server = servers[0]

    def refuse():
        server.set(is_refused=True)
        raise fakes.RefusalError(500, "jdelta cannot patch this model in place")

    server.before[UPDATE] = refuse
    publish(tmp_path / "run", TREES[:2])
    with fleet_of(tmp_path / "run", [server]) as fleet:
        for version in (0, 1):
            assert "cannot patch this model" in fleet.sync(version)[0].error
        assert server.calls.count(UPDATE) == 1
        del server.before[UPDATE]
        shutil.rmtree(tmp_path / "run")
        publish(tmp_path / "run", TREES[2:3])
        assert fleet.sync()[0].digest == DIGESTS[2]
