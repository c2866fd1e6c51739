"""The inference engine behind `Sampler` and the rollout backends. It knows nothing of GRPO."""
