"""A loop written by hand, from `load`, `Sampler` and `Publisher`: REINFORCE for short answers.

python examples/rl/own_loop.py
"""

import numpy as np
import optax

import jdelta
from jdelta.models import Model, load
from jdelta.models.layers import nnx  # `from flax import nnx`, which fails on jax 0.12.2.
from jdelta.rl import Sampler

N, LENGTH = 8, 96  # Completions in a step, and tokens in a padded row.


@nnx.jit
def update(model, optimizer, tokens, weights):
    gradients = nnx.grad(lambda model: -(weights[:, 1:] * model.logprobs(tokens)).sum() / N)(model)
    optimizer.update(model, gradients)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", output_dir="runs/own-loop", steps=10):
    model = load(name)
    optimizer = nnx.Optimizer(model, optax.adam(1e-5), wrt=nnx.Param)
    sampler = Sampler.from_pretrained(name, stream=output_dir)
    history = []
    with jdelta.Publisher(output_dir, dtype="bfloat16", convert=Model.to_hf) as publisher:
        for step in range(steps):
            sampler.sync(publisher.publish(model).result().version)  # Only the changed bits travel.
            chat = [{"role": "user", "content": f"What is {step} + {step + 3}?"}]
            completions = sampler.generate([chat], n=N, max_new_tokens=32, seed=step)
            rewards = np.array([-len(x.token_ids) / 32 for x in completions])

            tokens, weights = np.zeros((N, LENGTH), np.int32), np.zeros((N, LENGTH), np.float32)
            for row, x in enumerate(completions):
                start, end = len(x.prompt_ids), len(x.prompt_ids) + len(x.token_ids)
                tokens[row, :end] = x.prompt_ids + x.token_ids
                weights[row, start:end] = rewards[row] - rewards.mean()
            update(model, optimizer, tokens, weights)
            history.append({"reward": float(rewards.mean()), "version": completions[0].version})
        publisher.publish(model)
    return history


if __name__ == "__main__":
    print("mean rewards:", [round(step["reward"], 3) for step in main()])
