"""A step's metrics, under TRL's names where it has them, with their file and their figure."""

import collections
import dataclasses
import io
import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jdelta.interop import owned_files
from jdelta.notices import logger
from jdelta.rl.grpo import rewards
from jdelta.rl.rollout.episodes import GIVEN, Episode, RolloutBatch

Metrics = dict[str, Any]

_LATEST = (
    "step epoch num_tokens skipped_steps learning_rate sync/version rollout/drafter_version"
).split()

_CURVES = {
    "completions/mean_length": "Mean length, in tokens",
    "completions/clipped_ratio": "Share that was cut off",
    "entropy": "Entropy",
    "rollout/acceptance_length": "Tokens for each pass of the model",
    "sync/bytes": "Bytes for each sync",
}


def of_batch(batch: RolloutBatch, version: int, is_dynamic: bool) -> Metrics:
    """Describes a batch that is trained on at `version`. Only staleness omits replaced groups."""
    replaced = {"dynamic_sampling/replaced_groups": len(batch.replaced)} if is_dynamic else {}
    rollouts = of_rewards([*batch.groups, *batch.replaced]) | of_episodes(batch.sampled) | replaced
    return rollouts | _of_turns(batch) | _of_sync(batch) | _of_staleness(batch.episodes, version)


def of_rewards(groups: Sequence[Sequence[Episode]]) -> Metrics:
    """Returns the means and spreads of the rewards."""
    totals = rewards.reward_table(groups)
    metrics = {
        "reward": _mean(totals),
        "reward_std": rewards.spread(totals),
        "frac_reward_zero_std": float(np.mean(list(map(rewards.is_flat, groups)))),
    }
    for name in groups[0][0].rewards:
        column = np.array([episode.rewards[name] for group in groups for episode in group])
        metrics[f"rewards/{name}/mean"] = _mean(column)
        metrics[f"rewards/{name}/std"] = rewards.spread(column)
    return metrics


def of_episodes(episodes: Sequence[Episode]) -> Metrics:
    """Returns the metrics of lengths and of tools."""
    lengths = [episode.length for episode in episodes]
    are_cut = [episode.finish_reason == "length" for episode in episodes]
    metrics = {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean(are_cut)),
    }
    if any(episode.tool_uses is not None for episode in episodes):
        uses = [use for episode in episodes for use in episode.tool_uses or ()]
        metrics |= {
            "tools/call_frequency": len(uses) / len(episodes),
            "tools/failure_frequency": sum(use.has_failed for use in uses) / max(len(uses), 1),
            "tools/mean_seconds": _mean(np.array([use.seconds for use in uses])),
        }
    return metrics


def _of_turns(batch: RolloutBatch) -> Metrics:
    tokens = sum(len(turn.token_ids) for turn in batch.turns)
    steps = sum(turn.steps for turn in batch.turns)
    drafters = [x.drafter_version for x in batch.turns if x.drafter_version is not None]
    savings = [turn.savings for turn in batch.turns]
    cached = sum(x.cached_tokens for x in savings)
    prompted = cached + sum(x.prefilled_tokens for x in savings)
    speculating = sum(x.speculating_seconds for x in savings)
    busy = sum(turn.seconds.busy for turn in batch.turns)
    metrics = {
        "rollout/seconds": batch.seconds,
        "rollout/speculating_ratio": min(speculating / busy, 1) if busy else math.nan,
        "rollout/speculation_saved_seconds": sum(x.saved_seconds for x in savings),
        "rollout/cached_tokens": cached,
        "rollout/cache_hit_ratio": cached / prompted if prompted else math.nan,
        "rollout/acceptance_length": tokens / steps if steps else math.nan,
        "rollout/drafter_version": max(drafters, default=None),
    }
    for turn in batch.turns:
        for activity, seconds in msgspec.structs.asdict(turn.seconds).items():
            key = f"workers/{turn.sampler}/{activity}"
            metrics[key] = metrics.get(key, 0) + seconds
    return metrics


def _of_sync(batch: RolloutBatch) -> Metrics:
    """Describes the newest version that a batch met. A `rollout_func` may have asked no sampler."""
    sent = batch.published
    assert sent is not None
    reports = [x.weights for x in batch.turns if x.weights and x.weights.version == sent.version]
    return {
        "sync/version": sent.version,
        "sync/changed": sent.changed / sent.elements,
        "sync/bytes": sent.bytes,
        "sync/full_bytes": sent.full_bytes,
        "sync/trainer_paused": sent.timings.paused,
        "sync/sampler_paused": max((report.paused for report in reports), default=math.nan),
        "sync/trainer_digest": sent.digest,
        "sync/sampler_digest": reports[0].digest if reports else None,
    }


def _of_staleness(episodes: Sequence[Episode], version: int) -> Metrics:
    """Counts how many versions the sampled tokens are behind the one that is trained on them."""
    versions = (np.array(episode.versions, np.int64) for episode in episodes)
    behind = [version - x[x != GIVEN] for x in versions]
    joined = np.concatenate(behind)
    return {
        "rollout/mean_staleness": _mean(joined),
        "rollout/max_staleness": int(joined.max(initial=0)),
        "rollout/mixed_ratio": float(np.mean([len(np.unique(x)) > 1 for x in behind])),
    }


def of_interval(steps: Sequence[Metrics]) -> Metrics:
    """Returns the mean of each measurement over some steps, and the latest count or label."""
    latest = {name: value for step in steps for name, value in step.items()}
    return {
        name: _mean(np.array([step[name] for step in steps if name in step], float))
        if isinstance(value, int | float) and name not in _LATEST
        else value
        for name, value in latest.items()
    }


@dataclasses.dataclass
class MetricsFile:
    """A file with a line of JSON for each step or evaluation, with null for NaN."""

    path: pathlib.Path
    history: list[Metrics] = dataclasses.field(default_factory=list)

    def rewind(self, step: int) -> None:
        """Takes up the file as far as `step`. Its other lines move to a file beside it."""
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        kept: list[bytes] = []
        dropped: list[bytes] = []
        for line in filter(bytes.strip, lines):
            (kept if _step_of(line) <= step else dropped).append(line + b"\n")
        self.history = list(map(json.loads, kept))
        if dropped:
            aside = self.path.with_stem(f"{self.path.stem}-abandoned")
            with aside.open("ab") as file:
                file.writelines(dropped)
            start = f"its checkpoint of step {step}" if step else "the start: no step was saved"
            logger.warning("the run goes on from %s. Later metrics are now in %s", start, aside)
        owned_files.write_whole(self.path, b"".join(kept))

    def add(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(metrics) + b"\n")


def _step_of(line: bytes) -> float:
    """Returns a line's step, which is infinite if the line was cut short."""
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


def _mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def draw_figure(history: Sequence[Metrics], evaluations: Sequence[Metrics]) -> bytes:
    """Plots a run's metrics, and returns a PNG."""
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
    axes.set(title="The samplers' seconds", xlabel="sampler")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(fontsize="small")
