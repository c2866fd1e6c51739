"""Steps with 1% changed, from fp32 master weights into the fused layout, through a folder."""

import statistics
import tempfile

import jax

from benchmarks import job as jobs
from benchmarks import probes
from benchmarks.gpu import checks
from jdelta.backends import choice
from jdelta.backends.device.kernels import XLA


def figures(toy):
    job = jobs.Job(jobs.TOY if toy else jobs.QWEN_7B)
    device = jax.devices()[0]
    name = "xla" if toy or choice.select(device, None).kernels is XLA else "pallas"
    yield "backend", name
    with (
        tempfile.TemporaryDirectory() as url,
        job.publisher(url, backend=name) as publisher,
        job.subscriber(url, backend=name) as subscriber,
    ):
        yield from measure(publisher, subscriber, job.random(), toy)
    yield from probes.peak_gpu_memory(device)


def measure(publisher, subscriber, params, toy):
    """Yields the figures of the first version, and after each later step the medians so far.

    It takes over `params`. The first step compiles, and does not count.
    """
    jax.block_until_ready(params)
    yield "first publish, s", probes.timed(lambda: publisher.publish(params).result())[1]
    yield "first sync, s", probes.timed(subscriber.sync)[1]
    steps = []
    for number in range(2 if toy else 6):
        params = jobs.step(params, number)
        steps.append(_step(publisher, subscriber, params))
        if number:
            yield "steps", number
            for label in steps[0]:
                yield label, statistics.median(step[label] for step in steps[1:])


def _step(publisher, subscriber, params):
    sent, publishing = probes.timed(lambda: publisher.publish(params).result())
    _, fetching = probes.timed(lambda: subscriber.prefetch(sent.version).result())
    got, syncing = probes.timed(subscriber.sync, sent.version)
    checks.synced(sent, got)
    return {
        "trainer paused, ms": 1e3 * sent.timings.paused,
        "coding and upload, ms": 1e3 * sent.timings.upload,
        "prefetch, ms": 1e3 * fetching,
        "sampler paused, ms": 1e3 * got.paused,
        "whole step, ms": 1e3 * (publishing + fetching + syncing),
        "changed, %": 100 * sent.changed / sent.elements,
        "sent, MB": sent.bytes / 1e6,
    }
