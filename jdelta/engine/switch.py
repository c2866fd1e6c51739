"""The switch, which chooses each launch's program, and the one that is worth compiling next."""

import collections
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jdelta.engine.decode import STEPS
from jdelta.engine.kv_cache import bucket
from jdelta.engine.strategies import DRAFTERS, PLAIN, Drafter, Load, Program, Strategy

_MIN_GAIN = 1.05  # The speed-up that a program must promise, to be compiled.
_MIN_PAID_GAIN = 1.2  # That over plain decoding, where a wrong estimate would waste a compilation.
_DECAY = 0.97  # The decay of acceptance rates at each launch. The policy and the drafter both move.
_DISCOUNT = 0.25  # On the price of a program that is compiled in the place of a plain one.
_PRIOR_MISSES = 2  # Wrong guesses that a drafter starts with.
_MAX_AGE = 64  # Launches for which a time holds. A machine's load changes.


class Choice(NamedTuple):
    """What to launch, and what to compile meanwhile."""

    program: Program
    wanted: Program | None = None
    seconds: float = 0.0  # The estimate for one step, if there is one.
    plain_seconds: float = 0.0  # That for a plain step of the same rows.


class Measurement(NamedTuple):
    """The acceptance and the time that one launch showed."""

    program: Program
    load: Load
    counts: np.ndarray  # [rows, steps]: the tokens of each row in each step.
    guesses: Mapping[Drafter, np.ndarray]  # Whether each was right, for drafters not in use.
    seconds: float | None  # One step's. None if anything else was part of the launch's time.


class Costs(Protocol):
    """Estimates of time, which need only be right up to a factor."""

    def prepare(self) -> bool:
        """Returns whether `step` can be called. If not, it sees to it that it soon can."""

    def step(self, program: Program, load: Load) -> float:
        """Returns the seconds of a step, which are infinite if it would not fit."""

    def compilation(self) -> float:
        """Returns the seconds that compiling in the background takes from decoding."""


class _Time(NamedTuple):
    launch: int
    load: Load
    seconds: float


class _Acceptance:
    """An exponential moving average of how often a drafter's first choice is right."""

    def __init__(self) -> None:
        self._hits = self._guesses = 0.0

    @property
    def chance(self) -> float:
        return self._hits / (self._guesses + _PRIOR_MISSES)

    def decay(self) -> None:
        self._hits *= _DECAY
        self._guesses *= _DECAY

    def add(self, hits: float, guesses: float) -> None:
        self._hits += hits
        self._guesses += guesses

    def add_steps(self, strategy: Strategy, counts: np.ndarray) -> None:
        """Learns from a launch's tokens, by one Newton step towards the chance that gives them."""
        live = (counts > 0).sum(0)
        if not live.any():
            return

        def expected(chance: float) -> float:
            return sum(n * strategy.tokens_per_step(chance, n, len(counts)) for n in live if n)

        chance, steps = self.chance, live.sum()
        slope = (expected(chance + 0.01) - expected(chance)) / 0.01
        if slope > 0:
            guesses = min(slope, steps)
            self.add(
                guesses * np.clip(chance + (counts.sum() - expected(chance)) / slope, 0, 1), guesses
            )


