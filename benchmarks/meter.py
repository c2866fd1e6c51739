"""What a stretch of code costs the host, from running it on a CPU with the `xla` backend.

Launches and blocking reads are the same on any device. Host time is the CPU time of Python's
threads, so it leaves out the programs, which a GPU would run itself.
"""

import contextlib
import dataclasses
import pathlib
import sys
import tempfile
import threading
import time
from unittest import mock

import jax
import numpy as np

from jdelta.backends.device.scanner import DeviceScanner, SlabCopy
from jdelta.sync.writer import StreamWriter
from jdelta.weights import patch
from jdelta.weights.replica import Replica

_LAUNCH = "CommonPjRtLoadedExecutable::ExecutePrepare"  # The profiler's name for one.


@dataclasses.dataclass
class Cost:
    launches: int = 0
    reads: int = 0  # That block, however soon the array is ready.
    uploads: int = 0  # Arrays.
    seconds: float = 0
    exposed_seconds: float = 0  # Of those, before the first launch and after the last read.


@contextlib.contextmanager
def timed():
    cost = Cost()
    marks = []  # The clocks, where the device first gets work and whenever it has finished.

    def marking(owner, name, *, is_start):
        method = getattr(owner, name)

        def marked(*args, **options):
            if is_start and not marks:
                marks.append(_thread_seconds())
            result = method(*args, **options)
            if not is_start:
                marks.append(_thread_seconds())
            return result

        return mock.patch.object(owner, name, marked)

    with (
        _background_held(),
        marking(SlabCopy, "advance", is_start=True),
        marking(DeviceScanner, "finish", is_start=False),
        marking(patch, "apply", is_start=True),
        marking(Replica, "measure", is_start=False),
    ):
        before = _thread_seconds()
        yield cost
        after = _thread_seconds()
    cost.seconds = _between(before, after)
    cost.exposed_seconds = _between(before, marks[0]) + _between(marks[-1], after)


@contextlib.contextmanager
def counted():
    """Counting slows the host, so it is apart from timing."""
    cost = Cost()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 3
    with tempfile.TemporaryDirectory() as folder:
        with _background_held(), jax.profiler.trace(folder, profiler_options=options), _spied(cost):
            yield cost
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        events = (event for plane in planes for line in plane.lines for event in line.events)
        cost.launches = sum(event.name == _LAUNCH for event in events)


@contextlib.contextmanager
def _background_held():
    """A commit begins just before `publish` returns, and is no part of the pause."""
    go, commit = threading.Event(), StreamWriter.commit
    with mock.patch.object(StreamWriter, "commit", lambda *args: go.wait() and commit(*args)):
        try:
            yield
        finally:
            go.set()


@contextlib.contextmanager
def _spied(cost):
    """NumPy reads a CPU array through its buffer, and everything else through `_value`."""
    kind = type(jax.device_put(0))  # It launches nothing.

    def reading(fn):
        def spy(x, *args, **options):
            cost.reads += isinstance(x, kind)
            return fn(x, *args, **options)

        return spy

    def uploading(x, *args, **options):
        cost.uploads += sum(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(x))
        return device_put(x, *args, **options)

    device_put = jax.device_put
    with (
        mock.patch.object(np, "asarray", reading(np.asarray)),
        mock.patch.object(np, "array", reading(np.array)),
        mock.patch.object(kind, "_value", property(reading(kind._value.fget))),
        mock.patch.object(kind, "block_until_ready", reading(kind.block_until_ready)),
        mock.patch.object(jax, "device_put", uploading),
    ):
        yield


def _between(before, after):
    return sum(seconds - before.get(thread, 0) for thread, seconds in after.items())


def _thread_seconds():
    clocks = {thread: time.pthread_getcpuclockid(thread) for thread in sys._current_frames()}
    return {thread: time.clock_gettime(clock) for thread, clock in clocks.items()}
