"""The vLLM backend, against fake servers. `tests/engines/test_serving.py` has real ones."""

import contextlib
import math
import shutil
import threading

import numpy as np
import psutil
import pytest

import jdelta
from jdelta.format.manifest import ADAPTER_KEY
from jdelta.models.huggingface import HFCheckpoint
from jdelta.vllm.protocol import STATUS, UPDATE
from tests.engine import samplers
from tests.fleet import fakes
from tests.fleet.fakes import made_up
from tests.fleet.rollouts import PROMPT, Rollouts
from tests.models.tiny import REFERENCE
from tests.servers import wait_for
from tests.sync.streams import publish

TREES = [{"w": np.full(64, value, np.float32)} for value in range(4)]
DIGESTS = list(map(jdelta.digest, TREES))
COMPLETIONS = "/v1/completions"


@pytest.fixture(autouse=True)
def frequent_looks(monkeypatch):
    monkeypatch.setattr("jdelta.fleet.fleet.CHECK_SECONDS", 0.02)
    monkeypatch.setattr("jdelta.rl.rollout.vllm.LOOK_SECONDS", 0.02)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def servers():
    with fakes.running(2) as started:
        yield started


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    publish(folder, TREES)
    return folder


def tiny_checkpoint():
    checkpoint = HFCheckpoint(samplers.MODEL)
    checkpoint.eos_ids = frozenset([1, 2])
    return checkpoint


@pytest.fixture
def start(stream, servers):
    """Starts a run at a version, by default on both servers."""
    with contextlib.ExitStack() as stack:

        def start(on=servers, version=0, stream=stream, checkpoint=None, **options):
            urls = [getattr(server, "url", server) for server in on]
            run = Rollouts(stream, urls, checkpoint or tiny_checkpoint(), **options)
            stack.callback(run.close)
            run.load(version)
            return run

        yield start


def said(weights, first=0, end=8):
    return [made_up(weights, len(PROMPT) + index) for index in range(first, end)]


def name(server):
    return server.url.removeprefix("http://")


def hold(run, server):
    """Begins a turn, which the server holds after some tokens."""
    server.hold_at, count = 5, len(server.requests)
    future = run.begin()
    wait_for(lambda: len(server.requests) > count, "the request")
    return future


def wait_for_looks(run, count):
    """Waits until a held turn has tokens that count."""
    (replica, *_) = run.backend._replicas
    wait_for(lambda: any(x.turn.verified == count for x in replica.streams.copy()), "a look")


def test_a_turn_has_the_experts_of_a_server_that_gives_them(start, servers, caplog):
    checkpoint = HFCheckpoint(REFERENCE / "qwen3_moe")  # Its second layer is dense.
    checkpoint.eos_ids = frozenset()
    routes = np.random.default_rng(0).integers(6, size=(len(PROMPT) + 7, 3, 2), dtype=np.int32)
    servers[0].routes = lambda tokens: routes[:tokens]
    turn = start(on=servers[:1], checkpoint=checkpoint).turn()
    assert turn.logprobs == [-token / 8 for token in said(DIGESTS[0])]
    assert turn.routes == routes[:, [0, 2]].astype(np.uint8).tobytes()
    assert not caplog.messages
    assert start(on=servers[1:], checkpoint=checkpoint).turn().routes == b""
    assert "--enable-return-routed-experts" in caplog.text


def test_a_turn_has_the_version_that_was_loaded_and_no_newer(start, servers):
    servers[0].set(version=3, digest=DIGESTS[3])  # From an earlier attempt at the run.
    run = start(version=1)
    for version in (1, 2):
        run.load(version)
        for turn in (run.turn(0), run.turn(1)):
            assert turn.token_ids == said(DIGESTS[version])
            assert turn.logprobs == [-token / 8 for token in turn.token_ids]
            assert (turn.versions, turn.finish_reason, turn.steps) == ([version] * 8, "length", 8)
            assert (turn.weights.version, turn.weights.digest) == (version, DIGESTS[version])
            assert turn.seconds.busy > 0
    assert [server.status.version for server in servers] == [2, 2]
    assert sorted(run.joined) == sorted(f"{x.url}, where vLLM serves fake" for x in servers)


