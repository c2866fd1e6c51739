"""A worker's episodes: it carries out orders on an engine, and changes weights between steps."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Request, SamplingParams
from jdelta.models import sampling
from jdelta.rl.workers.board import Run
from jdelta.rl.workers.orders import Begin, End, GoOn, Order, Sample, Use
from jdelta.sync.report import SyncReport


class _Coming(NamedTuple):
    """A version that is being prefetched."""

    version: int
    staged: Future


class Tickets:
    """The requests that a worker holds, by ticket.

    Attributes:
        synced: The report of the latest sync.
    """

    def __init__(self, run: Run, policy: Policy, engine: Engine) -> None:
        self.synced: SyncReport | None = None
        how = sampling.settings(run.temperature, run.top_k, run.top_p, policy.config.vocab_size)
        self._rules = SamplingParams(how, frozenset(run.eos_token_ids))
        self._seed = run.seed
        self._policy = policy
        self._engine = engine
        self._requests: dict[int, Request] = {}
        self._tickets: dict[Request, int] = {}
        self._new: dict[Request, int] = {}  # Not yet in the engine, with the versions they need.
        self._wanted = -1  # The latest version to have been ordered,
        self._version = -1  # and the one that the policy has.
        self._coming: _Coming | None = None

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request: Request) -> bool:
        return request in self._tickets

    def take(self, orders: Iterable[Order]) -> None:
        for order in orders:
            match order:
                case Use(version):
                    self._wanted = version
                case Begin():
                    self._begin(order)
                case GoOn(ticket, tokens) if ticket in self._requests:
                    self._requests[ticket].give(tokens)
                    self._engine.resume(self._requests[ticket])
                case End(ticket) if ticket in self._requests:
                    self._forget(self._requests[ticket])

    def catch_up(self) -> list[Request]:
        """Takes a newer version, and returns the requests that have now entered the engine.

        While there is work, it takes one only once that is staged, so the pause is the patch alone.
        """
        if self._version < self._wanted:
            if not (self._engine.is_busy and self._coming):
                self._sync(self._wanted)
            elif self._coming.staged.done():
                self._sync(self._coming.version)
        entering = [request for request, version in self._new.items() if version <= self._version]
        for request in entering:
            del self._new[request]
        self._engine.add(entering)
        return entering

    def step(self) -> dict[int, Sample]:
        """The turns that have ended, by ticket."""
        found = {}
        for request in self._engine.step():
            found[self._tickets[request]] = _last_turn(request)
            if not request.has_turns:
                self._forget(request)
        return found

    def drop_all(self) -> list[int]:
        """Forgets every request, and returns their tickets."""
        dropped = list(self._requests)
        self._requests, self._tickets, self._new = {}, {}, {}
        self._engine.clear()
        return dropped

    def _begin(self, order: Begin) -> None:
        for start in order.starts:
            key = sampling.sequence_key(self._seed, start.request, start.sample)
            request = Request(
                order.prompt, key, start.limit, self._rules, has_turns=order.has_turns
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
        self.synced = self._policy.sync(version, timeout=0)
        self._version = version
        following = max(self._wanted, version + 1)
        self._coming = _Coming(following, self._policy.subscriber.prefetch(following))


def _last_turn(request: Request) -> Sample:
    assert request.finish_reason is not None
    return Sample(
        token_ids=request.completion[-len(request.logprobs) :],
        logprobs=request.logprobs,
        versions=[version or 0 for version in request.versions],  # Some weights have no stream.
        finish_reason=request.finish_reason,
        steps=request.steps,
    )
