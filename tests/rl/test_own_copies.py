"""Nothing that the user's code does to its arguments changes anything else."""

import copy
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers

import jdelta
from jdelta.interop import hf
from jdelta.rl import GRPOConfig, GRPOTrainer, tasks
from tests.engine.samplers import MODEL, tiny
from tests.rl.agents import ask, call, needs_tools
from tests.rl.runs import column
from tests.rl.speakers import speaker
from tests.servers import wait_for

pytestmark = pytest.mark.usefixtures("worker_thread", "one_batch_size", "no_figure")

END = "<|im_end|>"
DRAW = call("draw", hand=[3, 1, 2])


class Dealer:
    def reset(self, deck, **row):
        self.deck = deck

    def draw(self, hand: list[int]) -> int:
        """Takes the top card.

        Args:
            hand: The cards so far.
        """
        hand.sort()
        return self.deck.pop(0)


def evaluate(model, reward, rows, **agent):
    args = GRPOConfig(dtype="float32", num_generations=4, max_tool_calling_iterations=1)
    return GRPOTrainer(model, reward, args, rows, **agent).evaluate(rows)


@needs_tools
def test_each_episode_has_its_own_row_and_each_tool_its_own_arguments(tmp_path):
    """As in langchain-ai/langchain#24677, where a lock must also survive the copying."""

    def record(completions, deck, lock):
        assert all(own is rows[0]["lock"] for own in lock)
        for chat, own in zip(completions, deck, strict=True):
            seen.append(
                (chat[0]["tool_calls"][0]["function"]["arguments"], chat[1]["content"], own)
            )
        return [0] * len(deck)

    seen = []
    rows = [ask("?", deck=[7, 8, 9, 10], lock=threading.Lock())]
    model = speaker(tmp_path, tasks.CHATML, [[DRAW, END]], END)
    evaluate(model, record, rows, environment_factory=Dealer)
    assert seen == [({"hand": [3, 1, 2]}, "7", [7, 8, 9, 10])] * 4


def test_each_completion_and_each_reward_has_its_own_prompt_and_columns(tmp_path):
    """A judge's conversation, and the shared dict of NovaSky-AI/SkyRL#1189."""

    def judge(prompts, completions, info):
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt += completion
        return [
            10 * len(prompt) + own.pop("answer") for prompt, own in zip(prompts, info, strict=True)
        ]

    rows = [ask("?", info={"answer": 4})]
    found = evaluate(speaker(tmp_path, tasks.CHATML, [["Hi", END]], END), [judge, judge], rows)
    assert (found["eval_reward"], found["eval_reward_std"]) == (48, 0)
    assert rows == [ask("?", info={"answer": 4})]


def test_a_generator_may_fill_one_dict_again_and_again():
    """As in a review of huggingface/trl#6351."""

    def rows():
        row = {"prompt": [0]}
        for row["prompt"][0] in range(5, 8):
            yield row

    def record(prompts):
        seen.extend(prompts)
        return [0] * len(prompts)

    seen = []
    args = GRPOConfig(dtype="float32", num_generations_eval=1, max_completion_length=1)
    GRPOTrainer(MODEL, record, args, rows()).evaluate(rows())
    assert seen == [[5], [6], [7]]


@dataclasses.dataclass
class Board:
    moves: list


def spoil(value, rng):
    """Changes all that can be changed in a value, in ways that the generator chooses."""
    if isinstance(value, np.ndarray):
        value += 1
    elif isinstance(value, list):
        for item in value:
            spoil(item, rng)
        ways = [value.clear, value.reverse, lambda: value.insert(0, 5), lambda: value.sort(key=str)]
        rng.choice(ways)()
    elif isinstance(value, dict):
        for key in list(value):
            spoil(value[key], rng)
            if rng.random() < 0.5:
                value[key] = rng.choice([None, 0, "spoilt"])
    elif isinstance(value, Board | transformers.TrainerState) or hasattr(value, "token_ids"):
        spoil(vars(value), rng)


