"""A run deletes and replaces only what it made, and knows what it was made from."""

import datetime
import json
import pathlib
import shutil

import pytest
import safetensors.numpy

import jdelta
from jdelta.interop import hf
from tests.engine.samplers import MODEL, with_tokenizer
from tests.rl.runs import ROWS, column, low_ids, train, trainer

pytestmark = pytest.mark.usefixtures("worker_thread", "one_batch_size", "no_figure")

RELEASED = pathlib.Path(__file__).parents[1] / "golden" / "v1"


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine\n")


def are_intact(folder, names):
    return all((folder / name).read_text() == "mine\n" for name in names)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "model/notes.txt",
        "drafter/notes.txt",
        "checkpoints/100/weights.pt",
        "metrics.jsonl",
        "run.png",
        "work/run",
        "jdelta-run.json",
    ],
)
def test_a_users_file_in_the_way_is_refused(tmp_path, name, resume):
    write(tmp_path, [name])
    with pytest.raises(jdelta.JdeltaError, match=name.partition("/")[0]):
        train(tmp_path, resume=resume)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    assert are_intact(tmp_path, [name])


def test_so_is_a_users_file_of_evaluations(tmp_path):
    write(tmp_path, ["evaluations.jsonl"])
    with pytest.raises(jdelta.UsageError, match=r"evaluations\.jsonl is not jdelta's"):
        train(tmp_path, eval_dataset=ROWS)


@pytest.mark.slow
def test_a_stopped_run_is_evaluated_and_saved_over_nobodys_weights(tmp_path):
    def stop(metrics):
        assert jdelta.Subscriber(tmp_path / "stream").sync().step == metrics["step"]
        if metrics["step"] == 4:
            raise KeyboardInterrupt

    run = trainer(tmp_path, on_step=stop, eval_dataset=ROWS)
    before = run.evaluate()["eval_reward"]
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert run.evaluate()["eval_reward"] > before
    for _ in range(2):
        run.save_model(tmp_path / "saved")
    newest = jdelta.Subscriber(tmp_path / "stream").sync().digest
    assert jdelta.digest(dict(hf.read(tmp_path / "saved"))) == newest
    write(tmp_path, ["saved/model-00001-of-00002.safetensors"])
    with pytest.raises(jdelta.UsageError, match="which jdelta did not write"):
        run.save_model(tmp_path / "saved")


@pytest.mark.slow
def test_a_users_files_in_and_around_a_run_are_kept_and_changes_are_named(tmp_path, caplog):
    around = ["work/README.md", "work/data/train.jsonl", "work/001/a", "metrics.new", "notes.txt"]
    write(tmp_path, around)
    settings = {"save_steps": 1, "save_total_limit": 1}
    train(tmp_path, max_steps=1, **settings)
    assert not caplog.messages
    within = ["model/README.md", "checkpoints/1/notes.txt", "checkpoints/9.orbax-checkpoint-tmp/a"]
    write(tmp_path, [*within, "model/config.json"])

    (tmp_path / "checkpoints" / "8.orbax-checkpoint-tmp" / "state").mkdir(parents=True)
    rows = [*ROWS[:-1], ROWS[-1] | {"bound": 47}]
    train(tmp_path, resume=True, rows=rows, max_steps=3, learning_rate=1e-3, **settings)
    assert are_intact(tmp_path, [*around, *within, "model/config.json.kept-1"])
    assert sorted(path.name[0] for path in (tmp_path / "checkpoints").iterdir()) == ["1", "3", "9"]
    assert [path.name for path in tmp_path.rglob("*.kept-*")] == ["config.json.kept-1"]
    newest = jdelta.Subscriber(tmp_path / "stream").sync().digest
    assert jdelta.digest(dict(hf.read(tmp_path / "model"))) == newest
    assert (
        "the dataset has other rows, or the same in another order; max_steps was 1 and is 3; "
        "learning_rate was 0.01 and is 0.001" in caplog.text
    )


