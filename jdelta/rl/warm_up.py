"""Training a first drafter from the policy's own samples, within a budget of time."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

import jax

from jdelta.drafter import eagle
from jdelta.drafter.buffer import Buffer
from jdelta.drafter.eagle import Eagle
from jdelta.drafter.training import DrafterTrainer
from jdelta.errors import UsageError
from jdelta.models import sampling
from jdelta.rl.rollout import prompts as prompting
from jdelta.rl.rollout.engine import Engine, Row
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.prompts import Prompt
from jdelta.rl.rollout.speculation import Speculation

_SAMPLING_SHARE = 0.6  # Of the time. In a few minutes, data is scarcer than updates.
_BUFFER_BYTES = 4 << 30
_RATE = 2e-3
_RAMP = 30  # Updates until the rate is reached. There are never fewer.


@dataclasses.dataclass(frozen=True)
class Progress:
    seconds: float
    tokens: int
    updates: int = 0
    agreement: float = 0.0  # Of the drafter's first choice with the policy's, on recent batches.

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
    seed: int = 0,
    report: Callable[[Progress], None] = lambda _: None,
) -> Eagle:
    """Samples first, and trains for the rest of the time. `prompts` are repeated if they run out.

    The drafter proposes only the `vocab` commonest tokens.
    """
    if max_new_tokens < 2:
        raise UsageError(f"max_new_tokens must be at least 2, not {max_new_tokens}")
    started, config = time.monotonic(), policy.config
    buffer = Buffer(_BUFFER_BYTES // (policy.dtype.itemsize * config.width))
    encoder = prompting.Encoder(policy.checkpoint)

    def elapsed() -> float:
        return time.monotonic() - started

    def rows() -> Iterator[Row]:
        for request, prompt in enumerate(itertools.cycle(prompts)):
            ids = encoder.encode(prompt, f"prompt {request}")
            limit = min(len(ids) + max_new_tokens, config.context)
            yield Row(ids, sampling.sequence_key(seed, request, 0), limit, list(ids))

    # The batch stays full to the end, so there is no tail to wait for or to compile.
    how, eos = sampling.settings(temperature, None, 1, config.vocab), policy.checkpoint.eos_ids
    batch = 32 if jax.default_backend() == "cpu" else 256
    for count, row in enumerate(
        Engine(policy, Speculation(policy), how, eos, batch, True).run(rows()), 1
    ):
        assert row.features is not None
        buffer.add(row.prompt, row.tokens[len(row.prompt) :], row.features)
        report(Progress(elapsed(), buffer.size))
        if count >= batch and elapsed() > _SAMPLING_SHARE * seconds:
            break
    if not buffer.size:
        raise UsageError("the prompts gave no completions to learn from")

    ids = buffer.commonest(vocab or eagle.default_vocab(config), config.vocab)
    trainer = DrafterTrainer(eagle.initial(config, ids, seed), seed=seed)
    begun, agreement, updates = elapsed(), 0.0, 0
    while updates < _RAMP or elapsed() + 2 * (elapsed() - begun) / updates < seconds:
        updates += 1
        left = max(seconds - elapsed(), 0) / max(seconds - begun, 1e-9)
        rate = _RATE * min(updates / _RAMP, 1) * min(1.5 * left + 0.01, 1)
        metrics = trainer.update(buffer, config, policy.params, rate)
        agreement += (float(metrics.agreement) - agreement) / min(updates, 20)
        report(Progress(elapsed(), buffer.size, updates, agreement))
    return trainer.eagle
