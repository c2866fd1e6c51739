"""`Sampler`, the engine's public interface."""

import contextlib
import dataclasses
import os
import reprlib
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self

import numpy as np
from jax.typing import DTypeLike

from jdelta.drafter import files
from jdelta.engine import prompts as prompting
from jdelta.engine.engine import Engine
from jdelta.engine.engine_loop import EngineLoop, Job, JobFuture
from jdelta.engine.kv_cache import check_cache_gb
from jdelta.engine.platform import platform_of
from jdelta.engine.policy import Policy, load_policy
from jdelta.engine.prompts import Prompt
from jdelta.engine.request import (
    Recording,
    Request,
    SamplingParams,
    StopStrings,
    check_logprobs,
    make_requests,
)
from jdelta.engine.speculation import AUTO_TOKENS, Speculator
from jdelta.errors import UsageError, WaitError
from jdelta.layout.trees import PyTree
from jdelta.models import sampling
from jdelta.models.loading import Model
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
    """Samples from a language model. Make one with `from_pretrained`.

    Any thread may call it, and the requests of all calls share one running batch. New weights wait
    for earlier calls to finish, so all of one call's results have one version.
    """

    def __init__(
        self,
        policy: Policy,
        speculator: Speculator,
        max_batch: int = 64,
        cache_gb: float | None = None,
        keep_cache: bool | None = None,
    ) -> None:
        self._policy = policy
        self._speculator = speculator
        if keep_cache is None:
            keep_cache = platform_of(policy.mesh).computes_on_host
        self._engine = Engine(policy, speculator, max_batch, cache_gb, keeps_cache=keep_cache)
        final_states = Recording(taps=(policy.config.num_layers,), rows=max_batch)
        self._loop = EngineLoop(self._engine, policy, final_states)
        self._encoder = prompting.PromptEncoder(policy.checkpoint)
        self._encoding = threading.Lock()  # Each call of a tokenizer changes its settings.
        self._syncing = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        dtype: DTypeLike = "bfloat16",
        drafter: str | os.PathLike[str] | None = "auto",
        stream: Url | Sequence[Url] | None = None,
        mesh: tuple[int, int] = (1, 1),
        max_batch: int = 64,
        speculate_at: int | None = None,
        revision: str | None = None,
        cache_gb: float | None = None,
        quantize: Literal["fp8"] | None = None,
        keep_cache: bool | None = None,
    ) -> Self:
        """Makes a sampler for a Hugging Face checkpoint.

        Args:
            model: A name on the Hugging Face Hub, or the folder of a model, a LoRA adapter or one
                of a run's checkpoints.
            dtype: The dtype of the weights and their products.
            drafter: "ngram", "mtp" for the model's own multi-token head, or the folder of an EAGLE
                drafter. The last two get n-grams beside them. "auto" uses n-grams and any own head,
                from the first request that may sample 1,024 tokens. None never speculates.
            stream: What `sync` follows, with Hugging Face names and shapes. The model's own
                weights are read only if `generate` comes before the first `sync`.
            mesh: How many ways to cut the weights: (FSDP, tensor-parallel).
            max_batch: The most sequences to decode at once. The others wait.
            speculate_at: If given, the drafter is used only with so many live sequences or fewer.
            revision: The model's branch, tag or commit on the Hub.
            cache_gb: The most memory for keys and values on each device, in 10**9 bytes. By
                default it follows from what is free.
            quantize: "fp8" holds the layers' matrices in block-scaled fp8, and samples from that.
                A `stream` must have been published with it too.
            keep_cache: Whether the cache outlasts the last request, so that later calls find the
                prefixes of earlier ones. By default it does on a CPU, and an accelerator gets its
                memory back.
        """
        max_batch = arguments.whole("max_batch", max_batch, least=1)
        speculate_at = arguments.optional_int("speculate_at", speculate_at, least=0)
        check_cache_gb(cache_gb)
        if keep_cache not in (None, False, True):
            raise UsageError(f"keep_cache must be True, False or None, not {keep_cache!r:.80}")
        policy = load_policy(model, revision, dtype, mesh, stream, quantize)
        proposer: Any = drafter
        if drafter == "auto":  # With a stream, the checkpoint's weights may never be downloaded.
            proposer = (None if stream else files.own_head_if_any(policy.checkpoint)) or "ngram"
        elif drafter == "none":
            proposer = None
        elif drafter == "mtp":
            proposer = files.own_head(policy.checkpoint)
        elif drafter not in (None, "ngram"):
            proposer = files.load(drafter, policy.config)[0]
        least_tokens = AUTO_TOKENS if drafter == "auto" else 0
        speculator = Speculator(policy, proposer, speculate_at, least_tokens)
        return cls(policy, speculator, max_batch, cache_gb, keep_cache)

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        """Takes the stream's newest weights, or exactly `version`. See `Subscriber.sync`.

        Sampling goes on while it waits for the version to be published, which is all that `timeout`
        limits. Then the requests in flight finish on the old weights, and newer ones wait for it.
        """
        version = arguments.optional_int("version", version, least=0)
        with self._syncing:
            if not self._loop.is_busy:  # Otherwise the batch might be drained for nothing.
                with contextlib.suppress(WaitError):
                    return self._loop.run_alone(lambda: self._policy.sync(version, timeout=0))
            await_version(self._policy.subscriber, version, timeout)
            self._policy.subscriber.prefetch(version)  # It downloads while the batch drains.
            return self._loop.run_alone(lambda: self._policy.sync(version, timeout))

    def set_params(self, params: PyTree) -> None:
        """Takes a copy of a tree of weights with Hugging Face names, or for an adapter PEFT's.

        It also takes a model from `jdelta.models.load`.
        The requests in flight first finish on the old weights, and newer ones wait for it.
        """
        tensors = params.to_hf() if isinstance(params, Model) else params
        self._loop.run_alone(lambda: self._policy.set_params(tensors))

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
        its own index among the `n`. The rest of the batch, the drafter and the prefix cache matter
        only where rounding flips a near-tie.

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
        prompts = prompting.prompt_list(prompts)
        ids = _numbers("request_ids", range(len(prompts)) if request_ids is None else request_ids)
        if len(ids) != len(prompts):
            raise UsageError(f"there are {len(ids)} request ids for {len(prompts)} prompts")
        params = self._params(
            temperature, top_k, top_p, min_p, repetition_penalty, eos_token_ids, stop
        )
        encoded = zip(ids, self._encode(prompts, chat_template_kwargs), strict=True)
        job = self._job(encoded, params, n, max_new_tokens, seed, hidden_states)
        self._loop.run(job)
        return list(map(self._completion, job.requests))

    def submit(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        request_id: int = 0,
        eos_token_ids: Iterable[int] | None = None,
        hidden_states: bool = False,
        stop: Iterable[str] | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Future[Completion]:
        """Adds one prompt to the running batch, and returns at once.

        It takes the settings of `generate`. With the same `seed` and `request_id`, it samples the
        first completion that `generate` gives that prompt.

        Returns:
            A `concurrent.futures.Future` of the completion, or of an error in the engine. Its
            `cancel()` ends the request and frees its pages, even while it is being sampled.
        """
        params = self._params(
            temperature, top_k, top_p, min_p, repetition_penalty, eos_token_ids, stop
        )
        with self._encoding:
            ids = self._encoder.encode(prompt, "submit's one prompt", chat_template_kwargs)
        encoded = [(arguments.whole("request_id", request_id), ids)]
        job = self._job(encoded, params, 1, max_new_tokens, seed, hidden_states)
        future = JobFuture(job, lambda: self._completion(job.requests[0]))
        self._loop.submit(job)
        return future

    def score(
        self,
        prompts: Sequence[Prompt] | Prompt,
        completions: Sequence[str | Sequence[int]] | str | Sequence[int],
        *,
        temperature: float = 1.0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[list[float]]:
        """Computes the log-probabilities of given completions, as `generate` gives its own.

        Args:
            prompts: Each is a string to continue, a list of chat messages, or token ids.
            completions: One for each prompt: token ids, or text, which is tokenised by itself.
            temperature: What the logits are divided by. As in `generate`, 0 leaves them alone.
            chat_template_kwargs: The chat template's variables.

        Returns:
            For each pair, the log-probability of each completion token, given those before it.
        """
        config = self._policy.config
        prompts, texts = prompting.prompt_list(prompts), prompting.prompt_list(completions)
        if len(prompts) != len(texts):
            raise UsageError(f"there are {len(texts)} completions for {len(prompts)} prompts")
        params = self._params(temperature, None, 1, None, 1, (), None)
        requests = []
        for index, ids in enumerate(self._encode(prompts, chat_template_kwargs)):
            with self._encoding:
                given = self._encoder.encode_completion(texts[index], f"completion {index}")
            total, context = len(ids) + len(given), config.max_position_embeddings
            if total > context:
                problem = f"prompt {index} and its completion have {total} tokens"
                raise UsageError(f"{problem}, which is more than the context of {context}")
            requests.append(Request(tuple(ids), np.zeros(2, np.uint32), total, params, scores=[]))
            requests[-1].give(given)
        # Pairs that enter the batch together share the pages of their prompt.
        self._loop.run(Job(sorted((r for r in requests if r.completion), key=lambda r: r.prompt)))
        scores = [np.concatenate(request.scores or [np.zeros(0)]) for request in requests]
        check_logprobs(*scores)
        return [logprobs.tolist() for logprobs in scores]

    def _encode(self, prompts: Sequence[Prompt], variables: Any) -> list[list[int]]:
        with self._encoding:
            encode = self._encoder.encode
            return [encode(x, f"prompt {index}", variables) for index, x in enumerate(prompts)]

    def _params(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float,
        min_p: float | None,
        penalty: float,
        eos: Iterable[int] | None,
        stop: Any,
    ) -> SamplingParams:
        vocab = self._policy.config.vocab_size
        metadata = sampling.settings(temperature, top_k, top_p, vocab, min_p, penalty)
        with self._encoding:
            eos = self._policy.checkpoint.eos_ids if eos is None else eos
            strings = self._stop_strings(stop)
        ids = frozenset(_numbers("eos_token_ids", eos))
        if any(abs(token) >= 2**31 for token in ids):
            raise UsageError(f"eos_token_ids must be token ids, not {reprlib.repr(sorted(ids))}")
        return SamplingParams(metadata, ids, strings)

    def _job(
        self,
        prompts: Iterable[tuple[int, list[int]]],
        params: SamplingParams,
        n: int,
        max_new_tokens: int,
        seed: int | None,
        hidden_states: bool,
    ) -> Job:
        """Returns a job that samples `n` completions for each pair of a request id and a prompt."""
        requests = make_requests(
            prompts,
            params,
            n=arguments.whole("n", n, least=1),
            seed=secrets.randbits(64) if seed is None else arguments.whole("seed", seed),
            max_new_tokens=arguments.whole("max_new_tokens", max_new_tokens, least=1),
            context=self._policy.config.max_position_embeddings,
        )
        for request in requests:
            request.recorded = request.remaining if hidden_states else 0
        return Job(requests)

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
            version=request.versions[-1],
            steps=request.steps,
            hidden_states=request.states() if request.recorded else None,
        )


def _numbers(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a list of whole numbers, not {values!r:.80}")
    return [arguments.whole(f"each of {name}", value) for value in values]
