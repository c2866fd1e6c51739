"""Finding versions by their steps, and what reports and logs say."""

import json
import logging
import threading
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorstore import KvStore
from typer.testing import CliRunner

import jdelta
from jdelta import cli
from tests.arrays import assert_same, versions
from tests.sync.streams import at, intercepted, publish


def labelled(url, steps, **options):
    with jdelta.Publisher(url, **options) as publisher:
        for number, step in enumerate(steps):
            publisher.publish({"w": np.int32(number)}, step=step)


@settings(max_examples=25)
@example([0, 1, 2, 3, 1], False)
@example([0, 2, 4, None, 3, None], False)
@example([0, 1, 2, 3, 1, 2, 3, 2], False)
@given(st.lists(st.none() | st.integers(-1, 5), min_size=1, max_size=12), st.booleans())
def test_a_step_is_the_newest_version_with_that_label_that_no_restart_abandoned(steps, is_sorted):
    steps = sorted(steps, key=lambda step: -2 if step is None else step) if is_sorted else steps
    labelled(url := KvStore.open("memory://").result(), steps)
    subscriber = jdelta.Subscriber(url)
    for step in range(-1, 6):
        having = [version for version, label in enumerate(steps) if label == step]
        if having and all(label is None or label >= step for label in steps[having[-1] :]):
            assert subscriber.sync(step=step, timeout=0).version == having[-1]
            assert subscriber.params["w"] == having[-1]
        else:
            with pytest.raises(jdelta.WaitError, match=f"a version with step {step} did not"):
                subscriber.sync(step=step, timeout=0)


def test_finding_a_step_reads_few_manifests():
    labelled(url := KvStore.open("memory://").result(), range(0, 600, 2), snapshot_every=1)
    subscriber = jdelta.Subscriber(url)
    with intercepted() as seen, pytest.raises(jdelta.WaitError):
        subscriber.sync(step=600, timeout=0)
    assert sum(key.endswith("manifest") for _, key in seen) == 2
    with intercepted() as seen:
        assert subscriber.sync(step=20).version == 10
    assert sum(key.endswith("manifest") for _, key in seen) < 25


def test_it_waits_for_a_step_past_other_versions(tmp_path):
    subscriber = jdelta.Subscriber(tmp_path)
    assert subscriber.latest is None
    later = threading.Timer(0.1, labelled, (tmp_path, [10, 20, 30, 40]))
    later.start()
    assert subscriber.sync(step=30, timeout=60).version == 2
    later.join()
    assert (subscriber.version, subscriber.latest) == (2, 3)
    with pytest.raises(jdelta.UsageError, match="not both"):
        subscriber.sync(1, step=20)


def test_after_a_restart_it_waits_for_the_new_runs_step(tmp_path):
    labelled(tmp_path, [0, 1, 2, 3])
    subscriber = jdelta.Subscriber(tmp_path)
    assert subscriber.sync(step=2).version == 2
    labelled(tmp_path, [1])
    with pytest.raises(jdelta.WaitError, match="its newest is 4, with step 1"):
        subscriber.sync(step=2, timeout=0)
    later = threading.Timer(0.1, labelled, (tmp_path, [2]))
    later.start()
    assert subscriber.sync(step=2, timeout=60).version == 5
    later.join()


def test_a_step_that_retention_has_passed_is_not_waited_for(tmp_path):
    labelled(tmp_path, range(0, 60, 10), keep=1, snapshot_every=2)
    with pytest.raises(jdelta.FormatError, match=r"step 10 is no longer kept.*4, with step 40"):
        jdelta.Subscriber(tmp_path).sync(step=10)
    with pytest.raises(jdelta.WaitError, match="its newest is 5, with step 50"):
        jdelta.Subscriber(tmp_path).sync(step=60, timeout=0)


def test_reports_name_the_tensors_that_changed(tmp_path, rng):
    first, second = versions(rng, 2)
    trees = [first, first | {"b": second["b"]}, first | {"c": second["c"]}]
    reports = publish(tmp_path, trees)
    assert [report.changed_tensors for report in reports] == [("a", "b", "c"), ("b",), ("b", "c")]
    subscriber = jdelta.Subscriber(tmp_path)
    found = [subscriber.sync(version).changed_tensors for version in (0, 2, 2)]
    assert found == [("a", "b", "c"), ("c",), ()]
    assert_same(subscriber.params, trees[2])


def test_each_publish_and_sync_logs_one_line(tmp_path, rng, caplog):
    caplog.set_level(logging.INFO, "jdelta")
    reports = publish(tmp_path, versions(rng, 2))
    at(tmp_path, 1)
    starts = [message.partition(f" {tmp_path}")[0] for message in caplog.messages]
    assert starts == [
        "published version 0 (step 0) to",
        "published version 1 (step 1) to",
        "synced to version 1 (step 1) from",
    ]
    assert f"{reports[1].bytes:,} bytes" in caplog.messages[1]


def test_the_log_has_times(tmp_path, rng):
    before = datetime.now(UTC).replace(microsecond=0)
    publish(tmp_path, versions(rng, 1))
    (row,) = json.loads(CliRunner().invoke(cli.app, ["log", str(tmp_path), "--json"]).output)
    assert before <= datetime.fromisoformat(row["time"]) <= datetime.now(UTC)
    assert row["time"] in CliRunner().invoke(cli.app, ["log", str(tmp_path)]).output
