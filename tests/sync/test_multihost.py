"""A real two-process trainer feeds a real two-process sampler, each with four devices."""

import json
import subprocess
import sys

import pytest

import jdelta
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import audit
from tests.servers import free_port
from tests.sync.multihost_job import TREES
from tests.sync.streams import parts


class Job:
    def __init__(self, role, *arguments):
        address, pipe = f"127.0.0.1:{free_port()}", subprocess.PIPE
        command = [sys.executable, "-m", "tests.sync.multihost_job", role]
        self.hosts = [
            subprocess.Popen(
                [*command, str(i), address, *arguments],
                stdin=pipe,
                stdout=pipe,
                text=True,
                bufsize=1,
            )
            for i in range(2)
        ]

    def __call__(self, fault=None, on=1, **arguments):
        """Both hosts' answers. The fault strikes only one of them."""
        for i, host in enumerate(self.hosts):
            print(json.dumps(arguments | {"fault": fault if i == on else None}), file=host.stdin)
        return [json.loads(host.stdout.readline() or "null") for host in self.hosts]

    def kill(self):
        for host in self.hosts:
            host.kill()
            host.communicate()


@pytest.fixture
def start(tmp_path):
    jobs = []
    yield lambda role, *options: jobs.append(Job(role, tmp_path, *options)) or jobs[-1]
    for job in jobs:
        job.kill()


def each(answers, field):
    return [answer.get(field, answer) for answer in answers]


@pytest.mark.slow
def test_two_trainer_hosts_feed_two_sampler_hosts(tmp_path, start):
    trainer, sampler = start("trainer"), start("sampler")
    for step in range(3):
        assert each(trainer(step=step), "version") == [step, step]
        synced = sampler()
        assert each(synced, "version") == [step, step]
        if step == 0:
            # Replicated data is stored once, and half of it by each host.
            sizes = [path.stat().st_size for path in parts(tmp_path, 0)]
            assert sum(sizes) < 1.15 * sum(x.nbytes for x in TREES[0].values())
            assert min(sizes) > 0.4 * sum(sizes)
            assert max(each(synced, "bytes_read")) < 0.45 * sum(sizes)

    # One trainer host cannot write: neither commits, and the next delta is against the last commit.
    for host in range(2):
        assert each(trainer(step=3, fault="write", on=host), "error") == ["StoreError"] * 2
    expected = {"version": 3, "changed": jdelta.diff(TREES[2], TREES[4]).changed}
    assert trainer(step=4) == [expected] * 2

    # One sampler host cannot read, or patches wrongly: both stay. They check that they did.
    assert each(sampler(fault="read"), "error") == ["StoreError"] * 2
    assert each(sampler(fault="patch"), "error") == ["DigestError"] * 2
    assert each(sampler(), "version") == [3, 3]
    assert each(sampler(fault="flip"), "version") == [3, 3]

    # A trainer host is killed after writing its part: nothing is published.
    survivor, killed = trainer(step=5, fault="die")
    assert killed is None
    assert survivor is None or "gave up" in survivor["message"]
    assert each(sampler(), "version") == [3, 3]

    trainer.kill()
    sampler.kill()
    trainer, sampler = start("trainer", "compact"), start("sampler")
    assert (
        trainer(step=6) == [{"version": 4, "changed": jdelta.diff(TREES[4], TREES[6]).changed}] * 2
    )
    assert each(trainer(step=7), "version") == [5, 5]
    assert each(sampler(), "version") == [5, 5]
    # Each sampler host now decodes against chunks of which its devices hold only a part.
    assert each(trainer(step=8), "version") == each(sampler(), "version") == [6, 6]
    assert not any(verdict.damage for verdict in audit.verify(Stream(Store(tmp_path))))


@pytest.mark.slow
def test_two_hosts_quantise_the_experts_that_they_hold(tmp_path, start):
    job = start("quantizer")
    for step in range(2):
        assert each(job(step=step), "is_exact") == [True, True]
    assert not any(verdict.damage for verdict in audit.verify(Stream(Store(tmp_path))))


@pytest.mark.slow
def test_two_hosts_save_and_restore_through_orbax(start):
    job = start("checkpointer")
    for step, kept in enumerate([[0], [0, 1], [1, 2], [2, 3]]):
        assert each(job(step=step), "steps") == [kept, kept]
