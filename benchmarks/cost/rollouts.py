"""A long-tailed rollout on an H100: exact counts of its steps, and its modelled time.

The real scheduler runs 256 rollouts in groups of 8, with prompts of 512 tokens. Their lengths are
log-normal, with a median of 2,048 and the longest filling a context of 32,768.
"""

import dataclasses
import functools

import numpy as np

from benchmarks import job
from benchmarks.cost import decoding, model
from jdelta.drafter import eagle
from jdelta.drafter.eagle import EagleConfig
from jdelta.engine.decode import STEPS
from jdelta.engine.kv_cache import PAGE_SIZE, bucket
from jdelta.engine.request import Recording
from jdelta.engine.scheduler import Scheduler
from jdelta.engine.speculation import CHAIN, LARGE_TREE, MOST_CHECKED, PLAIN, TREE
from jdelta.models.registry import read_config

ROWS = 256
PROMPT = 512
SPECULATE_AT = 32
FLOPS = 600e12  # In bf16 products: 60% of the peak.
# As `python -m benchmarks.rollouts` measured them on SmolLM2.
TOKENS_PER_PASS = {PLAIN: 1, CHAIN: 2.33, TREE: 3.03, LARGE_TREE: 3.99}


def counts(hf_config):
    """Of the whole model, in a pool of 40 GB."""
    config = read_config(hf_config)
    plain = decoding.Model(config)
    found = {"rollout": simulate(plain, lambda rows, pages: (PLAIN, 0))}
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
        rows = MOST_CHECKED // strategy.shape.nodes
        found[name] = vars(drafting.step(rows, strategy, recording=recording))
    found["prefill"] = vars(drafting.prefill(32))
    found["tensor-parallel"] = vars(
        decoding.Model(short, tp=4, pages=plain.pages).step(ROWS, PLAIN)
    )
    codes = [drafting.machine_code(rows, new) for rows, new in [(128, 1), (4, 32)]]
    found["kernel"] = [{"registers": x.registers, "spilled": x.spilled} for x in codes]
    return found


def gain(hf_config):
    """The rollout's modelled seconds with no drafter, and with the best strategy at each step."""
    config = read_config(hf_config)
    short = dataclasses.replace(config, num_layers=2)
    found = {}
    for name, design in {"plain": None, "speculating": EagleConfig.eagle1}.items():
        whole = decoding.Model(config, design and design(config))
        compiled = decoding.Model(short, design and design(short), pages=whole.pages)
        step = functools.cache(functools.partial(compiled.step, layers=config.num_layers))
        options = list(TOKENS_PER_PASS) if design else [PLAIN]
        found[name] = simulate(whole, functools.partial(_fastest, whole, step, options))
    seconds = [found[name]["modelled_seconds"] for name in ("plain", "speculating")]
    return found | {"modelled_gain": seconds[0] / seconds[1]}


def simulate(policy, choose):
    """`choose` gives a step's strategy and seconds, from its live rows and their pages."""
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
        strategy, step_seconds = choose(len(running), pages)
        seconds += STEPS * step_seconds
        tail_seconds += STEPS * step_seconds * (len(running) <= SPECULATE_AT)
        for request in running:
            count = min(int(STEPS * TOKENS_PER_PASS[strategy] + rng.random()), request.remaining)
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


def _fastest(policy, step, options, live, pages):
    """A step takes the longer of its bytes' and its products' time, and then its attention's."""
    config, rows = policy.config, bucket(live)

    def seconds(strategy):
        depth, _, nodes = strategy.shape
        counts = step(rows, strategy)
        products = max(
            counts.bytes / model.BYTES_PER_SECOND, rows * nodes * policy.weight_bytes / FLOPS
        )
        # Each tile of 64 queries reads the pages again. The drafter's window is left unused.
        passes = config.num_layers * -(-config.group * nodes // 64) + depth
        attention = passes * pages * PAGE_SIZE * policy.token_bytes / model.BYTES_PER_SECOND
        return products + attention + counts.kernels * model.KERNEL_SECONDS

    usable = [s for s in options if live <= SPECULATE_AT and rows * s.shape.nodes <= MOST_CHECKED]
    best = max(usable or [PLAIN], key=lambda s: TOKENS_PER_PASS[s] / seconds(s))
    return best, seconds(best)
