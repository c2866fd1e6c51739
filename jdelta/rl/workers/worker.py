"""The worker: samples what the trainer orders, and trains the drafter in between."""

import contextlib
import itertools
import json
import pathlib
import queue
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence

import jax

from jdelta.drafter.eagle import WINDOW, EagleConfig
from jdelta.drafter.online import (
    BackgroundTrainer,
    OnlineConfig,
    OnlineTrainer,
    policy_tables,
)
from jdelta.engine.engine import Engine, usual_batch
from jdelta.engine.kv_cache import check_cache_gb
from jdelta.engine.platform import confine_gpus, describe_devices
from jdelta.engine.policy import AdaptedPolicy, Policy
from jdelta.engine.request import Recording, Request
from jdelta.engine.speculation import Speculator
from jdelta.errors import FormatError, StoreError, UsageError
from jdelta.models import sharding
from jdelta.models.attention import paged_kernel_obstacle
from jdelta.models.huggingface import HFCheckpoint
from jdelta.notices import logger
from jdelta.rl.workers.board import BEAT_SECONDS, ORDERS, PROTOCOL, RESULTS, Board, Run
from jdelta.rl.workers.line import Line
from jdelta.rl.workers.orders import Order, Refusal, Result, Seconds, Use
from jdelta.rl.workers.tickets import Tickets

_FAILURES = 3  # In a row, with nothing sampled between them.
_WAIT_SECONDS = 0.05


def new_name(label: str) -> str:
    """Unique, so that a worker is never taken for one that died."""
    return f"{re.sub('[^A-Za-z0-9]', '-', label)}.{secrets.token_hex(4)}"


def serve(
    url: str,
    name: str,
    mesh: tuple[int, int] | None = None,
    max_batch: int | None = None,
    cache_gb: float | None = None,
) -> None:
    """Waits for a run, and works until it ends. A trainer that restarts is followed.

    It takes over this process's JAX, which it keeps to the devices of its first run's mesh.
    """
    check_cache_gb(cache_gb)
    failures = 0
    while True:
        worker = None
        try:
            run = _await_run(Board(url), url)
            board = Board(url, run.store_timeout)
            board.session = run.session
            _keep_to(mesh or run.mesh)
            with joined(board, run, name, mesh or run.mesh, max_batch, cache_gb) as worker:
                if worker.work():
                    return
        except (StoreError, FormatError) as error:
            failures = 1 if worker and worker.has_sampled else failures + 1
            if failures == _FAILURES:
                raise
            logger.warning("%s; joining again", error)
        name = new_name(name.rpartition(".")[0])


@contextlib.contextmanager
def joined(
    board: Board,
    run: Run,
    name: str,
    mesh: tuple[int, int],
    max_batch: int | None = None,
    cache_gb: float | None = None,
) -> Iterator["Worker"]:
    """Makes a worker for the board's session, whose weights come only from the run's streams."""
    with tempfile.TemporaryDirectory() as model:
        pathlib.Path(model, "config.json").write_text(json.dumps(run.hf_config))
        policy = _policy(HFCheckpoint(model, lazy=True), board, run, mesh)
        description = _describe_devices(policy)
        logger.info("worker on %s", description)
        board.write_devices(name, description)
        yield Worker(board, run, name, policy, max_batch, cache_gb)


def _policy(checkpoint: HFCheckpoint, board: Board, run: Run, mesh: tuple[int, int]) -> Policy:
    def following(url: str) -> Policy:
        return Policy(checkpoint, run.dtype, mesh, url, run.store_timeout)

    if run.adapter is None:
        return following(board.stream_url)
    base = following(board.base_url)
    base.sync(run.base_version, timeout=0)
    return AdaptedPolicy(base, run.adapter, None, board.stream_url, run.store_timeout)


def _describe_devices(policy: Policy) -> str:
    obstacle = paged_kernel_obstacle(policy.mesh.devices.flat[0], policy.config, policy.dtype)
    return describe_devices(policy.mesh, obstacle)


