import itertools
import random
import sys
import threading
import time
import weakref

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import RetryableError, Sink, _queue
from telemetry_callbacks.sinks._base import PartlyDropped, SetupError
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from tests.support.processes import run_python
from tests.support.sinks import Collecting, deliver, run_info, summary, wait_until, window


class Raising(Sink):
    def __init__(self, error):
        self.error, self.calls = error, 0

    def write(self, records):
        self.calls += 1
        raise self.error


class Hung(Collecting):
    def __init__(self, where):
        super().__init__()
        self.where, self.calls = where, []
        self.entered, self.release = threading.Event(), threading.Event()

    def visit(self, call):
        if call == self.where:
            self.entered.set()
            self.release.wait()
        self.calls.append(call)

    def open(self, run):
        self.visit("open")

    def write(self, records):
        self.visit("write")
        super().write(records)

    def close(self):
        self.visit("close")


@pytest.fixture
def hung():
    made = []

    def make(where):
        made.append(Hung(where))
        return made[-1]

    yield make
    for sink in made:
        sink.release.set()


def started(*sinks, **options):
    dispatcher = Dispatcher(sinks, Guard(), **options)
    dispatcher.start(run_info())
    return dispatcher


def test_calls_come_in_order_from_one_thread_that_is_not_the_callers():
    calls = []

    class Bare(Sink):
        def __init__(self):
            pass

        def open(self, run):
            calls.append((run.name, threading.get_ident()))

        def write(self, records):
            calls.extend((record.step, threading.get_ident()) for record in records)

        def close(self):
            calls.append(("closed", threading.get_ident()))

    dispatcher = Dispatcher([Bare()], Guard())
    dispatcher.publish([window(1)])
    dispatcher.start(run_info())
    dispatcher.publish([window(2), window(3)])
    dispatcher.close(None)
    dispatcher.close(None)
    assert [call for call, _ in calls] == ["demo", 1, 2, 3, "closed"]
    assert len({thread for _, thread in calls} - {threading.get_ident()}) == 1
    assert (dispatcher.dropped(), dispatcher.failed()) == ({}, [])


def test_a_raising_and_a_hung_sink_cost_a_healthy_one_nothing(hung, caplog):
    healthy, raising = Collecting(), Raising(OSError("down"))
    dispatcher = started(raising, hung("write"), healthy)
    for step in range(20):
        dispatcher.publish([window(step)])
        wait_until(lambda n=step + 1: len(healthy.records) == n and raising.calls == n)
    dispatcher.close(0.2)
    assert dispatcher.dropped() == {"Raising": 20, "Hung": 20}
    assert len(caplog.messages) == 2


def test_hung_sinks_share_one_deadline_and_warn_once_each(hung, caplog):
    dispatcher = started(*(hung(where) for where in ["open", "write", "close"] * 2))
    dispatcher.publish([window(1)])
    began = time.monotonic()
    dispatcher.close(0.6)
    assert 0.6 <= time.monotonic() - began < 2.4
    assert dispatcher.dropped() == {"Hung": 1, "Hung#2": 1, "Hung#4": 1, "Hung#5": 1}
    assert len(caplog.messages) == 6


def test_a_stalled_sink_holds_bounded_memory_and_keeps_the_newest(hung, caplog):
    class Rows(list):
        pass

    sink = hung("open")
    sink._private_kinds_wanted = frozenset({"timeline"})
    dispatcher = started(sink)
    held = []
    for step in range(1000):  # a million steps
        rows = Rows([None] * 1000)
        held.append(weakref.ref(rows))
        dispatcher.publish([window(step, {"detail": rows}, "timeline"), window(step)])
    dispatcher.publish([summary(1000)])
    assert sum(rows() is not None for rows in held) <= 40
    sink.release.set()
    dispatcher.close(30)
    assert sink.records[-1].kind == "summary"
    assert len(sink.records) + dispatcher.dropped()["Hung"] == 2001
    assert len(caplog.messages) == 1


def test_retries_back_off_with_the_same_batch_and_make_no_duplicates(monkeypatch, caplog):
    monkeypatch.setattr(_queue, "FIRST_PAUSE", 0.01)
    tries = []

    class Busy(Collecting):
        def write(self, records):
            tries.append((time.monotonic(), records))
            if len(tries) <= 5:
                raise RetryableError("429")
            super().write(records)

    sink, state = Busy(), random.getstate()
    dispatcher = started(sink)
    dispatcher.publish([window(1)])
    wait_until(lambda: tries)
    dispatcher.publish([window(2)])
    dispatcher.close(30)
    assert [record.step for record in sink.records] == [1, 2]
    assert all(batch is tries[0][1] for _, batch in tries[:6])
    for n, (before, after) in enumerate(itertools.pairwise(tries[:6])):
        assert after[0] - before[0] >= 0.01 * 2**n
    assert not caplog.messages and not dispatcher.dropped()
    assert random.getstate() == state


