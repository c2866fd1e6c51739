"""A rollout sampler and a GRPO trainer, joined by a jdelta stream."""

from typing import TYPE_CHECKING

from jdelta import lazy

if TYPE_CHECKING:
    from jdelta.engine.sampler import Completion, Sampler
    from jdelta.models.lora import LoraConfig
    from jdelta.rl.grpo.config import GRPOConfig
    from jdelta.rl.grpo.loss import Tokens
    from jdelta.rl.grpo.trainer import GRPOTrainer

__all__ = ["Completion", "GRPOConfig", "GRPOTrainer", "LoraConfig", "Sampler", "Tokens"]

__getattr__ = lazy.exports(
    __name__,
    {
        ".models.lora": ["LoraConfig"],
        "grpo.config": ["GRPOConfig"],
        "grpo.loss": ["Tokens"],
        "grpo.trainer": ["GRPOTrainer"],
        ".engine.sampler": ["Completion", "Sampler"],
    },
)


def __dir__() -> list[str]:
    return __all__
