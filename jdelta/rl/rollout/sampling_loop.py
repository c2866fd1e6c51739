"""The loop that samples a run's turns on an engine, and the orders that it takes.

It runs on a thread of the trainer, or in a worker, whose orders come through the store.

A **ticket** names one stay of an episode in a loop. An episode that moves gets a new one, so a late
answer is never taken for a current one.
"""

import contextlib
import queue
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Literal

import jax
from msgspec import Struct

from jdelta.drafter.eagle import EagleConfig
from jdelta.drafter.online import (
    BackgroundTrainer,
    DrafterPlan,
    OnlineConfig,
    OnlineTrainer,
)
from jdelta.engine.engine import Engine, Savings
from jdelta.engine.platform import describe_devices, platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.request import Request, SamplingParams, StopStrings
from jdelta.engine.speculation import Speculator
from jdelta.errors import UsageError
from jdelta.models import sampling
from jdelta.models.attention import paged_kernel_obstacle
from jdelta.rl.rollout.backend import LiveWeights, RolloutConfig, TimeSpent, Turn, TurnRequest
from jdelta.rl.rollout.drafter_turns import DrafterTurns, recording_for
from jdelta.rl.rollout.gathering import ResultGatherer

_WAIT_SECONDS = 0.05
_LONGEST_LAUNCH = 2.0  # Seconds. A step that took longer has compiled, or prefilled a lot.


class LoadWeights(Struct, frozen=True, tag=True):
    """Has episodes that begin after this order wait for a version. The others go on meanwhile."""

    version: int


class Start(Struct, frozen=True, array_like=True):
    """A `TurnRequest` under a ticket, less what it shares with others."""

    ticket: int
    group: int
    sample: int
    limit: int
    completion: tuple[int, ...]

    @classmethod
    def of(cls, request: TurnRequest, ticket: int) -> "Start":
        return cls(ticket, request.group, request.sample, request.limit, request.completion)


class Generate(Struct, frozen=True, tag=True):
    """Begins episodes that have one prompt."""

    prompt: tuple[int, ...]
    starts: list[Start]
    has_turns: bool  # If so, each is held until its `Cancel`.


class Continue(Struct, frozen=True, tag=True):
    """Asks for another turn, after these tokens."""

    ticket: int
    tokens: tuple[int, ...]


class Cancel(Struct, frozen=True, tag=True):
    """Frees an episode's pages, whether or not its turn is over."""

    ticket: int


class Result(Struct, frozen=True, tag=True):
    """A turn that has ended."""

    ticket: int
    turn: Turn


class Refusal(Struct, frozen=True, tag=True):
    """Says that an episode was dropped, since it cannot be sampled, as for lack of memory."""

    ticket: int
    reason: str


Order = LoadWeights | Generate | Continue | Cancel
Answer = Result | Refusal


class ActiveRequests:
    """Carries out orders on an engine, and changes its weights between steps.

    Attributes:
        weights: The latest version that it has taken.
    """

    def __init__(self, policy: Policy, engine: Engine, params: SamplingParams, seed: int) -> None:
        self.weights: LiveWeights | None = None
        self._policy = policy
        self._engine = engine
        self._params = params
        self._seed = seed
        self._requests: dict[int, Request] = {}
        self._tickets: dict[Request, int] = {}
        self._new: dict[Request, int] = {}  # Not yet in the engine, with the versions they need.
        self._wanted = -1  # The latest version to have been ordered.
        self._prefetch: tuple[int, Future] | None = None  # A version, and its staging.

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request: object) -> bool:
        return request in self._tickets

    @property
    def is_current(self) -> bool:
        """Whether it has the latest version that was ordered, so that no sync is due."""
        return self._version >= self._wanted

    def take(self, orders: Iterable[Order]) -> None:
        """Carries out orders. New requests wait for `catch_up`."""
        for order in orders:
            match order:
                case LoadWeights(version):
                    self._wanted = version
                case Generate():
                    self._begin(order)
                case Continue(ticket, tokens) if ticket in self._requests:
                    self._requests[ticket].give(tokens)
                    self._engine.resume(self._requests[ticket])
                case Cancel(ticket) if ticket in self._requests:
                    self._forget(self._requests[ticket])

    def catch_up(self) -> list[Request]:
        """Takes a newer version, and returns the requests that have now entered the engine.

        While there is work, it takes one only once that is staged, so the pause is the patch alone.
        """
        if not self.is_current:
            if not (self._engine.is_busy and self._prefetch):
                self._sync(self._wanted)
            elif self._prefetch[1].done():
                self._sync(self._prefetch[0])
        entering = [request for request, version in self._new.items() if version <= self._version]
        for request in entering:
            del self._new[request]
        self._engine.add(entering)
        return entering

    def step(self) -> dict[int, Request]:
        """Steps the engine, and returns the requests whose turns have ended, by ticket."""
        ended = {self._tickets[request]: request for request in self._engine.step()}
        for request in ended.values():
            if not request.has_turns:
                self._forget(request)
        return ended

    def drop_all(self) -> list[int]:
        """Forgets every request, and returns their tickets."""
        dropped = list(self._requests)
        self._requests, self._tickets, self._new = {}, {}, {}
        self._engine.clear()
        return dropped

    @property
    def _version(self) -> int:
        return self.weights.version if self.weights else -1

    def _begin(self, order: Generate) -> None:
        for start in order.starts:
            key = sampling.sequence_key(self._seed, start.group, start.sample)
            request = Request(
                order.prompt, key, start.limit, self._params, has_turns=order.has_turns
            )
            request.give(start.completion)
            self._requests[start.ticket] = request
            self._tickets[request] = start.ticket
            self._new[request] = self._wanted

    def _forget(self, request: Request) -> None:
        del self._requests[self._tickets.pop(request)]
        self._new.pop(request, None)
        if request.has_turns or not request.finish_reason:
            self._engine.cancel(request)

    def _sync(self, version: int) -> None:
        report = self._policy.sync(version, timeout=0)
        self.weights = LiveWeights(report.version, report.digest, report.paused)
        following = max(self._wanted, version + 1)
        self._prefetch = following, self._policy.subscriber.prefetch(following)


