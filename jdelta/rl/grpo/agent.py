"""A trainer's tools, environments or `rollout_func`, and what they ask of its rows and rewards."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jdelta.errors import UsageError
from jdelta.rl.agent.custom import RolloutFunction
from jdelta.rl.agent.environments import Environments, Factory
from jdelta.rl.agent.player import Player, prompt_of
from jdelta.rl.agent.toolbox import Tool
from jdelta.rl.agent.transcript import Group
from jdelta.rl.grpo import sources
from jdelta.rl.grpo.config import GRPOConfig, prompts_per_step
from jdelta.rl.grpo.rewards import Rewards
from jdelta.rl.grpo.rows import Row, Rows


class Agent:
    """Takes the arguments of `GRPOTrainer`. With none of them, an episode is one plain turn."""

    def __init__(
        self,
        tools: Sequence[Tool] | None,
        factory: Factory | Mapping[str, Factory] | None,
        rollout_func: RolloutFunction | None,
    ) -> None:
        self.has_environments = factory is not None
        is_acting = bool(tools) or self.has_environments
        if rollout_func is not None and not callable(rollout_func):
            raise UsageError(f"rollout_func must be a function, not {rollout_func!r:.80}")
        if rollout_func and is_acting:
            raise UsageError(
                "a rollout_func plays whole episodes, so it cannot go with tools or "
                "environment_factory; have it call them itself"
            )
        self.rollout_func = rollout_func
        self.environments = Environments(tools, factory) if is_acting else None
        self._is_chosen_by_rows = isinstance(factory, Mapping)

    @property
    def reward_names(self) -> list[str]:
        return self.environments.reward_names if self.environments else []

    @property
    def functions(self) -> dict[str, Any]:
        given = self.environments.functions if self.environments else [self.rollout_func]
        return {sources.name(fn): fn for fn in given if fn}

    def close(self) -> None:
        """Closes the environments that it has made."""
        if self.environments:
            self.environments.close()

    def rows(self, dataset: Iterable[Row] | None, args: GRPOConfig) -> Rows:
        if dataset is None:
            dataset = self._stand_in(args)
        seed = args.seed if args.shuffle_dataset else None
        return Rows(dataset, seed, needs_prompts=not self.has_environments)

    def check_rewards(self, rewards: Rewards, row: Row) -> None:
        if self.rollout_func:
            return  # It may add any columns.
        rewards.check({**row, "prompt": prompt_of(row)}, self.has_environments)

    def check_prompt(self, player: Player, group: Group) -> int:
        """Returns its length in tokens, which for a `rollout_func` is only a guess."""
        with contextlib.suppress(UsageError) if self.rollout_func else contextlib.nullcontext():
            return player.check(group)
        return 0

    def _stand_in(self, args: GRPOConfig) -> list[Row]:
        """For no dataset. `reset` then gives each prompt."""
        if not self.has_environments:
            return []
        if self._is_chosen_by_rows:
            raise UsageError("a dict of environments needs a train_dataset, to choose among them")
        return [{"prompt": prompt_of({})}] * prompts_per_step(args)
