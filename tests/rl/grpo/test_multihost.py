"""Two or four real processes, with four devices in all, as one trainer."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

from jdelta.interop import hf
from tests.engine.samplers import MODEL
from tests.models.tiny import REFERENCE
from tests.rl.runs import column, saved, train
from tests.servers import free_port, wait_for

pytestmark = pytest.mark.slow

SETTINGS = {"max_steps": 8, "num_iterations": 2, "save_steps": 2, "learning_rate": 1e-3}


@pytest.fixture
def start(tmp_path):
    started = []

    def both(fsdp, tp, **options):
        sizes = {"mesh": (fsdp, tp), "per_device_train_batch_size": 16 // fsdp}
        arguments = (
            f"127.0.0.1:{free_port()}",
            tmp_path / "two",
            json.dumps(SETTINGS | sizes | options),
        )
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        count = options.get("hosts", 2)
        for index in map(str, range(count)):
            command = [sys.executable, "-m", "tests.rl.host", index, *arguments]
            started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-count:]

    yield both
    for host in started:
        host.kill()
        host.wait()


def reach(host, step):
    assert f"{step}\n" in iter(host.stdout.readline, ""), host.stderr.read()


@pytest.mark.usefixtures("worker_thread")
def test_they_fail_are_killed_are_stopped_resume_and_match_one_process(tmp_path, start):
    for host in start(2, 2, failing=1):
        assert "host 1 failed: RuntimeError: out of memory" in host.communicate()[1]
    assert (tmp_path / "two" / "checkpoints" / "1").exists()

    hosts = start(2, 2, pause_at=3)  # The same programs, which may now be in a cache.
    reach(hosts[0], 3)
    wait_for((tmp_path / "two" / "checkpoints" / "2").exists, "the checkpoint")
    for host in hosts:
        host.kill()

    leader, follower = start(4, 1, pause_at=4)
    reach(leader, 4)
    follower.send_signal(signal.SIGTERM)  # The leader hears of it, and both save.
    time.sleep(0.5)
    assert "--resume" in leader.communicate("\n")[1]
    assert [leader.wait(), follower.wait()] == [143, 143]

    outputs = [host.communicate() for host in start(2, 1, full=1)]  # Neither waits for that save.
    assert all("step 6 could not be saved" in errors for _, errors in outputs)
    assert (6 in saved(tmp_path / "two"), saved(tmp_path / "two")[-1]) == (False, 8)
    histories = [lines.splitlines()[-1] for lines, _ in outputs]
    assert histories[0] == histories[1]
    expected = train(tmp_path / "one", **SETTINGS)
    for name in ("step", "reward", "num_tokens", "loss", "grad_norm"):
        assert column(json.loads(histories[0]), name) == pytest.approx(column(expected, name), 1e-3)
    one, two = (hf.read(tmp_path / run / "model") for run in ("one", "two"))
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-4)


def test_the_first_hosts_error_ends_both(tmp_path, start):
    (tmp_path / "two" / "model").mkdir(parents=True)
    (tmp_path / "two" / "model" / "notes.txt").touch()
    for host in start(2, 1):
        assert "choose another folder" in host.communicate()[1]
        assert host.returncode == 1


def test_hosts_whose_models_differ_are_refused(tmp_path, start):
    other = shutil.copytree(MODEL, tmp_path / "model")
    tensors = {name: -x for name, x in hf.read(MODEL).items()}
    safetensors.numpy.save_file(tensors, other / "model.safetensors")
    for host in start(2, 1, models=[str(MODEL), str(other)]):
        assert "differs from host 0's in 'model.safetensors'" in host.communicate()[1]
    assert not (tmp_path / "two").exists()


def test_each_of_four_hosts_gets_only_its_rows_and_the_first_samples_in_its_process(start):
    options = {"hosts": 4, "measured": True, "in_process": True, "max_steps": 1, "save_steps": 0}
    options |= {"per_device_train_batch_size": 16, "max_completion_length": 30}
    outputs = [host.communicate() for host in start(4, 1, **options)]

    def lines(host, word):
        return [x.split(" ", 1)[1] for x in outputs[host][0].splitlines() if x.startswith(word)]

    history = json.loads(outputs[0][0].splitlines()[-1])
    assert column(history, "sync/sampler_digest") == lines(0, "digest"), outputs[0][1]
    shapes, sizes = zip(*(json.loads(*lines(host, "batches")) for host in range(4)), strict=True)
    assert all(own == shapes[0] and {rows for rows, _ in own} == {1} for own in shapes)
    whole = int(*lines(0, "whole"))
    assert all(whole / 4 < size < 1.2 * whole / 4 for (size,) in sizes[1:])


def test_two_hosts_replay_routes_and_save_what_they_sample_in_fp8(tmp_path, start):
    options = {"model": str(REFERENCE / "mixtral"), "dtype": "bfloat16", "quantize": "fp8"}
    outputs = [host.communicate() for host in start(2, 2, max_steps=2, **options)]
    assert outputs[0][0].endswith("]\n"), outputs[0][1]
    assert column(json.loads(outputs[0][0].splitlines()[-1]), "routing/replayed") == [1, 1]
    assert {x.dtype.name for x in hf.read(tmp_path / "two" / "model").values()} == {"bfloat16"}
