"""Packed attention both ways, and a 7B's LoRA gradient on 8 completions that fill a micro-batch."""

import functools
import statistics
import types

import jax
import jax.numpy as jnp

from benchmarks import job as jobs
from benchmarks import probes
from jdelta.models import kernels, layout, lora
from jdelta.pallas import packed_reference
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo.batch import Shapes
from jdelta.rl.grpo.learner import Learner

PROMPT = 512


def figures(toy):
    job = jobs.Job(jobs.TOY if toy else jobs.QWEN_7B)
    yield from _attention(job.config, tokens=1024 if toy else 32768)
    yield from _gradient(job, length=8 if toy else 4032)


def _attention(config, tokens):
    """Of one causal sequence. The operations are the usual count: 2 products, and 5 going back."""
    shape = config.kv_heads, config.group, tokens, config.head_width
    queries = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    keys, values = jax.random.normal(jax.random.key(1), (2, *queries[:, 0].shape), jnp.bfloat16)
    ends = jnp.full(tokens, tokens, jnp.int32)
    versions = {"xla": functools.partial(packed_reference.attend, tile=1024)}
    if kernels.are_offered(jax.devices()[0]):
        from jdelta.pallas import packed_attention

        versions["pallas"] = packed_attention.attend
    for name, attend in versions.items():
        forward = jax.jit(attend)
        both = jax.jit(jax.grad(lambda *x, f=attend: jnp.square(f(*x)).sum(), (0, 1, 2)))
        for label, program, products in [("forward", forward, 2), ("both ways", both, 7)]:
            seconds = _seconds(program, queries, keys, values, ends)
            operations = products * config.heads * tokens**2 * config.head_width
            yield f"{name} attention {label}, TFLOP/s", operations / seconds / 1e12


def _gradient(job, length):
    config = job.config
    args = GRPOConfig(max_completion_length=length)
    checkpoint = types.SimpleNamespace(
        config=config, params=lambda dtype, *_, **__: job.random(dtype)
    )
    shapes = Shapes.of(args, layout.make_mesh(), PROMPT, config.context)
    learner = Learner(checkpoint, args, shapes, lora.Lora(tuple(lora.modules(config)), 16, 32))
    learner.begin(jobs.episodes([length] * 8, PROMPT, config.vocab))
    seconds = _seconds(learner.differentiate, 1)
    yield "gradient, s", seconds
    yield "tokens a second", (PROMPT + 8 * length) / seconds
    if memory := jax.devices()[0].memory_stats():
        yield "peak GPU memory, GB", memory["peak_bytes_in_use"] / 1e9


def _seconds(fn, *args):
    """The median of three calls, after one that compiles."""
    times = [probes.timed(lambda: jax.block_until_ready(fn(*args)))[1] for _ in range(4)]
    return statistics.median(times[1:])
