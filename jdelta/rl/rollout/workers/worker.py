"""A worker: a process that runs the sampling loop for a trainer, with which it shares a store."""

import contextlib
import functools
import itertools
import json
import pathlib
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jdelta.drafter.online import BackgroundTrainer, OnlineTrainer
from jdelta.engine.kv_cache import check_cache_gb
from jdelta.engine.platform import confine_gpus
from jdelta.engine.policy import AdaptedPolicy, Policy
from jdelta.errors import FormatError, StoreError
from jdelta.models.huggingface import HFCheckpoint, load_tokenizer
from jdelta.models.sharding import make_mesh
from jdelta.notices import logger
from jdelta.rl.rollout.sampling_loop import (
    Answer,
    Refusal,
    SamplingLoop,
    describe_sampler,
    online_config,
    sampling_params,
)
from jdelta.rl.rollout.workers.mailbox import (
    HEARTBEAT_SECONDS,
    ORDERS,
    PROTOCOL,
    RESULTS,
    Channel,
    Job,
    Mailbox,
)
from jdelta.store import model_files
from jdelta.store.kv import Store
from jdelta.store.stream import Stream

_FAILURES = 3  # In a row, with nothing sampled between them.


def new_name(label: str) -> str:
    """Makes a unique name, so that a worker is never taken for one that died."""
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
            mailbox, job = await_job(url)
            own_mesh = mesh or job.rollout.sampler_mesh
            _keep_to(own_mesh)
            with joined(mailbox, job, name, own_mesh, max_batch, cache_gb) as worker:
                if worker.work():
                    return
        except (StoreError, FormatError) as error:
            failures = 1 if worker and worker.has_sampled else failures + 1
            if failures == _FAILURES:
                raise
            logger.warning("%s; joining again", error)
        name = new_name(name.rpartition(".")[0])


def await_job(url: str) -> tuple[Mailbox, Job]:
    """Waits for a session that has work for workers, and returns its mailbox and that job."""
    mailbox = Mailbox(url)
    polls = 0
    while True:
        session = mailbox.read_session()
        if session and session.job and session.protocol == PROTOCOL:
            mailbox = Mailbox(url, session.job.rollout.store_timeout)
            mailbox.session = session.session
            return mailbox, session.job
        polls += 1
        if polls == 2:
            kind = "run" if not session or session.ended else "run for workers of this release"
            logger.warning("no %s is going on in %s; waiting for one", kind, url)
        time.sleep(HEARTBEAT_SECONDS)


@contextlib.contextmanager
def joined(
    mailbox: Mailbox,
    job: Job,
    name: str,
    mesh: tuple[int, int],
    max_batch: int | None = None,
    cache_gb: float | None = None,
) -> Iterator["Worker"]:
    """Makes a worker for the mailbox's session, whose model comes only from the run's streams."""
    config = job.rollout
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(job.hf_config))
        policy = _policy(HFCheckpoint(folder, lazy=True), mailbox, job, mesh)
        description = describe_sampler(policy)
        logger.info("worker on %s", description)
        mailbox.write_devices(name, description)

        @functools.cache
        def tokenizer() -> Any:
            stream = Stream(Store(mailbox.stream_url, config.store_timeout))
            head = stream.existing()
            files = model_files.load(stream, head.id, stream.version(head.id, head.newest))
            for file in files.keys() & model_files.NAMES:
                pathlib.Path(folder, file).write_bytes(files[file])
            return load_tokenizer(pathlib.Path(folder))

        def decode(ids: Sequence[int]) -> str:
            return tokenizer().decode(ids)

        params = sampling_params(config, policy.config.vocab_size, job.eos_token_ids, decode)
        drafter: Any = job.drafter.kind
        if drafter == "eagle":
            online = online_config(job.drafter, mailbox.drafter_url, policy, config.store_timeout)
            # An accelerator has no idle priority, and a second process would cost it memory.
            can_yield = job.drafter.is_trained and jax.default_backend() == "cpu"
            drafter = BackgroundTrainer(online) if can_yield else OnlineTrainer(online)
        claim = functools.partial(mailbox.claim_training, name) if job.drafter.is_trained else None
        loop = SamplingLoop(
            name, policy, config, params, drafter, claim, max_batch, cache_gb, job.keeps_cache
        )
        yield Worker(mailbox, name, loop)


class Worker:
    """Joins a sampling loop to one session's mailbox, and shows that it is alive."""

    def __init__(self, mailbox: Mailbox, name: str, loop: SamplingLoop) -> None:
        self.has_sampled = False
        self.stop = loop.stop
        self._mailbox = mailbox
        self._name = name
        self._loop = loop
        self._has_run_ended = False

    def work(self) -> bool:
        """Works until the session is over. Returns whether the run ended, rather than restarted."""
        channel = Channel(
            self._mailbox, self._name, sends=RESULTS, receives=ORDERS, deliver=self._loop.inbox.put
        )

        def send(answers: list[Answer]) -> None:
            if isinstance(answers[0], Refusal):
                logger.warning("%s; its episodes go back to the trainer", answers[0].reason)
            else:
                self.has_sampled = True
            channel.send(answers)

        channel.listen(True)
        is_over = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=[is_over], name="jdelta-heartbeat")
        heartbeat.start()
        try:
            self._loop.run(send)
        finally:
            is_over.set()
            heartbeat.join()
            channel.close()
            with contextlib.suppress(StoreError):
                self._mailbox.forget(self._name)
        return self._has_run_ended

    def _beat(self, is_over: threading.Event) -> None:
        """Writes heartbeats and progress, and stops the loop once its session is over."""
        reported = 0
        for count in itertools.count():
            try:
                latest = self._mailbox.read_session()
                if not latest or latest.ended or latest.session != self._mailbox.session:
                    self._has_run_ended = bool(latest and latest.ended)
                    self.stop()
                    return
                self._mailbox.write_heartbeat(self._name, count)
                progress = self._loop.policy.progress
                if progress != reported:
                    self._mailbox.write_progress(self._name, progress)
                    reported = progress
            except (StoreError, FormatError) as error:
                logger.warning("%s", error)
            if is_over.wait(HEARTBEAT_SECONDS):
                return


def _policy(checkpoint: HFCheckpoint, mailbox: Mailbox, job: Job, mesh: tuple[int, int]) -> Policy:
    dtype, timeout, quantize = job.rollout.dtype, job.rollout.store_timeout, job.rollout.quantize
    if job.adapter is None:
        return Policy(checkpoint, dtype, mesh, mailbox.stream_url, timeout, quantize)
    base = Policy(checkpoint, dtype, mesh, mailbox.base_url, timeout, quantize)
    base.sync(job.base_version, timeout=0)
    return AdaptedPolicy(base, job.adapter, None, mailbox.stream_url, timeout)


def _keep_to(mesh: tuple[int, int]) -> None:
    confine_gpus(mesh[0] * mesh[1], last=True)
    # The drafter goes where it is not told otherwise.
    jax.config.update("jax_default_device", make_mesh(*mesh, last=True).devices.flat[0])
