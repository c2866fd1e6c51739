import dataclasses
import functools
import json
import re

import jax
import numpy as np
import pytest

from benchmarks import job
from jdelta.models import lora, sharding, spec
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, LoraConfig
from jdelta.rl.grpo import loss
from jdelta.rl.grpo.learner import dither
from jdelta.rl.grpo.loss import Objective
from jdelta.rl.grpo.packing import BatchShapes, pack, weigh
from tests.arrays import assert_same
from tests.engine.samplers import MODEL, PROMPTS, tiny
from tests.models.tiny import SMOL, SMOL_COMMIT
from tests.rl import fixed_batch

pytestmark = pytest.mark.usefixtures("one_batch_size")

ARGS = GRPOConfig(per_device_train_batch_size=8, num_generations=2, beta=0.1, dtype="float32")
KEY = jax.random.key(0)
TRLS = np.load(fixed_batch.STORED)
TRLS_METRICS = json.loads(fixed_batch.STORED.with_suffix(".json").read_text())["metrics"]


def fixed(options):
    """The settings of a case, and the fixed batch."""
    args = GRPOConfig(**fixed_batch.SHARED | options, dtype="float32")
    samples = [
        job.episode(
            fixed_batch.PROMPTS[index // args.num_generations],
            ids,
            TRLS["sampling"][index, : len(ids)],
            "stop" if ids[-1] == 2 else "length",
            fixed_batch.ADVANTAGES[index],
        )
        for index, ids in enumerate(fixed_batch.COMPLETIONS)
    ]
    found = weigh(samples, args)
    (batch,), places = pack(found, BatchShapes(sharding.make_mesh(), (64,)))
    for episode, (_, row, tokens) in zip(found, places, strict=True):
        index = fixed_batch.COMPLETIONS.index(episode.tokens)
        batch.old_logprobs[row, tokens] = TRLS["old"][index, : len(episode.tokens)]
        batch.ref_logprobs[row, tokens] = TRLS["ref"][index, : len(episode.tokens)]
    return args, batch


def slopes_of(args):
    """The built-in loss's gradient with respect to the log-probabilities and the entropies."""
    loss_fn = functools.partial(loss.grpo_loss, config=args)
    return jax.grad(lambda scores, batch: loss.batch_loss(loss_fn, *scores, batch), has_aux=True)


def assert_trls(name, sums, tensors):
    found = loss.means([sums])
    expected = TRLS_METRICS[name]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4), name
    ours, theirs = fixed_batch.summary(tensors), TRLS[f"{name}/gradients"]
    assert np.abs((ours - theirs) / theirs[:, :1]).max() < 2e-3, name


@pytest.fixture
def smol():
    checkpoint = HFCheckpoint(SMOL, SMOL_COMMIT)
    return checkpoint.config, checkpoint.params("float32", sharding.make_mesh(), stacked=True)


def test_loss_and_gradients_are_trls(smol):
    """The model's two passes are the same in every case, so they are compiled once."""
    config, params = smol
    score = jax.jit(Objective.on(sharding.make_mesh(), config, fixed({})[0], None).forward)
    for name, options in fixed_batch.CASES.items():
        args, batch = fixed(options)
        scores, back = jax.vjp(lambda x, batch=batch: score(x, batch)[:2], params)
        slopes, (sums, _) = jax.jit(slopes_of(args))(scores, batch)
        assert_trls(name, sums, spec.to_hf(config, jax.device_get(*back(slopes))))


@pytest.mark.slow
def test_with_lora_they_are_trls_and_pefts(smol):
    config, params = smol
    adapter = lora.parse_peft(lora.peft_settings(LoraConfig(**fixed_batch.LORA)), config, "it")
    tensors = fixed_batch.random_adapters(lora.peft_shapes(config, adapter))
    args, batch = fixed(fixed_batch.LORA_CASE)
    gradient = jax.jit(Objective.on(sharding.make_mesh(), config, args, adapter).gradient)
    found, sums, _ = gradient(lora.from_peft(config, adapter, tensors), params, batch, KEY)
    assert_trls("lora", sums, lora.to_peft(config, adapter, jax.device_get(found)))


def sampled(**options):
    found = tiny().generate(PROMPTS, n=2, max_new_tokens=40, seed=0, **options)
    return [job.episode(c.prompt_ids, c.token_ids, c.logprobs, c.finish_reason) for c in found]


