"""What a worker records for its drafter, and training it in the worker's own process."""

import contextlib

import jax
import numpy as np
import pytest

from benchmarks import job
from jdelta.drafter import stream
from jdelta.drafter.design import Design
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.config import Config
from jdelta.rl.rollout.engine import Engine
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.speculation import Speculation
from jdelta.rl.workers import tutor as tutoring
from tests.drafter.drafters import random_drafter
from tests.rl.samplers import MODEL, requests


def test_of_a_7b_rollout_only_a_buffers_worth_is_recorded():
    config = Config.from_hf(job.QWEN_7B)
    subject = tutoring.Subject("", 1, Design.third(config, 32000), config, np.dtype("bfloat16"))
    wanted = job.requests([32_000] * 256, 512, config.vocab)
    recording = tutoring.recording(subject, 32_000)
    tutoring.choose_recorded(subject, wanted, recording.rows, taken=0)
    tutoring.choose_recorded(subject, wanted[1::8], recording.rows, taken=14)
    chosen = [request for request in wanted if request.recorded]
    assert (recording.taps, recording.rows) == ((2, 14, 25, 28), 18)
    assert len({request.prompt for request in chosen}) == len(chosen) == 14
    assert sum(512 + request.recorded for request in chosen) * 4 * 3584 * 2 <= 1 << 30


@pytest.mark.slow
def test_a_tutor_trains_eagle3_beside_a_policy_on_two_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(tutoring, "_SHARE_SECONDS", np.inf)  # So only a turn's end publishes.
    policy, first = Policy(Checkpoint(MODEL), mesh=(1, 2)), random_drafter({})
    stream.publish(str(tmp_path), first)
    subject = tutoring.Subject(str(tmp_path), 60, first.design, policy.config, policy.dtype)
    with contextlib.closing(tutoring.Tutor(subject)) as tutor:
        speculation = Speculation(policy, tutor.eagle)
        engine = Engine(policy, speculation, max_batch=1)
        engine.recording = tutoring.recording(subject, 70)
        for _ in range(2):
            wanted = requests()
            tutoring.choose_recorded(subject, wanted, engine.recording.rows, taken=0)
            engine.run(wanted)
            tutor.observe(request.rollout() for request in wanted)
            tutor.begin_turn(tutoring.tables(policy.params))
            while tutor.update():
                pass
            speculation.use(tutor.eagle)
    version, shared = stream.Follower(str(tmp_path), first.design).newest()
    assert version == 2
    np.testing.assert_array_equal(shared.params["fc"], speculation.eagle.params["fc"])
    assert not np.array_equal(shared.params["fc"], first.params["fc"].astype("bfloat16"))
    assert {d for x in jax.tree.leaves(speculation.eagle) for d in x.devices()} == set(
        policy.mesh.devices.flat
    )