class SamplingLoop:
    """Samples what is put in its `inbox`, and trains the drafter when `DrafterTurns` says so.

    Args:
        drafter: An EAGLE drafter's trainer, which has its newest weights, or "ngram".
        claim_training: Says whether this loop is the one to train that drafter at a version. With
            None, it is not trained.
        keeps_cache: Whether cached prefixes outlast a time with no episodes.
    """

    def __init__(
        self,
        name: str,
        policy: Policy,
        config: RolloutConfig,
        params: SamplingParams,
        drafter: OnlineTrainer | BackgroundTrainer | Literal["ngram"] | None = None,
        claim_training: Callable[[int], bool] | None = None,
        max_batch: int | None = None,
        cache_gb: float | None = None,
        keeps_cache: bool = False,
    ) -> None:
        self.inbox: queue.SimpleQueue[list[Order] | Exception] = queue.SimpleQueue()
        self.policy = policy
        self._name = name
        self._trainer = None if isinstance(drafter, str) else drafter
        first = drafter if isinstance(drafter, str | None) else drafter.eagle
        self._speculator = Speculator(policy, first)
        max_batch = max_batch or platform_of(policy.mesh).usual_batch
        self._engine = Engine(
            policy, self._speculator, max_batch, cache_gb, keeps_cache=keeps_cache
        )
        self._requests = ActiveRequests(policy, self._engine, params, config.seed)
        self._drafter_turns: DrafterTurns | None = None
        if self._trainer and claim_training:
            recording = recording_for(self._trainer.config, config.max_completion_length)
            self._engine.recording = recording
            self._drafter_turns = DrafterTurns(
                self._trainer, claim_training, policy, self._speculator, recording, self._requests
            )
        self._gatherer = ResultGatherer(_answered)
        self._seconds = TimeSpent()
        self._mark = time.monotonic()
        self._is_stopped = False

    def run(self, send: Callable[[list[Answer]], object]) -> None:
        """Works until `stop`, and gives `send` the answers of each step."""
        # The drafter's training goes where it is not told otherwise.
        on_device = jax.default_device(self.policy.mesh.devices.flat[0])
        try:
            with on_device if self._trainer else contextlib.nullcontext():
                while not self._is_stopped:
                    if orders := self._await_orders():
                        self._obey(orders)
                    if answers := self._work():
                        send(answers)
        finally:
            self._engine.clear()
            if self._trainer:
                self._trainer.close()

    def stop(self) -> None:
        """Ends `run`, from any thread."""
        self._is_stopped = True
        self.inbox.put([])

    def _await_orders(self) -> list[Order]:
        """Returns all that have come. With nothing to sample, it first trains or waits a little."""
        self._seconds.busy += self._lap()
        records = self._gatherer.gather(self.inbox)
        self._seconds.idle += self._lap()
        if self._engine.is_busy:
            while self._drafter_turns and self._drafter_turns.update(is_idle=False):
                seconds = self._lap()
                self._seconds.training += seconds
                self._drafter_turns.budget.borrowed += seconds
        elif not records and self.inbox.empty():
            if (
                self._drafter_turns
                and not self._requests
                and self._drafter_turns.update(is_idle=True)
            ):
                self._seconds.training += self._lap(is_free=True)
            else:
                with contextlib.suppress(queue.Empty):
                    records.append(self.inbox.get(timeout=_WAIT_SECONDS))
                self._seconds.idle += self._lap(is_free=not self._requests)
        while not self.inbox.empty():
            records.append(self.inbox.get())
        orders = []
        for record in records:
            if isinstance(record, Exception):
                raise record
            orders += record
        return orders

    def _obey(self, orders: list[Order]) -> None:
        is_new_version = any(isinstance(order, LoadWeights) for order in orders)
        if self._drafter_turns and (is_new_version or not self._requests):
            self._drafter_turns.end_turn(is_new_version)
        self._requests.take(orders)

    def _work(self) -> list[Answer]:
        """Takes one step. It refuses its episodes after an error that they may cause anywhere.

        If a worker died of that, each of the others would too, and the trainer would wait for more.
        """
        try:
            entering = self._requests.catch_up()
            if self._drafter_turns:
                self._drafter_turns.record(entering)
                if self._requests.is_current:
                    self._drafter_turns.begin_turn_if_due(is_idle=not self._requests)
            return self._step() if self._engine.is_busy else []
        except (UsageError, jax.errors.JaxRuntimeError) as error:
            is_theirs = isinstance(error, UsageError) or "RESOURCE_EXHAUSTED" in str(error)
            if not (is_theirs and self._requests):
                raise
            if self._drafter_turns:
                self._drafter_turns.forget_recorded()
            return [Refusal(ticket, f"{error!s:.1000}") for ticket in self._requests.drop_all()]

    def _step(self) -> list[Answer]:
        started = time.monotonic()
        ended = self._requests.step()
        paused = [ticket for ticket, request in ended.items() if request.has_turns]
        seconds = min(time.monotonic() - started, _LONGEST_LAUNCH)
        self._gatherer.expect(paused, self._engine.running + len(ended), seconds)
        return [Result(ticket, self._turn(request)) for ticket, request in ended.items()]

    def _turn(self, request: Request) -> Turn:
        assert request.finish_reason is not None
        self._seconds.busy += self._lap()
        seconds, self._seconds = self._seconds, TimeSpent()
        savings, self._engine.savings = self._engine.savings, Savings()
        return Turn(
            token_ids=request.completion[-len(request.logprobs) :],
            logprobs=request.logprobs,
            versions=[version or 0 for version in request.versions],  # Some weights have no stream.
            finish_reason=request.finish_reason,
            steps=request.steps,
            sampler=self._name,
            weights=self._requests.weights,
            drafter_version=self._trainer.version if self._trainer else None,
            seconds=seconds,
            savings=savings,
            routes=request.routes.take(),
        )

    def _lap(self, is_free: bool = False) -> float:
        """Returns the seconds since the last call. `is_free` says that there were no episodes."""
        before, self._mark = self._mark, time.monotonic()
        if self._drafter_turns:
            self._drafter_turns.budget.elapsed += self._mark - before
            self._drafter_turns.budget.free += (self._mark - before) * is_free
        return self._mark - before


