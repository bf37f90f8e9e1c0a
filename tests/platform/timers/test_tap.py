import pickle
import random

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.ranks import barrier
from telemetry_callbacks._platform.timers import Timers, TimerTap, callback_timers, tally
from tests.support.clocks import ScriptedDevice

SECOND = 1_000_000


def test_cuts_and_the_user_do_not_disturb_each_other(clock):
    timers = Timers()
    with timers("before the fit"):
        clock.sleep(9)
    tap = TimerTap(timers, Guard())
    with timers("done"):
        clock.sleep(1)
    assert timers("done").elapsed() == 1
    timers("running").start()
    clock.sleep(2)
    assert tap.cut().microseconds() == {"done": SECOND, "running": 2 * SECOND}
    clock.sleep(3)
    timers("running").stop()
    assert tap.cut().microseconds() == {"running": 3 * SECOND}
    assert tap.cut().microseconds() == {}
    assert timers("running").elapsed() == 5


def test_windows_keep_the_barrier_wait_apart(clock, monkeypatch):
    monkeypatch.setattr(barrier, "meet", lambda *_: clock.sleep(3) or barrier.Outcome())
    timers, device = Timers(), ScriptedDevice(clock)
    tap = TimerTap(timers, Guard(), device)
    device.launch(7)
    with timers("x", barrier=True):
        device.launch(1)
    assert tap.cut().microseconds() == {"x": SECOND, "x/barrier_wait": 3 * SECOND}
    assert (timers("x").elapsed(), device.syncs) == (4, 2)
    tap.barrier("step")
    assert device.syncs == 3


def test_device_time_is_read_without_a_sync_until_the_user_asks(clock):
    timers, device = Timers(), ScriptedDevice(clock)
    tap = TimerTap(timers, Guard(), device)
    for _ in range(100):
        device.launch(5)
        with timers("x"):
            device.launch(1)
    cut = tap.cut()
    timers("y").reset()
    assert (cut.ready(), device.syncs) == (False, 0)
    assert timers("x").elapsed() == 100
    assert cut.ready()
    assert cut.microseconds() == {"x": 100 * SECOND}


def test_pending_stamps_are_bounded_even_on_a_hung_device(clock, monkeypatch):
    monkeypatch.setattr(tally, "_MAX_PENDING", 100)
    timers, device = Timers(), ScriptedDevice(clock)
    TimerTap(timers, Guard(), device)
    for hung in (False, True):
        device.launch(1e6 * hung)
        for _ in range(1000):
            with timers("x"):
                clock.sleep(1)
        assert len(timers("x")._work._pending) < (140 if hung else 40)


# The trainer's next call raises a CUDA error too, and a warning of ours would look like its cause.
@pytest.mark.parametrize(("error", "warnings"), [("no such event", 1), ("CUDA error", 0)])
def test_a_failing_device_falls_back_to_host_time(clock, caplog, error, warnings):
    class Broken:
        def mark(self):
            return self

        def reached_ns(self):
            raise RuntimeError(error)

    timers = Timers()
    tap = TimerTap(timers, Guard(), Broken())
    with timers("x"):
        clock.sleep(1)
    cut = tap.cut()
    assert (cut.ready(), cut.microseconds(), timers("x").elapsed()) == (True, {"x": SECOND}, 1)
    assert len(caplog.messages) == warnings


@pytest.mark.parametrize("seed", range(10))
def test_windows_add_up_to_the_time_run_whatever_the_user_does(clock, seed):
    rng, timers, device = random.Random(seed), Timers(), ScriptedDevice(clock)
    tap = TimerTap(timers, Guard(), device)
    timer, cuts, started, expected = timers("x"), [], None, 0
    for _ in range(400):
        rng.choice([clock.sleep, device.launch])(rng.randrange(1000) / 1000)
        synced = max(clock.ns, device.idle_at)
        action = rng.choice(["toggle", "toggle", "cut", "elapsed", "reset"])
        if action == "cut":
            cuts.append(tap.cut())
        elif action == "elapsed":
            timer.elapsed(reset=rng.random() < 0.5)
        elif started is not None:
            timer.stop() if action == "toggle" else timer.reset()
            expected, started = expected + synced - started, None
        elif action == "toggle":
            timer.start()
            started = synced
    cuts.append(tap.cut())
    device.synchronize()
    expected += 0 if started is None else clock.ns - started
    rng.shuffle(cuts)
    assert sum(cut.microseconds().get("x", 0) for cut in cuts) == expected // 1000


def test_builtins_are_read_only_and_outlive_their_fit(clock, caplog):
    timers, total = callback_timers(1, "max", 60, enabled=True), [2.0]
    tap = TimerTap(timers, Guard())
    tap.add_builtin("train/step", 0, lambda: total[0])
    tap.add_builtin("train/forward", 2, lambda: 1.0)
    assert timers.get_all_timers_string().splitlines()[1:] == [f"    {'train/step ':.<48}: 2000.00"]
    total[0] = 5.0
    assert (timers("train/step").elapsed(reset=False), tap.cut().microseconds()) == (3, {})
    assert pickle.loads(pickle.dumps(timers))("train/step").elapsed() == 3
    with timers("train/step"):
        pass
    assert len(caplog.messages) == 1
    tap.close()
    total[0] = 99.0
    assert timers("train/step").active_time() == 5

    again = TimerTap(timers, Guard())
    again.add_builtin("train/step", 0, lambda: 1.0)
    tap.close()
    assert (timers("train/step").elapsed(), timers("train/step").active_time()) == (4, 6)


def test_misuse_during_a_fit_reaches_its_notes():
    timers, notes = callback_timers(2, "max", 60, enabled=True), []
    tap = TimerTap(timers, Guard(notes.append))
    timers("x").stop()
    tap.close()
    timers("y").stop()
    assert notes == ["Timer 'x' is not started."]
