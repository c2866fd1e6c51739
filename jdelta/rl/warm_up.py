"""Training a first drafter from the policy's own samples, within a budget of time."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable

from jdelta.drafter import eagle
from jdelta.drafter.buffer import Buffer
from jdelta.drafter.eagle import Eagle
from jdelta.drafter.training import DrafterTrainer
from jdelta.errors import UsageError
from jdelta.rl.rollout.prompts import Prompt
from jdelta.rl.rollout.sampler import Sampler

_SAMPLING_SHARE = 0.45  # Of the time.
_BUFFER_BYTES = 4 << 30
_ROUND = 96  # Completions. The next round starts only if it should fit the budget.
_RATE = 3e-3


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
    sampler: Sampler,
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

    The drafter proposes only the `vocab` commonest tokens; by default a twelfth of them all.
    """
    started, config = time.monotonic(), sampler._checkpoint.config
    buffer, source = Buffer(_BUFFER_BYTES // (4 * config.width)), itertools.cycle(prompts)

    def elapsed() -> float:
        return time.monotonic() - started

    for rounds in itertools.count(1):
        batch = list(itertools.islice(source, _ROUND))
        options = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "seed": seed + rounds,
        }
        for done in sampler.generate(batch, hidden_states=True, **options):  # type: ignore[arg-type]
            assert done.hidden_states is not None
            buffer.add(done.prompt_ids, done.token_ids, done.hidden_states)
        report(Progress(elapsed(), buffer.size))
        if elapsed() * (rounds + 0.5) / rounds > _SAMPLING_SHARE * seconds:
            break
    if not buffer.size:
        raise UsageError("the prompts gave no completions to learn from")

    ids = buffer.commonest(vocab or max(config.vocab // 12, 256), config.vocab)
    trainer = DrafterTrainer(eagle.initial(config, ids, seed), seed=seed)
    begun, agreement = elapsed(), 0.0
    for updates in itertools.count(1):
        left = max(seconds - elapsed(), 0) / max(seconds - begun, 1e-9)
        rate = _RATE * min(updates / 30, 1) * min(1.5 * left + 0.01, 1)
        metrics = trainer.update(buffer, config, sampler._weights(), rate)
        agreement += (float(metrics.agreement) - agreement) / min(updates, 20)
        report(Progress(elapsed(), buffer.size, updates, agreement))
        if elapsed() + (elapsed() - begun) / updates * 2 > seconds and updates >= 30:
            return trainer.eagle
    raise AssertionError
