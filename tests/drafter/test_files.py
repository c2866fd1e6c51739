import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.drafter import eagle, files
from jdelta.models.checkpoint import Checkpoint
from tests.arrays import assert_same
from tests.models.tiny import REFERENCE

GOLDEN = pathlib.Path(__file__).parent / "golden" / "v1"
PROJECTIONS = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]


@pytest.mark.parametrize(
    ("model", "family"), [("llama3", "Llama"), ("qwen2", "Qwen2"), ("qwen3", "Llama")]
)
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_export_has_the_engines_layout_and_loads_again(tmp_path, model, family, engine):
    policy = Checkpoint(REFERENCE / model)
    drafter = eagle.initial(policy.config, np.arange(5, 50))
    files.save(drafter, policy.hf_config, tmp_path / "out", engine)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["architectures"], config["num_hidden_layers"]) == (
        [f"{family}ForCausalLMEagle"],
        1,
    )
    expected = {
        "fc.weight",
        *(f"layers.0.{x}.weight" for x in [*PROJECTIONS, "post_attention_layernorm"]),
    }
    expected |= {f"layers.0.{x}.bias" for x in PROJECTIONS[:3] if model == "qwen2"}
    expected |= {"fc.bias"} if engine == "sglang" else set()
    assert safetensors.numpy.load_file(tmp_path / "out/model.safetensors").keys() == expected

    loaded, _ = files.load(tmp_path / "out", policy.config)
    assert (loaded.config, loaded.vocab.tolist()) == (drafter.config, list(range(5, 50)))
    assert_same(loaded.params["layer"]["qkv"], drafter.params["layer"]["qkv"].astype("bfloat16"))
    (tmp_path / "out/jdelta.json").unlink()
    assert len(files.load(tmp_path / "out")[0].vocab) == 96


def test_the_golden_drafter_opens():
    drafter, _ = files.load(GOLDEN, Checkpoint(REFERENCE / "qwen2").config)
    assert jdelta.digest([drafter.params, drafter.vocab]) == "052b227132953d4c78f21034e6d59d0a"


def test_errors(tmp_path):
    with pytest.raises(jdelta.UsageError, match="not an EAGLE drafter"):
        files.load(REFERENCE / "qwen2")
    with pytest.raises(jdelta.UsageError, match="already exists"):
        files.save(*files.load(GOLDEN), GOLDEN)
    folder = shutil.copytree(GOLDEN, tmp_path / "drafter")
    for ours, message in [
        ({"format": 2}, "upgrade jdelta"),
        ({"format": 1, "vocab": [96]}, "below 96"),
    ]:
        (folder / "jdelta.json").write_text(json.dumps(ours))
        with pytest.raises(jdelta.FormatError, match=message):
            files.load(folder)
