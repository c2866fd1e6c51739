"""Tunix's GRPO on a tiny random Qwen3, with every weight sync going through a jdelta stream.

    pip install google-tunix==0.1.8
    python examples/tunix/grpo.py

It was run on a CPU with google-tunix 0.1.8, jax 0.11.0, flax 0.12.8 and Python 3.12. The tests do
not run it, since Tunix needs an environment of its own, which takes minutes to install.

Tunix takes any `BaseRollout` as its `rollout_engine`, and hands that the trainer's weights after
each step. Here one process both publishes and subscribes. With a bucket's URL, samplers on other
machines can follow the same stream. It syncs whole models, and not LoRA adapters.
"""

import functools
import string
import tempfile

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from tunix.models.qwen3 import model as qwen3
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout, vanilla_rollout

import jdelta

STEPS = 4


class DeltaRollout(vanilla_rollout.VanillaRollout):
    """Tunix's own sampler, on bf16 weights that come only from the stream at `url`."""

    def __init__(self, url, *, rollout_actor, tokenizer, mesh, rollout_config):
        graph, params = nnx.split(rollout_actor)

        def on_the_mesh(array):
            sharding = NamedSharding(mesh, array.sharding.spec)
            return jax.ShapeDtypeStruct(array.shape, "bfloat16", sharding=sharding)

        self.publisher = jdelta.Publisher(url, dtype="bfloat16")
        self.subscriber = jdelta.Subscriber(url, like=jax.tree.map(on_the_mesh, params))
        self._send(params)
        config = rollout_actor.config
        cache = base_rollout.CacheConfig(
            cache_size=rollout_config.kv_cache_size,
            num_layers=config.num_layers,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
        )
        super().__init__(nnx.merge(graph, self.subscriber.params), tokenizer, cache)

    def update_params(self, params, filter_types=None):
        self._send(params)
        super().update_params(self.subscriber.params)

    def close(self):
        self.subscriber.close()
        self.publisher.close()

    def _send(self, params):
        # On a CPU, Tunix forbids transfers to the host during a sync. The changes must go there.
        with jax.transfer_guard("allow"):
            report = self.publisher.publish(params).result()
            self.subscriber.sync(report.version)
        print(f"version {report.version}: {report.bytes:,} of {report.full_bytes:,} bytes")


class Letters:
    """A tokenizer with a token for each letter, so that nothing is downloaded."""

    TOKENS = ("<pad>", "<s>", "</s>", " ", *string.ascii_lowercase)

    def encode(self, text):
        return [self.TOKENS.index(letter) for letter in text]

    def decode(self, ids):
        return "".join(self.TOKENS[i] for i in ids if i > self.eos_id())

    def pad_id(self):
        return 0

    def bos_id(self):
        return 1

    def eos_id(self):
        return 2


def vowels(prompts, completions, **columns):
    return [float(sum(letter in "aeiou" for letter in text)) for text in completions]


def tiny_model(mesh):
    config = qwen3.ModelConfig(
        num_layers=2,
        vocab_size=len(Letters.TOKENS),
        embed_dim=128,
        hidden_dim=512,
        num_heads=4,
        head_dim=32,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-6,
    )
    with jax.set_mesh(mesh):
        model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)

    def noisy(array):  # Tunix starts some weights at 0, and those would never learn.
        return array + rng.normal(0, 0.02, array.shape).astype(array.dtype)

    nnx.update(model, jax.tree.map(noisy, nnx.state(model)))
    return model


def main(url):
    jax.config.update("jax_num_cpu_devices", 2)  # For a machine with no accelerators.
    trainer_mesh = Mesh([[jax.devices()[0]]], ("fsdp", "tp"))
    sampler_mesh = Mesh([[jax.devices()[-1]]], ("fsdp", "tp"))
    config = rl_cluster.ClusterConfig(
        role_to_mesh={
            rl_cluster.Role.ACTOR: trainer_mesh,
            rl_cluster.Role.REFERENCE: trainer_mesh,
            rl_cluster.Role.ROLLOUT: sampler_mesh,
        },
        rollout_engine=functools.partial(DeltaRollout, url),
        rollout_config=base_rollout.RolloutConfig(
            max_prompt_length=16, max_tokens_to_generate=16, kv_cache_size=64
        ),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adamw(1e-6), max_steps=STEPS, eval_every_n_steps=STEPS
        ),
    )
    cluster = rl_cluster.RLCluster(
        actor=tiny_model(trainer_mesh), tokenizer=Letters(), cluster_config=config
    )
    learner = grpo_learner.GRPOLearner(
        cluster, grpo_learner.GRPOConfig(num_generations=4, beta=0.0), reward_fns=vowels
    )
    learner.train([{"prompts": np.array(["say a word", "say another"])}] * STEPS)

    trained = nnx.state(cluster.actor_trainer.model)
    expected = jax.tree.map(lambda array: array.astype("bfloat16"), trained)
    assert cluster.rollout.subscriber.version == STEPS
    assert jdelta.digest(nnx.state(cluster.rollout.model())) == jdelta.digest(expected)
    print("the sampler has the trainer's weights, bit for bit")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
