"""Training the drafter during a run, on a sampler's rollouts, and sharing it through a stream."""

import contextlib
import itertools
import logging
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from msgspec import Struct

from jdelta import compilation
from jdelta.drafter import files
from jdelta.drafter.eagle import MTP, Eagle, EagleConfig, default_vocab, initial, with_vocab
from jdelta.drafter.training import DrafterTrainer, RecordedSequence, ReplayBuffer
from jdelta.errors import JdeltaError, UsageError, WaitError
from jdelta.models.config import ModelConfig
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.spec import Params, as_llama
from jdelta.notices import logger
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.subprocesses import python_command
from jdelta.sync.publisher import Publisher
from jdelta.sync.subscriber import Subscriber

_BUFFER_BYTES = 1 << 30
_BUFFER_TOKENS = 1 << 17  # Older rollouts came from a policy that has since moved.
_PASSES = 4  # Over the buffer in one turn. More would only memorise it.
_FRESH_PASSES = 8  # Nor is a turn longer than so many over what is new since the last.
_RAMP = 20
_SHARE_SECONDS = 10.0

_BACKLOG = 6  # Calls that wait for a starved trainer. Older ones are dropped.
_LAST_SHARE_SECONDS = 5.0
_TRAINING, _RESTING = b"training\n", b"resting\n"

# The priority is set before any library starts a thread, so that all inherit it. Being nice alone
# is not enough: the trainer's threads would still queue for a core when they wake.
_START = f"""
import contextlib, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.nice(19)
with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and not every sandbox.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
from {__name__} import main
main()
"""


def publish_drafter(url: str, eagle: Eagle, timeout: float = DEFAULT_TIMEOUT) -> int:
    """Adds a version after the newest, whoever wrote that, and returns its number."""
    # Nearly every weight changes, so a snapshot costs what a delta does and few are worth keeping.
    with Publisher(
        url, dtype="bfloat16", snapshot_every=2, keep=2, store_timeout=timeout
    ) as publisher:
        return publisher.publish({**eagle.params, "vocab": eagle.vocab}).result().version


