"""A real mixture of experts, and fp8 rollouts: speed beside Transformers, and what they learn.

    python -m benchmarks.models decoding   # Needs the `compare` extra.
    python -m benchmarks.models lora replay fp8

It prints JSON. The runs are those of `jdelta train`, on its built-in sums.
"""

import argparse
import contextlib
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks import rollouts

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LORA = f"--model {GRANITE} --lora-r 16 --learning-rate 5e-5"
GAP = "sampling/sampling_logp_difference/mean"


def decoding():
    """The prompt is short, since Transformers takes a minute for each batch of whole ones."""
    return rollouts.decoding_speed(GRANITE, ["bfloat16"], prompt_tokens=8)


def lora():
    return _train(f"{LORA} --max-steps 10 --eval-on-start")


def replay():
    """The same first step, whose rollouts are bf16's, with the sampler's experts and without."""
    flags = "--routing-replay", "--no-routing-replay"
    return {flag: _train(f"{LORA} --max-steps 1 {flag}") for flag in flags}


def fp8():
    """SmolLM2, over three seeds."""
    kinds = {"bf16": "", "fp8": "--quantize fp8"}
    return {
        name: [_train(f"--max-steps 8 --eval-on-start --seed {seed} {flag}") for seed in range(3)]
        for name, flag in kinds.items()
    }


def _train(flags):
    """Runs the command. Its peak memory is that of all its processes, with shared pages once."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jdelta", "train", "--output-dir", folder]
        process = psutil.Popen([*command, "--save-steps", "0", *flags.split()], stdout=sys.stderr)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(x.memory_full_info().pss for x in family))
            time.sleep(1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        steps, evaluations = (
            _lines(pathlib.Path(folder, f"{x}.jsonl")) for x in ("metrics", "evaluations")
        )
    names = GAP, "routing/mismatch", "routing/max_load", "sync/bytes", "step_time"
    means = {
        x: statistics.mean(step[x] for step in steps[1:] or steps) for x in names if x in steps[0]
    }
    accuracies = {x["step"]: x["eval_rewards/accuracy/mean"] for x in evaluations}
    return {"accuracy": accuracies, "peak_gib": peak / 2**30} | means


def _lines(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decoding, lora, replay, fp8)}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.models",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        print(json.dumps({name: parts[name]()}, indent=1), flush=True)
