"""Training a first drafter from the policy's own samples, within a budget of time."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jdelta.drafter import eagle
from jdelta.drafter.eagle import Eagle, EagleConfig
from jdelta.drafter.training import DrafterTrainer, ReplayBuffer
from jdelta.engine.engine import Engine, usual_batch
from jdelta.engine.kv_cache import host_bytes
from jdelta.engine.policy import Policy
from jdelta.engine.prompts import Prompt, PromptEncoder
from jdelta.engine.request import Recording, Request, SamplingParams
from jdelta.engine.speculation import Speculator
from jdelta.errors import UsageError
from jdelta.models import sampling

_SAMPLING_SHARE = 0.42  # The share of the time that is spent sampling, unless the buffer fills.
_BUFFER_SHARE = 0.25  # The share of the host's memory for the replay buffer.
_VOCAB_STEP = 1024
_RAMP = 30  # Updates until the rate is reached. There are never fewer.


@dataclasses.dataclass(frozen=True)
class WarmUpProgress:
    seconds: float
    tokens: int
    updates: int = 0
    agreement: float = 0.0  # How often the drafter's first choice was the policy's, lately.

    def __str__(self) -> str:
        return (
            f"{self.seconds:.0f} s, {self.tokens:,} tokens, {self.updates:,} updates, first choice "
            f"right for {self.agreement:.0%} of training tokens"
        )


def warm_up(
    policy: Policy,
    prompts: Iterable[Prompt],
    *,
    seconds: float,
    max_new_tokens: int = 256,
    temperature: float = 0.9,
    vocab: int | None = None,
    third: bool = False,
    seed: int = 0,
    report: Callable[[WarmUpProgress], None] = lambda _: None,
) -> Eagle:
    """Returns a new drafter, trained for what is left of `seconds` after sampling from `prompts`.

    It is EAGLE-3 if `third`, and proposes only the `vocab` commonest tokens. Prompts may repeat.
    """
    if max_new_tokens < 2:
        raise UsageError(f"max_new_tokens must be at least 2, not {max_new_tokens}")
    started = time.monotonic()
    config = policy.config
    shape = EagleConfig.eagle3(config, config.vocab_size) if third else EagleConfig.eagle1(config)
    taps = shape.training_taps(config)
    token_bytes = policy.dtype.itemsize * len(taps) * config.hidden_size
    buffer = ReplayBuffer(int(_BUFFER_SHARE * host_bytes()) // token_bytes)

    def elapsed() -> float:
        return time.monotonic() - started

    def is_enough() -> bool:
        report(WarmUpProgress(elapsed(), buffer.size))
        return buffer.size > 0.9 * buffer.capacity or elapsed() > _SAMPLING_SHARE * seconds

    requests = _requests(policy, prompts, max_new_tokens, temperature, seed)
    _sample(policy, requests, taps, buffer, is_enough)
    if not buffer.size:
        raise UsageError("the prompts gave no completions to learn from")

    # Tokens that were hardly seen cannot be learnt, and would only slow training and drafting.
    seen = int(np.count_nonzero(buffer.token_counts(config.vocab_size) > 1))
    usual = min(-(-seen // _VOCAB_STEP) * _VOCAB_STEP, eagle.default_vocab(config))
    ids = buffer.commonest(vocab or usual, config.vocab_size)
    if third:
        shape = dataclasses.replace(shape, draft_vocab=len(ids))
    with jax.default_device(policy.mesh.devices.flat[0]):
        trainer = DrafterTrainer(eagle.initial(shape, ids, policy.params, seed), seed)
    begun = elapsed()
    agreement = 0.0
    updates = 0
    while updates < _RAMP or elapsed() + 2 * (elapsed() - begun) / updates < seconds:
        updates += 1
        left = max(seconds - elapsed(), 0) / max(seconds - begun, 1e-9)
        pace = min(updates / _RAMP, 1) * min(1.5 * left + 0.01, 1)
        metrics = trainer.update(buffer, config, policy.params, pace)
        agreement += (float(metrics.agreement) - agreement) / min(updates, 20)
        report(WarmUpProgress(elapsed(), buffer.size, updates, agreement))
    return trainer.eagle


def _requests(
    policy: Policy, prompts: Iterable[Prompt], max_new_tokens: int, temperature: float, seed: int
) -> Iterator[Request]:
    config, encoder = policy.config, PromptEncoder(policy.checkpoint)
    metadata = sampling.settings(temperature, None, 1, config.vocab_size)
    params = SamplingParams(metadata, policy.checkpoint.eos_ids)
    for index, prompt in enumerate(itertools.cycle(prompts)):
        ids = tuple(encoder.encode(prompt, f"prompt {index}"))
        limit = min(len(ids) + max_new_tokens, config.max_position_embeddings)
        request = Request(ids, sampling.sequence_key(seed, index, 0), limit, params)
        request.recorded = request.remaining
        yield request


def _sample(
    policy: Policy,
    requests: Iterator[Request],
    taps: tuple[int, ...],
    buffer: ReplayBuffer,
    is_enough: Callable[[], bool],
) -> None:
    """Fills the buffer. The batch stays full to the end, so there is no tail to wait for."""
    batch = usual_batch(policy.mesh)
    engine = Engine(policy, Speculator(policy), batch)
    engine.recording = Recording(taps, rows=batch)
    unfinished: list[Request] = []
    while True:
        new = list(itertools.islice(requests, 2 * batch - len(unfinished)))
        engine.add(new)
        unfinished += new
        finished = engine.step()
        for request in finished:
            unfinished.remove(request)
            buffer.add(request.rollout())
        if is_enough() and (finished or buffer.size or not unfinished):
            break
    for request in unfinished:
        if request.completion:
            buffer.add(request.rollout())
