"""A look through the dataset before the first step."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.agent.transcript import Group
from jdelta.rl.grpo import origins
from jdelta.rl.grpo.config import prompts_per_step
from jdelta.rl.grpo.rows import Rows, serialised
from jdelta.rl.grpo.schedule import Schedule


class Survey(NamedTuple):
    identity: origins.Dataset
    longest_prompt: int  # In tokens, of those that it saw.


def take(rows: Rows, check: Callable[[Group], int], schedule: Schedule) -> Survey:
    """Raises for a prompt that would stop the run later. `check` does, or returns its length."""
    hashed = xxhash.xxh3_128()
    wait = notices.Wait()
    refused: list[str] = []
    longest = 0
    for drawn in rows.survey():
        hashed.update(serialised(drawn.row))
        wait.mention("checking the dataset's prompts before the first step")
        try:
            longest = max(longest, check(drawn.group(0, 1)))
        except UsageError as error:
            refused.append(str(error))
    if refused or rows.is_sampled:
        rounds = -(-schedule.steps // schedule.args.num_iterations)
        count = min(rounds * prompts_per_step(schedule.args), rows.size or 1)
        for drawn in itertools.islice(rows.starting_at(0), count):
            check(drawn.group(0, 1))
    if refused:
        logger.warning(
            "%s. This run will not draw it, but a longer one would stop at it (rows like this: %d)",
            refused[0],
            len(refused),
        )
    return Survey(origins.Dataset(rows.size, hashed.hexdigest()), longest)
