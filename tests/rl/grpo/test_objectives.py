"""A researcher's own loss and advantages, dynamic sampling, and the weights that callbacks see."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import jdelta
from jdelta.interop import hf
from jdelta.models import sharding
from jdelta.models.decoder import Decoder
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import LoraConfig
from jdelta.rl.grpo.loss import OwnLoss
from jdelta.rl.grpo.rewards import Advantages
from jdelta.rl.rollout.episodes import Episode
from tests.arrays import assert_same
from tests.engine.samplers import MODEL
from tests.rl import runs
from tests.rl.runs import column, low_ids

pytestmark = pytest.mark.usefixtures("one_batch_size", "no_figure")


def trainer(folder, reward=low_ids, **options):
    return runs.trainer(folder, reward, **{"in_process": True, "max_steps": 2} | options)


def test_a_loss_and_advantages_of_ones_own_give_the_gradient_of_a_plain_model(tmp_path, caplog):
    """It has a term for each input. Those of the entropy are not finite outside the loss."""
    seen = {}

    def by_token(rewards, prompts, completion_ids, trainer_state):
        assert (rewards.shape, trainer_state.max_steps) == ((2, 8), 1)
        pairs = zip(rewards.ravel(), completion_ids, strict=True)
        advantages = [reward * np.arange(len(ids)) for reward, ids in pairs]
        seen.update(episodes=list(zip(prompts, completion_ids, advantages, strict=True)))
        return advantages

    def terms(logprobs, reference, entropy, advantages, mean):
        return (reference - advantages) * logprobs - jnp.log(entropy) + mean**2 / entropy

    def own(tokens):
        mean = tokens.completion_mean(tokens.logprobs)
        losses = terms(
            tokens.logprobs, tokens.ref_logprobs, tokens.entropy, tokens.advantages, mean
        )
        return losses, {"gap": jnp.abs(tokens.old_logprobs - tokens.sampler_logprobs)}

    options = {"loss_fn": own, "advantage_fn": by_token, "epsilon": 0.1, "beta": 0.5}
    (step,) = trainer(tmp_path, max_steps=1, **options).train()

    checkpoint = HFCheckpoint(MODEL)
    tokens, mask, advantages = np.zeros((16, 11), int), np.zeros((16, 8)), np.zeros((16, 8))
    for row, (prompt, ids, own_advantages) in enumerate(seen["episodes"]):
        tokens[row, : 3 + len(ids)] = prompt + ids
        mask[row, : len(ids)], advantages[row, : len(ids)] = 1, own_advantages

    def plain(params):
        every = jax.nn.log_softmax(Decoder(checkpoint.config, params)(tokens)[:, 2:-1])
        logprobs = jnp.take_along_axis(every, tokens[:, 3:, None], -1)[..., 0]
        entropy = -(jnp.exp(every) * every).sum(-1)
        mean = (logprobs * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)
        losses = terms(logprobs, jax.lax.stop_gradient(logprobs), entropy, advantages, mean)
        return (losses * mask).sum() / mask.sum()

    params = checkpoint.params("float32", sharding.make_mesh(), stacked=True)
    loss, gradients = jax.jit(jax.value_and_grad(plain))(params)
    norm = np.sqrt(sum(np.square(x).sum() for x in jax.tree.leaves(gradients)))
    assert (step["loss"], step["grad_norm"]) == pytest.approx((float(loss), float(norm)), rel=1e-4)
    assert step["loss/gap"] < 1e-5
    assert "jdelta does not apply 'beta', 'epsilon'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": lambda tokens: tokens.logprobs.mean()}, r"each token.* is of shape \(\)"),
        ({"loss_fn": lambda tokens: (tokens.logprobs, {"x": 1})}, "Its loss/x is int"),
        ({"loss_fn": lambda tokens: tokens.old_logprobs}, "has no gradient"),
        ({"advantage_fn": lambda completion_ids: 0}, "first parameter is 'completion_ids'"),
        ({"num_generations": 1}, "at least 2"),
        ({"loss_fn": "dapo"}, "loss_fn must be a function"),
        ({"advantage_fn": lambda: 0}, "takes the rewards first"),
        ({"advantage_fn": lambda rewards, answer: 0}, "advantage_fn <lambda> needs 'answer'"),
        ({"reward": None}, "reward_funcs must be a function"),
        ({"stop": ["a", ""]}, "stop must be a list of strings"),
        ({"stop": "a"}, "no tokenizer files, which stop strings need"),
        ({"workers": 2}, "cannot go with vllm_servers or workers"),
        ({"in_process": None, "vllm_servers": "http://a", "drafter": "ngram"}, "no drafter"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        trainer(tmp_path, **options)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards: rewards.mean(1), "an entry for each of the 16 completions"),
        (lambda rewards: None, "an entry for each of the 16 completions"),
        (lambda rewards: [[0] * 99] * 16, "one for each of its .* completion_ids, not 99 of them"),
        (lambda rewards: rewards * np.nan, "completion 0 an advantage that is not finite"),
    ],
)
def test_bad_advantages_are_named(tmp_path, function, message):
    with pytest.raises(jdelta.UsageError, match=message):
        trainer(tmp_path, advantage_fn=function).train()


@pytest.mark.parametrize("max_staleness", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_dynamic_sampling_trains_on_groups_that_differ_and_resumes(tmp_path, max_staleness):
    rows = [{"prompt": [5 + i, 6, 7], "number": i} for i in range(12)]

    def reward(number):
        return [index * (row % 3 == 0) for index, row in enumerate(number)]

    def run(folder, resume=False, **options):
        trained = []

        def advantages(rewards, number):
            trained.append(number[::8])
            return rewards - rewards.mean(1, keepdims=True)

        options |= {"dynamic_sampling": True, "shuffle_dataset": False, "rows": rows}
        options |= {"advantage_fn": advantages, "max_staleness": max_staleness}
        return trainer(tmp_path / folder, reward, **options).train(resume), trained

    history, trained = run("whole", max_steps=3)
    assert trained == [[0, 3], [6, 9], [0, 3]]
    assert column(history, "dynamic_sampling/replaced_groups") == [2, 4, 4]
    assert column(history, "frac_reward_zero_std") == pytest.approx([2 / 4, 4 / 6, 4 / 6])
    assert max(column(history, "rollout/max_staleness")) <= max_staleness
    if not max_staleness:
        run("parts", max_steps=2)
        resumed, _ = run("parts", resume=True, max_steps=3)
        for name in ("epoch", "num_tokens", "sync/trainer_digest", "grad_norm"):
            assert column(resumed, name) == column(history, name)


def test_dynamic_sampling_makes_do_with_few_groups_and_gives_up_on_none(tmp_path):
    calls = itertools.count()

    def once(completions):
        return np.arange(16) * (np.arange(16) < 8) * (next(calls) == 4)

    own = trainer(tmp_path, once, dynamic_sampling=True)
    with pytest.raises(jdelta.UsageError, match="tried 20 prompts for one step"):
        own.train()
    (step,) = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert step["dynamic_sampling/replaced_groups"] == 18
    assert step["grad_norm"] > 0


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"peft_config": LoraConfig(), "dtype": "bfloat16"}, marks=pytest.mark.slow)],
)
def test_a_callback_reads_a_copy_of_each_steps_weights(tmp_path, options):
    digests = []

    class Reader(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            weights = model.state_dict()
            assert {x.dtype for x in weights.values()} == {np.dtype("float32")}
            digests.append(jdelta.digest({k: x.astype(args.dtype) for k, x in weights.items()}))
            with ThreadPoolExecutor(1) as other:
                assert_same(other.submit(own.state_dict).result(), weights)
            for x in weights.values():
                x[...] = 0

    own = trainer(tmp_path, callbacks=[Reader], **options)
    with pytest.raises(jdelta.UsageError, match="nothing has been trained yet"):
        own.state_dict()
    assert column(own.train(), "sync/sampler_digest") == digests
    assert digests[0] != digests[1]
    if not options:
        assert_same(own.state_dict(), dict(hf.read(tmp_path / "model")))


@pytest.mark.parametrize("name", ["advantages", "ref_logprobs"])
def test_a_jitted_loss_keeps_the_reference_only_if_it_reads_it(name):
    own = OwnLoss(jax.jit(lambda tokens: tokens.logprobs * getattr(tokens, name)))
    assert own.reads_reference == (name == "ref_logprobs")


def test_advantages_are_not_given_environments_that_others_may_have_reset():
    episode = Episode({"prompt": [5]}, (5,), environment=object())
    with pytest.raises(jdelta.UsageError, match="needs 'environments'"):
        Advantages(lambda rewards, environments: rewards, "group", dict).check(episode)


def test_one_completion_for_each_prompt_trains_and_a_nan_loss_is_named(tmp_path, caplog):
    options = {"loss_fn": lambda tokens: jnp.log(tokens.logprobs), "advantage_fn": lambda x: x}
    (step,) = trainer(tmp_path, num_generations=1, max_steps=1, **options).train()
    assert step["grad_norm"] > 0
    assert "the loss of step 1 is nan" in caplog.text


@pytest.mark.parametrize(
    ("n", "given", "expected"),
    [
        (1, [1, 2], [1, 2]),
        (1, [[1], [2]], [1, 2]),
        (1, [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        (1, [[[1, 2]], [[3, 4]]], [[1, 2], [3, 4]]),
        (2, [[1, 2], [3, 4]], [1, 2, 3, 4]),
        (2, [[1, 2], 3, [4, 5], 6], [[1, 2], 3, [4, 5], 6]),
        (2, [[1, 2, 3], [4]], None),
    ],
)
def test_advantages_by_group_are_told_from_those_by_token(n, given, expected):
    groups = [[Episode({"prompt": [5]}, (5,), [6, 7]) for _ in range(n)] for _ in range(2)]
    advantages = Advantages(lambda rewards: given, "group", dict)
    if expected is None:
        with pytest.raises(jdelta.UsageError, match="an entry for each of the 4 completions"):
            advantages.assign(groups)
        return
    advantages.assign(groups)
    assert [np.asarray(x.advantage).tolist() for group in groups for x in group] == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss_fn": lambda tokens: 0 * tokens.logprobs}, "the gradient was zero"),
        ({"advantage_fn": lambda rewards: 0 * rewards}, "advantage_fn gave only zeros"),
        ({"mask_truncated_completions": True, "top_k": 1}, "cut off and masked"),
        ({"loss_fn": lambda tokens: tokens.logprobs, "reward": lambda bound: bound}, None),
    ],
)
def test_a_run_that_learns_nothing_says_why(tmp_path, caplog, monkeypatch, options, cause):
    monkeypatch.setattr("jdelta.rl.grpo.run._IDLE_BATCHES", 2)
    trainer(tmp_path, save_steps=0, **options).train()
    said = [message for message in caplog.messages if "nothing has been learnt" in message]
    assert [cause in message for message in said] == ([True] if cause else [])
