"""A long-tailed rollout on an H100: exact counts of its steps, and its modelled time.

The real scheduler runs 256 rollouts in groups of 8, with prompts of 512 tokens. Their lengths are
log-normal, with a median of 2,048 and the longest filling a context of 32,768.
"""

import dataclasses
import functools
import types

import numpy as np
import scipy.optimize

from benchmarks import job
from benchmarks.cost import decoding, model
from jdelta.drafter import eagle
from jdelta.drafter.eagle import EagleConfig
from jdelta.engine.compiler import Compiler
from jdelta.engine.decode import STEPS
from jdelta.engine.kv_cache import PAGE_SIZE, bucket
from jdelta.engine.request import Recording
from jdelta.engine.scheduler import Scheduler
from jdelta.engine.speculation import draft_share
from jdelta.engine.step_costs import StepCosts
from jdelta.engine.strategies import (
    CHAIN,
    LARGE_TREE,
    PLAIN,
    SHARED_CHAIN,
    SHARED_TREE,
    SMALL_TREE,
    TREE,
    WIDE_TREE,
    WITH_EAGLE,
    Load,
    Program,
)
from jdelta.engine.switch import Measurement, SpeculationPolicy
from jdelta.models.registry import read_config

ROWS = 256
PROMPT = 512
TAIL = 32  # Live rows.
FLOPS = 600e12  # In bf16 products: 60% of the peak.
# As `python -m benchmarks.rollouts` measured them on SmolLM2.
TOKENS_PER_PASS = {
    SHARED_CHAIN: 1.77,
    CHAIN: 2.37,
    SHARED_TREE: 2.56,
    SMALL_TREE: 3.21,
    TREE: 3.20,
    WIDE_TREE: 3.84,
    LARGE_TREE: 4.40,
}
TLT_TOKENS_PER_PASS = 6.53


def counts(hf_config):
    """Of the whole model, in a pool of 40 GB."""
    config = read_config(hf_config)
    plain = decoding.Model(config)
    found = {"rollout": simulate(plain, lambda load, pages: (PLAIN, 1, 0))}
    for rows, lengths in {1: (2048, 32_000), ROWS: (2048,)}.items():
        step = plain.step(rows, PLAIN)
        found[f"{rows} rows"] = vars(step) | {
            "over_floor": {length: _over_floor(plain, step, rows, length) for length in lengths}
        }

    # Two layers have the same scratch, and show a copy just as well.
    short = dataclasses.replace(config, num_layers=2)
    drafting = decoding.Model(
        short, EagleConfig.eagle3(short, eagle.default_vocab(config)), pages=plain.pages
    )
    recording = Recording(taps=(0, 1, 1, 2), rows=18)  # As a worker's, for EAGLE-3 at 7B.
    found["top-p"] = vars(drafting.step(ROWS, PLAIN, top_p=0.95, recording=recording))
    for name, strategy in {"tree": TREE, "large tree": LARGE_TREE}.items():
        rows = ROWS // strategy.checked
        found[name] = vars(drafting.step(rows, strategy, recording=recording))
    found["prefill"] = vars(drafting.prefill(32))
    found["tensor-parallel"] = vars(
        decoding.Model(short, tp=4, pages=plain.pages).step(ROWS, PLAIN)
    )
    codes = [drafting.machine_code(rows, new) for rows, new in [(128, 1), (4, 32)]]
    found["kernel"] = [{"registers": x.registers, "spilled": x.spilled} for x in codes]
    return found


def gain(hf_config):
    """The rollout's modelled seconds with no drafter, and under the real switch.

    Every program is taken to be compiled by the time that the switch wants it, as in a later step.
    """
    config = read_config(hf_config)
    plain, drafting = _Engine(config, None), _Engine(config, EagleConfig.eagle1)

    def decode_plainly(load, pages):
        return PLAIN, 1, plain.seconds(Program(load.rows, PLAIN), pages)

    found = {"plain": simulate(plain.whole, decode_plainly)}
    for name, tokens in {"measured": _measured_tokens, "TLT's": _tokens_at_tlts}.items():
        found[name] = run = simulate(drafting.whole, _Speculating(drafting, tokens))
        run["modelled_gain"] = found["plain"]["modelled_seconds"] / run["modelled_seconds"]
    return found


