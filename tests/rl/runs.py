"""Short runs of the trainer, with real workers, on a tiny model."""

import contextlib
import dataclasses
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from jdelta.rl import GRPOConfig, GRPOTrainer
from jdelta.rl.rollout.workers import worker
from tests.engine.samplers import MODEL

ROWS = [{"prompt": [5 + i, 6, 7], "bound": 48} for i in range(6)]
ARGS = GRPOConfig(
    max_steps=8,
    learning_rate=1e-2,
    lr_scheduler_type="constant",
    per_device_train_batch_size=16,
    max_completion_length=8,
    dtype="float32",
    save_steps=3,
)
_TRAINERS = inspect.signature(GRPOTrainer).parameters


def low_ids(completion_ids, bound):
    return [np.mean(np.less(ids, most)) for ids, most in zip(completion_ids, bound, strict=True)]


def trainer(folder, reward=low_ids, rows=ROWS, model=MODEL, **options):
    """Takes the keywords of both the trainer and its settings."""
    own = {name: options.pop(name) for name in list(options) if name in _TRAINERS}
    args = dataclasses.replace(ARGS, output_dir=str(folder), **options)
    return GRPOTrainer(model, reward, args, rows, **own)


def train(folder, reward=low_ids, resume=False, **options):
    return trainer(folder, reward, **options).train(resume)


def column(history, name="reward"):
    return [step[name] for step in history if name in step]


def saved(folder):
    """The steps of a run's whole checkpoints."""
    return sorted(int(x.name) for x in folder.glob("checkpoints/*") if x.name.isdecimal())


def workers(parent=None):
    return [
        p for p in psutil.Process(parent).children() if "workers.launch" in " ".join(p.cmdline())
    ]


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Clock:
    """Stands in for `time.monotonic`."""

    def __init__(self):
        self._real = time.monotonic
        self.ahead = 0.0

    def __call__(self):
        return self._real() + self.ahead


class WorkerThread:
    """Stands in for `LocalWorkers`, with one real worker that has only the store."""

    def __init__(self, url, args):
        mailbox, job = worker.await_job(url)
        name = worker.new_name("local-0")
        self._stack = stack = contextlib.ExitStack()
        ours = stack.enter_context(worker.joined(mailbox, job, name, job.rollout.sampler_mesh))
        self._working = stack.enter_context(ThreadPoolExecutor(1)).submit(ours.work)
        stack.callback(ours.stop)

    def exited(self):
        if self._working.done():
            self._working.result()
        return set()

    def replace(self, stuck):
        raise AssertionError(f"{stuck} is overdue")

    def close(self):
        self._stack.close()
