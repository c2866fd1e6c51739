"""`Sampler`, the engine's public interface."""

import contextlib
import dataclasses
import os
import reprlib
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from jax.typing import DTypeLike

from jdelta.drafter import files
from jdelta.engine import prompts as prompting
from jdelta.engine.engine import Engine
from jdelta.engine.kv_cache import check_cache_gb
from jdelta.engine.policy import Policy, load_policy
from jdelta.engine.prompts import Prompt
from jdelta.engine.request import Recording, Request, SamplingParams, StopStrings, make_requests
from jdelta.engine.speculation import Speculator
from jdelta.errors import UsageError, WaitError
from jdelta.layout.trees import PyTree
from jdelta.models import sampling
from jdelta.store.specs import Url
from jdelta.sync import arguments
from jdelta.sync.base_subscriber import await_version
from jdelta.sync.report import SyncReport


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model sampled for one prompt."""

    text: str
    """The sampled text, without special tokens."""
    token_ids: list[int]
    """The sampled tokens, with the EOS or the one that completed a stop string."""
    logprobs: list[float]
    """Each token's log-probability, after temperature and before any penalty or truncation."""
    finish_reason: Literal["stop", "length"]
    """Why it ended: "stop" after an EOS token or a stop string, and "length" at a limit."""
    prompt_ids: list[int]
    """The prompt as the model got it, after any chat template."""
    version: int | None
    """The stream's version that sampled it, or None if the weights came from no stream."""
    steps: int
    """The passes of the model that it took. Speculation makes that fewer than the tokens."""
    hidden_states: np.ndarray | None = dataclasses.field(repr=False, compare=False)
    """The states after the final norm, if asked for: [prompt and completion - 1, width]."""