def simulate(policy, choose):
    """`choose` gives a step's strategy, a row's tokens and the seconds, from its load and pages."""
    lengths = job.long_tail(ROWS, 2048, policy.config.max_position_embeddings - PROMPT)
    scheduler = Scheduler(ROWS, PAGE_SIZE)
    scheduler.pages.grow(policy.pages)
    scheduler.waiting.extend(job.requests(lengths, PROMPT, policy.config.vocab_size))
    rng = np.random.default_rng(0)
    strategy = PLAIN
    seconds = tail_seconds = prefilled = entries = most_pages = sampled = 0
    while scheduler.waiting or scheduler.running:
        entering = scheduler.schedule(lookahead=2 * STEPS * (strategy.shape.depth + 1))
        entries += len(entering)
        prefilled += sum(entry.request.cached - entry.start for entry in entering)
        most_pages = max(most_pages, policy.pages - scheduler.pages.free)
        running = list(scheduler.running)
        pages = sum(request.cached // PAGE_SIZE + 1 for request in running)
        load = Load(len(running), bucket(len(running)), sum(x.cached for x in running))
        strategy, tokens, step_seconds = choose(load, pages)
        seconds += STEPS * step_seconds
        tail_seconds += STEPS * step_seconds * (len(running) <= TAIL)
        for request in running:
            count = min(int(STEPS * tokens + rng.random()), request.remaining)
            request.extend([0] * count, [0.0] * count, np.zeros(count))
            sampled += count
            if request.finish_reason:
                scheduler.remove(request)
    found = {
        "tokens": sampled,
        "tokens_wanted": sum(lengths),
        "most_gb": most_pages * policy.cache_spec.page_bytes / 1e9,
        "preemptions": entries - ROWS,
        "prefilled": prefilled,
    }
    if not seconds:
        return found
    prefill_seconds = prefilled * policy.weight_bytes / FLOPS  # Two operations a two-byte weight.
    return found | {"modelled_seconds": seconds + prefill_seconds, "of_which_tail": tail_seconds}


def _over_floor(policy, step, rows, length):
    token_bytes = policy.config.num_layers * policy.token_bytes
    moved = step.bytes + rows * (length // PAGE_SIZE + 1) * PAGE_SIZE * token_bytes
    return moved / (policy.weight_bytes + rows * length * token_bytes)


class _Engine:
    """The modelled times of an engine's programs, each compiled with two layers and scaled up."""

    def __init__(self, config, design):
        short = dataclasses.replace(config, num_layers=2)
        self.design = design and design(config)
        self.whole = decoding.Model(config, self.design)
        compiled = decoding.Model(short, design and design(short), pages=self.whole.pages)
        self._counts = functools.cache(functools.partial(compiled.step, layers=config.num_layers))

    def products(self, tokens, nbytes):
        return max(nbytes / model.BYTES_PER_SECOND, tokens * self.whole.weight_bytes / FLOPS)

    def seconds(self, program, pages):
        """Returns the longer of a step's bytes' and products' time, plus its attention's."""
        config, counts = self.whole.config, self._counts(*program)
        depth, width, nodes = program.strategy.shape
        drafted = depth and program.rows * (1 + (depth - 1) * width) * self.draft_share
        # Each tile of 64 queries reads the pages again. The drafter's window is left unused.
        passes = config.num_layers * -(-config.group * nodes // 64) + depth
        attention = passes * pages * PAGE_SIZE * self.whole.token_bytes / model.BYTES_PER_SECOND
        products = self.products(program.checked + drafted, counts.bytes)
        return products + attention + counts.kernels * model.KERNEL_SECONDS

    @property
    def draft_share(self):
        config = self.whole.config
        return draft_share(self.design, eagle.default_vocab(config), config)


class _ModelledCosts(StepCosts):
    """The switch's own estimates, with modelled products in place of timed ones."""

    def __init__(self, engine):
        whole = engine.whole
        policy = types.SimpleNamespace(config=whole.config, mesh=whole.cache_spec.mesh)
        super().__init__(policy, Compiler(), engine.draft_share)
        self._seconds = [engine.products(x, whole.weight_bytes) for x in self._platform.timed_sizes]


class _Speculating:
    """The real switch, which is told modelled times and tokens."""

    def __init__(self, engine, tokens_per_step):
        self._engine, self._tokens_per_step = engine, tokens_per_step
        self._switch = SpeculationPolicy(WITH_EAGLE, None, _ModelledCosts(engine))
        self._ready = frozenset([Program(ROWS, PLAIN)])
        self._rng = np.random.default_rng(0)

    def __call__(self, load, pages):
        while (choice := self._switch.choose(load, self._ready)).wanted:
            self._ready |= {choice.wanted}
        program = choice.program
        self._ready |= {program}
        strategy = program.strategy
        tokens = self._tokens_per_step(strategy, load.live, program.rows) if strategy.drafter else 1
        seconds = self._engine.seconds(program, pages)
        counts = np.zeros((program.rows, STEPS))
        counts[: load.live] = tokens
        guesses = {} if strategy.drafter else {"eagle": self._rng.random(load.live) < 0.7}
        self._switch.record(Measurement(program, load, counts, guesses, seconds))
        return strategy, tokens, seconds


def _measured_tokens(strategy, live, rows):
    """In a batch that is not full, rows that share move in a line towards a whole tree each."""
    ends = strategy, strategy._replace(checked=strategy.shape.nodes)
    checked, tokens = [x.checked for x in ends], [TOKENS_PER_PASS[x] for x in ends]
    return np.interp(strategy.checked * rows / live, checked, tokens)


def _tokens_at_tlts(strategy, live, rows):
    """By the switch's own formula, for a drafter whose large tree gives TLT's tokens a pass."""
    chance = scipy.optimize.brentq(
        lambda x: LARGE_TREE.tokens_per_step(x) - TLT_TOKENS_PER_PASS, 0, 1
    )
    return strategy.tokens_per_step(chance, live, rows)
