"""The tuner on simulated machines, where time is computed rather than measured."""

import numpy as np
import pytest

from jdelta.rl.rollout.speculation import CHAIN, NGRAM, TREE
from jdelta.rl.rollout.steps import PLAIN
from jdelta.rl.rollout.tuner import Tuner

TAIL = [rows for rows in (64, 32, 16, 8, 4, 2, 1) for _ in range(60)]
MACHINES = {"cpu": 0.1, "gpu": 0.002}  # The cost of a token, against that of reading the weights.


def rollout(tuner, rng, machine, acceptance, batches=TAIL):
    """Seconds for each row's token, relative to plain decoding; and the strategies chosen."""
    spent, plain, chosen = 0, 0, []
    for rows in batches:
        chosen.append(strategy := tuner.choose(rows, rows))
        depth, _, nodes = strategy.shape
        chance = acceptance.get(strategy, 0)
        counts = np.minimum(rng.geometric(1 - chance, rows), depth + 1)
        seconds = (1 + MACHINES[machine] * rows * nodes + 0.05 * depth) * rng.uniform(0.95, 1.05)
        tuner.record(strategy, rows, counts.tolist(), seconds)
        spent, plain = spent + seconds, plain + counts.mean() * (1 + MACHINES[machine] * rows)
    return spent / plain, chosen


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batches", [TAIL, [1] * 200, [32] * 200])
def test_a_useless_drafter_costs_under_three_percent(rng, machine, batches):
    tuner = Tuner([CHAIN, TREE, NGRAM], threshold=32)
    assert max(rollout(tuner, rng, machine, {}, batches)[0] for _ in range(10)) < 1.03


@pytest.mark.parametrize(("machine", "at_32", "at_1"), [("cpu", PLAIN, CHAIN), ("gpu", TREE, TREE)])
def test_it_finds_the_best_strategy_for_each_batch_size(rng, machine, at_32, at_1):
    tuner = Tuner([CHAIN, TREE, NGRAM], threshold=32)
    for _ in range(5):
        cost, chosen = rollout(
            tuner, rng, machine, {CHAIN: 0.62, TREE: {"cpu": 0.6, "gpu": 0.8}[machine], NGRAM: 0.2}
        )
    assert cost < 0.95
    assert set(chosen[:60]) == {PLAIN}
    assert chosen[60:120].count(at_32) > 50
    assert chosen[-60:].count(at_1) > 45


def test_it_notices_a_drafter_that_has_become_good(rng):
    tuner = Tuner([CHAIN], threshold=32)
    for _ in range(5):
        rollout(tuner, rng, "cpu", {})
    assert rollout(tuner, rng, "cpu", {CHAIN: 0.7}, [1] * 2000)[1][-100:].count(CHAIN) > 90
