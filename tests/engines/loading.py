"""Builds, loads and updates vLLM's models as a worker does. Import a platform first."""

import torch
import vllm.config
import vllm.distributed
import vllm.plugins
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor import model_loader
from vllm.model_executor.models import registry

# PyTorch raises in these if there is no accelerator.
torch.accelerator.synchronize = lambda device=None: None
torch.accelerator.empty_cache = lambda: None
# vLLM would import itself again in a new process, for each class of model that it inspects.
registry._run_in_subprocess = lambda function: function()


def configure(folder, ranks=1, *, split="tensors", load_format="auto", experts="auto", **model):
    vllm.plugins.load_general_plugins()
    parallel = {
        "tensors": {"tensor_parallel_size": ranks},
        "layers": {"pipeline_parallel_size": ranks},
        "experts": {"tensor_parallel_size": ranks, "enable_expert_parallel": True},
    }[split]
    return vllm.config.VllmConfig(
        model_config=vllm.config.ModelConfig(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, **model
        ),
        load_config=vllm.config.LoadConfig(load_format=load_format, use_tqdm_on_load=False),
        parallel_config=vllm.config.ParallelConfig(**parallel),
        kernel_config=vllm.config.KernelConfig(moe_backend=experts),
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
