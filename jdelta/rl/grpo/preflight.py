"""What is checked before a run's first step, so that it trains the model that was meant."""

import os
from collections.abc import Mapping
from typing import Any

from jdelta.errors import UsageError
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.lora import Lora
from jdelta.rl.grpo import resuming
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.core import Core
from jdelta.rl.grpo.resuming import Resumed
from jdelta.rl.grpo.team import Team


def check_kinds(model: object, args: object, processing_class: object) -> None:
    """Raises for what a script that was written for TRL may pass, and jdelta cannot take."""
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"model must be a name on the Hub or a folder, not a {type(model).__name__}"
        )
    if not isinstance(args, GRPOConfig):
        raise UsageError(f"args must be jdelta.rl's GRPOConfig, not {type(args)}")
    if processing_class is not None and not hasattr(processing_class, "eos_token_id"):
        raise UsageError(
            f"processing_class must be a tokenizer, not a {type(processing_class).__name__}"
        )


def check_dropout(checkpoint: HFCheckpoint, args: GRPOConfig) -> None:
    if (rate := checkpoint.hf_config.get("attention_dropout")) and not args.disable_dropout:
        raise UsageError(
            f"config.json has attention_dropout={rate!r}, which jdelta does not apply; to train "
            "without it, set disable_dropout"
        )


def check_model(
    hosts: Team,
    checkpoint: HFCheckpoint,
    adapter: Lora | None,
    args: GRPOConfig,
    resumed: Resumed | None,
) -> dict[str, str]:
    """Raises unless all hosts, and any checkpoint, have one model. Returns its files' hashes."""
    hashes = hosts.run(Core.hash_model)
    hosts.run(Core.check_same_model, hashes, adapter)
    if resumed:
        resuming.check_same_run(resumed, checkpoint, hashes, adapter, args)
    return hashes


def load_checked(
    hosts: Team, kept: Mapping[str, Any], longest_prompt: int, resumed: Resumed | None
) -> None:
    """Puts the model on every host's devices, or else the checkpoint's state, and checks it."""
    hosts.run(Core.load, kept, longest_prompt)
    if resumed is None:
        hosts.run(Core.check_state, None)
        return
    with resuming.naming_last_good(resumed.saved.path):
        hosts.run(Core.restore, resumed.saved)
        hosts.run(Core.check_state, resumed.saved)
