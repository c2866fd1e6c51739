"""Builds and loads vLLM's models from its CUDA wheel, on a machine with no GPU.

Import this before vLLM, which reads its environment once.
"""

import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",  # Without it, vLLM opens a socket to find its address.
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
}

import torch
import vllm.config
import vllm.distributed
import vllm.plugins
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor import model_loader
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

# This asks for a Triton that compiles for CPUs, which only running the model needs.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
# PyTorch raises in these if there is no accelerator.
torch.accelerator.synchronize = lambda device=None: None
torch.accelerator.empty_cache = lambda: None
# On some CPUs vLLM would repack linear weights, with a kernel that this wheel lacks.
layer_utils.check_cpu_sgl_kernel = lambda *_: False
# vLLM would import itself again in a new process, for each class of model that it inspects.
registry._run_in_subprocess = lambda function: function()


def configure(folder, ranks=1, *, split="tensors", load_format="auto", dtype="auto"):
    vllm.plugins.load_general_plugins()
    parallel = {
        "tensors": {"tensor_parallel_size": ranks},
        "layers": {"pipeline_parallel_size": ranks},
        "experts": {"tensor_parallel_size": ranks, "enable_expert_parallel": True},
    }[split]
    return vllm.config.VllmConfig(
        model_config=vllm.config.ModelConfig(
            str(folder), dtype=dtype, skip_tokenizer_init=True, enforce_eager=True
        ),
        load_config=vllm.config.LoadConfig(load_format=load_format, use_tqdm_on_load=False),
        parallel_config=vllm.config.ParallelConfig(**parallel),
        compilation_config=vllm.config.CompilationConfig(custom_ops=["none"]),
        weight_transfer_config=vllm.config.WeightTransferConfig(backend="jdelta"),
    )


def join(config, index, folder):
    """Makes the process groups that `config` needs. The ranks meet in `folder`."""
    parallel = config.parallel_config
    with vllm.config.set_current_vllm_config(config):
        vllm.distributed.init_distributed_environment(
            parallel.world_size, index, f"file://{folder}/meeting", index, "gloo"
        )
        vllm.distributed.destroy_model_parallel()
        vllm.distributed.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )


def load(config, model_config=None):
    """A model, as a worker would load it."""
    with vllm.config.set_current_vllm_config(config):
        return model_loader.get_model(vllm_config=config, model_config=model_config)


def engine_for(config, model):
    return WeightTransferEngineFactory.create_engine(
        config.weight_transfer_config, config, torch.device("cpu"), model
    )


def update(engine, info):
    engine.start_weight_update()
    engine.update_weights(info)
    engine.finish_weight_update()
