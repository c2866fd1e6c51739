"""Changes to a loaded vLLM model, most of which rule patching out. They run in the workers."""

import torch

NORM = "model.norm.weight"


def quantise(model, config):
    config.model_config.quantization = "fp8"


def quantise_a_layer(model, config):
    from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

    model.model.layers[1].mlp.down_proj.quant_method = object.__new__(Fp8LinearMethod)


def repack_a_layer(model, config):
    """As vLLM's CPU build does."""
    model.model.layers[1].mlp.down_proj.weight = torch.nn.Parameter(torch.empty(0))


def derive_after_loading(model, config):
    class Folded(torch.nn.Module):
        def process_weights_after_loading(self):
            self.doubled = 2 * model.model.norm.weight

    model.model.folded = Folded()


def offload(model, config):
    config.offload_config.uva.cpu_offload_gb = 1


def compute_in_the_loader(model, config):
    model.get_parameter(NORM).weight_loader = lambda into, loaded: into.data.copy_(loaded + 1)


def change_after_the_copy(model, config):
    model.get_parameter(NORM).weight_loader = lambda into, loaded: into.data.copy_(loaded).exp_()


def overlap_in_the_loader(model, config):
    def load(into, loaded):
        into.data.copy_(loaded)
        into.data[:8].copy_(loaded[8:16])

    model.get_parameter(NORM).weight_loader = load


def allow_sleep(model, config):
    config.model_config.enable_sleep_mode = True


def transpose_in_the_loader(model, config):
    def load(into, loaded):
        into.data.zero_()
        into.data.view(16, 8).copy_(loaded.view(8, 16).t().contiguous())

    model.get_parameter(NORM).weight_loader = load
