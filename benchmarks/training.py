"""GRPO on SmolLM2: a step beside TRL's, exact repeats, speculation in a tail, and idle training.

    python -m benchmarks.training runs/training runs/drafter

The comparison with TRL needs the `compare` extra.
"""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import pathlib
import re
import statistics
import sys
import tempfile
import time
import types
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax

from benchmarks import job, probes, rollouts
from jdelta.cli import recipe
from jdelta.drafter import files
from jdelta.engine.policy import Policy
from jdelta.engine.speculation import Speculator
from jdelta.models import sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, GRPOTrainer, Sampler, tasks
from jdelta.rl.grpo.packing import BatchShapes

LONG_TAIL_METRICS = (
    "rollout/seconds",
    "step_time",
    "rollout/acceptance_length",
    "rollout/speculating_ratio",
    "rollout/speculation_saved_seconds",
    "completions/mean_length",
)


def train(folder, rows=None, reward=tasks.arithmetic_reward, on_step=lambda _: None, **settings):
    _, args = recipe.load(None, {"output_dir": str(folder), "save_steps": 0} | settings)
    trainer = GRPOTrainer(
        recipe.DEFAULT_MODEL, reward, args, rows or tasks.arithmetic(), on_step=on_step
    )
    return trainer.train(resume_from_checkpoint=True)


def column(history, name):
    return [step[name] for step in history]


def against_trl(folder, drafter, steps=8):
    """They take turns, a step each. TRL has its fastest settings here: fp32, and no remat."""
    ours, theirs = multiprocessing.get_context("spawn").Pipe()
    peer = multiprocessing.get_context("spawn").Process(
        target=run_trl, args=(folder / "trl", theirs, steps)
    )
    peer.start()
    times, lengths, started = {"jdelta": [], "trl": []}, [], time.perf_counter()

    def take_turns(metrics):
        nonlocal started
        times["jdelta"].append(time.perf_counter() - started)
        ours.send(None)
        seconds, length = ours.recv()
        times["trl"].append(seconds)
        lengths.append((metrics["completions/mean_length"], length))
        started = time.perf_counter()

    ours.recv()
    train(folder / "jdelta", on_step=take_turns, max_steps=steps)
    peer.join()
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    return {
        "seconds": times,
        "lengths": lengths,
        "medians": medians,
        "speed_up": medians["trl"] / medians["jdelta"],
    }


def run_trl(folder, pipe, steps):
    import datasets
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        def on_train_begin(self, *args, **_):
            pipe.send(None)

        def on_step_begin(self, *args, **_):
            pipe.recv()
            self.started = time.perf_counter()

        def on_step_end(self, *args, **_):
            length = trainer._metrics["train"]["completions/mean_length"][-1]
            pipe.send((time.perf_counter() - self.started, length))

    settings = {
        "learning_rate": 1e-5,
        "per_device_train_batch_size": 16,
        "max_completion_length": 32,
    }
    fastest = {
        "bf16": False,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
    }
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    args = trl.GRPOConfig(
        folder,
        use_cpu=True,
        max_steps=steps,
        lr_scheduler_type="constant",
        **settings | fastest | quiet,
    )
    rows = datasets.Dataset.from_list(tasks.arithmetic())
    trainer = trl.GRPOTrainer(
        recipe.DEFAULT_MODEL, tasks.arithmetic_reward, args, rows, callbacks=[Turns()]
    )
    with contextlib.redirect_stdout(None):
        trainer.train()


def repeats(folder, drafter):
    """In fp32: plain; with speculation; and killed during step 4, then resumed from step 2.

    The batch is small enough for the switch to speculate on a CPU.
    """
    settings = {
        "rows": word_problems(),
        "reward": uses_digits,
        "dtype": "float32",
        "max_steps": 4,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 96,
    }
    plain = train(folder / "plain", **settings)
    speculating = train(folder / "speculating", drafter=drafter, train_drafter=False, **settings)
    if max(column(speculating, "rollout/acceptance_length")) == 1:
        raise RuntimeError("The switch never speculated, so the runs compare nothing.")
    victim = multiprocessing.get_context("spawn").Process(
        target=train, args=[folder / "killed"], kwargs=settings | {"save_steps": 2}
    )
    victim.start()
    log, saved = folder / "killed" / "metrics.jsonl", folder / "killed" / "checkpoints" / "2"
    while victim.is_alive() and not (saved.exists() and len(log.read_text().splitlines()) >= 3):
        time.sleep(0.1)
    victim.kill()
    resumed = train(folder / "killed", **settings)
    runs = {"plain": plain, "speculating": speculating, "resumed": resumed}
    names = "reward", "rollout/acceptance_length", "sync/trainer_digest"
    return {run: {name: column(history, name) for name in names} for run, history in runs.items()}


