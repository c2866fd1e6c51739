"""The trainer's side of the board, against workers that the test plays."""

import contextlib
import itertools
import threading
import time

import pytest

import jdelta
from jdelta.rl import lanes
from jdelta.rl.workers import line
from jdelta.rl.workers.board import ORDERS, RESULTS, Board
from jdelta.rl.workers.dispatcher import Dispatcher, Opening
from jdelta.rl.workers.orders import Begin, End, GoOn, Refusal, Result, Sample, Seconds, Use
from jdelta.rl.workers.roster import Roster
from tests.servers import wait_for


class Actor:
    """A worker, which beats whenever it looks for orders."""

    def __init__(self, board, name):
        self.board, self.name = board, name
        self._taken, self._posted = 0, itertools.count()
        self.beat()

    def beat(self):
        self.board.beat(self.name, time.time_ns())

    def orders(self, meanwhile=lambda: None):
        def look():
            self.beat()
            meanwhile()
            return self.board.look(ORDERS, self.name, self._taken)

        found = wait_for(look, "an order")
        self._taken += 1
        return found

    def answer(self, ticket, token, sync=None):
        sample = Sample([token], [0], [0], "stop", 1)
        result = Result(ticket, sample, self.name, sync, None, Seconds())
        self.board.post(RESULTS, self.name, next(self._posted), [result])


@contextlib.contextmanager
def dispatching(url, names, timeout, on_overdue=lambda _: None):
    """Yields a function that starts an episode of some turns, the dispatcher, and the workers."""
    board = Board(str(url))
    board.session = "0"
    workers = [Actor(board, name) for name in names]
    dispatcher = Dispatcher(Roster(board, timeout, set, on_overdue))

    async def play(request, count):
        (turns,) = dispatcher.begin([Opening((5,), request, 0, 99, has_turns=count > 1)])
        tokens = list((await turns.result).sample.token_ids)
        for _ in range(count - 1):
            dispatcher.go_on(turns, [9])
            tokens += (await turns.result).sample.token_ids
        dispatcher.end(turns)
        return tokens

    with lanes.background(dispatcher.watch) as start:
        yield lambda request, count=1: start(play(request, count)), dispatcher, *workers


def ticket_in(orders):
    return orders[-1].starts[0].ticket


def test_a_silent_workers_episode_goes_on_from_its_tokens_and_a_late_answer_is_dropped(s3_url):
    with dispatching(s3_url, "ab", timeout=2) as (play, _, a, b):
        played = play(0, count=3)
        ticket = ticket_in(a.orders())
        a.answer(ticket, 1)
        assert a.orders() == [GoOn(ticket, [9])]
        (moved,) = b.orders()
        assert (moved.prompt, moved.starts[0].completion) == ((5,), [1, 9])
        assert a.orders(b.beat) == [End(ticket)]
        a.answer(ticket, 2)
        for token in (3, 4):
            b.answer(ticket_in([moved]), token)
            b.orders()
        assert played.result(60) == [1, 3, 4]

        again = play(1)  # It is back, and its old answer comes before the new one.
        a.answer(ticket_in(a.orders()), 5)
        assert again.result(60) == [5]


