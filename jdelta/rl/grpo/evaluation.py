"""Rewards on prompts that are not trained on."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from jdelta.rl.agent.transcript import Group
from jdelta.rl.grpo import metrics
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.metrics import Metrics
from jdelta.rl.grpo.rollouts import Rolled, Rollouts, Upload
from jdelta.rl.grpo.rows import Row, Rows

Datasets = Iterable[Row] | Mapping[str, Iterable[Row]]
Named = dict[str | None, list[Row]]  # A dataset that came alone has no name.


def read(datasets: Datasets, needs_prompts: bool) -> Named:
    named: Mapping[Any, Any] = datasets if isinstance(datasets, Mapping) else {None: datasets}
    return {
        name: Rows(rows, what=_what(name), needs_prompts=needs_prompts).all()
        for name, rows in named.items()
    }


class Evaluation:
    """Making one gives each row to `check`. Every run of it draws the same noise."""

    def __init__(self, named: Named, check: Callable[[Group], object], args: GRPOConfig) -> None:
        size = args.num_generations_eval or args.num_generations
        self._at_once = max(args.completions_per_step // size, 1)
        self._sets: dict[str, list[Group]] = {}
        requests = itertools.count(-1, -1)  # Training has the ids from 0 up.
        for name, rows in named.items():
            groups = [
                Group(
                    row, next(requests), size, f"row {number} of {_what(name)}", is_evaluated=True
                )
                for number, row in enumerate(rows)
            ]
            for group in groups:
                check(group)
            self._sets["eval_" if name is None else f"eval_{name}_"] = groups

    def run(
        self,
        rollouts: Rollouts,
        upload: Upload | None,
        wait: Callable[[Future[Rolled]], Rolled] = Future.result,
    ) -> Metrics:
        """Plays and scores every dataset. `wait` gives each one's episodes, once all end."""
        found: Metrics = {}
        for prefix, groups in self._sets.items():
            scored = rollouts.score(wait(rollouts.begin(groups, upload, self._at_once)))
            own = metrics.of_rewards(scored) | metrics.of_episodes(scored.transcripts)
            found |= {prefix + name: value for name, value in own.items()}
        return found


def _what(name: str | None) -> str:
    return "eval_dataset" if name is None else f"eval_dataset[{name!r}]"
