import asyncio
import errno
import gc
import inspect
import os
import signal
import sys
import tempfile
import threading

import psutil
import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._session.messages import Close
from telemetry_callbacks._session.process import Process
from telemetry_callbacks._session.session import Session
from telemetry_callbacks._session.worker import Worker
from tests.support.accounting import Keeping, exactly, journals, quiet, report, spent
from tests.support.loops import batches, train
from tests.support.processes import run_python
from tests.support.repeats import repeats
from tests.support.sinks import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.warm("trainers")
def test_the_soak_in_short():
    kills = repeats(3, 8)
    assert (
        f"{kills} kills: same weights"
        in run_python("-m", "tests.session.faults.soak", "--kills", kills).stdout
    )


def methods_on_the_training_thread(job):
    """Each of our methods that the training thread runs between a hook and its return."""
    seen = set()

    def note(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("telemetry_callbacks"):
            owner, name = type(frame.f_locals.get("self")), frame.f_code.co_name
            if inspect.isfunction(method := getattr(owner, name, None)) and not hasattr(
                method, "__wrapped__"
            ):
                seen.add((owner, name))

    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(None)
    return sorted(seen, key=lambda pair: (pair[0].__name__, pair[1]))


# What takes the calls from outside or guards them, and what runs before any fit.
OUTERMOST = {
    "Guard", "Shield", "Options", "Telemetry", "TelemetryCallback", "_Step", "_PhaseBlock", "_Action",
    "_Actions",
    "Tracked", "track", "Timers", "Timer", "TimerContext",
}  # fmt: skip


def lightning_job():
    from tests.session.faults.jobs import train

    return train(
        6, {"html_report": False, "close_timeout_seconds": 1, "system_interval_seconds": None}, saving=True
    )


def loop_job():
    total = 0
    with Telemetry(**quiet(log_every_n_steps=2, close_timeout_seconds=1)) as telemetry:
        for step, batch in enumerate(telemetry.track([[1], [2], [3], [4], [5]])):
            with telemetry.step(step):
                total += batch[0]
                telemetry.record({"loss": total})
            with telemetry.phase("evaluation"):
                total += sum(telemetry.track([10, 20]))
            telemetry.state_dict()
    return total


@pytest.mark.parametrize("job", [lightning_job, loop_job])
def test_a_fault_anywhere_beneath_our_hooks_leaves_training_alone(job, monkeypatch, tmp_path):
    def fail(*_, **__):
        raise RuntimeError("injected")

    expected = job()
    os.chdir(tempfile.mkdtemp(dir=tmp_path))
    methods = [
        pair for pair in methods_on_the_training_thread(job) if not {pair[0].__name__, pair[1]} & OUTERMOST
    ]
    methods = [
        pair for pair in methods if not pair[0].__module__.startswith("telemetry_callbacks._platform.timers")
    ]
    assert len(methods) > 30
    harmed = []
    for owner, name in methods:
        os.chdir(tempfile.mkdtemp(dir=tmp_path))
        with monkeypatch.context() as patch:
            patch.delenv("TELEMETRY_CALLBACKS_STRICT")
            patch.setattr(owner, name, fail)
            try:
                assert job() == expected
            except RuntimeError:
                harmed.append(f"{owner.__name__}.{name}")
        for session in list(Process.live):
            session.discard()
    for worker in [thing for thing in gc.get_objects() if type(thing) is Worker]:
        if worker._thread.is_alive():  # its own `close` was the fault
            worker.close(Close("completed", "", 2, discard=True))
    assert harmed == []


def test_many_fits_leak_nothing():
    import torch._dynamo

    from tests.session.faults.jobs import train

    def holdings():
        gc.collect()
        return {
            "threads": threading.active_count(),
            "files": psutil.Process().num_fds(),
            "sessions": sum(type(thing) is Session for thing in gc.get_objects()),
            "compile callbacks": len(torch._dynamo.callback_handler.start_callbacks),
            "sigterm": signal.getsignal(signal.SIGTERM),
        }

    def fit_both_ways():
        train(2, {"run_name": None, "sinks": [Keeping()], "html_report": False, "print_summary": False})
        loop_job()

    fit_both_ways()
    before = holdings()
    for _ in range(repeats(12, 100)):
        fit_both_ways()
    wait_until(lambda: threading.active_count() <= before["threads"])
    after = holdings()
    assert after.pop("sigterm") == before.pop("sigterm")
    assert all(after[name] <= count for name, count in before.items()), (before, after)


def test_time_whose_records_a_full_disk_took_is_other(clock, monkeypatch, caplog):
    write, full = os.write, threading.Event()

    def write_unless_full(descriptor, data):
        if full.is_set() and threading.current_thread().name == "telemetry-journal":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_unless_full)
    monkeypatch.setattr("telemetry_callbacks._session.journal._MAX_UNWRITTEN_BYTES", 2000)
    with Telemetry(**quiet(log_every_n_steps=5)) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, 200))):
            with telemetry.step(step):
                clock.sleep(1)
            telemetry.state_dict()
            if step == 10:
                full.set()
        wait_until(lambda: "No space left" in caplog.text)
        full.clear()
    figures = report()
    assert (figures["status"], figures["steps"], figures["wall_seconds"]) == ("completed", 200, 200)
    assert figures["dropped_records"] > 0 < figures["seconds"]["other"]
    assert any("lacks" in note for note in figures["notes"])
    assert caplog.text.count("No space left") == 1