def test_a_hung_workers_episode_goes_to_another_but_a_slow_one_keeps_its_own(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("jdelta.rl.workers.roster.DEADLINE_TIMEOUTS", 0.1)
    overdue = []
    names = ["free", "hung", "slow"]
    with dispatching(tmp_path, names, 10, overdue.append) as (play, _, free, hung, slow):

        def live():
            hung.beat()
            slow.beat()
            slow.board.write_pulse("slow", time.time_ns())

        played = [play(request) for request in range(3)]
        tickets = [ticket_in(worker.orders(live)) for worker in (free, hung, slow)]
        free.answer(tickets[0], 0)
        (moved,) = free.orders(live)
        assert moved.starts[0].request == 1
        free.answer(ticket_in([moved]), 1)
        slow.answer(tickets[2], 2)
        assert [future.result(60) for future in played] == [[0], [1], [2]]
    assert overdue == ["hung"]
    assert "worker hung has sampled nothing" in caplog.text


def test_a_hang_doubles_the_deadline_only_for_a_while(tmp_path, monkeypatch, clock, caplog):
    monkeypatch.setattr("jdelta.rl.workers.roster.DEADLINE_TIMEOUTS", 0.1)
    overdue = []
    with dispatching(tmp_path, "a", 10, overdue.append) as (play, _, a):
        for count in (1, 2):
            played = play(count)
            ticket = ticket_in(a.orders())
            wait_for(lambda count=count: a.beat() or overdue.count("a") == count, "the deadline")
            clock.ahead += 3600
            a.answer(ticket, 1)
            assert played.result(60) == [1]
    assert caplog.text.count("has sampled nothing for 1 s") == 2


def test_workers_that_have_gone_leave_no_threads(tmp_path):
    def lines():
        return [thread for thread in threading.enumerate() if thread.name == "jdelta-line"]

    with dispatching(tmp_path, "a", timeout=60) as (play, _, worker):
        for request in range(3):
            played = play(request)
            worker.orders()
            worker.board.forget(worker.name)
            worker = Actor(worker.board, f"next-{request}")
            worker.answer(ticket_in(worker.orders()), 1)
            assert played.result(60) == [1]
        wait_for(lambda: not lines(), "the end of the threads")


def test_an_episode_that_one_worker_refuses_goes_to_another(tmp_path):
    with dispatching(tmp_path, "ab", timeout=60) as (play, _, a, b):
        played = play(0)
        a.board.post(RESULTS, "a", 0, [Refusal(ticket_in(a.orders()), "it is too long")])
        b.answer(ticket_in(b.orders()), 1)
        assert played.result(60) == [1]


def test_a_newcomer_shares_what_has_not_begun_and_a_backlog_waits_for_any(tmp_path, monkeypatch):
    monkeypatch.setattr("jdelta.rl.workers.dispatcher.MOST_OWED", 4)

    def requests(orders):
        return [order.starts[0].request for order in orders if isinstance(order, Begin)]

    with dispatching(tmp_path, "a", timeout=60) as (play, _, a):
        for request in range(9):
            play(request)
        assert requests(a.orders()) == [0, 1, 2, 3]
        b = Actor(a.board, "b")
        orders = b.orders()
        assert requests(orders) == [2, 3, 5, 7]
        b.answer(ticket_in(orders), 1)
        assert requests(b.orders()) == [8]


def test_a_worker_with_other_weights_ends_every_episode(tmp_path):
    with dispatching(tmp_path, "a", timeout=60) as (play, dispatcher, worker):
        dispatcher.use(jdelta.PublishReport(3, 0, "ours", 0, 0, 0, 0, None, ()))
        played = play(0)
        orders = worker.orders()
        assert list(map(type, orders)) == [Use, Begin]
        worker.answer(ticket_in(orders), 1, jdelta.SyncReport(3, 0, {}, "theirs", 0, 0, 0, ()))
        for future in (played, play(1)):
            with pytest.raises(jdelta.DigestError, match="version 3, worker a has theirs"):
                future.result(60)


def test_more_than_a_record_holds_arrives_whole_and_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(line, "_RECORD_BYTES", 200)
    board, records = Board(str(tmp_path)), []
    board.session = "0"
    sent = [GoOn(ticket, [7] * 10 * ticket) for ticket in range(20)]
    trainer = line.Line(board, "a", sends=ORDERS, receives=RESULTS, deliver=records.append)
    worker = line.Line(board, "a", sends=RESULTS, receives=ORDERS, deliver=records.append)
    with contextlib.closing(trainer), contextlib.closing(worker):
        worker.listen(True)
        trainer.send(sent)
        wait_for(lambda: sum(map(len, records)) == len(sent), "all of them")
        wait_for(lambda: len(list(tmp_path.glob("work/0/orders/*"))) < 5, "their deletion")
    assert len(records) > 16
    assert list(itertools.chain(*records)) == sent


def test_one_worker_gets_each_turn(tmp_path):
    board = Board(str(tmp_path))
    board.session = "0"
    claims = [("a", 0), ("b", 0), ("b", 2), ("a", 2)]
    assert [board.claim_turn(*claim) for claim in claims] == [True, False, True, False]
