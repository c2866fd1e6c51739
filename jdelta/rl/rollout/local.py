"""The rollout backend in the trainer's own process, for a TPU, a notebook or one small GPU.

It follows the stream as a worker would, and starts no other process.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jax.sharding import Mesh

from jdelta.drafter.online import DrafterPlan, OnlineTrainer
from jdelta.engine.policy import AdaptedPolicy, Policy
from jdelta.errors import UsageError
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.lora import Lora
from jdelta.models.sharding import device_bytes, is_on_cpu
from jdelta.rl.rollout.backend import RolloutConfig, Turn, TurnRequest, fail_all
from jdelta.rl.rollout.sampling_loop import (
    Answer,
    Cancel,
    Continue,
    Generate,
    LoadWeights,
    Order,
    Refusal,
    Result,
    SamplingLoop,
    Start,
    online_config,
    sampling_params,
)


class LocalBackend:
    """The `RolloutBackend` in the trainer's own process. An episode's id is its ticket.

    Args:
        drafter: How it speculates.
        drafter_url: An EAGLE drafter's stream.
        cache_gb: The most KV cache on each device. By default it follows from what is free.
        keeps_cache: Whether cached prefixes outlast a time with no episodes.
    """

    def __init__(
        self,
        policy: Policy,
        config: RolloutConfig,
        drafter: DrafterPlan,
        drafter_url: str = "",
        cache_gb: float | None = None,
        keeps_cache: bool = False,
    ) -> None:
        checkpoint = policy.checkpoint
        if config.stop:  # The loop's thread reads it.
            checkpoint = checkpoint.with_private_tokenizer()
        params = sampling_params(
            config,
            policy.config.vocab_size,
            checkpoint.eos_ids,
            lambda x: checkpoint.tokenizer.decode(x),
        )
        chosen: Any = drafter.kind
        if drafter.kind == "eagle":
            chosen = OnlineTrainer(
                online_config(drafter, drafter_url, policy, config.store_timeout)
            )
        claim_training = (lambda _: True) if drafter.is_trained else None
        self._loop = SamplingLoop(
            "trainer", policy, config, params, chosen, claim_training, None, cache_gb, keeps_cache
        )
        self._thread = ThreadPoolExecutor(1, "jdelta-sampler")
        self._unsent: list[Order] = []
        self._turns: dict[int, asyncio.Future[Turn]] = {}  # The latest of each open episode.
        self._held: dict[int, int] = {}  # How many of an episode's tokens the loop has.
        self._error: Exception | None = None

    async def serve(self) -> None:
        """Runs the sampling loop on its thread, until it is cancelled or fails."""
        events = asyncio.get_running_loop()

        def deliver(answers: list[Answer]) -> None:
            events.call_soon_threadsafe(self._receive, answers)

        try:
            await events.run_in_executor(self._thread, self._loop.run, deliver)
        except Exception as error:
            self._error = error
            fail_all(self._turns.values(), error)
        finally:
            self._loop.stop()

    def load_weights(self, version: int) -> None:
        self._send(LoadWeights(version))

    async def generate(self, request: TurnRequest) -> Turn:
        """Samples a turn. An episode that the loop holds is sent only its new tokens."""
        if self._error:
            raise self._error
        episode = request.episode
        if episode in self._held:
            self._send(Continue(episode, request.completion[self._held[episode] :]))
        else:
            self._send(Generate(request.prompt, [Start.of(request, episode)], request.has_turns))
        self._held[episode] = len(request.completion)
        self._turns[episode] = asyncio.Future()
        return await self._turns[episode]

    def release(self, episode: int) -> None:
        self._held.pop(episode, None)
        if self._turns.pop(episode, None):
            self._send(Cancel(episode))

    def close(self) -> None:
        """Waits until the loop has shared its drafter, and frees the cache and the weights."""
        self._loop.stop()
        self._thread.shutdown()
        self._loop.policy.close()

    def _send(self, order: Order) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(order)

    def _flush(self) -> None:
        self._loop.inbox.put(self._unsent)
        self._unsent = []

    def _receive(self, answers: list[Answer]) -> None:
        for answer in answers:
            turn = self._turns.get(answer.ticket)
            if turn and isinstance(answer, Refusal):
                self._held.pop(answer.ticket, None)  # If it is between turns, it begins anew.
                fail_all([turn], UsageError(answer.reason))
            elif turn and isinstance(answer, Result) and not turn.done():
                self._held[answer.ticket] += len(answer.turn.token_ids)
                turn.set_result(answer.turn)


def local_policy(
    checkpoint: HFCheckpoint,
    adapter: Lora | None,
    config: RolloutConfig,
    mesh: Mesh,
    stream_url: str,
) -> Policy:
    """Makes a policy that follows a run's stream. An adapter's base comes from the checkpoint."""
    if adapter is None:
        return Policy(
            checkpoint, config.dtype, mesh, stream_url, config.store_timeout, config.quantize
        )
    base = Policy(checkpoint, config.dtype, mesh, quantize=config.quantize)
    return AdaptedPolicy(base, adapter, None, stream_url, config.store_timeout)


def cache_beside_trainer(policy: Policy, trainer_mesh: Mesh, share: float) -> float | None:
    """Returns the GB of KV cache that keep a sampler to its share of the trainer's devices.

    It would otherwise take what is free, which the trainer needs for its next gradient. None means
    that they share no accelerator.
    """
    shared = set(policy.mesh.devices.flat) & set(trainer_mesh.devices.flat)
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in shared]
    if is_on_cpu(policy.mesh) or not limits or not all(limits):
        return None
    weights = device_bytes(policy.layout)
    allowed = share * min(filter(None, limits))
    if allowed <= weights:
        raise UsageError(
            f"the sampler's weights take {weights / 1e9:.1f} GB of each device that it shares with "
            f"the trainer, and vllm_gpu_memory_utilization={share} allows it {allowed / 1e9:.1f}; "
            "raise that, or sampler_mesh"
        )
    return (allowed - weights) / 1e9
