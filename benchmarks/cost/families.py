"""What experts, windows, Gated DeltaNet and fp8 cost, from compiling them for absent H100s.

Training is compiled whole. Sampling is compiled for a few layers, and its bytes are scaled.
"""

import dataclasses

import jax
import numpy as np

from benchmarks import job
from benchmarks.cost import absent, decoding, training
from benchmarks.cost.absent import array
from jdelta.drafter.eagle import EagleConfig
from jdelta.engine.kv_cache import PAGE_SIZE
from jdelta.engine.strategies import PLAIN, TREE
from jdelta.models import lora, spec
from jdelta.models.matmul import kernel_tile
from jdelta.models.registry import read_config
from jdelta.pallas import delta_step, grouped_product, grouped_reference
from jdelta.pallas.grouped_reference import Matrices
from jdelta.rl import GRPOConfig

LONG = GRPOConfig(mesh=(8, 1), per_device_train_batch_size=1, max_completion_length=32768)
LENGTH = 2048  # Of a row that is decoded.


def kernels():
    """The bytes that each kernel spills."""
    gemma = read_config(job.GEMMA3_12B)
    return {
        "packed, heads of 128 in a window": training.kernels(128, has_window=True),
        "packed, heads of 256": training.kernels(256),
        "packed, heads of 256 in a window": training.kernels(256, has_window=True),
        "paged, heads of 256 in a window": [decoding.Model(gemma).machine_code(128, 1).spilled],
        "delta step": _delta_step(),
        "grouped, both passes": _grouped(8192, 128, is_fp8=False),
        **{f"grouped fp8, tiles of {n}": _grouped(n, n, is_fp8=True) for n in (8, 32, 128)},
    }


def qwen3_moe():
    """LoRA on 8 GPUs at 32k, and fp8 sampling on one with a pool of 30 GB."""
    config = read_config(job.QWEN3_30B_A3B)
    pages = int(30e9) // decoding.Model(config).cache_spec.page_bytes
    whole = decoding.Model(config, pages=pages, is_fp8=True)
    short = decoding.Model(dataclasses.replace(config, num_layers=2), pages=pages, is_fp8=True)
    steps = {rows: short.step(rows, PLAIN, layers=config.num_layers) for rows in (1, 16, 256)}
    scratch = max(short.prefill(32).scratch, *(step.scratch for step in steps.values()))
    return {
        "lora": training.step(job.QWEN3_30B_A3B, LONG, _adapter(config)),
        "sampler_gb": (whole.held_bytes + scratch) / 1e9,
        "over_floor": {rows: _over_floor(whole, step, rows) for rows, step in steps.items()},
    }


def qwen3_5():
    """Full training on 8 GPUs at 32k, and one period of layers sampling with 257 states."""
    config = dataclasses.replace(read_config(job.QWEN3_5_9B), num_layers=4)
    model = decoding.Model(config, EagleConfig.eagle1(config), pages=8192, states=257)
    steps = {
        "256 rows": model.step(256, PLAIN),
        "tree": model.step(32, TREE),
        "prefill": model.prefill(32),
    }
    return {
        "whole": training.step(job.QWEN3_5_9B, LONG),
        "states_of_a_layer": 257 * model.cache_spec.state_bytes // 3,
        "sampling": {name: vars(step) for name, step in steps.items()},
    }


def gemma3():
    """LoRA on 8 GPUs at 32k, and one period of layers sampling."""
    config = read_config(job.GEMMA3_12B)
    model = decoding.Model(dataclasses.replace(config, num_layers=6), pages=8192)
    return {
        "lora": training.step(job.GEMMA3_12B, LONG, _adapter(config)),
        "sampling": vars(model.step(256, PLAIN)),
    }


def dense_fp8():
    """The bytes of a 7B's step at batch 1, with its pages."""
    config, moved = read_config(job.QWEN_7B), {}
    for name in ("bf16", "fp8"):
        short = decoding.Model(
            dataclasses.replace(config, num_layers=2), pages=8192, is_fp8=name == "fp8"
        )
        moved[name] = short.step(1, PLAIN, layers=config.num_layers).bytes + _pages(
            short, config, 1
        )
    return moved | {"ratio": moved["fp8"] / moved["bf16"]}


def _over_floor(model, step, rows):
    """A step's bytes over those of the experts that it hits, the other weights and the live cache.

    Routes are uniform, and each tile reads its expert anew. In the floor a quantised weight is one
    byte, with no scales.
    """
    config, rng = model.config, np.random.default_rng(0)
    experts, layers = config.kind.experts, config.num_layers
    tile = kernel_tile(rows * experts.top_k / experts.count, is_training=False)
    chosen = rng.random((layers, rows, experts.count)).argsort()[..., : experts.top_k]
    loads = np.stack([np.bincount(x.ravel(), minlength=experts.count) for x in chosen])
    one = 3 * config.hidden_size * experts.intermediate_size
    with_scales = one * (1 + 4 / 128)
    # The count of a kernel has all of its operands, and so every expert.
    moved = step.bytes + (np.ceil(loads / tile).sum() - loads.size) * with_scales
    attention = layers * spec.count_read(
        config, [spec.layer_weights(config)[x] for x in ("qkv", "out")]
    )
    others = 2 * (spec.weights_read(config) - attention - layers * experts.top_k * one) + attention
    floor = (loads > 0).sum() * one + others + rows * LENGTH * layers * model.token_bytes
    return float((moved + _pages(model, config, rows)) / floor)


def _pages(model, config, rows):
    return rows * (LENGTH + PAGE_SIZE) * config.num_layers * model.token_bytes


def _adapter(config):
    return lora.Lora(tuple(lora.modules(config)), rank=16, alpha=32)


def _delta_step():
    shapes = (16, 128), (16, 128), (32, 128), (32,), (32,)
    rows, inputs = array(256, dtype="int32"), [array(256, *x, dtype="f4") for x in shapes]
    matrices, program = array(257, 32, 128, 128, dtype="f4"), jax.jit(delta_step.advance)
    return absent.spills(absent.gpus(90, 1)[0], program, matrices, rows, rows, *inputs)


def _grouped(tokens, tile, is_fp8):
    def forward(x, weights, routes):
        groups = grouped_reference.group(routes, 128, tile)
        return grouped_product.multiply(grouped_reference.dispatch(x, groups), weights, groups)

    weights, program = Matrices(array(128, 1536, 2048, dtype="bfloat16")), forward
    if is_fp8:
        weights = Matrices(
            array(128, 1536, 2048, dtype="float8_e4m3fn"), array(128, 16, 1536, dtype="f4")
        )
    else:
        program = jax.grad(lambda *inputs: (forward(*inputs) ** 2).sum(), (0, 1))
    inputs = array(tokens, 2048, dtype="bfloat16"), weights, array(tokens, 8, dtype="int32")
    return absent.spills(absent.gpus(90, 1)[0], jax.jit(program), *inputs)
