"""Whole runs of the trainer, with real workers, on a tiny model."""

import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import jdelta
from jdelta.drafter import files
from jdelta.interop import hf
from jdelta.rl import GRPOConfig, GRPOTrainer
from tests.arrays import assert_same
from tests.engine.samplers import MODEL, with_tokenizer
from tests.rl.runs import ROWS, column, ended, low_ids, train, workers
from tests.servers import wait_for


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The folder and the history of an undisturbed run."""
    folder = tmp_path_factory.mktemp("plain")
    return folder, train(folder)


def test_a_run_keeps_its_worker_in_sync_and_is_not_overwritten(plain):
    folder, expected = plain
    assert column(expected, "sync/sampler_digest") == column(expected, "sync/trainer_digest")
    assert (folder / "run.png").exists()
    assert not workers()
    with pytest.raises(jdelta.UsageError, match="already holds a run"):
        train(folder)


@pytest.mark.slow
@pytest.mark.usefixtures("worker_thread")
def test_killing_the_trainer_does_not_change_a_run(tmp_path, plain):
    folder, expected = plain
    script = (
        "import os, sys; from tests.rl.runs import train\n"
        "train(sys.argv[1], on_step=lambda m: m['step'] == 7 and (print(flush=True), input()))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "killed"], **pipes) as trainer:
        trainer.stdout.readline()
        (worker,) = workers(trainer.pid)
        trainer.kill()
    wait_for(lambda: ended(worker), "the worker's end")
    resumed = train(tmp_path / "killed", resume=True)
    for name in ("step", "reward", "grad_norm", "num_tokens", "sync/trainer_digest"):
        assert column(resumed, name) == column(expected, name)
    assert_same(*(dict(hf.read(run / "model")) for run in (tmp_path / "killed", folder)))


@pytest.mark.slow
def test_the_xla_backend_gives_the_same_run(tmp_path, plain, monkeypatch):
    """`test_devices.py` has the Pallas kernels do so, in bf16."""
    monkeypatch.setenv("JDELTA_BACKEND", "xla")
    history = train(tmp_path, max_steps=3, save_steps=0)
    expected = column(plain[1], "sync/trainer_digest")[:3]
    assert column(history, "sync/sampler_digest") == expected
    assert len(set(expected)) == 3


@pytest.mark.slow
def test_killing_a_speculating_worker_mid_rollout_does_not_change_a_run(tmp_path, plain, caplog):
    def stop_one(metrics):
        if metrics["step"] == 2:  # It gets the next order, and dies with it.
            wait_for(
                lambda: len(list(tmp_path.glob("b/work/*/beats/local-?.????????"))) == 2, "both"
            )
        if metrics["step"] == 3:  # At idle priority, the drafter's turn comes when this waits.
            trained = "b/drafter-stream/*/versions/*1/manifest"
            wait_for(lambda: any(tmp_path.glob(trained)), "a trained drafter", seconds=500)
        if metrics["step"] == 4:
            victim = workers()[0]
            victim.suspend()
            threading.Timer(1, victim.kill).start()

    _, expected = plain
    found = train(tmp_path / "b", on_step=stop_one, workers=2, drafter="eagle", save_steps=0)
    assert column(found) == column(expected)
    assert "its episodes will go on elsewhere" in caplog.text
    drafter, _ = files.load(tmp_path / "b" / "drafter")
    stream = jdelta.Subscriber(tmp_path / "b" / "drafter-stream")
    assert stream.sync().version > 0
    np.testing.assert_array_equal(drafter.params["fc"], np.float32(stream.params["fc"]))


@pytest.mark.slow
def test_a_sharded_stale_run_learns_with_a_worker_that_has_only_the_store(tmp_path, s3_url):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    with subprocess.Popen([sys.executable, "-m", "jdelta", "worker", s3_url], env=env) as worker:
        try:
            history = train(
                tmp_path,
                url=s3_url,
                workers=0,
                max_steps=24,
                max_staleness=1,
                num_iterations=2,
                per_device_train_batch_size=8,
                gradient_accumulation_steps=2,
                beta=0.01,
                dtype="bfloat16",
                mesh=(2, 2),
                sampler_mesh=(1, 2),
                learning_rate=5e-3,
                vllm_importance_sampling_mode="token_truncate",
                save_steps=0,
            )
            assert worker.wait(60) == 0
        finally:
            worker.kill()
    assert column(history)[-1] > column(history)[0] + 0.1
    assert column(history, "sync/version") == [0, *range(11)]
    clipped = column(history, "clip_ratio/region_mean")
    assert max(clipped[::2]) == history[0]["kl"] == 0 < min(max(clipped[1::2]), history[-1]["kl"])
    assert jdelta.Subscriber(f"{s3_url}/stream").sync().digest == jdelta.digest(
        dict(hf.read(tmp_path / "model"))
    )


@pytest.mark.slow
def test_the_command_on_a_task_of_ones_own_and_ctrl_c(tmp_path):
    with_tokenizer(tmp_path / "model")
    (tmp_path / "prompts.csv").write_text("Prompt;Word\nhi;hi\n")
    (tmp_path / "score.py").write_text(
        "import itertools\ncalls = itertools.count()\n"
        "def has(completions, word):\n"
        "    assert next(calls) < 2 or not __import__('os').path.exists('broken')\n"
        "    return [w in c[0]['content'] for c, w in zip(completions, word)]"
    )
    (tmp_path / "run.toml").write_text('model = "model"\nchat = true\nmax_completion_length = 2')
    (tmp_path / "broken").touch()
    command = [sys.executable, "-m", "jdelta", "train", "--config", "run.toml", "--resume"]
    command += ["--dataset", "prompts.csv", "--reward", "score.py:has", "--max-steps", "1000000"]
    assert b"AssertionError" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr
    (tmp_path / "broken").unlink()

    def start():  # A shell's background job would inherit an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, preexec_fn=start
    ) as trainer:
        try:
            line = [trainer.stdout.readline() for _ in range(2)][1].split()
            (worker,) = workers(trainer.pid)
            trainer.send_signal(signal.SIGINT)
            assert trainer.wait(60) == 130
        finally:
            trainer.kill()
    assert (line[0], line[-1]) == (b"3", b"match")  # The two steps before the error were kept.
    assert ended(worker)
    lines = (tmp_path / "runs" / "grpo" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines[:3]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([*ROWS, {"question": "?"}], {}, "row 6 .* no 'prompt'"),
        ([], {}, "is empty"),
        ("prompts.jsonl", {}, "must be rows"),
        (ROWS, {"mesh": (4, 4)}, "does not fit"),
        (ROWS, {"reward_weights": (1, 2)}, "must be 1 numbers"),
        (ROWS, {"max_steps": 1.5}, "whole number"),
        (ROWS, {"loss_type": "ppo"}, "one of dapo"),
        (ROWS, {"eval_strategy": "steps"}, "need an eval_dataset"),
        (iter(ROWS), {"num_train_epochs": 1}, "no length"),
    ],
)
def test_bad_input(rows, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        GRPOTrainer(MODEL, low_ids, GRPOConfig(**options), rows)
