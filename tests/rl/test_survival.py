"""Whatever stops or holds up a run, it loses no step and says what happened."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

import jdelta
from jdelta.rl.grpo.learner import Learner
from tests.rl.runs import column, ended, saved, train, workers
from tests.servers import proxy, wait_for
from tests.sync.streams import fail, intercepted

SETTINGS = {"max_steps": 6, "save_steps": 500, "num_iterations": 2}
EXACT = ("step", "reward", "grad_norm", "num_tokens", "sync/trainer_digest")
on_a_thread = pytest.mark.usefixtures("worker_thread", "no_figure")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), **SETTINGS)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell's background job inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def assert_resumes(folder, expected):
    steps = []
    history = train(folder, resume=True, on_step=steps.append, **SETTINGS)
    assert [column(history, name) for name in EXACT] == [column(expected, name) for name in EXACT]
    return column(steps, "step")


def in_process(folder, body):
    """A trainer that calls `body` with each step's `metrics`."""
    script = (
        "import ctypes, os, signal, sys, time\n"
        "from tests.rl.runs import train\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"def on_step(metrics):\n    {body}\n"
        f"train(sys.argv[1], on_step=on_step, **{SETTINGS})"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, folder], **pipes)


@pytest.mark.slow
@on_a_thread
def test_ctrl_c_as_the_old_weights_are_donated(tmp_path, expected, caplog):
    def interrupted(self, rate, apply=Learner.apply):
        program = self.programs.apply

        def signalling(*operands):
            result = program(*operands)
            if result.count == 3:
                signal.raise_signal(signal.SIGINT)
            return result

        with mock.patch.object(self.programs, "apply", signalling):
            apply(self, rate)

    with mock.patch.object(Learner, "apply", interrupted), pytest.raises(KeyboardInterrupt):
        train(tmp_path, **SETTINGS)
    assert saved(tmp_path) == [3]
    assert "--resume" in caplog.text
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert assert_resumes(tmp_path, expected) == [4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2), (signal.SIGHUP, 129)]
)
@on_a_thread
def test_a_signal_from_outside(tmp_path, expected, number, status):
    body = "metrics['step'] == 3 and (print(flush=True), time.sleep(300))"
    with in_process(tmp_path, body) as trainer:
        trainer.stdout.readline()
        for process in [*workers(trainer.pid), trainer] * (number == signal.SIGTERM):
            process.send_signal(number)  # A scheduler signals every process of a job.
        trainer.send_signal(number)
        assert "--resume" in trainer.communicate()[1]
    assert (trainer.returncode, saved(tmp_path)) == (status, [3])
    assert assert_resumes(tmp_path, expected) == [4, 5, 6]


@pytest.mark.slow
def test_a_second_ctrl_c_exits_even_while_python_cannot_run(tmp_path):
    # A lock that is taken twice blocks in C, as a compilation does, whatever signals come.
    lock = "ctypes.CDLL(None).pthread_mutex_lock"
    body = f"mutex = bytes(64); print(flush=True); {lock}(mutex); {lock}(mutex)"
    with in_process(tmp_path, body) as trainer:
        try:
            trainer.stdout.readline()
            for _ in range(2):
                time.sleep(0.3)
                trainer.send_signal(signal.SIGINT)
            assert trainer.wait(30) == 130
        finally:
            trainer.kill()


@pytest.mark.slow
@on_a_thread
def test_a_store_that_fails(tmp_path, expected):
    with intercepted(fail("write", "versions/000000000002")), pytest.raises(jdelta.StoreError):
        train(tmp_path, **SETTINGS)
    assert saved(tmp_path) == [4]
    assert assert_resumes(tmp_path, expected) == [5, 6]


@pytest.mark.slow
@on_a_thread
def test_starting_again_says_so_and_keeps_the_metrics(tmp_path, caplog):
    first = train(tmp_path, max_steps=2, save_steps=0)
    train(tmp_path, resume=True, max_steps=1, save_steps=0)
    assert "no step was saved" in caplog.text
    lines = (tmp_path / "metrics-abandoned.jsonl").read_text().splitlines()
    assert column(list(map(json.loads, lines))) == column(first)


@pytest.mark.slow
@on_a_thread
def test_ten_steps_of_equal_rewards_get_one_warning(tmp_path, caplog):
    train(tmp_path, lambda completions: [1] * len(completions), max_steps=21, save_steps=0)
    assert ["the same reward" in said for said in caplog.messages] == [True]


@pytest.mark.slow
def test_a_hung_local_worker_is_replaced(tmp_path, monkeypatch, expected, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\n"
        "from jdelta.engine.engine import Engine\n"
        "def add(*arguments, add=Engine.add):\n"
        "    if os.path.exists(flag := os.path.dirname(__file__) + '/hang'):\n"
        "        os.remove(flag)\n"
        "        time.sleep(3600)\n"
        "    return add(*arguments)\n"
        "Engine.add = add\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("jdelta.rl.rollout.workers.dispatcher.DEADLINE_TIMEOUTS", 2)

    def hang(metrics):
        if metrics["step"] == 2:
            (tmp_path / "hang").touch()
        if metrics["step"] == 4:  # This one does not even beat.
            workers()[0].suspend()

    history = train(tmp_path / "run", on_step=hang, worker_timeout=3, **SETTINGS)
    assert column(history) == column(expected)
    assert "has sampled nothing" in caplog.text
    assert "is gone" in caplog.text


@pytest.mark.slow
def test_a_minute_of_503s(tmp_path, s3_url, minio, monkeypatch, expected, caplog):
    def go_down(metrics):
        if metrics["step"] == 3:
            down.set()
            threading.Timer(61, down.clear).start()

    with proxy(minio["AWS_ENDPOINT_URL"]) as (endpoint, down):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        history = train(tmp_path, url=s3_url, on_step=go_down, **SETTINGS)
    for name in (*EXACT, "sync/sampler_digest"):
        assert column(history, name) == column(expected, name)
    assert all("trying again" in said for said in caplog.messages)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs SCHED_IDLE")
def test_only_the_drafters_training_has_idle_priority(tmp_path):
    def priorities(process):
        threads = [thread.id for thread in process.threads()]
        return {(os.sched_getscheduler(x), os.getpriority(os.PRIO_PROCESS, x)) for x in threads}

    def look(_):
        (worker,) = workers()
        assert priorities(worker) == {(os.SCHED_OTHER, os.nice(0))}
        (drafter_trainer,) = worker.children()
        wait_for(lambda: priorities(drafter_trainer) == {(os.SCHED_IDLE, 19)}, "idle priority")
        found.append(drafter_trainer)

    found = []
    train(tmp_path, on_step=look, max_steps=1, save_steps=0, drafter="eagle")
    wait_for(lambda: ended(found[0]), "the end of the drafter's training", seconds=500)


@pytest.mark.slow
def test_processes_that_a_reward_forks_keep_their_own_signals(tmp_path):
    body = (
        "import multiprocessing as m; "
        "children = [m.get_context('fork').Process(target=time.sleep, args=[9]) for _ in 'abc']; "
        "[child.start() for child in children]; time.sleep(0.5); children[0].terminate(); "
        "children[0].join(); print(children[0].exitcode, flush=True); "
        "[os.kill(child.pid, signal.SIGINT) for child in children[1:]]; time.sleep(0.5); "
        "signal.raise_signal(signal.SIGINT)"
    )
    with in_process(tmp_path, body) as trainer:
        assert trainer.communicate()[0] == "-15\n"
    assert saved(tmp_path) == [1]
