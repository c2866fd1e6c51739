"""The process that runs one part, and writes each of its figures as a line of JSON.

A part is a generator that takes `toy`, and yields labels and values. It may yield a label again
when it knows better, and the last value counts.
"""

import importlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading

from benchmarks.gpu.checks import Skipped


def figures(name, toy):
    module, _, function = name.partition(".")
    try:
        part = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function or "figures")
        yield from part(toy)
    except Skipped as reason:
        yield "skipped", str(reason)


def end_with_parent(folder):
    """Frees the GPU and the disk if the command is killed, which closes this process's stdin."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    name, path, *flags = sys.argv[1:]
    tempfile.tempdir = tempfile.mkdtemp()
    threading.Thread(target=end_with_parent, args=[tempfile.tempdir], daemon=True).start()
    with open(path, "w") as output:
        for figure in figures(name, toy=bool(flags)):
            print(json.dumps(figure), file=output, flush=True)
