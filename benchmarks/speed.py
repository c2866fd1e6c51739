"""Encoding and applying in memory, beside the peers. Contenders take turns; times are medians."""

import contextlib
import dataclasses
import itertools
import pathlib
import statistics
import tempfile

import numpy as np
import orbax.checkpoint as ocp

import jdelta
from benchmarks import peers, probes


@dataclasses.dataclass
class Ours:
    codec: str
    verifies = True

    def encode(self, old, new):
        return jdelta.diff(old, new, codec=self.codec).to_bytes()

    def apply(self, weights, data):
        jdelta.apply(weights, jdelta.Delta.from_bytes(data), donate=True)


CODECS = ("fast", "compact")
CONTENDERS = {codec: Ours(codec) for codec in CODECS} | peers.PEERS


def copy(tree):
    return {name: x.copy() for name, x in tree.items()}


def check(got, want):
    if not all(
        np.array_equal(got[name].view(np.uint16), x.view(np.uint16)) for name, x in want.items()
    ):
        raise AssertionError("wrong weights")


def floor(old, new):
    """Only reads both versions."""
    peers.each(
        lambda x: np.bitwise_or.reduce(x.reshape(-1).view(np.uint64)),
        [*old.values(), *new.values()],
    )


def in_memory(old, new, rounds):
    """A round before the timed ones warms up, checks the result and measures memory."""
    weights, found = copy(old), {}
    times = {name: [] for name in (*CONTENDERS, "floor")}

    def reset():
        peers.each(
            lambda name: np.copyto(weights[name].view(np.uint16), old[name].view(np.uint16)), old
        )

    for name, method in CONTENDERS.items():
        reset()
        data, encoding = probes.peak(method.encode, old, new)
        _, applying = probes.peak(method.apply, weights, data)
        check(weights, new)
        found[name] = {
            "bytes": len(data),
            "verifies": method.verifies,
            "peak_bytes": max(encoding, applying),
        }
    for _ in range(rounds):
        times["floor"].append(probes.timed(floor, old, new)[1])
        for name, method in CONTENDERS.items():
            reset()
            data, seconds = probes.timed(method.encode, old, new)
            times[name].append((seconds, probes.timed(method.apply, weights, data)[1]))
    for name in CONTENDERS:
        found[name] |= dict(zip(("encode", "apply"), np.median(times[name], 0), strict=True))
    return found | {"floor": {"encode": statistics.median(times["floor"])}}


def orbax(tree):
    """A full copy, saved to a local folder and restored."""
    with tempfile.TemporaryDirectory() as folder:
        checkpointer, path = ocp.PyTreeCheckpointer(), pathlib.Path(folder, "step")
        _, saving = probes.timed(checkpointer.save, path, tree)
        restored, restoring = probes.timed(checkpointer.restore, path)
        check(restored, tree)
        size = probes.on_disk(path)
    return {"bytes": size, "verifies": False, "encode": saving, "apply": restoring}


@contextlib.contextmanager
def _linked(old, codec):
    """Gives the size of a snapshot, and a function that publishes a tree and syncs to it."""
    with (
        tempfile.TemporaryDirectory() as url,
        jdelta.Publisher(url, codec=codec, snapshot_every=None) as publisher,
    ):
        first = publisher.publish(old).result()
        subscriber = jdelta.Subscriber(url, like=copy(old), adopt=True)
        subscriber.sync()

        def step(tree):
            sent, publishing = probes.timed(lambda: publisher.publish(tree).result())
            _, fetching = probes.timed(lambda: subscriber.prefetch(sent.version).result())
            got, syncing = probes.timed(subscriber.sync, sent.version)
            return sent.bytes, sent.timings.paused, got.paused, publishing + fetching + syncing

        yield first.bytes, step


def through_a_folder(pairs, codec, rounds):
    """For each pair, a publisher and a subscriber go back and forth. The pairs take turns."""
    found, steps, rows = {}, {}, {name: [] for name in pairs}
    with contextlib.ExitStack() as stack:
        for name, (old, new) in pairs.items():
            size, steps[name] = stack.enter_context(_linked(old, codec))
            steps[name](new)
            found[name] = {"snapshot_bytes": size, "peak_bytes": probes.peak(steps[name], old)[1]}
        for turn, name in itertools.product(range(1, rounds + 1), pairs):
            rows[name].append(steps[name](pairs[name][turn % 2]))
    fields = "bytes", "trainer_paused", "sampler_paused", "seconds"
    return {n: found[n] | dict(zip(fields, np.median(rows[n], 0), strict=True)) for n in pairs}
