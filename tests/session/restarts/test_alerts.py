"""What a job says by itself, while it runs, of failures, restarts and memory."""

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._session.exits import kind_of
from tests.support.accounting import Keeping, quiet, report
from tests.support.loops import Crash, make_killed, train
from tests.support.processes import run_python


def alerts(sink):
    return [(r.values["name"], r.values["message"]) for r in sink.records if r.kind == "event"]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (MemoryError(), "out_of_memory"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "out_of_memory"),
        (RuntimeError("RESOURCE_EXHAUSTED: while allocating"), "out_of_memory"),
        (ValueError("the word list is out of memory words"), "exception"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer"), "lost_peer"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Terminated."), "preempted"),
    ],
)
def test_what_an_error_says(error, kind):
    assert kind_of(error) == kind


def test_a_failure_and_its_restart_make_one_alert_each(clock, caplog):
    first, second = Keeping(), Keeping()
    train(clock, [1] * 10, error=Crash(), sinks=[first])
    clock.sleep(30)
    train(clock, [1] * 10, start=6, sinks=[second])
    [(name, message)] = alerts(first)
    assert name == "failure" and "raised Crash after step 10" in message and message in caplog.text
    [(name, message)] = alerts(second)
    assert name == "restart" and "raised Crash" in message and "cost 34.0 s" in message


def test_a_kill_is_told_of_by_the_restart(clock):
    train(clock, [1] * 10)
    make_killed()
    train(clock, [1] * 3, start=10, sinks=[sink := Keeping()])
    [(name, message)] = alerts(sink)
    assert name == "restart" and "killed" in message


def test_the_third_failure_without_progress_is_a_crash_loop(clock):
    train(clock, [1] * 30)
    sink = Keeping()
    for _ in range(3):
        train(clock, [1] * 5, start=30, error=Crash(), sinks=[sink])
    assert [name for name, _ in alerts(sink)] == ["failure", "restart", "failure", "restart", "crash_loop"]


def test_a_job_that_is_killed_in_each_first_step_still_alerts(clock):
    train(clock, [1] * 30)
    for _ in range(4):
        make_killed()
        with (
            pytest.raises(Crash),
            Telemetry(**quiet(sinks=[sink := Keeping()])) as telemetry,
            telemetry.step(30),
        ):
            raise Crash
    assert "attempt 5 resumed at step 30" in dict(reversed(alerts(sink)))["crash_loop"]


LEAK = """
import time
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
kept = []
with Telemetry(**quiet(system_interval_seconds=10)) as telemetry:
    for step in range(120):
        with telemetry.step(step):
            kept.append(b"x" * (5 << 20))
            time.sleep(0.05)
"""


def test_a_leak_shows_in_a_short_run_with_default_options():
    """In a process of its own, since this one has gigabytes and free heap to hide it in."""
    run_python("-c", LEAK)
    [finding] = [finding for finding in report()["findings"] if finding["category"] == "memory_creep"]
    assert "memory runs out" in finding["evidence"]
