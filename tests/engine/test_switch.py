"""The switch on simulated machines, where time is computed rather than measured."""

import dataclasses

import numpy as np
import pytest

from jdelta.engine.decode import STEPS
from jdelta.engine.kv_cache import bucket
from jdelta.engine.strategies import (
    DRAFTERS,
    LARGE_TREE,
    PLAIN,
    WITH_EAGLE,
    WITH_NGRAMS,
    Load,
    Program,
)
from jdelta.engine.switch import Measurement, SpeculationPolicy

TAIL = [live for live in (64, 40, 32, 16, 8, 6, 4, 2, 1) for _ in range(10)]
GOOD = {"eagle": 0.7, "ngram": 0.15}
COMPILING = 5  # Launches that a compilation lasts.


@dataclasses.dataclass
class Machine:
    """Its unit of time is one read of the weights."""

    token: float  # To check one.
    entry: float  # To read one token's keys and values.
    price: float  # What a compilation takes from decoding.

    def prepare(self):
        return True

    def compilation(self):
        return self.price

    def step(self, program, load):
        levels = program.strategy.shape.depth * (
            0.05 if program.strategy.drafter == "eagle" else 0.01
        )
        return 1 + self.token * program.checked + levels + self.entry * load.tokens


MACHINES = {"cpu": Machine(0.05, 0, 400), "gpu": Machine(0.005, 4e-6, 0)}


class Simulation:
    def __init__(self, machine, rng, estimates=None, threshold=None):
        self.machine, self.rng = MACHINES[machine], rng
        strategies = (*WITH_NGRAMS, *WITH_EAGLE)
        self.switch = SpeculationPolicy(strategies, threshold, MACHINES[estimates or machine])
        self.ready, self.waited_for, self.pending = frozenset(), [], None

    def run(self, chances, batches=TAIL, length=0):
        """Returns the time relative to plain decoding's, and the programs that were launched."""
        spent, plain, chosen = 0, 0, []
        for live in batches:
            load = Load(live, bucket(live), live * length)
            chosen.append(program := self._choose(load))
            load, strategy = load.first(program.rows), program.strategy
            tokens = strategy.tokens_per_step(
                chances.get(strategy.drafter, 0), load.live, program.rows
            )
            counts = np.zeros((program.rows, STEPS), int)
            counts[: load.live] = tokens + self.rng.random((load.live, STEPS))
            unused = [name for name in DRAFTERS if name != strategy.drafter]
            guesses = {x: self.rng.random(load.live) < chances.get(x, 0) for x in unused}
            seconds = self.machine.step(program, load) * self.rng.uniform(0.95, 1.05)
            self.switch.record(Measurement(program, load, counts, guesses, seconds))
            spent += seconds
            plain += tokens * self.machine.step(Program(load.rows, PLAIN), load)
        return spent / plain, chosen

    def _choose(self, load):
        if self.pending:
            self.pending = self.pending[1:]
            self.ready |= set(self.pending[:1]) - {None}
        choice = self.switch.choose(load, self.ready)
        if choice.program not in self.ready:
            self.waited_for.append(choice.program)
            self.ready |= {choice.program}
        if choice.wanted and len(self.pending or ()) <= 1:
            self.pending = [None] * COMPILING + [choice.wanted]
        return choice.program


def strategies(programs):
    return {program.strategy for program in programs}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batches", [TAIL, [1] * 200, [32] * 200])
def test_a_useless_drafter_is_never_compiled(rng, machine, batches):
    simulation = Simulation(machine, rng)
    simulation.run({"eagle": 0.01}, batches)
    assert strategies(simulation.ready) == {PLAIN}


@pytest.mark.parametrize("machine", MACHINES)
def test_only_the_first_launch_waits_for_a_compilation(rng, machine):
    simulation = Simulation(machine, rng)
    first, _ = simulation.run(GOOD, [4] * 10 + TAIL)
    later, _ = simulation.run(GOOD)
    assert simulation.waited_for == [Program(4, PLAIN)]
    assert first < 1
    assert later < 0.85


def test_programs_that_are_left_out_after_they_were_timed_give_way_to_plain_decoding(
    rng, monkeypatch
):
    """Each may fit for one kind of sampling, and then prove too large for another."""
    simulation, step = Simulation("gpu", rng), Machine.step
    assert simulation.run(GOOD, [4] * 200)[1][-1].strategy != PLAIN
    monkeypatch.setattr(
        Machine, "step", lambda *args: np.inf if args[1].strategy.drafter else step(*args)
    )
    assert strategies(simulation.run(GOOD, [4] * 100)[1]) == {PLAIN}


def test_a_short_run_on_a_cpu_compiles_no_more_than_plain_decoding_would(rng):
    simulation = Simulation("cpu", rng)
    simulation.run(GOOD, [8] * 40 + [3] * 40)
    assert len(simulation.ready) == 2
    simulation.run(GOOD, [3] * 20 + [1] * 400)
    assert simulation.run(GOOD, [1])[0] < 0.6


def test_a_weak_drafter_does_not_keep_a_cpu_from_its_plain_programs(rng):
    simulation = Simulation("cpu", rng)
    for _ in range(5):
        simulation.run({"ngram": 0.15}, TAIL[40:])
    assert strategies(simulation.ready) == {PLAIN}
    assert {8, 4} < {x.rows for x in simulation.ready}


def test_long_rows_are_speculated_on_at_any_batch_size(rng):
    assert Simulation("gpu", rng).run(GOOD, [1024] * 50, length=100)[0] > 0.9
    simulation = Simulation("gpu", rng)
    assert simulation.run(GOOD, [256] * 100, length=8000)[0] < 0.6
    assert Program(1, LARGE_TREE) in simulation.ready  # For the tail.


def test_a_threshold_keeps_larger_batches_plain(rng):
    _, chosen = Simulation("gpu", rng, threshold=8).run(GOOD)
    assert strategies(chosen[:40]) == {PLAIN}
    assert PLAIN not in strategies(chosen[50:])


def test_measured_times_overrule_a_wrong_estimate(rng):
    _, chosen = Simulation("cpu", rng, estimates="gpu").run({"eagle": 0.3}, [64] * 300)
    assert chosen.count(Program(64, PLAIN)) > 250


def test_it_follows_a_drafter_that_becomes_good_and_then_bad(rng):
    simulation = Simulation("cpu", rng)
    for chance, is_used in [(0, False), (0.7, True), (0, False)]:
        _, chosen = simulation.run({"eagle": chance}, [1] * 250)
        assert {x.strategy != PLAIN for x in chosen[-30:]} == {is_used}


def test_a_short_run_of_luck_compiles_nothing(rng):
    simulation = Simulation("cpu", rng)
    for chance, launches in [(0, 20), (0.99, 4), (0, 50)]:
        simulation.run({"ngram": chance}, [4] * launches)
    assert simulation.ready == {Program(4, PLAIN)}
