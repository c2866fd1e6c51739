"""Families from outside the package."""

import contextlib
import dataclasses
import json
import pickle
import runpy
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.drafter import eagle, files, online
from jdelta.drafter.eagle import EagleConfig
from jdelta.interop import hf
from jdelta.models import Layer, WeightSpec, llama_config, load, lora, register, registry
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import LoraConfig, Sampler
from tests.drafter.drafters import new_drafter
from tests.engine.samplers import with_tokenizer
from tests.models.conftest import EXAMPLE
from tests.models.tiny import REFERENCE, TINY
from tests.rl import runs
from tests.rl.conftest import one_batch_size, worker_thread  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_registry")

GRANITE = REFERENCE / "granite"
LLAMA = hf.read_json(REFERENCE / "llama-biased" / "config.json")
OWN = LLAMA | {"model_type": "own"}
NAMES = {
    "model.embed_tokens": "wte",
    "model.layers": "h",
    "model.norm": "ln_f",
    "lm_head": "output",
    "self_attn.o_proj": "attn.proj",
    "mlp.down_proj": "mlp.proj",
}


class OwnLayer(Layer):
    """Has Gemma's norm, and a gain on the MLP's input."""

    @classmethod
    def weights(cls, config):
        return super().weights(config) | {"gain": WeightSpec({"mlp.gain": config.hidden_size})}

    @staticmethod
    def normalize(x, scale, eps):
        return Layer.normalize(x, 1 + scale, eps)

    def mlp(self, x):
        return super().mlp(x * self.gain[...][None, None])


def test_own_names_norms_and_weights_give_the_logits_of_an_equal_llama(tmp_path):
    tensors = {f"h.{i}.mlp.gain": np.full(32, 2, np.float32) for i in range(2)}
    for name, x in hf.read(REFERENCE / "llama-biased").items():
        x = np.float32(x) / (2 if "post_attention" in name else 1) - ("norm" in name)
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        tensors[name] = np.float32(x)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(OWN))
    register("own", llama_config, layer=OwnLayer, names=NAMES)
    model, stored = load(tmp_path), np.load(REFERENCE / "llama-biased.npz")
    np.testing.assert_allclose(
        model(stored["tokens"][None, :4])[0], stored["logits"][:4], atol=1e-3
    )
    assert jdelta.digest(model.to_hf()) == jdelta.digest(tensors)
    assert pickle.loads(pickle.dumps(model.config)) == model.config

    adapter = lora.parse_peft({"target_modules": ["proj"]}, model.config, "it")
    assert "base_model.model.h.1.attn.proj.lora_A.weight" in lora.peft_shapes(model.config, adapter)
    with pytest.raises(jdelta.UsageError, match=r"must also target \['mlp.proj'\]"):
        lora.parse_peft({"target_modules": ["attn.proj"]}, model.config, "it")


