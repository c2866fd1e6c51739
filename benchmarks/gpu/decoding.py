"""Milliseconds for each pass of the sampler.

Random weights say nothing of acceptance. Speculation wins when a pass yields more tokens than the
ratio of its time to a plain one's.
"""

import itertools
import json
import pathlib
import tempfile

import numpy as np

from benchmarks import job as jobs
from benchmarks.forcing import Always
from jdelta.drafter import eagle
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl import Sampler
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.speculation import LARGE_TREE, TREE, Speculation
from jdelta.rl.rollout.steps import PLAIN


def figures(toy):
    model = jobs.TOY if toy else jobs.QWEN_7B
    strategies = {"plain": PLAIN, "tree": TREE} | ({} if toy else {"large tree": LARGE_TREE})
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(model))
        policy = Policy(
            Checkpoint(folder, lazy=True), stream=f"{folder}/unused"
        )  # So it loads no weights.
        policy.set_params(jobs.Job(model).random_tensors())
        drafter = eagle.initial(policy.config, np.arange(eagle.default_vocab(policy.config)))
        speculation = Speculation(policy, drafter)
        for name, batch in itertools.product(strategies, [1] if toy else [1, 16]):
            speculation.tuner = forced = Always(strategies[name])
            Sampler(policy, speculation).generate([[1, 2]], n=batch, max_new_tokens=32, seed=0)
            yield f"{name}, batch {batch}, ms", 1e3 * forced.seconds / forced.steps
