import logging
import pickle
from types import SimpleNamespace

import pytest

from telemetry_callbacks._platform.ranks import barrier
from telemetry_callbacks._platform.timers import Timers, callback_timers
from telemetry_callbacks._platform.timers.timers import MAX_NAMES


@pytest.mark.parametrize(
    "options",
    [
        {"log_level": 3},
        {"log_level": -1},
        {"log_level": "1"},
        {"log_level": True},
        {"log_option": "min"},
        {"timeout_seconds": 0},
        {"timeout_seconds": float("nan")},
        {"timeout_seconds": None},
    ],
)
def test_bad_options_raise(options):
    with pytest.raises(ValueError, match="must be"):
        Timers(**options)


def double_start(timers):
    timers("x").start()
    timers("x").start()


MISUSES = {
    "already been started": double_start,
    "not started": lambda timers: timers("x").stop(),
    "has log level 1, not 0": lambda timers: (timers("x", 1), timers("x", 0)),
    "must be 0, 1 or 2": lambda timers: timers("x", 3),
    "cannot be read": lambda timers: timers("x", 2).elapsed(),
    "must be text": lambda timers: timers(5, 0),
    "normalizer": lambda timers: timers.log(["x"], normalizer=0),
    "barrier group": lambda timers: timers("x").set_barrier_group(object()),
    "cannot be written": lambda timers: timers.write(["x"], object(), 1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_raises_alone_and_warns_once_in_a_callback(message, caplog):
    level = 1 if message == "cannot be read" else 2
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        MISUSES[message](Timers(level))
    timers = callback_timers(level, "max", 60, enabled=True)
    for _ in range(3):
        MISUSES[message](timers)
    assert len(caplog.messages) == 1
    assert message in caplog.text


def test_disabled_timers_do_nothing(caplog, capsys, monkeypatch):
    monkeypatch.setattr(barrier, "meet", pytest.fail)
    timers = callback_timers(2, "max", 60, enabled=False)
    for misuse in list(MISUSES.values())[:-1]:
        misuse(timers)
    with timers("x", barrier=True) as timer:
        assert (timer.elapsed(), timer.active_time()) == (0.0, 0.0)
    assert timers.get_all_timers_string(barrier=True) is None
    assert not caplog.messages
    assert not capsys.readouterr().out


def test_a_closing_barrier_counts_and_an_opening_one_does_not(clock, monkeypatch):
    monkeypatch.setattr(barrier, "meet", lambda *_: clock.sleep(3) or barrier.Outcome())
    timers = Timers()
    with timers("x", barrier=True):
        clock.sleep(1)
        timers("x")
    assert (timers("x").elapsed(), timers("x").elapsed()) == (4, 0)
    assert (timers("x").active_time(), timers("x").barrier_wait_time()) == (4, 3)


def test_no_barrier_on_the_way_out_of_an_exception(clock, monkeypatch):
    met, skipped = [], []
    monkeypatch.setattr(barrier, "meet", lambda name, *_: met.append(name) or barrier.Outcome())
    monkeypatch.setattr(
        "telemetry_callbacks._platform.timers.timer.skip", lambda name, _: skipped.append(name)
    )
    timers = Timers()
    with pytest.raises(KeyError, match="mine"), timers("x", barrier=True):
        clock.sleep(1)
        raise KeyError("mine")
    with timers("x"):
        clock.sleep(1)
    assert (met, skipped, timers("x").elapsed()) == (["start x"], ["stop x"], 2)


def test_many_ranks_without_a_store_warn_once_and_report_their_own(monkeypatch, caplog):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    timers = Timers(log_option="all")
    with timers("x", barrier=True) as timer:
        pass
    timer.set_elapsed(2)
    assert timers.get_all_timers_string() == "times across ranks (ms):\n  x:\n     rank  1: 2000.00"
    assert len(caplog.messages) == 1


def test_names_are_bounded(caplog):
    timers = Timers()
    for number in range(MAX_NAMES + 50):
        with timers(f"step {number}"):
            pass
    assert timers("step 300").elapsed() == 0.0
    assert len(timers.get_all_timers_string().splitlines()) == 1 + MAX_NAMES
    assert len(caplog.messages) == 1


def test_log_prints_unless_logging_would_show_it(capsys, caplog):
    timers = Timers(log_option="max")
    timers("a\x1b[2Jb").set_elapsed(1)
    timers.log(reset=False, rank=1)
    assert not capsys.readouterr().out
    timers.log(reset=False)
    text = capsys.readouterr().out
    assert r"a\x1b[2Jb ...." in text
    with caplog.at_level(logging.INFO):
        timers.log()
    assert (caplog.messages, capsys.readouterr().out) == ([text.rstrip()], "")


def test_writers_get_seconds():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    timers, rows = Timers(), []
    timers("x").set_elapsed(3)
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter("board") as writer:
        timers.write(["x", "absent"], writer, 7, normalizer=2, reset=False)
    (event,) = EventAccumulator("board").Reload().Scalars("x-time")
    assert (event.step, event.value) == (7, 1.5)
    run = SimpleNamespace(log=lambda row, step: rows.append((row, step)))
    timers.write(["x"], run, 8, reset=False)
    timers.write_to_wandb(["x"], run, 9, reset=False)
    timers.write(["x"], None, 10)
    assert rows == [({"x-time": 3}, 8), ({"x-time": 3}, 9)]
    assert timers("x").elapsed() == 0


def test_a_pickled_copy_keeps_totals_and_manners(clock, caplog):
    timers = callback_timers(1, "max", 5, enabled=True)
    with timers("x", 1):
        clock.sleep(2)
    timers("x").start()
    copy = pickle.loads(pickle.dumps(timers))
    with copy("x"):
        clock.sleep(1)
    assert (copy("x").elapsed(), timers("x").elapsed()) == (3, 3)
    copy("x").stop()
    assert "not started" in caplog.text
