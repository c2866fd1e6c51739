"""A trainer's workers, from the start of its session to the end."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import msgspec
import numpy as np

from jdelta.drafter import eagle, files
from jdelta.drafter.eagle import Eagle, EagleConfig
from jdelta.drafter.online import DrafterSubscriber, publish_drafter
from jdelta.engine.policy import Policy
from jdelta.errors import UsageError, WaitError
from jdelta.interop import publish
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.lora import Lora
from jdelta.notices import logger
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.folder import RunFolder
from jdelta.rl.workers.board import PROTOCOL, Board, Run
from jdelta.rl.workers.dispatcher import Dispatcher
from jdelta.rl.workers.local import LocalWorkers
from jdelta.rl.workers.roster import Roster
from jdelta.rl.workers.worker import Worker
from jdelta.store import keys

_GRACE_SECONDS = 20.0


@contextlib.contextmanager
def session(
    board: Board,
    checkpoint: HFCheckpoint,
    args: GRPOConfig,
    folder: RunFolder,
    adapter: Lora | None,
    on_join: Callable[[str], None],
    keeps_drafter: bool,
) -> Iterator[Dispatcher]:
    """If the block succeeds, the run has ended, and its drafter is in the output folder.

    Otherwise workers on other machines stay, and follow the trainer when it resumes.

    Args:
        on_join: Gets each worker's description of its devices.
        keeps_drafter: Whether a drafter that is in the store is this run's, to go on with.
    """
    kind: Literal["ngram", "eagle"] | None = "eagle"
    if args.drafter in (None, "none", "ngram"):
        kind = "ngram" if args.drafter == "ngram" else None
    drafter_config = (
        _seed_drafter(board, checkpoint, args, keeps_drafter) if kind == "eagle" else {}
    )
    run = msgspec.structs.replace(
        _plain_run(checkpoint, args),
        drafter=kind,
        drafter_config=drafter_config,
        train_drafter=args.train_drafter and kind == "eagle",
        adapter=adapter,
        base_version=_publish_base(board, checkpoint, args) if adapter else 0,
    )
    if not args.workers:
        logger.info("this run starts no workers; for each, run: jdelta worker %s", board.url)
    with (
        board.held(run),
        contextlib.closing(LocalWorkers(board.url, args)) as local,
    ):
        yield Dispatcher(Roster(board, args.worker_timeout, local.exited, local.replace, on_join))
        board.check_held()
        board.write_run(msgspec.structs.replace(run, ended=True))
        deadline = time.monotonic() + _GRACE_SECONDS
        while run.train_drafter and board.beats() and time.monotonic() < deadline:
            time.sleep(0.1)  # A worker shares its last updates, and then removes its beat.
    board.clear()
    if kind == "eagle":
        design = EagleConfig.from_hf(run.drafter_config)
        _, drafter = DrafterSubscriber(board.drafter_url, design, args.store_timeout).newest()
        with folder.replacing("drafter") as new:
            files.save(drafter, run.drafter_config, new)


@contextlib.contextmanager
def here(policy: Policy, args: GRPOConfig) -> Iterator[Dispatcher]:
    """One worker on a thread of this process, which samples from `policy` as it is."""
    policy.check()
    run = _plain_run(policy.checkpoint, args)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1, "jdelta-worker") as thread:
        board = Board(folder)
        with board.held(run):
            worker = Worker(board, run, "here", policy)
            working = thread.submit(worker.work)

            def exited() -> list[str]:
                if working.done():
                    working.result()
                return []

            try:
                yield Dispatcher(Roster(board, args.worker_timeout, exited))
            finally:
                worker.stop()


def _plain_run(checkpoint: HFCheckpoint, args: GRPOConfig) -> Run:
    """With no drafter and no adapters."""
    return Run(
        session=keys.new_id(),
        hf_config=checkpoint.hf_config,
        dtype=args.dtype,
        mesh=args.sampler_mesh,
        drafter=None,
        drafter_config={},
        train_drafter=False,
        max_new_tokens=args.max_completion_length,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        eos_token_ids=sorted(checkpoint.eos_ids),
        seed=args.seed,
        store_timeout=args.store_timeout,
        protocol=PROTOCOL,
    )


def _publish_base(board: Board, checkpoint: HFCheckpoint, args: GRPOConfig) -> int:
    """From its files, and so with no device. For a run that resumes, it is an empty delta."""
    (report,) = publish.from_path(checkpoint.folder, board.base_url, dtype=args.dtype)
    return report.version


def _seed_drafter(
    board: Board, checkpoint: HFCheckpoint, args: GRPOConfig, keeps_own: bool
) -> dict[str, Any]:
    """Publishes the first drafter, unless the run keeps its own. Returns its `config.json`."""
    config = checkpoint.config
    if args.drafter == "eagle":
        first = _new_drafter(checkpoint, args.seed % 2**64)
        hf_config = first.config.to_hf(checkpoint.hf_config)
    else:
        first, hf_config = files.load(str(args.drafter), config)
    held = None
    with contextlib.suppress(WaitError):
        _, held = DrafterSubscriber(board.drafter_url, first.config, args.store_timeout).newest()
    if held and _shapes(held) != _shapes(first):
        raise UsageError(
            f"{board.drafter_url} holds a drafter of another model, design or vocabulary than "
            f"{args.drafter!r}; use the drafter that it began with, or delete it"
        )
    if not (held and keeps_own):
        publish_drafter(board.drafter_url, first, args.store_timeout)
    return hf_config


def _new_drafter(checkpoint: HFCheckpoint, seed: int) -> Eagle:
    config = checkpoint.config
    policy = {"layers": [checkpoint.layer(config.num_layers - 1)]}
    return eagle.initial(
        EagleConfig.eagle1(config), np.arange(eagle.default_vocab(config)), policy, seed
    )


def _shapes(drafter: Eagle) -> object:
    return jax.tree.map(np.shape, {**drafter.params, "vocab": drafter.vocab})
