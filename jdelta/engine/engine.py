"""The engine: continuous batching over a paged KV cache."""

import collections
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from msgspec import Struct

from jdelta.drafter.ngrams import NO_TOKEN
from jdelta.engine.decode import SEGMENT, STEPS, DecodeOutput
from jdelta.engine.inputs import device_eos, table_width
from jdelta.engine.kv_cache import PAGE_SIZE, CacheSpec, bucket
from jdelta.engine.platform import platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.recurrent import SPARE_STATE
from jdelta.engine.request import Recording, Request, check_logprobs
from jdelta.engine.runner import Delivery, Launch, Runner
from jdelta.engine.scheduler import Scheduler, Slot
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import DRAFTERS, PLAIN, Load, Program
from jdelta.engine.switch import Choice, Measurement
from jdelta.errors import UsageError
from jdelta.models import spec

_LEAST_PAGES = 64
_MODEST_BYTES = 2 * 10**9


class Savings(Struct):
    """What speculation and the prefix cache have spared an engine. The times are estimates."""

    speculating_seconds: float = 0.0
    saved_seconds: float = 0.0  # That plain decoding would have taken beyond those.
    cached_tokens: int = 0  # Of prompts, which were found in other requests' pages.
    prefilled_tokens: int = 0


class _Queued(NamedTuple):
    """A launch that has yet to be read, and why it was chosen."""

    launch: Launch
    load: Load
    choice: Choice


