"""Drafters for the tiny model, and an oracle that knows only their published files."""

import dataclasses
import json

import jax
import numpy as np
import safetensors.numpy

from jdelta.drafter import eagle, files
from jdelta.drafter.eagle import EagleConfig
from jdelta.drafter.training import DrafterTrainer, ReplayBuffer
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, make_requests
from jdelta.engine.speculation import Speculator
from jdelta.models import sharding
from jdelta.models.huggingface import HFCheckpoint
from tests.engine.samplers import MODEL, PROMPTS, requests

THIRD_VARIANTS = [
    {},
    {"fc_norm": False, "norm_output": False},
    {"norm_before_fc": True, "norm_before_residual": True},
]


def new_drafter(checkpoint, design, vocab=range(5, 50)):
    params = checkpoint.params("float32", sharding.make_mesh(), stacked=False)
    return eagle.initial(design, np.array(vocab), params)


def random_drafter(variant):
    """The first EAGLE for None, or else EAGLE-3 with these changes. Every weight matters."""
    checkpoint, rng = HFCheckpoint(MODEL), np.random.default_rng(0)
    design = EagleConfig.eagle1(checkpoint.config)
    if variant is not None:
        design = dataclasses.replace(EagleConfig.eagle3(checkpoint.config, 48), **variant)
    drafter = new_drafter(checkpoint, design, range(0, 96, 2))
    noise = lambda x: np.float32(rng.normal(x.ndim == 1, 0.2, x.shape))
    return dataclasses.replace(drafter, params=jax.tree.map(noise, drafter.params))


def taught(design):
    """Trained on the tiny model's samples."""
    policy, buffer = Policy(HFCheckpoint(MODEL), "float32"), ReplayBuffer(1 << 16)
    rules = dataclasses.replace(requests()[0].params, eos=frozenset())
    wanted = make_requests(enumerate(PROMPTS), rules, n=16, seed=9, max_new_tokens=50, context=4096)
    engine = Engine(policy, Speculator(policy))
    engine.recording = Recording(design.training_taps(policy.config), rows=64)
    for request in wanted:
        request.recorded = 50
    engine.run(wanted)
    for request in wanted:
        buffer.add(request.rollout())
    trainer = DrafterTrainer(eagle.initial(design, np.arange(96), policy.params))
    for _ in range(150):
        trainer.update(buffer, policy.config, policy.params, pace=3)
    return trainer.eagle


def read(folder):
    config = json.loads((folder / "config.json").read_text())
    return config, safetensors.numpy.load_file(folder / "model.safetensors")


def stored(drafter, folder):
    files.save(drafter, HFCheckpoint(MODEL).hf_config, folder)
    return read(folder)


class Oracle:
    """EAGLE and EAGLE-3 in NumPy, one whole sequence at a time."""

    def __init__(self, config, tensors):
        self.config, self.tensors = config, tensors
        self.policy = {name: np.float64(x) for name, x in HFCheckpoint(MODEL).tensors().items()}
        self.is_eagle3 = "draft_vocab_size" in config
        self.layer = "midlayer." if self.is_eagle3 else "layers.0."

    def logits(self, states, tokens):
        """After the last of `tokens`, which begin at position 1. Those past `states` are drafts."""
        features = self.fuse(np.float64(states))
        embeddings = self.policy["model.embed_tokens.weight"][tokens]
        while True:
            output = self.forward(embeddings[: len(features)], features)[-1]
            normalised = self.norm("norm", output) if self.is_eagle3 else output
            if len(features) == len(tokens):
                break
            carried = normalised if self.config.get("norm_output") else output
            features = np.vstack([features, carried])
        if self.is_eagle3:
            return self.linear("lm_head", normalised)
        return self.policy["lm_head.weight"][::2] @ output

    def fuse(self, states):
        if not self.is_eagle3:
            return states
        if self.config["norm_before_fc"]:
            states = self.norm("input_norm", states)
        if self.config["fc_norm"]:
            thirds = np.split(states, 3, axis=1)
            states = np.hstack([self.norm(f"fc_norm.{i}", x) for i, x in enumerate(thirds)])
        return self.linear("fc", states)

    def forward(self, embeddings, features):
        layer = self.layer
        if self.is_eagle3:
            hidden = self.norm(layer + "hidden_norm", features)
            source = np.hstack([self.norm(layer + "input_layernorm", embeddings), hidden])
            x = hidden if self.config["norm_before_residual"] else features
        else:
            x = source = self.linear("fc", np.hstack([embeddings, features]))
        q, k, v = (
            self.linear(f"{layer}self_attn.{name}_proj", source).reshape(len(x), -1, 16)
            for name in "qkv"
        )
        scores = np.einsum("qhd,khd->hqk", self.rotate(q), self.rotate(k).repeat(2, 1)) / 4
        weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1)[..., None], v.repeat(2, 1))
        x = x + self.linear(layer + "self_attn.o_proj", mixed.reshape(len(x), -1))
        y = self.norm(layer + "post_attention_layernorm", x)
        gate, up = (self.linear(f"{layer}mlp.{name}_proj", y) for name in ("gate", "up"))
        return x + self.linear(layer + "mlp.down_proj", gate / (1 + np.exp(-gate)) * up)

    def rotate(self, x):
        frequencies = HFCheckpoint(MODEL).config.rope.frequencies(16)
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(
            1j * np.arange(len(x))[:, None, None] * frequencies
        )
        return np.concatenate([turned.real, turned.imag], -1)

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        spread = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / spread * self.tensors[f"{name}.weight"]
