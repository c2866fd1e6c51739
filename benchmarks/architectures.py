"""Which of vLLM's text architectures the plug-in follows, and whether any is stale in silence.

Run it in the environment that `make test-engines` makes: `python -m benchmarks.architectures`.

Each architecture that both vLLM and Transformers have is shrunk, and saved by Transformers with
random bf16 weights. vLLM loads it, choosing kernels as on `--gpu`. It then follows a stream through
a version in which every tensor changes in part, and one in which every weight does. After each it
is compared with a cold start, in every tensor and float that it can reach, and in addresses.
"""

from tests.engines import gpu_vllm

# isort: split
import argparse
import collections
import gc
import json
import logging.handlers
import multiprocessing
import pathlib
import tempfile

import safetensors.torch
import torch
import transformers
import vllm.model_executor.models.qwen3_moe  # Once, before the forks.
import vllm.model_executor.models.transformers.causal  # noqa: F401
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry
from vllm.v1.worker import workspace

import jdelta
from tests.engines import cold_start, loading, weights

LAYERS = 4
MOST_PARAMETERS = 60_000_000
PATIENCE_SECONDS = 300

# Each size is set in the configs that have it, under any of its names.
SIZES = {
    "hidden_size n_embd d_model embedding_size word_embed_proj_dim": 256,
    "intermediate_size n_inner ffn_dim ffn_hidden_size intermediate_size_mlp": 256,
    "dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size": 256,
    "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size": 128,
    "moe_shared_expert_intermediate_size q_lora_rank": 128,
    "num_hidden_layers n_layer n_layers num_layers": LAYERS,
    "num_attention_heads n_head n_heads num_key_value_heads num_kv_heads": 4,
    "head_dim global_head_dim attention_head_dim": 64,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size vocab_size_per_layer_input": 512,
    "linear_num_key_heads linear_num_value_heads": 4,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers num_nextn_predict_layers pad_token_id": 0,
    "bos_token_id eos_token_id": 1,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 16}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
# By model type: what those leave inconsistent, and keys of real checkpoints that vLLM reads.
SETTINGS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": _ROUTER,
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "deepseek_v3": _ROUTER,
    "deepseek_v32": _ROUTER,
    "deepseek_v4": {"head_dim": 512, "num_key_value_heads": 1, "o_lora_rank": 128, "o_groups": 2},
    "falcon": {"ffn_hidden_size": 1024},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 512},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": _ROUTER | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _ROUTER,
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True},
    "kimi_linear": {"mla_use_nope": True},
    "lfm2": _HYBRID | {"block_dim": 256, "conv_dim": 256},
    "lfm2_moe": _HYBRID,
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_num": 4,
        "zero_expert_type": "identity",
    },
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron": {"num_key_value_heads": 4},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures():
    """Returns the model type of each architecture that vLLM lists and Transformers has."""
    types = {}
    for kind, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        # The class's own type rather than one that borrows it, and text rather than multimodal.
        if name not in types or kind in (name.lower()[: len(kind)], f"{types[name]}_text"):
            types[name] = kind
    listed = registry._TEXT_GENERATION_MODELS | registry._TRANSFORMERS_SUPPORTED_MODELS
    return {name: types[name] for name in sorted(listed) if name in types}


def tiny_config(kind):
    default = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {key: size for keys, size in SIZES.items() for key in keys.split() if default.get(key)}
    if "kv_lora_rank" in default:  # Latent attention's kernels take only its real head sizes.
        sizes.pop("head_dim", None)
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := list(dict.fromkeys(default.get(key) or [])):
            sizes[key] = (kinds + kinds[-1:] * LAYERS)[:LAYERS]
    return transformers.AutoConfig.for_model(kind, **sizes | SETTINGS.get(kind, {}))


def save_versions(kind, folder):
    """Writes three versions of a tiny model as Hugging Face folders, and returns their tensors."""
    config = tiny_config(kind)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tree = safetensors.torch.load_file(folder / "model.safetensors")
    trees = weights.trained(tree, shares=(1.0, 0.1, 1.0))
    for version, tree in enumerate(trees):
        model.config.save_pretrained(folder / str(version))
        safetensors.torch.save_file(tree, folder / str(version) / "model.safetensors")
    return trees


def start(folder):
    config = loading.configure(folder, dtype="bfloat16")
    loading.join(config, 0, folder)
    gc.freeze()
    workspace.init_workspace_manager(torch.device("cpu"))
    return config, loading.load(config)


def outcome(kind, folder):
    """Returns "followed", "refused", "stale" or "not built", and the details."""
    try:
        trees = save_versions(kind, folder)
        config, model = start(folder / "0")
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    url = str(folder / "stream")
    weights.publish(url, trees)
    engine = loading.engine_for(config, model)
    engine.init_transfer_engine(engine.parse_init_info({"url": url, "prefetch": False}))
    warnings = logging.handlers.BufferingHandler(100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("jdelta").addHandler(warnings)
    addresses = cold_start.addresses(model)
    for version in range(len(trees)):
        before = cold_start.bits(model)
        try:
            loading.update(engine, {"version": version})
        except jdelta.JdeltaError as error:
            return "refused" if cold_start.bits(model) == before else "stale", str(error)
        expected = cold_start.bits(start(folder / str(version))[1]) if version else before
        wrong = cold_start.differing(cold_start.bits(model), expected)
        if wrong := wrong or cold_start.differing(cold_start.addresses(model), addresses):
            return "stale", ", ".join(wrong[:3])
    return "followed", " ".join(record.getMessage() for record in warnings.buffer)


def isolated(kind):
    """Runs `outcome` in a process of its own, since models leave state behind in vLLM."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=lambda: theirs.send(outcome(kind, pathlib.Path(folder))))
        process.start()
        process.join(PATIENCE_SECONDS)
        process.kill()
    return ours.recv() if ours.poll() else ("crashed", f"with status {process.exitcode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--gpu", choices=gpu_vllm.CAPABILITIES, default="H100")
    args = parser.parse_args()
    gpu_vllm.become(args.gpu)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # It fills workspaces, so that cold starts are equal.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("vllm").setLevel(logging.CRITICAL)
    counts = collections.Counter()
    for name, kind in architectures().items():
        if kind in args.only or not args.only:
            verdict, detail = isolated(kind)
            counts[verdict] += 1
            print(f"{name} ({kind}): {verdict}. {' '.join(detail.split()):.300}", flush=True)
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