def test_a_turn_in_flight_moves_to_a_new_version(start, servers):
    run = start(servers[:1])
    future = hold(run, servers[0])
    wait_for_looks(run, 4)
    run.load(1)
    run.turn(1, tokens=1)
    servers[0].hold_at = None
    turn = future.result()
    assert turn.token_ids == said(DIGESTS[0], 0, 5) + said(DIGESTS[1], 5)
    assert (turn.versions, turn.weights.digest) == ([0] * 5 + [1] * 3, DIGESTS[1])


def test_every_sampling_field_is_sent_and_each_turn_has_its_own_seed(start, servers):
    settings = {"top_k": 7, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    run = start(servers[:1], **settings)
    for group, sample, completion in [(0, 0, []), (0, 0, []), (0, 1, []), (1, 0, []), (0, 0, [9])]:
        run.turn(0, group, sample, completion)
        run.release(0)
    start(servers[1:], seed=2).turn()
    seeds = [body["seed"] for server in servers for body in server.requests]
    assert (seeds[0], len(set(seeds))) == (seeds[1], 5)
    assert all(0 <= seed < 2**63 for seed in seeds)
    expected = settings | {"prompt": [*PROMPT, 9], "max_tokens": 8, "temperature": 1.0}
    expected |= {"stop_token_ids": [1, 2], "ignore_eos": True, "watermarking": False}
    expected |= {"presence_penalty": 0, "frequency_penalty": 0, "model": None}
    assert servers[0].requests[-1].items() >= expected.items()
    neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert servers[1].requests[0].items() >= neutral.items()


def test_a_turn_ends_with_its_eos_or_the_token_that_completes_a_stop_string(
    tmp_path, start, servers
):
    checkpoint = HFCheckpoint(samplers.with_tokenizer(tmp_path / "model", eos="<end>"))
    run = start(servers[:1], checkpoint=checkpoint, stop=("hi us", "<s>"))
    for script, kept in [([4, 6, 4, 5], 3), ([6, 1, 5], 2), ([6, 3, 5], 2)]:
        servers[0].script = script
        turn = run.turn(completion=[6, 4])  # What an earlier turn said stops nothing.
        assert (turn.token_ids, turn.finish_reason) == (script[:kept], "stop")
        assert len(turn.logprobs) == len(turn.versions) == kept


@pytest.mark.parametrize(
    ("mode", "settings", "flag"),
    [
        ("raw_logprobs", {"top_p": 0.9}, None),
        ("processed_logprobs", {}, None),
        ("processed_logprobs", {"temperature": 0.7}, None),
        ("raw_logprobs", {"temperature": 0.7}, "processed_logprobs"),
        ("processed_logprobs", {"top_k": 5}, "raw_logprobs"),
        ("processed_logprobs", {"repetition_penalty": 1.1}, "raw_logprobs"),
        ("raw_logits", {}, "raw_logprobs"),
        ("processed_logits", {"temperature": 0.7}, "processed_logprobs"),
    ],
)
def test_a_server_whose_logprobs_would_be_wrong_is_told_its_flag(
    start, servers, mode, settings, flag
):
    servers[0].logprobs_mode = mode
    run = start(servers[:1], **settings)
    if flag:
        with pytest.raises(jdelta.UsageError, match=f"returns {mode}.*--logprobs-mode {flag}"):
            run.turn()
        assert not servers[0].requests
    else:
        assert max(run.turn().logprobs) < 0


def test_logprobs_that_no_mode_gives_are_refused_or_nan(start):
    with pytest.raises(jdelta.UsageError, match="vllm_importance_sampling_correction=False"):
        start(temperature=0.7, min_p=0.1)
    run = start(temperature=0.7, min_p=0.1, vllm_importance_sampling_correction=False)
    assert list(map(math.isnan, run.turn().logprobs)) == [True] * 8


def test_groups_stay_together_and_are_balanced_though_one_server_updates_last(start, servers):
    go_on = threading.Event()
    servers[1].before[UPDATE] = go_on.wait
    run = start()
    futures = [run.begin(episode, episode // 3, episode % 3) for episode in range(12)]
    wait_for(lambda: sum(future.done() for future in futures) == 6, "the first server's turns")
    go_on.set()
    homes = [future.result().sampler for future in futures]
    assert homes == [name(servers[episode // 3 % 2]) for episode in range(12)]
    for episode in (0, 1, 2, 6, 7, 8):  # The first server is now idle.
        run.release(episode)
    assert run.turn(3, 1, completion=[9]).sampler == name(servers[1])
    assert run.turn(12).sampler == name(servers[0])


def test_no_pool_of_connections_limits_a_batch(start, servers):
    servers[0].hold_at = 0
    run = start(servers[:1])
    futures = [run.begin(episode, tokens=1) for episode in range(150)]
    wait_for(lambda: len(servers[0].requests) == 150, "all the requests")
    servers[0].hold_at = None
    assert [future.result().token_ids for future in futures] == [said(DIGESTS[0], 0, 1)] * 150


def test_a_turn_goes_on_elsewhere_when_its_server_dies_and_the_server_rejoins(
    start, servers, caplog
):
    unlucky, steady = servers
    run = start()
    future = hold(run, unlucky)
    wait_for_looks(run, 4)
    unlucky.stop()
    turn = future.result()
    assert (turn.token_ids, turn.sampler) == (said(DIGESTS[0]), name(steady))
    assert steady.requests[0]["prompt"] == [*PROMPT, *turn.token_ids[:4]]
    run.load(1)
    unlucky.hold_at = None
    unlucky.start()
    wait_for(lambda: len(run.joined) == 3, "its return")
    turn = run.turn(1)
    assert (turn.token_ids, turn.sampler) == (said(DIGESTS[1]), name(unlucky))
    assert [x.message.split(": ")[0] for x in caplog.records] == [unlucky.url]


@pytest.mark.parametrize("symptom", ["silence", "no tokens"])
def test_a_turn_goes_on_elsewhere_when_its_server_hangs(
    start, servers, caplog, monkeypatch, symptom
):
    monkeypatch.setattr("jdelta.rl.rollout.vllm._STALL_TIMEOUTS", 2)
    run = start(worker_timeout=0.5)
    wait_for(lambda: len(run.joined) == 2, "both servers")
    future = hold(run, servers[0])
    if symptom == "silence":
        servers[0].hang_at(STATUS)
    servers[0].hang_at(COMPLETIONS)
    turn = future.result()
    assert (turn.token_ids, turn.sampler) == (said(DIGESTS[0]), name(servers[1]))
    expected = "did not answer within" if symptom == "silence" else "has sampled nothing for"
    assert f"{servers[0].url}: it {expected}" in caplog.text


def test_a_server_that_is_slow_to_update_is_passed_over(start, servers):
    servers[0].hang_at(UPDATE)
    assert start(worker_timeout=0.5).turn().sampler == name(servers[1])


@pytest.mark.parametrize(
    ("version", "digest", "label"),
    [(None, None, "default"), (1, "0" * 32, "1"), (0, DIGESTS[0], "0"), (3, DIGESTS[3], "3")],
    ids=["restarted", "another stream", "older", "newer"],
)
def test_nothing_is_kept_that_other_weights_sampled(start, servers, version, digest, label):
    server = servers[0]
    run = start([server], version=1)

    def replace_weights():
        del server.before[COMPLETIONS]
        server.before[UPDATE] = lambda: wait_for(lambda: server.aborted, "the abort")
        server.set(version=version, digest=digest)
        server.weight_version, server.hold_at = label, 5

    run.turn()
    server.before[COMPLETIONS] = replace_weights
    future = run.begin()
    wait_for(lambda: server.aborted, "the abort")
    server.hold_at = None
    turn = future.result()
    assert (turn.token_ids, turn.weights.digest) == (said(DIGESTS[1]), DIGESTS[1])
    assert server.requests[-1]["prompt"] == list(PROMPT)


def test_tokens_with_another_versions_label_are_refused(start, servers):
    run = start(servers[:1])
    run.turn()
    servers[0].weight_version = "3"
    with pytest.raises(jdelta.UsageError, match="it sampled with '3', not version 0"):
        run.turn()


def test_with_no_server_ready_it_waits_and_says_so(start, servers, caplog, monkeypatch):
    monkeypatch.setattr("jdelta.notices.PATIENCE_SECONDS", 0.01)
    servers[0].fail_at(STATUS, "Bad Gateway", status=502)
    servers[1].stop()
    future = start().begin()
    wait_for(lambda: servers[0].calls.count(STATUS) > 3, "several attempts")
    wait_for(lambda: "no vLLM server is ready; waiting for one" in caplog.text, "a warning")
    servers[1].start()
    assert future.result().sampler == name(servers[1])


@pytest.mark.parametrize(
    ("route", "status", "message", "expected"),
    [
        (STATUS, 500, f"no attribute {STATUS}", "it is not running jdelta's plug-in"),
        (UPDATE, 500, "the stream has tensors \x1b[2J", r"the stream has tensors \\x1b\[2J"),
        ("/v1/models", 401, "Unauthorized", "set VLLM_API_KEY"),
        (COMPLETIONS, 307, "moved", "moved"),
    ],
)
def test_a_server_that_can_never_work_ends_the_run(
    start, servers, route, status, message, expected
):
    servers[0].fail_at(route, message, status)
    servers[1].hold_at = 0
    run = start()
    for _ in range(2):
        with pytest.raises(jdelta.UsageError, match=f"{servers[0].url} cannot sample.*{expected}"):
            run.turn()


def test_a_server_that_has_worked_ends_the_run_only_if_no_other_can(start, servers):
    run = start()
    wait_for(lambda: len(run.joined) == 2, "both servers")
    servers[0].fail_at(UPDATE, "no room")
    run.load(1)
    wait_for(lambda: servers[0].calls.count(UPDATE) > 4, "several attempts")
    assert run.turn().sampler == name(servers[1])
    servers[1].fail_at(UPDATE, "no room")
    run.load(2)
    with pytest.raises(jdelta.UsageError, match="no room"):
        run.turn()


def test_a_turn_that_is_refused_goes_elsewhere_until_all_have_refused(start, servers):
    run = start()
    wait_for(lambda: len(run.joined) == 2, "both servers")
    servers[0].fail_at(COMPLETIONS, "max_model_len is 4", 400)
    assert run.turn().sampler == name(servers[1])
    servers[1].fail_at(COMPLETIONS, "max_model_len is 4", 400)
    with pytest.raises(jdelta.UsageError, match=r"all servers refuse.*max_model_len is 4"):
        run.turn()


def test_a_turn_leaves_a_server_that_stays_full(start, servers):
    run = start()
    wait_for(lambda: len(run.joined) == 2, "both servers")
    servers[0].fail_at(COMPLETIONS, "the queue is full", 503)
    assert run.turn().sampler == name(servers[1])


def test_a_server_that_is_full_is_asked_again(start, servers):
    run = start(servers[:1])
    run.turn()
    servers[0].fail_at(COMPLETIONS, "the queue is full", 503)
    future = run.begin()
    wait_for(lambda: servers[0].calls.count(COMPLETIONS) > 7, "several attempts")
    servers[0].before.clear()
    assert future.result().token_ids == said(DIGESTS[0])


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ({"token_ids": [5] * 9}, "more tokens than it was asked for"),
        ({"token_ids": [5]}, "one log-probability for each token"),
        ({"token_ids": [10**6], "logprobs": {"token_logprobs": [-1]}}, "does not have"),
        ({"token_ids": "five"}, "not one that vLLM gives"),
        ({"token_ids": [], "finish_reason": "abort"}, "before its first token"),
        ({"token_ids": [], "text": "x" * (5 << 20)}, "too long a line"),
    ],
)
def test_a_wrong_answer_is_an_error(start, servers, monkeypatch, chunk, message):
    monkeypatch.setattr(servers[0], "_chunks", lambda *_: iter([chunk]))
    with pytest.raises(jdelta.UsageError, match=message):
        start(servers[:1]).turn()


def test_credentials_are_sent_and_never_shown(start, servers, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "k3y")
    monkeypatch.setenv("HTTP_PROXY", servers[0].url)  # It would see the other's login.
    run = start([servers[0], servers[1].url.replace("//", "//me:pa%24%24@")])
    assert [run.turn(episode).sampler for episode in range(2)] == list(map(name, servers))
    assert (servers[0].logins, servers[1].logins) == ({"Bearer k3y"}, {"Basic bWU6cGEkJA=="})
    for server in servers:
        server.fail_at(COMPLETIONS, "k3y is wrong", 400)
    with pytest.raises(jdelta.UsageError, match=r"\*\*\* is wrong") as error:
        run.turn()
    shown = " ".join([str(error.value), caplog.text, *run.joined])
    assert "k3y" not in shown
    assert "me:" not in shown


@pytest.mark.parametrize(
    ("urls", "settings", "message"),
    [
        (["me:secret@127.0.0.1:1"], {}, "and '127.0.0.1:1' is not"),
        ([], {}, "one or more URLs"),
        (["http://127.0.0.1:1"], {"temperature": 0.001}, "temperature of at least 0.01"),
    ],
)
def test_bad_arguments(tmp_path, urls, settings, message):
    with pytest.raises(jdelta.UsageError, match=message):
        Rollouts(tmp_path, urls, tiny_checkpoint(), **settings)


def test_release_aborts_a_request(start, servers):
    run = start(servers[:1])
    future = hold(run, servers[0])
    run.release(0)
    wait_for(lambda: servers[0].aborted and future.done(), "the abort")
    assert future.cancelled()


def test_the_end_leaves_no_thread_or_connection(start, servers, caplog):
    servers[1].hang_at(UPDATE)
    before = set(threading.enumerate())
    run = start()
    hold(run, servers[0])
    servers[0].hang_at(STATUS)
    wait_for(lambda: UPDATE in servers[1].calls, "the update")
    run.close()
    assert [x for x in set(threading.enumerate()) - before if x.name == "jdelta-fleet"] == []
    ports = {int(server.url.rpartition(":")[2]) for server in servers}
    assert [x for x in psutil.Process().net_connections() if x.raddr and x.raddr[1] in ports] == []
    assert not caplog.records


def test_an_adapter_is_sampled_only_while_the_server_lists_its_folder(
    tmp_path, start, servers, caplog
):
    with jdelta.Publisher(tmp_path / "run") as publisher:
        for tree in TREES:
            publisher.publish(tree, metadata={ADAPTER_KEY: {"r": 8}})
    server = servers[0]
    run = start([server], 1, tmp_path / "run", adapter_dir=tmp_path / "adapters")
    turn = run.turn()
    ours = server.adapter_path
    assert (turn.token_ids, turn.versions) == (said(ours), [1] * 8)
    assert (turn.weights.digest, server.requests[0]["model"]) == (DIGESTS[1], "policy")
    assert "serves fake, and the run adapts" in caplog.text

    def load_another():
        del server.before[COMPLETIONS]
        server.adapter_path = str(shutil.copytree(ours, tmp_path / "another"))

    server.before[COMPLETIONS] = load_another
    assert run.turn().token_ids == said(ours)
    assert len(server.requests) == 3