class Sampler:
    """Samples from a Llama, Qwen2 or Qwen3 model. Make one with `from_pretrained`.

    Any thread may call it. Calls take turns, so all of one call's completions have one version.
    """

    def __init__(
        self,
        policy: Policy,
        speculator: Speculator,
        max_batch: int = 64,
        cache_gb: float | None = None,
    ) -> None:
        self._policy = policy
        self._speculator = speculator
        self._engine = Engine(policy, speculator, max_batch, cache_gb)
        self._max_batch = max_batch
        self._encoder = prompting.PromptEncoder(policy.checkpoint)
        self._turns = _FairLock()  # Over the weights, the engine and the tokenizer.
        self._syncing = threading.Lock()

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
        cache_gb: float | None = None,
    ) -> Self:
        """Makes a sampler for a Hugging Face checkpoint.

        Args:
            model: A name on the Hugging Face Hub, or the folder of a model, a LoRA adapter or one
                of a run's checkpoints.
            dtype: The dtype of the weights and their products.
            drafter: "ngram", or the folder of an EAGLE drafter, which gets n-grams beside it.
            stream: What `sync` follows, with Hugging Face names and shapes. The model's own
                weights are read only if `generate` comes before the first `sync`.
            mesh: How many ways to cut the weights: (FSDP, tensor-parallel).
            max_batch: The most sequences to decode at once. The others wait.
            speculate_at: The drafter is used only with this many live sequences or fewer.
            revision: The model's branch, tag or commit on the Hub.
            cache_gb: The most memory for keys and values on each device, in 10**9 bytes. By
                default it follows from what is free.
        """
        max_batch = arguments.whole("max_batch", max_batch, least=1)
        speculate_at = arguments.whole("speculate_at", speculate_at, least=0)
        check_cache_gb(cache_gb)
        policy = load_policy(model, revision, dtype, mesh, stream)
        proposer: Any = drafter
        if drafter is not None and drafter != "ngram":
            proposer = files.load(drafter, policy.config)[0]
        return cls(policy, Speculator(policy, proposer, speculate_at), max_batch, cache_gb)

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        """Takes the stream's newest weights, or exactly `version`. See `Subscriber.sync`.

        Other threads can sample while it waits for the version to be published.
        """
        with self._syncing:
            with contextlib.suppress(WaitError), self._turns:
                return self._policy.sync(version, timeout=0)
            await_version(self._policy.subscriber, version, timeout)
            with self._turns:
                return self._policy.sync(version, timeout)

    def set_params(self, params: PyTree) -> None:
        """Takes a copy of a tree of weights with Hugging Face names, or for an adapter PEFT's."""
        with self._turns:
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
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        request_ids: Sequence[int] | None = None,
        eos_token_ids: Iterable[int] | None = None,
        hidden_states: bool = False,
        stop: Iterable[str] | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Samples completions.

        A completion depends only on the weights, the settings, `seed`, its prompt's request id and
        its own index among the `n`. The rest of the batch and the drafter matter only where
        rounding flips a near-tie.

        Args:
            prompts: Each is a string to continue, a list of chat messages, or token ids.
            n: Completions for each prompt.
            max_new_tokens: The most tokens in a completion. A full context also ends it.
            temperature: What the logits are divided by. 0 is greedy.
            top_k: Sample from this many likeliest tokens.
            top_p: Sample from this much of the probability.
            min_p: Leave out tokens that are less than this many times as likely as the likeliest.
            repetition_penalty: What divides the positive logits of tokens that are already in the
                prompt or the completion, and multiplies their negative ones.
            seed: The seed of the sampling noise. By default, a fresh one.
            request_ids: A number for each prompt, which picks its noise. By default, its index.
            eos_token_ids: The tokens that end a completion. By default, the generation config's,
                the tokenizer's EOS, and the one with which the chat template ends a turn.
            hidden_states: Also return the states after the final norm.
            stop: A completion ends with the token that completes any of these strings.
            chat_template_kwargs: The chat template's variables, as `{"enable_thinking": False}`.

        Returns:
            `n` completions for the first prompt, then `n` for the second, and so on.
        """
        config = self._policy.config
        n = arguments.whole("n", n, least=1)
        max_new_tokens = arguments.whole("max_new_tokens", max_new_tokens, least=1)
        seed = secrets.randbits(64) if seed is None else arguments.whole("seed", seed)
        metadata = sampling.settings(
            temperature, top_k, top_p, config.vocab_size, min_p, repetition_penalty
        )
        prompts = prompting.prompt_list(prompts)
        ids = _numbers("request_ids", range(len(prompts)) if request_ids is None else request_ids)
        if len(ids) != len(prompts):
            raise UsageError(f"there are {len(ids)} request ids for {len(prompts)} prompts")
        with self._turns:
            encoded = [
                self._encoder.encode(prompt, f"prompt {index}", chat_template_kwargs)
                for index, prompt in enumerate(prompts)
            ]
            eos = self._policy.checkpoint.eos_ids if eos_token_ids is None else eos_token_ids
            eos = frozenset(_numbers("eos_token_ids", eos))
            requests = make_requests(
                zip(ids, encoded, strict=True),
                SamplingParams(metadata, eos, self._stop_strings(stop)),
                n=n,
                seed=seed,
                max_new_tokens=max_new_tokens,
                context=config.max_position_embeddings,
            )
            return self._run(requests, hidden_states)

    def _run(self, requests: list[Request], hidden_states: bool) -> list[Completion]:
        self._policy.check()
        self._engine.recording = None
        if hidden_states:
            taps = (self._policy.config.num_layers,)
            self._engine.recording = Recording(taps, rows=self._max_batch)
            for request in requests:
                request.recorded = request.remaining
        self._engine.run(requests)
        return list(map(self._completion, requests))

    def _stop_strings(self, stop: Any) -> StopStrings | None:
        is_many = isinstance(stop, Iterable) and not isinstance(stop, str | bytes)
        strings = tuple(stop) if is_many else (stop,)
        if stop is None or not strings:
            return None
        if not all(isinstance(string, str) and string for string in strings):
            raise UsageError(
                f"stop must be strings that are not empty, not {reprlib.repr(strings)}; token ids "
                "go in eos_token_ids"
            )
        checkpoint = self._policy.checkpoint
        if not checkpoint.has_tokenizer:
            raise UsageError(f"{checkpoint.name} has no tokenizer files, which stop strings need")
        return StopStrings(strings, checkpoint.tokenizer.decode)

    def _completion(self, request: Request) -> Completion:
        assert request.finish_reason is not None
        return Completion(
            text=self._policy.checkpoint.decode(request.completion),
            token_ids=request.completion,
            logprobs=request.logprobs,
            finish_reason=request.finish_reason,
            prompt_ids=list(request.prompt),
            version=self._policy.version,
            steps=request.steps,
            hidden_states=request.states() if request.recorded else None,
        )


class _FairLock:
    """A lock that a thread cannot take again ahead of one that is waiting for it."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _numbers(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a list of whole numbers, not {values!r:.80}")
    return [arguments.whole(f"each of {name}", value) for value in values]
