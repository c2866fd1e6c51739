"""Every tensor and file of a model's folder is used, carried along, or named."""

import http.server
import json
import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import jdelta
from jdelta.interop import checkout, hf, publish, tensor_files
from jdelta.layout import trees
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import Sampler
from tests.models.tiny import REFERENCE, SMOL, SMOL_COMMIT
from tests.servers import serve

WEIGHT = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(REFERENCE / "qwen3", tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    arrays = dict(hf.read(folder)) | changes
    tensors = [trees.describe(*item) for item in arrays.items()]
    tensor_files.write(folder / "model.safetensors", tensors, arrays.values(), {})


def quantize(folder, dtype=ml_dtypes.float8_e4m3fn, scale=f"{WEIGHT}_scale"):
    weight = hf.read(folder)[WEIGHT].astype(np.float32)
    edit_weights(folder, {WEIGHT: (100 * weight).astype(dtype), scale: np.float32([0.01001])})


def load(folder, **options):
    return Sampler.from_pretrained(folder, dtype="float32", **options)


def put(folder, url, **options):
    return list(publish.from_path(folder, url, **options))


def logprobs(sampler):
    return sampler.generate([[5, 6]], max_new_tokens=2, temperature=0)[0].logprobs


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json"])
def test_settings_of_quantisation_are_refused_by_name_and_carried_along(model, tmp_path, name):
    quantize(model)
    (model / name).write_text('{"quant_algo": "FP8"}')
    with pytest.raises(jdelta.UsageError, match=f"quantised.*{name}"):
        load(model)
    put(model, tmp_path / "stream")
    checkout.to_folder(tmp_path / "stream", out := tmp_path / "out")
    assert (out / name).read_text() == '{"quant_algo": "FP8"}'
    assert jdelta.digest(dict(hf.read(out))) == jdelta.digest(dict(hf.read(model)))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (ml_dtypes.float8_e4m3fn, f"{WEIGHT}_scale"),
        (ml_dtypes.float8_e4m3fn, f"{WEIGHT}_scale_inv"),
        (np.int8, WEIGHT.replace("weight", "SCB")),
        (np.uint8, f"{WEIGHT}.absmax"),
        (np.int32, WEIGHT.replace("weight", "scales")),
    ],
)
def test_scaled_weights_are_never_cast_or_sampled(model, tmp_path, dtype, scale):
    quantize(model, dtype, scale)
    put(model, tmp_path / "stream")
    attempts = [
        lambda: load(model),
        lambda: put(model, tmp_path / "cast", dtype="bfloat16"),
        lambda: load(REFERENCE / "qwen3", stream=tmp_path / "stream").sync(),
        lambda: load(REFERENCE / "qwen3").set_params(dict(hf.read(model))),
    ]
    for attempt in attempts:
        with pytest.raises(jdelta.UsageError, match=f"quantised.*{scale}"):
            attempt()


def test_a_head_of_its_own_is_used_whatever_the_config_says(model, caplog):
    embeddings = hf.read(model)["model.embed_tokens.weight"]
    edit_weights(model, {"lm_head.weight": embeddings})
    edit_config(model, tie_word_embeddings=True)
    tied = logprobs(load(model))
    assert not caplog.messages
    edit_weights(model, {"lm_head.weight": np.roll(embeddings, 1, axis=1)})
    found = logprobs(load(model))
    assert "has its own lm_head.weight" in caplog.text
    edit_config(model, tie_word_embeddings=False)
    assert found == logprobs(load(model)) != tied


def test_tensors_that_the_config_has_no_use_for_are_named(model, caplog):
    edit_weights(
        model, {"model.layers.9.mlp.down_proj.weight": np.ones(2), "score.bias": np.ones(1)}
    )
    load(model)
    assert "'model.layers.9.mlp.down_proj.weight', 'score.bias'" in caplog.text


