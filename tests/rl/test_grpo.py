import os
import signal
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest

import jdelta
from jdelta.models.decoder import Decoder
from jdelta.rl import GRPOConfig, GRPOTrainer, tasks
from jdelta.rl.grpo import loss, master, rewards
from tests.rl.samplers import MODEL, PROMPTS, decoder, tiny
from tests.servers import wait_for
from tests.weights import assert_same


@pytest.mark.parametrize("options", [{"temperature": 0.6}, {"top_p": 0.8}])
def test_with_unchanged_weights_the_importance_ratio_is_one(options):
    found = tiny().generate(PROMPTS, n=3, max_new_tokens=30, seed=0, **options)
    batch = loss.collate(found, np.zeros((4, 3), np.float32))
    ours = jax.jit(loss.logprobs)(decoder(), batch, options.get("temperature", 1))
    assert any(c.finish_reason == "stop" for c in found)  # EOS is trained, whatever pads.
    np.testing.assert_allclose(
        ours[batch.mask], np.concatenate([c.logprobs for c in found]), atol=1e-3
    )


def test_the_gradient_is_that_of_separate_sequences(rng):
    found = tiny().generate(PROMPTS[:2], n=2, max_new_tokens=12, seed=0)
    advantages = np.float32(rng.normal(size=(2, 2)))

    def separately(model):
        total = 0
        for c, advantage in zip(found, advantages.flat, strict=True):
            table = jax.nn.log_softmax(
                Decoder.__call__(model, np.array([c.prompt_ids + c.token_ids]))[0]
            )
            total += (
                advantage
                * table[
                    len(c.prompt_ids) - 1 + np.arange(len(c.token_ids)), np.array(c.token_ids)
                ].sum()
            )
        return -total / sum(len(c.token_ids) for c in found)

    ours = jax.jit(jax.grad(loss.loss))(decoder(), loss.collate(found, advantages), 1.0)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
        ours,
        jax.jit(jax.grad(separately))(decoder()),
    )


def test_dithered_master_weights_round_to_the_checkpoint_and_then_follow_without_bias(rng):
    weights = rng.normal(size=100_000).astype(jax.numpy.bfloat16)
    (dithered,) = master.dither([jax.numpy.array(weights, "float32")], seed=0)
    assert_same(dithered.astype("bfloat16"), weights)
    moved = np.float64((dithered + 1e-4).astype("bfloat16")) - np.float64(weights)
    assert moved.mean() == pytest.approx(1e-4, rel=0.1)


def test_advantages():
    found = rewards.advantages(np.array([[0.35] * 8, [0, 2, *[np.nan] * 6], [np.nan] * 8]))
    assert not found[[0, 2]].any()
    np.testing.assert_allclose(found[1], [-0.707, 0.707, 0, 0, 0, 0, 0, 0], atol=1e-3)


def test_the_arithmetic_reward():
    texts = [[{"content": text}] for text in ("2 + 3 = 5.", "5 is not 15", "")]
    assert tasks.arithmetic_reward(texts, answer=[5] * 3) == pytest.approx([0.98, -0.022, 0])


def test_training_raises_the_reward_through_a_separate_sampler(tmp_path):
    def low_ids(prompts, completions, completion_ids, bound):
        assert len(prompts) == len(completions) == 32
        return [
            np.mean(np.less(ids, limit)) for ids, limit in zip(completion_ids, bound, strict=True)
        ]

    args = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=20,
        learning_rate=1e-2,
        per_device_train_batch_size=16,
        max_completion_length=8,
        mesh=(2, 2),
        sampler_mesh=(1, 2),
    )
    rows = [{"prompt": [5 + i, 6, 7], "bound": 48} for i in range(6)]
    history = GRPOTrainer(MODEL, [low_ids, lambda **_: [None] * 32], args, rows).train()
    assert history[-1]["reward"] > history[0]["reward"] + 0.25
    assert all(step["sync/trainer_digest"] == step["sync/sampler_digest"] for step in history)
    subscriber = jdelta.Subscriber(tmp_path / "stream")
    assert subscriber.sync().step == 20
    assert jdelta.digest(subscriber.params) == history[-1]["sync/sampler_digest"]
    assert subscriber.params["model.layers.1.self_attn.k_proj.weight"].dtype == "bfloat16"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_trainer_leaves_no_process(tmp_path, how):
    script = (
        "import sys; from jdelta.rl import GRPOConfig, GRPOTrainer\n"
        "args = GRPOConfig(output_dir=sys.argv[2], max_steps=10**6, max_completion_length=1)\n"
        "reward = lambda prompts, **_: print('step', flush=True) or range(len(prompts))\n"
        "GRPOTrainer(sys.argv[1], reward, args, [{'prompt': [5]}]).train()"
    )
    command = [sys.executable, "-c", script, MODEL, tmp_path]
    with psutil.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        assert trainer.stdout.readline() == b"step\n"
        (sampler,) = trainer.children()
        os.killpg(trainer.pid, how)
        trainer.wait(60)
    wait_for(
        lambda: not sampler.is_running() or sampler.status() == psutil.STATUS_ZOMBIE, "its end"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GRPOConfig(per_device_train_batch_size=12), "multiple of num_generations"),
        (lambda: GRPOConfig(learning_rate=float("nan")), "learning_rate must be positive"),
        (lambda: GRPOTrainer(MODEL, len, None, [{"question": "?"}]), "row 0 .* no 'prompt'"),
        (
            lambda: GRPOTrainer(MODEL, len, GRPOConfig(mesh=(4, 4)), [{"prompt": "?"}]),
            "does not fit",
        ),
        (lambda: rewards.score([lambda **_: 1.0], [], []), "must return a finite number"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(jdelta.UsageError, match=message):
        make()
