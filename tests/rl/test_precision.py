"""The precision that the real programs ask of an accelerator. They are lowered, and never run."""

import contextlib
import re

import jax
import numpy as np
import pytest

from benchmarks import job
from jdelta.drafter import training
from jdelta.drafter.training import RecordedSequence, ReplayBuffer
from jdelta.engine import runner
from jdelta.engine.policy import Policy
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import CHAIN
from jdelta.models import sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.pallas import products
from jdelta.rl import GRPOConfig, Sampler
from jdelta.rl.grpo.loss import Objective
from jdelta.rl.grpo.packing import BatchShapes, pack, weigh
from tests.drafter.drafters import random_drafter
from tests.engine.samplers import MODEL, Forced, as_on_an_accelerator

CHECKPOINT = HFCheckpoint(MODEL)
pytestmark = pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", ("f32", "HIGHEST")), ("bfloat16", ("bf16", "DEFAULT"))]
)


class Lowered(Exception):
    pass


def kinds(lowered):
    """The operands' types and precisions, of all of a program's products."""
    found = set()
    for line in re.findall(r"stablehlo\.dot_general.*", lowered.as_text()):
        precision = re.search(r"precision = \[(\w+), \1\]", line)
        for operand in re.findall(r"x(b?f\d+)>", line.partition("->")[0]):
            found.add((operand, precision[1] if precision else "DEFAULT"))
    return found


@contextlib.contextmanager
def stopped_at(monkeypatch, module, name):
    """Ends the block at the first call of a program. Yields a set that then has its `kinds`."""
    program, found = getattr(module, name), set()

    def lower(*args):
        found.update(kinds(program.lower(*args)))
        raise Lowered

    monkeypatch.setattr(module, name, lower)
    with pytest.raises(Lowered):
        yield found


@pytest.fixture(autouse=True)
def accelerator(monkeypatch, dtype):
    """A CPU widens bf16 in the trainer and in attention."""
    if dtype == "bfloat16":
        as_on_an_accelerator(monkeypatch)


def test_the_trainer_in_both_passes(dtype, expected):
    args, mesh = GRPOConfig(dtype=dtype, num_generations=2), sharding.make_mesh()
    objective = Objective.on(mesh, CHECKPOINT.config, args, None)
    samples = [job.episode([5], [6], [0.0], "length", advantage=1)] * 2
    (batch,), _ = pack(weigh(samples, args), BatchShapes(mesh, (128,)))
    trained = sharding.abstract_params(CHECKPOINT.config, "float32", mesh, stacked=True)
    published = jax.eval_shape(objective.published, trained)
    lowered = jax.jit(objective.gradient).lower(published, None, batch, jax.random.key(0))
    assert kinds(lowered) == {expected}


def test_the_sampler_and_its_drafter(monkeypatch, dtype, expected):
    policy = Policy(CHECKPOINT, dtype)
    speculator = Speculator(policy, random_drafter({}))
    speculator.strategy_policy = Forced(CHAIN)
    sampler = Sampler(policy, speculator, cache_gb=0.001)
    with stopped_at(monkeypatch, runner, "prefill") as prefilling:
        sampler.generate([[5, 6, 7]], max_new_tokens=8)
    monkeypatch.setattr(
        runner, "prefill", lambda _, __, pool, ngrams, ___: (pool, ngrams, (None, None))
    )
    with stopped_at(monkeypatch, runner, "decode") as decoding:
        sampler.generate([[5, 6, 7]], max_new_tokens=8)
    assert prefilling == decoding == {expected}


def test_the_drafters_training_is_in_float32_and_as_precise_as_its_policy_needs(
    monkeypatch, dtype, expected
):
    config, drafter, buffer = CHECKPOINT.config, random_drafter({}), ReplayBuffer(100)
    width = len(drafter.config.training_taps(config)) * config.hidden_size
    buffer.add(RecordedSequence(np.arange(9, dtype=np.int32), np.zeros((8, width), dtype), 1))
    policy = sharding.abstract_params(config, dtype, sharding.make_mesh(), stacked=False)
    with stopped_at(monkeypatch, training, "_update") as found:
        training.DrafterTrainer(drafter).update(buffer, config, policy, pace=1)
    assert found == {("f32", expected[1])}


def test_a_precision_that_the_user_has_set_is_kept(dtype, expected):
    x = np.ones((2, 2), dtype)
    with jax.default_matmul_precision("high"):
        lowered = jax.jit(products.einsum, static_argnums=0).lower("ab,bc->ac", x, x)
    assert kinds(lowered) == {(expected[0], "HIGH")}
