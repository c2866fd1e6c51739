"""What users write: prompts, settings and reward files."""

import itertools
import json
import re
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

import jdelta
from jdelta.cli import datasets, recipe
from jdelta.rl import GRPOConfig, tasks
from jdelta.rl.grpo.data import Dataset

ROWS = [{"prompt": "Add 1, 2; é", "answer": 3}, {"prompt": 'Say "hi"\nnow', "answer": None}]
TABLE = 'prompt,answer\n"Add 1, 2; é",3\n"Say ""hi""\nnow",\n'
FILES = {
    "a.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "b.jsonl": "\n".join(map(json.dumps, ROWS))
    .replace("prompt", "Prompt")
    .replace(', "answer": null', ""),
    "c.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "d.csv": TABLE,
    "e.csv": 'sep=;\n Prompt ;answer;\n"Add 1, 2; é"; 3;\n;;\n\n"Say ""hi""\nnow"\n',
    "typed.csv": 'answer,prompt\n3, "Add 1, 2; é"\n,"Say ""hi""\nnow"\n',
    "f.txt": '"PROMPT"\t"answer"\nAdd 1, 2; é\t3\n"Say ""hi""\nnow"\t\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_files_as_people_save_them(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert datasets.read_dataset(tmp_path / name) == ROWS


def test_a_csv_that_python_wrote_on_windows(tmp_path):
    rows = 'prompt,answer\r\r\n"Add 1, 2; é",3\r\r\n"Say ""hi""\r\nnow",\r\r\n'
    (tmp_path / "a.csv").write_bytes(rows.encode())
    assert datasets.read_dataset(tmp_path / "a.csv") == ROWS


def test_cells_keep_their_meaning(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt,code\n12,007\n"[{""role"": ""user""}]",12')
    assert datasets.read_dataset(path, chat=True) == [
        {"prompt": [{"role": "user", "content": "12"}], "code": "007"},
        {"prompt": [{"role": "user"}], "code": "12"},
    ]
    path.write_text("prompt\nOne, two\n")
    assert datasets.read_dataset(path) == [{"prompt": "One, two"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}',
            "line 3: this is not JSON",
        ),
        ("a.jsonl", b'{"prompt": "a"}\n{"question": "b"}', "line 2: .*keys are 'question'"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": ""}]', "item 2 of the array: the prompt must be"),
        ("a.json", b'{"prompt": {"0": "a", "1": "b"}}', "line 1: .*orient='records'"),
        ("a.csv", b"prompt,answer\na,1\nb, c,2", "line 3: there are 3 values for 2 columns"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2', "line 2: .*check its quotes"),
        ("a.csv", b"question,answer\na,1", 'no column is called "prompt"'),
        ("a.csv", b"prompt\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.csv", b"prompt\n", "has no prompts"),
        ("a.csv", b",prompt\n0,\"[{'role': 'user', 'content': 'a'}]\"", "line 2: .*pandas"),
        ("a.csv", b"prompt\n\"[{'content': 'a', 'role': 'user'}\n {}]\"", "line 2: .*pandas"),
        ("a.jsonl", b"{\"prompt\": \"[{'role': 'user', 'content': 'a'}]\"}", "line 1: .*pandas"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jdelta.UsageError, match=f"{name}.*{message}"):
        datasets.read_dataset(tmp_path / name)


def test_it_says_which_type_each_column_got(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text('prompt,answer,level,topic\na,72,1,x\nb,"1,200",2,y')
    with caplog.at_level("INFO", "jdelta"):
        assert [row["answer"] for row in datasets.read_dataset(path)] == ["72", "1,200"]
    assert [(said.levelname, said.message.partition("column ")[2]) for said in caplog.records] == [
        ("WARNING", "'answer' is text in every row, since line 3 has '1,200'"),
        ("INFO", "'level' is numbers"),
        ("INFO", "'topic' is text"),
    ]


@pytest.mark.parametrize(
    "header", ["id,prompt\xa0,answer", "id;\tprompt;\tanswer", "\tprompt\tanswer"]
)
def test_space_around_a_header(tmp_path, header):
    delimiter = next(char for char in header if char in ",;\t")
    (path := tmp_path / "a.csv").write_text(f"{header}\n{delimiter.join('1a2')}")
    assert datasets.read_dataset(path)[0].items() >= {"prompt": "a", "answer": 2}.items()


def test_only_a_whole_list_of_messages_is_taken_for_one(tmp_path):
    chat = [{"name": "x", "role": "user", "content": "hi"}]
    texts = [json.dumps(chat), json.dumps(chat) + " in YAML is", '{"role": "admin"}', '[{"a": 1}]']
    (path := tmp_path / "a.json").write_text(json.dumps([{"prompt": text} for text in texts]))
    assert [row["prompt"] for row in datasets.read_dataset(path)] == [chat, *texts[1:]]


def test_a_column_with_no_name_is_kept_unless_it_may_be_the_spill_of_a_comma(tmp_path):
    (path := tmp_path / "a.csv").write_text(",prompt,\n0,a,\n")
    assert datasets.read_dataset(path) == [{"prompt": "a", "Unnamed: 0": 0}]
    path.write_text("prompt,answer,\nWhat is 1,000 + 1?,1001\n")
    with pytest.raises(jdelta.UsageError, match="line 2: there are 3 values for 2 columns"):
        datasets.read_dataset(path)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_the_prompts_may_be_in_another_column(tmp_path, suffix):
    rows = [{"question": "a?", "answer": 1}, {"question": "b?", "answer": None}]
    path = tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        table = "question,answer\na?,1\nb?,"
        path.write_text(table if suffix == "csv" else "\n".join(map(json.dumps, rows)))
    task, _ = recipe.load(None, {"dataset": str(path), "prompt_column": "Question", "chat": True})
    asked = [[{"role": "user", "content": row["question"]}] for row in rows]
    assert task.rows() == [row | {"prompt": x} for row, x in zip(rows, asked, strict=True)]
    with pytest.raises(jdelta.UsageError, match="--prompt-column names another"):
        datasets.read_dataset(path)


def test_parquet_has_messages_and_damage_is_named(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "text": "hi"}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert datasets.read_dataset(path) == rows
    with pytest.raises(jdelta.UsageError, match='rename the column "prompt"'):
        datasets.read_dataset(path, column="text")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(jdelta.UsageError, match=r"a\.parquet, reading it as Parquet failed"):
        datasets.read_dataset(path)


def test_a_file_of_settings_may_have_trls_and_tables(tmp_path):
    text = "use_vllm = true\nwarmup_ratio = 0.1\nnum_train_epochs = 2\nreport_to = 'none'\n"
    (path := tmp_path / "run.toml").write_text(text + "[chat_template_kwargs]\nthink = false")
    flags = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": '{"min_lr": 0}'}
    _, args = recipe.load(path, flags)
    assert (args.warmup_steps, args.max_steps, args.report_to) == (0.1, -1, ())
    assert args.chat_template_kwargs | args.lr_scheduler_kwargs == {"think": False, "min_lr": 0}


def test_the_built_in_task_is_evaluated_on_sums_that_it_never_trains_on():
    def pairs(rows):
        return {frozenset(re.findall(r"\d+", row["prompt"][0]["content"])) for row in rows}

    task, args = recipe.load(None, {"reward_weights": ["2"], "eval_on_start": True})
    held_out = pairs(task.eval_rows())
    assert len(held_out) == len(task.eval_rows()) == 100
    assert not held_out & pairs(task.rows())
    assert args.eval_strategy == "steps"
    weights = dict(zip(task.rewards(), args.reward_weights, strict=True))
    assert weights == {tasks.arithmetic_reward: 2, tasks.accuracy: 0}

    whole, args = recipe.load(None, {})
    assert pairs(whole.rows()) == held_out | pairs(task.rows())
    assert (whole.eval_rows(), args.eval_on_start) == (None, False)


def test_flags_override_the_file(tmp_path):
    (tmp_path / "score.py").write_text("def short(completions):\n    return [1]")
    text = f'dataset = "a.csv"\nreward = "{tmp_path}/score.py:short"\n'
    text += 'max-steps = 3\nbeta = 1\nmesh = "2x1"'
    (path := tmp_path / "run.toml").write_text(text, "utf-8-sig", newline="\r\n")
    task, args = recipe.load(path, {"max_steps": "7", "reward_weights": ["0.5"]})
    short = {"lr_scheduler_type": "constant_with_warmup", "max_completion_length": 256}
    assert args == GRPOConfig(max_steps=7, beta=1, mesh=(2, 1), reward_weights=(0.5,), **short)
    assert task.rewards()[0]([]) == [1]
    with pytest.raises(jdelta.UsageError, match="no function 'shorts'; did you mean 'short'"):
        recipe.Task(reward=(f"{tmp_path}/score.py:shorts",)).rewards()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte = 1e-5", "no setting 'learning_rte'; did you mean 'learning_rate'"),
        ("max_steps = 2.5", "max_steps cannot be 2.5"),
        ("learning_rate = nan", "learning_rate must be positive"),
        ("loss_type = 'ppo'", "loss_type cannot be 'ppo'"),
        ("num_generations = 5", "multiple of num_generations"),
        ("[grpo]\nbeta = 1", r"remove the heading \[grpo\]"),
        ("seed = 1\nbeta: 1", "line 2"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(jdelta.UsageError, match=message):
        recipe.load(tmp_path / "run.toml", {})


@pytest.mark.parametrize("kind", [list, iter])
def test_every_epoch_has_every_row_and_any_position_can_be_resumed(kind):
    def indices(position):
        rows = Dataset(kind([{"prompt": "?", "number": i} for i in range(5)]), seed=0).starting_at(
            position
        )
        return [drawn.row["number"] for drawn in itertools.islice(rows, 15 - position)]

    whole = indices(0)
    assert [sorted(whole[i : i + 5]) for i in (0, 5, 10)] == [list(range(5))] * 3
    assert (whole[:5] == whole[5:10]) == (kind is iter)
    assert indices(7) == whole[7:]


def test_an_endless_generator_takes_bounded_memory():
    drawn = Dataset(({"prompt": str(i) * 1000} for i in itertools.count()), seed=0).starting_at(0)
    tracemalloc.start()
    try:
        for _ in itertools.islice(drawn, 5000):
            pass
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_rows_that_cannot_be_pickled_are_repeated_too():
    rows = [{"prompt": "a", "check": lambda: 1}, {"prompt": "b"}]
    drawn = itertools.islice(Dataset(iter(rows), seed=0).starting_at(0), 4)
    assert [item.row for item in drawn] == rows * 2
