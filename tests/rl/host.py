"""One of the hosts of a trainer: python -m tests.rl.host INDEX ADDRESS FOLDER SETTINGS"""

import json
import sys
from concurrent.futures import Future

import jax
import orbax.checkpoint as ocp

import jdelta
from jdelta.rl.grpo import multihost, run
from jdelta.rl.grpo.learner import Learner
from tests.rl.runs import train


def report(metrics):
    print(metrics["step"], flush=True)
    if metrics["step"] == pause_at:
        input()


def exhausted(self, step, differentiate=Learner.differentiate):
    update = differentiate(self, step)
    if step == 2:
        raise RuntimeError("out of memory")
    return update


async def unwritable(self, path, *arguments, save=ocp.PyTreeCheckpointHandler.async_save, **named):
    """The writing of step 6 fails in the background."""
    writes = await save(self, path, *arguments, **named)
    failed = Future()
    failed.set_exception(OSError("the disk is full"))
    return [*writes, failed] if "/6." in str(path) else writes


def decompress(data, real=multihost.zstandard.decompress):
    message = real(data)
    received.append(len(message))
    return message


def load_batches(self, batches, real=Learner.load_batches):
    shapes = [batch.tokens.shape for batch in batches]
    print("batches", json.dumps([shapes, received[-1:]]), flush=True)
    real(self, batches)


def pack(*arguments, real=run.pack):
    """Prints the bytes of the whole batch's arrays."""
    batches, spans = real(*arguments)
    print("whole", sum(x.nbytes for x in jax.tree.leaves(batches)), flush=True)
    return batches, spans


class Digests:
    def on_step_begin(self, *_, model, **__):
        print("digest", jdelta.digest(model.state_dict()), flush=True)


received = []

if __name__ == "__main__":
    index, address, folder, text = sys.argv[1:]
    settings = json.loads(text)
    pause_at = settings.pop("pause_at", None)
    if int(index) == settings.pop("failing", None):
        Learner.differentiate = exhausted
    if int(index) == settings.pop("full", None):
        ocp.PyTreeCheckpointHandler.async_save = unwritable
    if models := settings.pop("models", None):
        settings["model"] = models[int(index)]
    hosts = settings.pop("hosts", 2)
    if settings.pop("measured", None):
        Learner.load_batches = load_batches
        multihost.zstandard.decompress = decompress
        run.pack = pack
        settings["callbacks"] = [Digests]
    jax.config.update("jax_num_cpu_devices", 4 // hosts)
    jax.distributed.initialize(address, num_processes=hosts, process_id=int(index))
    print(json.dumps(train(folder, resume=True, on_step=report, **settings)))
