"""Decoding speed on SmolLM2: beside Transformers, with each kind of speculation, and by batch size.

Every figure is warm, and the contenders take turns, so that noise falls on all alike. Needs the
`compare` extra, and a drafter:

    jdelta drafter train runs/drafter
    python -m benchmarks.rollouts runs/drafter
"""

import argparse
import functools
import itertools
import json
import statistics

import numpy as np

from benchmarks import job
from benchmarks.forcing import Always
from benchmarks.probes import timed
from jdelta.cli.recipe import DEFAULT_MODEL as MODEL
from jdelta.engine import prompts as prompting
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import (
    CHAIN,
    LARGE_TREE,
    NGRAM,
    PLAIN,
    SHARED_CHAIN,
    SHARED_TREE,
    SMALL_TREE,
    TREE,
    WIDE_TREE,
)
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import Sampler, tasks

STRATEGIES = {
    "plain": PLAIN,
    "ngram": NGRAM,
    "shared chain": SHARED_CHAIN,
    "chain": CHAIN,
    "shared tree": SHARED_TREE,
    "small tree": SMALL_TREE,
    "tree": TREE,
    "wide": WIDE_TREE,
    "large": LARGE_TREE,
}
TEMPERATURE = 0.9


@functools.cache
def unseen_prompts():
    """From the stream that `jdelta drafter train` reads, far beyond where it stops."""
    return list(itertools.islice(tasks.word_problems(0), 10_000, 10_200))


def forced(sampler, name, prompts, least_rows=1, **options):
    """Completions under one strategy. The n-gram drafter forgets what earlier calls showed it."""
    sampler._speculator.strategy_policy = Always(STRATEGIES[name], least_rows)
    sampler._speculator.forget_ngrams()
    return sampler.generate(prompts, **{"seed": 0, "temperature": TEMPERATURE} | options)


def against_transformers(drafter):
    return decoding_speed(MODEL, ("bfloat16", "float32"))


def decoding_speed(model, our_dtypes, prompt_tokens=None):
    """Milliseconds a step: the time for 41 tokens less that for one. Their faster dtype counts."""
    import torch
    import transformers

    dtypes, load = ("bfloat16", "float32"), transformers.AutoModelForCausalLM.from_pretrained
    ours = {f"jdelta {dtype}": Sampler.from_pretrained(model, dtype=dtype) for dtype in our_dtypes}
    theirs = {f"transformers {dtype}": load(model, dtype=dtype) for dtype in dtypes}
    prompt = prompting.PromptEncoder(HFCheckpoint(model)).encode(unseen_prompts()[0], "")
    prompt = prompt[:prompt_tokens]

    def run(name, batch, count):
        if name in ours:
            return ours[name].generate(
                prompt, n=batch, max_new_tokens=count, temperature=TEMPERATURE, eos_token_ids=[]
            )
        ids = torch.tensor([prompt] * batch)
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        return theirs[name].generate(
            ids,
            attention_mask=ids * 0 + 1,
            do_sample=True,
            top_k=0,
            temperature=TEMPERATURE,
            **limits,
        )

    found = {}
    for batch, rounds in {1: 11, 16: 3}.items():
        times = {name: [] for name in (*theirs, *ours)}
        for name in times:
            run(name, batch, 1)
        for _, name in itertools.product(range(rounds), times):
            times[name].append(
                25 * (timed(run, name, batch, 41)[1] - timed(run, name, batch, 1)[1])
            )
        ms = {name: statistics.median(values) for name, values in times.items()}
        found[batch] = {
            "ms": ms,
            "speed_up": {name: min(map(ms.get, theirs)) / ms[name] for name in ours},
        }
    return found


def tokens_per_pass(drafter, names=tuple(STRATEGIES)[2:]):
    """On 48 prompts, with completions of up to 190 tokens.

    Only steps of a full batch count, since in others a shared strategy checks more for each row.
    """
    sampler = Sampler.from_pretrained(MODEL, drafter=drafter, max_batch=4)
    found = {}
    for name in names:
        forced(sampler, name, unseen_prompts()[100:148], least_rows=4, max_new_tokens=190)
        steps = np.hstack([x.counts for x in sampler._speculator.strategy_policy.every_launch])
        found[name] = steps[:, steps.all(0)].mean()
    return found


