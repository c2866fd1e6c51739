"""The families with experts, windows or Gated DeltaNet, against Transformers."""

import json
import shutil

import jax
import numpy as np
import pytest

import jdelta
from jdelta.drafter import files
from jdelta.interop import hf
from jdelta.models import Experts, LayerKind, llama_config, load, register, registry, sharding, spec
from jdelta.models.attention import attend_causally
from jdelta.models.decoder import Decoder, Routing
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import Sampler
from tests.arrays import assert_same
from tests.models.tiny import FAMILIES, REFERENCE


def config_of(name, **changes):
    config = hf.read_json(REFERENCE / name / "config.json")
    config.get("text_config", config).update(changes)
    return config


@pytest.mark.parametrize("name", FAMILIES)
def test_log_probabilities_and_gradients_match_transformers(name):
    stored = dict(np.load(REFERENCE / f"{name}.npz"))
    model = load(REFERENCE / name, mesh=(1, 1) if name.endswith("text") else (2, 2))

    def total(model):
        logprobs = model.logprobs(stored["tokens"])
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(total, has_aux=True))(model)
    np.testing.assert_allclose(logprobs, stored["logprobs"], atol=2e-4)
    theirs = spec.from_hf(spec.as_stored(model.config, stored), stored, stacked=True)
    expected = spec.to_hf(model.config, theirs)
    for tensor, gradient in jax.jit(type(model).to_hf)(gradients).items():
        tolerance = 1e-3 * np.abs(expected[tensor]).max() + 1e-4
        np.testing.assert_allclose(gradient, expected[tensor], atol=tolerance, err_msg=tensor)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_sampler_scores_as_transformers_does(name):
    stored = np.load(REFERENCE / f"{name}.npz")
    mesh = (1, 2) if name in ("qwen3_5_moe", "gemma3", "qwen3_moe") else (1, 1)
    sampler = Sampler.from_pretrained(REFERENCE / name, dtype="float32", mesh=mesh)
    tokens = stored["tokens"].tolist()
    scores = sampler.score([x[:1] for x in tokens], [x[1:] for x in tokens])
    np.testing.assert_allclose(scores, stored["logprobs"], atol=2e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_multi_token_head_computes_what_vllms_does(name):
    checkpoint, stored = HFCheckpoint(REFERENCE / name), np.load(REFERENCE / f"{name}.npz")
    mesh, tokens = sharding.make_mesh(), stored["tokens"][:1, :20]
    sampler = Sampler.from_pretrained(REFERENCE / name, dtype="float32")
    [sample] = sampler.generate([tokens[0, :-1].tolist()], max_new_tokens=1, hidden_states=True)
    embeddings = Decoder(
        checkpoint.config, checkpoint.params("float32", mesh, stacked=True)
    ).embeddings(tokens[:, 1:])
    head = files.own_head(checkpoint).placed(mesh, "float32")
    run = jax.jit(lambda *inputs: head(*inputs, attend_causally)[0])
    outputs = run(embeddings, sample.hidden_states[None], np.arange(19)[None])
    np.testing.assert_allclose(outputs[0], stored["mtp"], atol=2e-4)


def test_a_model_with_no_multi_token_head_says_so():
    with pytest.raises(jdelta.UsageError, match="no multi-token head"):
        Sampler.from_pretrained(REFERENCE / "qwen3_5_moe_text", drafter="mtp")


def test_replayed_experts_take_the_place_of_the_routers():
    checkpoint = HFCheckpoint(REFERENCE / "granitemoe")
    decoder = Decoder(
        checkpoint.config, checkpoint.params("float32", sharding.make_mesh(), stacked=False)
    )
    tokens = np.arange(8)[None]

    @jax.jit
    def run(routes):
        decoded = decoder.decode(tokens, tokens, [attend_causally] * 2, Routing(routes))
        return decoded.states[-1][0], decoded.routes

    own, routes = run(np.full((1, 8, 2, 3), -1))
    np.testing.assert_allclose(run(routes[..., ::-1])[0], own, atol=1e-5)
    other, _ = run(routes.at[0, 5, 1].set((routes[0, 5, 1] + 1) % 4))
    assert (np.abs(other - own).max(1) > 1e-4).tolist() == [i == 5 for i in range(8)]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "relu"),
        ("gemma3_text", "layer_types", ["chunked_attention"] * 7),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2}),
        ("mistral", "layer_types", ["sliding_attention", "full_attention"]),
        ("gemma3_text", "query_pre_attn_scalar", 0),
        ("mistral", "attention_bias", True),
        ("mistral", "sliding_window", "5"),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mixtral", "output_router_logits", True),
        ("mixtral", "num_experts_per_tok", 4),
        ("granitemoe", "shared_intermediate_size", 8),
        ("qwen3_moe", "hidden_act", "gelu"),
        ("qwen3_moe", "decoder_sparse_step", -1),
        ("qwen3_moe", "n_group", 2),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "layer_types", ["linear_attention"] * 4),
        ("qwen3_5", "linear_num_value_heads", 3),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("qwen3_5_moe", "mtp_use_dedicated_embeddings", True),
        ("qwen3_5_moe", "quantization_config", {"quant_method": "fp8"}),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(name, key, value):
    with pytest.raises(jdelta.UsageError, match=key):
        registry.read_config(config_of(name, **{key: value}))


@pytest.mark.usefixtures("own_registry")
def test_a_family_of_existing_layers_needs_only_its_config():
    def read_config(hf):
        kind = LayerKind(
            hf["sliding_window"],
            experts=Experts(hf["num_local_experts"], hf["num_experts_per_tok"], 24),
        )
        return llama_config(hf, layer_kinds=(kind,))

    register("own", read_config)
    own, mixtral = (
        registry.read_config(config_of("mixtral", model_type=x)) for x in ("own", "mixtral")
    )
    assert spec.as_stored(mixtral, spec.hf_shapes(own)) == own
    register("own", lambda hf: llama_config(hf, layer_kinds=LayerKind()), strict=False)
    with pytest.raises(jdelta.UsageError, match="sliding_window"):
        registry.read_config(config_of("mixtral", model_type="own"))
    with pytest.raises(jdelta.UsageError, match="no tuple of LayerKind"):
        registry.read_config(config_of("mixtral", model_type="own", sliding_window=None))


def test_the_older_spelling_of_gemmas_settings():
    old = config_of(
        "gemma3_text", sliding_window_pattern=3, rope_theta=1e4, rope_local_base_freq=300.0
    )
    old["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    del old["rope_parameters"], old["layer_types"]
    assert registry.read_config(old) == registry.read_config(config_of("gemma3_text"))


def test_a_text_model_that_kept_its_multimodal_names(tmp_path):
    folder = shutil.copytree(REFERENCE / "qwen3_5", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config_of("qwen3_5")["text_config"]))
    assert_same(
        *(
            HFCheckpoint(x).params("float32", sharding.make_mesh(), stacked=True)
            for x in (folder, REFERENCE / "qwen3_5")
        )
    )
