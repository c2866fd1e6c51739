"""Publish-to-serving time across a shaped link. Needs root, iproute2 and `minio`.

Two network namespaces are joined by a link with a round trip of 50 ms, for jdelta and its peers
alike. The trainer and the sampler are in the near one.

- Through MinIO, which is in the far one, every byte crosses twice: up, and then down.
- Through relays, every byte crosses once: a root in the far one serves the trainer's folder to a
  relay in the near one. The peers have no relay, so they fetch from a file server in the far one.

Every sampler starts the moment that its publisher has finished, so none waits on a poll.
"""

import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

import tensorstore as ts

import jdelta
from benchmarks import peers, probes, speed, traces, wan
from benchmarks.wan import FAR
from jdelta.store import specs
from tests import servers

ROUND_TRIP = 0.05
_FILE_SERVER = f"""
import sys
from aiohttp import web
app = web.Application()
app.router.add_static("/", sys.argv[1])
web.run_app(app, host="{FAR}", port=8471)
"""


def measure(stream):
    with wan.link(ROUND_TRIP) as (near, far):
        command = ["ip", "netns", "exec", near, sys.executable, "-m", __name__]
        return json.loads(subprocess.check_output([*command, str(stream), near, far]))


@contextlib.contextmanager
def running(command, url):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            servers.wait_for(lambda: servers.answers(url), url)
            yield
        finally:
            server.kill()


def ours(stack, codec, write, read, old):
    publisher = stack.enter_context(jdelta.Publisher(write, codec=codec, snapshot_every=None))
    publisher.publish(old).result()
    subscriber = jdelta.Subscriber(read, like=speed.copy(old), adopt=True)
    subscriber.sync()
    return lambda _, new: subscriber.sync(publisher.publish(new).result().version)


def theirs(method, write, read, old):
    up, down = (ts.KvStore.open(specs.make(url)).result() for url in (write, read))
    weights = speed.copy(old)

    def step(old, new):
        up["delta"] = method.encode(old, new)
        method.apply(weights, down["delta"])

    return step


def inside(stream, near, far):
    versions, found = list(traces.from_stream(stream, 2)), {}
    afar, relay = ["ip", "netns", "exec", far], [sys.executable, "-m", "jdelta", "relay"]
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stack.enter_context(servers.run_minio(folder / "minio", FAR, afar)))
        (folder / "ready").touch()
        files = f"http://{FAR}:8471"
        stack.enter_context(
            running([*afar, sys.executable, "-c", _FILE_SERVER, folder], f"{files}/ready")
        )
        steps = {"minio": {}, "relays": {}}
        for port, codec in enumerate(speed.CODECS, 8480):
            root, edge = f"http://{FAR}:{port}", f"http://127.0.0.1:{port}"
            stack.enter_context(
                running(
                    [*afar, *relay, folder / codec, "--host", FAR, "--port", str(port)],
                    f"{root}/stats",
                )
            )
            stack.enter_context(running([*relay, root, "--port", str(port)], f"{edge}/stats"))
            steps["minio"][codec] = ours(stack, codec, *[f"s3://streams/{codec}"] * 2, versions[0])
            steps["relays"][codec] = ours(stack, codec, folder / codec, edge, versions[0])
        for name, method in peers.PEERS.items():
            steps["minio"][name] = theirs(method, *[f"s3://streams/{name}"] * 2, versions[0])
            steps["relays"][name] = theirs(method, folder / name, f"{files}/{name}", versions[0])
        for rate in wan.BURSTS:
            wan.limit((near, far), rate)
            for path, contenders in steps.items():
                times = {name: [] for name in contenders}
                for turn in range(6):  # An even number, so that all end on the first version.
                    for name, step in contenders.items():
                        if name != "safetensors" or not turn:  # It is slow, and steady.
                            times[name].append(probes.timed(step, *versions[:: (-1) ** turn])[1])
                found[f"{path} {rate}"] = {name: statistics.median(x) for name, x in times.items()}
    return found


if __name__ == "__main__":
    print(json.dumps(inside(*sys.argv[1:])))
