"""One suite for the three rollout backends, through the trainer.

The vLLM servers here are fakes that sample with a real `Sampler`, which follows the run's stream.
`tests/engines/test_serving.py` has real ones.
"""

import asyncio
import concurrent.futures
import contextlib
import gc
import json
import subprocess
import sys
import types
import weakref

import jax
import numpy as np
import psutil
import pytest
import transformers

import jdelta
from benchmarks.agents import calling_at_every_turn
from jdelta.drafter import files
from jdelta.drafter.online import DrafterPlan
from jdelta.engine import runner
from jdelta.engine.policy import Policy
from jdelta.errors import DigestError, UsageError
from jdelta.interop import hf
from jdelta.models import sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import LoraConfig
from jdelta.rl.grpo import backends
from jdelta.rl.rollout import local, sampling_loop, vllm
from jdelta.rl.rollout.backend import LiveWeights, TurnRequest
from tests.drafter.drafters import random_drafter
from tests.engine.samplers import MODEL, oracle_logits, spy, with_tokenizer
from tests.fleet import fakes
from tests.fleet.rollouts import CONFIG
from tests.rl import runs
from tests.rl.agents import ask, needs_tools
from tests.rl.runs import column
from tests.rl.test_agents import PROBES, TEMPLATE
from tests.servers import wait_for

pytestmark = pytest.mark.usefixtures("one_batch_size", "no_figure", "worker_thread")
BACKENDS = ["local", "workers", "vllm"]
on_each = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def train(tmp_path):
    """Trains in the folder of a backend's name. Returns the metrics, and each step's tokens."""

    def train(backend, model=MODEL, **options):
        sampled = []

        def reward(completion_ids):
            sampled.extend(completion_ids)
            return [np.mean(np.less(ids, 48)) for ids in completion_ids]

        with contextlib.ExitStack() as stack:
            if backend == "vllm":
                servers = stack.enter_context(fakes.running(2, model))
                options["vllm_servers"] = [x.url.replace("//", "//me:secret@") for x in servers]
            options = {"in_process": backend == "local", "max_steps": 2, "save_steps": 0} | options
            return runs.train(tmp_path / backend, reward, model=model, **options), sampled

    return train


def test_greedy_runs_have_the_same_tokens_and_the_same_verified_weights(train, tmp_path):
    def alternating(rewards):
        return np.resize([1.0, -0.5], rewards.shape)

    results = []
    for backend in BACKENDS:
        history, sampled = train(
            backend, top_k=1, advantage_fn=alternating, vllm_importance_sampling_correction=False
        )
        digests = column(history, "sync/sampler_digest")
        assert digests == column(history, "sync/trainer_digest")
        assert max(column(history, "sampling/sampling_logp_difference/mean")) < 1e-4
        results.append(
            (sampled, *digests, jdelta.digest(dict(hf.read(tmp_path / backend / "model"))))
        )
    assert results[0] == results[1] == results[2]
    assert len(set(results[0][1:])) == 3
    written = [path for path in (tmp_path / "vllm").rglob("*") if path.is_file()]
    assert not any(b"secret" in path.read_bytes() for path in written)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"peft_config": LoraConfig(), "min_p": 0.1}, marks=pytest.mark.slow),
    ],
    ids=["plain", "LoRA"],
)
def test_a_seed_gives_the_same_run_in_the_process_and_on_workers(train, options):
    (ours, here), (theirs, there) = train("local", **options), train("workers", **options)
    assert here == there
    assert len(set(map(tuple, here))) > len(here) / 2
    for name in ("loss", "grad_norm", "sync/sampler_digest"):
        assert column(ours, name) == column(theirs, name)


@on_each
def test_stop_strings_end_completions(train, tmp_path, backend):
    model = with_tokenizer(tmp_path / "model", more_words=89)
    stop = [f"w{number}." for number in range(20, 40)]
    stops = set(HFCheckpoint(model).tokenizer.convert_tokens_to_ids(stop))
    _, sampled = train(backend, model, stop=stop, max_steps=1)
    assert not any(stops.intersection(ids[:-1]) for ids in sampled)
    assert sum(ids[-1] in stops and len(ids) < 8 for ids in sampled) > len(sampled) / 4


def test_a_rollout_funcs_completions_that_end_with_a_stop_string_are_not_cut(tmp_path):
    stopped, cut = [[9, 7], [7], [7, 7], [7, 9, 7], [9] * 20 + [7]], [[9, 8], [7, 8], [9, 7, 9, 9]]
    output = {"prompt_ids": [[5]] * 8, "completion_ids": stopped + cut}
    model = with_tokenizer(tmp_path / "model", more_words=89)
    options = {"model": model, "rollout_func": lambda *_: output | {"logprobs": None}}
    results = runs.trainer(tmp_path / "run", stop="w0.", **options).evaluate(runs.ROWS[:1])
    assert results["eval_completions/clipped_ratio"] == 3 / 8


@on_each
@pytest.mark.slow
def test_the_penalty_and_min_p_reach_the_sampler(train, backend):
    rows = [{"prompt": [5, 6, 7]}]
    _, sampled = train(backend, rows=rows, min_p=1.0, repetition_penalty=50.0, max_steps=1)
    tokens = [5, 6, 7]
    for _ in sampled[0]:
        logits = oracle_logits(tokens)[-1]
        logits[tokens] = np.where(logits > 0, logits / 50, logits * 50)[tokens]
        tokens.append(int(logits.argmax()))
    assert all(ids == tokens[3:] for ids in sampled)


