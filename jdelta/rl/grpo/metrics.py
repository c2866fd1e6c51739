"""A step's metrics, under TRL's names where it has them, and their file."""

import dataclasses
import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from jdelta.interop import owned_files
from jdelta.notices import logger
from jdelta.rl.agent.transcript import Transcript
from jdelta.rl.grpo import rewards
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.learner import Update
from jdelta.rl.grpo.rewards import Scored
from jdelta.rl.grpo.rollouts import Rolled

Metrics = dict[str, Any]

_LATEST = (
    "step epoch num_tokens skipped_steps learning_rate sync/version rollout/drafter_version"
).split()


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


def of_episodes(transcripts: Sequence[Transcript]) -> Metrics:
    lengths = [transcript.length for transcript in transcripts]
    are_cut = [transcript.finish_reason == "length" for transcript in transcripts]
    found = {
        "completions/mean_length": float(np.mean(lengths)),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": float(np.mean(are_cut)),
    }
    if any(transcript.tool_uses is not None for transcript in transcripts):
        uses = [use for transcript in transcripts for use in transcript.tool_uses or ()]
        found |= {
            "tools/call_frequency": len(uses) / len(transcripts),
            "tools/failure_frequency": sum(use.has_failed for use in uses) / max(len(uses), 1),
            "tools/mean_seconds": _mean(np.array([use.seconds for use in uses])),
        }
    return found


def of_rollouts(rolled: Rolled) -> Metrics:
    results = rolled.played.results
    tokens = sum(len(result.sample.token_ids) for result in results)
    steps = sum(result.sample.steps for result in results)
    drafters = [x.drafter_version for x in results if x.drafter_version is not None]
    found = {
        "rollout/seconds": rolled.seconds,
        "rollout/acceptance_length": tokens / steps if steps else math.nan,
        "rollout/drafter_version": max(drafters, default=None),
    }
    for result in results:
        for activity, seconds in msgspec.structs.asdict(result.seconds).items():
            key = f"workers/{result.worker}/{activity}"
            found[key] = found.get(key, 0) + seconds
    return found


def of_sync(rolled: Rolled) -> Metrics:
    """Of the newest version that the rollouts met. A `rollout_func` may have asked no worker."""
    sent = rolled.sent
    assert sent is not None
    syncs = (result.sync for result in rolled.played.results)
    reports = [sync for sync in syncs if sync and sync.version == sent.version]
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


def of_staleness(transcripts: Sequence[Transcript], version: int) -> Metrics:
    """How many versions the sampled tokens are behind the one that is trained on them."""
    behind = [version - transcript.sampled_versions() for transcript in transcripts]
    joined = np.concatenate(behind)
    return {
        "rollout/mean_staleness": _mean(joined),
        "rollout/max_staleness": int(joined.max(initial=0)),
        "rollout/mixed_ratio": float(np.mean([len(np.unique(x)) > 1 for x in behind])),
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
        owned_files.write_whole(self.path, b"".join(kept))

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
