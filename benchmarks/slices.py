"""Runs jobs in turns of half a second: each has the machine alone, and all meet one noise."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import signal
import time

import numpy as np
import psutil


def run(fn, jobs):
    """For each job: `fn(*job)`, and a function from `time.monotonic()` to the job's own seconds."""
    with contextlib.ExitStack() as stack:
        context, running = multiprocessing.get_context("spawn"), []
        for job in jobs:
            pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context))
            process = psutil.Process(pool.submit(os.getpid).result())
            stack.callback(_send, process, signal.SIGCONT)
            _send(process, signal.SIGSTOP)
            running.append((process, pool.submit(fn, *job), []))
        while not all(future.done() for _, future, _ in running):
            for process, future, turns in running:
                if not future.done():
                    _send(process, signal.SIGCONT)
                    started = time.monotonic()
                    time.sleep(0.5)
                    _send(process, signal.SIGSTOP)
                    turns.append((started, time.monotonic()))
        return [(future.result(), _clock(np.array(turns))) for _, future, turns in running]


def _send(process, number):
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def _clock(turns):
    lengths = turns[:, 1] - turns[:, 0]
    own = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], 1)
    return functools.partial(np.interp, xp=turns.ravel(), fp=own.ravel())
