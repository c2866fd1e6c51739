"""One of two hosts of a trainer: python -m tests.rl.host INDEX ADDRESS FOLDER SETTINGS"""

import json
import sys
from concurrent.futures import Future

import jax
import orbax.checkpoint as ocp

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
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, num_processes=2, process_id=int(index))
    print(json.dumps(train(folder, resume=True, on_step=report, **settings)))
