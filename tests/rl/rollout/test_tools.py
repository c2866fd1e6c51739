"""What tools and environments may do, with scripted turns."""

import asyncio
import sqlite3
import threading

import numpy as np
import pytest

import jdelta
from jdelta.rl import GRPOConfig, GRPOTrainer
from jdelta.rl.grpo.rewards import reward_table
from tests.engine.samplers import MODEL
from tests.rl.agents import TOOLS, add, ask, call, needs_tools, nothing, play

pytestmark = needs_tools


@pytest.fixture
def model(styled):
    return styled("qwen3")


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_each_kind_of_failure_costs_one_turn(model, caplog):
    released = threading.Event()

    def misbehave(how: str) -> str:
        """Goes wrong.

        Args:
            how: In which way.
        """
        if how == "hang":
            released.wait()
        raise {"exit": SystemExit("bye"), "stop": StopIteration()}[how]

    async def stall(how: str) -> str:
        """Goes wrong too.

        Args:
            how: In which way.
        """
        await asyncio.sleep(3600 if how == "hang" else 0)
        raise {"exit": SystemExit("bye"), "cancel": asyncio.CancelledError()}[how]

    turns = {
        call("misbehave", how="hang"): "no result within 1 seconds",
        call("stall", how="hang"): "no result within 1 seconds",
        call("misbehave", how="exit"): "bye",
        call("stall", how="exit"): "bye",
        call("misbehave", how="stop"): "StopIteration",
        call("stall", how="cancel"): "CancelledError",
        call("stall", why="?"): "unexpected keyword argument 'why'",
        call("missing"): "Tool missing not found",
        '<tool_call>{"name": "add", "arguments": {</tool_call>': "malformed",
        '<tool_call>{"name": "add", "arguments": [1, 2]}</tool_call>': "must be a JSON object",
        '<tool_call>["add"]</tool_call>': "it has no name",
    }
    script = {f"Case {i}?": [turn, call("add", a=1, b=2), "3"] for i, turn in enumerate(turns)}
    tools = [misbehave, stall, add]
    found = play(model, script, settings={"tool_timeout": 1}, tools=tools).episodes
    released.set()
    for episode, problem in zip(found, turns.values(), strict=True):
        first, second = results(episode)
        assert first.startswith("{'error': ")
        assert problem in first
        assert (second, episode.messages[-1]["content"]) == ("3", "3")
        assert [use.has_failed for use in episode.tool_uses] == [True, False]
    assert f"the tool misbehave raised SystemExit('bye') at {__file__}:" in caplog.text


def test_a_huge_result_ends_its_episode(model, caplog):
    script = {"Hi?": [call("repeat", text="word ", times=10**7)]}
    (found,) = play(model, script, tools=TOOLS).episodes
    assert (found.length, results(found)) == (len(found.tokens), [])
    assert "did not fit in max_completion_length" in caplog.text


def test_no_episode_or_reward_waits_for_another_groups_tools(model):
    """The slow episode's only call returns once the others have taken all turns and been scored."""
    scored = threading.Barrier(3, timeout=30)

    def wait() -> str:
        """Waits."""
        return f"released as number {scored.wait()}"

    def plain(prompts):
        if "Quick" in prompts[0][0]["content"]:
            scored.wait()
        return [1]

    quick = [call("add", a=1, b=2)] * 3 + ["3"]
    script = {"Slow?": [call("wait"), "Done"], "Quick?": quick, "Quick too?": quick}
    found = play(model, script, reward=plain, tools=[wait, add])
    assert results(found.episodes[0])[0].startswith("released")
    assert reward_table(found.groups).tolist() == [[1]] * 3


def test_a_turns_async_calls_overlap_and_their_results_keep_their_order(model):
    both = asyncio.Barrier(2)

    async def meet(name: str) -> list:
        """Meets.

        Args:
            name: Its own.
        """
        await both.wait()
        return [{"type": "text", "text": name}]

    calls = call("meet", name="a") + call("add", a=1, b=2) + call("meet", name="b")
    (found,) = play(model, {"Hi?": [calls, "Done"]}, tools=[meet, add]).episodes
    assert results(found) == ["a", "3", "b"]


class Ledger:
    """SQLite refuses any thread but the one that opened it."""

    def __init__(self):
        self._db = sqlite3.connect(":memory:")
        self._db.execute("create table entries (amount)")

    def reset(self, target, prompt=None):
        self._db.execute("delete from entries")
        self.target = target
        return f"Reach {target}?"

    def enter(self, amount: int) -> int:
        """Adds an entry, and returns the total.

        Args:
            amount: What to add.
        """
        self._db.execute("insert into entries values (?)", [amount])
        return self._total()

    def get_reward(self):
        return self._total() == self.target

    def _total(self):
        return self._db.execute("select total(amount) from entries").fetchone()[0]

    @property
    def trap(self):
        raise AssertionError