def shared_prefix(drafter, count=16, length=3000):
    """Seconds to prefill prompts of `length` and 20 more tokens, and sample one token for each."""
    rng, sampler = np.random.default_rng(0), Sampler.from_pretrained(MODEL)

    def tokens(size):
        return rng.integers(1000, 40_000, size).tolist()

    def seconds(is_shared):
        start = tokens(length)
        prompts = [(start if is_shared else tokens(length)) + tokens(20) for _ in range(count)]
        return timed(sampler.generate, prompts, max_new_tokens=1)[1]

    seconds(is_shared=True)  # It compiles.
    found = {"shared": seconds(is_shared=True), "unrelated": seconds(is_shared=False)}
    return found | {"ratio": found["shared"] / found["unrelated"]}


def one_at_a_time(drafter):
    """Whole calls at batch 1, prefill included."""
    sampler, found = Sampler.from_pretrained(MODEL, drafter=drafter), {}
    for name in ("plain", "ngram", "chain", "tree"):
        forced(sampler, name, unseen_prompts()[-1], max_new_tokens=190, eos_token_ids=[])
        found[name] = np.zeros(3)
    for i, name in itertools.product(range(8), found):
        (done,), seconds = timed(
            forced, sampler, name, unseen_prompts()[i], max_new_tokens=190, seed=i
        )
        found[name] += len(done.token_ids), done.steps, seconds
    plain = found["plain"][0] / found["plain"][2]
    return {
        name: {
            "tokens_per_step": tokens / steps,
            "tokens_per_second": tokens / seconds,
            "speed_up": tokens / seconds / plain,
        }
        for name, (tokens, steps, seconds) in found.items()
    }


def by_batch_size(drafter):
    """Tokens a second while decoding 64 tokens for each row."""
    sampler, found = Sampler.from_pretrained(MODEL, drafter=drafter), {}
    for batch, name in itertools.product((1, 2, 4, 8, 16, 32), ("plain", "chain")):
        forced(sampler, name, unseen_prompts()[:batch], max_new_tokens=64, eos_token_ids=[])
        found.setdefault(batch, {})[name] = sampler._speculator.strategy_policy.tokens_per_second(
            batch
        )
    return found


def exactness(drafter):
    """Where a completion first differs from plain decoding's in a batch of one."""
    found = {}
    for dtype in ("float32", "bfloat16"):
        load = functools.partial(Sampler.from_pretrained, MODEL, dtype=dtype, drafter=drafter)
        samplers = [load(max_batch=size) for size in (1, 2)]
        same = flips = 0
        for temperature in (0, 1):
            reference = None
            for sampler, name in itertools.product(samplers, ("plain", "ngram", "chain", "tree")):
                done = forced(
                    sampler, name, unseen_prompts()[:2], max_new_tokens=32, temperature=temperature
                )
                for ours, theirs in zip(done, reference or (), strict=False):
                    pairs = zip(ours.token_ids, theirs.token_ids, strict=False)
                    same += sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
                    flips += ours.token_ids != theirs.token_ids
                reference = reference or done
        found[dtype] = {"tokens_before_a_flip": same, "flips": flips}
    return found


def one_long_row(drafter):
    """Seconds to decode 64 tokens for 31 short rows and one of 6,000, together and apart."""
    policy = Policy(HFCheckpoint(MODEL))
    engine = Engine(policy, Speculator(policy))
    (long,) = job.requests([1024], 6000, policy.config.vocab_size)
    engine.add([long])
    engine.step()
    engine.pause(long)  # It keeps its pages, so it is prefilled only once.

    def seconds(short_rows, with_long):
        short = job.requests([8 + 64] * short_rows, 48, policy.config.vocab_size)
        engine.add(short)
        if with_long:
            engine.resume(long)
        engine.step()
        _, spent = timed(lambda: [engine.step() for _ in range(8)])
        if with_long:
            engine.pause(long)
        return spent

    cases = {"together": (31, True), "short": (31, False), "long": (0, True)}
    rounds = [{name: seconds(*case) for name, case in cases.items()} for _ in range(3)]
    found = {name: statistics.median(x[name] for x in rounds) for name in cases}
    return found | {"ratio": found["together"] / (found["short"] + found["long"])}


if __name__ == "__main__":
    parts = {
        fn.__name__: fn
        for fn in (
            against_transformers,
            tokens_per_pass,
            shared_prefix,
            one_at_a_time,
            by_batch_size,
            one_long_row,
            exactness,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        print(json.dumps({part: parts[part](args.drafter)}), flush=True)
