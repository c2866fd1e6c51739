"""Where a run samples, and with which drafter: the choice of a rollout backend, and opening it."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Literal

import jax
from jax.sharding import Mesh

from jdelta.drafter import files, online
from jdelta.drafter.eagle import MTP, EagleConfig
from jdelta.drafter.online import DrafterPlan, DrafterSubscriber
from jdelta.engine.speculation import AUTO_TOKENS
from jdelta.errors import UsageError
from jdelta.interop import publish
from jdelta.models import lora
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.registry import is_installed
from jdelta.models.sharding import make_mesh
from jdelta.rl.grpo.config import GRPOConfig, pick
from jdelta.rl.grpo.run_folder import RunFolder
from jdelta.rl.rollout.backend import RolloutBackend, RolloutConfig
from jdelta.rl.rollout.episode_runner import EpisodeRunner
from jdelta.rl.rollout.local import LocalBackend, cache_beside_trainer, local_policy
from jdelta.rl.rollout.sampling_loop import describe_sampler
from jdelta.rl.rollout.workers.launch import Placement, start_trainer, worker_backend
from jdelta.rl.rollout.workers.mailbox import Job, Mailbox

_CORES_TO_TRAIN = 8  # The fewest on which a run without an accelerator trains a drafter unasked.

BackendKind = Literal["local", "workers", "vllm"]


def choose_backend(args: GRPOConfig, checkpoint: HFCheckpoint) -> BackendKind:
    """Decides where a run samples. For workers it starts JAX, with room left for them."""
    if args.vllm_servers:
        return "vllm"
    if args.in_process:
        return "local"
    model_type = checkpoint.hf_config["model_type"]
    obstacle = None
    if not is_installed(model_type):
        obstacle = f"do not know the family {model_type!r} unless a package's entry point has it"
    else:
        start_trainer(pick(args, Placement))
        if args.workers and jax.default_backend() == "tpu":
            obstacle = "cannot share a TPU with the trainer"
    if obstacle and (args.in_process is False or args.workers != 1):
        raise UsageError(f"workers {obstacle}; set in_process=True")
    return "local" if obstacle else "workers"


@dataclasses.dataclass(frozen=True)
class Backends:
    """Plans a run's speculation, and opens its rollout backend.

    Attributes:
        keeps_cache: Whether samplers keep their prefixes from batch to batch, if they have room.
    """

    kind: BackendKind
    args: GRPOConfig
    checkpoint: HFCheckpoint
    adapter: lora.Lora | None
    keeps_cache: bool

    @contextlib.contextmanager
    def open(
        self,
        mailbox: Mailbox,
        folder: RunFolder,
        runner: EpisodeRunner,
        trainer_mesh: Mesh,
        keeps_drafter: bool,
        name_devices: Callable[[str, str], None],
    ) -> Iterator[RolloutBackend]:
        """Opens a run's backend. If the block succeeds, any EAGLE drafter goes in the folder.

        Args:
            keeps_drafter: Whether a drafter that is in the store is this run's, to go on with.
            name_devices: Is given a kind of sampler, and a description of one.
        """
        args, checkpoint = self.args, self.checkpoint
        config = pick(args, RolloutConfig)
        drafter = self.plan_drafter(mailbox.drafter_url, keeps_drafter, folder.path / "drafter")
        keeps_cache = self.keeps_cache
        if self.kind == "workers":
            base_version = 0
            if self.adapter:  # For a run that resumes, this is an empty delta.
                base_version = _publish_base(checkpoint, mailbox.base_url, args)
            eos_ids = sorted(checkpoint.eos_ids)
            job = Job(
                checkpoint.hf_config,
                config,
                eos_ids,
                drafter,
                self.adapter,
                base_version,
                keeps_cache,
            )
            on_join = functools.partial(name_devices, "worker")
            with worker_backend(mailbox, job, pick(args, Placement), on_join) as workers:
                yield workers
        elif self.kind == "local":
            mesh = make_mesh(*args.sampler_mesh, last=True)
            policy = local_policy(checkpoint, self.adapter, config, mesh, mailbox.stream_url)
            name_devices("sampler", describe_sampler(policy))
            cache_gb = cache_beside_trainer(policy, trainer_mesh, args.vllm_gpu_memory_utilization)
            keeps_cache &= cache_gb is None  # Otherwise the trainer needs that memory.
            local = LocalBackend(
                policy, config, drafter, mailbox.drafter_url, cache_gb, keeps_cache
            )
            with mailbox.held(None), contextlib.closing(local):
                yield local
                mailbox.end_session()
        else:
            from jdelta.rl.rollout.vllm import VllmBackend  # Its HTTP client is slow to import.

            adapters = (folder.path / "adapters").absolute() if self.adapter else None
            on_join = functools.partial(name_devices, "server")
            urls = args.vllm_servers
            servers = VllmBackend(
                urls, mailbox.stream_url, config, runner.checkpoint, adapters, on_join
            )
            with mailbox.held(None):
                yield servers
                mailbox.end_session()
        mailbox.clear()
        if drafter.kind == "eagle" and not drafter.hf_config.get(MTP):
            eagle = EagleConfig.from_hf(drafter.hf_config)
            _, newest = DrafterSubscriber(mailbox.drafter_url, eagle, args.store_timeout).newest()
            with folder.replacing("drafter") as path:
                files.save(newest, drafter.hf_config, path)

    def plan_drafter(self, url: str, keeps_own: bool, saved: pathlib.Path) -> DrafterPlan:
        """Plans the run's speculation. "auto" goes on from any drafter that the run has `saved`."""
        args = self.args
        plan = functools.partial(
            online.plan_drafter,
            url=url,
            checkpoint=self.checkpoint,
            is_trained=args.train_drafter,
            keeps_own=keeps_own,
            seed=args.seed,
            timeout=args.store_timeout,
        )
        if args.drafter != "auto":
            return plan(args.drafter)
        if args.vllm_servers or args.max_completion_length < AUTO_TOKENS:
            return DrafterPlan()
        # In this process or on a few cores, training one would take more time than it saves.
        has_room = jax.default_backend() != "cpu" or (os.cpu_count() or 1) >= _CORES_TO_TRAIN
        can_train = args.train_drafter and self.kind == "workers" and has_room
        names = [str(saved)] * (keeps_own and saved.exists()) + ["mtp"] + ["eagle"] * can_train
        for name in names:
            with contextlib.suppress(UsageError):  # There is no such head, or `url` has another.
                return plan(name, is_trained=can_train)
        return plan("ngram")


def _publish_base(checkpoint: HFCheckpoint, url: str, args: GRPOConfig) -> int:
    """Publishes the base of a run's adapters for its workers, and returns the version."""
    with tempfile.TemporaryDirectory() as folder:
        source = checkpoint.folder
        if args.quantize:  # With the config, a model that vLLM cannot serve in fp8 is refused.
            source = pathlib.Path(folder)
            for file in checkpoint.folder.absolute().glob("model*.safetensors*"):
                (source / file.name).symlink_to(file)
        (base,) = publish.from_path(source, url, dtype=args.dtype, quantize=args.quantize)
    return base.version