@pytest.mark.slow
def test_a_released_run_goes_on_and_loses_nothing(tmp_path):
    shutil.copytree(RELEASED / "1", tmp_path / "checkpoints" / "1")
    shutil.copytree(MODEL, tmp_path / "model")
    write(tmp_path, ["model/notes.txt"])
    seed = json.loads((RELEASED / "1" / "progress" / "metadata").read_text())["seed"]
    assert column(train(tmp_path, resume=True, max_steps=2, seed=seed), "step") == [2]
    assert are_intact(tmp_path, ["model/notes.txt"])
    kept = tmp_path / "model" / "model.safetensors.kept-1"
    assert kept.read_bytes() == (MODEL / "model.safetensors").read_bytes()
    assert (tmp_path / "jdelta-run.json").exists()


@pytest.mark.slow
def test_resuming_names_another_model_reward_or_generator(tmp_path, caplog):
    def other(completion_ids, bound):
        return low_ids(completion_ids, bound)

    model = shutil.copytree(MODEL, tmp_path / "base")
    train(tmp_path / "run", model=model, rows=iter(ROWS), max_steps=2)
    (model / "generation_config.json").write_text("{}")
    rows = iter([ROWS[0], *ROWS[2:]])
    train(tmp_path / "run", other, resume=True, model=model, rows=rows, max_steps=2)
    for said in ("in 'generation_config.json'", "in 'low_ids', 'other'", "first 4 rows are not"):
        assert said in caplog.text


@pytest.mark.slow
def test_a_template_that_prints_the_date_gives_the_same_prompts_the_next_day(tmp_path, monkeypatch):
    template = "{{ messages[0].content }} {{ 'hi ' * (1 + strftime_now('%j') | int % 2) }}"
    model = with_tokenizer(tmp_path / "base", template)
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "bound": 48}]
    expected = train(tmp_path / "a", model=model, rows=rows, max_steps=2)
    train(tmp_path / "b", model=model, rows=rows, max_steps=1)

    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) + datetime.timedelta(1)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    monkeypatch.setattr("datetime.datetime", Tomorrow)
    found = train(tmp_path / "b", resume=True, model=model, rows=rows, max_steps=2)
    for name in ("num_tokens", "grad_norm"):
        assert column(found, name) == column(expected, name)


@pytest.mark.slow
@pytest.mark.parametrize("second", ["other", "first"])
def test_a_second_run_on_one_url_is_refused(tmp_path, second):
    def intrude(metrics):
        if metrics["step"] == 1:
            with pytest.raises(jdelta.ConflictError, match="another run is going on"):
                train(tmp_path / second, resume=True, url=str(tmp_path / "store"), max_steps=2)

    history = train(tmp_path / "first", on_step=intrude, url=str(tmp_path / "store"), max_steps=2)
    assert len(history) == 2


@pytest.mark.slow
def test_a_run_that_was_taken_for_dead_ends_with_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr("jdelta.rl.rollout.workers.mailbox.Mailbox.check_free", lambda _: None)

    def intrude(_):
        train(tmp_path / "second", url=str(tmp_path / "store"), max_steps=1)

    with pytest.raises(jdelta.ConflictError, match="another run has taken over"):
        train(tmp_path / "first", on_step=intrude, url=str(tmp_path / "store"))
    assert (tmp_path / "first" / "checkpoints" / "1").exists()


@pytest.mark.parametrize("size", [6, 10**7])
def test_a_bad_row_is_named_before_the_first_step(tmp_path, size):
    class Dataset:
        def __len__(self):
            return size

        def __iter__(self):
            return iter(ROWS)

        def __getitem__(self, index):
            return {"prompt": [5] * 5000} if index % 10 == 4 else ROWS[0]

    with pytest.raises(jdelta.UsageError, match=r"row \d*4 has 5000 tokens"):
        train(tmp_path / "run", rows=Dataset(), max_steps=100)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_row_that_is_never_drawn_and_a_head_that_is_said_to_be_tied(tmp_path, caplog):
    model = shutil.copytree(MODEL, tmp_path / "base")
    tensors = dict(hf.read(model))
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    config = hf.read_json(model / "config.json") | {"tie_word_embeddings": True}
    (model / "config.json").write_text(json.dumps(config))
    train(tmp_path / "run", model=model, rows=[*ROWS * 50, {"prompt": [5] * 5000}], max_steps=1)
    assert "row 300 has 5000 tokens" in caplog.text
    assert hf.read_json(tmp_path / "run" / "model" / "config.json")["tie_word_embeddings"] is False
