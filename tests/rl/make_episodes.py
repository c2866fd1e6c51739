"""Stores the episodes that TRL builds from scripted turns. Needs the `compare` extra.

    python -m tests.rl.make_episodes

TRL has the families' real templates. The tests have shorter ones, and so other prompts; this checks
that with the real ones jdelta's prompts are TRL's too.
"""

import collections
import json
import pathlib
import tempfile

import datasets
import trl

from tests.rl import agents


def trls_episodes(model, script, settings):
    options = {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "max_completion_length": agents.LIMIT,
    }
    rows = list(map(agents.ask, script))
    args = trl.GRPOConfig(str(model / "out"), **options | settings)
    trainer = trl.GRPOTrainer(
        str(model), len, args, datasets.Dataset.from_list(rows), tools=agents.TOOLS
    )
    tokenizer, taken = trainer.processing_class, collections.Counter()

    def scripted(prompt_ids, *_, **__):
        turns = []
        for prompt in map(tokenizer.decode, prompt_ids):
            (question,) = [question for question in script if question in prompt]
            turns.append(agents.sampled_ids(tokenizer, script[question][taken[question]]))
            taken[question] += 1
        return turns, None, None

    trainer._generate_single_turn = scripted
    trainer._sync_tool_dicts = [{"add": agents.add}] * len(rows)
    trainer._async_tool_dicts = [{"repeat": agents.repeat}] * len(rows)
    prompts, ids, masks, completions, *_ = trainer._generate([row["prompt"] for row in rows])
    metrics = {name: x[0] for name, x in trainer._metrics["eval"].items()}
    metrics |= {name: x[0] for name, x in trainer._metrics["train"].items()}
    return prompts, {"ids": ids, "masks": masks, "completions": completions, "metrics": metrics}


def main():
    stored = {}
    for name, (style, settings) in agents.CASES.items():
        template = pathlib.Path(trl.__file__).with_name("chat_templates") / f"{style}.jinja"
        script = agents.scripts(style)
        with tempfile.TemporaryDirectory() as folder:
            model = agents.make_model(pathlib.Path(folder), style, template.read_text())
            prompts, stored[name] = trls_episodes(model, script, settings)
            ours = agents.play(model, script, settings=settings, tools=agents.TOOLS).transcripts
        assert [list(x.prompt) for x in ours] == prompts, name
        assert [x.tokens for x in ours] == stored[name]["ids"], name
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in stored.items())
    agents.STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
