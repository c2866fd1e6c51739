"""Steering samplers: to one strategy, or to take turns."""

import concurrent.futures
import dataclasses
import functools
import threading
import time

import jax


@dataclasses.dataclass
class Always:
    """Stands in for the tuner, and adds up the steps that did not compile."""

    strategy: object
    steps: int = 0
    tokens: int = 0
    seconds: float = 0

    def choose(self, live, rows):
        return self.strategy

    def record(self, strategy, rows, counts, seconds):
        if seconds:
            self.steps, self.tokens = self.steps + 1, self.tokens + sum(counts)
            self.seconds += seconds

    def charge(self, seconds):
        self.seconds += seconds


class Turns:
    """Runs samplers a step at a time, the one with least time first, so that all meet one noise.

    A step that compiles is counted as long as that sampler's step before.
    """

    def __init__(self, speculations):
        self._speculations, self._changed = speculations, threading.Condition()
        self._compiled, self._last = False, dict.fromkeys(speculations, 0.0)
        jax.monitoring.register_event_duration_secs_listener(self._note)
        for name, speculation in speculations.items():
            tuner = speculation.tuner
            tuner.choose = functools.partial(self._choose, name, tuner.choose)

    def run(self, fn):
        """For each name: `fn(speculation)`, and its seconds."""
        self._seconds = dict.fromkeys(self._speculations, 0.0)

        def one(name):
            with self._changed:
                self._wait(name)
                try:
                    result = fn(self._speculations[name])
                finally:
                    self._stop(name)
                    seconds = self._seconds.pop(name)
                return result, seconds

        with concurrent.futures.ThreadPoolExecutor(len(self._seconds)) as pool:
            return dict(zip(self._speculations, pool.map(one, self._speculations), strict=True))

    def _choose(self, name, choose, *args):
        self._stop(name)
        self._wait(name)
        return choose(*args)

    def _wait(self, name):
        self._changed.wait_for(lambda: min(self._seconds, key=self._seconds.get) == name)
        self._compiled, self._started = False, time.perf_counter()

    def _stop(self, name):
        if not self._compiled:
            self._last[name] = time.perf_counter() - self._started
        self._seconds[name] += self._last[name]
        self._changed.notify_all()

    def _note(self, event, *_, **__):
        self._compiled |= "compile" in event
