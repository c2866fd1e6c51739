"""Steering a sampler to one strategy."""

import dataclasses
import statistics


@dataclasses.dataclass
class Always:
    """A speculation policy of one strategy. It keeps the launches that only decoded."""

    strategy: object
    launches: list = dataclasses.field(default_factory=list)

    def choose(self, live, rows, tokens):
        return self.strategy

    def record(self, launch):
        if launch.seconds:
            self.launches.append(launch)

    def seconds_per_step(self, rows):
        times = [launch.seconds for launch in self.launches if launch.rows == rows]
        return statistics.median(times)

    def tokens_per_second(self, rows):
        counts = [launch.counts for launch in self.launches if launch.rows == rows]
        tokens_per_step = sum(x.sum() for x in counts) / sum(x.size for x in counts)
        return float(rows * tokens_per_step / self.seconds_per_step(rows))
