"""Requests that come and go while others run, and the thread that runs them."""

import asyncio
import concurrent.futures
import subprocess
import sys
import threading
import weakref

import jax
import numpy as np
import pytest

import jdelta
from jdelta.engine import runner
from jdelta.interop import hf
from tests.engine.samplers import MODEL, PROMPTS, ids, spy, tiny
from tests.servers import wait_for
from tests.sync.streams import publish

pytestmark = pytest.mark.usefixtures("one_batch_size")
SHORT = {"max_new_tokens": 12, "seed": 0, "eos_token_ids": []}
LONG = SHORT | {"max_new_tokens": 3000}
CACHE_GB = 0.0021  # 64 pages, the least that a CPU takes, so that no limit compiles anything.


@pytest.fixture
def sampler():
    return tiny(cache_gb=CACHE_GB)


class Gate:
    """Holds the engine before each call of a program until it is opened, and notes the calls."""

    def __init__(self, monkeypatch, name):
        self.calls = spy(monkeypatch, runner, name)
        self.reached, self.opened = threading.Event(), threading.Event()
        self._program = getattr(runner, name)
        monkeypatch.setattr(runner, name, self)

    def __call__(self, *args):
        self.reached.set()
        assert self.opened.wait(60)
        return self._program(*args)


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch, "decode")


def wait_for_threads():
    names = {"jdelta-engine", "jdelta-callbacks"}
    wait_for(lambda: not names & {x.name for x in threading.enumerate()}, "the threads' end")


def holds_no_pages(sampler):
    pages = sampler._engine._scheduler.pages
    return pages.free == len(pages) - 1


def test_requests_join_a_running_generate_and_give_its_tokens(sampler, gate):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(sampler.generate, PROMPTS, **SHORT)
        assert gate.reached.wait(60)
        futures = [sampler.submit(x, request_id=i, **SHORT) for i, x in enumerate(PROMPTS)]
        gate.opened.set()
        assert ids(future.result() for future in futures) == ids(running.result())
    assert [(~batch.start.has_ended).sum() for *_, batch, _ in gate.calls[:2]] == [4, 8]


def test_one_request_of_a_batch_may_have_hidden_states(sampler, gate):
    plain = sampler.submit(PROMPTS[2], **SHORT)
    assert gate.reached.wait(60)
    recorded = sampler.submit(PROMPTS[2], hidden_states=True, **SHORT)
    gate.opened.set()
    states = recorded.result().hidden_states
    (alone,) = sampler.generate(PROMPTS[2], hidden_states=True, **SHORT)
    np.testing.assert_allclose(states, alone.hidden_states, atol=1e-4)
    assert plain.result().hidden_states is None


def test_cancelling_a_running_request_wakes_waiters_and_frees_its_pages(sampler, gate):
    endless, other = sampler.submit([5], **LONG), sampler.submit([6], **SHORT)
    assert gate.reached.wait(60)
    assert (endless.cancel(), endless.cancel(), endless.cancelled()) == (True, True, True)
    assert concurrent.futures.wait([endless], timeout=0).done == {endless}
    gate.opened.set()
    assert list(concurrent.futures.as_completed([endless, other], timeout=60)) == [endless, other]
    assert (other.cancel(), len(other.result().token_ids)) == (False, 12)
    assert len(gate.calls) <= 13
    assert holds_no_pages(sampler)


