"""The rollout sampler."""

import dataclasses
import os
import secrets
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jdelta.drafter import files
from jdelta.errors import UsageError
from jdelta.layout.trees import PyTree
from jdelta.models import sampling
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl.rollout import prompts as prompting
from jdelta.rl.rollout.engine import Engine, Row
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.prompts import Prompt
from jdelta.rl.rollout.speculation import Speculation
from jdelta.store.specs import Url
from jdelta.sync.report import SyncReport


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """With the EOS token, if one ended it."""
    logprobs: list[float]
    """After temperature and before top-k and top-p, as the trainer computes them."""
    finish_reason: Literal["stop", "length"]
    prompt_ids: list[int]
    version: int | None
    """Of the stream, if the weights came from one."""
    steps: int
    """Passes of the model that it took. Speculation makes that fewer than the tokens."""
    hidden_states: np.ndarray | None = dataclasses.field(repr=False, compare=False)
    """If asked for: [tokens, width] after the final norm, for the prompt and all but the last."""


class Sampler:
    """Samples from a Llama, Qwen2 or Qwen3 model. Make one with `from_pretrained`."""

    def __init__(self, policy: Policy, speculation: Speculation, max_batch: int = 64) -> None:
        self._policy, self._speculation, self._max_batch = policy, speculation, max_batch
        self._encoder = prompting.Encoder(policy.checkpoint)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        dtype: DTypeLike = "bfloat16",
        drafter: str | os.PathLike[str] | None = None,
        stream: Url | Sequence[Url] | None = None,
        mesh: tuple[int, int] = (1, 1),
        max_batch: int = 64,
        speculate_at: int = 32,
        revision: str | None = None,
    ) -> Self:
        """
        Args:
            model: A name on the Hugging Face Hub, or a folder.
            dtype: Of the weights and their products.
            drafter: "ngram", or the folder of an EAGLE drafter, which gets n-grams beside it.
            stream: What `sync` follows, with Hugging Face names and shapes. The model's own
                weights are read only if `generate` comes before the first `sync`.
            mesh: How many ways to cut the weights: (FSDP, tensor-parallel).
            max_batch: The most sequences to decode at once. The others wait.
            speculate_at: The drafter is used only with this many live sequences or fewer.
            revision: The model's branch, tag or commit on the Hub.
        """
        if max_batch < 1:
            raise UsageError(f"max_batch must be at least 1, not {max_batch}")
        policy = Policy(Checkpoint(model, revision, lazy=stream is not None), dtype, mesh, stream)
        if drafter is None or drafter == "ngram":
            speculation = Speculation(policy, "ngram" if drafter else None, speculate_at)
        else:
            speculation = Speculation(policy, files.load(drafter, policy.config)[0], speculate_at)
        return cls(policy, speculation, max_batch)

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        """Takes the stream's newest weights, or exactly `version`. See `Subscriber.sync`."""
        return self._policy.sync(version, timeout)

    def set_params(self, params: PyTree) -> None:
        """Takes a copy of a tree of weights with Hugging Face names and shapes."""
        self._policy.set_params(params)

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        *,
        n: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        request_ids: Sequence[int] | None = None,
        eos_token_ids: Iterable[int] | None = None,
        hidden_states: bool = False,
    ) -> list[Completion]:
        """Returns `n` completions for the first prompt, then `n` for the second, and so on.

        A prompt is a string, a list of chat messages, or token ids. Temperature 0 is greedy.

        A completion depends only on the weights, the settings, `seed`, its prompt's request id
        (by default the prompt's index) and its own index among the `n`: not on the rest of the
        batch, and not on the drafter. `seed=None` draws a fresh seed.
        """
        checkpoint, config = self._policy.checkpoint, self._policy.config
        if min(n, max_new_tokens) < 1:
            raise UsageError(
                f"n and max_new_tokens must be at least 1, not {n} and {max_new_tokens}"
            )
        how = sampling.settings(temperature, top_k, top_p, config.vocab)
        encoded = [
            self._encoder.encode(p, f"prompt {i}") for i, p in enumerate(prompting.as_list(prompts))
        ]
        requests = range(len(encoded)) if request_ids is None else request_ids
        if len(requests) != len(encoded):
            raise UsageError(f"there are {len(requests)} request ids for {len(encoded)} prompts")
        seed = secrets.randbits(64) if seed is None else seed
        rows = [
            Row(
                ids,
                sampling.sequence_key(int(seed), int(request), i),
                min(len(ids) + max_new_tokens, config.context),
                list(ids),
            )
            for ids, request in zip(encoded, requests, strict=True)
            for i in range(n)
        ]
        eos = checkpoint.eos_ids if eos_token_ids is None else frozenset(eos_token_ids)
        engine = Engine(self._policy, self._speculation, how, eos, self._max_batch, hidden_states)
        with jax.set_mesh(None):
            for _ in engine.run(rows):
                pass
        return list(map(self._completion, rows))

    def _completion(self, row: Row) -> Completion:
        ids = row.tokens[len(row.prompt) :]
        return Completion(
            text=self._encoder.decode(ids),
            token_ids=ids,
            logprobs=row.logprobs,
            finish_reason="stop" if row.stopped else "length",
            prompt_ids=list(row.prompt),
            version=self._policy.version,
            steps=row.steps,
            hidden_states=row.features,
        )