@pytest.mark.parametrize("using", [lambda m: load(m), lambda m: put(m, m.with_name("stream"))])
@pytest.mark.parametrize(
    "name",
    [
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "model-00001-of-00002.safetensors",
        "modeling_custom.py",
        "model.eqx",
        "templates/tools.jinja",
    ],
)
def test_other_weights_and_settings_are_named_once(model, caplog, using, name):
    (model / name).parent.mkdir(exist_ok=True)
    for path in (name, "README.md", "LICENSE", "trainer_state.json"):
        (model / path).touch()
    using(model)
    (message,) = caplog.messages
    assert name.partition("/")[0] in message
    assert not any(other in message for other in ("README", "LICENSE", "trainer_state"))


@pytest.mark.parametrize(
    ("name", "message"), [("adapter_config.json", "only an adapter"), ("pytorch_model.bin", "bin")]
)
def test_a_folder_with_no_model_says_what_it_has(tmp_path, name, message):
    (tmp_path / name).touch()
    for attempt in (lambda: load(tmp_path), lambda: put(tmp_path, tmp_path / "stream")):
        with pytest.raises(jdelta.UsageError, match=message):
            attempt()


def test_a_link_to_nothing_is_refused(model):
    (model / "generation_config.json").unlink()
    (model / "generation_config.json").symlink_to("../blobs/0123")
    with pytest.raises(jdelta.UsageError, match=r"generation_config\.json is a link to nothing"):
        load(model)


def test_new_shards_beside_an_old_file(tmp_path, caplog):
    model = shutil.copytree(REFERENCE / "llama3", tmp_path / "model")
    safetensors.numpy.save_file(dict(hf.read(model)), model / "model.safetensors")
    for attempt in (lambda: load(model), lambda: put(model, tmp_path / "stream")):
        with pytest.raises(jdelta.UsageError, match="two sets of weights"):
            attempt()
    for shard in model.glob("model-*"):  # As Transformers leaves it, after saving in one file.
        shard.unlink()
    load(model)
    assert "model.safetensors.index.json" in caplog.text


def test_a_trl_checkout_names_the_files_that_it_cannot_hold(model, tmp_path, caplog):
    put(model, tmp_path / "stream", dtype="bfloat16")
    checkout.to_folder(tmp_path / "stream", tmp_path / "out", "trl")
    assert "'config.json'" in caplog.text


@pytest.mark.parametrize(
    ("length", "rope"),
    [
        (16, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        (64, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        (16, {"type": "yarn", "factor": 4.0}),
        (16, {"rope_type": "linear", "factor": 4.0}),
    ],
)
def test_rope_scaling_lengthens_the_context(model, length, rope):
    edit_config(model, max_position_embeddings=length, rope_scaling=rope)
    (completion,) = load(model).generate([[5] * 60], max_new_tokens=9, eos_token_ids=[])
    assert len(completion.token_ids) == 4


@pytest.mark.parametrize(
    "setting",
    [
        {"partial_rotary_factor": 0.5},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"compression_config": {"format": "pack-quantized"}},
    ],
)
def test_settings_that_would_change_the_result_are_refused(model, setting):
    edit_config(model, **setting)
    with pytest.raises(jdelta.UsageError, match=next(iter(setting))):
        load(model)


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(tmp_path):
    smol = HFCheckpoint(SMOL, SMOL_COMMIT).folder
    shutil.copytree(REFERENCE / "llama3", tmp_path, dirs_exist_ok=True)
    shutil.copy(smol / "tokenizer.json", tmp_path)
    config = json.loads((smol / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = "LlamaTokenizerFast"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text, tokenizer = "What is  17 + 25?\n", HFCheckpoint(tmp_path).tokenizer
    ids = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids
    assert (tokenizer(text)["input_ids"], tokenizer.decode(ids)) == (ids, text)


def test_a_gated_model_gets_the_hubs_advice_and_a_revision_is_asked_for(tmp_path):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Access is restricted. Please log in.")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    command = [
        sys.executable,
        "-m",
        "jdelta",
        "generate",
        "hi",
        "--model",
        "a/b",
        "--revision",
        "v2",
    ]
    env = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
    with serve(Hub) as port:
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
        said = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert "Please log in" in said
    assert any("v2" in path.split("/") for path in asked)
