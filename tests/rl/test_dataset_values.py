"""A dataset's values arrive as they were written."""

import datetime
import decimal
import json
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

import jdelta
from jdelta import cli
from jdelta.rl import GRPOConfig, GRPOTrainer, Sampler, tasks
from tests.rl.agents import ask
from tests.rl.speakers import speaker

pytestmark = pytest.mark.usefixtures("worker_thread", "one_batch_size")

END = "<|im_end|>"
# It stops the run, as soon as it has been given every row.
RECORD = """
import pathlib, pickle
def record(completions, completion_ids, trainer_state, **columns):
    pathlib.Path(__file__).with_name("columns").write_bytes(pickle.dumps(columns))
    raise LookupError
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return speaker(tmp_path_factory.mktemp("speaker"), tasks.CHATML, [["Hi", END]], END)


@pytest.fixture
def arriving(model, tmp_path):
    """Gives the columns that a reward gets from a file, in `jdelta train`."""

    def run(path):
        (tmp_path / "record.py").write_text(RECORD)
        flags = {
            "model": model,
            "dataset": path,
            "eval-dataset": path,
            "reward": f"{tmp_path}/record.py:record",
            "output-dir": tmp_path / "run",
            "num-generations-eval": 1,
            "max-completion-length": 2,
        }
        command = ["train", "--eval-on-start", *(f"--{name}={x}" for name, x in flags.items())]
        with pytest.raises(LookupError):
            CliRunner().invoke(cli.app, command, catch_exceptions=False)
        columns = pickle.loads((tmp_path / "columns").read_bytes())
        return {"prompt": columns.pop("prompts")} | columns

    return run


def worked(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [*ask("?")["prompt"], calling, {"role": "tool", "content": "Done"}]


def arguments_in(prompts):
    return [prompt[1]["tool_calls"][0]["function"]["arguments"] for prompt in prompts]


TWO_TOOLS = [worked("add", a=1, b=2), worked("weather", place={"city": "Oslo"})]


def test_parquet_from_datasets(tmp_path, arriving):
    json_type, value = datasets.Json(), datasets.Value
    typed = {
        "answer": (json_type, [42, "Oslo"]),
        "exact": (json_type, [0.3, {"none": None}]),
        "cases": (datasets.List(json_type), [[{"a": 1}, {"b": "x"}], []]),
        "large": (datasets.LargeList(json_type), [[1], None]),
        "nested": ({"x": json_type, "y": value("int8")}, [{"x": [1, "a"], "y": None}, None]),
        "label": (datasets.ClassLabel(names=["no", "yes"]), [1, 0]),
        "grid": (datasets.Array2D((None, 2), "int32"), [[[1, 2]], [[3, 4], [5, 6]]]),
        "when": (value("timestamp[us]"), [datetime.datetime(2020, 1, 2, 3), None]),
        "day": (value("date32"), [datetime.date(2020, 1, 2), None]),
        "price": (value("decimal128(5, 2)"), [decimal.Decimal("1.10"), None]),
        "half": (value("float16"), [1.5, None]),
        "raw": (value("binary"), [b"\0\xff", b""]),
        "large_number": (value("int64"), [2**63 - 1, None]),
    }
    written = {name: values for name, (_, values) in typed.items()}
    features = datasets.Features({name: kind for name, (kind, _) in typed.items()})
    prompts = datasets.Dataset.from_dict({"prompt": TWO_TOOLS})
    table = datasets.concatenate_datasets(
        [prompts, datasets.Dataset.from_dict(written, features)], axis=1
    )
    table.to_parquet(path := tmp_path / "rows.parquet")
    found = arriving(path)
    assert arguments_in(found.pop("prompt")) == arguments_in(TWO_TOOLS)
    assert found == written
    loaded = datasets.Dataset.from_parquet(str(path), cache_dir=tmp_path)[:]
    assert [name for name in found if found[name] != loaded[name]] == [
        "exact"
    ]  # It rounds wrongly.


def test_parquet_from_pandas_and_a_map(tmp_path, arriving):
    """Maps came as pairs in apache/arrow#39010."""
    written = {
        "prompt": [" a ", "b\r\n"],
        "topic": ["x", "y"],
        "count": [2**60 + 1, None],
        "took": [datetime.timedelta(seconds=1), None],
        "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), None],
        "steps": [[1.5, 2.5], []],
    }
    frame = pd.DataFrame(written).astype({"topic": "category"})
    frame["count"] = pd.array(written["count"], "Int64")
    maps = [{"a": 1}, {"b": 2}]
    table = pa.Table.from_pandas(frame)
    table = table.append_column("info", pa.array(maps, pa.map_(pa.string(), pa.int64())))
    parquet.write_table(table, path := tmp_path / "rows.parquet")
    assert arriving(path) == written | {"info": maps}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_csv_from_pandas(tmp_path, arriving, newline):
    """From wireservice/csvkit#606, NVIDIA/cudf#1117 and huggingface/datasets#4467 too."""
    written = {
        "prompt": ["def f():\n    ", "1 + 1 = ", '"Hi," I said'],
        # The comma has it quoted. Python 3.11.7's writer leaves a bare carriage return unquoted.
        "answer": [" Paris", "a\r,b", "c\r\nd" if newline == "\n" else "c\nd"],
        "word": ["null", "NA", "None"],
        "code": ["007", "1", "2"],
        "share": [0.5, 0.00001, -np.inf],
        "is_hard": [True, False, None],
    }
    pd.DataFrame(written).to_csv(path := tmp_path / "rows.csv", index=False, lineterminator=newline)
    assert repr(arriving(path)) == repr(written)


