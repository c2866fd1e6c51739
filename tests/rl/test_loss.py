import dataclasses

import jax
import numpy as np
import pytest

from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.decoder import Decoder
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo import loss, master
from jdelta.rl.grpo.batch import collate
from jdelta.rl.workers.board import Sample
from tests.arrays import assert_same
from tests.models.tiny import SMOL
from tests.rl import fixed_batch
from tests.rl.samplers import PROMPTS, decoder, tiny

ARGS = GRPOConfig(per_device_train_batch_size=8, num_generations=2, beta=0.1)
gradient = jax.jit(jax.grad(loss.loss, has_aux=True), static_argnums=2)


@pytest.fixture(scope="module")
def sampler():
    return tiny()


def sampled(sampler, **options):
    found = sampler.generate(PROMPTS, n=2, max_new_tokens=20, seed=0, **options)
    return [Sample(c.token_ids, c.logprobs, c.finish_reason, c.steps) for c in found]


def test_loss_and_gradients_are_trls():
    checkpoint, stored = Checkpoint(SMOL), np.load(fixed_batch.STORED)
    config, params = (
        checkpoint.config,
        checkpoint.params("float32", layout.make_mesh(), stacked=True),
    )
    grad = jax.jit(
        jax.grad(lambda p, *rest: loss.loss(Decoder(config, p), *rest), has_aux=True),
        static_argnums=2,
    )
    samples = [
        Sample(ids, list(logprobs), "stop" if ids[-1] == 2 else "length", 0)
        for ids, logprobs in zip(fixed_batch.COMPLETIONS, stored["sampled"], strict=True)
    ]
    for name, options in fixed_batch.CASES.items():
        args = GRPOConfig(**fixed_batch.SHARED | options)
        (batch,) = collate(fixed_batch.PROMPTS, samples, np.array(fixed_batch.ADVANTAGES), args)
        for r, c, t in np.argwhere(batch.places >= 0):
            batch.old[r, batch.places[r, c, t]] = stored["old"][2 * r + c, t]
            batch.reference[r, batch.places[r, c, t]] = stored["reference"][2 * r + c, t]
        gradients, (sums, _) = grad(params, batch, dataclasses.replace(args, loss_type="dapo"))
        means = np.array([sums.entropy, sums.kl, sums.clipped_low, sums.clipped_high]) / float(
            sums.tokens
        )
        np.testing.assert_allclose(
            [sums.loss, *means], stored[f"{name}/scalars"], atol=1e-4, err_msg=name
        )
        ours = fixed_batch.summary(layout.to_hf(config, jax.device_get(gradients)))
        theirs = stored[f"{name}/gradients"]
        assert np.abs((ours - theirs) / theirs[:, :1]).max() < 2e-3, name


@pytest.mark.parametrize("options", [{"temperature": 0.6}, {"top_p": 0.8}])
def test_with_unchanged_weights_the_importance_ratio_is_one(sampler, options):
    samples = sampled(sampler, eos_token_ids=range(0, 96, 8), **options)
    args = dataclasses.replace(ARGS, **options)
    (batch,) = collate(PROMPTS, samples, np.ones(8), args)
    _, (sums, _) = jax.jit(loss.loss, static_argnums=2)(decoder(), batch, args)
    assert any(s.finish_reason == "stop" for s in samples)
    assert sums.tokens == sum(len(s.token_ids) for s in samples)  # EOS too, whatever pads.
    assert sums.mismatch / sums.tokens < 1e-4
    assert sums.correction / sums.tokens == pytest.approx(1, abs=1e-3)


def test_micro_batches_remat_and_chunked_logits_change_nothing(sampler, rng, monkeypatch):
    samples, advantages = sampled(sampler), rng.normal(size=8)
    whole = dataclasses.replace(ARGS, gradient_checkpointing=False)
    expected, _ = gradient(decoder(), *collate(PROMPTS, samples, advantages, whole), whole)
    monkeypatch.setattr(loss, "LOGITS", 96 * 8)
    split = dataclasses.replace(ARGS, per_device_train_batch_size=1, gradient_accumulation_steps=8)
    parts = [gradient(decoder(), b, split)[0] for b in collate(PROMPTS, samples, advantages, split)]
    jax.tree.map(
        lambda a, *b: np.testing.assert_allclose(sum(b), a, rtol=1e-3, atol=1e-4 * np.abs(a).max()),
        expected,
        *parts,
    )


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.parametrize("truncated", [4, 8])
def test_masked_completions_and_huge_ratios_leave_the_gradient_finite(loss_type, truncated):
    samples = [
        Sample([5] * 3, [-100] * 3, "length" if i < truncated else "stop", 3) for i in range(8)
    ]
    args = dataclasses.replace(ARGS, mask_truncated_completions=True, loss_type=loss_type)
    (batch,) = collate(PROMPTS, samples, np.array([1, -1] * 4), args)
    live = 3 * (8 - truncated)
    shares = {"dapo": min(live, 1), "grpo": live / 24, "dr_grpo": live / (8 * 256)}
    assert batch.weights.sum() == pytest.approx(shares[loss_type])
    for gap in (-100, 100):
        extreme = batch._replace(old=np.full_like(batch.old, gap), reference=batch.reference - gap)
        gradients, (sums, _) = gradient(decoder(), extreme, ARGS)
        assert sums.tokens == live
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((gradients, sums)))


def test_dithered_master_weights_round_to_the_checkpoint_and_then_follow_without_bias(rng):
    weights = rng.normal(size=100_000).astype(jax.numpy.bfloat16)
    (dithered,) = master.dither([jax.numpy.array(weights, "float32")], seed=0)
    assert_same(dithered.astype("bfloat16"), weights)
    moved = np.float64((dithered + 1e-4).astype("bfloat16")) - np.float64(weights)
    assert moved.mean() == pytest.approx(1e-4, rel=0.1)
