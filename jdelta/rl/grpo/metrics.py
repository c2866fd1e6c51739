"""A step's metrics, under TRL's names where it has them, and their file."""

import dataclasses
import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from jdelta.interop import ledger
from jdelta.notices import logger
from jdelta.rl.grpo import rewards
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.learner import Update
from jdelta.rl.grpo.rewards import Scored
from jdelta.rl.workers.board import Sample
from jdelta.rl.workers.dispatcher import Rollouts
from jdelta.sync.report import PublishReport

Metrics = dict[str, Any]

_LATEST = "step epoch num_tokens learning_rate sync/version rollout/drafter_version".split()


def of_rewards(scored: Scored) -> Metrics:
    totals = scored.totals
    found = {
        "reward": _mean(totals),
        "reward_std": rewards.spread(totals),
        "frac_reward_zero_std": float(np.mean([not rewards.spread(group) for group in totals])),
    }
    for name, column in scored.scores.items():
        found |= {
            f"rewards/{name}/mean": _mean(column),
            f"rewards/{name}/std": rewards.spread(column),
        }
    return found


def of_completions(samples: Sequence[Sample]) -> Metrics:
    lengths = [len(sample.token_ids) for sample in samples]
    return {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean([s.finish_reason == "length" for s in samples])),
    }


def of_rollouts(rollouts: Rollouts) -> Metrics:
    samples = rollouts.samples
    tokens = sum(len(sample.token_ids) for sample in samples)
    drafters = [r.drafter_version for _, r in rollouts.results if r.drafter_version is not None]
    found = of_completions(samples) | {
        "rollout/seconds": rollouts.seconds,
        "rollout/acceptance_length": tokens / sum(sample.steps for sample in samples),
        "rollout/drafter_version": max(drafters, default=None),
    }
    for worker, result in rollouts.results:
        for activity, seconds in msgspec.structs.asdict(result.seconds).items():
            key = f"workers/{worker}/{activity}"
            found[key] = found.get(key, 0) + seconds
    return found


def of_sync(sent: PublishReport, rollouts: Rollouts) -> Metrics:
    """Of the version that made the rollouts."""
    reports = [result.sync for _, result in rollouts.results]
    return {
        "sync/version": sent.version,
        "sync/changed": sent.changed / sent.elements,
        "sync/bytes": sent.bytes,
        "sync/full_bytes": sent.full_bytes,
        "sync/trainer_paused": sent.timings.paused,
        "sync/sampler_paused": max(report.paused for report in reports),
        "sync/trainer_digest": sent.digest,
        "sync/sampler_digest": reports[0].digest,
    }


def of_update(update: Update, args: GRPOConfig) -> Metrics:
    sums = update.sums
    by_token = {
        "entropy": sums.entropy,
        "sampling/importance_sampling_ratio/mean": sums.correction,
        "sampling/sampling_logp_difference/mean": sums.mismatch,
    } | ({"kl": sums.kl} if args.beta else {})
    by_ratio = {
        "clip_ratio/low_mean": sums.clipped_low,
        "clip_ratio/high_mean": sums.clipped_high,
        "clip_ratio/region_mean": sums.clipped_low + sums.clipped_high,
    }
    if args.loss_type == "cispo":
        by_ratio = {"cispo_clip_ratio": sums.clipped_high}
    found = {"loss": float(sums.loss), "grad_norm": update.grad_norm}
    for totals, count in ((by_token, sums.tokens), (by_ratio, sums.ratios)):
        found |= {name: float(total) / max(float(count), 1) for name, total in totals.items()}
    return found


def of_interval(steps: Sequence[Metrics]) -> Metrics:
    """The mean of each measurement over some steps, and the latest of each count or label."""
    latest = {name: value for step in steps for name, value in step.items()}
    return {
        name: _mean(np.array([step[name] for step in steps if name in step], float))
        if isinstance(value, int | float) and name not in _LATEST
        else value
        for name, value in latest.items()
    }


@dataclasses.dataclass
class Log:
    """A line of JSON for each step or evaluation, with null for NaN."""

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
        ledger.write_whole(self.path, b"".join(kept))

    def add(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(metrics) + b"\n")


def _step_of(line: bytes) -> float:
    """Infinite for a line that was cut short."""
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


def _mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
