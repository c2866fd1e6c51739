"""Steering a sampler to one strategy."""

import dataclasses
import statistics

from jdelta.engine.strategies import Program
from jdelta.engine.switch import Choice


@dataclasses.dataclass
class Always:
    """A speculation policy of one strategy. Its `launches` are those that only decoded."""

    strategy: object
    least_rows: int = 1
    launches: list = dataclasses.field(default_factory=list)
    every_launch: list = dataclasses.field(default_factory=list)

    def choose(self, load, ready):
        return Choice(Program(max(load.rows, self.least_rows), self.strategy))

    def record(self, launch):
        self.every_launch.append(launch)
        if launch.seconds:
            self.launches.append(launch)

    def seconds_per_step(self, rows):
        times = [launch.seconds for launch in self.launches if launch.program.rows == rows]
        return statistics.median(times)

    def tokens_per_second(self, rows):
        counts = [launch.counts for launch in self.launches if launch.program.rows == rows]
        tokens_per_step = sum(x.sum() for x in counts) / sum((x > 0).sum() for x in counts)
        return float(rows * tokens_per_step / self.seconds_per_step(rows))
