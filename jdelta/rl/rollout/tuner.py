"""The adaptive switch: a bandit that picks the strategy with the most tokens a second.

It measures two things: seconds a step, for each strategy at each batch size, and tokens a row, for
each strategy at any size. Speculation is paid for from a credit, which grows by a small share of
all time and by some of what speculation saves. So a useless drafter costs only that share.
"""

import collections
import statistics
from collections.abc import Sequence

from jdelta.rl.rollout.steps import PLAIN, Strategy

_TIME_SHARE = 0.01
_SAVINGS_SHARE = 0.05
_OVERDRAFT_STEPS = 2  # The best strategy may run this many plain steps into debt: luck varies.
_MEMORY = 0.99  # Of acceptance, at each step. The policy and the drafter both move.


class Tuner:
    def __init__(self, strategies: Sequence[Strategy], threshold: int) -> None:
        """`strategies` is in the order to try them. Above `threshold` live rows, none is used."""
        self._strategies, self._threshold = list(strategies), threshold
        self._seconds: dict[tuple[int, Strategy], collections.deque[float]] = {}
        # Tokens and rows, starting from the hope that half of a draft is accepted.
        self._yields = {s: (2.0 + s.shape.depth, 2.0) for s in [PLAIN, *strategies]}
        self._last_used: dict[tuple[int, Strategy], int] = {}
        self._steps = 0
        self._credit = 0.0

    def choose(self, live: int, rows: int) -> Strategy:
        if live > self._threshold or len(self._seconds.get((rows, PLAIN), ())) < 2:
            return PLAIN
        timed = [s for s in [PLAIN, *self._strategies] if (rows, s) in self._seconds]
        best = max(timed, key=lambda s: self._tokens(s) / self._time(rows, s))
        if self._credit < -_OVERDRAFT_STEPS * self._time(rows, PLAIN):
            return PLAIN
        # Try another only if it could win: no step is faster than a plain one.
        needed = self._tokens(best) * self._time(rows, PLAIN) / self._time(rows, best)
        others = [s for s in [*self._strategies, PLAIN] if s != best]
        others = [s for s in others if s == PLAIN or s.shape.depth + 1 > needed]
        if others and self._credit >= (0 if best == PLAIN else self._time(rows, PLAIN)):
            return min(others, key=lambda s: self._last_used.get((rows, s), -1))
        return best

    def record(
        self, strategy: Strategy, rows: int, counts: Sequence[int], seconds: float | None
    ) -> None:
        """`counts` has the tokens of each live row. `seconds` is None if the step compiled."""
        tokens, seen = self._yields[strategy]
        self._yields[strategy] = _MEMORY * tokens + sum(counts), _MEMORY * seen + len(counts)
        if seconds is None:
            return
        self._steps += 1
        self._last_used[rows, strategy] = self._steps
        self._seconds.setdefault((rows, strategy), collections.deque(maxlen=7)).append(seconds)
        saved = 0.0
        if strategy != PLAIN and (rows, PLAIN) in self._seconds:
            saved = statistics.fmean(counts) * self._time(rows, PLAIN) - seconds
        self.charge(-saved - _TIME_SHARE * seconds, rows)

    def charge(self, seconds: float, rows: int) -> None:
        """Takes time that speculation lost from the credit, or adds what it saved."""
        step = self._time(rows, PLAIN) if (rows, PLAIN) in self._seconds else 0.0
        if seconds < 0 and self._credit > 0:  # Savings clear a debt in full, but are mostly kept.
            seconds = max(seconds, _SAVINGS_SHARE * seconds - _TIME_SHARE * step)
        self._credit = min(self._credit - seconds, 2 * step)

    def _tokens(self, strategy: Strategy) -> float:
        tokens, rows = self._yields[strategy]
        return 1.0 if strategy == PLAIN else tokens / rows

    def _time(self, rows: int, strategy: Strategy) -> float:
        return statistics.median(self._seconds[rows, strategy])
