"""Runs one part. Each has a generator `figures(toy)`, of names and values."""

import importlib
import json
import sys

if __name__ == "__main__":
    name, path, *flags = sys.argv[1:]
    with open(path, "w") as output:
        for label, value in importlib.import_module(f"benchmarks.gpu.{name}").figures(bool(flags)):
            print(json.dumps([label, value]), file=output, flush=True)
            shown = f"{value:,.2f}" if isinstance(value, float) else value
            print(f"{name}: {label}: {shown}", flush=True)
