"""Kills a publisher, a subscriber and two relays at random while they work on a real MinIO.

The weights are a function of the step, so the subscriber compares every version with the truth.
Needs `minio` on PATH.

    python -m benchmarks.soak --kills 200
"""

import argparse
import collections
import itertools
import json
import multiprocessing
import os
import pathlib
import random
import sys
import tempfile
import time

import numpy as np

from tests import servers

URL = "s3://streams/soak"
HANG_SECONDS = 90


def weights(step):
    """1.2 million words. Each changes once in 50 steps, and a small tensor at every step."""
    index = np.arange(400_000, dtype=np.uint32)
    noise = index * np.uint32(2654435761) >> np.uint32(9)
    tensors = {f"w{k}": (noise + (step + noise + k) // 50).astype(np.uint16) for k in range(3)}
    return tensors | {"dense": noise[:5000] * np.uint32(step + 1)}


def publish(progress):
    import jdelta
    from jdelta.format import packing

    packing.PART_BYTES = 4096  # Several parts for each version, so that a kill can fall between.
    with jdelta.Publisher(URL, snapshot_every=7, keep=30) as publisher:
        for step in itertools.count(max(progress[1] - 3, 0)):  # As if from an older checkpoint.
            publisher.publish(weights(step), step=step).result()
            progress[:] = progress[0] + 1, step


def subscribe(progress, urls):
    import jdelta

    subscriber, report = jdelta.Subscriber(urls, store_timeout=20), None
    while True:
        try:
            if report and report.version % 3 == 0:
                subscriber.prefetch()
            report = subscriber.sync()
            progress[:] = progress[0] + 1, report.version
        except (jdelta.StoreError, jdelta.FormatError) as error:  # Dead relays, or retention.
            print(f"subscriber: {error}"[:200], file=sys.stderr)
        if report:
            truth = weights(report.step)
            assert subscriber.version == report.version
            assert report.digest == jdelta.digest(truth)
            assert all(np.array_equal(subscriber.params[name], x) for name, x in truth.items())


def relay(progress, upstreams, port):
    from jdelta.cli.relay import relay

    sys.stdout = sys.stderr
    relay(upstreams, port=port, cache_mib=8)


class Role:
    """A process that is started again after each kill. `progress` is a count and a position."""

    def __init__(self, context, target, *args):
        self.progress = context.RawArray("q", 2)
        self._make = lambda: context.Process(
            target=target, args=(self.progress, *args), daemon=True
        )
        self.start()

    def start(self):
        self.process = self._make()
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()


def soak(kills, seed):
    from jdelta.store import retention
    from jdelta.store.kv import Store
    from jdelta.store.stream import Stream
    from jdelta.sync import audit

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["jdelta.sync.publisher", "jdelta.sync.subscriber", "jdelta.sync.relay"]
    )
    ports = [servers.free_port() for _ in range(2)]
    root, leaf = (f"http://127.0.0.1:{port}" for port in ports)
    roles = {
        "publisher": Role(context, publish),
        "subscriber": Role(context, subscribe, [leaf, root]),
        "root relay": Role(context, relay, [URL], ports[0]),
        "leaf relay": Role(context, relay, [root, URL], ports[1]),
    }
    published, synced = roles["publisher"].progress, roles["subscriber"].progress
    rng, killed, started = random.Random(seed), collections.Counter(), time.monotonic()

    def advances(progress, field):
        for name, role in roles.items():
            assert role.process.is_alive(), f"the {name} failed by itself"
        before = progress[field]
        servers.wait_for(lambda: progress[field] > before, "progress", HANG_SECONDS)

    try:
        for _ in range(kills):
            if rng.random() < 0.7:  # Otherwise the next kill comes during the recovery.
                advances(published, 0)
                advances(synced, 1)
            time.sleep(rng.uniform(0, 0.3))
            name = rng.choice(["publisher", "subscriber", rng.choice(["root relay", "leaf relay"])])
            assert roles[name].process.is_alive(), f"the {name} failed by itself"
            roles[name].kill()
            roles[name].start()
            killed[name] += 1
        advances(published, 0)
        advances(synced, 1)
    finally:
        for role in roles.values():
            role.kill()
    stream = Stream(Store(URL))
    retention.collect(stream, keep=None, grace=0)
    verdicts = list(audit.verify(stream))
    assert all(verdict.readable and not verdict.damage for verdict in verdicts), verdicts
    return {
        "kills": dict(killed),
        "versions": verdicts[-1].version + 1,
        "syncs_checked": synced[0],
        "seconds": round(time.monotonic() - started),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.run_minio(pathlib.Path(folder)) as variables,
    ):
        os.environ.pop("AWS_SESSION_TOKEN", None)
        os.environ.update(variables)
        print(json.dumps(soak(args.kills, args.seed)))


if __name__ == "__main__":
    main()
