"""The worker: samples what the trainer orders, and trains the drafter in between."""

import contextlib
import itertools
import json
import pathlib
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator

import jax

from jdelta.drafter.design import Design
from jdelta.errors import FormatError, StoreError
from jdelta.models import layout, sampling
from jdelta.models.checkpoint import Checkpoint
from jdelta.notices import logger
from jdelta.rl.rollout import cache, requests
from jdelta.rl.rollout.engine import Engine, usual_batch
from jdelta.rl.rollout.policy import AdaptedPolicy, Policy
from jdelta.rl.rollout.requests import Request, Rules
from jdelta.rl.rollout.speculation import Speculation
from jdelta.rl.workers import gpus
from jdelta.rl.workers.board import BEAT_SECONDS, Board, Order, Result, Run, Sample, Seconds
from jdelta.rl.workers.idle import IdleTutor
from jdelta.rl.workers.tutor import Subject, Tutor, choose_recorded, recording, tables

_FAILURES = 3  # In a row, with no order filled between them.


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
    cache.check_size(cache_gb)
    failures = 0
    while True:
        worker = None
        try:
            run = _await_run(Board(url), url)
            board = Board(url, run.store_timeout)
            board.session = run.session
            _keep_to(mesh or run.mesh)
            with tempfile.TemporaryDirectory() as model:
                pathlib.Path(model, "config.json").write_text(json.dumps(run.hf_config))
                policy = _policy(Checkpoint(model, lazy=True), board, run, mesh or run.mesh)
                worker = Worker(board, run, name, policy, max_batch, cache_gb)
                if worker.work():
                    return
        except (StoreError, FormatError) as error:
            failures = 1 if worker and worker.orders else failures + 1
            if failures == _FAILURES:
                raise
            logger.warning("%s; joining again", error)
        name = new_name(name.rpartition(".")[0])


def _policy(checkpoint: Checkpoint, board: Board, run: Run, mesh: tuple[int, int]) -> Policy:
    def following(url: str) -> Policy:
        return Policy(checkpoint, run.dtype, mesh, url, run.store_timeout)

    if run.adapter is None:
        return following(board.stream_url)
    base = following(board.base_url)
    base.sync(run.base_version, timeout=0)
    return AdaptedPolicy(base, run.adapter, None, board.stream_url, run.store_timeout)


def _keep_to(mesh: tuple[int, int]) -> None:
    gpus.confine(mesh[0] * mesh[1], last=True)
    # The drafter and its training go where they are not told otherwise.
    jax.config.update("jax_default_device", layout.make_mesh(*mesh, last=True).devices.flat[0])


def _await_run(board: Board, url: str) -> Run:
    polls = 0
    while not (run := board.read_run()) or run.ended:
        if (polls := polls + 1) == 2:
            logger.warning("no run is going on in %s; waiting for one", url)
        time.sleep(BEAT_SECONDS)
    return run


def _sample(request: Request) -> Sample:
    assert request.finish_reason is not None
    return Sample(request.completion, request.logprobs, request.finish_reason, request.steps)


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
        self.orders = 0
        self._board, self._run, self._name, self._policy = board, run, name, policy
        self._tutor: Tutor | IdleTutor | None = None
        if run.drafter == "eagle":
            subject = Subject(
                url=board.drafter_url,
                store_timeout=run.store_timeout,
                drafter=Design.from_hf(run.drafter_config),
                policy=policy.config,
                dtype=policy.dtype,
            )
            # An accelerator has no idle priority, and a second process would cost it memory.
            can_yield = run.train_drafter and jax.default_backend() == "cpu"
            self._tutor = IdleTutor(subject) if can_yield else Tutor(subject)
            self._speculation = Speculation(policy, self._tutor.eagle)
        else:
            self._speculation = Speculation(policy, run.drafter)
        max_batch = max_batch or usual_batch(policy.mesh)
        self._engine = Engine(policy, self._speculation, max_batch, cache_gb)
        if self._tutor and run.train_drafter:
            self._engine.recording = recording(self._tutor.subject, run.max_new_tokens)
        self._seconds, self._mark = Seconds(), time.monotonic()
        self._over, self._ended = threading.Event(), False

    def work(self) -> bool:
        """Returns whether the run ended, rather than being replaced."""
        delay = 0.005
        with self._beating():
            while not self._over.is_set():
                if order := self._board.take(self._name, Order):
                    self._fill(order)
                    delay = 0.005
                elif self._tutor and self._tutor.update():
                    self._seconds.training += self._lap()
                else:
                    time.sleep(delay := min(1.2 * delay, 0.05))
                    self._seconds.idle += self._lap()
        return self._ended

    def _fill(self, order: Order) -> None:
        run, tutor = self._run, self._tutor
        if tutor and run.train_drafter:
            tutor.end_turn()
            tutor.catch_up()
            self._speculation.use(tutor.eagle)
        report = self._policy.sync(order.version, timeout=0)
        self._policy.subscriber.prefetch(order.version + 1)
        wanted = self._requests(order)
        if tutor and run.train_drafter:
            choose_recorded(tutor.subject, wanted)
        self._engine.run(wanted)
        samples = map(_sample, wanted)
        size = order.n or run.n
        groups = {request: list(itertools.islice(samples, size)) for request in order.prompts}
        self._seconds.busy += self._lap()
        drafter = tutor.version if tutor else None
        self._board.put(self._name, Result(groups, report, drafter, self._seconds))
        self._seconds, self.orders = Seconds(), self.orders + 1
        if tutor and run.train_drafter:
            tutor.observe([request.rollout() for request in wanted if request.recorded])
            if self._board.claim_turn(self._name, order.position):
                tutor.begin_turn(tables(self._policy.params))

    def _requests(self, order: Order) -> list[Request]:
        run, config = self._run, self._policy.config
        how = sampling.settings(run.temperature, run.top_k, run.top_p, config.vocab)
        return requests.groups(
            order.prompts.items(),
            Rules(how, frozenset(run.eos_token_ids)),
            n=order.n or run.n,
            seed=run.seed,
            max_new_tokens=run.max_new_tokens,
            context=config.context,
        )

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