def test_one_sink_raising_one_hung_and_one_healthy(clock, caplog):
    from tests.session.faults.jobs import Hanging, Raising

    healthy = Keeping()
    train(
        clock, [1] * 30, sinks=[Raising(), Hanging(), healthy], log_every_n_steps=3, close_timeout_seconds=2
    )
    assert healthy.series("perf/step_time_seconds") == [(step, 1) for step in range(3, 31, 3)]
    assert spent() == exactly(productive=30)
    assert report()["dropped_records"] == 2 * len(healthy.records)
    assert len(journals()) == 1
    assert len(caplog.records) == 2


def test_a_hang_is_reported_with_its_stack_and_ends_nothing(clock, caplog):
    heard, sink = [], Keeping()
    with Telemetry(**quiet(sinks=[sink], hang_timeout_seconds=0.3, on_hang=heard.append)) as telemetry:
        with telemetry.step(0):
            clock.sleep(1)
        with telemetry.step(1), telemetry.phase("upload"):
            wait_until(lambda: any("custom/upload" in message for message in heard))
    assert "at step 1 in custom/upload" in heard[-1]
    assert "in wait_until" in caplog.text
    assert sink.values("message")[-1] == heard[-1]
    assert (report()["status"], report()["wall_seconds"]) == ("completed", 1)


def test_a_sink_cannot_spoil_anothers_records_or_set_up(clock, caplog):
    class Meddling(Keeping):
        _details = _inline = None

        def write(self, records):
            for record in records:
                record.values.clear()
            raise asyncio.CancelledError

    healthy = Keeping()
    train(clock, [1] * 4, sinks=[Meddling(), healthy], log_every_n_steps=2, close_timeout_seconds=1e300)
    assert healthy.series("perf/step_time_seconds") == [(2, 1), (4, 1)]
    assert report()["status"] == "completed" and "CancelledError" in caplog.text


def test_misused_timers_warn_once_and_keep_the_outer_time(clock, caplog):
    with Telemetry(**quiet()) as telemetry, telemetry.step(0):
        for name in map(str, range(250)):
            with telemetry.timers(name):
                with telemetry.timers(name):
                    clock.sleep(1)
                clock.sleep(2)
    assert report()["timers"]["7"]["max_seconds"] == 3
    assert len(caplog.records) == 1
