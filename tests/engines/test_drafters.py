"""The drafters that jdelta exports, in vLLM's own EAGLE models."""

import numpy as np
import pytest

from jdelta.drafter import files
from jdelta.drafter.eagle import EagleConfig
from jdelta.models.huggingface import HFCheckpoint
from tests.drafter.drafters import THIRD_VARIANTS, Oracle, new_drafter, random_drafter, read
from tests.engine.samplers import MODEL
from tests.models.tiny import REFERENCE, TINY

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def as_in_vllm(tensors):
    """An export's tensors, fused and under the names of vLLM's parameters."""
    found = {name.replace("midlayer", "layers.0"): x for name, x in tensors.items()}
    for fused, parts in FUSED.items():
        for first in [name for name in found if parts[0] in name]:
            stacked = [found.pop(first.replace(parts[0], part)) for part in parts]
            found[first.replace(parts[0], fused)] = np.concatenate(stacked)
    found.pop("t2d", None)
    outer = {"d2t": "draft_id_to_target_id", "lm_head.weight": "lm_head.weight"}
    return {outer.get(name, f"model.{name}"): x for name, x in found.items()}


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
@pytest.mark.parametrize("model", TINY)
def test_an_export_fills_every_parameter(tmp_path, one_rank, model, method):
    policy = HFCheckpoint(REFERENCE / model)
    design = (
        EagleConfig.eagle1(policy.config)
        if method == "eagle"
        else EagleConfig.eagle3(policy.config, 45)
    )
    files.save(new_drafter(policy, design), policy.hf_config, tmp_path, "vllm")
    (loaded,) = one_rank.load_drafter(REFERENCE / model, tmp_path, method)
    expected = as_in_vllm(read(tmp_path)[1])
    assert loaded.keys() - expected.keys() == {"model.embed_tokens.weight"}  # It is the policy's.
    for name, value in expected.items():
        np.testing.assert_array_equal(loaded[name][: len(value)], np.float32(value), name)


@pytest.mark.parametrize("variant", [None, *THIRD_VARIANTS])
def test_vllm_drafts_what_jdelta_trained(tmp_path, one_rank, variant):
    """`tests/drafter` holds jdelta's own drafts to the same oracle."""
    files.save(random_drafter(variant), HFCheckpoint(MODEL).hf_config, tmp_path, "vllm")
    config, tensors = read(tmp_path)
    oracle = Oracle(config, {name: np.float64(x) for name, x in tensors.items()})
    rng = np.random.default_rng(0)
    states = rng.standard_normal((7, 32 if variant is None else 96), np.float32)
    tokens = rng.integers(0, 96, 7)
    one_rank.load_drafter(MODEL, tmp_path, "eagle" if variant is None else "eagle3")
    embeddings = np.float32(oracle.policy["model.embed_tokens.weight"])
    (output,) = one_rank.draft(embeddings, states, tokens)
    logits = oracle.policy["lm_head.weight"] @ output if variant is None else output
    np.testing.assert_allclose(logits[::2], oracle.logits(states, tokens), atol=2e-3)
