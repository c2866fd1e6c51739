"""Agentic runs on SmolLM2: episodes beside lockstep, learning to use a tool, and weights in flight.

python -m benchmarks.agents runs/agents [pace] [instant] [learning] [flight] [equal_work]
"""

import argparse
import asyncio
import itertools
import json
import os
import pathlib
import re
import subprocess
import sys
import time

import numpy as np

from jdelta.cli import recipe
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, GRPOTrainer, tasks

MODEL = recipe.DEFAULT_MODEL
TURNS = 5


def calling_at_every_turn(name):
    """A response template by which all that a model says is the `text` of a call."""
    call = {"type": "function", "function": {"name": name, "arguments": {"text": "{content}"}}}
    return {
        "start_anchor_pattern": r"\Z",
        "fields": {"tool_calls": {"repeats": True, "transform": call}},
    }


def column(history, name):
    return [step[name] for step in history]


class Gate:
    """Opens whenever all episodes that are still going are waiting at it."""

    def __init__(self):
        self.going = 0
        self._waiting = []

    async def wait(self):
        self._waiting.append(opened := asyncio.Event())
        self._open_if_full()
        await opened.wait()

    def leave(self):
        self.going -= 1
        self._open_if_full()

    def _open_if_full(self):
        if len(self._waiting) == self.going:
            for opened in self._waiting:
                opened.set()
            self._waiting = []


def pace(folder, episodes=32, delays=((1.0, 0), (1.0, 1), (1.0, 2), (0.5, 0))):
    """The same episodes and the same delays, with and without a gate before and after the tools.

    So lockstep has all else: pages that are kept, and a turn's tools all running at once.
    """
    gate, now = Gate(), {}

    class Quiz:
        def reset(self, number, **_):
            self._number, self._turns = number, itertools.count()
            self._rng = np.random.default_rng([now["repeat"], next(now["episodes"][number])])

        async def ask(self, text: str) -> str:
            """Gives the next question.

            Args:
                text: The answer to the last.
            """
            delay = now["median"] * np.exp(now["sigma"] * self._rng.normal())
            if now["lockstep"]:
                await gate.wait()
            await asyncio.sleep(delay)
            if now["lockstep"]:
                await gate.wait()
            return f"What is {self._number + 2} + {next(self._turns) + 11}?"

        async def get_reward(self):
            gate.leave()
            return 0

    tokenizer = HFCheckpoint(MODEL, lazy=True).tokenizer
    tokenizer.chat_template = tasks.CHATML.replace(
        "message.role", "message.role | replace('tool', 'user')"
    )
    tokenizer.response_template = calling_at_every_turn("ask")
    system = {"role": "system", "content": "Answer in one short sentence."}
    rows = [
        {"prompt": [system, *row["prompt"]], "number": number}
        for number, row in enumerate(tasks.arithmetic()[: episodes // 8])
    ]
    found = {}

    def timed(lockstep, median=0.0, sigma=0.0, repeat=0):
        numbers = [itertools.count(8 * group) for group in range(len(rows))]
        now.update(lockstep=lockstep, median=median, sigma=sigma, repeat=repeat, episodes=numbers)
        gate.going = episodes
        started = time.perf_counter()
        found["metrics"] = trainer.evaluate(rows)
        return time.perf_counter() - started

    def measure():
        for lockstep in (True, False, False):  # These compile.
            timed(lockstep, median=0.5 * (not lockstep), sigma=1.0)
        found["no delays"] = [[timed(lockstep) for lockstep in (True, False)] for _ in range(2)]
        turn = found["turn"] = found["no delays"][0][0] / TURNS
        for sigma, repeat in delays:
            pair = [timed(lockstep, turn, sigma, repeat) for lockstep in (True, False)]
            found.setdefault(f"sigma {sigma}", []).append([*pair, pair[0] / pair[1]])
            print(found, file=sys.stderr, flush=True)

    class Measuring:
        def on_train_begin(self, args, state, control, **_):
            measure()
            control.should_training_stop = True

    args = GRPOConfig(
        str(folder),
        per_device_train_batch_size=episodes,
        max_completion_length=256,
        max_tool_calling_iterations=TURNS - 1,
        temperature=0.7,
        save_steps=0,
    )
    trainer = GRPOTrainer(
        MODEL, None, args, rows, None, tokenizer, callbacks=[Measuring()], environment_factory=Quiz
    )
    trainer.train()
    return found


def instant(folder):
    """The part of `pace` in which tools take no time."""
    return pace(folder, delays=())


def learning(folder, held_out=32):
    """The built-in task with its own settings, and two episodes for each of some unseen rows."""
    settings = {"task": "products", "output_dir": str(folder), "save_steps": 0}
    task, args = recipe.load(None, settings | {"num_generations_eval": 2})
    rows = task.rows()
    trainer = GRPOTrainer(
        task.model,
        task.rewards(),
        args,
        rows[held_out:],
        rows[:held_out],
        task.tokenizer(),
        tools=task.tool_functions(),
    )
    before = trainer.evaluate()
    history = trainer.train()
    return {"before": before, "after": trainer.evaluate(), "reward": column(history, "reward")}


def correct(completions, answer):
    """The answer may be anywhere. If it had to be last, the tail would be gone in ten steps."""
    return [
        str(right) in re.findall(r"\d+", completion[0]["content"])
        for completion, right in zip(completions, answer, strict=True)
    ]


def on_core(index, cache, *arguments):
    core = sorted(os.sched_getaffinity(0))[index]
    command = [sys.executable, "-m", "jdelta", *map(str, arguments)]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    return subprocess.Popen(command, env=env, preexec_fn=lambda: os.sched_setaffinity(0, [core]))


def race(folder, *own_flags, steps=20, staleness=4, limit=512):
    """Two runs in turn, each with a core for its trainer and a core for its worker.

    Each begins with an empty compilation cache, so neither gains from the other's.
    """
    found = {}
    for most in (staleness, 0):
        run, cache = folder / str(most), folder / f"compiled-{most}"
        settings = {
            "output-dir": run,
            "reward": f"{__file__}:correct",
            "max-steps": steps,
            "max-completion-length": limit,
            "max-staleness": most,
            "workers": 0,
            "save-steps": 0,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with (
            on_core(0, cache, "train", *flags, *own_flags) as trainer,
            on_core(1, cache, "worker", run) as worker,
        ):
            if trainer.wait():
                worker.kill()
        history = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
        names = ["reward", "step_time", "completions/mean_length", "completions/max_length"]
        names += ["rollout/mean_staleness", "rollout/max_staleness", "rollout/mixed_ratio"]
        found[most] = {name: column(history, name) for name in [*names, "sync/sampler_paused"]}
    found["speed_up"] = sum(found[0]["step_time"]) / sum(found[staleness]["step_time"])
    return found


def flight(folder):
    return {seed: race(folder / str(seed), f"--seed={seed}") for seed in (42, 43)}


def equal_work(folder):
    """Runs that learn drift to different lengths. At this rate, both keep the first policy's."""
    return race(folder, "--learning-rate=1e-12", steps=10)


def main():
    parts = {part.__name__: part for part in (pace, instant, learning, flight, equal_work)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        print(json.dumps({name: parts[name](arguments.folder / name)}), flush=True)


if __name__ == "__main__":
    main()
