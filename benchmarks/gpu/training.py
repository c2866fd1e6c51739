"""Packed attention both ways, and a 7B's LoRA gradient on 8 completions that fill a micro-batch."""

import functools
import types

import jax
import jax.numpy as jnp

from benchmarks import job as jobs
from benchmarks import probes
from benchmarks.gpu import checks
from jdelta.models import kernels, lora, sharding
from jdelta.pallas import packed_reference
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo.packing import BatchShapes

PROMPT = 512


def attention(toy):
    return _attention(toy, jobs.QWEN_7B)


def windowed_attention(toy):
    """Gemma 3's heads of 256, in its window."""
    return _attention(toy, jobs.GEMMA3_12B, window=256 if toy else 1024)


def _attention(toy, model, window=None):
    """One causal sequence. The operations are the usual count: 2 products, and 5 going back."""
    config = jobs.Job(jobs.TOY if toy else model).config
    tokens = 1024 if toy else 32768
    shape = config.num_kv_heads, config.group, tokens, config.head_dim
    queries = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    keys, values = jax.random.normal(jax.random.key(1), (2, *queries[:, 0].shape), jnp.bfloat16)
    ends = jnp.full(tokens, tokens, jnp.int32)
    positions = jnp.arange(tokens, dtype=jnp.int32)
    mask = ends, window and packed_reference.Window(positions, positions + window)
    pairs = tokens**2 - (tokens - (window or tokens)) ** 2  # Twice those that see each other.
    versions = {"xla": functools.partial(packed_reference.attend, tile=1024)}
    if not kernels.obstacle(jax.devices()[0]):
        from jdelta.pallas import packed_attention

        versions["pallas"] = packed_attention.attend

    def rate(program, products):
        operations = products * config.num_heads * pairs * config.head_dim
        return operations / _seconds(program, queries, keys, values, *mask) / 1e12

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
    shapes = BatchShapes.of(args, sharding.make_mesh(), PROMPT, config)
    adapter = lora.Lora(tuple(lora.modules(config)), 16, 32)
    episodes = jobs.episodes([length] * 8, PROMPT, config.vocab_size)
    learner = jobs.loaded_learner(checkpoint, args, shapes, episodes, adapter)
    seconds = _seconds(learner.differentiate, 1)
    yield "gradient, s", seconds
    yield "tokens a second", (PROMPT + 8 * length) / seconds
    yield from probes.peak_gpu_memory(jax.devices()[0])


def _seconds(fn, *args):
    return probes.median_seconds(lambda: jax.block_until_ready(fn(*args)))
