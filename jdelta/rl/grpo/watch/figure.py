"""The figure that a run ends with."""

import collections
import pathlib
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jdelta.rl.grpo.metrics import Metrics


def save(history: Sequence[Metrics], path: pathlib.Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    *curves, bars = figure.subplots(2, 2).flat
    titles = {
        "reward": "Mean reward",
        "sync/bytes": "Bytes for each sync",
        "rollout/acceptance_length": "Tokens for each pass of the model",
    }
    for axes, (key, title) in zip(curves, titles.items(), strict=True):
        rows = [row for row in history if key in row]
        axes.plot([row["step"] for row in rows], np.array([row[key] for row in rows], float), ".-")
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    curves[1].axhline(history[0]["sync/full_bytes"], color="grey", label="a full copy")
    curves[1].set_yscale("log")
    curves[1].legend()

    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for row in history:
        for key in (key for key in row if key.startswith("workers/")):
            _, name, activity = key.split("/")
            seconds[name, activity] += row[key]
    workers = sorted({name for name, _ in seconds})
    left = np.zeros(len(workers))
    for activity, colour in {"busy": "C0", "training": "C1", "idle": "lightgrey"}.items():
        widths = [seconds[name, activity] for name in workers]
        bars.barh(workers, widths, left=left, color=colour, label=activity)
        left += widths
    bars.set(title="The workers' time", xlabel="seconds")
    bars.legend()
    figure.savefig(path, dpi=120)