@pytest.mark.usefixtures("one_batch_size")
def test_the_example_samples(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(GRANITE, with_tokenizer(tmp_path / "model"), dirs_exist_ok=True)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert int(capsys.readouterr().out.split()[0]) > 0


@pytest.mark.slow
@pytest.mark.usefixtures("granite", "one_batch_size", "worker_thread")
def test_granite_trains_with_lora(tmp_path):
    adapter = LoraConfig(target_modules="all-linear")
    with jax.numpy_dtype_promotion("standard"):
        [step] = runs.train(tmp_path, model=GRANITE, max_steps=1, peft_config=adapter)
    assert step["sampling/sampling_logp_difference/mean"] < 1e-4
    trained, base = (load(path).to_hf() for path in (tmp_path / "model", GRANITE))
    assert jdelta.digest(trained) != jdelta.digest(base)


@pytest.mark.usefixtures("granite", "one_batch_size")
def test_granite_samples_its_own_distribution_with_a_drafter(tmp_path):
    checkpoint = HFCheckpoint(GRANITE)
    drafter = new_drafter(checkpoint, EagleConfig.eagle1(checkpoint.config))
    files.save(drafter, checkpoint.hf_config, tmp_path)
    saved = hf.read_json(tmp_path / "config.json")
    assert (saved["model_type"], saved["logit_scale"]) == ("llama", 0.4)
    assert "residual_multiplier" not in saved
    sampler = Sampler.from_pretrained(GRANITE, dtype="float32", drafter=tmp_path)
    stored = np.load(REFERENCE / "granite.npz")
    prompt = stored["tokens"][0].tolist()
    [sample] = sampler.generate([prompt], max_new_tokens=6, seed=0, eos_token_ids=[])
    first = jax.nn.log_softmax(stored["logits"][-1])[sample.token_ids[0]]
    np.testing.assert_allclose(sample.logprobs[0], first, atol=1e-3)
    expected = load(GRANITE).logprobs([prompt + sample.token_ids])[0, -6:]
    np.testing.assert_allclose(sample.logprobs, expected, atol=1e-3)


@pytest.mark.usefixtures("granite")
def test_the_drafters_process_gets_a_config_without_the_familys_code(tmp_path, monkeypatch):
    checkpoint = HFCheckpoint(GRANITE)
    drafter = new_drafter(checkpoint, EagleConfig.eagle1(checkpoint.config))
    online.publish_drafter(str(tmp_path), drafter)
    sent = []
    monkeypatch.setattr(online, "_START", "")
    monkeypatch.setattr(online.BackgroundTrainer, "_send", lambda _, config: sent.append(config))
    config = online.OnlineConfig(str(tmp_path), 9, drafter.config, checkpoint.config, np.dtype("f"))
    trainer = online.BackgroundTrainer(config)
    with contextlib.closing(trainer), trainer._process.stdin:
        trainer._listener.join()
    assert pickle.loads(pickle.dumps(sent[0])).policy.logit_scale == 0.4


@pytest.mark.parametrize("name", TINY)
def test_a_drafters_config_keeps_the_shape_of_any_family(name):
    """The references have each kind of RoPE and of bias."""
    policy = dataclasses.replace(HFCheckpoint(REFERENCE / name).config, logit_scale=0.5)
    own = dataclasses.replace(policy, layer_class=OwnLayer, embedding_scale=3.0)
    for config in (EagleConfig.eagle1(own), EagleConfig.eagle3(own, eagle.default_vocab(own))):
        assert EagleConfig.from_hf(config.to_hf({"model_type": "own", "hidden_act": "x"})) == config


def test_keys_are_refused_unless_the_family_accepts_them():
    register("own", llama_config, accepts={"hidden_act": ["gelu"], "alibi": [False]})
    gelu = OWN | {"hidden_act": "gelu"}
    assert registry.read_config(gelu | {"alibi": False}) == registry.read_config(LLAMA)
    for key, value in {"hidden_act": "silu", "alibi": True, "sliding_window": 8}.items():
        with pytest.raises(jdelta.UsageError, match=f"has {key}={value!r}, which is not supported"):
            registry.read_config(gelu | {key: value})


def test_a_family_is_replaced_by_a_rerun_but_a_built_in_one_never(caplog):
    with pytest.raises(jdelta.UsageError, match=r"llama, .*qwen3, .*and jdelta.models.register"):
        registry.read_config(OWN)
    register("own", llama_config)
    before = registry.read_config(OWN)
    register("own", llama_config, layer=OwnLayer)
    assert registry.read_config(OWN) != before  # Or `jit` would reuse the old layer's programs.
    assert not caplog.messages
    with pytest.raises(jdelta.UsageError, match="'qwen3' is built in"):
        register("qwen3", llama_config)
    assert [registry.is_installed(name) for name in ("qwen3", "own", "none")] == [
        True,
        False,
        False,
    ]


def test_an_installed_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "own_plugin.py").write_text(
        "from jdelta.models import llama_config, register\nregister('own', llama_config)"
    )
    (info := tmp_path / "own_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own-plugin\nVersion: 1")
    (info / "entry_points.txt").write_text(
        "[jdelta.models]\nown = own_plugin\nsilent = json\nbroken = own_plugin:absent"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.read_config(OWN) == registry.read_config(LLAMA)
    assert registry.is_installed("own")
    register("own", llama_config, layer=OwnLayer)  # Workers would still find the package's.
    assert not registry.is_installed("own")
    for name, message in (("silent", "did not call"), ("broken", "failed: AttributeError")):
        with pytest.raises(jdelta.UsageError, match=f"entry point {name} = .* {message}"):
            registry.read_config(OWN | {"model_type": name})


class Misnamed(Layer):
    def forward(self, x):
        return x


class Shadowing(Layer):
    @classmethod
    def weights(cls, config):
        return {"mlp": WeightSpec({"gain": 1})}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_type": None}, "must be a name"),
        ({"read_config": {}}, "must be a function"),
        ({"read_config": dict}, "must return a ModelConfig"),
        ({"read_config": lambda hf: hf["gain"]}, "config.json lacks 'gain'"),
        ({"read_config": lambda hf: llama_config(hf, gain=2)}, "takes no 'gain'"),
        ({"read_config": lambda hf: llama_config(hf, logit_scale=0)}, "not above zero"),
        ({"read_config": lambda hf: llama_config(hf, options={"a": []})}, "not hashable"),
        ({"read_config": lambda hf: llama_config(hf).option("gain")}, "no option 'gain'"),
        ({"read_config": lambda hf: llama_config(hf, options={"a": 1})}, "give layer="),
        ({"read_config": Shadowing}, "must be a function"),
        ({"layer": dict}, "must be a subclass"),
        ({"layer": Misnamed}, "overrides none of __call__, weights, attention, mlp, "),
        ({"layer": Shadowing}, "'mlp', which is a name that Layer uses"),
        ({"names": ["wte"]}, "must map module names"),
        ({"names": {"o_proj": "out"}}, "renames 'o_proj', which is no module"),
        ({"accepts": {"hidden_act": "gelu"}}, "lists of values"),
    ],
)
def test_mistakes_in_a_definition_are_named(arguments, message):
    def attempt():
        register(**{"model_type": "own", "read_config": llama_config} | arguments)
        registry.read_config(OWN)

    with pytest.raises(jdelta.UsageError, match=message):
        attempt()
