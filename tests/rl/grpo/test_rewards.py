import asyncio
import time
from functools import partial

import numpy as np
import pytest

import jdelta
from jdelta.rl import tasks
from jdelta.rl.grpo import rewards
from jdelta.rl.grpo.rewards import Rewards
from jdelta.rl.rollout.episodes import Episode


def score(functions, rows=({"prompt": "?"},), texts=("",), ids=((),)):
    played = zip(rows, texts, ids, strict=True)
    episodes = [Episode(row, (), list(own), text=text) for row, text, own in played]
    functions.score(episodes)
    return episodes


def test_advantages():
    table = np.array([[0.35] * 8, [0, 2, *[np.nan] * 6], [np.nan] * 8])
    for scale, divisor in {"group": 2**0.5, "none": 1, "batch": np.nanstd(table, ddof=1)}.items():
        found = rewards.group_advantages(table, scale)
        assert not found[[0, 2]].any()
        np.testing.assert_allclose(found[1] * divisor, [-1, 1, 0, 0, 0, 0, 0, 0], atol=1e-3)


def test_weighted_functions_take_the_columns_that_they_name():
    def exact(completions, right_answer):
        return [
            text == answer if answer else None
            for text, answer in zip(completions, right_answer, strict=True)
        ]

    def length(completion_ids, **columns):
        assert columns.keys() == {"prompts", "completions", "Right Answer", "trainer_state"}
        return [len(ids) or float("nan") for ids in completion_ids]

    both = Rewards([exact, length], [2, -0.5])
    rows = [{"prompt": "?", "Right Answer": answer} for answer in ("4", None, None)]
    scores = score(both, rows, ["4", "5", ""], [[1], [1, 2], []])
    np.testing.assert_equal([episode.reward for episode in scores], [1.5, -1, np.nan])
    with pytest.raises(jdelta.UsageError, match=r"exact needs 'right_answer'.*only solution, "):
        both.check(Episode({"prompt": "?", "solution": 4}, ()))


@pytest.mark.parametrize("result", [1.0, [1, 2], ["good"], [float("inf")], {0: 1.0}, "1"])
def test_a_bad_result_names_the_function(result):
    with pytest.raises(jdelta.UsageError, match="<lambda> must return a finite number"):
        score(Rewards(lambda: result, None))


def test_async_functions_run_together_and_in_one_loop_even_from_another():
    both_have_begun = asyncio.Barrier(2)  # It keeps to the loop in which it is first used.

    async def meet(completions, value):
        await asyncio.wait_for(both_have_begun.wait(), 60)
        return [value]

    functions = Rewards([partial(meet, value=1), lambda: [2], partial(meet, value=3)], None)

    async def in_a_notebook():
        return [list(episode.rewards.values()) for episode in score(functions)]

    assert [asyncio.run(in_a_notebook()) for _ in range(2)] == [[[1, 2, 3]]] * 2


def test_the_arithmetic_reward():
    texts = [[{"content": text}] for text in ("2 + 3 = 5.", "5 is not 15", "")]
    assert tasks.arithmetic_reward(texts, answer=[5] * 3) == pytest.approx([0.98, -0.022, 0])


def test_a_slow_function_is_mentioned_once(impatient, caplog):
    def slow(completions):
        time.sleep(0.6)
        return [0]

    functions = Rewards(slow, None)
    for _ in range(2):
        score(functions)
    assert caplog.messages == ["waiting for the reward function slow"]
