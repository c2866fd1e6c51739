"""`VllmBackend`, which samples a run's turns on vLLM servers, over HTTP.

A `PinnedFleet` keeps the servers on the trainer's version, and each turn streams from one of them.
But a server may restart, or be updated by somebody else, at any moment. So a token counts only
once a look at its server, begun after the token came, has found the run's weights still there.
When a server is lost, its turns go on elsewhere from their last token that counts.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import math
import pathlib
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xxhash

from jdelta import notices
from jdelta.engine.request import FinishReason, StopStrings, end_of_turn
from jdelta.errors import UsageError
from jdelta.fleet.client import Chunk, DownError, Logprobs, Sampling, ServerError, open_session
from jdelta.fleet.fleet import PinnedFleet
from jdelta.fleet.server import Server
from jdelta.models import sampling
from jdelta.models.config import ModelConfig
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl.rollout.backend import LiveWeights, RolloutConfig, TimeSpent, Turn, TurnRequest

LOOK_SECONDS = 1.0  # Between looks at a server. The end of a turn brings the next one forward.
_STALL_TIMEOUTS = 10  # A server that answers, and samples nothing for this many, has hung.
_ATTEMPTS = 3  # Refusals in a row, after which a server is taken at its word.


@dataclasses.dataclass(eq=False)
class _PartialTurn:
    """A turn's tokens so far, which may have come from several servers."""

    request: TurnRequest
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    versions: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    verified: int = 0  # How many of the tokens count.
    routes: bytes = b""  # As `Turn.routes`.

    @property
    def remaining(self) -> int:
        request = self.request
        return request.limit - len(request.prompt) - len(request.completion) - len(self.token_ids)

    def cut(self, length: int, finish_reason: FinishReason | None = None) -> None:
        del self.token_ids[length:], self.logprobs[length:], self.versions[length:]
        self.verified, self.finish_reason = min(self.verified, length), finish_reason
        self.routes = b""


@dataclasses.dataclass(eq=False)
class _HttpRequest:
    """One HTTP request, for the rest of a turn."""

    turn: _PartialTurn
    version: int  # Its server's when it was sent, as are the lapses.
    lapses: int | None
    verdict: asyncio.Future[LiveWeights | None]  # Its last look's. None if the server was lost.
    has_ended: bool = False
    last: Chunk | None = None
    error: Exception | None = None


class _ServerState:
    """One server, with the episodes and the requests that the backend has given it."""

    def __init__(self, server: Server) -> None:
        self.server, self.url = server, server.report.url
        self.episodes = 0
        self.streams: set[_HttpRequest] = set()
        self.wants_look = asyncio.Event()
        self.joined: int | None = None  # The server's lapses, when it last passed `_join`.
        self.join_errors: list[str] = []  # Since then.
        self.gives_routes = False
        self.is_late = False  # Whether it has kept requests waiting that others could take.
        self.seconds = TimeSpent()
        self.sampled_at = self.kept_up_at = self._lapped_at = time.monotonic()

    @property
    def is_up(self) -> bool:
        report = self.server.report
        return not (report.error or self.join_errors or report.state in ("paused", "asleep"))

    @property
    def refusal(self) -> str | None:
        """Why the server cannot work, once it has said so several times."""
        if self.server.refusals >= _ATTEMPTS:
            return self.server.report.error
        return self.join_errors[-1] if len(self.join_errors) >= _ATTEMPTS else None

    @property
    def version(self) -> float:
        """The version with which it can sample now, or minus infinity."""
        held, has_joined = self.server.confirmed, self.joined == self.server.lapses
        return held.version if held and has_joined and self.is_up else -math.inf

    def lap(self) -> None:
        """Counts the time since the last call as busy or idle. Call it before `streams` changes."""
        before, self._lapped_at = self._lapped_at, time.monotonic()
        if self.streams:
            self.seconds.busy += self._lapped_at - before
        else:
            self.seconds.idle += self._lapped_at - before
            self.sampled_at = self._lapped_at


def _own_form(routes: np.ndarray, positions: int, config: ModelConfig) -> np.ndarray:
    """Returns a server's first routes in jdelta's form. It may have listed dense layers too."""
    blank = config.blank_routes(positions)
    if routes.ndim == 3 and routes.shape[1] == config.num_layers:
        routes = routes[:positions, [kind.experts is not None for kind in config.kinds]]
    routes = routes[:positions]
    if (
        routes.shape != blank.shape
        or not 0 <= routes.min() <= routes.max() < config.routed_layers[0].count
    ):
        raise ServerError("the experts that it says it chose are not those of the run's model")
    return routes.astype(blank.dtype)