class Quiz:
    def reset(self, **row):
        assert "environment" not in row

    async def get_reward(self):
        return 0.25


def test_environments_are_chosen_reset_kept_apart_and_rewarded(model):
    def seen(environments, prompts, completions):
        assert all(own[-1]["role"] == "assistant" for own in completions)
        for environment, prompt in zip(environments, prompts, strict=True):
            assert isinstance(environment, Quiz) or f"Reach {environment.target}?" in str(prompt)
        return [len(set(environments))] * len(environments)

    rows = [
        {"environment": "ledger", "target": 5},
        ask("Now: ", environment="ledger", target=6),
        ask("Why?", environment="quiz"),
    ]
    entries = [call("enter", amount=2), call("enter", amount=3), "Done"]
    script = {
        "Reach 5?": entries,
        "Now: Reach 6?": entries,
        "Why?": [call("enter", amount=1), "Oh"],
    }
    factories = {"ledger": Ledger, "quiz": Quiz}
    settings = {"reward_weights": [10]}
    found = play(model, script, rows, seen, 2, settings, tools=[add], environment_factory=factories)
    assert list(map(results, found.episodes[:4])) == [["2.0", "5.0"]] * 4
    assert "not found" in results(found.episodes[4])[0]
    np.testing.assert_equal(
        [x.rewards["Ledger"] for x in found.episodes], [1, 1, 0, 0, np.nan, np.nan]
    )
    assert reward_table(found.groups).tolist() == [[21, 21], [20, 20], [20.25, 20.25]]
    assert rows[1]["prompt"] == ask("Now: ")["prompt"]


def test_a_timeout_in_an_environment_that_is_tied_to_its_thread_does_not_stop_the_run(
    model, caplog
):
    released = threading.Event()

    class Stuck(Ledger):
        def hang(self) -> str:
            """Waits."""
            released.wait()

    script, settings = {"Reach 0?": [call("hang"), "Done"]}, {"tool_timeout": 0.2}
    found = play(model, script, [{"target": 0}], settings=settings, environment_factory=Stuck)
    released.set()
    assert np.isnan([x.rewards["Stuck"] for x in found.episodes]).all()
    assert "after a tool's timeout, Stuck.get_reward raised" in caplog.text


def test_environments_are_reused_and_no_more_are_in_flight_than_allowed(model):
    def counted(environments):
        used.update(environments)
        return [0] * len(environments)

    used, settings = set(), {"max_inflight_tasks": 4, "num_generations": 2}
    rows = [{"target": 1}] * 9
    play(model, {"Reach 1?": ["No"]}, rows, counted, 2, settings, environment_factory=Ledger)
    assert len(used) == 4


def test_an_environments_own_error_stops_the_run(model):
    with pytest.raises(TypeError, match="target"):
        play(model, {"Hi?": []}, reward=None, environment_factory=Ledger)


def undocumented(a: int) -> int:
    return a


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [undocumented]}, "undocumented needs type hints, and a docstring"),
        ({"tools": [add, add]}, "two tools are named 'add'"),
        ({"tools": add}, "must be a list of functions"),
        ({"tools": [{"name": "add"}]}, "must be a function or a method"),
        ({"tools": TOOLS, "rollout_func": len}, "cannot go with tools"),
        ({"tools": TOOLS, "reward_funcs": None}, "unless there is an environment with get_reward"),
        ({"tools": TOOLS, "train_dataset": None}, "train_dataset is empty"),
        ({"environment_factory": Quiz()}, "must be a class or a function"),
        ({"environment_factory": dict}, "made a dict, which has no reset"),
        ({"environment_factory": {"quiz": Quiz}, "train_dataset": None}, "needs a train_dataset"),
        (
            {"environment_factory": Quiz, "train_dataset": None, "args": GRPOConfig(max_steps=-1)},
            "set max_steps",
        ),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        GRPOTrainer(MODEL, **{"reward_funcs": nothing, "train_dataset": [ask("?")]} | options)


@pytest.mark.parametrize(
    ("row", "agent", "message"),
    [
        ({"prompt": "text"}, {"tools": TOOLS}, "row 0 must be chat messages.*--chat"),
        (ask("?"), {"environment_factory": {"quiz": Quiz}}, "row 0 is None.* only 'quiz'"),
    ],
)
def test_bad_rows_are_refused_before_the_first_step(model, tmp_path, row, agent, message):
    with pytest.raises(jdelta.UsageError, match=message):
        GRPOTrainer(model, nothing, GRPOConfig(str(tmp_path)), [row], **agent).train()
