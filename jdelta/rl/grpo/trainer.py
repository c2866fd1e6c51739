"""The GRPO trainer: fp32 master weights here, and a bf16 copy in a separate sampler."""

import functools
import itertools
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jdelta.errors import DigestError, UsageError
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.decoder import Decoder, Params
from jdelta.rl import compilation, interrupts
from jdelta.rl.grpo import loss, master, rewards
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.rewards import RewardFunction
from jdelta.rl.rollout import prompts
from jdelta.rl.rollout.process import SamplerProcess
from jdelta.rl.rollout.sampler import Completion
from jdelta.sync.publisher import Publisher, PublishReport
from jdelta.sync.subscriber import SyncReport

Metrics = dict[str, Any]


class GRPOTrainer:
    """Trains a model on rewards for its own completions.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        reward_funcs: Each takes the keywords `prompts`, `completions`, `completion_ids` and the
            dataset's other columns, and returns a number or None for each completion.
        args: The settings.
        train_dataset: Rows with a "prompt": a string, chat messages, or token ids.
        on_step: Called with each step's metrics.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        args: GRPOConfig | None = None,
        train_dataset: Iterable[Mapping[str, Any]] = (),
        *,
        on_step: Callable[[Metrics], None] = lambda _: None,
    ) -> None:
        self._args = args or GRPOConfig()
        self._rewards = [reward_funcs] if callable(reward_funcs) else list(reward_funcs)
        if not self._rewards or not all(map(callable, self._rewards)):
            raise UsageError("reward_funcs must be a function or a list of functions")
        self._rows = list(train_dataset)
        if not self._rows:
            raise UsageError("train_dataset is empty")
        for i, row in enumerate(self._rows):
            if not isinstance(row, Mapping) or "prompt" not in row:
                raise UsageError(f"row {i} of train_dataset has no 'prompt'")
        if jax.process_count() > 1:
            raise UsageError("GRPOTrainer runs on one host; a Publisher of your own can span many")
        self._mesh = layout.make_mesh(*self._args.mesh)
        self._checkpoint = Checkpoint(model)
        self._on_step = on_step

    def train(self) -> list[Metrics]:
        """Starts from the model's weights, and returns each step's metrics.

        The weights after every step are published, so the stream's newest version is the result.
        """
        args, config, history = self._args, self._checkpoint.config, []
        stream = args.stream or str(pathlib.Path(args.output_dir, "stream"))
        compilation.cache_on_disk()
        to_hf = functools.partial(layout.to_hf, config)
        with (
            interrupts.never_lost(),
            Publisher(stream, dtype="bfloat16", convert=to_hf) as publisher,
            SamplerProcess(
                model=self._checkpoint.name, stream=stream, mesh=args.sampler_mesh
            ) as sampler,
        ):
            params = self._checkpoint.params("float32", self._mesh, stacked=True)
            params = master.dither(params, args.seed)
            optimizer = optax.chain(
                optax.clip_by_global_norm(args.max_grad_norm),
                optax.adamw(args.learning_rate, weight_decay=args.weight_decay),
            )
            state = optimizer.init(params)
            update = self._compile(optimizer, (params, state))
            _hand_over(publisher, sampler, params, step=0)
            for step, indices in zip(range(1, args.max_steps + 1), self._batches(), strict=False):
                started = time.perf_counter()
                completions = self._sample(sampler, indices, step)
                rows = [self._rows[i] for i in indices for _ in range(args.num_generations)]
                scores = rewards.score(self._rewards, rows, completions)
                advantages = rewards.advantages(scores.reshape(len(indices), -1))
                params, state, grad_norm = update(
                    params, state, loss.collate(completions, advantages)
                )
                if not np.isfinite(grad_norm):
                    raise UsageError(
                        f"the gradient at step {step} is not finite; lower the learning rate"
                    )
                sent, got = _hand_over(publisher, sampler, params, step)
                metrics = _rollout_metrics(scores, completions) | _sync_metrics(sent, got)
                timing = {"grad_norm": float(grad_norm), "step_time": time.perf_counter() - started}
                history.append({"step": step} | metrics | timing)
                self._on_step(history[-1])
        return history

    def _batches(self) -> Iterator[list[int]]:
        """Indices of rows, shuffled anew for each epoch."""
        rng = np.random.default_rng(self._args.seed % 2**64)
        order = (int(i) for _ in itertools.count() for i in rng.permutation(len(self._rows)))
        while True:
            yield list(itertools.islice(order, self._args.prompts_per_step))

    def _sample(
        self, sampler: SamplerProcess, indices: Sequence[int], step: int
    ) -> list[Completion]:
        args = self._args
        return sampler.generate(
            prompts=[
                prompts.encode(self._checkpoint, self._rows[i]["prompt"], f"the prompt of row {i}")
                for i in indices
            ],
            n=args.num_generations,
            max_new_tokens=args.max_completion_length,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            seed=args.seed,
            request_ids=[step * len(indices) + slot for slot in range(len(indices))],
        )

    def _compile(self, optimizer: optax.GradientTransformation, example: Any) -> Callable[..., Any]:
        config, temperature = self._checkpoint.config, self._args.temperature
        everywhere, by_group = (
            NamedSharding(self._mesh, PartitionSpec(*s)) for s in ((), ("fsdp",))
        )
        kept = jax.tree.map(lambda x: x.sharding if x.ndim else everywhere, example)

        def update(params: Params, state: Any, batch: loss.Batch) -> tuple[Params, Any, jax.Array]:
            gradients = jax.grad(lambda p: loss.loss(Decoder(config, p), batch, temperature))(
                params
            )
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, optax.tree.norm(gradients)

        compiled = jax.jit(update, out_shardings=(*kept, everywhere), donate_argnums=(0, 1))
        return lambda *args: compiled(*jax.device_put(args, (*kept, by_group)))


def _hand_over(
    publisher: Publisher, sampler: SamplerProcess, params: Params, step: int
) -> tuple[PublishReport, SyncReport]:
    sent = publisher.publish(params, step=step).result()
    got = sampler.sync(sent.version)
    if got.digest != sent.digest:
        raise DigestError(
            f"at step {step} the sampler has {got.digest}, not the trainer's {sent.digest}"
        )
    return sent, got


def _rollout_metrics(scores: np.ndarray, completions: Sequence[Completion]) -> Metrics:
    known = scores[~np.isnan(scores)]
    return {
        "reward": float(known.mean()) if known.size else float("nan"),
        "completions/mean_length": float(np.mean([len(c.token_ids) for c in completions])),
        "completions/clipped_ratio": float(
            np.mean([c.finish_reason == "length" for c in completions])
        ),
    }


def _sync_metrics(sent: PublishReport, got: SyncReport) -> Metrics:
    return {
        "sync/version": sent.version,
        "sync/changed": sent.changed / sent.elements,
        "sync/bytes": sent.bytes,
        "sync/full_bytes": sent.full_bytes,
        "sync/trainer_paused": sent.timings.paused,
        "sync/sampler_paused": got.paused,
        "sync/trainer_digest": sent.digest,
        "sync/sampler_digest": got.digest,
    }