class VllmBackend:
    """A `RolloutBackend` of vLLM servers, which it keeps on the run's stream of weights.

    Args:
        servers: Their URLs. A key for them is taken from `VLLM_API_KEY`.
        stream_url: The run's stream, which they must be able to read.
        config: How to sample.
        checkpoint: The model. Only the event loop may use its tokenizer.
        adapter_dir: For a LoRA run, a folder that the servers see at the same path.
        on_join: Is given a description of each server when it is ready, and after a restart.
    """

    def __init__(
        self,
        servers: Sequence[str],
        stream_url: str,
        config: RolloutConfig,
        checkpoint: HFCheckpoint,
        adapter_dir: pathlib.Path | None,
        on_join: Callable[[str], None],
    ) -> None:
        self._fleet = PinnedFleet(stream_url, servers, adapter_dir, config.store_timeout)
        self._replicas = list(map(_ServerState, self._fleet.servers))
        self._config, self._checkpoint, self._on_join = config, checkpoint, on_join
        self._sampling = Sampling(
            self._fleet.adapter_name,
            config.temperature,
            config.top_k or 0,
            config.top_p,
            config.min_p or 0.0,
            config.repetition_penalty,
            stop_token_ids=tuple(sorted(checkpoint.eos_ids)),
            stream_interval=8 if config.stop else 64,  # A stop string is seen up to a chunk late.
        )
        self._sampling.check(needs_logprobs=config.vllm_importance_sampling_correction)
        self._stop = StopStrings(config.stop, checkpoint.tokenizer.decode) if config.stop else None
        self._version = -1
        self._homes: dict[int, dict[int, _ServerState]] = {}  # By group, and then by episode.
        self._episodes: dict[int, tuple[int, asyncio.Task[Turn]]] = {}  # Its group and last turn.
        self._news = asyncio.Event()  # Set, and replaced, when a waiting turn should look again.
        self._error: Exception | None = None
        self._warnings = notices.Once()

    async def serve(self) -> None:
        """Keeps the servers current and watches them, until it is cancelled."""
        loop = asyncio.get_running_loop()
        self._session = open_session()
        wake = {replica.url: replica.wants_look.set for replica in self._replicas}
        follow = functools.partial(
            self._fleet.follow, lambda report: loop.call_soon_threadsafe(wake[report.url])
        )
        try:
            async with asyncio.TaskGroup() as group:
                for work in (self._fleet.in_thread(follow), *map(self._watch, self._replicas)):
                    group.create_task(work)
                await self._supervise()
        except ExceptionGroup as errors:
            self._error = errors.exceptions[0]
        finally:
            self._announce()
            for stream in (x for replica in self._replicas for x in replica.streams):
                if not stream.verdict.done():
                    stream.verdict.set_result(None)
            self._error = self._error or UsageError("the run has let go of its vLLM servers")
            self._fleet.shut_down()
            await self._session.close()

    def load_weights(self, version: int) -> None:
        """Moves the servers to a version, and has later requests wait for it."""
        self._version = version
        self._fleet.pin(version)

    async def generate(self, request: TurnRequest) -> Turn:
        """Samples one turn, on as many servers as it takes."""
        task = asyncio.create_task(self._sample(_PartialTurn(request), self._version))
        self._episodes[request.episode] = (request.group, task)
        return await task

    def release(self, episode: int) -> None:
        """Forgets an episode, and cancels its turn, which makes the server abort the request."""
        if episode in self._episodes:
            group, task = self._episodes.pop(episode)
            task.cancel()
            self._leave_home(group, episode)

    async def _sample(self, turn: _PartialTurn, version: int) -> Turn:
        refusals: collections.Counter[_ServerState] = collections.Counter()
        outages: collections.Counter[_ServerState] = collections.Counter()  # These end no run.
        while True:
            version = max([version, *turn.versions[-1:]])
            if self._error:
                raise self._error
            replica = self._route(turn.request, refusals + outages)
            if replica is None or (held := replica.version) < version:
                await self._news.wait()
                continue
            try:
                weights = await self._stream(replica, turn, int(held))
            except DownError as error:  # It is full, or only this connection broke.
                outages[replica] += 1
                self._warnings.warn(f"{replica.url}: {error}; trying again", (replica, DownError))
                await asyncio.sleep(LOOK_SECONDS)
            except ServerError as error:
                refusals[replica] += 1
                rounds = min(refusals[other] for other in self._usable() or [replica])
                if rounds >= _ATTEMPTS:
                    raise UsageError(f"all servers refuse a turn; {replica.url}: {error}") from None
                self._warnings.warn(f"{replica.url} refused a turn: {error}", replica)
                await asyncio.sleep(LOOK_SECONDS if rounds == refusals[replica] else 0)
            else:
                if weights and turn.finish_reason:
                    seconds, replica.seconds = replica.seconds, TimeSpent()
                    name = replica.url.partition("://")[2].replace("/", "-")
                    sampled = (turn.token_ids, turn.logprobs, turn.versions, turn.finish_reason)
                    return Turn(
                        *sampled,
                        len(turn.token_ids),
                        name,
                        weights,
                        seconds=seconds,
                        routes=turn.routes,
                    )

    def _route(
        self, request: TurnRequest, failures: Mapping[_ServerState, int]
    ) -> _ServerState | None:
        """Chooses the server that has the episode's prefix, or its group's, or the least load."""
        homes = self._homes.get(request.group, {})
        home = homes.get(request.episode)
        if home and home.is_up and not (home.is_late or failures):  # Thousands may be asking.
            return home
        usable = self._usable()  # Even those that are updating, or the first done would get all.
        fewest = min((failures[replica] for replica in usable), default=0)
        usable = [replica for replica in usable if failures[replica] == fewest]
        if not usable:
            return None
        known = (replica for replica in (home, *homes.values()) if replica in usable)
        chosen = next(known, None) or min(usable, key=lambda replica: replica.episodes)
        self._leave_home(request.group, request.episode)
        self._homes.setdefault(request.group, {})[request.episode] = chosen
        chosen.episodes += 1
        return chosen

    def _usable(self) -> list[_ServerState]:
        up = [replica for replica in self._replicas if replica.is_up]
        return [replica for replica in up if not replica.is_late] or up

    def _leave_home(self, group: int, episode: int) -> None:
        if episode in self._homes.get(group, ()):
            self._homes[group].pop(episode).episodes -= 1
            if not self._homes[group]:
                del self._homes[group]

    async def _stream(
        self, replica: _ServerState, turn: _PartialTurn, held: int
    ) -> LiveWeights | None:
        """Has a server go on with a turn. Returns its weights, or None if it was lost meanwhile."""
        start = len(turn.token_ids)
        stream = _HttpRequest(
            turn, held, replica.joined, asyncio.get_running_loop().create_future()
        )
        reading = asyncio.create_task(self._read(replica, stream))
        replica.lap()
        replica.streams.add(stream)
        try:
            weights = await stream.verdict
        finally:
            reading.cancel()
            replica.lap()
            replica.streams.remove(stream)
        if weights is None:
            turn.cut(turn.verified)
            return None
        turn.verified = len(turn.token_ids)
        if stream.error and not turn.finish_reason:
            raise stream.error
        if len(turn.token_ids) == start:
            raise ServerError("it ended the request before its first token")
        # vLLM labels tokens only at a request's end, and never with an adapter's version.
        spans = stream.last.weight_versions if stream.last and not self._sampling.model else None
        labels = {str(version): version for version in range(held, self._version + 1)}
        for span in spans or ():
            if span.version not in labels:
                turn.cut(start)
                raise ServerError(f"it sampled with {span.version!r:.40}, not version {held}")
            for index in range(len(turn.versions))[start:][span.start : span.end]:
                turn.versions[index] = min(labels[span.version], weights.version)
        return weights

    async def _read(self, replica: _ServerState, stream: _HttpRequest) -> None:
        turn, request = stream.turn, stream.turn.request
        prompt = [*request.prompt, *request.completion, *turn.token_ids]
        key = sampling.sequence_key(self._config.seed, request.group, request.sample)
        seed = xxhash.xxh3_64_intdigest(key.tobytes(), len(prompt)) >> 1  # Anew for each turn.
        body = self._sampling.request(prompt, turn.remaining, seed)
        chunks = replica.server.client.complete(self._session, body, replica.gives_routes)
        try:
            async with contextlib.aclosing(chunks):
                async for stream.last in chunks:
                    self._take(turn, stream.last, stream.version)
                    replica.sampled_at = time.monotonic()
                    if turn.finish_reason:
                        break
        except Exception as error:  # The next look tells a server that refuses from one that died.
            stream.error = error
        stream.has_ended = True
        replica.wants_look.set()

    def _take(self, turn: _PartialTurn, chunk: Chunk, held: int) -> None:
        """Adds a chunk's tokens to a turn, up to the first that ends it."""
        tokens, before = chunk.token_ids, len(turn.token_ids)
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._checkpoint.config.vocab_size:
            raise ServerError(f"it sampled a token that {self._checkpoint.name} does not have")
        turn.token_ids += tokens
        turn.logprobs += (chunk.logprobs or Logprobs([math.nan] * len(tokens))).token_logprobs
        turn.versions += [held] * len(tokens)
        # vLLM's own `stop` would need it to have the run's tokenizer, and skips special tokens.
        end = end_of_turn(turn.token_ids, 0, before, self._checkpoint.eos_ids, self._stop)
        if end:
            turn.cut(end, "stop")
        elif not turn.remaining:
            turn.finish_reason = "length"
        if turn.finish_reason and (routes := chunk.routes()) is not None:
            positions = (
                len(turn.request.prompt) + len(turn.request.completion) + len(turn.token_ids) - 1
            )
            turn.routes = _own_form(routes, positions, self._checkpoint.config).tobytes()

    async def _watch(self, replica: _ServerState) -> None:
        server, announced = replica.server, None
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(replica.wants_look.wait(), LOOK_SECONDS)
            replica.wants_look.clear()
            if replica.streams:
                await self._verify(replica)
            elif server.confirmed and replica.joined != server.lapses:
                await self._join(replica)
            if announced != (replica.version, replica.is_up):
                announced = (replica.version, replica.is_up)
                self._announce()

    async def _verify(self, replica: _ServerState) -> None:
        """Looks at a server, and lets the tokens that it had sent by then count, or drops them."""
        server, timeout = replica.server, self._config.worker_timeout
        seen = [(x, len(x.turn.token_ids), x.has_ended) for x in replica.streams]
        held = await self._fleet.in_thread(lambda: server.look(timeout))
        if replica.streams and time.monotonic() - replica.sampled_at > _STALL_TIMEOUTS * timeout:
            server.fail(DownError(f"it has sampled nothing for {_STALL_TIMEOUTS * timeout:g} s"))
        weights = held and LiveWeights(held.version, held.digest, server.report.paused)
        for stream, count, has_ended in seen:
            if stream.verdict.done():
                continue
            if held is None or stream.lapses != server.lapses:
                stream.verdict.set_result(None)
            elif has_ended:
                stream.verdict.set_result(weights)
            else:  # The newest may be the turn's last, which only a verdict may pass.
                stream.turn.verified = max(stream.turn.verified, count - 1)

    async def _join(self, replica: _ServerState) -> None:
        """Admits a server that has the weights, once it has sampled with the right settings."""
        client, lapses = replica.server.client, replica.server.lapses
        wants_routes = self._config.routing_replay and self._checkpoint.config.routed_layers
        try:
            model = await self._fleet.in_thread(client.model)
            async with asyncio.timeout(_STALL_TIMEOUTS * self._config.worker_timeout):
                await client.check_logprobs(self._session, self._sampling)
                if wants_routes:
                    replica.gives_routes = await client.gives_routes(
                        self._session, self._sampling.model
                    )
        except (DownError, TimeoutError):  # If this lasts, it counts as late.
            return
        except ServerError as error:
            replica.join_errors = [*replica.join_errors[-_ATTEMPTS:], str(error)]
            self._warnings.warn(f"{replica.url}: {error}")
            return
        if wants_routes and not replica.gives_routes:
            self._warnings.warn(
                f"{replica.url} does not say which experts it chose, so the trainer chooses its "
                "own; start it with --enable-return-routed-experts --enable-scale-out"
            )
        base = self._checkpoint.name
        if self._sampling.model and pathlib.Path(model).name != pathlib.Path(base).name:
            self._warnings.warn(
                f"{replica.url} serves {model}, and the run adapts {base}; "
                "vLLM gives no way to check that they have the same weights"
            )
        replica.joined, replica.join_errors = lapses, []
        self._on_join(f"{replica.url}, where vLLM serves {model}")

    async def _supervise(self) -> None:
        """Passes over servers that lag, says when none is ready, and raises if they cannot work."""
        wait, replicas = notices.Wait(), self._replicas
        while True:
            for replica in replicas:
                if replica.refusal and (replica.joined is None or all(x.refusal for x in replicas)):
                    raise UsageError(f"{replica.url} cannot sample for the run: {replica.refusal}")
            ready = [x for x in replicas if x.version >= self._version]
            for replica in replicas:
                if replica in ready or not ready:
                    replica.kept_up_at = time.monotonic()
                has_lagged = time.monotonic() - replica.kept_up_at > self._config.worker_timeout
                replica.is_late = replica not in ready and (replica.is_late or has_lagged)
            if ready or self._version < 0:
                wait = notices.Wait()
            states = notices.listing([f"{x.url} is {x.server.report.state}" for x in replicas])
            wait.mention(f"no vLLM server is ready; waiting for one: {states}", is_usual=True)
            self._announce()
            await asyncio.sleep(LOOK_SECONDS)

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
