"""The batch on which the loss is compared with TRL's, in SmolLM2's ids. 2 is EOS and padding."""

import pathlib

import numpy as np

STORED = pathlib.Path(__file__).parent / "reference" / "trl.npz"
PROMPTS = [
    [1, 4093, 198, 1780, 314, 216, 34, 1232, 216, 35, 47, 2, 198],
    [504, 3575, 282, 4649, 314],
]
COMPLETIONS = [
    [504, 2988, 314, 216, 37, 30, 2],
    [37, 2],
    [7042, 30, 657, 314, 253, 1507, 2240, 28],
    [253, 2240, 30, 2],
]
ADVANTAGES = [0.7, -0.7, 1.3, -0.4]
SHARED = {
    "per_device_train_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 8,
    "temperature": 0.8,
    "epsilon": 0.05,
    "epsilon_high": 0.1,
    "beta": 0.1,
    "gradient_checkpointing": False,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_max": 1.2,
}
CASES = {
    "dapo": {},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "masked": {
        "mask_truncated_completions": True,
        "vllm_importance_sampling_mode": "token_truncate",
    },
    "bnpo": {
        "loss_type": "bnpo",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "vllm_importance_sampling_mode": "token_mask",
    },
    "cispo": {
        "loss_type": "cispo",
        "epsilon_high": 1.1,
        "vllm_importance_sampling_mode": "token_truncate",
    },
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
        "vllm_importance_sampling_mode": "sequence_truncate",
    },
}
# Of each fused product, it adapts only some parts.
LORA = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}
LORA_CASE = {"vllm_importance_sampling_mode": "token_truncate"}
SCHEDULES = {
    "constant": {"warmup_steps": 3},
    "constant_with_warmup": {"warmup_steps": 3},
    "linear": {"warmup_steps": 0.25},
    "cosine": {"warmup_steps": 2},
    "cosine_with_min_lr": {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
}
ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 0.01, "weight_decay": 0.1}


def random_adapters(shapes):
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(0, 0.02, shapes[name])) for name in sorted(shapes)}


def summary(gradients):
    """For each tensor, in order of name: its norm, and its product with fixed random vectors."""
    rng, found = np.random.default_rng(0), []
    for _, x in sorted(gradients.items()):
        x = np.atleast_2d(np.asarray(x))
        left, right = (np.float32(rng.normal(size=size)) for size in x.shape)
        found.append([np.sqrt(np.square(x).sum()), left @ x @ right])
    return np.float32(found)