def _answered(record: list[Order] | Exception) -> list[int]:
    orders = record if isinstance(record, list) else []
    return [order.ticket for order in orders if isinstance(order, Continue | Cancel)]


def sampling_params(
    config: RolloutConfig, vocab_size: int, eos_ids: Iterable[int], decode: Callable[..., str]
) -> SamplingParams:
    """Makes the parameters of all of a run's requests. Only stop strings need `decode`."""
    settings = sampling.settings(
        config.temperature,
        config.top_k,
        config.top_p,
        vocab_size,
        config.min_p,
        config.repetition_penalty,
    )
    stop = StopStrings(config.stop, decode) if config.stop else None
    return SamplingParams(settings, frozenset(eos_ids), stop)


def online_config(plan: DrafterPlan, url: str, policy: Policy, timeout: float) -> OnlineConfig:
    """Describes a run's EAGLE drafter, whose stream is at `url`, for its trainer."""
    return OnlineConfig(
        url, timeout, EagleConfig.from_hf(plan.hf_config), policy.config, policy.dtype
    )


def describe_sampler(policy: Policy) -> str:
    """Returns a line that names a sampler's devices and kernels."""
    obstacle = paged_kernel_obstacle(policy.mesh.devices.flat[0], policy.config, policy.dtype)
    return describe_devices(policy.mesh, obstacle)