def test_asyncio_awaits_and_cancels(sampler):
    async def main():
        endless = sampler.submit([5], **LONG)
        waiting = asyncio.wrap_future(endless)
        completion = await asyncio.wrap_future(sampler.submit([6], **SHORT))
        waiting.cancel()
        await asyncio.sleep(0)
        return completion, endless.cancelled()

    completion, is_cancelled = asyncio.run(main())
    assert (len(completion.token_ids), is_cancelled) == (12, True)
    wait_for_threads()
    assert holds_no_pages(sampler)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": []}, "is empty"),
        (
            {"prompt": PROMPTS},
            r"is not a string, chat messages, or token ids .* list \[5, 6, 7\] inside it",
        ),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"request_id": "a"}, "request_id must be a whole number"),
        ({"min_p": 2}, "min_p"),
        ({"temperature": 1e-40}, "would overflow"),
        ({"eos_token_ids": [2**31]}, "must be token ids"),
        ({"max_new_tokens": 4090}, "raise cache_gb"),
    ],
)
def test_bad_input_raises_in_the_caller(sampler, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        sampler.submit(**{"prompt": [5]} | options)


def test_an_engine_error_reaches_every_future_and_spoils_nothing(sampler, monkeypatch):
    expected, decode, submitted = sampler.generate([5], **SHORT), runner.decode, threading.Event()

    def failing(*args):
        assert submitted.wait(60)
        decode(*args)  # It takes the cache with it.
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(runner, "decode", failing)
        futures = [sampler.submit([5], **SHORT) for _ in range(3)]
        submitted.set()
        assert [type(future.exception(60)) for future in futures] == [MemoryError] * 3
    assert [sampler.submit([5], **SHORT).result()] == expected


@pytest.fixture
def follower(tmp_path):
    """A sampler at version 0 of a stream that has a version 1."""
    old = dict(hf.read(MODEL))
    publish(tmp_path, [old, old | {name: -x for name, x in old.items() if "v_proj" in name}])
    sampler = tiny(stream=tmp_path, cache_gb=CACHE_GB)
    sampler.sync(0)
    return sampler


def test_a_sync_lets_earlier_requests_finish_and_holds_later_ones(follower, gate):
    earlier = follower.submit([5, 6], **SHORT)
    assert gate.reached.wait(60)
    with pytest.raises(jdelta.WaitError):  # That does not wait for the batch.
        follower.sync(2, timeout=0)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        syncing = thread.submit(lambda: (follower.sync(1).version, earlier.done()))
        wait_for(lambda: follower._loop._queue, "the sync's turn")
        later = follower.submit([5, 6], **SHORT)
        gate.opened.set()
        assert syncing.result() == (1, True)
    assert (earlier.result().version, later.result().version) == (0, 1)
    assert [later.result()] == follower.generate([5, 6], **SHORT)
    assert earlier.result().token_ids != later.result().token_ids


def test_a_sync_to_an_unpublished_version_does_not_wait_for_a_queued_request(follower, gate):
    with follower._loop._stepping:  # The loop's thread has yet to take the request.
        future = follower.submit([5, 6], **SHORT)
        with pytest.raises(jdelta.WaitError):
            follower.sync(2, timeout=0)
    gate.opened.set()
    assert future.result().version == 0


def test_a_callback_may_sync_and_wait_for_another_request(follower, gate):
    last = concurrent.futures.Future()

    def again(_):
        follower.sync(1)
        last.set_result(follower.submit([5], **SHORT).result())

    follower.submit([5], **SHORT).add_done_callback(again)
    follower.submit([6], **SHORT | {"max_new_tokens": 40})
    gate.opened.set()
    assert last.result(60).version == 1


def test_a_callers_matmul_precision_reaches_the_engine(sampler, monkeypatch):
    def report(*_):
        raise LookupError(jax.config.jax_default_matmul_precision)

    monkeypatch.setattr(runner, "decode", report)
    with jax.default_matmul_precision("high"):
        future = sampler.submit([5], **SHORT)
    assert future.exception().args == ("high",)


def test_a_dropped_sampler_finishes_its_work_and_is_then_freed():
    sampler = tiny(cache_gb=CACHE_GB)
    weights = weakref.ref(sampler._policy.params["embed"])
    futures = sampler.submit([5], **SHORT), sampler.submit([6], **LONG)
    del sampler
    assert len(futures[0].result().token_ids) == 12
    futures[1].cancel()
    wait_for_threads()
    assert weights() is None


def test_a_failed_future_does_not_keep_the_weights(monkeypatch):
    def failing(*args):
        raise MemoryError

    monkeypatch.setattr(runner, "decode", failing)
    sampler = tiny(cache_gb=CACHE_GB)
    weights = weakref.ref(sampler._policy.params["embed"])
    future = sampler.submit([5], **SHORT)
    del sampler
    assert isinstance(future.exception(60), MemoryError)
    wait_for_threads()
    assert weights() is None


def test_cancelling_abandons_a_long_prefill(sampler, monkeypatch):
    gate = Gate(monkeypatch, "prefill")
    future = sampler.submit([5] * 2000, **SHORT)
    assert gate.reached.wait(60)
    future.cancel()
    gate.opened.set()
    wait_for_threads()
    assert len(gate.calls) == 1


SCRIPT = """
import atexit, signal, sys, threading, time

short = {"max_new_tokens": 2, "eos_token_ids": []}
atexit.register(lambda: print(len(sampler.generate([5], **short)[0].token_ids)))

from jdelta.engine import runner
from jdelta.rl import Sampler

sampler = Sampler.from_pretrained(sys.argv[1], dtype="float32", cache_gb=0.0021, max_batch=1)
endless, decode = {"max_new_tokens": 3000, "eos_token_ids": []}, runner.decode

def interrupting(*args):
    runner.decode = decode
    signal.raise_signal(signal.SIGINT)  # On the engine's thread, as the system may deliver it.
    return decode(*args)

signal.signal(signal.SIGINT, signal.default_int_handler)
runner.decode = interrupting
try:
    sampler.generate([5], n=500, **endless)
except KeyboardInterrupt:
    print(len(sampler.generate([5], max_new_tokens=3, eos_token_ids=[])[0].token_ids))
stalled, reached = Sampler.from_pretrained(sys.argv[1]), threading.Event()
stalled._policy.set_params = lambda _: reached.set() or time.sleep(1000)
threading.Thread(target=stalled.set_params, args=[{}], daemon=True).start()
reached.wait()
for _ in range(500):  # Each would ask for another, without end.
    sampler.submit([5], **endless).add_done_callback(lambda _: sampler.submit([5], **endless))
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_call_and_python_exits_with_requests_in_flight():
    command = [sys.executable, "-c", SCRIPT, MODEL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "3\n2\n"), result.stderr
    assert "Traceback" not in result.stderr
