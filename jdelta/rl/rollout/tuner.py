"""The adaptive switch: a bandit that picks the strategy with the most tokens a second.

It measures seconds a step for each strategy at each batch size, and tokens a row for each strategy
at any size. It takes the best by those, and tries another only if that could plausibly win. What
trials lose comes out of a credit of 1% of all time, so a useless drafter costs about that.
"""

import collections
import statistics
from collections.abc import Sequence

from jdelta.rl.rollout.steps import PLAIN, Strategy

_TRIAL_SHARE = 0.01
_PROOF = 6  # Rows that a strategy must have drafted for, before its steps stop being trials.
_MEMORY = 0.998  # Of acceptance, at each step. The policy and the drafter both move.


class Tuner:
    def __init__(self, strategies: Sequence[Strategy], threshold: int) -> None:
        """`strategies` is in the order to try them. Above `threshold` live rows, none is used."""
        self._strategies, self._threshold = [*strategies, PLAIN], threshold
        self._seconds: dict[tuple[int, Strategy], collections.deque[float]] = {}
        self._accepted = dict.fromkeys(self._strategies, 0.0)
        self._seen = dict.fromkeys(self._strategies, 0.0)
        self._last_used: dict[tuple[int, Strategy], int] = {}
        self._steps = 0
        self._credit = 0.0
        self._rival: float | None = None  # During a trial: the best strategy's rate.

    def choose(self, live: int, rows: int) -> Strategy:
        """For `live` sequences in a batch of `rows`."""
        self._rival = None
        if live > self._threshold or len(self._seconds.get((rows, PLAIN), ())) < 2:
            return PLAIN
        times = {s: self._time(rows, s) for s in self._strategies}
        rates = {s: self._tokens(s) / time for s, time in times.items()}
        best = max(
            (s for s in rates if s == PLAIN or self._seen[s] >= _PROOF), key=rates.__getitem__
        )
        hopeful = [
            s
            for s, time in times.items()
            if s != best and (s == PLAIN or self._tokens(s, doubt=1) / time > rates[best])
        ]
        # A trial that looks like winning may go on for a little past the credit.
        promising = [s for s in hopeful if self._seen[s] and rates[s] > rates[best]]
        if promising and self._credit > -times[PLAIN]:
            hopeful = promising
        elif self._credit < 0 or not hopeful:
            return best
        self._rival = rates[best]
        return min(hopeful, key=lambda s: self._last_used.get((rows, s), -1))

    def record(
        self, strategy: Strategy, rows: int, counts: Sequence[int], seconds: float | None
    ) -> None:
        """`counts` has the tokens of each live row. `seconds` is None if the step compiled."""
        for s in self._strategies:
            self._accepted[s] *= _MEMORY
            self._seen[s] *= _MEMORY
        self._accepted[strategy] += sum(counts) - len(counts)
        self._seen[strategy] += len(counts)
        if seconds is None:
            return
        self._steps += 1
        self._last_used[rows, strategy] = self._steps
        self._seconds.setdefault((rows, strategy), collections.deque(maxlen=9)).append(seconds)
        lost = seconds - statistics.fmean(counts) / self._rival if self._rival else 0
        self._credit = min(self._credit + _TRIAL_SHARE * seconds - lost, 0)

    def charge(self, seconds: float) -> None:
        """Counts time that the chosen strategy needed to get ready."""
        if self._rival:
            self._credit -= seconds

    def _tokens(self, strategy: Strategy, doubt: float = 0) -> float:
        """A row's tokens in one step. Until proven, it counts a row with half its draft right."""
        depth, imagined = strategy.shape.depth, self._seen[strategy] < _PROOF
        seen = self._seen[strategy] + imagined
        accepted = (self._accepted[strategy] + imagined * depth / 2) / seen
        return 1 + min(accepted + doubt * depth / 2 / seen**0.5, depth)

    def _time(self, rows: int, strategy: Strategy) -> float:
        """As measured; or else on the line through what steps of other sizes have taken."""
        if (rows, strategy) in self._seconds:
            return statistics.median(self._seconds[rows, strategy])
        sizes, times = zip(
            *((n * s.shape.nodes, self._time(n, s)) for n, s in self._seconds), strict=True
        )
        slope = statistics.linear_regression(sizes, times).slope if len(set(sizes)) > 1 else 0
        return self._time(rows, PLAIN) + max(slope, 0) * rows * (strategy.shape.nodes - 1)
