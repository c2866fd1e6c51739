"""Tiny samplers, and an oracle that shares none of their caching or batching."""

import functools
import itertools
import json
import pathlib
import shutil

import jax
import numpy as np
import tokenizers
import transformers

from jdelta.engine.request import SamplingParams, make_requests
from jdelta.engine.strategies import PLAIN, Program
from jdelta.engine.switch import Choice
from jdelta.models import sampling, sharding
from jdelta.models.decoder import Decoder
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import Sampler
from tests.models.tiny import REFERENCE

MODEL = REFERENCE / "qwen3"
PROMPTS = [[5, 6, 7], [9], list(range(10, 80)), [40, 41] * 10]


def tiny(model=MODEL, **options):
    return Sampler.from_pretrained(model, **{"dtype": "float32"} | options)


TEMPLATE = "<s> {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}assistant"


def with_tokenizer(folder, template=TEMPLATE, eos=None, more_words=0, pad=None):
    """The tiny model, with a tokenizer that adds a BOS and a chat template that has its own."""
    shutil.copytree(MODEL, folder)
    words = ["?", "<s>", "</s>", "<end>", "user", "assistant", "hi"]
    words += [f"w{number}." for number in range(more_words)]
    model = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?")
    )
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, chat_template=template, eos_token=eos, pad_token=pad
    ).save_pretrained(folder)
    return folder


@functools.cache
def decoder(model=MODEL):
    checkpoint = HFCheckpoint(model)
    return Decoder(
        checkpoint.config, checkpoint.params("float32", sharding.make_mesh(), stacked=True)
    )


def oracle_logits(tokens):
    """Returns the logits of the token after each of `tokens`: float64[tokens, vocab]."""
    padded = np.pad(tokens, (0, -len(tokens) % 256))[None]
    return np.float64(jax.jit(Decoder.__call__)(decoder(), padded))[0, : len(tokens)]


def oracle_logprobs(tokens, temperature=1.0):
    """Returns the log-probabilities of the token after each of `tokens`: [tokens, vocab]."""
    logits = oracle_logits(tokens) / temperature
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def ids(completions):
    return [completion.token_ids for completion in completions]


class Forced:
    """A speculation policy that takes turns among strategies, with `at` or fewer rows live."""

    def __init__(self, *strategies, at=1 << 30):
        self._turns, self._at, self.used = itertools.cycle(strategies), at, []

    def choose(self, load, ready):
        self.used.append(next(self._turns) if load.live <= self._at else PLAIN)
        return Choice(Program(load.rows, self.used[-1]))

    def record(self, launch):
        pass


def released_tokens():
    """Settings, and what the first release sampled with them: see `requests`."""
    cases = json.loads(
        (pathlib.Path(__file__).parents[1] / "rl" / "golden" / "tokens.json").read_text()
    )
    return [(case["settings"], case["tokens"]) for case in cases]


def requests(temperature=1.0, top_k=None, top_p=1.0):
    params = SamplingParams(sampling.settings(temperature, top_k, top_p, 96), eos=frozenset([2, 3]))
    return make_requests(enumerate(PROMPTS), params, n=2, seed=3, max_new_tokens=70, context=4096)


def spy(monkeypatch, module, name):
    """Returns a list that gets the arguments of each call."""
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


def as_on_an_accelerator(monkeypatch):
    """Gives new engines the accelerator's `Platform`, and the model's layers their paths too."""
    monkeypatch.setattr(sharding, "is_on_cpu", lambda mesh: False)
