"""The publisher's fp8 against the function by which vLLM requantises weights for DeepGEMM.

Run as a module, this file applies that function to a checkout, since tests never import vLLM.
"""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import safetensors.torch
import torch

import jdelta
from jdelta.interop import checkout
from tests import fp8

NAME = "model.layers.0.mlp.up_proj.weight"
SCALES = f"{NAME}_scale_inv"


def requantise(source, target):
    import tests.engines.cpu_vllm  # noqa: F401  It must come before vLLM.

    from vllm.model_executor.layers.quantization.utils import fp8_utils  # isort: skip

    tensors = safetensors.torch.load_file(source)
    rows = len(tensors[NAME])  # Blocks of no more rows than there are spare vLLM its padding.
    fp8_utils.requant_weight_ue8m0_inplace(tensors[NAME], tensors[SCALES], (rows, 128))
    safetensors.torch.save_file(tensors, target)


def test_vllms_requantising_changes_no_bit_whatever_a_blocks_maximum(tmp_path):
    maxima = fp8.every_maximum().astype(np.float32)
    maxima = maxima[maxima < 248 * 2.0**120]  # Any more rounds to 2**128, which vLLM cannot hold.
    blocks = np.random.default_rng(0).uniform(-1, 1, (2, len(maxima), 128)).astype(np.float32)
    blocks[0, :, 0] = 1
    weights = (blocks * maxima[:, None]).reshape(2, -1).astype(ml_dtypes.bfloat16)
    with jdelta.Publisher(tmp_path / "stream", quantize="fp8") as publisher:
        publisher.publish({NAME: weights})
    checkout.to_folder(tmp_path / "stream", tmp_path / "model")

    paths = [tmp_path / "model/model.safetensors", tmp_path / "requantised.safetensors"]
    command = [sys.executable, "-m", "tests.engines.test_quantize", *paths]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    ours, theirs = map(safetensors.torch.load_file, paths)
    assert ours[SCALES].shape == (1, len(maxima))
    assert torch.equal(ours[SCALES], theirs[SCALES])
    assert torch.equal(ours[NAME].view(torch.uint8), theirs[NAME].view(torch.uint8))


if __name__ == "__main__":
    requantise(*sys.argv[1:])