def step(args, samples, advantages, mesh=(1, 1), sizes=(512,)):
    """A learner that has found its gradient, and the update."""
    for episode, advantage in zip(samples, advantages, strict=True):
        episode.advantage = advantage
    shapes = BatchShapes(sharding.make_mesh(*mesh), sizes)
    learner = job.loaded_learner(HFCheckpoint(MODEL), args, shapes, weigh(samples, args))
    return learner, learner.differentiate(1)


@pytest.mark.slow
def test_with_unchanged_weights_the_importance_ratio_is_one():
    options = {"temperature": 0.6, "top_p": 0.8}
    samples = sampled(eos_token_ids=range(0, 96, 8), **options)
    learner, update = step(dataclasses.replace(ARGS, **options), samples, np.ones(8))
    assert any(s.finish_reason == "stop" for s in samples)
    in_loss = sum(np.count_nonzero(batch.weights) for batch in learner._batches)
    assert in_loss == sum(len(s.tokens) for s in samples)  # EOS too, whatever pads.
    assert update["sampling/sampling_logp_difference/mean"] < 1e-4
    assert update["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_micro_batches_shards_remat_and_chunked_logits_change_nothing(rng, monkeypatch):
    samples, advantages = sampled(), rng.normal(size=8)
    whole, _ = step(dataclasses.replace(ARGS, gradient_checkpointing=False), samples, advantages)
    monkeypatch.setattr("jdelta.models.decoder.LOGITS_ON_CPU", 96 * 8)
    split, _ = step(ARGS, samples, advantages, mesh=(2, 2), sizes=(128,))
    assert len(split._batches) > 1
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(b, a, rtol=1e-3, atol=1e-4 * np.abs(a).max()),
        whole._gradients,
        split._gradients,
    )


@pytest.mark.slow
def test_the_forward_pass_has_the_published_values_and_bf16_leaves_no_wide_product(rng):
    """The master weights are dithered, and the reference is the checkpoint's own."""
    samples, advantages = sampled(), rng.normal(size=8)
    args = dataclasses.replace(ARGS, dtype="bfloat16")
    wide, exact = step(args, samples, advantages)
    assert np.any(wide.state.params["embed"] != wide._frozen["embed"])
    assert exact["kl"] < 1e-10

    narrow, update = step(dataclasses.replace(args, bf16=True), samples, advantages)
    assert update["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.02)
    assert {x.dtype.name for x in jax.tree.leaves(narrow._gradients)} == {"float32"}
    program = narrow.programs.gradient.lower(narrow._published, None, narrow._batches[0], KEY)
    operands = re.findall(
        r"dot_general.* : \(tensor<.*x(\w+)>, tensor<.*x(\w+)>\)", program.as_text()
    )
    assert set(operands) == {("bf16", "bf16")}


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "bnpo", "cispo"])
@pytest.mark.parametrize("truncated", [4, 8])
def test_masked_completions_and_huge_ratios_leave_the_gradient_finite(loss_type, truncated):
    samples = [
        job.episode(
            PROMPTS[i // 2], [5] * 3, [-100] * 3, "length" if i < truncated else "stop", (-1) ** i
        )
        for i in range(8)
    ]
    args = dataclasses.replace(ARGS, mask_truncated_completions=True, loss_type=loss_type)
    found = weigh(samples, args)
    (batch,), _ = pack(found, BatchShapes(sharding.make_mesh(), (128,)))
    live = 3 * (8 - truncated)
    shares = {"grpo": live / 24, "dr_grpo": live / (8 * args.max_completion_length)}
    assert batch.weights.sum() == pytest.approx(shares.get(loss_type, min(live, 1)))
    scores = batch.sampler_logprobs + 99, np.ones_like(batch.sampler_logprobs)
    for gap in (-100, 100):
        extreme = batch._replace(
            old_logprobs=np.full_like(batch.old_logprobs, gap),
            ref_logprobs=batch.ref_logprobs - gap,
        )
        slopes, (sums, _) = slopes_of(args)(scores, extreme)
        assert sums["entropy"][1] == live
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((slopes, sums)))


def test_dithered_master_weights_round_to_the_checkpoint_and_then_follow_without_bias(rng):
    weights = rng.normal(size=100_000).astype(jax.numpy.bfloat16)
    (dithered,) = dither([jax.numpy.array(weights, "float32")], seed=0)
    assert_same(dithered.astype("bfloat16"), weights)
    moved = np.float64((dithered + 1e-4).astype("bfloat16")) - np.float64(weights)
    assert moved.mean() == pytest.approx(1e-4, rel=0.1)
