"""What the trainer's real programs cost, from compiling them for H100s that are absent."""

import dataclasses
from unittest import mock

import jax
import numpy as np

from benchmarks.cost import absent, decoding, hlo
from benchmarks.cost.absent import array
from jdelta.engine.kv_cache import PAGE_SIZE
from jdelta.models import attention, lora, matmul
from jdelta.models.registry import read_config
from jdelta.models.sharding import abstract_params, device_bytes, replicated_on
from jdelta.pallas import packed_attention
from jdelta.pallas.packed_reference import Window
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo.checkpoint import TrainState
from jdelta.rl.grpo.config import pick
from jdelta.rl.grpo.learner import OptimizerConfig, Programs
from jdelta.rl.grpo.loss import Objective
from jdelta.rl.grpo.packing import BatchShapes, pack

PROMPT = 512


def counts(model):
    """A whole model on 8 GPUs at 32k, and adapters at 8k on one that has their sampler too."""
    config = read_config(model)
    adapter = lora.Lora(tuple(lora.modules(config)), rank=16, alpha=32)
    long = GRPOConfig(mesh=(8, 1), per_device_train_batch_size=1, max_completion_length=32768)
    short = GRPOConfig(max_completion_length=8192, beta=0.04)
    return {
        "spilled": {width: kernels(width) for width in (64, 128)},  # Before any is cached.
        "whole": step(model | {"max_position_embeddings": 65536}, long),
        "lora": step(model, short, adapter),
        "lora's sampler": sampler(config, short, adapter),
    }


def sampler(config, args, adapter):
    """GB with a step's completions all at their limit. Its scratch is that of a prefill."""
    tokens = PROMPT + args.completions_per_step * args.max_completion_length
    pages = tokens // PAGE_SIZE + 2 * args.completions_per_step
    whole = decoding.Model(config, pages=pages, adapter=adapter)
    shallow = decoding.Model(
        dataclasses.replace(config, num_layers=2), pages=pages, adapter=adapter
    )
    return {"peak_gb": (whole.held_bytes + shallow.prefill(32).scratch) / 1e9}


def step(model, args, adapter=None):
    """GB on each device at the peak of a step whose micro-batches all have the largest size."""
    config = read_config(model)
    devices = absent.gpus(90, args.mesh[0] * args.mesh[1])
    mesh = jax.sharding.Mesh(np.reshape(devices, args.mesh), ("fsdp", "tp"))
    everywhere = replicated_on(mesh)
    with (
        mock.patch.object(attention, "packed_kernel_obstacle", return_value=None),
        mock.patch.object(matmul, "grouped_kernel_obstacle", return_value=None),
    ):
        objective = Objective.on(mesh, config, args, adapter)
    params = abstract_params(config, "float32", mesh, stacked=True)
    frozen = abstract_params(config, objective.dtype, mesh, stacked=True)
    if adapter:
        params = _placed(lora.initial(config, adapter, 0), everywhere)
    elif not args.beta:
        frozen = None
    state = TrainState(params, _placed(np.int32(0), everywhere), params, params)
    programs = Programs(objective, pick(args, OptimizerConfig), state)
    published = programs.published.eval_shape(params, None)
    shapes = BatchShapes.of(args, mesh, PROMPT, config)
    size = shapes.sizes[-1]
    batch = _placed(pack([], dataclasses.replace(shapes, sizes=(size,)))[0][0], programs.by_row)
    key = _placed(jax.random.key(0), everywhere)
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        jax.default_device(devices[0]),
    ):
        gradient = programs.gradient.lower(published, frozen, batch, key).compile()
    trained = device_bytes(params)
    # With a sum of gradients so far, and the publisher's baseline.
    held = device_bytes((state, published, frozen, batch)) + trained + trained // 2
    return {
        "tokens": size,
        "held_gb": held / 1e9,
        "peak_gb": (held + absent.memory(gradient)) / 1e9,
        "collectives_gb": hlo.collective_bytes(gradient) / 1e9,
    }


def kernels(width, has_window=False):
    """The bytes that each of attention's kernels spills."""
    queries = array(4, 7, 32768, width, dtype="bfloat16")
    keys = array(4, 32768, width, dtype="bfloat16")

    def total(*arrays):
        return (packed_attention.attend(*arrays) ** 2).sum()

    program = jax.jit(jax.grad(total, (0, 1, 2)))
    ends = array(32768, dtype="int32")
    arrays = queries, keys, keys, ends, Window(ends, ends) if has_window else None
    return absent.spills(absent.gpus(90, 1)[0], program, *arrays)


def _placed(tree, sharding):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
