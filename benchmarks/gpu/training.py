"""Packed attention both ways, and a 7B's LoRA gradient on 8 completions that fill a micro-batch."""

import functools
import types

import jax
import jax.numpy as jnp

from benchmarks import job as jobs
from benchmarks import probes
from benchmarks.gpu import checks
from jdelta.models import lora, sharding
from jdelta.models.attention import has_attention_kernels
from jdelta.pallas import packed_reference
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo.packing import BatchShapes

PROMPT = 512


def attention(toy):
    """One causal sequence. The operations are the usual count: 2 products, and 5 going back."""
    config = jobs.Job(jobs.TOY if toy else jobs.QWEN_7B).config
    tokens = 1024 if toy else 32768
    shape = config.num_kv_heads, config.group, tokens, config.head_dim
    queries = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    keys, values = jax.random.normal(jax.random.key(1), (2, *queries[:, 0].shape), jnp.bfloat16)
    ends = jnp.full(tokens, tokens, jnp.int32)
    versions = {"xla": functools.partial(packed_reference.attend, tile=1024)}
    if has_attention_kernels(jax.devices()[0]):
        from jdelta.pallas import packed_attention

        versions["pallas"] = packed_attention.attend

    def rate(program, products):
        operations = products * config.num_heads * tokens**2 * config.head_dim
        return operations / _seconds(program, queries, keys, values, ends) / 1e12

    rates = {}
    for name, attend in versions.items():
        both = jax.grad(lambda *x, f=attend: jnp.square(f(*x)).sum(), (0, 1, 2))
        rates[f"{name} forward, TFLOP/s"] = functools.partial(rate, jax.jit(attend), 2)
        rates[f"{name} both ways, TFLOP/s"] = functools.partial(rate, jax.jit(both), 7)
    return checks.each(rates)


def gradient(toy):
    job = jobs.Job(jobs.TOY if toy else jobs.QWEN_7B)
    config = job.config
    length = 8 if toy else 4032
    args = GRPOConfig(max_completion_length=length)
    checkpoint = types.SimpleNamespace(
        origin=("random", None), config=config, params=lambda dtype, *_, **__: job.random(dtype)
    )
    shapes = BatchShapes.of(args, sharding.make_mesh(), PROMPT, config.max_position_embeddings)
    adapter = lora.Lora(tuple(lora.modules(config)), 16, 32)
    episodes = jobs.episodes([length] * 8, PROMPT, config.vocab_size)
    learner = jobs.loaded_learner(checkpoint, args, shapes, episodes, adapter)
    seconds = _seconds(learner.differentiate, 1)
    yield "gradient, s", seconds
    yield "tokens a second", (PROMPT + 8 * length) / seconds
    yield from probes.peak_gpu_memory(jax.devices()[0])


def _seconds(fn, *args):
    return probes.median_seconds(lambda: jax.block_until_ready(fn(*args)))