def test_a_dataset_in_memory_loses_its_padding_and_keeps_a_null_that_was_written(model):
    def record(prompts):
        seen.extend(arguments_in(prompts))
        return [0] * len(prompts)

    seen = []
    padded = datasets.Dataset.from_dict({"prompt": TWO_TOOLS})
    features = datasets.Features({"prompt": datasets.List(datasets.Json())})
    in_json = datasets.Dataset.from_dict({"prompt": [worked("add", a=None)]}, features)
    args = GRPOConfig(num_generations_eval=1, max_completion_length=2)
    GRPOTrainer(model, record, args, padded).evaluate({"padded": padded, "json": in_json})
    assert seen == [*arguments_in(TWO_TOOLS), {"a": None}]


def prompt_ids(sampler, chat, **options):
    return sampler.generate(chat, max_new_tokens=1, **options)[0].prompt_ids


@pytest.mark.parametrize("written", ["call.arguments | tojson", '"" + call.arguments'])
def test_arguments_reach_a_template_in_the_form_that_it_takes(tmp_path, written):
    template = tasks.CHATML.replace(
        '{"name": call.name, "arguments": call.arguments} | tojson', f"({written})"
    )
    sampler = Sampler.from_pretrained(speaker(tmp_path, template, [["Hi", END]], END))
    in_text = worked("add")
    function = in_text[1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps({"a": 1})
    assert prompt_ids(sampler, in_text) == prompt_ids(sampler, worked("add", a=1))
    function["arguments"] = "{'a': 1}"
    with pytest.raises(jdelta.UsageError, match="arguments of a call to 'add' are not JSON"):
        prompt_ids(sampler, in_text)


def test_a_null_for_what_a_tool_does_not_take_is_padding(model):
    """`to_json` writes a table's padding out."""
    schema = {"name": "add", "description": "", "parameters": {"properties": {"a": {}, "b": {}}}}
    options = {"chat_template_kwargs": {"tools": [{"type": "function", "function": schema}]}}
    chats = [worked("add", a=1, b=None, city=None), worked("add", a=1, b=None), worked("add", a=1)]
    padded, own, fewer = (prompt_ids(Sampler.from_pretrained(model), x, **options) for x in chats)
    assert padded == own != fewer


def test_a_chat_is_rendered_as_often_whatever_its_length(model):
    class Counting(list):
        def __iter__(self):
            counts[-1] += 1
            return super().__iter__()

    counts = []
    sampler = Sampler.from_pretrained(model)
    schema = {"name": "f", "description": "", "parameters": {"properties": Counting()}}
    options = {"chat_template_kwargs": {"tools": [{"type": "function", "function": schema}]}}
    for calls in (1, 40):
        counts.append(0)
        prompt_ids(sampler, worked("f") * calls, **options)
    assert counts[0] == counts[1] > 0
