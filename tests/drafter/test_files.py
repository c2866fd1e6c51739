import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.drafter import files
from jdelta.drafter.eagle import EagleConfig
from jdelta.models.huggingface import HFCheckpoint
from tests.arrays import assert_same
from tests.drafter.drafters import new_drafter, random_drafter, read, stored
from tests.engine.samplers import decoder
from tests.models.tiny import REFERENCE

GOLDEN = pathlib.Path(__file__).parent / "golden" / "v1"
PROJECTIONS = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]


@pytest.mark.parametrize(
    ("model", "family"),
    [("llama3", "Llama"), ("llama-biased", "Llama"), ("qwen2", "Qwen2"), ("qwen3", "Llama")],
)
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_export_has_the_engines_layout_and_loads_again(tmp_path, model, family, engine):
    policy = HFCheckpoint(REFERENCE / model)
    drafter = new_drafter(policy, EagleConfig.eagle1(policy.config))
    files.save(drafter, policy.hf_config, tmp_path / "out", engine)
    config, tensors = read(tmp_path / "out")
    name = "LlamaForCausalLM" if engine == "vllm" else f"{family}ForCausalLMEagle"
    assert (config["architectures"], config["num_hidden_layers"]) == ([name], 1)
    assert config["model_type"] == name[:5].lower()
    assert config.get("qkv_bias", False) == ((model, engine) == ("qwen2", "vllm"))
    biased = {"qwen2": PROJECTIONS[:3], "llama-biased": PROJECTIONS}.get(model, [])
    assert tensors.keys() == {
        "fc.weight",
        *(f"layers.0.{x}.weight" for x in [*PROJECTIONS, "post_attention_layernorm"]),
        *(f"layers.0.{x}.bias" for x in biased),
        *["fc.bias"] * (engine == "sglang"),
    }

    loaded, _ = files.load(tmp_path / "out", policy.config)
    assert (loaded.config, loaded.vocab.tolist()) == (drafter.config, list(range(5, 50)))
    assert_same(loaded.params["layer"]["qkv"], drafter.params["layer"]["qkv"].astype("bfloat16"))
    (tmp_path / "out/jdelta.json").unlink()
    assert len(files.load(tmp_path / "out")[0].vocab) == 96


@pytest.mark.parametrize("model", ["llama3", "llama-biased", "qwen2", "qwen3"])
def test_an_eagle3_export(tmp_path, model):
    policy = HFCheckpoint(REFERENCE / model)
    drafter = new_drafter(policy, EagleConfig.eagle3(policy.config, 45))
    files.save(drafter, policy.hf_config, tmp_path, "vllm")
    config, tensors = read(tmp_path)
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert (config["model_type"], config["draft_vocab_size"]) == ("llama", 45)
    assert config["tie_word_embeddings"] is False
    norms = ["hidden_norm", "input_layernorm", "post_attention_layernorm"]
    modules = ["fc", "norm", "lm_head", *(f"midlayer.{x}" for x in [*PROJECTIONS, *norms])]
    modules += [f"fc_norm.{i}" for i in range(3)]
    assert tensors.keys() == {"d2t", "t2d", *(f"{x}.weight" for x in modules)}
    assert (tensors["d2t"].dtype, set(tensors["d2t"])) == (np.int64, {5})
    assert tensors["t2d"].nonzero()[0].tolist() == list(range(5, 50))
    loaded, _ = files.load(tmp_path, policy.config)
    assert (loaded.config, loaded.vocab.tolist()) == (drafter.config, list(range(5, 50)))


def rewritten(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "jdelta.json").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize("variant", [None, {}], ids=["eagle", "eagle3"])
def test_tlts_names_and_copies_of_the_policys_tables(tmp_path, caplog, variant):
    drafter = random_drafter(variant)
    config, tensors = stored(drafter, tmp_path)
    table = np.zeros((96, 32), np.float32)
    renamed = {"lm_head.weight": table, "model.embed_tokens.weight": table} | {
        "model." * ("lm_head" not in name) + name.replace("midlayer", "layers.0"): x
        for name, x in tensors.items()
    }
    with caplog.at_level("INFO", "jdelta"):
        loaded, _ = files.load(rewritten(tmp_path, config, renamed))
    assert jdelta.digest(loaded.params) == jdelta.digest(drafter.params)
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert "model.embed_tokens.weight" in caplog.text


