"""SmolLM2 learns to look a locker's code up, in an environment that owns the data and the reward.

    python examples/agents/locker.py runs/locker

It takes a few minutes on two cores. A second argument names another model with ChatML's tokens.
"""

import random
import sys

import transformers

from jdelta.rl import GRPOConfig, GRPOTrainer
from jdelta.rl.tasks import CHATML


class Lockers:
    """One of these serves one episode at a time."""

    def reset(self, seed: int, **_) -> str:
        rng = random.Random(seed)
        self.codes = {number: rng.randrange(1000, 10000) for number in range(10, 100)}
        self.wanted = rng.randrange(10, 100)
        self.is_open = False
        return f"Open locker {self.wanted}."

    def look_up(self, locker: int) -> int:
        """Gives a locker's code.

        Args:
            locker: Its number.
        """
        return self.codes[locker]

    def unlock(self, code: int) -> str:
        """Tries a code.

        Args:
            code: Four digits.
        """
        self.is_open |= code == self.codes[self.wanted]
        return "Open." if self.is_open else "Wrong code."

    def get_reward(self) -> float:
        return float(self.is_open)


def turn(name: str, result: object, **arguments: int) -> list[dict]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": str(result)},
    ]


# SmolLM2 was not taught to call tools, so it gets a template that has them, and a worked example.
PROMPT = [
    {"role": "user", "content": "Open locker 7."},
    *turn("look_up", 4821, locker=7),
    *turn("unlock", "Open.", code=4821),
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": ""},  # What `reset` returns is added here.
]


def main(folder: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 10) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = CHATML
    args = GRPOConfig(
        output_dir=folder,
        max_steps=steps,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        max_completion_length=96,
        max_tool_calling_iterations=2,
        max_staleness=2,
        gradient_checkpointing=False,
        log_completions=True,
        num_completions_to_print=1,
    )
    rows = [{"prompt": PROMPT, "seed": seed} for seed in range(1000)]
    trainer = GRPOTrainer(
        model,
        args=args,
        train_dataset=rows,
        processing_class=tokenizer,
        environment_factory=Lockers,
    )
    print("rewards:", [round(step["reward"], 2) for step in trainer.train()])


if __name__ == "__main__":
    main(*sys.argv[1:])
