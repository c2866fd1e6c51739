"""TRL's settings: each is supported, ignored or refused, as the docs say."""

import dataclasses
import json
import pathlib
import re

import jax.numpy as jnp
import pytest

import jdelta
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo import learner
from jdelta.rl.grpo.checkpoint import TrainState
from jdelta.rl.grpo.config import Schedule
from tests.rl import fixed_batch

TRL = json.loads(fixed_batch.STORED.with_suffix(".json").read_text())
PAGE = pathlib.Path(__file__).parents[3] / "docs" / "trl.md"


def documented():
    rows = re.findall(r"^\| (supported|ignored|refused) \|(.*?)\|", PAGE.read_text(), re.MULTILINE)
    return [(name, fate) for fate, names in rows for name in re.findall(r"`(\w+)`", names)]


def fate(name, caplog):
    """What becomes of a value that no setting has: only one that is used gets as far as a check."""
    caplog.clear()
    try:
        args = GRPOConfig(**{name: "odd"} if name != "report_to" else {name: "wandb"})
    except jdelta.UsageError as error:
        signs = {"there is no setting": "unknown", "is not supported": "refused"}
        return next((fate for sign, fate in signs.items() if sign in str(error)), "supported")
    if f"ignored: {name!r}" in caplog.text:
        return "ignored"
    assert args != GRPOConfig()
    return "supported"


def test_the_table_in_the_docs_is_true_of_every_field(caplog):
    assert TRL["versions"]["trl"].startswith("1.20")
    assert sorted(documented()) == sorted((name, fate(name, caplog)) for name in TRL["GRPOConfig"])


def test_trls_own_defaults_are_taken_with_one_warning(caplog):
    args = GRPOConfig(**TRL["GRPOConfig"])
    (warning,) = caplog.messages
    assert all(f"'{name}'" in warning for name, fate in documented() if fate == "ignored")
    assert Schedule.of(args, rows=10).steps == 30
    assert dataclasses.replace(args) == args


def test_one_error_lists_all_that_would_change_the_result():
    with pytest.raises(jdelta.UsageError) as caught:
        GRPOConfig("out", delta=0.1, optim="lion_8bit", loss_type="sapo", use_vllm=True, betta=1)
    for part in ("delta=0.1", "optim='lion_8bit'", "not 'sapo'", "did you mean 'beta'"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report_to": "tensorbaord"}, "did you mean 'tensorboard'"),
        ({"max_steps": 0}, "at least 1"),
        ({"save_steps": 2.5}, "whole number or a share"),
        ({"adam_beta2": 1}, "below 1"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "either min_lr or min_lr_rate"),
        ({"lr_scheduler_kwargs": {"num_cycles": 2}}, "take nothing"),
        ({"chat_template_kwargs": "think"}, "must be a dict"),
        ({"warmup_ratio": 0.1, "warmup_steps": 5}, "set twice"),
    ],
)
def test_bad_values(options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        GRPOConfig(**options)


@pytest.mark.parametrize(("kind", "options"), fixed_batch.SCHEDULES.items())
def test_rates_and_adamw_are_those_of_transformers(kind, options):
    settings = {"lr_scheduler_type": kind, "learning_rate": 0.1, "max_steps": 10}
    args = GRPOConfig(**fixed_batch.ADAM | options | settings)
    rates = list(map(Schedule.of(args, None).rate, range(1, 11)))
    assert rates == pytest.approx(TRL["adamw"][kind]["rates"])
    state = TrainState({"w": jnp.ones(())}, jnp.int32(0), *[{"w": jnp.zeros(())}] * 2)
    for step, rate in enumerate(rates, 1):
        state = learner.adamw(args, state, {"w": jnp.float32(1 / step)}, rate)
    assert state.params["w"] == pytest.approx(TRL["adamw"][kind]["weight"], rel=1e-5)


def test_epochs_and_intervals():
    options = {"per_device_train_batch_size": 16, "num_iterations": 2, "num_train_epochs": 1.5}
    args = GRPOConfig(**options, save_strategy="epoch", logging_steps=0.25)
    schedule = Schedule.of(args, rows=11)
    assert (schedule.steps, schedule.epoch(5), schedule.log_every) == (15, 0.5, 4)
    due = [step for step in range(1, 16) if schedule.is_due(schedule.save_every, step - 1, step)]
    assert due == [10, 15]
