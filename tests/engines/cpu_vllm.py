"""Lets vLLM's CUDA wheel start on its CPU platform. Import this before vLLM."""

import os

from tests.engines import offline  # noqa: F401

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

from vllm.model_executor.layers import utils as layer_utils
from vllm.platforms import current_platform

from tests.engines import loading  # noqa: F401

# This asks for a Triton that compiles for CPUs.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
# On some CPUs vLLM would repack linear weights, with a kernel that this wheel lacks.
layer_utils.check_cpu_sgl_kernel = lambda *_: False
