"""A few GRPO steps on a small random model, with its trainer and one worker on the same device."""

import json
import pathlib
import tempfile

import ml_dtypes
import numpy as np
import safetensors.numpy

from benchmarks import job as jobs
from jdelta.models import spec
from jdelta.models.registry import read_config
from jdelta.rl import GRPOConfig, GRPOTrainer

MODEL = jobs.narrowed(jobs.QWEN_7B, 4) | {
    "num_hidden_layers": 4,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
}


def even_ids(completion_ids):
    return [np.mean(np.array(ids) % 2 == 0) for ids in completion_ids]


def _random_tensors(model):
    """Made without JAX, which must not start before the trainer has shared the GPU out."""
    rng = np.random.default_rng(0)
    return {
        name: rng.uniform(-0.035, 0.035, shape).astype(ml_dtypes.bfloat16)
        for name, shape in spec.hf_shapes(read_config(model)).items()
    }


def figures(toy):
    model = jobs.TOY if toy else MODEL
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(model))
        safetensors.numpy.save_file(_random_tensors(model), f"{folder}/model.safetensors")
        args = GRPOConfig(
            output_dir=f"{folder}/run", max_steps=3, max_completion_length=16, save_steps=0
        )
        rows = [{"prompt": [first, 6, 7]} for first in range(8)]
        history = GRPOTrainer(folder, even_ids, args, rows).train()
    digests = {step["sync/sampler_digest"] for step in history}
    assert digests == {step["sync/trainer_digest"] for step in history}
    yield "versions that the worker matched", len(digests)
    last = history[-1]
    yield "changed, %", 100 * last["sync/changed"]
    yield "trainer paused, ms", 1e3 * last["sync/trainer_paused"]
    yield "sampler paused, ms", 1e3 * last["sync/sampler_paused"]
    yield "trainer from sampler, nats a token", last["sampling/sampling_logp_difference/mean"]
    yield "rollout, s", last["rollout/seconds"]
