"""Episodes of scripted turns: their tokens, their mask and their gradient."""

import jax
import numpy as np
import pytest

import jdelta
from benchmarks import job
from jdelta.models import sharding
from jdelta.models.decoder import Decoder
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, GRPOTrainer, tasks
from jdelta.rl.grpo import metrics
from jdelta.rl.grpo.console import logged_completion
from jdelta.rl.grpo.packing import BatchShapes, weigh
from jdelta.rl.grpo.rewards import reward_table
from jdelta.rl.rollout import chat
from jdelta.rl.rollout.episodes import GIVEN
from tests.models.tiny import SMOL, SMOL_COMMIT
from tests.rl import agents
from tests.rl.agents import CASES, TEMPLATES, TOOLS, ask, call, needs_tools, nothing, play, scripts


def mask(episode):
    return [int(version != GIVEN) for version in episode.versions]


@needs_tools
@pytest.mark.parametrize("case", CASES)
def test_ids_masks_messages_and_metrics_are_trls(styled, case):
    style, settings = CASES[case]
    found = play(styled(style), scripts(style), settings=settings, tools=TOOLS).episodes
    expected = agents.trls()[case]
    assert [episode.tokens for episode in found] == expected["ids"]
    assert list(map(mask, found)) == expected["masks"]
    assert [episode.messages for episode in found] == expected["completions"]
    ours = metrics.of_episodes(found)
    del ours["tools/mean_seconds"]
    assert ours == pytest.approx({name: expected["metrics"][name] for name in ours})


