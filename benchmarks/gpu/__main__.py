"""The kernels, a whole sync, decoding and training on a GPU, in ten minutes and with no download.

    python -m benchmarks.gpu results.json
    python -m benchmarks.gpu results.json --only sync plain   # These get all of the time.
    python -m benchmarks.gpu results.json --toy               # On a CPU, to show that it runs.

The weights are random and have the shapes of Qwen2.5-7B. That needs 70 GB of GPU memory, 40 GB on
the host, and 15 GB of temporary disk. Each part is a process of its own that reports figures as
it finds them, so one that fails or runs out of time loses nothing else.
"""

import argparse
import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

SECONDS = 570
# Each part's share of the time. What one leaves over goes to the next.
SHARES = {
    "conformance": 50,
    "kernels": 25,
    "sync": 130,
    "plain": 30,
    "decoding": 75,
    "tail": 90,
    "training": 90,
    "grpo": 80,
}
MODEL = "modelled"  # It needs no GPU, and runs beside the first parts.

# The figures that are printed beside the modelled and the plain ones, each with its part.
BESIDE = [
    ("kernels", "pallas scan, GB/s"),
    ("kernels", "pallas digest, GB/s"),
    ("sync", "trainer paused, ms"),
    ("sync", "sampler paused, ms"),
    ("sync", "whole step, ms"),
]


class Part:
    """A running part. Its folder is deleted however it ends."""

    def __init__(self, name, toy):
        self._folder = tempfile.TemporaryDirectory()
        self._figures = pathlib.Path(self._folder.name, "figures.jsonl")
        self._figures.touch()
        self._started = time.monotonic()
        command = [sys.executable, "-m", "benchmarks.gpu.part", name, self._figures]
        # A trainer, a baseline and a sampler need more than JAX's default of three quarters.
        # GRPO shares the GPU out by itself.
        memory = {} if name == "grpo" else {"XLA_CLIENT_MEM_FRACTION": "0.92"}
        env = os.environ | memory | {"TMPDIR": self._folder.name}
        self._process = subprocess.Popen(command + ["--toy"] * toy, env=env, process_group=0)

    def result(self, deadline):
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
            error = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            error = "ran out of time"
        figures = dict(map(json.loads, self._figures.read_text().splitlines()))
        return {"seconds": time.monotonic() - self._started, "error": error, "figures": figures}

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._folder.cleanup()


def run(names, toy):
    """Yields each part's name and result."""
    started = time.monotonic()
    seconds = SECONDS / sum(SHARES[name] for name in names)
    with contextlib.closing(Part(MODEL, toy)) as model:
        deadline = started
        for name in names:
            deadline += SHARES[name] * seconds
            with contextlib.closing(Part(name, toy)) as part:
                result = part.result(deadline)
            yield name, result
        yield MODEL, model.result(deadline)


def print_beside(results, device):
    def cell(part, name):
        figure = results.get(part, {"figures": {}})["figures"].get(name)
        return f"{'' if figure is None else format(figure, ',.1f'):>12}"

    print(f"\n{'':24}{'measured':>12}{'modelled':>12}{'plain':>12}")
    for part, name in BESIDE:
        if part in results:
            print(f"{name:24}{cell(part, name)}{cell(MODEL, name)}{cell('plain', name)}")
    print(f"Measured on {device}, and modelled for an H100 SXM.")
    print("Plain is device_get, XOR and device_put.")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    probe = (
        "import jax; print(jax.default_backend(), jax.__version__, jax.devices()[0].device_kind)"
    )
    found = subprocess.check_output([sys.executable, "-c", probe], text=True)
    platform, version, device = found.strip().split(maxsplit=2)
    if platform != "gpu" and not args.toy:
        parser.error("JAX sees no GPU; add --toy to run on a CPU")
    parts = {}
    results = {"device": device, "jax": version, "toy": args.toy, "parts": parts}
    try:
        args.output.write_text(json.dumps(results))
    except OSError as error:
        parser.error(f"cannot write {args.output}: {error.strerror}")
    for name, result in run(args.only, args.toy):
        parts[name] = result
        args.output.write_text(json.dumps(results, indent=1))
    print_beside(parts, f"{device} at toy size" if args.toy else device)
    if failures := [f"{name} {part['error']}" for name, part in parts.items() if part["error"]]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
