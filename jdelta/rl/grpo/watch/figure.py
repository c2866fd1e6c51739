"""A run's figure."""

import collections
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jdelta.rl.grpo.metrics import Metrics

_CURVES = {
    "completions/mean_length": "Mean length, in tokens",
    "completions/clipped_ratio": "Share that was cut off",
    "entropy": "Entropy",
    "rollout/acceptance_length": "Tokens for each pass of the model",
    "sync/bytes": "Bytes for each sync",
}


def draw(history: Sequence[Metrics], evaluations: Sequence[Metrics]) -> bytes:
    """A PNG."""
    figure = Figure(figsize=(13, 6))
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.08, top=0.95, wspace=0.3, hspace=0.35)
    total, each, *others, workers = figure.subplots(2, 4).flat
    curves = dict(zip(_CURVES, others, strict=True))
    for axes, title in [
        (total, "Mean reward"),
        (each, "Each reward"),
        *zip(others, _CURVES.values(), strict=True),
    ]:
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))

    _plot(total, history, "reward", "training")
    for key in _keys(evaluations, "eval_", "_reward_std"):
        _plot(total, evaluations, key.removesuffix("_std"), key.removesuffix("_reward_std"))
    for key in _keys(history, "rewards/", "/mean"):
        _plot(each, history, key, key.removeprefix("rewards/").removesuffix("/mean"))
    for key, axes in curves.items():
        _plot(axes, history, key, "sent")
    sync = curves["sync/bytes"]
    _plot(sync, history, "sync/full_bytes", "a full copy")
    sync.set_yscale("log")
    _plot_workers(workers, history)
    for axes in (total, each, sync):
        # Given its labels, a legend keeps those that start with an underscore.
        legend = axes.legend(
            axes.lines, [line.get_label() for line in axes.lines], fontsize="small"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def _keys(rows: Sequence[Metrics], start: str, end: str) -> list[str]:
    every = dict.fromkeys(key for row in rows for key in row)
    return [key for key in every if key.startswith(start) and key.endswith(end)]


def _plot(axes: Axes, rows: Sequence[Metrics], key: str, label: str) -> None:
    rows = [row for row in rows if key in row]
    values = np.array([row[key] for row in rows], float)
    axes.plot([row["step"] for row in rows], values, ".-", label=label)


def _plot_workers(axes: Axes, history: Sequence[Metrics]) -> None:
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for row in history:
        for key in (key for key in row if key.startswith("workers/")):
            _, name, activity = key.split("/")
            seconds[name, activity] += row[key]
    workers = sorted({name for name, _ in seconds})
    places = np.arange(1, len(workers) + 1)
    bottoms = np.zeros(len(workers))
    for activity, colour in {"busy": "C0", "training": "C1", "idle": "lightgrey"}.items():
        heights = [seconds[name, activity] for name in workers]
        axes.bar(places, heights, bottom=bottoms, color=colour, label=activity)
        bottoms += heights
    axes.set(title="The workers' seconds", xlabel="worker")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(fontsize="small")