def long_completion(folder, drafter, tokens=10_000):
    """Peak memory of a process that takes a step of a toy model on one completion."""
    toy = job.Job(job.TOY)
    args = GRPOConfig(max_completion_length=tokens)
    checkpoint = types.SimpleNamespace(config=toy.config, params=lambda *_, **__: toy.random())
    shapes = BatchShapes.of(args, sharding.make_mesh(), 50, toy.config)
    episodes = job.episodes([tokens], 50, toy.config.vocab_size)
    learner = job.loaded_learner(checkpoint, args, shapes, episodes)
    learner.differentiate(1)
    learner.apply(args.learning_rate)
    jax.block_until_ready(learner.state)
    return {"peak_gib": probes.resident("VmHWM") / 2**30}


def concludes(completions):
    """1 for ending on a number. It leaves the lengths as varied as they were."""
    return [bool(re.search(r"\d\W*$", completion[0]["content"])) for completion in completions]


def word_problems():
    return [{"prompt": prompt} for prompt in itertools.islice(tasks.word_problems(1), 100)]


def long_tail(folder, drafter):
    """Whole runs of 10 steps of 8 completions of up to 1,024 tokens. Nothing is left out."""
    runs = {"off": {"drafter": "none"}, "trained": {"drafter": drafter}, "default": {}}
    return cold_runs(folder, runs.items(), steps=10)


def short_runs(folder, drafter):
    """Those runs' first two steps, which leave speculation no time to repay its compiling."""
    useless = {"drafter": "eagle", "train_drafter": False}
    runs = {"off": {"drafter": "none"}, "default": {}, "useless": useless}.items()
    return cold_runs(folder, [*runs, *reversed(runs)], steps=2)


def cold_runs(folder, runs, steps):
    """Times each run in a process of its own, from an empty compilation cache.

    Runs of one name are added up. In fp32 all sample the same.
    """
    totals, every_run = collections.defaultdict(collections.Counter), []
    folder.mkdir(parents=True, exist_ok=True)
    for name, settings in runs:
        with (
            tempfile.TemporaryDirectory(dir=folder.absolute()) as fresh,
            mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=f"{fresh}/cache"),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            run = pool.submit(train_long_tail, f"{fresh}/run", max_steps=steps, **settings)
            metrics = {key: column(run.result(), key) for key in LONG_TAIL_METRICS}
        print(name, metrics, file=sys.stderr, flush=True)
        every_run.append({"name": name} | metrics)
        totals[name].update({key: sum(metrics[key]) for key in LONG_TAIL_METRICS[:2]})
    off = totals["off"]
    speed_ups = {name: {key: off[key] / x[key] for key in x} for name, x in totals.items()}
    return {"runs": every_run, "totals": totals, "speed_up": speed_ups}


def train_long_tail(folder, **settings):
    return train(
        folder,
        word_problems(),
        concludes,
        dtype="float32",
        learning_rate=GRPOConfig.learning_rate,
        per_device_train_batch_size=8,
        gradient_checkpointing=True,
        max_completion_length=1024,
        temperature=0.9,
        **settings,
    )


def uses_digits(completions):
    """The share of digits, which draws the policy away from prose."""
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def moving_policy(folder, drafter, steps=20):
    """A chain's tokens a pass on the final policy, with and without idle training."""
    settings = {"max_steps": steps, "max_completion_length": 72, "temperature": 0.9}
    history = train(folder, word_problems(), uses_digits, drafter=drafter, **settings)
    first, last = (Policy(HFCheckpoint(x)) for x in (recipe.DEFAULT_MODEL, folder / "model"))
    warm, final = (files.load(x)[0] for x in (drafter, folder / "drafter"))
    return {
        "rewards": column(history, "reward"),
        "at the start": acceptance(first, warm),
        "frozen": acceptance(last, warm),
        "trained while idle": acceptance(last, final),
    }


def acceptance(policy, drafter):
    sampler = Sampler(policy, Speculator(policy, drafter))
    done = rollouts.forced(sampler, "chain", rollouts.unseen_prompts()[:32], max_new_tokens=72)
    return sum(len(c.token_ids) for c in done) / sum(c.steps for c in done)


if __name__ == "__main__":
    functions = long_completion, against_trl, repeats, long_tail, short_runs, moving_policy
    parts = {fn.__name__: fn for fn in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("drafter", help="From `jdelta drafter train`.")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        print(json.dumps({part: parts[part](args.folder / part, args.drafter)}), flush=True)
