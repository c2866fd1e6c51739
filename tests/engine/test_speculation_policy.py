"""The switch on simulated machines, where time is computed rather than measured."""

import numpy as np
import pytest

from jdelta.engine.speculation import (
    CHAIN,
    DRAFTERS,
    LARGE_TREE,
    NGRAM,
    PLAIN,
    TREE,
    WITH_EAGLE,
    Measurement,
    SpeculationPolicy,
)

STRATEGIES = [NGRAM, *WITH_EAGLE]
TAIL = [rows for rows in (64, 32, 16, 8, 4, 2, 1) for _ in range(10)]
MACHINES = {"cpu": 0.05, "gpu": 0.002}  # The cost of a token, against that of reading the weights.


def cost(machine, rows, strategy):
    depth, _, nodes = strategy.shape
    return 1 + MACHINES[machine] * rows * nodes + 0.05 * depth * (strategy.drafter == "eagle")


def policy_for(machine):
    return SpeculationPolicy(
        STRATEGIES, 32, lambda rows, strategy, _: cost(machine, rows, strategy)
    )


def chance_of(strategy, chances):
    chance = chances.get(strategy.drafter, 0)
    return chance and chance + {TREE: 0.04, LARGE_TREE: 0.12}.get(strategy, 0)


def rollout(policy, rng, machine, chances, batches=TAIL):
    """Seconds for each row's token, relative to plain decoding; and the strategies chosen."""
    spent, plain, chosen = 0, 0, []
    for rows in batches:
        chosen.append(strategy := policy.choose(rows, rows, 0))
        runs = rng.geometric(1 - chance_of(strategy, chances), 8 * rows)
        counts = np.minimum(runs, strategy.shape.depth + 1)
        guesses = {
            name: rng.random(rows) < chances.get(name, 0)
            for name in DRAFTERS
            if name != strategy.drafter
        }
        seconds = cost(machine, rows, strategy) * rng.uniform(0.95, 1.05)
        policy.record(Measurement(strategy, rows, counts, guesses, seconds))
        spent += seconds
        plain += counts.mean() * cost(machine, rows, PLAIN)
    return spent / plain, chosen


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batches", [TAIL, [1] * 200, [32] * 200])
def test_a_useless_drafter_is_never_run_and_so_never_compiled(rng, machine, batches):
    assert set(rollout(policy_for(machine), rng, machine, {"eagle": 0.01}, batches)[1]) == {PLAIN}


@pytest.mark.parametrize(
    ("machine", "at_32", "at_1"),
    [("cpu", {PLAIN}, {CHAIN, TREE}), ("gpu", {CHAIN, TREE}, {LARGE_TREE})],
)
def test_from_the_first_rollout_it_picks_only_winners(rng, machine, at_32, at_1):
    chances = {"eagle": 0.65, "ngram": 0.15}
    relative, chosen = rollout(policy_for(machine), rng, machine, chances)
    assert relative < 0.8
    assert set(chosen[:10]) == {PLAIN}
    assert set(chosen[10:20]) <= at_32
    assert set(chosen[-10:]) <= at_1
    for rows, strategy in set(zip(TAIL, chosen, strict=True)):
        chance = chance_of(strategy, chances)
        tokens = sum(chance**depth for depth in range(strategy.shape.depth + 1))
        assert tokens / cost(machine, rows, strategy) >= 1 / cost(machine, rows, PLAIN)


def test_measured_times_overrule_a_wrong_estimate(rng):
    _, chosen = rollout(policy_for("gpu"), rng, "cpu", {"eagle": 0.5}, [32] * 300)
    assert chosen.count(PLAIN) > 270


def test_it_follows_a_drafter_that_becomes_good_and_then_bad(rng):
    policy = policy_for("cpu")
    for chance, is_used in [(0, False), (0.7, True), (0, False)]:
        _, chosen = rollout(policy, rng, "cpu", {"eagle": chance}, [1] * 150)
        assert {strategy != PLAIN for strategy in chosen[-30:]} == {is_used}


def test_a_short_run_of_luck_compiles_nothing(rng):
    policy = policy_for("cpu")
    for chance, launches in [(0, 20), (1, 4), (0, 50)]:
        _, chosen = rollout(policy, rng, "cpu", {"ngram": 0.99 * chance}, [4] * launches)
        assert set(chosen) == {PLAIN}
