"""The main job on random weights: a trainer's fp32 master weights, into a sampler's fused bf16."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdelta
from jdelta.engine.request import Request, SamplingParams
from jdelta.models import sampling, sharding, spec
from jdelta.models.registry import read_config
from jdelta.rl.grpo.learner import Learner
from jdelta.rl.grpo.packing import pack
from jdelta.rl.rollout.episodes import Episode

CHANGED = 0.01  # The share of the bf16 weights that a step moves.

QWEN_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 262144,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
GEMMA3_12B = {
    "model_type": "gemma3_text",
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
TOY = QWEN_7B | {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def long_tail(rows, median, longest):
    """Lengths at even quantiles of a log-normal distribution, in a fixed random order."""
    normal = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / rows) for i in range(rows)])
    lengths = median * (longest / median) ** (normal / normal[-1])
    return np.random.default_rng(0).permutation(lengths.round().astype(int)).tolist()


def requests(lengths, prompt_length, vocab):
    """Groups of 8 with random prompts, each sequence of which runs to its length exactly."""
    rng = np.random.default_rng(0)
    prompts = [tuple(rng.integers(vocab, size=prompt_length).tolist()) for _ in lengths[::8]]
    rules = SamplingParams(sampling.settings(0.9, None, 1, vocab), eos=frozenset())
    return [
        Request(prompts[i // 8], sampling.sequence_key(0, i, 0), prompt_length + length, rules)
        for i, length in enumerate(lengths)
    ]


def episodes(lengths, prompt_length, vocab):
    """One group of random tokens, with advantages of both signs."""
    rng = np.random.default_rng(0)
    prompt = tuple(rng.integers(vocab, size=prompt_length).tolist())
    return [
        Episode(
            row={},
            prompt=prompt,
            tokens=rng.integers(vocab, size=length).tolist(),
            versions=[0] * length,
            logprobs=[-np.log(vocab)] * length,
            weight=1 / sum(lengths),
            advantage=(-1) ** index,
        )
        for index, length in enumerate(lengths)
    ]


def loaded_learner(checkpoint, args, shapes, weighed, adapter=None):
    """A learner that has some episodes on its devices."""
    learner = Learner(checkpoint, args, shapes.mesh, adapter)
    learner.initialize()
    learner.load_batches(pack(weighed, shapes)[0])
    return learner


def episode(prompt, tokens, logprobs, finish_reason="stop", advantage=0.0):
    """An episode of one turn."""
    versions = [0] * len(tokens)
    return Episode(
        {},
        tuple(prompt),
        list(tokens),
        list(logprobs),
        versions,
        finish_reason,
        advantage=advantage,
    )


def narrowed(model, times):
    """The same tensors with `times` fewer rows and columns."""
    widths = ("vocab_size", "hidden_size", "intermediate_size")
    return model | {name: model[name] // times for name in widths}


class Job:
    """A model's trainer and sampler, each on a mesh of (fsdp, tp)."""

    def __init__(self, model, trainer=None, sampler=None):
        self.config = read_config(model)
        trainer, sampler = trainer or sharding.make_mesh(), sampler or sharding.make_mesh()
        self.master = sharding.abstract_params(self.config, "float32", trainer, stacked=True)
        self.like = sharding.abstract_params(self.config, "bfloat16", sampler, stacked=False)
        self.to_stream = functools.partial(spec.to_hf, self.config)
        self.from_stream = functools.partial(spec.from_hf, self.config, stacked=False)
        self.weights = sum(x.size for x in jax.tree.leaves(self.master))

    def publisher(self, url, **options):
        return jdelta.Publisher(url, dtype="bfloat16", convert=self.to_stream, **options)

    def subscriber(self, url, **options):
        return jdelta.Subscriber(url, like=self.like, convert=self.from_stream, **options)

    def random(self, dtype="float32"):
        """Master weights, or the trainer's layout in another dtype."""

        def make(shape, seed):
            return _uniform(shape, seed).astype(dtype)

        leaves, structure = jax.tree.flatten(self.master)
        made = [
            jax.jit(make, static_argnums=0, out_shardings=x.sharding)(x.shape, np.uint32(seed))
            for seed, x in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, made)

    def random_tensors(self):
        """Hugging Face tensors, in bf16."""
        uniform = jax.jit(_uniform, static_argnums=0)
        return {
            name: uniform(shape, np.uint32(seed)).astype(jnp.bfloat16)
            for seed, (name, shape) in enumerate(spec.hf_shapes(self.config).items())
        }


def step(params, number, share=CHANGED):
    """Donates fp32 or bf16 `params`, and moves a share of them by one step of bf16."""
    seed, bound = np.uint32(1000 + number), np.uint32(share * (2**32 - 1))
    return jax.block_until_ready(jax.tree.map(lambda x: _nudge(x, seed, bound), params))


def _noise(shape, seed):
    """uint32s from each element's indices. It fuses, where `jax.random` would need scratch."""
    x = seed
    for axis in range(len(shape)):
        x = (x ^ lax.broadcasted_iota(jnp.uint32, shape, axis)) * np.uint32(0x2C1B3C6D)
        x = (x ^ x >> 15) * np.uint32(0x297A2D39)
        x ^= x >> 16
    return x


def _uniform(shape, seed):
    return (_noise(shape, seed).astype(jnp.float32) / 2.0**31 - 1) * 0.035


@functools.partial(jax.jit, donate_argnums=0)
def _nudge(x, seed, bound):
    bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    moves = (_noise(x.shape, seed) < bound).astype(bits.dtype) << 8 * x.dtype.itemsize - 16
    return lax.bitcast_convert_type(bits + moves, x.dtype)
