"""Real vLLM servers that follow a stream while they generate. `cpu_serving` has the stand-ins."""

import concurrent.futures
import contextlib
import http.client
import json
import subprocess
import sys
import threading

import msgspec
import pytest
import torch

import jdelta
from jdelta.format.manifest import ADAPTER_KEY
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, GRPOTrainer
from tests.engines import serving
from tests.engines.serving import PLUG_IN, PROMPT, ROUNDING, Run, Vllm, logprobs_error, regret
from tests.fleet import rollouts
from tests.servers import wait_for

# Defaults of a server's, which a greedy request does not feel, and no rollout may.
ODD_DEFAULTS = {"temperature": 0.1, "top_k": 3, "top_p": 0.5, "min_p": 0.3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving") / "model"
    serving.tiny_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def started_pair(model):
    """The first is run as on GPUs: its worker has a process, and its steps overlap."""
    as_on_gpus = ("--distributed-executor-backend", "mp", "--async-scheduling")
    both = (*PLUG_IN, "--logprobs-mode", "processed_logprobs")
    both += ("--override-generation-config", json.dumps(ODD_DEFAULTS))
    servers = [Vllm(model, *both, *flags) for flags in (as_on_gpus, ["--no-async-scheduling"])]
    try:
        yield [server.ready() for server in servers]
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def pair(started_pair):
    return [server.revive() for server in started_pair]


@pytest.fixture
def run(tmp_path):
    with contextlib.closing(Run(tmp_path / "stream")) as run:
        run.step()
        yield run


@pytest.fixture(params=[0, 1], ids=["worker apart", "worker within"])
def server(request, pair, run):
    """At the run's first version."""
    server = pair[request.param]
    assert sync(run, server).digest == run.digests[0]
    return server


def sync(run, server, **options):
    with jdelta.Fleet(run.url, [server.url], **options) as fleet:
        return fleet.sync()[0]


def speaks_as(run, version, tokens):
    """Whether the tokens are that version's, and would not have been those of the one before."""
    new, old = (regret(run.trees[v], PROMPT, tokens) for v in (version, version - 1))
    return new < ROUNDING < old


def is_ready(server):
    return (
        server.rpc("has_incomplete_weight_update") == "False" and not server.status()["is_paused"]
    )


@contextlib.contextmanager
def traffic(server):
    """Sends one request after another. Yields their answers so far, and raises if any fails."""
    answers, stop = [], threading.Event()

    def send():
        while not stop.wait(0.05):
            answers.append(server.generate())

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield answers
        finally:
            stop.set()
            sending.result()


def test_two_servers_follow_a_stream_while_one_is_killed_and_restarted(tmp_path, pair, run):
    steady, unlucky = pair
    command = [sys.executable, "-m", "jdelta", "follow", "stream"]
    command += ["--vllm", steady.url, "--vllm", unlucky.url]
    log = tmp_path / "follow.log"

    def wait_until_current(server, times=1):
        version = len(run.trees) - 1
        line = f"{server.url} has version {version} (step {10 * version}), with digest "
        wait_for(lambda: log.read_text().count(line + run.digests[-1]) >= times, line, 400)

    with log.open("w") as output, traffic(steady) as answers:
        variables = serving.environment(tmp_path)
        follower = subprocess.Popen(
            command, cwd=tmp_path, env=variables, stdout=output, stderr=output
        )
        try:
            with traffic(unlucky):
                for _ in range(3):
                    wait_until_current(steady)
                    wait_until_current(unlucky)
                    run.step()
            unlucky.kill()
            for _ in range(2):
                run.step()
                wait_until_current(steady)
            wait_for(lambda: f"{unlucky.url}: it cannot be reached" in log.read_text(), "a report")
            unlucky.start()
            wait_until_current(unlucky)  # With no new version to prompt it.
        finally:
            follower.terminate()
            follower.wait()
    print(log.read_text())
    assert follower.returncode == 0
    assert answers
    assert f"{steady.url}:" not in log.read_text()
    for server in pair:
        assert server.status()["digest"] == run.digests[-1]
        assert speaks_as(run, 5, server.generate()[0])
        assert json.loads(server.ask("weight_info")[1]) == {"weight_version": "5"}
        assert is_ready(server)


@pytest.mark.parametrize("how", ["fleet", "routes"])
def test_a_prefix_that_old_weights_cached_is_not_reused(run, server, how):
    server.generate()
    assert server.generate()[1] > 0
    run.step()
    if how == "fleet":
        assert sync(run, server).error is None
    else:
        for route in ("pause?mode=keep&clear_cache=false", "start_weight_update"):
            server.post(route)
        server.post("update_weights", update_info={"step": 10, "digest": run.digests[1]})
        for route in ("finish_weight_update", "resume"):
            server.post(route)
    tokens, cached = server.generate()
    assert cached == 0
    assert speaks_as(run, 1, tokens)


def test_the_cache_is_kept_on_request(run, server):
    server.generate()
    run.step()
    assert sync(run, server, keep_cache=True).digest == run.digests[1]
    assert server.generate()[1] > 0


def test_a_request_in_flight_goes_on_with_the_new_weights(run, server):
    run.step()
    tokens, (old, new) = server.generate_around(lambda: sync(run, server))
    assert (old["version"], new["version"]) == ("0", "1")
    before, after = tokens[: new["start"]], tokens[new["start"] :]
    assert regret(run.trees[0], PROMPT, before) < ROUNDING
    assert regret(run.trees[1], PROMPT + before, after) < ROUNDING
    assert regret(run.trees[0], PROMPT + before, after) > ROUNDING


def test_a_caller_that_dies_in_an_update_leaves_the_server_serving(run, server):
    """The version appears only after the caller has gone, so until then the server is paused."""
    body = {"method": "jdelta_update", "kwargs": {"version": 1, "timeout": 300}}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/collective_rpc", json.dumps(body))
    server.ask("health")  # By its answer, the server has read the request before it.
    connection.close()
    run.step()
    wait_for(lambda: server.status()["digest"] == run.digests[1], "the update")
    assert is_ready(server)


def test_a_failed_update_is_undone_and_the_server_serves_on(run, server):
    before = server.generate()[0]
    run.step()
    with run.unreadable():
        report = sync(run, server)
    assert (report.state, report.version, report.digest) == ("failed", 0, run.digests[0])
    assert "missing" in report.error
    assert is_ready(server)
    assert server.generate()[0] == before
    assert sync(run, server).digest == run.digests[1]


def test_a_version_with_another_digest_is_refused_before_it_is_written(run, server):
    run.step()
    info = {"version": 1, "digest": run.digests[0]}
    status, text = server.ask("collective_rpc", {"method": "jdelta_update", "kwargs": info})
    assert status == 500
    assert f"has digest {run.digests[1]}, and {run.digests[0]} was expected" in text
    assert server.status()["version"] == 0
    assert is_ready(server)


def test_a_pause_and_a_session_that_others_began_are_respected(run, server):
    server.post("pause?mode=keep")
    server.post("start_weight_update")
    run.step()
    report = sync(run, server)
    assert (report.state, report.digest) == ("paused", run.digests[1])
    assert server.status()["is_paused"]
    server.post("resume")
    assert is_ready(server)


def test_weights_that_are_asleep_are_left_alone(run, server):
    run.step()
    server.post("start_weight_update")
    server.post("sleep?level=1")
    for route, body in [
        ("update_weights", {"update_info": {}}),
        ("collective_rpc", {"method": "jdelta_stage", "kwargs": {"version": 1}}),
        ("collective_rpc", {"method": "jdelta_update"}),
    ]:
        assert "the weights are asleep" in server.ask(route, body)[1]
    report = sync(run, server)
    assert (report.state, report.version, report.failures) == ("asleep", 0, 0)

    server.post("wake_up?tags=weights")
    server.post("update_weights", update_info={})  # The refusal did not end the session.
    server.post("finish_weight_update")
    assert server.status()["is_paused"]
    server.post("wake_up")
    assert speaks_as(run, 1, server.generate()[0])


def test_weights_that_are_not_whole_serve_nothing_until_an_update_succeeds(run, server):
    server.post("sleep?level=2")
    server.post("wake_up")
    assert server.ask("v1/completions", serving.request())[0] == 503
    run.step()
    with run.unreadable():
        assert "It serves nothing until an update succeeds" in sync(run, server).error
    server.post("init_weight_transfer_engine", init_info={"url": run.url})
    assert "stays paused until a weight update succeeds" in server.ask("resume", {})[1]
    assert server.ask("v1/completions", serving.request())[0] == 503

    report = sync(run, server)
    assert (report.state, report.digest) == ("serving", run.digests[1])
    assert speaks_as(run, 1, server.generate()[0])


def test_weights_that_vllm_has_reset_are_loaded_again(run, server):
    server.post("weight_checker", action="reset")
    assert server.ask("v1/completions", serving.request())[0] == 503
    assert sync(run, server).state == "serving"
    assert regret(run.trees[0], PROMPT, server.generate()[0]) < ROUNDING


def test_through_the_llm_class(tmp_path, model):
    with contextlib.closing(Run(tmp_path / "stream", codec="compact")) as run:
        for _ in range(3):
            run.step()
    command = [sys.executable, "-m", "tests.engines.through_llm", model, run.url]
    output = subprocess.check_output(command, env=serving.environment(model.parent), text=True)
    seen = json.loads(output.splitlines()[-1])
    for version, (first, second) in enumerate(seen["updates"]):
        assert speaks_as(run, version, first["tokens"])
        assert first["cached"] == 0 < second["cached"]
        assert first["version"] == str(version)
    assert seen["discarded at first"]["reason"] == "error"
    assert seen["prefetched asleep"] == [None]
    assert "the weights are asleep" in seen["update asleep"]
    assert (seen["discarded"]["reason"], seen["discarded"]["tokens"]) == ("error", [])
    assert speaks_as(run, 1, seen["reloaded"]["tokens"])


def publish_adapter(run):
    """Publishes a random LoRA, and returns the model's weights with that merged into them."""
    merged, adapter = serving.tiny_model().float().state_dict(), {}
    torch.manual_seed(len(run.trees))
    for name, weight in merged.items():
        if name.endswith(("v_proj.weight", "down_proj.weight")):
            rows, columns = weight.shape
            a, b = (torch.randn(shape).div(6).bfloat16() for shape in ((8, columns), (rows, 8)))
            prefix = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
            weight += b.float() @ a.float()
    config = {
        "peft_type": "LORA",
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["v_proj", "down_proj"],
    }
    run.publish(adapter, {ADAPTER_KEY: config})
    return merged


@pytest.fixture(scope="module")
def lora_server(model):
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_API_KEY": "open sesame"}
    server = Vllm(model, "--enable-lora", "--no-async-scheduling", **variables)
    try:
        yield server.ready()
    finally:
        server.kill()


def test_each_version_of_an_adapter_is_loaded_while_requests_run(
    tmp_path, lora_server, monkeypatch
):
    server, run = lora_server, Run(tmp_path / "stream")
    merged = [publish_adapter(run) for _ in range(2)]
    run.close()
    assert "set VLLM_API_KEY" in sync(run, server, adapter_dir=tmp_path / "adapters").error
    monkeypatch.setenv("VLLM_API_KEY", "open sesame")
    with jdelta.Fleet(run.url, [server.url], adapter_dir=tmp_path / "adapters") as fleet:
        assert fleet.sync(0)[0].digest == run.digests[0]
        assert regret(merged[0], PROMPT, server.generate(model="policy")[0]) < ROUNDING
        assert server.generate(model="policy")[1] > 0

        server.generate_around(fleet.sync, model="policy", count=300)
        tokens, cached = server.generate(model="policy")
        assert cached == 0
        assert regret(merged[1], PROMPT, tokens) < ROUNDING < regret(merged[0], PROMPT, tokens)

        server.post("v1/unload_lora_adapter", lora_name="policy")  # As a restart would.
        server.post("sleep?level=1")
        assert (fleet.sync()[0].state, fleet.reports[0].version) == ("asleep", None)
        server.post("wake_up")
        assert fleet.sync()[0].digest == run.digests[1]
        assert server.generate(model="policy")[0] == tokens


def test_a_server_that_lacks_a_flag_is_told_which(run, lora_server):
    assert """--weight-transfer-config '{"backend": "jdelta"}'""" in sync(run, lora_server).error
    with jdelta.Fleet(run.url, [f"{lora_server.url}/no/routes"]) as fleet:
        assert "VLLM_SERVER_DEV_MODE=1" in fleet.sync()[0].error


@contextlib.contextmanager
def sampling_on(servers, run, model, eos=(), **settings):
    """Yields rollouts at the run's first version."""
    checkpoint = HFCheckpoint(model)
    checkpoint.eos_ids = frozenset(eos)
    urls = [server.url for server in servers]
    with contextlib.closing(rollouts.Rollouts(run.url, urls, checkpoint, **settings)) as started:
        started.load(0)
        yield started


def test_rollouts_are_seeded_samples_with_the_trainers_logprobs(model, pair, run):
    run.step()
    with sampling_on(pair, run, model, temperature=0.5) as started:
        turns = [started.turn(episode, group=episode % 2, tokens=70) for episode in range(3)]
    assert turns[0].token_ids == turns[2].token_ids != turns[1].token_ids
    assert turns[0].sampler == turns[2].sampler != turns[1].sampler
    for turn in turns:
        assert (turn.versions, turn.weights.digest) == ([0] * 70, run.digests[0])
        assert logprobs_error(run.trees[0], rollouts.PROMPT, turn, 0.5) < ROUNDING
        assert regret(run.trees[0], rollouts.PROMPT, turn.token_ids) > 10 * ROUNDING

    tokens = turns[0].token_ids
    with sampling_on(pair[:1], run, model, eos=[tokens[5]], temperature=0.5) as started:
        turn = started.turn(tokens=70)
    assert (turn.token_ids, turn.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


def test_a_rollout_spans_an_update_and_a_release_aborts_one(model, pair, run):
    server, metric = pair[1], pair[1].metric
    run.step()
    generated = metric("generation_tokens_total")
    with sampling_on([server], run, model) as started:
        kept, released = started.begin(0, tokens=400), started.begin(1, tokens=2000)
        wait_for(lambda: metric("num_requests_running") == 2, "both requests")
        started.load(1)
        started.release(1)
        turn = kept.result()
        wait_for(lambda: not metric("num_requests_running"), "an idle server")
    old = turn.versions.count(0)
    assert released.cancelled()
    assert 400 < metric("generation_tokens_total") - generated < 2000
    assert (turn.versions[old:], turn.weights.digest) == ([1] * (400 - old), run.digests[1])
    late = msgspec.structs.replace(
        turn, token_ids=turn.token_ids[old:], logprobs=turn.logprobs[old:]
    )
    prompt = [*rollouts.PROMPT, *turn.token_ids[:old]]
    assert logprobs_error(run.trees[1], prompt, late) < ROUNDING


def test_a_server_that_cannot_give_a_run_its_rollouts_says_why(model, pair, run, monkeypatch):
    monkeypatch.setattr("jdelta.rl.rollout.vllm.LOOK_SECONDS", 0.05)
    for settings, tokens, message in [
        ({"top_p": 0.9}, 8, "start it with --logprobs-mode raw_logprobs"),
        ({}, 3000, "all servers refuse a turn.*max_model_len=2048"),
    ]:
        with (
            sampling_on(pair[:1], run, model, **settings) as started,
            pytest.raises(jdelta.UsageError, match=message),
        ):
            started.turn(tokens=tokens)


def test_rollouts_of_an_adapter_have_raw_logprobs(tmp_path, model, lora_server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "open sesame")
    monkeypatch.setattr("jdelta.rl.rollout.vllm.LOOK_SECONDS", 0.05)
    with contextlib.closing(Run(tmp_path / "stream")) as run:
        merged = [publish_adapter(run) for _ in range(2)]
    settings = {"top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.3}
    settings["adapter_dir"] = tmp_path / "adapters"
    with sampling_on([lora_server], run, model, **settings) as started:
        for version, weights in enumerate(merged):
            started.load(version)
            turn = started.turn(tokens=20)
            assert (turn.versions, turn.weights.digest) == ([version] * 20, run.digests[version])
            assert logprobs_error(weights, rollouts.PROMPT, turn) < ROUNDING
    with (
        sampling_on([lora_server], run, model, temperature=0.7, adapter_dir=tmp_path) as started,
        pytest.raises(jdelta.UsageError, match="--logprobs-mode processed_logprobs"),
    ):
        started.turn()


# These come last, so that no later test has to wait for the killed server to start again.
@pytest.mark.parametrize(("temperature", "steps", "kill_after"), [(1.0, 2, None), (0.6, 5, 2)])
def test_a_run_trains_against_two_servers_and_outlives_one(
    tmp_path, model, pair, caplog, temperature, steps, kill_after
):
    steady, unlucky = pair
    batches, killings = [], []

    def kill_in_a_turn():
        wait_for(lambda: unlucky.metric("num_requests_running"), "a turn")
        unlucky.kill()

    def low_ids(completion_ids):
        batches.append(completion_ids)
        if len(batches) == kill_after:
            wait_for(lambda: not unlucky.metric("num_requests_running"), "an idle server")
            killings.append(pool.submit(kill_in_a_turn))
        return [sum(token < 50 for token in ids) / len(ids) for ids in completion_ids]

    args = GRPOConfig(
        output_dir=str(tmp_path),
        vllm_servers=[server.url for server in pair],
        temperature=temperature,
        max_steps=steps,
        learning_rate=3e-3,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=24,
    )
    rows = [{"prompt": [5 + index, 6, 7]} for index in range(10)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        history = GRPOTrainer(model, low_ids, args, rows).train()
        assert [killing.result() for killing in killings] == [None] * bool(kill_after)

    history = [step for step in history if "reward" in step]
    digests = [step["sync/trainer_digest"] for step in history]
    assert [step["sync/sampler_digest"] for step in history] == digests
    assert len(set(digests)) == steps
    assert all(len(set(map(tuple, batch))) == 8 for batch in batches)
    differences = [step["sampling/sampling_logp_difference/mean"] for step in history]
    assert all(0 < difference < ROUNDING / 2 for difference in differences)

    def sampled_on(server):
        key = f"workers/{server.url.removeprefix('http://')}/busy"
        return [key in step for step in history]

    assert sampled_on(steady) == [True] * steps
    assert (sampled_on(unlucky)[:2], sampled_on(unlucky)[-1]) == ([True] * 2, not kill_after)
    assert caplog.text.count(f"{unlucky.url}: ") == bool(kill_after)
