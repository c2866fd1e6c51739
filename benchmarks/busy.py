"""A short run of `jdelta train`, alone and beside one busy process for each core.

A first run fills the caches and is not counted. Other arguments go to `jdelta train`.

    python -m benchmarks.busy [--drafter eagle]
"""

import contextlib
import json
import subprocess
import sys
import tempfile

from benchmarks.probes import timed
from jdelta.threads import CORES


def seconds(options, busy):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for _ in range(busy):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        command = [sys.executable, "-m", "jdelta", "train", "--max-steps", "3", *options]
        command += ["--output-dir", folder]
        return timed(lambda: subprocess.run(command, check=True, stdout=sys.stderr))[1]


if __name__ == "__main__":
    _, alone, beside = (seconds(sys.argv[1:], busy) for busy in (0, 0, CORES))
    print(json.dumps({"alone": alone, "beside": beside, "ratio": beside / alone}))
