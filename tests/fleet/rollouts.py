"""Asks a `VllmBackend` for turns, as a trainer would, whether its servers are fake or real."""

import asyncio
import threading

import msgspec

from jdelta.rl.rollout.backend import RolloutConfig, TurnRequest
from jdelta.rl.rollout.vllm import VllmBackend

PROMPT = (5, 6, 7)
CONFIG = RolloutConfig(
    seed=1,
    max_completion_length=8,
    temperature=1.0,
    top_k=None,
    top_p=1.0,
    min_p=None,
    repetition_penalty=1.0,
    stop=(),
    quantize=None,
    routing_replay=True,
    dtype="float32",
    sampler_mesh=(1, 1),
    store_timeout=60.0,
    worker_timeout=60.0,
    vllm_importance_sampling_correction=True,
)


class Rollouts:
    """Runs a backend. Its event loop has a thread of its own, so that a test reads in order."""

    def __init__(self, stream, urls, checkpoint, adapter_dir=None, **settings):
        config = msgspec.structs.replace(CONFIG, **settings)
        self.joined = []
        self.backend = VllmBackend(
            urls, str(stream), config, checkpoint, adapter_dir, self.joined.append
        )
        self._loop, self._is_over = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def load(self, version):
        self._loop.call_soon_threadsafe(self.backend.load_weights, version)

    def begin(self, episode=0, group=None, sample=0, completion=(), tokens=8):
        group = episode if group is None else group
        limit = len(PROMPT) + len(completion) + tokens
        request = TurnRequest(episode, group, sample, PROMPT, tuple(completion), limit, True)
        return asyncio.run_coroutine_threadsafe(self.backend.generate(request), self._loop)

    def turn(self, *arguments, **options):
        return self.begin(*arguments, **options).result(120)

    def release(self, episode):
        self._loop.call_soon_threadsafe(self.backend.release, episode)

    def close(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._is_over.set)
            self._thread.join()

    def _run(self):
        async def main():
            serving = asyncio.create_task(self.backend.serve())
            await self._is_over.wait()
            serving.cancel()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(main())
