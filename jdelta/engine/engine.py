"""The engine: continuous batching over a paged KV cache, with results read a launch late."""

import collections
import math
import time
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jdelta.drafter.ngram import NO_TOKEN
from jdelta.engine.decode import STEPS, DecodeOutput
from jdelta.engine.kv_cache import PAGE_SIZE, CacheSpec, bucket
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, Request
from jdelta.engine.runner import Launch, Runner, table_width
from jdelta.engine.scheduler import Scheduler, Slot
from jdelta.engine.speculation import DRAFTERS, PLAIN, Measurement, Speculator
from jdelta.errors import UsageError
from jdelta.models import sharding, spec

_LEAST_PAGES = 64
_MODEST_BYTES = 2 * 10**9


def usual_batch(mesh: Mesh) -> int:
    """Rows beyond which a step's time grows as fast as its tokens."""
    return 64 if sharding.is_on_cpu(mesh) else 256


class Engine:
    """Requests may be added, paused, resumed and cancelled between any two calls of `step`.

    On an accelerator the pool takes what memory it can when a request comes, and is freed when the
    last one has gone. On a CPU it is kept, and is only as large as the requests' limits need.
    Pages outlast a change of weights, but a prompt's are shared only within one version.

    Attributes:
        recording: Which hidden states the requests that ask for them get.
        lag: Launches that are left running when `step` returns. With one, the device works while
            the host reads and plans. A CPU gains nothing by it.
    """

    def __init__(
        self,
        policy: Policy,
        speculation: Speculator,
        max_batch: int = 64,
        cache_gb: float | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        drafter = speculation.eagle.config.layer_config if speculation.eagle else None
        self._geometry = CacheSpec(policy.config, drafter, policy.mesh, policy.dtype, page_size)
        self._policy = policy
        self._speculation = speculation
        self._max_batch = max_batch
        self._cache_gb = cache_gb
        self._is_on_cpu = sharding.is_on_cpu(policy.mesh)
        self._runner = Runner(policy, speculation, self._geometry, max_batch)
        self._strategy = PLAIN  # Of the last launch.
        self._last_read = 0.0
        self.recording: Recording | None = None
        self.lag = 0 if self._is_on_cpu else 1
        self._scheduler = Scheduler(max_batch, page_size)
        self._launches: collections.deque[Launch] = collections.deque()
        self._most_pages = 0  # It is fixed for as long as there is a pool.

    def clear(self) -> None:
        """Drops every request, and frees the pool."""
        for request in self._scheduler:
            request.pages = []
            if not request.completion:  # Its prompt's states may still have been on their way.
                request.prompt_states = None
        self._scheduler = Scheduler(self._max_batch, self._geometry.page_size)
        self._launches.clear()
        self._runner.free()

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def run(self, requests: Sequence[Request]) -> None:
        """Adds requests, and steps until all have finished."""
        self._check_fit(requests)
        try:
            self.add(requests)
            while self.is_busy:
                self.step()
        except BaseException:  # An interrupt may have come while the pool was donated.
            self.clear()
            raise

    def add(self, requests: Sequence[Request]) -> None:
        """Raises, and adds none, if any could outgrow the pool by itself."""
        if not requests:
            return
        self._check_fit(requests)
        self._scheduler.waiting.extend(requests)
        pages = min(self._useful_pages(), self._most_pages)
        if pages > len(self._scheduler.pages):
            with jax.set_mesh(None):
                self._runner.allocate(pages)
            self._scheduler.pages.grow(pages)

    def pause(self, request: Request) -> None:
        """It keeps its pages, unless running requests come to need them."""
        if not request.finish_reason:
            self._scheduler.pause(request)

    def resume(self, request: Request) -> None:
        """One whose turn has ended must first have been given tokens. Only those are prefilled."""
        if request in self._scheduler.paused:
            self._scheduler.resume(request)

    def cancel(self, request: Request) -> None:
        if request in self._scheduler:
            self._scheduler.remove(request)
            self._rest_if_empty()

    def step(self) -> list[Request]:
        """Launches `STEPS` steps, reads what is due, and returns those whose turns have ended."""
        ahead = (self.lag + 1) * STEPS * (self._strategy.shape.depth + 1)
        entries = self._scheduler.schedule(ahead, self._policy.version)
        seats = self._unfinished()
        if seats:
            rows = min(bucket(len(seats)), self._max_batch)
            with jax.set_mesh(None):
                tokens = sum(request.cached for request in seats)
                self._strategy = self._speculation.tuner.choose(len(seats), rows, tokens)
                launch = self._runner.launch(entries, seats, rows, self._strategy, self.recording)
            self._queue(launch)
        finished = []
        while len(self._launches) > (self.lag if seats else 0):
            finished += self._read(self._launches.popleft())
        self._rest_if_empty()
        return finished

    def _queue(self, launch: Launch) -> None:
        """The launch before is read only now, so its time may include this one's compiling."""
        for earlier in self._launches:
            if launch.started is None or launch.program != earlier.program:
                earlier.started = None
        self._launches.append(launch)

    def _unfinished(self) -> dict[Request, Slot]:
        """The running requests, but for those that queued steps will bring to their limits."""
        return {
            request: seat
            for request, seat in self._scheduler.running.items()
            if request.remaining > STEPS * sum(x.seats.get(request) is seat for x in self._launches)
        }

    def _read(self, launch: Launch) -> list[Request]:
        for prompt_states in launch.prompt_states:
            prompt_states.deliver()
        emitted = DecodeOutput.unpack(np.asarray(launch.emitted))
        self._measure(launch, emitted)
        self._policy.pulse += 1
        if not np.isfinite(emitted.logprobs[emitted.tokens != NO_TOKEN]).all():
            raise UsageError("the model's logits are NaN or infinite; have its weights diverged?")
        states = None if launch.states is None else np.asarray(launch.states)
        finished = []
        for row, (request, seat) in enumerate(launch.seats.items()):
            is_real = emitted.tokens[row] != NO_TOKEN
            if self._scheduler.running.get(request) is not seat or not is_real.any():
                continue
            if states is not None and request.is_recording:
                request.later_states.append(states[row][is_real])
            request.extend(
                tokens=emitted.tokens[row][is_real].tolist(),
                logprobs=emitted.logprobs[row][is_real].tolist(),
                steps=is_real.nonzero()[0],
                version=launch.version,
            )
            if not request.finish_reason:
                continue
            finished.append(request)
            if request.has_turns and request.remaining:
                self._scheduler.pause(request)
            else:
                self._scheduler.remove(request)
        return finished

    def _measure(self, launch: Launch, emitted: DecodeOutput) -> None:
        counts = (emitted.tokens != NO_TOKEN).sum(-1)  # [rows, steps]
        before, self._last_read = self._last_read, time.perf_counter()
        seconds = None
        if launch.started is not None and counts.any():
            taken = counts.any(0).sum() if self._is_on_cpu else STEPS
            seconds = (self._last_read - max(launch.started, before)) / taken
        is_right = (emitted.guesses == emitted.tokens[:, 0, :1])[counts[:, 0] > 0]
        guesses = dict(zip(DRAFTERS, is_right.T, strict=True))
        self._speculation.tuner.record(
            Measurement(
                strategy=launch.strategy,
                rows=len(counts),
                counts=counts[counts > 0],
                guesses={k: x for k, x in guesses.items() if k != launch.strategy.drafter},
                seconds=seconds,
            )
        )

    def _rest_if_empty(self) -> None:
        if self.is_busy or self._scheduler.paused:
            return
        # The pool's memory is free only once the last launch is over.
        jax.block_until_ready([launch.emitted for launch in self._launches])
        self._launches.clear()
        if not self._is_on_cpu:  # A trainer in the same process may want the memory.
            self.clear()

    def _check_fit(self, requests: Sequence[Request]) -> None:
        if self._cache_gb is not None:
            self._most_pages = int(self._cache_gb * 1e9) // self._geometry.page_bytes
        elif not self._runner.has_pool:
            jax.block_until_ready(self._policy.params)  # They may not have been loaded yet.
            self._most_pages = self._geometry.affordable_pages(self._most_pages)
        for request in requests:
            needed = self._scheduler.pages_for(request, request.limit) + 1  # With the spare.
            if needed > self._most_pages:
                page_gb = self._geometry.page_bytes / 1e9
                raise UsageError(
                    f"a prompt of {len(request.prompt):,} tokens with up to {request.remaining:,} "
                    f"new ones needs {math.ceil(needed * page_gb * 1e6) / 1e6:g} GB of cache on "
                    f"each device, and there is {self._most_pages * page_gb:.3g} GB; ask for fewer "
                    "tokens, or raise cache_gb (on a trainer's GPU, vllm_gpu_memory_utilization)"
                )

    def _useful_pages(self) -> int:
        """With the spare page, and one for each row, which the scheduler leaves free."""
        if not self._is_on_cpu:
            return self._max_batch * (table_width(self._geometry) + 1) + 1
        needs = sorted(self._scheduler.pages_for(r, r.limit) + 1 for r in self._scheduler)
        holders = self._max_batch + sum(request.has_turns for request in self._scheduler)
        pages = bucket(sum(needs[-holders:]) + 1, _LEAST_PAGES)
        if self._cache_gb is not None:
            return pages
        # Limits are often far above the lengths, and other processes share the memory.
        weights = spec.weights_read(self._policy.config) * self._policy.dtype.itemsize
        modest = max(weights, _MODEST_BYTES) // self._geometry.page_bytes
        return min(pages, max(modest, bucket(needs[-1])))
