import functools
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jdelta
from jdelta.models import registry, sharding, spec
from jdelta.models.decoder import Decoder
from jdelta.models.huggingface import HFCheckpoint
from tests.arrays import assert_same, changed
from tests.models.tiny import REFERENCE, SMOL, SMOL_COMMIT, TINY


def logit_error(checkpoint, reference, mesh, stacked):
    stored = np.load(REFERENCE / f"{reference}.npz")
    decoder = Decoder(checkpoint.config, checkpoint.params("float32", mesh, stacked=stacked))
    logits = np.asarray(jax.jit(Decoder.__call__)(decoder, stored["tokens"][None]))[0]
    return np.abs(logits[stored["positions"]][:, stored["ids"]] - stored["logits"]).max()


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(("stacked", "mesh"), [(False, (1, 1)), (True, (2, 2))])
def test_logits_match_transformers(name, stacked, mesh):
    assert (
        logit_error(HFCheckpoint(REFERENCE / name), name, sharding.make_mesh(*mesh), stacked) < 1e-3
    )


def test_smollm2_logits_match_transformers():
    checkpoint = HFCheckpoint(SMOL, SMOL_COMMIT)
    assert logit_error(checkpoint, "smollm2", sharding.make_mesh(), stacked=True) < 1e-3


@pytest.mark.parametrize("name", [*TINY, "mixtral", "granitemoe", "qwen3_5_moe"])
def test_the_main_jobs_layouts_are_affine(tmp_path, rng, name):
    """Stacked fp32 on one mesh, through Hugging Face names, to fused bf16 on another."""
    checkpoint = HFCheckpoint(REFERENCE / name)
    config, tensors = (
        checkpoint.config,
        spec.without_frozen(checkpoint.config, checkpoint.weights),
    )
    like = sharding.abstract_params(
        config, "bfloat16", sharding.make_mesh(tp=2, last=True), stacked=False
    )
    from_hf = functools.partial(spec.from_hf, config, stacked=False)
    subscriber = jdelta.Subscriber(tmp_path, like=like, convert=from_hf)
    params = checkpoint.params("bfloat16", sharding.make_mesh(2, 2), stacked=True)
    shardings = jax.tree.map(lambda x: x.sharding, params)
    with jdelta.Publisher(tmp_path, convert=functools.partial(spec.to_hf, config)) as publisher:
        for _ in range(2):
            assert publisher.publish(params).result().digest == jdelta.digest(tensors)
            subscriber.sync()
            assert_same(subscriber.params, from_hf(tensors))
            tensors = changed(rng, tensors)
            params = jax.device_put(spec.from_hf(config, tensors, stacked=True), shardings)
    assert subscriber.plan.affine_share == 1
    state = nnx.state(Decoder(config, subscriber.params))
    assert jdelta.digest(state) == jdelta.digest(subscriber.params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"intermediate_size": 64}, r"gate_proj.weight' is \[48, 32\].*needs \[64, 32\]"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
    ],
)
def test_what_cannot_be_loaded_is_named(tmp_path, change, message):
    folder = shutil.copytree(REFERENCE / "qwen2", tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(jdelta.UsageError, match=message):
        HFCheckpoint(folder).params("float32", sharding.make_mesh(), stacked=True)


def test_the_older_spelling_of_rope_settings():
    checkpoint = HFCheckpoint(REFERENCE / "llama3")
    old = dict(checkpoint.hf_config)
    old["rope_scaling"] = dict(old.pop("rope_parameters"))
    old["rope_theta"] = old["rope_scaling"].pop("rope_theta")
    assert registry.read_config(old) == checkpoint.config
