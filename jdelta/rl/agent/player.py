"""Playing episodes, each at its own pace: a turn, then its tools, then the next turn."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from jdelta.engine.prompts import PromptEncoder, is_chat, plain_messages
from jdelta.errors import UsageError
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import lanes
from jdelta.rl.agent.chat import ToolChat
from jdelta.rl.agent.environments import Environments
from jdelta.rl.agent.parser import Parser, Schema
from jdelta.rl.agent.toolbox import Toolbox
from jdelta.rl.agent.transcript import Group, Played, Transcript
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.workers.dispatcher import Dispatcher, Entrusted, Opening
from jdelta.rl.workers.orders import Result

_NO_ROOM = (
    "a tool's result did not fit in max_completion_length, or in the model's context. Such "
    "episodes end with their call, and do not count as cut"
)


class _Playing(NamedTuple):
    """An episode that has its prompt."""

    group: Group
    opening: Opening
    transcript: Transcript
    toolbox: Toolbox | None
    schemas: list[Schema]


class Player:
    """Making one raises if there are tools that the model's chat template cannot express."""

    def __init__(
        self,
        checkpoint: HFCheckpoint,
        encoder: PromptEncoder,
        environments: Environments | None,
        args: GRPOConfig,
    ) -> None:
        self.environments = environments
        self.checkpoint = checkpoint
        self.encoder = encoder
        self._args = args
        has_tools = environments is not None and environments.has_tools
        self._chat = ToolChat(checkpoint, encoder) if has_tools else None
        self._parser = Parser(checkpoint)

    def check(self, group: Group) -> int:
        """Raises for a row that cannot be played. Returns its prompt's length before a reset."""
        return len(self._encode(group, prompt_of(group.row)))

    @contextlib.asynccontextmanager
    async def play(self, dispatcher: Dispatcher, groups: Sequence[Group]) -> AsyncIterator[Played]:
        """The episodes begin together. Their environments are kept until the block ends."""
        opened = await lanes.together(map(self._open, groups))
        episodes = [episode for group in opened for episode in group]
        entrusted = dispatcher.begin(episode.opening for episode in episodes)
        results: list[Result] = []
        await lanes.together(
            self._play(dispatcher, episode, own, results)
            for episode, own in zip(episodes, entrusted, strict=True)
        )
        yield Played([episode.transcript for episode in episodes], results)
        for episode in episodes:
            if self.environments and episode.toolbox:
                self.environments.give_back(episode.toolbox, episode.group)

    def finish(self, transcript: Transcript) -> None:
        """Fills in an episode's text, and for a chat that had no tools, its one message."""
        transcript.text = self.checkpoint.decode(transcript.tokens)
        if transcript.messages is None and is_chat(transcript.row["prompt"]):
            transcript.messages = [self._parser.read(transcript.tokens, transcript.prompt).message]

    async def _open(self, group: Group) -> list[_Playing]:
        prepared = await lanes.together(self._prepare(group) for _ in range(group.size))
        encoded: dict[str, tuple[int, ...]] = {}
        found = []
        for sample, (toolbox, observation) in enumerate(prepared):
            row = {**group.row, "prompt": _with_observation(group, observation)}
            if observation not in encoded:
                encoded[observation] = tuple(self._encode(group, row["prompt"], observation))
            prompt = encoded[observation]
            limit = len(prompt) + self._args.max_completion_length
            schemas = self._schemas(group)
            opening = Opening(
                prompt=prompt,
                request=group.request,
                sample=sample,
                limit=min(limit, self.checkpoint.config.max_position_embeddings),
                has_turns=bool(schemas),
            )
            transcript = Transcript(row, prompt, environment=toolbox and toolbox.environment)
            found.append(_Playing(group, opening, transcript, toolbox, schemas))
        return found

    async def _prepare(self, group: Group) -> tuple[Toolbox | None, str]:
        if self.environments is None:
            return None, ""
        toolbox = await self.environments.take(group)
        return toolbox, await self.environments.reset(toolbox, group.row)

    async def _play(
        self, dispatcher: Dispatcher, episode: _Playing, entrusted: Entrusted, results: list[Result]
    ) -> None:
        transcript = episode.transcript
        most = self._args.max_tool_calling_iterations
        before: Sequence[int] = transcript.prompt
        try:
            for iteration in itertools.count():
                result = await entrusted.result
                results.append(result)
                transcript.add_turn(result.sample)
                may_call = most is None or iteration < most
                given = await self._respond(episode, result.sample.token_ids, before, may_call)
                if given is None:
                    break
                transcript.add_given(given)
                if not _room(episode):
                    transcript.finish_reason = "length"
                    break
                dispatcher.go_on(entrusted, given)
                before = given
        finally:
            dispatcher.end(entrusted)
        self.finish(transcript)
        if self.environments and episode.toolbox:
            transcript.own_rewards = await self.environments.rewards(episode.toolbox, episode.group)

    async def _respond(
        self, episode: _Playing, turn: list[int], before: Sequence[int], may_call: bool
    ) -> list[int] | None:
        """Reads a turn, and runs its calls. Returns their results' ids, or None for the end."""
        transcript = episode.transcript
        if not (self._chat and episode.toolbox and episode.schemas):
            return None
        reply = self._chat.parser.read(turn, before, episode.schemas)
        transcript.tool_uses = transcript.tool_uses or []
        transcript.messages = [*(transcript.messages or ()), reply.message]
        if not (reply.calls and may_call and transcript.finish_reason == "stop"):
            return None
        answers = await episode.toolbox.answer(reply.calls, self._args.tool_timeout)
        transcript.tool_uses += [answer.use for answer in answers]
        told = [answer.message for answer in answers]
        given = self._chat.write(told, _room(episode))
        if given is None:
            episode.toolbox.warnings.warn(_NO_ROOM)
        else:
            transcript.messages += told
        return given

    def _schemas(self, group: Group) -> list[Schema]:
        return self.environments.schemas(group) if self.environments else []

    def _encode(self, group: Group, prompt: Any, observation: str = "") -> list[int]:
        variables = {}
        if schemas := self._schemas(group):
            if not is_chat(prompt):
                raise UsageError(
                    f"{group.what} must be chat messages, so that the template can add the tools; "
                    "for a file of text prompts, add --chat"
                )
            variables["tools"] = schemas
        return self.encoder.encode(prompt, group.what, variables, untrusted=observation)


def prompt_of(row: Any) -> Any:
    """A row needs none if its environment's `reset` gives one."""
    prompt = row.get("prompt")
    return [{"role": "user", "content": ""}] if prompt is None else prompt


def _with_observation(group: Group, observation: str) -> Any:
    prompt = prompt_of(group.row)
    if not observation:
        return prompt
    if not is_chat(prompt):
        raise UsageError(
            f"{group.what} must be chat messages, for reset's text to be added to them"
        )
    *earlier, last = plain_messages(prompt, group.what)
    return [*earlier, last | {"content": f"{last['content']}{observation}"}]


def _room(episode: _Playing) -> int:
    return episode.opening.limit - len(episode.transcript.prompt) - len(episode.transcript.tokens)
