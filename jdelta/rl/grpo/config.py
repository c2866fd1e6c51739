"""Settings for GRPO. Those that TRL has too have its names and meanings."""

import dataclasses
import math

from jdelta.errors import UsageError
from jdelta.models import sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOConfig:
    output_dir: str = "runs/grpo"
    stream: str | None = None
    """Where the weights are published. By default, `stream` in `output_dir`."""
    max_steps: int = 100
    learning_rate: float = 1e-6
    """Constant, for AdamW."""
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    per_device_train_batch_size: int = 8
    """Completions in a step, for each device along the FSDP axis."""
    num_generations: int = 8
    max_completion_length: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 42
    mesh: tuple[int, int] = (1, 1)
    """The trainer's (FSDP, tensor-parallel) mesh, over this host's first devices."""
    sampler_mesh: tuple[int, int] = (1, 1)
    """The sampler's, over the last."""

    def __post_init__(self) -> None:
        least = {
            "max_steps": 1,
            "num_generations": 2,
            "max_completion_length": 1,
            "weight_decay": 0,
        }
        for name, bound in least.items():
            if not getattr(self, name) >= bound:
                raise UsageError(f"{name} must be at least {bound}, not {getattr(self, name)}")
        for name in (
            "learning_rate",
            "max_grad_norm",
            "temperature",
            "per_device_train_batch_size",
        ):
            if not 0 < getattr(self, name) < math.inf:
                raise UsageError(f"{name} must be positive, not {getattr(self, name)}")
        if self.per_device_train_batch_size % self.num_generations:
            raise UsageError(
                f"per_device_train_batch_size ({self.per_device_train_batch_size}) must be a "
                f"multiple of num_generations ({self.num_generations})"
            )
        sampling.settings(self.temperature, self.top_k, self.top_p, vocab=1)

    @property
    def prompts_per_step(self) -> int:
        return self.mesh[0] * self.per_device_train_batch_size // self.num_generations
