"""RLOO: REINFORCE, with the mean of a group's other rewards as each completion's baseline.

python examples/rl/rloo.py
"""

from jdelta.rl import GRPOConfig, GRPOTrainer


def leave_one_out(rewards):
    """`rewards` is [groups, n]."""
    others = rewards.sum(axis=1, keepdims=True) - rewards
    return rewards - others / (rewards.shape[1] - 1)


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs


def brevity(completion_ids):
    return [-len(ids) / 32 for ids in completion_ids]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", output_dir="runs/rloo", steps=10):
    questions = [f"What is {a} + {a + 3}?" for a in range(50)]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    args = GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        learning_rate=1e-5,
        max_completion_length=32,
        loss_type="dr_grpo",  # It sums each completion's tokens, as REINFORCE does.
        in_process=True,
    )
    trainer = GRPOTrainer(model, brevity, args, rows, loss_fn=reinforce, advantage_fn=leave_one_out)
    return trainer.train()


if __name__ == "__main__":
    print("mean lengths:", [step["completions/mean_length"] for step in main()])
