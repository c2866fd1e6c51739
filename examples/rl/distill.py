"""On-policy distillation: the student samples, and a teacher grades each of its tokens.

The two models must have the same tokenizer.

python examples/rl/distill.py
"""

from jdelta.rl import GRPOConfig, GRPOTrainer, Sampler

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def reverse_kl(tokens):
    """The policy gradient of KL(student || teacher), token by token."""
    gap = tokens.old_logprobs - tokens.advantages  # `advantages` has the teacher's logprobs.
    return gap * tokens.logprobs, {"kl": gap}


def main(student=STUDENT, teacher=TEACHER, output_dir="runs/distill", steps=10):
    grader = Sampler.from_pretrained(teacher)

    def teacher_logprobs(rewards, prompts, completion_ids):
        return grader.score(prompts, completion_ids)

    topics = ["rain", "bread", "chess", "tides", "bridges", "sleep", "maps", "bees"]
    rows = [{"prompt": [{"role": "user", "content": f"Explain {topic}."}]} for topic in topics]
    args = GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        learning_rate=1e-5,
        num_generations=2,
        max_completion_length=32,
        in_process=True,
    )
    trainer = GRPOTrainer(
        student, None, args, rows, loss_fn=reverse_kl, advantage_fn=teacher_logprobs
    )
    return trainer.train()


if __name__ == "__main__":
    print("KL from the teacher:", [round(step["loss/kl"], 3) for step in main()])