def test_close_cuts_a_long_pause_short_and_still_closes_the_sink(monkeypatch, caplog):
    monkeypatch.setattr(_queue, "FIRST_PAUSE", 100)
    sink, closed = Raising(RetryableError("503")), []
    sink.close = lambda: closed.append(True)
    dispatcher = started(sink)
    dispatcher.publish([window(1)])
    wait_until(lambda: sink.calls)
    dispatcher.close(1.5)
    assert closed and dispatcher.dropped() == {"Raising": 1}
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("error", [SetupError("Log in first."), OSError("no"), SystemExit(3)])
def test_a_sink_that_cannot_open_is_left_out_with_one_message(error, caplog):
    sink = Collecting()
    sink.open = Raising(error).write
    dispatcher = deliver([sink], [window(1), window(2)])
    assert (dispatcher.failed(), dispatcher.dropped(), sink.records) == (
        ["Collecting"],
        {"Collecting": 2},
        [],
    )
    assert len(caplog.messages) == 1
    assert (caplog.messages == ["telemetry: Log in first."]) == isinstance(error, SetupError)


def test_a_partial_loss_is_counted_exactly(caplog):
    dispatcher = deliver([Raising(PartlyDropped(1, "One was too large."))], [window(1), window(2)])
    assert dispatcher.dropped() == {"Raising": 1}
    assert caplog.messages == ["telemetry: One was too large."]


def test_private_kinds_reach_only_the_sinks_that_ask():
    asking, other = Collecting(), Collecting()
    asking._private_kinds_wanted = frozenset({"totals"})
    dispatcher = deliver([asking, other], [window(1, kind=kind) for kind in ("timeline", "totals", "new")])
    assert dispatcher.details == {"totals"}
    assert [record.kind for record in asking.records] == ["totals", "new"]
    assert [record.kind for record in other.records] == ["new"]


def test_lossless_waits_for_room_but_not_for_a_service_that_stays_down(monkeypatch):
    monkeypatch.setattr(_queue, "QUEUE_SIZE", 50)
    monkeypatch.setattr(_queue, "LOSSLESS_RETRY_SECONDS", 0.05)
    sink = Collecting()
    dispatcher = started(sink, Raising(RetryableError()), lossless=True)
    records = [window(step) for step in range(500)]
    dispatcher.publish(records)
    dispatcher.close(None)
    assert sink.records == records
    assert dispatcher.dropped() == {"Raising": 500}


@pytest.mark.parametrize("seed", range(5))
def test_every_record_is_delivered_once_or_counted(seed, monkeypatch):
    monkeypatch.setattr(_queue, "QUEUE_SIZE", 300)
    monkeypatch.setattr(_queue, "FIRST_PAUSE", 0.0005)
    dice = random.Random(seed)

    class Flaky(Collecting):
        def write(self, records):
            if error := dice.choice([None, None, OSError(), RetryableError()]):
                raise error
            super().write(records)

    def publish(first):
        for step in range(first, first + 300, 3):
            dispatcher.publish([window(step + n) for n in range(3)])
            time.sleep(0.0002)

    sink = Flaky()
    dispatcher = started(sink)
    threads = [threading.Thread(target=publish, args=(first,)) for first in (0, 300, 600)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    dispatcher.close(30)
    steps = [record.step for record in sink.records]
    assert len(set(steps)) == len(steps) == 900 - dispatcher.dropped()["Flaky"]
    assert [step for step in steps if step < 300] == sorted(step for step in steps if step < 300)


def test_a_later_fit_waits_for_a_sink_that_was_left_behind(hung):
    sink = hung("write")
    first = started(sink)
    first.publish([window(1)])
    sink.entered.wait()
    first.close(0)
    second = started(sink)
    second.publish([window(2)])
    time.sleep(0.05)
    sink.release.set()
    second.close(30)
    assert sink.calls == ["open", "write", "close"] * 2
    assert (first.dropped(), second.dropped()) == ({"Hung": 1}, {})


def test_a_worker_that_cannot_start_is_a_failed_sink(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda thread: Raising(RuntimeError("no")).write([]))
    dispatcher = deliver([Collecting()], [window(1)])
    assert (dispatcher.failed(), dispatcher.dropped()) == (["Collecting"], {"Collecting": 1})


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_does_nothing_and_close_works_at_exit():
    script = """
import atexit, os, sys, threading
from tests.support.sinks import *

class Printing(Sink):
    def write(self, records):
        os.write(1, "".join(f"{record.step} " for record in records).encode())

dispatcher = Dispatcher([Printing()], Guard())
dispatcher.start(run_info())
atexit.register(dispatcher.close, None)
atexit.register(dispatcher.publish, [window(2)])
dispatcher.publish([window(1)])
if (child := os.fork()) == 0:
    dispatcher.publish([window(99)])
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
threading.Thread.start = None  # as on Python 3.12 at exit
"""
    done = run_python("-W", "ignore::DeprecationWarning", "-c", script)
    assert (done.stdout, done.stderr) == ("1 2 ", "")


@pytest.mark.parametrize("strict", [True, False])
def test_a_workers_own_fault_raises_only_in_strict_mode(monkeypatch, caplog, strict):
    raised = []
    monkeypatch.setenv("TELEMETRY_CALLBACKS_STRICT", str(int(strict)))
    monkeypatch.setattr(threading, "excepthook", lambda args: raised.append(args.exc_type))
    monkeypatch.setattr(_queue, "_own_copy", lambda record: 1 / 0)
    assert deliver([Collecting()], [window(1)]).failed()
    assert raised == [ZeroDivisionError] * strict
    assert ("ZeroDivisionError" in caplog.text) != strict
