"""Rewards on prompts that are not trained on."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jdelta.rl.grpo import metrics
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.metrics import Metrics
from jdelta.rl.grpo.rewards import Rewards
from jdelta.rl.grpo.rows import Row, Rows
from jdelta.rl.rollout.engine import usual_batch
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.prompts import Encoder
from jdelta.rl.rollout.sampler import Sampler
from jdelta.rl.rollout.speculation import Speculation
from jdelta.rl.workers.board import Sample

Datasets = Iterable[Row] | Mapping[str, Iterable[Row]]
Named = dict[str | None, list[Row]]  # A dataset that came alone has no name.
# From prompts by request id, and a number for each, to their completions in turn.
Sampling = Callable[[dict[int, list[int]], int], list[Sample]]


class _Set(NamedTuple):
    rows: list[Row]
    prompts: dict[int, list[int]]


def read(datasets: Datasets) -> Named:
    named: Mapping[Any, Any] = datasets if isinstance(datasets, Mapping) else {None: datasets}
    return {name: Rows(rows, what=_what(name)).all() for name, rows in named.items()}


class Evaluation:
    """Making one checks its rows. Every run of it draws the same noise."""

    def __init__(self, named: Named, encoder: Encoder, rewards: Rewards, args: GRPOConfig) -> None:
        self._encoder = encoder
        self._rewards = rewards
        self._count = args.num_generations_eval or args.num_generations
        self._sets = {}
        requests = itertools.count(-1, -1)  # Training has the ids from 0 up.
        for name, rows in named.items():
            rewards.check(rows[0])
            prompts = {
                next(requests): encoder.encode(row["prompt"], f"row {number} of {_what(name)}")
                for number, row in enumerate(rows)
            }
            self._sets["eval_" if name is None else f"eval_{name}_"] = _Set(rows, prompts)

    def run(self, sample: Sampling, state: Any) -> Metrics:
        """`state` is the rewards' `trainer_state`."""
        found: Metrics = {}
        for prefix, (rows, prompts) in self._sets.items():
            samples = sample(prompts, self._count)
            scored = self._rewards.score_groups(rows, samples, self._encoder, state)
            own = metrics.of_rewards(scored) | metrics.of_completions(samples)
            found |= {prefix + name: value for name, value in own.items()}
        return found


def sample_here(
    policy: Policy, args: GRPOConfig, prompts: dict[int, list[int]], count: int
) -> list[Sample]:
    """As the workers would, for when there are none."""
    completions = Sampler(policy, Speculation(policy), usual_batch(policy.mesh)).generate(
        list(prompts.values()),
        n=count,
        max_new_tokens=args.max_completion_length,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        request_ids=list(prompts),
    )
    return [Sample(x.token_ids, x.logprobs, x.finish_reason, x.steps) for x in completions]


def _what(name: str | None) -> str:
    return "eval_dataset" if name is None else f"eval_dataset[{name!r}]"