class SpeculationPolicy:
    """Runs the compiled program that should give the most tokens a second.

    Args:
        threshold: The most live rows with which to speculate, or None for any number.
    """

    def __init__(self, strategies: Sequence[Strategy], threshold: int | None, costs: Costs) -> None:
        self._strategies = (PLAIN, *strategies)
        self._threshold = math.inf if threshold is None else threshold
        self._costs = costs
        self._launches = 0
        self._acceptance = {drafter: _Acceptance() for drafter in DRAFTERS}
        self._sizes: set[int] = set()  # Of the batches so far.
        self._times: dict[Program, collections.deque[_Time]] = {}  # The latest of each.
        self._scales: dict[Program, float] = {}  # Recent times over their estimates.
        self._usual_scale = 1.0
        # The seconds that each program would have saved, since the last that became ready.
        self._savings: dict[Program, float] = {}
        self._ready: Collection[Program] = ()

    def choose(self, load: Load, ready: Collection[Program]) -> Choice:
        """Returns one of the `ready` programs, if any can run.

        It may have more rows than are live, or fewer, in which case the rest wait.
        """
        self._sizes.add(load.rows)
        if ready != self._ready:
            self._ready, self._savings = ready, {}
        plain = Program(load.rows, PLAIN)
        usable = [x for x in ready if self._is_allowed(x.strategy, load)]
        is_promising = any(1 + x.chance > _MIN_GAIN for x in self._acceptance.values())
        if not usable or (plain in usable and not is_promising):
            return Choice(plain)
        if not self._costs.prepare():
            return Choice(min(usable, key=lambda x: (x.rows < load.live, abs(x.rows - load.live))))
        self._calibrate()
        best = max(usable, key=lambda x: self._rate(x, load))
        price = self._costs.compilation()
        wanted = self._earned(best, load, price) if price else self._next_needed(load)
        share = min(best.rows / load.live, 1)
        return Choice(best, wanted, self._seconds(best, load), share * self._seconds(plain, load))

    def record(self, launch: Measurement) -> None:
        """Learns acceptance rates and step times from a launch."""
        self._launches += 1
        for acceptance in self._acceptance.values():
            acceptance.decay()
        for drafter, is_right in launch.guesses.items():
            self._acceptance[drafter].add(is_right.sum(), is_right.size)
        strategy = launch.program.strategy
        if strategy.drafter:
            self._acceptance[strategy.drafter].add_steps(strategy, launch.counts)
        if launch.seconds is not None:
            times = self._times.setdefault(launch.program, collections.deque(maxlen=5))
            times.append(_Time(self._launches, launch.load, launch.seconds))

    def _earned(self, current: Program, load: Load, price: float) -> Program | None:
        """Returns the program that would have saved the most, if that pays for compiling it.

        Plain decoding would compile one for each batch size. So those are free, and one that takes
        the place of such a program comes cheaper.
        """
        rate, seconds = self._rate(current, load), STEPS * self._seconds(current, load)
        least_to_speculate = _MIN_PAID_GAIN * self._rate(Program(load.rows, PLAIN), load)
        better = []
        for program in self._options(load, [x for x in self._sizes if x >= load.rows]):
            own = self._rate(program, load)
            if own > _MIN_GAIN * rate and (own > least_to_speculate or program.strategy == PLAIN):
                better.append(program)
                self._savings[program] = self._savings.get(program, 0) + seconds * (1 - rate / own)
        best = max(better, key=self._savings.__getitem__, default=None)
        if best is None or best.strategy == PLAIN:
            return best
        discount = _DISCOUNT if len(self._ready) < len(self._sizes) else 1
        return best if self._savings[best] >= discount * price else None

    def _next_needed(self, load: Load) -> Program | None:
        """Returns the first better program for these rows, or for those of the tail to come."""
        while True:
            usable = [x for x in self._ready if self._is_allowed(x.strategy, load)]
            rates = {x: self._rate(x, load) for x in (*usable, *self._options(load, [load.rows]))}
            best = max(rates, key=rates.__getitem__)
            if rates[best] > _MIN_GAIN * max(rates[x] for x in usable):
                return best
            if load.rows == 1:
                return None
            load = load.first(bucket(load.rows) // 2)

    def _options(self, load: Load, sizes: Sequence[int]) -> list[Program]:
        strategies = [x for x in self._strategies if self._is_allowed(x, load)]
        return [Program(rows, strategy) for rows in sizes for strategy in strategies]

    def _is_allowed(self, strategy: Strategy, load: Load) -> bool:
        return strategy.drafter is None or load.live <= self._threshold

    def _rate(self, program: Program, load: Load) -> float:
        """Returns the tokens a second that a program should give."""
        live, drafter = min(load.live, program.rows), program.strategy.drafter
        chance = self._acceptance[drafter].chance if drafter else 0
        tokens = live * program.strategy.tokens_per_step(chance, live, program.rows)
        return tokens / self._seconds(program, load)

    def _seconds(self, program: Program, load: Load) -> float:
        scale = self._scales.get(program, self._usual_scale)
        return scale * self._costs.step(program, load.first(program.rows))

    def _calibrate(self) -> None:
        """Scales each estimate by the program's own recent times, or else by the others'.

        One whose times are old gets whichever is the better, so that it is not left out for good.
        """
        fresh: dict[Program, float] = {}
        old: dict[Program, float] = {}
        for program, times in self._times.items():
            recent = [x for x in times if self._launches - x.launch < _MAX_AGE]
            ratios = [x.seconds / self._costs.step(program, x.load) for x in recent or times]
            if all(ratios):  # One that has since been left out has an infinite estimate.
                (fresh if recent else old)[program] = statistics.median_low(ratios)
        self._usual_scale = statistics.median(fresh.values() or [self._usual_scale])
        self._scales = fresh | {x: min(scale, self._usual_scale) for x, scale in old.items()}
