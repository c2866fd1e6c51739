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

from jdelta.drafter.eagle import WINDOW, EagleConfig
from jdelta.drafter.online import (
    BackgroundTrainer,
    DrafterPlan,
    OnlineConfig,
    OnlineTrainer,
    policy_tables,
)
from jdelta.engine.engine import Engine, Savings
from jdelta.engine.platform import describe_devices, platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, Request, SamplingParams, StopStrings
from jdelta.engine.speculation import Speculator
from jdelta.errors import UsageError
from jdelta.models import sampling
from jdelta.models.attention import paged_kernel_obstacle
from jdelta.rl.rollout.backend import LiveWeights, RolloutConfig, TimeSpent, Turn, TurnRequest
from jdelta.rl.rollout.gathering import ResultGatherer

_WAIT_SECONDS = 0.05
_LONGEST_LAUNCH = 2.0  # Seconds. A step that took longer has compiled, or prefilled a lot.
_TRAINING_SHARE = 0.02  # Of its time, that a sampler which is never idle gives the drafter.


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

    def __contains__(self, request: Request) -> bool:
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


class TrainingBudget(Struct):
    """A sampler's seconds, and those of them that the drafter's training could use."""

    elapsed: float = 0.0
    free: float = 0.0  # With no episodes.
    borrowed: float = 0.0  # From sampling.

    @property
    def is_starved(self) -> bool:
        return self.free < _TRAINING_SHARE * self.elapsed

    @property
    def is_owed(self) -> bool:
        return self.free + self.borrowed < _TRAINING_SHARE * self.elapsed


class SamplingLoop:
    """Samples what is put in its `inbox`, and trains the drafter while it has nothing to sample.

    If that is hardly ever, it trains it between launches too.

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
        self._claim_training = claim_training
        first = drafter if isinstance(drafter, str | None) else drafter.eagle
        self._speculator = Speculator(policy, first)
        max_batch = max_batch or platform_of(policy.mesh).usual_batch
        self._engine = Engine(
            policy, self._speculator, max_batch, cache_gb, keeps_cache=keeps_cache
        )
        if self._trainer and claim_training:
            self._engine.recording = recording_for(
                self._trainer.config, config.max_completion_length
            )
        self._requests = ActiveRequests(policy, self._engine, params, config.seed)
        self._recorded: list[Request] = []  # Until the drafter's trainer gets them.
        self._gatherer = ResultGatherer(_answered)
        self._seconds = TimeSpent()
        self._mark = time.monotonic()
        self._budget = TrainingBudget()  # Since the last version.
        self._is_turn_due = self._trains_while_busy = False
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
        trainer = self._trainer
        if not records and self.inbox.empty() and not self._engine.is_busy:
            if trainer and not self._requests and trainer.update():
                self._seconds.training += self._lap(is_free=True)
            else:
                with contextlib.suppress(queue.Empty):
                    records.append(self.inbox.get(timeout=_WAIT_SECONDS))
                self._seconds.idle += self._lap(is_free=not self._requests)
        elif isinstance(trainer, OnlineTrainer) and self._trains_while_busy:
            while self._trains_while_busy and self._budget.is_owed:
                self._trains_while_busy = trainer.update()
                seconds = self._lap()
                self._seconds.training += seconds
                self._budget.borrowed += seconds
        while not self.inbox.empty():
            records.append(self.inbox.get())
        orders = []
        for record in records:
            if isinstance(record, Exception):
                raise record
            orders += record
        return orders

    def _obey(self, orders: list[Order]) -> None:
        trainer = self._trainer
        is_new_version = any(isinstance(order, LoadWeights) for order in orders)
        if trainer and self._claim_training and (is_new_version or not self._requests):
            trainer.end_turn()
            trainer.catch_up()
            self._speculator.use(trainer.eagle)
            self._hand_over_recorded(trainer)
            self._trains_while_busy = False
            if is_new_version:
                self._is_turn_due, self._budget = self._budget.is_starved, TrainingBudget()
        self._requests.take(orders)

    def _work(self) -> list[Answer]:
        """Takes one step. It refuses its episodes after an error that they may cause anywhere.

        If a worker died of that, each of the others would too, and the trainer would wait for more.
        """
        try:
            self._choose_recorded(self._requests.catch_up())
            if self._is_turn_due and self._requests.is_current:
                self._is_turn_due, self._trains_while_busy = False, True
                self._begin_training()
            if self._engine.is_busy:
                return self._step()
            if self._recorded and not self._requests:  # No sync is due, to patch the tables.
                self._begin_training()
            return []
        except (UsageError, jax.errors.JaxRuntimeError) as error:
            is_theirs = isinstance(error, UsageError) or "RESOURCE_EXHAUSTED" in str(error)
            if not (is_theirs and self._requests):
                raise
            self._recorded = []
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

    def _choose_recorded(self, requests: list[Request]) -> None:
        fresh = [request for request in requests if not request.completion]
        if fresh and self._trainer and self._engine.recording:
            rows, taken = self._engine.recording.rows, len(self._recorded)
            self._recorded += choose_recorded(self._trainer.config, fresh, rows, taken)

    def _hand_over_recorded(self, trainer: OnlineTrainer | BackgroundTrainer) -> None:
        ended = [request for request in self._recorded if request not in self._requests]
        self._recorded = [request for request in self._recorded if request in self._requests]
        if sequences := [request.rollout() for request in ended if request.later_states]:
            trainer.observe(sequences)

    def _begin_training(self) -> None:
        assert self._trainer is not None
        assert self._claim_training is not None
        self._hand_over_recorded(self._trainer)
        if self._claim_training(self.policy.version or 0):
            self._trainer.begin_turn(policy_tables(self.policy.params))

    def _lap(self, is_free: bool = False) -> float:
        """Returns the seconds since the last call. `is_free` says that there were no episodes."""
        before, self._mark = self._mark, time.monotonic()
        self._budget.elapsed += self._mark - before
        self._budget.free += (self._mark - before) * is_free
        return self._mark - before


def _answered(record: list[Order] | Exception) -> list[int]:
    orders = record if isinstance(record, list) else []
    return [order.ticket for order in orders if isinstance(order, Continue | Cancel)]


def choose_recorded(
    online: OnlineConfig, requests: list[Request], rows: int, taken: int
) -> list[Request]:
    """Marks as many requests as the drafter's buffer has room for, evenly spread."""
    each = max(len(request.prompt) + min(request.remaining, WINDOW) for request in requests)
    count = min(min(max(online.buffer_tokens // each, 1), rows) - taken, len(requests))
    chosen = [requests[index * len(requests) // count] for index in range(count)]
    for request in chosen:
        request.recorded = min(request.remaining, WINDOW)
        request.records_cached = False
    return chosen


def recording_for(online: OnlineConfig, max_new_tokens: int) -> Recording:
    """Says which hidden states to record, for the whole run: a change would compile anew."""
    longest = min(max_new_tokens, WINDOW, online.policy.max_position_embeddings)
    rows = max(online.buffer_tokens // longest, 1)
    return Recording(online.drafter.training_taps(online.policy), rows)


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
