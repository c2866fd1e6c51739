"""What a run's sampler does unasked: speculate, train its drafter, cache, and wait for tools."""

import dataclasses
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jdelta.drafter import files, online
from jdelta.drafter.eagle import EagleConfig
from jdelta.drafter.online import DrafterSubscriber, OnlineTrainer, plan_drafter, publish_drafter
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.interop import hf
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl.rollout import drafter_turns, sampling_loop
from jdelta.rl.rollout.gathering import ResultGatherer
from jdelta.rl.rollout.sampling_loop import Generate, LoadWeights, SamplingLoop, Start
from tests.drafter.drafters import new_drafter
from tests.engine.samplers import MODEL, requests
from tests.fleet.rollouts import CONFIG
from tests.models.tiny import REFERENCE
from tests.rl import runs
from tests.rl.runs import column
from tests.servers import wait_for
from tests.sync.streams import publish

pytestmark = pytest.mark.usefixtures("one_batch_size", "no_figure", "worker_thread")


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr("jdelta.rl.grpo.backends._CORES_TO_TRAIN", 1)


def test_on_a_few_cores_no_drafter_is_trained_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr("jdelta.rl.grpo.backends._CORES_TO_TRAIN", 10**6)
    backends = runs.trainer(tmp_path, max_completion_length=1024)._setup.backends
    assert (
        backends.plan_drafter(str(tmp_path / "drafters"), False, tmp_path / "none").kind == "ngram"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "eagle"),
        ({"model": REFERENCE / "qwen3_5_moe"}, "mtp"),
        ({"in_process": True}, "ngram"),
        ({"train_drafter": False}, "ngram"),
        ({"drafter": None}, None),
        ({"max_completion_length": 1023}, None),
        ({"vllm_servers": "http://localhost:1"}, None),
    ],
    ids=str,
)
def test_the_default_drafter(tmp_path, options, expected):
    backends = runs.trainer(tmp_path, **{"max_completion_length": 1024} | options)._setup.backends
    plan = backends.plan_drafter(str(tmp_path / "drafters"), False, tmp_path / "none")
    assert ("mtp" if plan.hf_config.get("jdelta_mtp") else plan.kind) == expected


def test_a_drafter_that_a_run_has_trained_is_never_replaced_by_default(tmp_path):
    checkpoint, url = HFCheckpoint(MODEL), str(tmp_path / "drafters")
    backends = runs.trainer(tmp_path / "run", max_completion_length=1024)._setup.backends
    wide = EagleConfig.eagle1(checkpoint.config, checkpoint.config.intermediate_size)
    assert wide != EagleConfig.eagle1(checkpoint.config)
    publish_drafter(url, new_drafter(checkpoint, wide, range(96)))  # As the last release made them.
    plan = plan_drafter(
        "eagle", url, checkpoint, is_trained=True, keeps_own=True, seed=0, timeout=9
    )
    assert EagleConfig.from_hf(plan.hf_config) == wide
    assert backends.plan_drafter(url, True, tmp_path / "none") == plan
    assert DrafterSubscriber(url, wide).newest()[0] == 0
    publish_drafter(f"{url}-3", new_drafter(checkpoint, EagleConfig.eagle3(checkpoint.config, 45)))
    assert backends.plan_drafter(f"{url}-3", True, tmp_path / "none").kind == "ngram"
    files.save(new_drafter(checkpoint, wide, range(50)), checkpoint.hf_config, tmp_path / "saved")
    backends.plan_drafter(f"{url}-gone", True, tmp_path / "saved")
    assert len(DrafterSubscriber(f"{url}-gone", wide).newest()[1].vocab) == 50


@pytest.mark.slow
def test_a_rollout_func_finds_its_earlier_turns_and_a_long_run_keeps_its_drafter(tmp_path):
    def two_turns(prompts, trainer):
        first = trainer.generate(prompts, max_new_tokens=3)
        longer = [x.prompt_ids + x.token_ids + [9] * 8 for x in first]
        second = trainer.generate(longer, max_new_tokens=3)
        return {
            "prompt_ids": longer,
            "completion_ids": [x.token_ids for x in second],
            "logprobs": [x.logprobs for x in second],
        }

    rows = [{"prompt": [5 + i] * 130, "bound": 48} for i in range(6)]
    options = {"max_steps": 2, "save_steps": 0, "max_completion_length": 1024, "rows": rows}
    history = runs.train(tmp_path, rollout_func=two_turns, **options)
    # In each group, seven share the first turn's prompt, and all eight find two pages in the next.
    assert min(column(history, "rollout/cached_tokens")) >= 2 * (7 * 129 + 8 * 128)
    assert 0.8 < min(column(history, "rollout/cache_hit_ratio")) < 1
    assert max(column(history, "sampling/sampling_logp_difference/mean")) < 1e-3
    assert files.load(tmp_path / "drafter")[0].config.layer_config.intermediate_size == 32


@pytest.mark.slow
def test_a_sampler_that_is_never_idle_trains_the_drafter_too(tmp_path, monkeypatch):
    monkeypatch.setattr(drafter_turns, "_TRAINING_SHARE", 0.9)
    monkeypatch.setattr(online, "_SHARE_SECONDS", 0)
    step = Engine.step  # Slowly, so that the long request outlasts any compilation.
    monkeypatch.setattr(Engine, "step", lambda engine: time.sleep(0.2) or step(engine))
    checkpoint, url = HFCheckpoint(MODEL), str(tmp_path / "drafters")
    publish(tmp_path / "weights", [{n: np.float32(x) for n, x in hf.read(MODEL).items()}] * 2)
    policy = Policy(checkpoint, "float32", stream=tmp_path / "weights")
    plan = plan_drafter(
        "eagle", url, checkpoint, is_trained=True, keeps_own=False, seed=0, timeout=9
    )
    trainer = OnlineTrainer(sampling_loop.online_config(plan, url, policy, 9))
    params = dataclasses.replace(requests()[0].params, eos=frozenset())
    loop = SamplingLoop("busy", policy, CONFIG, params, trainer, lambda version: True)

    def generate(ticket, limit):
        return Generate((5, 6, 7), [Start(ticket, ticket, 0, limit, ())], has_turns=False)

    def order():
        try:
            assert answers.get(timeout=100)[0].ticket == 0
            loop.inbox.put([LoadWeights(1)])
            wait_for(lambda: trainer.version > 0, "a trained drafter", seconds=100)
            return len(loop._requests)
        finally:
            loop.stop()

    answers = queue.SimpleQueue()
    loop.inbox.put([LoadWeights(0), generate(0, 40), generate(1, 4000)])
    with ThreadPoolExecutor(1) as pool:
        still_going = pool.submit(order)
        loop.run(answers.put)
    assert still_going.result() == 1


def test_quick_tools_are_waited_for_and_slow_ones_hardly_ever():
    gatherer, inbox = ResultGatherer(list), queue.SimpleQueue()
    gatherer.expect([1, 2], rows=4, seconds=1000)
    for delay, ticket in [(0.01, 1), (0.05, 2)]:
        threading.Timer(delay, inbox.put, [[ticket]]).start()
    assert sorted(gatherer.gather(inbox)) == [[1], [2]]

    waits = 0
    for ticket in range(200):
        inbox.put([-1])  # It is taken only in a wait.
        gatherer.expect([ticket], rows=4, seconds=0)
        waits += bool(gatherer.gather(inbox))
    assert waits == 15
