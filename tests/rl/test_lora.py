"""LoRA, from PEFT's settings to an adapter that is served or merged."""

import dataclasses
import json

import numpy as np
import pytest

import jdelta
from benchmarks import job
from jdelta.interop import checkout, hf
from jdelta.interop.tensor_files import SafetensorsFiles
from jdelta.models import lora, sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import LoraConfig
from jdelta.rl.grpo.packing import BatchShapes, weigh
from tests.arrays import assert_same
from tests.engine.samplers import MODEL, tiny
from tests.rl import fixed_batch
from tests.rl.runs import ARGS, ROWS, column, trainer

pytestmark = pytest.mark.usefixtures("worker_thread", "one_batch_size", "no_figure")

PEFTS = fixed_batch.STORED.with_name("adapter")
PEFTS_DEFAULTS = json.loads(fixed_batch.STORED.with_suffix(".json").read_text())["LoraConfig"]
ALL = LoraConfig(r=2, lora_alpha=8, target_modules="all-linear")


def parsed(**settings):
    return lora.parse_peft(PEFTS_DEFAULTS | settings, HFCheckpoint(MODEL).config, "peft_config")


def first_logprobs(sampler):
    found = sampler.generate([[5, 6, 7]], n=8, max_new_tokens=1, seed=0)
    return {x.token_ids[0]: x.logprobs[0] for x in found}


def test_an_adapter_that_peft_saved_gives_what_peft_does(monkeypatch):
    monkeypatch.chdir(PEFTS.parents[3])  # It names its base from the repository's root.
    expected = np.load(fixed_batch.STORED)["adapted"]
    found = first_logprobs(tiny(PEFTS))
    np.testing.assert_allclose(list(found.values()), expected[list(found)], atol=1e-4)
    assert found != pytest.approx(first_logprobs(tiny()), abs=1e-2)


def test_our_fields_and_their_defaults_are_pefts():
    assert dataclasses.asdict(LoraConfig()).items() <= PEFTS_DEFAULTS.items()
    assert parsed().modules == ("self_attn.q_proj", "self_attn.v_proj")
    chosen = parsed(target_modules=r".*\.mlp\..*", exclude_modules={"up_proj"})
    assert chosen.modules == ("mlp.gate_proj", "mlp.down_proj")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True, "bias": "all", "layers_to_transform": 0}, "bias=.*layers_to.*use_dora"),
        ({"target_modules": ["q_proj", "c_attn"]}, "c_attn.*matches no module"),
        ({"target_modules": "q_proj"}, "matches no module"),
        ({"target_modules": ["q_proj", "lm_head"]}, "'lm_head', which jdelta does not adapt"),
        ({"target_modules": r".*\.0\..*q_proj"}, "the same ones in every layer"),
        ({"target_modules": "("}, "no regular expression"),
        ({"r": 0}, "positive whole number"),
        ({"lora_dropout": 1}, "lora_dropout=1"),
    ],
)
def test_what_is_not_supported_is_named(settings, message):
    with pytest.raises(jdelta.UsageError, match=message):
        parsed(**settings)


@pytest.mark.slow
def test_dropout_follows_the_step_and_the_reference_is_the_base():
    args = dataclasses.replace(ARGS, beta=0.1, per_device_train_batch_size=8)
    shapes = BatchShapes(sharding.make_mesh(), (128,))
    played = [job.episode([5, 6], [9 + i] * 4, [-4.5] * 4, advantage=i) for i in range(8)]
    adapter = parsed(lora_dropout=0.5)
    learner = job.loaded_learner(HFCheckpoint(MODEL), args, shapes, weigh(played, args), adapter)
    first, again, other = map(learner.differentiate, (1, 1, 2))
    assert first["grad_norm"] == again["grad_norm"] != other["grad_norm"]
    assert first["kl"] < 1e-9


@pytest.mark.slow
def test_a_run_syncs_only_adapters_and_they_are_served_merged_and_resumed(tmp_path):
    settings = {"peft_config": ALL, "eval_dataset": ROWS, "beta": 0.01, "sampler_mesh": (1, 2)}
    run = trainer(tmp_path / "run", **settings, max_steps=40, save_steps=30)
    before = run.evaluate()["eval_reward"]
    history = run.train()
    assert run.evaluate()["eval_reward"] > before + 0.03
    assert max(column(history, "sampling/sampling_logp_difference/mean")) < 1e-4
    assert history[0]["kl"] < 1e-8 < 1e-3 < history[-1]["kl"]

    run.save_model(tmp_path / "adapter")
    ours, pefts = (SafetensorsFiles(x / hf.ADAPTER_WEIGHTS) for x in (tmp_path / "adapter", PEFTS))
    assert ours.headers == pefts.headers
    assert history[-1]["sync/full_bytes"] == sum(x.nbytes for x in ours.values())
    assert hf.read_json(tmp_path / "adapter" / hf.ADAPTER_CONFIG).keys() <= PEFTS_DEFAULTS.keys()
    checkout.to_folder(tmp_path / "run" / "stream", tmp_path / "checkout")
    assert_same(dict(SafetensorsFiles(tmp_path / "checkout" / hf.ADAPTER_WEIGHTS)), dict(ours))

    expected = first_logprobs(tiny(tmp_path / "adapter"))
    follower = tiny(tmp_path / "run/checkpoints/30", stream=tmp_path / "run" / "stream")
    assert first_logprobs(follower) != pytest.approx(expected, abs=1e-3)
    follower.sync()
    assert first_logprobs(follower) == expected
    with pytest.raises(jdelta.UsageError, match="only LoRA adapters"):
        tiny(stream=tmp_path / "run" / "stream").sync()
    with pytest.raises(jdelta.UsageError, match="holds an adapter"):
        run.save_model(tmp_path / "adapter", merge=True)
    run.save_model(tmp_path / "merged", merge=True)
    assert first_logprobs(tiny(tmp_path / "merged")) == pytest.approx(expected, abs=1e-4)

    resumed = trainer(tmp_path / "other", **settings, max_steps=40)
    assert column(resumed.train(tmp_path / "run/checkpoints/30")) == column(history)[30:]
    assert_same(
        dict(SafetensorsFiles(tmp_path / "other" / "model" / hf.ADAPTER_WEIGHTS)), dict(ours)
    )
    with pytest.raises(
        jdelta.UsageError, match=r"has LoRA with r=2 .* this run has the whole model"
    ):
        trainer(tmp_path / "run").train(True)
