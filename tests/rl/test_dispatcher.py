"""The trainer's side of the board, against workers that the test plays."""

import time
import types
from concurrent.futures import ThreadPoolExecutor

import jdelta
from jdelta.rl.workers.board import Board, Order, Result, Sample, Seconds
from jdelta.rl.workers.dispatcher import Dispatcher
from tests.servers import wait_for


def answer(board, name, order, token):
    groups = {request: [Sample([token], [0], "stop", 1)] for request in order.prompts}
    report = jdelta.SyncReport(order.version, 0, {}, "", 0, 0, 0)
    board.put(name, Result(groups, report, None, Seconds()))


def test_a_silent_workers_prompts_are_dealt_again_and_its_late_answer_is_dropped(s3_url):
    board = Board(s3_url)
    board.session = "0"
    dispatcher = Dispatcher(board, types.SimpleNamespace(n=1, max_new_tokens=1), 1, set)

    def order_for(name):
        return wait_for(
            lambda: board.beat(name, time.time_ns()) or board.take(name, Order), "an order"
        )

    for name in "ab":
        board.beat(name, 0)
    dispatcher.submit(Order(0, 0, {request: [5] for request in range(4)}))
    held = order_for("b")
    with ThreadPoolExecutor() as pool:
        collected = pool.submit(dispatcher.collect)
        answer(board, "a", order_for("a"), token=1)
        assert order_for("a") == held
        answer(board, "a", held, token=1)
        assert [group[0].token_ids for group in collected.result(60).groups.values()] == [[1]] * 4

        answer(board, "b", held, token=2)
        board.forget("a")
        time.sleep(0.6)  # Until the next roll call.
        dispatcher.submit(Order(4, 1, {4: [5]}))
        collected = pool.submit(dispatcher.collect)
        answer(board, "b", order_for("b"), token=3)
        assert collected.result(60).groups == {4: [Sample([3], [0], "stop", 1)]}


def test_one_worker_gets_each_turn(tmp_path):
    board = Board(str(tmp_path))
    board.session = "0"
    claims = [("a", 0), ("b", 0), ("b", 2), ("a", 2)]
    assert [board.claim_turn(*claim) for claim in claims] == [True, False, True, False]


def test_a_hung_workers_prompts_go_to_another_but_a_slow_one_keeps_its_own(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("jdelta.rl.workers.dispatcher.DEADLINE_TIMEOUTS", 0.1)
    board, overdue = Board(str(tmp_path)), []
    board.session = "0"
    dispatcher = Dispatcher(
        board, types.SimpleNamespace(n=1, max_new_tokens=1), 10, set, overdue.append
    )

    def order_for(name):
        for other in ("hung", "slow", "free"):
            board.beat(other, time.time_ns())
        board.write_pulse("slow", time.time_ns())
        return board.take(name, Order)

    order_for("free")
    dispatcher.submit(Order(0, 0, {request: [5] for request in range(3)}))
    orders = {name: order_for(name) for name in ("hung", "slow", "free")}
    with ThreadPoolExecutor() as pool:
        collected = pool.submit(dispatcher.collect)
        answer(board, "free", orders["free"], token=1)
        assert wait_for(lambda: order_for("free"), "the order again") == orders["hung"]
        answer(board, "free", orders["hung"], token=1)
        answer(board, "slow", orders["slow"], token=1)
        assert len(collected.result(60).groups) == 3
    assert overdue == ["hung"]
    assert "worker hung has sampled nothing" in caplog.text
