"""A long-tailed rollout: 256 log-normal rows, with a median of 2,048 tokens and 32k at most.

The model has a 7B's widths and two of its layers, so that all nine batch sizes compile in time.
"""

import time

from benchmarks import job as jobs
from benchmarks.forcing import Always
from benchmarks.gpu.decoding import random_policy
from jdelta.engine.engine import Engine
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import PLAIN


def figures(toy):
    model = jobs.TOY if toy else jobs.QWEN_7B | {"num_hidden_layers": 2}
    lengths = jobs.long_tail(2, 40, 80) if toy else jobs.long_tail(256, 2048, 32_256)
    with random_policy(model) as policy:
        speculator = Speculator(policy)
        speculator.strategy_policy = timer = Always(PLAIN)
        engine = Engine(policy, speculator, max_batch=256)
        started = time.perf_counter()
        engine.add(jobs.requests(lengths, 512, policy.config.vocab_size))
        while engine.is_busy:
            engine.step()
            first, last = timer.launches[:1], timer.launches[-1:]
            if first and (first[0].program != last[0].program or not engine.is_busy):
                rows = first[0].program.rows  # That batch size is over.
                yield f"step of {rows} rows, ms", 1e3 * timer.seconds_per_step(rows)
                timer.launches = [x for x in timer.launches if x.program.rows != rows]
        yield "tokens", sum(lengths)
        yield "whole rollout with compiling, s", time.perf_counter() - started