@on_each
@needs_tools
@pytest.mark.slow
def test_episodes_go_on_after_their_tools(train, tmp_path, backend):
    def say(text: str) -> str:
        """Answers.

        Args:
            text: Anything.
        """
        return "hi hi"

    model = with_tokenizer(tmp_path / "model", TEMPLATE, eos="</s>", more_words=87)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(80, 94)]}))
    tokenizer = HFCheckpoint(model).tokenizer
    tokenizer.add_tokens(PROBES)
    tokenizer.response_template = calling_at_every_turn("say")
    options = {"max_completion_length": 120, "max_tool_calling_iterations": 2, "max_steps": 1}
    options["stop"] = "hi hi"  # It is in each result, which must not end the turn after.
    (step,), _ = train(
        backend, model, processing_class=tokenizer, rows=[ask("w1.")], tools=[say], **options
    )
    assert step["tools/call_frequency"] > 1.5
    assert step["completions/mean_length"] > 12  # Each of three turns has about six tokens.
    assert step["sampling/sampling_logp_difference/mean"] < 1e-4


@on_each
def test_a_sampler_with_other_weights_stops_the_run(train, backend, monkeypatch):
    for module in (sampling_loop, vllm):
        monkeypatch.setattr(module, "LiveWeights", lambda at, _, paused: LiveWeights(at, "0", 0.0))
    with pytest.raises(DigestError, match=r"at version 0, the sampler \S+ has 0 and the trainer"):
        train(backend)


@pytest.mark.slow
def test_in_process_starts_no_python_even_to_train_a_drafter(train, tmp_path, monkeypatch):
    started, start = [], subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen,
        "__init__",
        lambda self, args, *more, **options: (
            started.append(args) or start(self, args, *more, **options)
        ),
    )
    first = random_drafter({})
    files.save(first, HFCheckpoint(MODEL).hf_config, tmp_path / "drafter")
    before, during = set(psutil.Process().children(recursive=True)), set()
    history, _ = train(
        "local",
        drafter=str(tmp_path / "drafter"),
        mesh=(2, 1),
        sampler_mesh=(1, 2),
        max_staleness=1,
        max_steps=3,
        on_step=lambda _: during.update(psutil.Process().children(recursive=True)),
    )
    assert during <= before
    assert not [args for args in started if sys.executable in str(args)]
    assert column(history, "sync/sampler_digest") == column(history, "sync/trainer_digest")
    assert files.load(tmp_path / "local" / "drafter")[0].config == first.config


def test_a_failed_run_is_saved_before_its_upload_ends_and_frees_its_sampler(
    train, tmp_path, monkeypatch
):
    publish, stalled = jdelta.Publisher.publish, concurrent.futures.Future()

    def stall_step_one(self, params, step, metadata):
        upload = publish(self, params, step, metadata)
        if step == 1:
            saves.append(pool.submit(wait_for, lambda: runs.saved(tmp_path / "local"), "the save"))
            saves[0].add_done_callback(lambda _: stalled.set_result(upload.result()))
        return stalled if step == 1 else upload

    class Failing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            (loop,) = {self for self, _ in loops}
            weights.append(weakref.ref(loop.policy.params["embed"]))
            raise LookupError

    saves, weights, loops = [], [], spy(monkeypatch, sampling_loop.SamplingLoop, "run")
    monkeypatch.setattr(jdelta.Publisher, "publish", stall_step_one)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(LookupError):
        train("local", callbacks=[Failing], save_steps=100)
    gc.collect()
    assert (saves[0].exception(), weights[0]()) == (None, None)


def test_an_episode_that_was_dropped_between_turns_begins_anew(monkeypatch):
    def out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    async def main():
        serving = asyncio.create_task(backend.serve())
        request = TurnRequest(0, 0, 0, (5, 6), (), 200, has_turns=True)
        first = await backend.generate(request)
        with monkeypatch.context() as patch:
            patch.setattr(runner, "decode", out_of_memory)
            with pytest.raises(UsageError, match="EXHAUSTED"):
                await backend.generate(request._replace(episode=1))
        second = backend.generate(request._replace(completion=(*first.token_ids, 7)))
        assert (await asyncio.wait_for(second, 60)).token_ids
        serving.cancel()

    checkpoint = HFCheckpoint(MODEL)
    checkpoint.eos_ids = frozenset(range(48))
    backend = local.LocalBackend(Policy(checkpoint, "float32"), CONFIG, DrafterPlan())
    with contextlib.closing(backend):
        asyncio.run(main())


@pytest.mark.parametrize("obstacle", ["TPU", "entry point"])
def test_where_workers_cannot_sample_the_trainer_does(tmp_path, monkeypatch, obstacle):
    if obstacle == "TPU":
        monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    else:
        monkeypatch.setattr(backends, "is_installed", lambda model_type: False)
    assert runs.trainer(tmp_path)._setup.backend_kind == "local"
    with pytest.raises(UsageError, match=f"{obstacle}.*; set in_process=True"):
        runs.trainer(tmp_path, workers=2)


def test_a_sampler_on_the_trainers_accelerator_keeps_to_its_share(monkeypatch):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": 10**9}

    policy, device = Policy(HFCheckpoint(MODEL), "float32"), Device()
    params = sharding.abstract_params(policy.config, policy.dtype, policy.mesh, stacked=False)
    weights = sum(x.nbytes for x in jax.tree.leaves(policy.params))
    monkeypatch.setattr(Policy, "layout", params)
    monkeypatch.setattr(local, "is_on_cpu", lambda mesh: False)
    policy.mesh, other = (types.SimpleNamespace(devices=np.array([x])) for x in (device, Device()))
    assert local.cache_beside_trainer(policy, policy.mesh, 0.3) == (0.3e9 - weights) / 1e9
    assert local.cache_beside_trainer(policy, other, 0.3) is None
    with pytest.raises(UsageError, match="vllm_gpu_memory_utilization"):
        local.cache_beside_trainer(policy, policy.mesh, 1e-6)
