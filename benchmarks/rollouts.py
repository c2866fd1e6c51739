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

from benchmarks.forcing import Always, Turns
from benchmarks.probes import timed
from jdelta.drafter import eagle, files
from jdelta.drafter.ngram import Ngrams
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl import Sampler, tasks
from jdelta.rl.recipe import DEFAULT_MODEL as MODEL
from jdelta.rl.rollout import prompts as prompting
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.speculation import CHAIN, NGRAM, TREE, Speculation
from jdelta.rl.rollout.steps import PLAIN

STRATEGIES = {"plain": PLAIN, "ngram": NGRAM, "chain": CHAIN, "tree": TREE}
TEMPERATURE = 0.9


@functools.cache
def unseen_prompts():
    """From the stream that `jdelta drafter train` reads, far beyond where it stops."""
    return list(itertools.islice(tasks.word_problems(0), 10_000, 10_200))


def forced(sampler, name, prompts, **options):
    """Completions under one strategy. The n-gram drafter forgets what earlier calls showed it."""
    sampler._speculation.tuner, sampler._speculation.ngrams = Always(STRATEGIES[name]), Ngrams()
    return sampler.generate(prompts, **{"seed": 0, "temperature": TEMPERATURE} | options)


def against_transformers(drafter):
    """Milliseconds a step: the time for 41 tokens less that for one. Their faster dtype counts."""
    import torch
    import transformers

    dtypes, load = ("bfloat16", "float32"), transformers.AutoModelForCausalLM.from_pretrained
    ours = {f"jdelta {dtype}": Sampler.from_pretrained(MODEL, dtype=dtype) for dtype in dtypes}
    theirs = {f"transformers {dtype}": load(MODEL, dtype=dtype) for dtype in dtypes}
    prompt = prompting.Encoder(Checkpoint(MODEL)).encode(unseen_prompts()[0], "")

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


def one_at_a_time(drafter):
    """Whole calls at batch 1, prefill included."""
    sampler, found = Sampler.from_pretrained(MODEL, drafter=drafter), {}
    for name in STRATEGIES:
        forced(sampler, name, unseen_prompts()[-1], max_new_tokens=100, eos_token_ids=[])
        found[name] = np.zeros(3)
    for i, name in itertools.product(range(8), STRATEGIES):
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
    """Tokens a second while decoding 32 tokens for each row."""
    sampler, found = Sampler.from_pretrained(MODEL, drafter=drafter), {}
    for batch, name in itertools.product((1, 2, 4, 8, 16, 32), ("plain", "chain")):
        forced(sampler, name, unseen_prompts()[:batch], max_new_tokens=32, eos_token_ids=[])
        found.setdefault(batch, {})[name] = (
            sampler._speculation.tuner.tokens / sampler._speculation.tuner.seconds
        )
    return found


def exactness(drafter):
    """Where a completion first differs from plain decoding's in a batch of one."""
    found = {}
    for dtype in ("float32", "bfloat16"):
        sampler, same, flips = Sampler.from_pretrained(MODEL, dtype=dtype, drafter=drafter), 0, 0
        for temperature in (0, 1):
            reference = None
            for sampler._max_batch, name in itertools.product((1, 2), STRATEGIES):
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


def whole_rollouts(drafter):
    """Seconds for a prompt's 8 completions of up to 190 tokens, with the switch off and on.

    It is in fp32, so that all sample the same tokens.
    """
    policy, trained = Policy(Checkpoint(MODEL), "float32"), files.load(drafter)[0]
    untrained = eagle.initial(trained.config, trained.vocab)
    drafters = {"off": None, "trained": trained, "random": untrained}
    turns = Turns({name: Speculation(policy, drafter) for name, drafter in drafters.items()})
    found, lengths = {name: [] for name in drafters}, []
    for seed in range(4):
        options = {"n": 8, "max_new_tokens": 190, "temperature": TEMPERATURE, "seed": seed}
        results = turns.run(
            lambda s, o=options: Sampler(policy, s).generate(unseen_prompts()[20 + o["seed"]], **o)
        )
        for name, (done, seconds) in results.items():
            tokens, steps = sum(len(c.token_ids) for c in done), max(c.steps for c in done)
            found[name].append({"seconds": seconds, "tokens": tokens, "steps": steps})
        lengths += [len(c.token_ids) for c in results["off"][0]]
    return found | {"length_deciles": np.percentile(lengths, range(0, 101, 10)).tolist()}


if __name__ == "__main__":
    parts = {
        fn.__name__: fn
        for fn in (against_transformers, one_at_a_time, by_batch_size, exactness, whole_rollouts)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        print(json.dumps({part: parts[part](args.drafter)}), flush=True)
