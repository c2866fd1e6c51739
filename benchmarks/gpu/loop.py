"""A training loop that publishes every step, beside the publisher's background work.

A GPU has one compute stream. Background work that launched anything would crawl behind the
training step, and `publish` would then wait for it. So the step here keeps the device busy: it is
one program with the matrix products of 16,384 tokens, and then an update of 1% of the weights.
"""

import math
import pathlib
import shutil
import statistics
import tempfile
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import job as jobs
from benchmarks import probes
from jdelta.store import retention
from jdelta.store.kv import Store
from jdelta.store.stream import Stream

STEPS = 120
SNAPSHOTS = (50, 100)  # The versions that get one by default.
COMPACT_STEPS = 5
# The most that the stream holds: two whole copies in bf16, and 70 deltas of 1.5 bytes a change.
DISK_BYTES_PER_WEIGHT = 2 * 2 + 70 * 1.5 * jobs.CHANGED


class Span(NamedTuple):
    """When something ran, in Unix time, which is what files have too."""

    start: float
    end: float  # Infinite while it is under way.

    @property
    def seconds(self):
        return self.end - self.start

    def overlaps(self, others):
        return any(self.start <= other.end and other.start <= self.end for other in others)


class Loop:
    """A trainer of random weights, which notes when each of its steps and publishes ran."""

    def __init__(self, job, toy):
        tokens, width = (16, 256) if toy else (16384, 8192)
        # For each weight and token, a model's two passes take 6 operations and a product takes 2.
        self._products = max(3 * job.weights // width**2, 1)
        keys = jax.random.split(jax.random.key(0))
        self._hidden = jax.random.normal(keys[0], (tokens, width), jnp.bfloat16)
        self._matrix = jax.random.normal(keys[1], (width, width), jnp.bfloat16) * width**-0.5
        self._params = jax.block_until_ready(job.random())
        self._updates = 0
        self.steps = []
        self.publishes = []

    def warm_up(self, publisher):
        """Publishes versions 0 and 1, which compile and so do not count, and yields their times."""
        for label in ("first publish, s", "second publish, s"):
            self.step()
            yield label, probes.timed(lambda: self.publish(publisher).result())[1]
        self.steps.clear()
        self.publishes.clear()

    def step(self):
        started = time.time()
        hidden = _multiply(self._hidden, self._matrix, self._products)
        self._params = jobs.step(self._params, self._updates)
        self._updates += 1
        hidden.block_until_ready()  # Or the pause of `publish` would include the step's time.
        self.steps.append(Span(started, time.time()))

    def publish(self, publisher):
        started = time.time()
        future = publisher.publish(self._params)
        self.publishes.append(Span(started, time.time()))
        return future


def snapshots(toy):
    """The default settings, for 120 steps."""
    job = job_that_fits(jobs.TOY if toy else jobs.QWEN_7B)
    yield "weights, billions", job.weights / 1e9
    loop = Loop(job, toy)
    spans = {}  # Of each snapshot, from the return of its `publish` until its manifest is written.

    def note_finished():
        """Returns the versions whose snapshots have finished since the last call."""
        unfinished = {version for version, span in spans.items() if span.end == math.inf}
        written = {version: _snapshot_time(url, version) for version in unfinished}
        finished = {v: spans[v]._replace(end=end) for v, end in written.items() if end}
        spans.update(finished)
        return finished.keys()

    with tempfile.TemporaryDirectory() as url:
        with job.publisher(url) as publisher:
            yield from loop.warm_up(publisher)
            for version in range(2, STEPS + 1):
                loop.step()
                loop.publish(publisher)
                if version in SNAPSHOTS:
                    spans[version] = Span(loop.publishes[-1].end, math.inf)
                if SNAPSHOTS[0] in note_finished():
                    # As `jdelta gc --keep 1` does, so that the disk never holds three copies.
                    retention.collect(Stream(Store(url)), keep=1)
                yield "steps", version
                yield from summary(loop.steps, loop.publishes, spans, "snapshot")
        note_finished()
    yield from summary(loop.steps, loop.publishes, spans, "snapshot")
    yield from probes.peak_gpu_memory(jax.devices()[0])
    missing = [version for version, span in spans.items() if span.end == math.inf]
    assert not missing, f"versions {missing} got no snapshot"


def compact(toy):
    """A few steps with the `compact` codec, which reads the whole baseline for every delta."""
    job = job_that_fits(jobs.TOY if toy else jobs.QWEN_7B)
    yield "weights, billions", job.weights / 1e9
    loop = Loop(job, toy)
    futures = {}

    def spans():
        return {
            version: Span(
                publish.end,
                publish.end + (future.result().timings.upload if future.done() else math.inf),
            )
            for (version, future), publish in zip(futures.items(), loop.publishes, strict=True)
        }

    with tempfile.TemporaryDirectory() as url, job.publisher(url, codec="compact") as publisher:
        yield from loop.warm_up(publisher)
        for version in range(2, COMPACT_STEPS + 1):
            loop.step()  # Only the first of these has no delta beside it.
            futures[version] = loop.publish(publisher)
            yield "steps", version
            yield from summary(loop.steps, loop.publishes, spans(), "compact delta")
    yield from summary(loop.steps, loop.publishes, spans(), "compact delta")
    yield from probes.peak_gpu_memory(jax.devices()[0])


def summary(steps, publishes, background, kind):
    """Yields the figures so far. `background` has the span of each version's work of that kind."""
    work = background.values()
    beside = {step for step in steps if step.overlaps(work)}
    for label, statistic, spans in [
        ("median pause", statistics.median, publishes),
        ("worst pause", max, publishes),
        (f"worst pause beside a {kind}", max, [x for x in publishes if x.overlaps(work)]),
        (f"median step with no {kind}", statistics.median, set(steps) - beside),
        (f"median step beside a {kind}", statistics.median, beside),
    ]:
        if spans:
            yield f"{label}, ms", 1e3 * statistic(span.seconds for span in spans)
    for version, span in background.items():
        seconds = "unfinished" if span.end == math.inf else span.seconds
        yield f"{kind} of version {version}, s", seconds


def job_that_fits(model):
    """The model's job, with only as many of its layers as the disk has room for."""
    free = shutil.disk_usage(tempfile.gettempdir()).free
    for layers in range(model["num_hidden_layers"], 0, -1):
        job = jobs.Job(model | {"num_hidden_layers": layers})
        if job.weights * DISK_BYTES_PER_WEIGHT < 0.9 * free:
            return job
    raise OSError(f"TMPDIR has only {free / 1e9:.1f} GB free; set it to a larger disk")


def _snapshot_time(url, version):
    """When a snapshot was committed, or None. `docs/format.md` gives the manifest's place."""
    manifests = pathlib.Path(url).glob(f"*/snapshots/{version:012d}/manifest")
    return next((manifest.stat().st_mtime for manifest in manifests), None)


@jax.jit(static_argnums=2)
def _multiply(hidden, matrix, count):
    return jax.lax.fori_loop(0, count, lambda _, x: jnp.sin(2 * (x @ matrix)), hidden)
