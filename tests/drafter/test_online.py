"""What a worker records for its drafter, and training it in the worker's own process."""

import contextlib

import jax
import numpy as np
import pytest

from benchmarks import job
from jdelta.drafter import online
from jdelta.drafter.eagle import EagleConfig
from jdelta.drafter.online import (
    DrafterSubscriber,
    OnlineConfig,
    OnlineTrainer,
    policy_tables,
    publish_drafter,
)
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.speculation import Speculator
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.registry import read_config
from jdelta.rl.rollout.drafter_turns import choose_recorded, recording_for
from tests.drafter.drafters import random_drafter
from tests.engine.samplers import MODEL, requests


def test_of_a_7b_rollout_only_a_buffers_worth_is_recorded():
    config = read_config(job.QWEN_7B)
    settings = OnlineConfig("", 1, EagleConfig.eagle3(config, 32000), config, np.dtype("bfloat16"))
    wanted = job.requests([32_000] * 256, 512, config.vocab_size)
    recording = recording_for(settings, 32_000)
    choose_recorded(settings, wanted, recording.rows, taken=0)
    choose_recorded(settings, wanted[1::8], recording.rows, taken=14)
    chosen = [request for request in wanted if request.recorded]
    assert (recording.taps, recording.rows) == ((2, 14, 25, 28), 18)
    assert len({request.prompt for request in chosen}) == len(chosen) == 14
    assert sum(512 + request.recorded for request in chosen) * 4 * 3584 * 2 <= 1 << 30


@pytest.mark.slow
def test_eagle3_is_trained_beside_a_policy_on_two_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(online, "_SHARE_SECONDS", np.inf)  # So only a turn's end publishes.
    policy, first = Policy(HFCheckpoint(MODEL), mesh=(1, 2)), random_drafter({})
    publish_drafter(str(tmp_path), first)
    settings = OnlineConfig(str(tmp_path), 60, first.config, policy.config, policy.dtype)
    with contextlib.closing(OnlineTrainer(settings)) as trainer:
        speculation = Speculator(policy, trainer.eagle)
        engine = Engine(policy, speculation, max_batch=1)
        engine.recording = recording_for(settings, 70)
        for _ in range(2):
            wanted = requests()
            choose_recorded(settings, wanted, engine.recording.rows, taken=0)
            engine.run(wanted)
            trainer.observe(request.rollout() for request in wanted)
            trainer.begin_turn(policy_tables(policy.params))
            while trainer.update():
                pass
            speculation.use(trainer.eagle)
    version, shared = DrafterSubscriber(str(tmp_path), first.config).newest()
    assert version == 2
    np.testing.assert_array_equal(shared.params["fc"], speculation.eagle.params["fc"])
    assert not np.array_equal(shared.params["fc"], first.params["fc"].astype("bfloat16"))
    assert {d for x in jax.tree.leaves(speculation.eagle) for d in x.devices()} == set(
        policy.mesh.devices.flat
    )
