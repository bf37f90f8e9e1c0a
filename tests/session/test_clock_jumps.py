"""A wall clock that is set, or a host that sleeps, changes no status and no figure."""

import json
import time

import pytest

from telemetry_callbacks import Telemetry, list_runs, load_report
from telemetry_callbacks._cli import main
from tests.support.accounting import Keeping, journals, quiet, report
from tests.support.loops import Crash, make_killed, train


def steps(telemetry, clock, numbers):
    for number in numbers:
        with telemetry.step(number):
            clock.sleep(1)


def await_text(text):
    deadline = time.monotonic() + 20
    while not any(text in path.read_text() for path in journals()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def copy_journal(name, **start):
    """As it is now, to the run `name`, with these fields of its first line changed."""
    [path] = journals()
    head, rest = path.read_text().split("\n", 1)
    copy = path.parents[3] / name / path.relative_to(path.parents[2])
    copy.parent.mkdir(parents=True)
    copy.write_text(json.dumps(json.loads(head) | start) + "\n" + rest)


@pytest.mark.parametrize("jump", [120, 8 * 3600, -3600])
def test_a_live_run_stays_running_here_and_on_another_host(clock, jump):
    with Telemetry(**quiet()) as telemetry:
        steps(telemetry, clock, range(5))
        await_text('"steps"')
        clock.epoch += jump
        assert report()["status"] == "running"  # before the job itself has noticed
        await_text("clock_shift")
        copy_journal("remote", host="elsewhere", pod="")
        assert [(row["status"], row["never_ended"]) for row in list_runs()] == [("running", False)] * 2
        steps(telemetry, clock, range(5, 10))
        ended = clock.wall()
    figures = report()
    assert (figures["status"], figures["wall_seconds"], figures["goodput"]) == ("completed", 10, 1)
    assert sum("wall clock jumped" in note for note in figures["notes"]) == 1
    clock.sleep(31)
    rows = {row["run_dir"].rpartition("/")[2]: row for row in list_runs()}
    assert rows["run"]["last_seen"] == pytest.approx(ended, abs=0.01)
    assert rows["remote"]["status"] == "killed"  # the copy has fallen silent


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("jump", [8 * 3600, 3 * 86400, -3600])
def test_a_jump_is_no_downtime_and_hides_none(clock, jump, is_killed):
    with pytest.raises(Crash), Telemetry(**quiet()) as telemetry:
        steps(telemetry, clock, range(5))
        clock.epoch += jump
        steps(telemetry, clock, range(5, 10))
        raise Crash
    if is_killed:
        make_killed()
    clock.sleep(40)
    train(clock, [1] * 5, start=10)
    figures = report()
    assert figures["runs_in_folder"] == 1
    assert figures["seconds"] == pytest.approx({"downtime": 40, "productive": 15, "other": 0}, abs=0.01)


@pytest.mark.parametrize("jump", [8 * 3600, -3600])
def test_timestamps_and_intervals_go_by_the_clock_as_it_stood(clock, capsys, jump):
    began = clock.wall()
    with (
        pytest.raises(Crash),
        Telemetry(**quiet(log_every_n_steps=2, sinks=[sink := Keeping()])) as telemetry,
    ):
        steps(telemetry, clock, range(5))
        await_text('"steps"')
        clock.epoch += jump
        await_text("clock_shift")
        steps(telemetry, clock, range(5, 8))
        with telemetry.phase("evaluation"):
            clock.sleep(4)
        raise Crash
    clock.sleep(40)
    train(clock, [1] * 5, start=8)

    windows = [record.time - began for record in sink.records if "perf/step_time_seconds" in record.values]
    assert windows == pytest.approx([2, 4, jump + 6, jump + 8], abs=0.01)
    assert sink.records[-1].time - began == pytest.approx(jump + 12, abs=0.01)

    after = load_report("telemetry/run", since=began + jump + 7, until=began + jump + 10)
    assert after.to_dict()["seconds"] == pytest.approx(
        {"productive": 1, "evaluation": 2, "other": 0}, abs=0.01
    )
    assert after.to_dict()["interval"]["since"] == pytest.approx(began + jump + 7, abs=0.01)
    assert [row["step"] for row in after.history()] == [8]
    assert report(since=began + 3)["wall_seconds"] == pytest.approx(54, abs=0.01)
    assert report(since=began + jump + 50)["wall_seconds"] == pytest.approx(7, abs=0.01)
    if jump > 0:  # a time that the host slept through
        assert report(until=began + 3600)["wall_seconds"] == pytest.approx(5, abs=0.01)
    assert main(["report", "telemetry/run", "--since", "6s", "--until=-47s", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["wall_seconds"] == pytest.approx(4, abs=0.01)


def test_a_process_that_is_stopped_for_long_is_not_dead(clock):
    with Telemetry(**quiet()) as telemetry:
        steps(telemetry, clock, range(5))
        await_text('"steps"')
        copy_journal("stopped")
    clock.sleep(600)
    assert report("stopped")["status"] == "running"