def run(folder, model, kind, alter):
    """A run all of whose code calls `alter` on its arguments, once it has used them."""

    def reward(completion_ids, trainer_state, **others):
        seen = [others[name] for name in ("prompts", "completions", "deck", "board", "weights")]
        scores = [
            (sum(i * x for i, x in enumerate(ids)) + len(repr(own)) + trainer_state.global_step) % 7
            for ids, *own in zip(completion_ids, *seen, strict=True)
        ]
        alter([completion_ids, trainer_state, others])
        return scores

    async def async_reward(**given):
        return reward(**given)

    class Environment(Dealer):
        def reset(self, **row):
            self.deck = list(row["deck"])
            alter(row)

        def draw(self, hand: list[int]) -> int:
            """Takes the top card.

            Args:
                hand: The cards so far.
            """
            card = self.deck.pop(0) + hand[0]
            alter(hand)
            return card

    def rollout_func(prompts, trainer):
        played = trainer.generate(prompts)
        output = {
            "prompt_ids": [list(x.prompt_ids) for x in played],
            "completion_ids": [list(x.token_ids) for x in played],
            "logprobs": None,
        }
        alter(
            [prompts, played, trainer.args.lr_scheduler_kwargs, trainer.args.chat_template_kwargs]
        )
        return output

    class Callback(transformers.TrainerCallback):
        def on_log(self, args, state, control, processing_class, logs=None, **others):
            history = state.log_history
            alter([args.lr_scheduler_kwargs, args.chat_template_kwargs, state, logs])
            state.log_history = history
            if alter is not unaltered:
                processing_class.chat_template = "spoilt"

        on_step_begin = on_step_end = on_train_begin = on_log

    rows = [
        ask(f"Row {i}?", deck=[i, 8, 9], board=Board([[i]]), weights=np.arange(2)) for i in range(2)
    ]
    before = copy.deepcopy(rows)
    args = GRPOConfig(
        str(folder),
        max_steps=3,
        learning_rate=1e-2,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr": 1e-3},
        chat_template_kwargs={"tools": None},
        max_completion_length=48,
        max_tool_calling_iterations=1,
        vllm_importance_sampling_correction=False,
        save_steps=0,
    )
    agents = {"tools": {"environment_factory": Environment}, "own": {"rollout_func": rollout_func}}
    trainer = GRPOTrainer(
        model,
        [reward, async_reward],
        args,
        rows,
        callbacks=[Callback],
        on_step=alter,
        **agents[kind],
    )
    history = trainer.train()
    assert repr(rows) == repr(before)
    names = ["step", "reward", "grad_norm", "learning_rate", "num_tokens", "sync/trainer_digest"]
    return [column(history, name) for name in names], jdelta.digest(dict(hf.read(folder / "model")))


def unaltered(value):
    pass


@needs_tools
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tools", "own"])
def test_code_that_alters_all_that_it_is_given_gives_the_same_run(tmp_path, kind):
    turns = [[DRAW, END], ["Pass", END], ["Fold", " now", END]]
    model = speaker(tmp_path / "model", tasks.CHATML, turns, END)
    expected = run(tmp_path / "calm", model, kind, unaltered)
    assert len(set(expected[0][-1])) == 3
    for seed in range(2):
        rng = random.Random(seed)
        assert run(tmp_path / str(seed), model, kind, lambda x, rng=rng: spoil(x, rng)) == expected


@pytest.mark.parametrize("how", ["sync", "set_params"])
def test_sampling_and_new_weights_take_turns(tmp_path, how):
    versions = [
        {name: np.float32(x) * scale for name, x in hf.read(MODEL).items()} for scale in (1, 2)
    ]
    with jdelta.Publisher(tmp_path) as publisher:
        for weights in versions:
            publisher.publish(weights)
    sampler = tiny(stream=tmp_path)

    def use(version):
        return sampler.sync(version) if how == "sync" else sampler.set_params(versions[version])

    def sample():
        found = sampler.generate([[5, 6, 7]], n=8, max_new_tokens=40, seed=0, eos_token_ids=[])
        return [(x.version, x.token_ids) for x in found]

    expected = [(use(version), sample())[1] for version in (0, 1)]
    with ThreadPoolExecutor(3) as threads:
        sampled = [threads.submit(sample) for _ in range(24)]
        while not sampled[-1].done():
            use(0), use(1)
    assert {expected.index(future.result()) for future in sampled} == {0, 1}


def test_a_sync_that_waits_for_its_version_lets_other_threads_sample(tmp_path, impatient, caplog):
    sampler = tiny(stream=tmp_path)
    with jdelta.Publisher(tmp_path) as publisher, ThreadPoolExecutor(1) as thread:
        syncing = thread.submit(sampler.sync, 0, timeout=60)
        wait_for(lambda: "waiting" in caplog.text, "the wait")
        assert sampler.generate([[5]], max_new_tokens=1)[0].version is None
        publisher.publish(dict(hf.read(MODEL)))
        assert syncing.result().version == 0
    with pytest.raises(jdelta.WaitError):
        sampler.sync(1, timeout=0.01)
