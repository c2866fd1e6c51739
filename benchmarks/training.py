"""GRPO on SmolLM2: a step beside TRL's, exact repeats, and idle training on a task with a tail.

    python -m benchmarks.training runs/training runs/drafter

The comparison with TRL needs the `compare` extra.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import pathlib
import re
import statistics
import time

import numpy as np

from benchmarks import rollouts, slices
from jdelta.rl import GRPOTrainer, Sampler, recipe, tasks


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
    """In fp32: plain; with speculation; and killed during step 4, then resumed from step 2."""
    settings = {"dtype": "float32", "max_steps": 4}
    plain = train(folder / "plain", **settings)
    speculating = train(folder / "speculating", drafter=drafter, train_drafter=False, **settings)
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


def concludes(completions):
    """1 for ending on a number. It leaves the lengths as varied as they were."""
    return [bool(re.search(r"\d\W*$", completion[0]["content"])) for completion in completions]


def tail_run(folder, options):
    """Returns when each step ended, and the metrics."""
    rows = [{"prompt": prompt} for prompt in itertools.islice(tasks.word_problems(1), 100)]
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    sampling = {"num_generations": 4, "max_completion_length": 190, "temperature": 0.9}
    settings, ends = {"workers": 2, "dtype": "float32"} | batch | sampling | options, []
    history = train(folder, rows, concludes, lambda _: ends.append(time.monotonic()), **settings)
    return ends, history


def long_tail(folder, drafter, steps=6):
    """Two workers on word problems: with no drafter, a frozen one, and one that they train.

    In fp32 all three sample the same tokens. The last two share the machine in short slices, and
    there is not the memory for a third. Times are for each step after the first.
    """
    plain, frozen = {"max_steps": steps}, {"drafter": drafter, "train_drafter": False}
    runs = {"plain": plain, "frozen": plain | frozen, "trained": plain | {"drafter": drafter}}
    found = {}
    for names in (["plain"], ["frozen", "trained"]):
        results = slices.run(tail_run, [(folder / name, runs[name]) for name in names])
        for name, ((ends, history), clock) in zip(names, results, strict=True):
            sampled = np.add(ends[:-1], column(history[1:], "rollout/seconds"))
            found[name] = {
                "step_seconds": np.diff(clock(ends)).tolist(),
                "rollout_seconds": (clock(sampled) - clock(ends[:-1])).tolist(),
                "mean_length": column(history, "completions/mean_length"),
                "max_length": column(history, "completions/max_length"),
                "acceptance_length": column(history, "rollout/acceptance_length"),
                "drafter_version": column(history, "rollout/drafter_version"),
            }
    for name, path in {"frozen": drafter, "trained": folder / "trained" / "drafter"}.items():
        sampler = Sampler.from_pretrained(folder / "trained" / "model", drafter=path)
        done = rollouts.forced(sampler, "chain", rollouts.unseen_prompts()[:16], max_new_tokens=80)
        tokens = sum(len(completion.token_ids) for completion in done)
        found[name]["final_tokens_per_step"] = tokens / sum(c.steps for c in done)
    return found


if __name__ == "__main__":
    parts = {fn.__name__: fn for fn in (against_trl, repeats, long_tail)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("drafter", help="From `jdelta drafter train`.")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        print(json.dumps({part: parts[part](args.folder / part, args.drafter)}), flush=True)