class Engine:
    """Samples requests in one running batch. They may come, pause and go between any two steps.

    Pages outlast a change of weights, but a prompt's are shared only within one version.

    Args:
        keeps_cache: Whether the cache, with its prefixes, outlasts the last request.

    Attributes:
        recording: Which hidden states the requests that ask for them get.
        lag: Launches that are left running when `step` returns.
        savings: The sums since it was last replaced.
    """

    def __init__(
        self,
        policy: Policy,
        speculator: Speculator,
        max_batch: int = 64,
        cache_gb: float | None = None,
        page_size: int = PAGE_SIZE,
        keeps_cache: bool = False,
    ) -> None:
        drafter = speculator.eagle.config.layer_config if speculator.eagle else None
        self._cache_spec = CacheSpec(policy.config, drafter, policy.mesh, policy.dtype, page_size)
        self._policy = policy
        self._speculator = speculator
        self._max_batch = max_batch
        self._cache_gb = cache_gb
        self._keeps_cache = keeps_cache
        self._platform = platform_of(policy.mesh)
        self._runner = Runner(policy, speculator, self._cache_spec, max_batch)
        self._strategy = PLAIN  # The last launch's.
        self._last_read = 0.0
        self.recording: Recording | None = None
        self.lag = self._platform.lag
        self.savings = Savings()
        self._scheduler = self._new_scheduler()
        self._launches: collections.deque[_Queued] = collections.deque()
        # The limit, in pages' worth of memory. It is fixed while there is a cache.
        self._budget: int | None = None
        if cache_gb is not None:
            self._budget = int(cache_gb * 1e9) // self._cache_spec.page_bytes

    def clear(self) -> None:
        """Drops every request, and frees the cache."""
        for request in self._scheduler:
            request.pages, request.state = [], SPARE_STATE
            if not request.completion:  # Its prompt's states may still have been on their way.
                request.prompt_states = None
        self._launches.clear()
        self._free_cache()
        self._speculator.forget_ngrams()  # They may have been donated.

    @property
    def is_busy(self) -> bool:
        """Whether any request is running or waiting to run."""
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def running(self) -> int:
        """How many requests are in the batch."""
        return len(self._scheduler.running)

    def run(self, requests: Sequence[Request]) -> None:
        """Adds requests, and steps until all have finished."""
        self.check_fit(requests)
        try:
            self.add(requests)
            while self.is_busy:
                self.step()
        except BaseException:  # An interrupt may have come while the cache was donated.
            self.clear()
            raise

    def add(self, requests: Sequence[Request]) -> None:
        """Queues requests. It raises, and adds none, if any could outgrow the cache by itself."""
        if not requests:
            return
        self.check_fit(requests)
        self._speculator.expect(max(x.remaining for x in requests))
        self._scheduler.waiting.extend(requests)
        scheduler, (most_pages, most_states) = self._scheduler, self._limits()
        pages = max(min(self._useful_pages(), most_pages), len(scheduler.pages))
        states = max(int(min(self._useful_states(), most_states)), len(scheduler.states))
        if (pages, states) != (len(scheduler.pages), len(scheduler.states)):
            with jax.set_mesh(None):
                self._runner.allocate(pages, states)
            scheduler.pages.grow(pages)
            scheduler.states.grow(states)

    def check_fit(self, requests: Sequence[Request], measure: bool = True) -> None:
        """Raises if a request could outgrow the cache by itself.

        Without `measure` it goes by the last known size, if any, and any thread may call it.
        """
        if measure and self._cache_gb is None and not self._runner.has_cache:
            jax.block_until_ready(self._policy.params)  # They may not have been loaded yet.
            self._budget = self._cache_spec.affordable_pages(self._budget or 0)
        if self._budget is None:
            return
        (pages, _), page_gb = self._limits(), self._cache_spec.page_bytes / 1e9
        states = math.ceil(2 * self._cache_spec.state_bytes / self._cache_spec.page_bytes)
        for request in requests:
            needed = self._scheduler.pages_for(request, request.limit) + 1  # With the spare.
            if needed > pages:
                needed += max(self._budget - pages, states)
                new = request.limit - len(request.prompt)
                raise UsageError(
                    f"a prompt of {len(request.prompt):,} tokens with up to {new:,} "
                    f"new ones needs {math.ceil(needed * page_gb * 1e6) / 1e6:g} GB of cache on "
                    f"each device, and there is {self._budget * page_gb:.3g} GB; ask for fewer "
                    "tokens, or raise cache_gb (on a trainer's GPU, vllm_gpu_memory_utilization)"
                )

    def pause(self, request: Request) -> None:
        """Takes a request out of the batch. It keeps its pages, unless others come to need them."""
        if not request.finish_reason:
            self._scheduler.pause(request)

    def resume(self, request: Request) -> None:
        """Queues a paused request again. If its turn has ended, `give` it tokens first."""
        if request in self._scheduler.paused:
            self._scheduler.resume(request)

    def cancel(self, request: Request) -> None:
        """Drops a request, if the engine still has it, and frees its pages."""
        if request in self._scheduler:
            self._scheduler.remove(request)
            self._release_if_empty()

    def step(self, before_prefill: Callable[[], None] = lambda: None) -> list[Request]:
        """Launches `STEPS` steps, reads what is due, and returns those whose turns have ended.

        `before_prefill` may raise, to abandon a long prefill. The engine then needs a `clear`.
        """
        lookahead = (self.lag + 1) * STEPS * (self._strategy.shape.depth + 1)
        weights = self._policy.stamp, jax.default_matmul_precision.value
        admissions = self._scheduler.schedule(lookahead, weights)
        for admission in admissions:
            self.savings.cached_tokens += admission.cached
            self.savings.prefilled_tokens += admission.request.cached - admission.start
        slots = self._unfinished()
        with jax.set_mesh(None):
            choice = self._choose(slots) if slots else None
            prefilled = self._runner.prefill(admissions, self.recording, before_prefill)
            if choice:
                self._launch(slots, choice, prefilled if admissions else None)
        finished = [x.request for x in admissions if x.request.scores is not None]
        for deliver in prefilled if finished else ():  # A scored request needs no steps.
            deliver()
        for request in finished:
            request.finish_reason = "length"
            self._scheduler.remove(request)
        while len(self._launches) > (self.lag if slots else 0):
            finished += self._read(self._launches.popleft())
        self._release_if_empty()
        return finished

    def _free_cache(self) -> None:
        self._scheduler = self._new_scheduler()
        self._runner.free()

    def _new_scheduler(self) -> Scheduler:
        cache, reach = self._cache_spec, SEGMENT * max(self._platform.prefill_sizes)
        return Scheduler(
            self._max_batch, cache.page_size, cache.groups.windows, bool(cache.state_bytes), reach
        )

    def _limits(self) -> tuple[int, int]:
        """Returns the most pages and recurrent states. As many may be paused as are running."""
        return self._cache_spec.divide(self._budget or 0, 2 * self._max_batch + 1)

    def _load(self, slots: Mapping[Request, Slot]) -> Load:
        rows = min(bucket(len(slots)), self._max_batch)
        return Load(len(slots), rows, sum(request.cached for request in slots))

    def _choose(self, slots: dict[Request, Slot]) -> Choice:
        """Chooses the next launch's program. If none is ready, that compiles beside the prefill.

        With no drafter it depends on the requests alone, so that a run can be repeated exactly.
        """
        load, switch = self._load(slots), self._speculator.strategy_policy
        ready = self._runner.ready(slots, self.recording)
        choice = switch.choose(load, ready) if switch else Choice(Program(load.rows, PLAIN))
        if wanted := (choice.wanted if ready else choice.program):
            self._runner.compile_ahead(slots, wanted, self.recording)
        return choice

    def _launch(
        self, slots: dict[Request, Slot], choice: Choice, prefilled: list[Delivery] | None
    ) -> None:
        self._strategy = choice.program.strategy
        launch = self._runner.launch(slots, choice.program, self.recording, prefilled)
        if launch.started is None:  # The times of earlier ones may include its compiling.
            for earlier in self._launches:
                earlier.launch.started = None
        self._launches.append(_Queued(launch, self._load(launch.slots), choice))

    def _unfinished(self) -> dict[Request, Slot]:
        """Returns the running requests, but for those that queued steps bring to their limits."""
        queued = [x.launch.slots for x in self._launches]
        return {
            request: slot
            for request, slot in self._scheduler.running.items()
            if request.remaining > STEPS * sum(x.get(request) is slot for x in queued)
        }

    def _read(self, queued: _Queued) -> list[Request]:
        """Waits for a launch, hands out its tokens, and returns the requests that they ended."""
        launch = queued.launch
        for deliver in launch.prefilled:
            deliver()
        output = DecodeOutput.unpack(np.asarray(launch.output))
        self._measure(queued, output)
        self._policy.progress += 1
        check_logprobs(output.logprobs[output.tokens != NO_TOKEN])
        states, routes = jax.tree.map(np.asarray, launch.recorded)
        finished = []
        for row, (request, slot) in enumerate(launch.slots.items()):
            is_real = output.tokens[row] != NO_TOKEN
            if self._scheduler.running.get(request) is not slot or not is_real.any():
                continue
            if states is not None and request.is_recording:
                request.later_states.append(states[row][is_real])
            tokens, logprobs = (x[row][is_real].tolist() for x in (output.tokens, output.logprobs))
            start = request.cached
            request.extend(tokens, logprobs, steps=is_real.nonzero()[0], version=launch.version)
            if routes is not None:
                request.routes.add(start, routes[row][is_real][: request.cached - start])
            if not request.finish_reason:
                continue
            finished.append(request)
            if request.has_turns and request.remaining:
                self._scheduler.pause(request, request.completion[-1] in device_eos(request))
            else:
                self._scheduler.remove(request)
        return finished

    def _measure(self, queued: _Queued, output: DecodeOutput) -> None:
        """Tells the switch what a launch accepted and how long it took, and adds up its savings."""
        (launch, load, choice), switch = queued, self._speculator.strategy_policy
        counts = (output.tokens != NO_TOKEN).sum(-1)  # [rows, steps]
        before, self._last_read = self._last_read, time.perf_counter()
        if not (switch and counts.any()):
            return
        steps = int(counts.any(0).sum()) if self._platform.ends_launch_early else STEPS
        seconds = None
        if launch.started is not None:
            seconds = (self._last_read - max(launch.started, before)) / steps
        drafter = launch.program.strategy.drafter
        is_right = (output.guesses == output.tokens[:, 0, :1])[counts[:, 0] > 0]
        unused = {name: x for name, x in zip(DRAFTERS, is_right.T, strict=True) if name != drafter}
        switch.record(Measurement(launch.program, load, counts, unused, seconds))
        if drafter:
            plain = choice.plain_seconds * float(counts[counts > 0].mean())
            self.savings.speculating_seconds += steps * choice.seconds
            self.savings.saved_seconds += steps * (plain - choice.seconds)

    def _release_if_empty(self) -> None:
        if self.is_busy or self._scheduler.paused:
            return
        while self._launches:
            launch = self._launches.popleft().launch
            launch.output.block_until_ready()  # The cache's memory is free only after that.
            for deliver in launch.prefilled:  # Cached pages need their routes.
                deliver()
        if self._keeps_cache:
            return
        if self._platform.computes_on_host:
            self._scheduler.prefixes.clear()
        else:  # A trainer in this process may want the memory.
            self._free_cache()

    def _useful_states(self) -> float:
        """Returns the recurrent states worth having, with the spare."""
        if not self._platform.computes_on_host:
            return math.inf
        paused = sum(request.has_turns for request in self._scheduler)
        return bucket(min(sum(1 for _ in self._scheduler), self._max_batch + paused)) + 1

    def _useful_pages(self) -> int:
        """Returns the pages worth having, with the spare and one that is left free for each row."""
        if not self._platform.computes_on_host:
            tables = self._max_batch * len(self._cache_spec.groups.windows)
            return tables * (table_width(self._cache_spec) + 1) + 1
        groups = len(self._cache_spec.groups.windows)
        needs = sorted(self._scheduler.pages_for(r, r.limit) + groups for r in self._scheduler)
        holders = self._max_batch + sum(request.has_turns for request in self._scheduler)
        pages = bucket(sum(needs[-holders:]) + 1, _LEAST_PAGES)
        if self._cache_gb is not None:
            return pages
        # Limits are often far above the lengths, and other processes share the memory.
        weights = spec.weights_read(self._policy.config) * self._policy.dtype.itemsize
        modest = max(weights, _MODEST_BYTES) // self._cache_spec.page_bytes
        return min(pages, max(modest, bucket(needs[-1])))
