"""Changes to vLLM's Qwen3, which run in the workers.

Those that take a config are made to the live model alone. The others are variants of the model, and
are made to each one that is built.
"""

import torch

NORM = "model.norm.weight"


def offload(model, config):
    config.offload_config.uva.cpu_offload_gb = 1


def allow_sleep(model, config):
    config.model_config.enable_sleep_mode = True


def cache_a_weight_in_forward(model, config):
    norm = model.model.layers[1].input_layernorm
    norm.cached = norm.weight.data.float()


def take_a_kv_cache(model, config):
    model.model.layers[1].self_attn.attn.kv_cache = torch.zeros(4, 16)


def choose_other_experts(model, config):
    method = model.model.layers[1].mlp.experts.routed_experts.quant_method
    method.unquantized_backend = type(method.unquantized_backend).TRITON


def replace_a_weight(model, config):
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = weight.data.clone()


def _loads_the_norm(load):
    def variant(model):
        model.get_parameter(NORM).weight_loader = load

    return variant


def compute_in_the_loader(model):
    _loads_the_norm(lambda into, loaded: into.data.copy_(loaded + 1))(model)


def change_after_the_copy(model):
    _loads_the_norm(lambda into, loaded: into.data.copy_(loaded).mul_(3))(model)


def transpose_in_the_loader(model):
    def load(into, loaded):
        into.data.zero_()
        into.data.copy_(loaded.view(8, 16).t().reshape(-1))

    _loads_the_norm(load)(model)


def join_in_the_loader(model):
    _loads_the_norm(lambda into, x: into.data.copy_(torch.cat([x[40:], x[:40]])))(model)


def overwrite_in_the_loader(model):
    def load(into, loaded):
        into.data.copy_(loaded)
        into.data[:8].copy_(torch.ones(8))

    _loads_the_norm(load)(model)


def overlap_in_the_loader(model):
    def load(into, loaded):
        into.data.copy_(loaded)
        into.data[:8].copy_(loaded[8:16])

    _loads_the_norm(load)(model)


def branch_in_the_loader(model):
    _loads_the_norm(lambda into, x: into.data.copy_(x if x.sum() > 0 else -x))(model)


def compute_only_once(model):
    def load(into, loaded):
        if not hasattr(model, "is_loaded"):
            model.is_loaded = into.data.copy_(loaded + 1) is not None

    _loads_the_norm(load)(model)


def _hooks_the_last_layer(model, hook):
    layer = model.model.layers[1]
    layer.process_weights_after_loading = lambda: hook(layer, layer.input_layernorm.weight.data)


def derive_in_place(model):
    def hook(layer, weight):
        layer.doubled = getattr(layer, "doubled", torch.empty_like(weight)).copy_(2 * weight)

    _hooks_the_last_layer(model, hook)


def derive_only_once(model):
    _hooks_the_last_layer(model, lambda layer, x: vars(layer).setdefault("doubled", 2 * x))


def derive_at_a_new_address(model):
    _hooks_the_last_layer(model, lambda layer, x: setattr(layer, "doubled", 2 * x))


def derive_a_float(model):
    _hooks_the_last_layer(model, lambda layer, x: setattr(layer, "doubled", 2 * float(x[0])))


def fold_in_place(model):
    _hooks_the_last_layer(model, lambda layer, weight: weight.mul_(2))


def derive_from_another_layer(model):
    def hook(layer, _):
        layer.doubled = 2 * model.get_parameter(NORM).data

    _hooks_the_last_layer(model, hook)


def fold_above_the_layers(model):
    model.process_weights_after_loading = lambda: model.get_parameter(NORM).data.mul_(2)


def set_a_flag_above_the_layers(model):
    model.process_weights_after_loading = lambda: setattr(model, "is_ready", True)


def _processes_a_layer(model, process):
    layer = model.model.layers[1].input_layernorm
    kind = type(model.model.layers[1].mlp.down_proj.quant_method)
    layer.quant_method = type("Method", (kind,), {"process_weights_after_loading": process})()


def repack_outside_pytorch(model):
    def process(method, layer):
        words = layer.weight.data.view(torch.int16).numpy()
        words[:] = words.reshape(2, 4, 16)[::-1].transpose(1, 0, 2).reshape(-1).copy()

    _processes_a_layer(model, process)


def reduce_to_a_maximum(model):
    def process(method, layer):
        layer.largest = layer.weight.data[:2].amax(0, keepdim=True)

    _processes_a_layer(model, process)


def compute_outside_pytorch(model):
    def process(method, layer):
        layer.halved = torch.empty(128, dtype=torch.int16)
        layer.halved.numpy()[:] = layer.weight.data.view(torch.int16).numpy() // 2

    _processes_a_layer(model, process)