class DrafterSubscriber:
    """Reads the drafters that `publish_drafter` puts in a stream."""

    def __init__(self, url: str, config: EagleConfig, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._subscriber = Subscriber(url, donate=False, store_timeout=timeout)
        self._config = config

    def newest(self) -> tuple[int, Eagle]:
        """Returns the newest version and its drafter. An empty stream is a `WaitError`."""
        version = self._subscriber.sync(timeout=0).version
        tensors = dict(self._subscriber.params)
        vocab, names = tensors.pop("vocab"), [n for n in tensors if n.startswith("layer.")]
        layer = {name.removeprefix("layer."): tensors.pop(name) for name in names}
        return version, Eagle(tensors | {"layer": layer}, vocab, self._config)


class OnlineConfig(NamedTuple):
    """The drafter that an online trainer trains, and the stream that shares it."""

    url: str  # The drafter's stream.
    store_timeout: float
    drafter: EagleConfig
    policy: ModelConfig
    dtype: np.dtype  # The type of the policy's hidden states.

    @property
    def buffer_tokens(self) -> int:
        features = len(self.drafter.training_taps(self.policy)) * self.policy.hidden_size
        return min(_BUFFER_BYTES // (features * self.dtype.itemsize), _BUFFER_TOKENS)


def policy_tables(params: Params) -> Params:
    """Returns all that training reads of a policy: its embeddings and its head."""
    return {**params, "layers": []}


class OnlineTrainer:
    """Trains the newest drafter on a worker's rollouts. After each step one worker has a turn."""

    def __init__(self, config: OnlineConfig) -> None:
        self.config = config
        self._subscriber = DrafterSubscriber(config.url, config.drafter, config.store_timeout)
        self.version, self.eagle = self._subscriber.newest()
        self._buffer = ReplayBuffer(config.buffer_tokens)
        self._tables: Params = {}  # The policy's, for the length of a turn.
        self._trainer: DrafterTrainer | None = None
        self._budget = self._updates = self._fresh_tokens = 0
        self._agreement = 0.0  # With the policy's first choice, on recent batches.
        self._unshared_since: float | None = None
        self._uploads = ThreadPoolExecutor(1, "jdelta-drafter")

    def observe(self, rollouts: Iterable[RecordedSequence]) -> None:
        for rollout in rollouts:
            self._buffer.add(rollout)
            self._fresh_tokens += len(rollout.tokens)

    def catch_up(self) -> None:
        """Takes what another worker has published, if anything."""
        version, eagle = self._subscriber.newest()
        if version > self.version:
            self.version, self.eagle = version, eagle

    def begin_turn(self, tables: Params) -> None:
        if not self._buffer.size:
            return
        self.catch_up()
        self._tables = jax.device_put(tables)
        known = np.asarray(self.eagle.vocab)
        vocab = self._buffer.commonest(known.size, self.config.policy.vocab_size, known)
        eagle = with_vocab(self.eagle, vocab, self._tables)
        self._trainer = self._trainer or DrafterTrainer(eagle)
        self._trainer.restart_from(eagle)
        tokens = min(_PASSES * self._buffer.size, _FRESH_PASSES * self._fresh_tokens)
        self._budget, self._fresh_tokens = -(-tokens // self._trainer.tokens), 0

    @property
    def has_turn(self) -> bool:
        return bool(self._trainer and self._budget)

    def compile(self) -> None:
        """Compiles `update` during a turn. Any thread may call it."""
        if self._trainer:
            self._trainer.compile(self._buffer, self.config.policy, self._tables)

    def update(self) -> bool:
        """Makes one update, if this worker has the turn and there is more to learn."""
        if not (self._trainer and self._budget):
            self.end_turn()
            return False
        self._budget, self._updates = self._budget - 1, self._updates + 1
        # The rate that a new drafter needs would undo what a good one knows.
        pace = min(self._updates / _RAMP, 1) * (1 - self._agreement) ** 2
        metrics = self._trainer.update(self._buffer, self.config.policy, self._tables, pace)
        if not np.isfinite(metrics.loss):  # Its optimiser is spoilt too.
            self._trainer = None
            return False
        self.eagle = self._trainer.eagle
        self._agreement += (float(metrics.agreement) - self._agreement) / min(self._updates, _RAMP)
        self._unshared_since = self._unshared_since or time.monotonic()
        if time.monotonic() - self._unshared_since > _SHARE_SECONDS:
            self._share()
        return True

    def end_turn(self) -> None:
        self._budget, self._tables = 0, {}
        if self._unshared_since:
            self._share()

    def give_up(self) -> None:
        """Frees the optimiser's state, and shares nothing more."""
        self._trainer, self._budget, self._tables, self._unshared_since = None, 0, {}, None
        self.version, self.eagle = self._subscriber.newest()

    def close(self) -> None:
        self.end_turn()
        self._uploads.shutdown()

    def _share(self) -> None:
        eagle, self._unshared_since = self.eagle, None
        url, timeout = self.config.url, self.config.store_timeout

        def upload() -> None:
            try:
                self.version = max(publish_drafter(url, eagle, timeout), self.version)
            except JdeltaError as error:  # The next turn's drafter will do as well.
                logger.warning("the drafter was not shared: %s", error)

        self._uploads.submit(upload)


class BackgroundTrainer:
    """Runs an `OnlineTrainer` in an idle-priority process, and has the same methods."""

    def __init__(self, config: OnlineConfig) -> None:
        self.config = config
        self._subscriber = DrafterSubscriber(config.url, config.drafter, config.store_timeout)
        self.version, self.eagle = self._subscriber.newest()
        self._is_training = self._has_trained = self._is_closed = False
        self._calls: queue.Queue[tuple[Any, ...]] = queue.Queue(_BACKLOG)
        self._process: Any = subprocess.Popen(
            python_command(_START),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        # That process runs none of the policy's layers, and may be unable to import their class.
        portable = config._replace(policy=as_llama(config.policy))
        threading.Thread(target=self._send, args=[portable], daemon=True).start()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def observe(self, rollouts: Sequence[RecordedSequence]) -> None:
        self._call("observe", rollouts)

    def catch_up(self) -> None:
        self.version, self.eagle = self._subscriber.newest()

    def begin_turn(self, tables: Params) -> None:
        self._call("begin_turn", jax.tree.map(np.array, tables))  # The next sync patches these.

    def update(self) -> bool:
        """Waits a moment if the other process is training, and says whether it was."""
        if self._is_training:
            time.sleep(0.05)
        return self._is_training

    def end_turn(self) -> None:
        self._call("end_turn")

    def close(self) -> None:
        self._is_closed = True
        self._call()  # With no method, it ends the input.
        self._listener.join(_LAST_SHARE_SECONDS if self._has_trained else 0)
        self._process.kill()

    def _call(self, *call: Any) -> None:
        if self._calls.full():
            with contextlib.suppress(queue.Empty):
                self._calls.get_nowait()
        self._calls.put(call)

    def _send(self, config: OnlineConfig) -> None:
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            for message in itertools.chain([config], iter(self._calls.get, ())):
                pickle.dump(message, pipe)
                pipe.flush()

    def _listen(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                if line in (_TRAINING, _RESTING):
                    self._is_training = line == _TRAINING
                    self._has_trained |= self._is_training
                else:
                    text = line.decode(errors="replace").rstrip()
                    logger.warning("the drafter's trainer: %s", text)
        self._is_training = False
        status = self._process.wait()
        if status and not self._is_closed:
            logger.warning("this worker no longer trains the drafter: that ended with %d", status)


def main() -> None:
    """Serves the calls on its standard input, until the worker closes that or dies."""
    logging.basicConfig(format="%(message)s")
    compilation.cache_on_disk()
    trainer = OnlineTrainer(pickle.load(sys.stdin.buffer))
    calls: queue.Queue[tuple[Any, ...] | None] = queue.Queue(_BACKLOG)

    def receive() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        calls.put(None)

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.closing(trainer):
        while call := calls.get():
            name, *arguments = call
            getattr(trainer, name)(*arguments)
            if name == "begin_turn":
                _report(_TRAINING)
                while calls.empty() and trainer.update():
                    pass
                _report(_RESTING)


def _report(state: bytes) -> None:
    sys.stdout.buffer.write(state)
    sys.stdout.buffer.flush()


class DrafterPlan(Struct, frozen=True):
    """How a run speculates."""

    kind: Literal["ngram", "eagle"] | None = None
    hf_config: dict[str, Any] = {}  # EAGLE's.
    is_trained: bool = False


def plan_drafter(
    name: str | None,
    url: str,
    checkpoint: HFCheckpoint,
    *,
    is_trained: bool,
    keeps_own: bool,
    seed: int,
    timeout: float,
) -> DrafterPlan:
    """Plans a run's speculation, and publishes any first EAGLE drafter at `url`.

    Args:
        name: "ngram", "eagle" for a new drafter, "mtp" for the policy's own head, which is not
            trained, a drafter's folder, or None.
        checkpoint: The policy.
        is_trained: Whether idle samplers train it.
        keeps_own: Whether a drafter that is in the stream is this run's, to go on with.
    """
    if name in (None, "none", "ngram"):
        return DrafterPlan("ngram" if name == "ngram" else None)
    policy = checkpoint.config

    def new(config: EagleConfig) -> tuple[Eagle, dict[str, Any]]:
        last_layer = {"layers": [checkpoint.layer(policy.num_layers - 1)]}
        vocab = np.arange(default_vocab(policy))
        first = initial(config, vocab, last_layer, seed % 2**64, policy.layer_class)
        return first, config.to_hf(checkpoint.hf_config)

    if name == "eagle":
        first, hf_config = new(EagleConfig.eagle1(policy))
    elif name == "mtp":
        first, hf_config = files.own_head(checkpoint), checkpoint.hf_config | {MTP: True}
        is_trained = False
    else:
        first, hf_config = files.load(str(name), policy)
    held = None
    with contextlib.suppress(WaitError):
        _, held = DrafterSubscriber(url, first.config, timeout).newest()
    if held and name == "eagle" and _shapes(held) != _shapes(first):
        # A stream that an earlier release began has an MLP as wide as the policy's.
        first, hf_config = new(EagleConfig.eagle1(policy, as_llama(policy).intermediate_size))
    if held and _shapes(held) != _shapes(first):
        raise UsageError(
            f"{url} holds a drafter of another model, design or vocabulary than {name!r}; use the "
            "drafter that it began with, or delete it"
        )
    if not (held and keeps_own):
        publish_drafter(url, first, timeout)
    return DrafterPlan("eagle", hf_config, is_trained)


def _shapes(drafter: Eagle) -> object:
    return jax.tree.map(np.shape, {**drafter.params, "vocab": drafter.vocab})