def test_configs_of_other_libraries(tmp_path):
    config, tensors = stored(random_drafter({"fc_norm": False}), tmp_path)
    layer = {k: x for k, x in config.items() if "norm_" not in k or k == "rms_norm_eps"}
    key, policy = "eagle_aux_hidden_state_layer_ids", decoder().config

    def design(config):
        found = files.load(rewritten(tmp_path, config, tensors), policy)[0].config
        assert EagleConfig.from_hf(found.to_hf(config)) == found
        return found

    assert design(layer | {"eagle_config": {key: [-1, 0, 0]}}).layers == (0, 1, 1)
    del layer["architectures"], layer["draft_vocab_size"]
    outer = {"speculators_model_type": "eagle3", "draft_vocab_size": 48, key: [0, 0, 1]}
    found = design(outer | {"transformer_layer_config": layer})
    assert (found.layers, found.norm_before_residual, found.norm_output) == ((0, 0, 1), True, False)
    with pytest.raises(jdelta.UsageError, match=r"layers \[0, 1, 2\].*has layers 0 to 1"):
        design(config | {key: [0, 1, 2]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d2t": None}, "has no d2t"),
        ({"d2t": np.full(48, 49)}, "offsets to token ids below 96"),
        ({"norm.weight": None}, "'norm.weight' is missing"),
        ({"model.norm.weight": np.ones(32, "f4")}, "has both"),
    ],
)
def test_a_broken_eagle3_folder(tmp_path, change, message):
    config, tensors = stored(random_drafter({}), tmp_path)
    kept = {name: x for name, x in (tensors | change).items() if x is not None}
    with pytest.raises(jdelta.UsageError, match=message):
        files.load(rewritten(tmp_path, config, kept))


@pytest.mark.parametrize(
    "change",
    [
        {"draft_vocab_size": "48"},
        {"num_attention_heads": 0},
        {"eagle_config": "x"},
        {"norm_output": "false"},
    ],
    ids=str,
)
def test_a_setting_of_the_wrong_kind_is_named(tmp_path, change):
    config, tensors = stored(random_drafter({}), tmp_path)
    with pytest.raises(jdelta.UsageError, match=f"in the drafter .* has {next(iter(change))}="):
        files.load(rewritten(tmp_path, config | change, tensors))


def test_a_folder_with_only_a_pickle_says_how_to_convert_it(tmp_path):
    shutil.copy(GOLDEN / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(jdelta.UsageError, match=r"only 'pytorch_model.bin'; convert.*torch.load"):
        files.load(tmp_path)


def test_the_golden_eagle3_drafter_opens():
    drafter, _ = files.load(GOLDEN.with_name("v2"), decoder().config)
    assert jdelta.digest([drafter.params, drafter.vocab]) == "2e13b28fd2f0f8b1b929d7e685ae3744"


def test_the_golden_drafter_opens():
    drafter, _ = files.load(GOLDEN, HFCheckpoint(REFERENCE / "qwen2").config)
    assert jdelta.digest([drafter.params, drafter.vocab]) == "052b227132953d4c78f21034e6d59d0a"


def test_errors(tmp_path):
    with pytest.raises(jdelta.UsageError, match="not an EAGLE drafter"):
        files.load(REFERENCE / "qwen2")
    with pytest.raises(jdelta.UsageError, match="already exists"):
        files.save(*files.load(GOLDEN), GOLDEN)
    folder = shutil.copytree(GOLDEN, tmp_path / "drafter")
    for ours, message in [
        ({"format": 3}, "upgrade jdelta"),
        ({"format": 1, "vocab": [96]}, "below 96"),
    ]:
        (folder / "jdelta.json").write_text(json.dumps(ours))
        with pytest.raises(jdelta.FormatError, match=message):
            files.load(folder)