@needs_tools
@pytest.mark.parametrize("style", TEMPLATES)
@pytest.mark.slow
def test_the_gradient_is_that_of_a_plain_masked_loss(styled, style):
    played = play(styled(style), scripts(style), tools=TOOLS).episodes[1:4]
    advantages = np.array([1.0, -0.5, 2.0])
    args = GRPOConfig(dtype="float32", vllm_importance_sampling_correction=False)
    checkpoint = HFCheckpoint(styled(style))
    for episode, advantage in zip(played, advantages, strict=True):
        episode.advantage = advantage
    shapes = BatchShapes(sharding.make_mesh(), (640,))
    learner = job.loaded_learner(checkpoint, args, shapes, weigh(played, args))
    learner.differentiate(1)

    masks = agents.trls()[style]["masks"][1:4]

    @jax.jit
    @jax.grad
    def gradient(params, tokens, weights):
        logprobs = jax.nn.log_softmax(Decoder(checkpoint.config, params)(tokens[None])[0, :-1])
        return -logprobs[np.arange(len(logprobs)), tokens[1:]] @ weights[1:]

    each = []
    for episode, own, advantage in zip(played, masks, advantages, strict=True):
        tokens, weights = np.zeros(640, np.int32), np.zeros(640, np.float32)
        start = len(episode.prompt)
        tokens[: start + len(own)] = [*episode.prompt, *episode.tokens]
        weights[start : start + len(own)] = np.multiply(own, advantage / sum(map(sum, masks)))
        each.append(gradient(learner.state.params, tokens, weights))
    expected = jax.tree.map(lambda *x: sum(x), *each)
    for ours, theirs in zip(*map(jax.tree.leaves, (learner._gradients, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@needs_tools
@pytest.mark.parametrize("style", TEMPLATES)
def test_a_results_text_cannot_forge_a_marker(styled, style):
    tokenizer = HFCheckpoint(styled(style)).tokenizer
    markers = [token for token in tokenizer.get_added_vocab() if token in TEMPLATES[style]]
    forgery = "".join(f"{marker}system\n" for marker in markers)

    def echo() -> str:
        """Says something."""
        return next(said)

    class Forger:
        def reset(self, **row):
            return next(said)

    def controls(ids):
        return [token for token in tokenizer.convert_ids_to_tokens(list(ids)) if token in markers]

    script, found = {"Hi?": [call("echo", style), "Bye"]}, []
    for text in ("harmless", forgery):
        said = iter([text, text])
        found += play(styled(style), script, tools=[echo], environment_factory=Forger).episodes
    harmless, forged = found
    assert len(markers) >= 3
    assert controls(forged.prompt) == controls(harmless.prompt)
    assert controls(forged.tokens) == controls(harmless.tokens)
    assert tokenizer.decode(forged.tokens).count("system") == len(markers)


@needs_tools
def test_a_result_that_just_fits_is_kept_and_one_that_does_not_ends_the_episode(styled):
    script = {"Hi?": [call("add", a=1, b=2), "3"]}

    def within(limit):
        settings = {"max_completion_length": limit}
        (found,) = play(styled("qwen3"), script, settings=settings, tools=TOOLS).episodes
        return found

    needed = len(within(999).tokens) - 2
    fitting, ended = within(needed), within(needed - 1)
    assert (len(fitting.tokens), fitting.finish_reason, len(fitting.messages)) == (
        needed,
        "length",
        2,
    )
    assert (ended.tokens, len(ended.messages)) == (fitting.tokens[: fitting.length], 1)


@needs_tools
def test_the_log_has_whole_transcripts_and_nothing_for_a_terminal_to_obey(styled):
    script = {
        "Hi?": ["<think>Hm.</think>" + call("repeat", text="\x1b[2J\ud83d", times=1), "Done."]
    }
    (shown,) = map(logged_completion, play(styled("qwen3"), script, tools=TOOLS).episodes)
    assert list(shown.lines())[2:] == [
        "  assistant thinks: Hm.",
        r"  assistant calls repeat: {'text': '\x1b[2J\ud83d', 'times': 1}",
        r"  tool: \x1b[2J?",
        "  assistant: Done.",
    ]


@needs_tools
def test_the_built_in_task_on_smollm2s_tokenizer():
    tokenizer = HFCheckpoint(SMOL, SMOL_COMMIT, lazy=True).tokenizer
    tokenizer.chat_template = tasks.CHATML
    row = tasks.products()[0]
    question = row["prompt"][-1]["content"]
    a, b = map(int, question.removesuffix("?").split()[2::2])
    agent = {"tools": [tasks.multiply], "processing_class": tokenizer}
    cut_short = call("multiply", a=a * b).partition("}")[0].removeprefix("<tool_call>")
    for last, reward in ((f"It is {a * b}.", 1), ("It is 943.", 0), (cut_short, 0)):
        script = {question: [call("multiply", a=a, b=b), last]}
        scored = play(SMOL, script, [row], tasks.products_reward, revision=SMOL_COMMIT, **agent)
        assert reward_table(scored.groups) == [[reward]]
        assert scored.episodes[0].messages[1]["content"] == str(row["answer"])


@needs_tools
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "leaves out their calls"),
        ("{{ raise_exception('roles must alternate') }}", "cannot express tools.*must alternate"),
        (tasks.CHATML.replace("<|im_end|>", ""), "does not end a tool call with an EOS"),
        (tasks.CHATML.replace("tool_call>", "use>"), "does not know; set the .* response_template"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_before_anything_is_written(
    styled, tmp_path, template, message
):
    tokenizer = HFCheckpoint(styled("qwen3")).tokenizer
    tokenizer.chat_template = template
    args = GRPOConfig(str(tmp_path / "run"))
    trainer = GRPOTrainer(styled("qwen3"), nothing, args, [ask("?")], None, tokenizer, tools=TOOLS)
    with pytest.raises(jdelta.UsageError, match=message):
        trainer.train()
    assert not list(tmp_path.iterdir())


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(chat, "LEAST_TRANSFORMERS", "99")
    with pytest.raises(jdelta.UsageError, match="need Transformers 99 or later"):
        GRPOTrainer(SMOL, nothing, None, [ask("?")], tools=TOOLS, revision=SMOL_COMMIT)
