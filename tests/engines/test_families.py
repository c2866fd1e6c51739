"""What a run of a multimodal model saves and publishes, in Transformers and in vLLM."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from tests.engines.weights import SIZES

# JAX starts threads, so it trains in a process of its own.
TRAIN = """
import json, sys
from jdelta.rl import GRPOConfig, GRPOTrainer, Sampler
settings = dict(max_steps=1, learning_rate=1e-2, max_completion_length=4, save_steps=0)
args = GRPOConfig(output_dir=sys.argv[2], in_process=True, **settings)
reward = lambda completion_ids: [ids[0] for ids in completion_ids]
GRPOTrainer(sys.argv[1], reward, args, [{"prompt": [5, 6]}]).train()
sampler = Sampler.from_pretrained(sys.argv[2] + "/model", dtype="float32")
print(json.dumps(sampler.score([5], [6, 7, 8])))
"""
TEXT = SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 1,
    "out_hidden_size": 128,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns a folder with the first model and a run of it, and jdelta's scores after that."""
    folder = tmp_path_factory.mktemp("qwen3_5")
    text = {key: value for key, value in TEXT.items() if key != "intermediate_size"}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=VISION)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "first")
    output = subprocess.check_output(
        [sys.executable, "-c", TRAIN, folder / "first", folder / "run"]
    )
    return folder, json.loads(output)


@pytest.mark.parametrize("kind", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
def test_transformers_loads_the_saved_model_whole(run, kind):
    folder, [scores] = run
    load = getattr(transformers, kind).from_pretrained
    model, report = load(folder / "run" / "model", dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    logprobs = model(torch.tensor([[5, 6, 7]])).logits[0].log_softmax(-1).detach().numpy()
    np.testing.assert_allclose(logprobs[range(3), [6, 7, 8]], scores, atol=1e-3)


def test_vllm_on_the_first_model_follows_the_run_to_the_saved_one(run, one_rank):
    folder, _ = run
    one_rank.start(folder / "first", language_model_only=True)
    assert one_rank.differences(folder / "run" / "model") != [[]]
    one_rank.init(url=str(folder / "run" / "stream"), prefetch=False)
    one_rank.update(version=1)
    assert one_rank.differences(folder / "run" / "model") == [[]]
