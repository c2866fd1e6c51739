"""Checks and times the kernels, sync, decoding and training on a GPU, with no download.

    python -m benchmarks.gpu results.json
    python -m benchmarks.gpu results.json --minutes 9 --only loop triton   # Adds to the file.
    python -m benchmarks.gpu results.json --toy       # Tiny models, which a CPU can run too.

It runs from a clone, and needs only jdelta's dependencies. The weights are random and have the
shapes of Qwen2.5-7B, which takes 70 GB of GPU memory, 50 GB on the host, and 40 GB under TMPDIR.
Each part is a process of its own, and its figures are saved as they come. So nothing that was
measured is lost if a part crashes or hangs, or if this command is killed.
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

# The parts in the order in which they run, and the seconds that each may take. A part is a
# generator in this package, "module.function" or a module's `figures`. A wrong kernel can hang or
# abort its process, or spoil its CUDA context, so each kind is checked in a part of its own.
PARTS = {
    "conformance.xla": 120,
    "conformance.pallas": 120,
    "conformance.paged_attention": 120,
    "conformance.packed_attention": 120,
    "conformance.grouped_products": 60,
    "conformance.delta_step": 40,
    "triton.conformance": 60,
    "kernels": 60,
    "sync": 180,
    "loop.snapshots": 300,
    "loop.compact": 150,
    "plain": 60,
    "triton.bandwidth": 40,
    "triton.pause": 150,
    "grpo": 120,
    "training.attention": 60,
    "training.windowed_attention": 60,
    "layers.experts": 90,
    "layers.delta_step": 40,
    "layers.fp8": 40,
    "layers.paged_attention": 40,
    "training.gradient": 90,
    "decoding": 120,
    "tail": 120,
}
UNFINISHED = "was interrupted"  # A part's error for as long as it runs.
_POLL_SECONDS = 0.1
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both.

# The figures that are printed again at the end, each with its part.
HEADLINES = [
    ("kernels", "pallas scan, % of copy"),
    ("kernels", "xla scan, % of copy"),
    ("sync", "trainer paused, ms"),
    ("plain", "trainer paused, ms"),
    ("sync", "sampler paused, ms"),
    ("triton.pause", "sampler paused, ms"),
    ("plain", "sampler paused, ms"),
    ("sync", "whole step, ms"),
    ("plain", "whole step, ms"),
    ("loop.snapshots", "worst pause beside a snapshot, ms"),
]


class Results:
    """The results file: the setting, and under "parts" each part's latest run."""

    def __init__(self, path, setting):
        self._path = path
        text = path.read_text() if path.exists() else ""
        try:
            self._content = json.loads(text) if text else setting | {"parts": {}}
        except json.JSONDecodeError:
            self._content = None
        if not isinstance(self._content, dict) or "parts" not in self._content:
            raise ValueError("it is not a results file")
        earlier = {key: self._content.get(key) for key in setting}
        if earlier != setting:
            raise ValueError(f"its figures are for {earlier}, and this run is for {setting}")
        self.parts = self._content["parts"]
        self._save()

    def record(self, name, result):
        self.parts[name] = result
        self._save()

    def _save(self):
        """Replaces the file in one step, so that it is whole whenever this process is killed."""
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(self._content, indent=1))
        partial.replace(self._path)


def choose(words):
    """The parts that `words` name, whole or by either half, in the order of `PARTS`."""
    return [name for name in PARTS if {name, *name.split(".")} & set(words)]


def run(names, seconds, results, toy):
    """Runs parts until `seconds` are spent. Returns a message for each that did not succeed."""
    deadline = time.monotonic() + seconds
    failures = []
    for index, name in enumerate(names):
        left = deadline - time.monotonic()
        if left <= 0:
            return [*failures, f"no time was left for --only {' '.join(names[index:])}"]
        # Spare time is shared out. If time is short, it is better that the first parts finish.
        stretch = max(left / sum(PARTS[later] for later in names[index:]), 1)
        print(name, flush=True)
        run_part(name, min(stretch * PARTS[name], left), results, toy)
        result = results.parts[name]
        for label, value in result["figures"].items():
            print(f"  {label}: {_shown(value)}")
        print(f"  {result['error'] or 'done'} after {result['seconds']:.0f} s", flush=True)
        if result["error"]:
            failures.append(f"{name} {result['error']}")
    return failures


