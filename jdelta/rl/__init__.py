"""A rollout sampler and a GRPO trainer, joined by a jdelta stream."""

from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.trainer import GRPOTrainer
from jdelta.rl.rollout.sampler import Completion, Sampler

__all__ = ["Completion", "GRPOConfig", "GRPOTrainer", "Sampler"]
