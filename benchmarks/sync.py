"""Weight sync beside its peers, on a real trace. Needs the `compare` extra.

    python -m benchmarks.sync runs/benchmark

It records the trace with jdelta's trainer, and writes `results.json`, `results.png` and the
README's `headline.png`. `--only` runs some parts again, and keeps the others.
"""

import argparse
import json
import pathlib

from matplotlib.figure import Figure

from benchmarks import checkpoints, links, projection, sizes, speed, traces

SHARES = (0.001, 0.01, 0.03, 0.05, 0.2, 1)
TIMES = (1, 3, 10)


def real(stream, old, new):
    found = speed.in_memory(old, new, rounds=15) | {"Orbax": speed.orbax(new)}
    return {
        "sizes": sizes.compare([old, new]),
        "model_bytes": sum(x.nbytes for x in new.values()),
        "methods": found,
    }


def rates(stream, old, new):
    return {
        str(share): speed.in_memory(old, traces.stepped(old, share), rounds=1) for share in SHARES
    }


def scale(stream, old, new):
    pairs = {str(times): [traces.repeated(tree, times) for tree in (old, new)] for times in TIMES}
    return {codec: speed.through_a_folder(pairs, codec, rounds=9) for codec in speed.CODECS}


def link(stream, old, new):
    return links.measure(stream)


def saves(stream, old, new):
    return checkpoints.space(stream, 20)


def commands(stream, old, new):
    return [checkpoints.command_memory(old, new, times) for times in (2, 6)]


def plot(results, path):
    figure = Figure(figsize=(12, 8), layout="constrained")
    (work, wait), (size, growth) = figure.subplots(2, 2)
    if methods := results.get("real", {}).get("methods"):
        encoding = [row["encode"] for row in methods.values()]
        work.barh(list(methods), encoding, label="encode")
        work.barh(
            list(methods),
            [row.get("apply", 0) for row in methods.values()],
            left=encoding,
            label="apply",
        )
    work.set(title="One real step, in memory", xlabel="seconds")
    for name in speed.CONTENDERS:
        found = results.get("link", {})
        wait.plot(list(found), [row[name] for row in found.values()], "o:", label=name)
        found = results.get("rates", {})
        size.plot(
            [100 * float(x) for x in found],
            [row[name]["bytes"] for row in found.values()],
            ".-",
            label=name,
        )
    wait.set(title="From publishing to serving", ylabel="seconds", yscale="log")
    size.set(
        title="Synthetic steps", xlabel="% changed", ylabel="bytes", xscale="log", yscale="log"
    )
    for codec, found in results.get("scale", {}).items():
        seconds = [row["seconds"] for row in found.values()]
        growth.plot(list(map(int, found)), seconds, ".-", label=codec)
    growth.set(
        title="A publish and a sync, through a folder",
        xlabel="copies of the model",
        ylabel="seconds",
    )
    for axes, part in zip(figure.axes, ("real", "link", "rates", "scale"), strict=True):
        axes.legend() if part in results else axes.remove()
    figure.suptitle("The peers are re-implementations")
    figure.savefig(path, dpi=100)


def headline(results, path):
    """With the shipped codec."""
    names = {"fast": "jdelta"} | {name: name for name in ("NeMo-DCR", "slime", "PULSE", "TRL")}
    names["safetensors"] = "Full copy"
    panels = {
        "Megabytes for one step": [results["real"]["methods"][x]["bytes"] / 1e6 for x in names],
        "Seconds from publishing to serving\n(S3, 100 Mbit/s, 50 ms)": [
            results["link"]["minio 100mbit"][name] for name in names
        ],
    }
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        bars = axes.barh(list(names.values()), values, color=["C0"] + ["0.7"] * (len(names) - 1))
        axes.bar_label(bars, fmt=" %.3g")
        axes.set(title=title, xlim=(0, 1.25 * values[-2]), xticks=[])
        axes.text(
            0.98, 0.115, f"{values[-1]:.3g} →", ha="right", va="center", transform=axes.transAxes
        )
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parts = {fn.__name__: fn for fn in (real, link, rates, scale, saves, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    stream, path = traces.record(args.folder / "trace"), args.folder / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    pair = list(traces.from_stream(stream, 2))
    for part in args.only:
        results[part] = parts[part](stream, *pair)
        if {"real", "rates"} <= results.keys():
            results["projection"] = projection.project(
                results["rates"], results["real"]["model_bytes"]
            )
        path.write_text(json.dumps(results, indent=1))
    plot(results, args.folder / "results.png")
    if {"real", "link"} <= results.keys():
        headline(results, args.folder / "headline.png")