def run_part(name, seconds, results, toy):
    """Runs a part for at most `seconds`, and records its figures whenever there are new ones."""
    started = time.monotonic()

    def record(error):
        # What follows the last newline is a line that is, or was, still being written.
        figures = dict(map(json.loads, lines.read_text().split("\n")[:-1]))
        result = {"seconds": time.monotonic() - started, "error": error, "figures": figures}
        results.record(name, result)

    with tempfile.TemporaryDirectory(prefix="jdelta-benchmark-") as folder:
        lines = pathlib.Path(folder, "figures.jsonl")
        lines.touch()
        command = [sys.executable, "-m", "benchmarks.gpu.part", name, lines] + ["--toy"] * toy
        env = _environment(name) | {"TMPDIR": folder}
        error = UNFINISHED
        recorded_bytes = None
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, process_group=0) as process:
            try:
                while process.poll() is None and time.monotonic() - started < seconds:
                    if lines.stat().st_size != recorded_bytes:
                        recorded_bytes = lines.stat().st_size
                        record(UNFINISHED)
                    time.sleep(_POLL_SECONDS)
                status = process.returncode
                error = {None: "ran out of time", 0: None}.get(
                    status, f"ended with status {status}"
                )
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                record(error)


def _environment(name):
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    if name.startswith("triton."):
        return env | {"JAX_PLATFORMS": "cpu"}  # PyTorch has the GPU to itself.
    if name == "grpo" or env.keys() & _FRACTIONS:  # GRPO shares the GPU out by itself.
        return env
    # A trainer, a baseline and a sampler need more than JAX's default of three quarters.
    return env | {_FRACTIONS[0]: "0.92"}


def _shown(value):
    return f"{value:,.2f}" if isinstance(value, float) else value


def _probe(parser):
    """JAX's platform, version and device, from a process that ends, and so frees the GPU."""
    script = (
        "import jax, jdelta.sync.publisher; "
        "print(jax.default_backend(), jax.__version__, jax.devices()[0].device_kind)"
    )
    probe = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        parser.error("JAX and jdelta do not start here; pyproject.toml lists what they need")
    return probe.stdout.splitlines()[-1].split(maxsplit=2)


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("output", type=pathlib.Path, help="a JSON file, to make or to add to")
    parser.add_argument(
        "--only",
        nargs="+",
        default=list(PARTS),
        metavar="PART",
        help=f"any of {', '.join(PARTS)}; either half of a name picks all that have it",
    )
    parser.add_argument("--minutes", type=float, default=24, help="the time budget (default: 24)")
    parser.add_argument("--toy", action="store_true", help="use tiny models")
    args = parser.parse_args()
    if unknown := [word for word in args.only if not choose([word])]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if not 0 < args.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    platform, version, device = _probe(parser)
    if platform != "gpu" and not args.toy:
        parser.error("JAX sees no GPU; add --toy to run on a CPU")
    try:
        results = Results(args.output, {"device": device, "jax": version, "toy": args.toy})
    except (OSError, ValueError) as error:
        parser.error(f"cannot add to {args.output}: {error}; name another file")

    # As for Ctrl-C, the running part is ended and its folder deleted.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    seconds = 60 * args.minutes - (time.monotonic() - started)
    failures = run(choose(args.only), seconds, results, args.toy)

    print(f"\nOn {device} with jax {version}{', at toy size' * args.toy}:")
    for name, label in HEADLINES:
        value = results.parts.get(name, {"figures": {}})["figures"].get(label)
        if isinstance(value, float):
            print(f"  {name:16}{label:36}{_shown(value):>12}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
