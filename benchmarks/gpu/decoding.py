"""Milliseconds for each pass of the sampler.

Random weights say nothing of acceptance. Speculation wins when a pass yields more tokens than the
ratio of its time to a plain one's.
"""

import contextlib
import json
import pathlib
import tempfile

import numpy as np

from benchmarks import job as jobs
from benchmarks.forcing import Always
from jdelta.drafter import eagle
from jdelta.drafter.eagle import EagleConfig
from jdelta.engine.policy import Policy
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import LARGE_TREE, PLAIN, TREE
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import Sampler


@contextlib.contextmanager
def random_policy(model):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(model))
        # With a stream, it loads no weights.
        policy = Policy(HFCheckpoint(folder, lazy=True), stream=f"{folder}/unused")
        policy.set_params(jobs.Job(model).random_tensors())
        yield policy


def figures(toy):
    strategies = {"plain": PLAIN, "tree": TREE} | ({} if toy else {"large tree": LARGE_TREE})
    with random_policy(jobs.TOY if toy else jobs.QWEN_7B) as policy:
        vocab = np.arange(eagle.default_vocab(policy.config))
        drafter = eagle.initial(EagleConfig.eagle1(policy.config), vocab, policy.params)
        speculator = Speculator(policy, drafter)
        for name, strategy in strategies.items():
            speculator.strategy_policy = forced = Always(strategy)
            Sampler(policy, speculator).generate([[1]], max_new_tokens=128, eos_token_ids=[])
            yield f"{name}, batch 1, ms", 1e3 * forced.seconds_per_step(1)