def _keep_to(mesh: tuple[int, int]) -> None:
    confine_gpus(mesh[0] * mesh[1], last=True)
    # The drafter and its training go where they are not told otherwise.
    jax.config.update("jax_default_device", sharding.make_mesh(*mesh, last=True).devices.flat[0])


def _await_run(board: Board, url: str) -> Run:
    polls = 0
    while not (run := board.read_run()) or run.ended or run.protocol != PROTOCOL:
        if (polls := polls + 1) == 2:
            kind = "run" if not run or run.ended else "run of this release of jdelta"
            logger.warning("no %s is going on in %s; waiting for one", kind, url)
        time.sleep(BEAT_SECONDS)
    return run


class Worker:
    """Serves one session."""

    def __init__(
        self,
        board: Board,
        run: Run,
        name: str,
        policy: Policy,
        max_batch: int | None = None,
        cache_gb: float | None = None,
    ) -> None:
        self.has_sampled = False
        self._board = board
        self._run = run
        self._name = name
        self._policy = policy
        self._tutor: OnlineTrainer | BackgroundTrainer | None = None
        if run.drafter == "eagle":
            subject = OnlineConfig(
                url=board.drafter_url,
                store_timeout=run.store_timeout,
                drafter=EagleConfig.from_hf(run.drafter_config),
                policy=policy.config,
                dtype=policy.dtype,
            )
            # An accelerator has no idle priority, and a second process would cost it memory.
            can_yield = run.train_drafter and jax.default_backend() == "cpu"
            self._tutor = BackgroundTrainer(subject) if can_yield else OnlineTrainer(subject)
            self._speculation = Speculator(policy, self._tutor.eagle)
        else:
            self._speculation = Speculator(policy, run.drafter)
        max_batch = max_batch or usual_batch(policy.mesh)
        self._engine = Engine(policy, self._speculation, max_batch, cache_gb)
        if self._tutor and run.train_drafter:
            self._engine.recording = _recording(self._tutor.subject, run.max_new_tokens)
        self._tickets = Tickets(run, policy, self._engine)
        self._recorded: list[Request] = []  # Until the tutor gets them.
        self._inbox: queue.SimpleQueue[list[Order] | Exception] = queue.SimpleQueue()
        self._seconds = Seconds()
        self._mark = time.monotonic()
        self._over = threading.Event()
        self._ended = False

    def work(self) -> bool:
        """Returns whether the run ended, rather than being replaced."""
        line = Line(
            self._board, self._name, sends=RESULTS, receives=ORDERS, deliver=self._inbox.put
        )
        line.listen(True)
        with contextlib.closing(line), self._beating():
            while not self._over.is_set():
                if orders := self._await_orders():
                    self._obey(orders)
                with self._refusing(line):
                    self._choose_recorded(self._tickets.catch_up())
                    if self._engine.is_busy:
                        self._step(line)
                    elif self._recorded and not self._tickets:  # No sync is due, to take tables.
                        self._begin_teaching()
        return self._ended

    def stop(self) -> None:
        self._over.set()

    @contextlib.contextmanager
    def _refusing(self, line: Line) -> Iterator[None]:
        """Hands its episodes back after an error that they may cause in any worker.

        If it died, each of the others would too, and the trainer would wait for more.
        """
        try:
            yield
        except (UsageError, jax.errors.JaxRuntimeError) as error:
            is_theirs = isinstance(error, UsageError) or "RESOURCE_EXHAUSTED" in str(error)
            if not (is_theirs and self._tickets):
                raise
            logger.warning("%s; its episodes go back to the trainer", error)
            self._recorded = []
            line.send([Refusal(ticket, f"{error!s:.1000}") for ticket in self._tickets.drop_all()])

    def _await_orders(self) -> list[Order]:
        """All that have come. With nothing to sample, it first trains or waits a little."""
        records = []
        self._seconds.busy += self._lap()
        if self._inbox.empty() and not self._engine.is_busy:
            if self._tutor and not self._tickets and self._tutor.update():
                self._seconds.training += self._lap()
            else:
                with contextlib.suppress(queue.Empty):
                    records.append(self._inbox.get(timeout=_WAIT_SECONDS))
                self._seconds.idle += self._lap()
        while not self._inbox.empty():
            records.append(self._inbox.get())
        orders = []
        for record in records:
            if isinstance(record, Exception):
                raise record
            orders += record
        return orders

    def _obey(self, orders: list[Order]) -> None:
        tutor = self._tutor
        is_new_version = any(isinstance(order, Use) for order in orders)
        if tutor and self._run.train_drafter and (is_new_version or not self._tickets):
            tutor.end_turn()
            tutor.catch_up()
            self._speculation.use(tutor.eagle)
            self._hand_over_recorded(tutor)
        self._tickets.take(orders)

    def _step(self, line: Line) -> None:
        results = []
        for ticket, sample in self._tickets.step().items():
            self._seconds.busy += self._lap()
            result = Result(
                ticket=ticket,
                sample=sample,
                worker=self._name,
                sync=self._tickets.synced,
                drafter_version=self._tutor.version if self._tutor else None,
                seconds=self._seconds,
            )
            results.append(result)
            self._seconds = Seconds()
        if results:
            line.send(results)
            self.has_sampled = True

    def _choose_recorded(self, requests: list[Request]) -> None:
        fresh = [request for request in requests if not request.completion]
        if fresh and self._tutor and (how := self._engine.recording):
            _choose_recorded(self._tutor.subject, fresh, how.rows, len(self._recorded))
            self._recorded += [request for request in fresh if request.recorded]

    def _hand_over_recorded(self, tutor: OnlineTrainer | BackgroundTrainer) -> None:
        ended = [request for request in self._recorded if request not in self._tickets]
        self._recorded = [request for request in self._recorded if request in self._tickets]
        if rollouts := [request.rollout() for request in ended if request.later_states]:
            tutor.observe(rollouts)

    def _begin_teaching(self) -> None:
        assert self._tutor is not None
        self._hand_over_recorded(self._tutor)
        if self._board.claim_turn(self._name, self._policy.version or 0):
            self._tutor.begin_turn(policy_tables(self._policy.params))

    def _lap(self) -> float:
        before, self._mark = self._mark, time.monotonic()
        return self._mark - before

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        thread = threading.Thread(target=self._beat, name="jdelta-beat")
        thread.start()
        try:
            yield
        finally:
            self._over.set()
            self._engine.clear()  # The next session's worker needs the pool's memory.
            thread.join()
            if self._tutor:
                self._tutor.close()
            with contextlib.suppress(StoreError):
                self._board.forget(self._name)

    def _beat(self) -> None:
        reported = 0
        for count in itertools.count():
            try:
                run = self._board.read_run()
                if run != self._run:
                    self._ended = bool(run and run.ended)
                    self._over.set()
                    return
                self._board.beat(self._name, count)
                if (pulse := self._policy.pulse) != reported:
                    self._board.write_pulse(self._name, pulse)
                    reported = pulse
            except (StoreError, FormatError) as error:
                logger.warning("%s", error)
            if self._over.wait(BEAT_SECONDS):
                return


def _recording(subject: OnlineConfig, max_new_tokens: int) -> Recording:
    """One for the whole run, since another would be another program."""
    most = subject.buffer_tokens // min(
        max_new_tokens, WINDOW, subject.policy.max_position_embeddings
    )
    return Recording(subject.drafter.training_taps(subject.policy), rows=max(most, 1))


def _choose_recorded(
    subject: OnlineConfig, requests: Sequence[Request], rows: int, taken: int
) -> None:
    """Marks as many requests as the buffer has room for, evenly spread. No others' are read.

    Args:
        rows: The most that may be marked at once.
        taken: How many are already.
    """
    each = max(len(request.prompt) + min(request.remaining, WINDOW) for request in requests)
    most = min(max(subject.buffer_tokens // each, 1), rows)
    count = min(most - taken, len(requests))
    for index in range(count):
        request = requests[index * len(requests) // count]
        request.recorded = min(request.remaining, WINDOW)
