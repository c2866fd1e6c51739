"""The learner's programs on a TPU, which no test has."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import job
from jdelta.models import lora, sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo.packing import BatchShapes
from tests.engine.samplers import MODEL


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_step_lowers_for_a_tpu(monkeypatch, has_adapter):
    checkpoint = HFCheckpoint(MODEL)
    adapter = lora.Lora(tuple(lora.modules(checkpoint.config)), 4, 8) if has_adapter else None
    shapes = BatchShapes(sharding.make_mesh(2, 2), (128,))
    learner = job.loaded_learner(checkpoint, GRPOConfig(bf16=True), shapes, [], adapter)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    programs, state, (batch,) = learner.programs, learner.state, learner._batches
    published = programs.published.eval_shape(state.params, None)
    calls = {
        "published": (state.params, None),
        "gradient": (published, learner._frozen, batch, jax.random.key(0)),
        "reference": (learner._frozen or published, batch),
        "add": (state.params, state.params),
        "norm": (state.params,),
        "gather": (batch.old_logprobs,),
        "apply": (state, state.params, jnp.float32(1)),
    }
    assert calls.keys() == vars(programs).keys() - {"by_row"}
    for name, arguments in calls.items():
        lowered = getattr(programs, name).trace(*arguments).lower(lowering_platforms=("tpu",))
        assert "mosaic_gpu" not in lowered.as_text()
