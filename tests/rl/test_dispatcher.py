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
