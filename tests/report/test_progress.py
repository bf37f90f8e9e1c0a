"""Time and cost to finish, and the lengths of a run that do not depend on how its attempts ended."""

import pytest

from telemetry_callbacks import Telemetry, list_runs, load_report
from tests.report.histories import EVALUATION, SAVE, Attempt, history
from tests.report.runs import from_records
from tests.support.accounting import Keeping, quiet, report
from tests.support.loops import Crash, train

STOPS = ((SAVE, 70, 4), (EVALUATION, 150, 12), ("custom/export", 30, 1))


def left(*attempts, **settings):
    return history(*attempts, **settings).to_dict()["progress"]


@pytest.mark.parametrize("step", [200, 210, 299, 300, 301, 555, 899, 900, 990])
def test_the_stops_to_come_are_counted_whole(step):
    whole, part = (
        history(
            Attempt(0, end, "interrupted", fetch=0.02, startup=40, stops=STOPS), total_steps=1000
        ).to_dict()
        for end in (1000, step)
    )
    truth = whole["wall_seconds"] - part["wall_seconds"]
    assert part["progress"]["remaining_seconds"] == pytest.approx(truth, rel=0.001)
    assert whole["progress"] == {
        "total_steps": 1000,
        "remaining_steps": 0,
        "remaining_seconds": 0,
        "remaining_cost": None,
        "is_lower_bound": False,
    }


@pytest.mark.parametrize(("step", "is_lower_bound"), [(50, True), (100, True), (160, False)])
def test_before_the_first_save_and_evaluation_it_is_a_lower_bound(step, is_lower_bound):
    run = history(Attempt(0, step, "interrupted", stops=STOPS), framework="loop", total_steps=1000)
    assert run.to_dict()["progress"]["is_lower_bound"] is is_lower_bound
    assert ("not yet timed" in " ".join(str(run).split())) is is_lower_bound


@pytest.mark.parametrize("plan", [{}, {"validation_freq": 1}, {"checkpoint_every_n_epochs": 1}])
def test_a_trainer_tells_whether_such_stops_will_come(plan):
    progress = from_records(settings={"total_steps": 1000, **plan}, framework="keras")["progress"]
    assert progress["is_lower_bound"] is bool(plan)


def test_sinks_get_the_time_to_finish_with_each_window(clock):
    train(clock, [2] * 40, total_steps=100, log_every_n_steps=10, sinks=[sink := Keeping()])
    assert sink.values("perf/remaining_seconds") == pytest.approx([180, 160, 140, 120])


def test_a_restart_that_dies_before_training_keeps_the_runs_price(clock):
    train(clock, [1] * 10, error=Crash(), cost_per_device_hour=3600, total_steps=30)
    with pytest.raises(Crash), Telemetry(**quiet(cost_per_device_hour=3600)):
        clock.sleep(5)
        raise Crash
    figures = report()
    assert figures["cost"]["total"] == pytest.approx(15)
    assert figures["progress"]["remaining_cost"] >= 20


def test_a_save_that_a_kill_cuts_short_is_none_unless_a_restart_uses_it():
    killed = Attempt(0, 100, "killed", stops=((SAVE, 100, 5),))
    restarts = ((), (Attempt(0, 50),), (Attempt(100, 150),))
    assert [history(killed, *rest).to_dict()["checkpoints"]["saves"] for rest in restarts] == [0, 0, 1]


def test_a_password_in_the_log_dir_is_shown_nowhere(clock, capsys):
    place = "memory://user:hunter2@host/logs"
    telemetry = train(clock, [1] * 10, log_dir=place, print_summary=True)
    loaded = load_report(telemetry.run_dir)
    shown = (capsys.readouterr().out, loaded.to_dict(), loaded._repr_html_(), list_runs(place))
    assert all("user@host" in str(each) and "hunter2" not in str(each) for each in shown)


def test_without_a_plan_or_a_step_nothing_is_known():
    assert set(left(Attempt(0, 50), cost_per_device_hour=1).values()) == {None}
    assert left(Attempt(0, 0), total_steps=10)["remaining_seconds"] is None


def test_a_phase_that_came_once_is_not_expected_again():
    attempt = Attempt(0, 50, stops=(("custom/plot", 40, 30),))
    assert left(attempt, total_steps=1000)["remaining_seconds"] == pytest.approx(95)


def test_a_resumed_attempt_sets_the_pace_and_borrows_the_stops():
    stops = ((SAVE, 100, 5),)
    attempts = Attempt(0, 250, "failed", stops=stops), Attempt(200, 230, step=0.2, stops=stops)
    assert left(*attempts, total_steps=1000)["remaining_seconds"] == pytest.approx(770 * 0.2 + 8 * 5)


def test_failures_to_come_are_counted_and_their_downtime_is_not_billed():
    attempts = [
        Attempt(start, start + 130, "killed", startup=10, gap=20, stops=((SAVE, 50, 1),))
        for start in range(0, 3000, 100)
    ]
    whole = history(*attempts[:-1], Attempt(2900, 3000, startup=10, gap=20)).to_dict()
    settings = {"total_steps": 3000, "cost_per_device_hour": 3600, "devices": 2}
    part = history(*attempts[:6], Attempt(600, 650, startup=10, gap=20), **settings).to_dict()
    seconds = whole["wall_seconds"] - part["wall_seconds"]
    assert part["progress"]["remaining_seconds"] == pytest.approx(seconds, rel=0.05)
    billed = 2 * (whole["allocated_seconds"] - part["allocated_seconds"])
    assert part["progress"]["remaining_cost"] == pytest.approx(billed, rel=0.05)


def test_a_crash_loop_that_was_mended_is_not_expected_again():
    stuck = Attempt(30, 35, "failed", startup=50, gap=10)
    attempts = Attempt(0, 35, "failed"), stuck, stuck, stuck, Attempt(30, 100)
    assert left(*attempts, total_steps=1000)["remaining_seconds"] == pytest.approx(90)


@pytest.mark.parametrize("gap", [100, 200_000])
@pytest.mark.parametrize("ending", ["completed", "preempted", "interrupted", "killed", "failed"])
def test_a_chain_has_the_same_two_lengths_however_its_jobs_end(ending, gap):
    chain = [Attempt(start, start + 100, ending, startup=2, gap=gap) for start in (0, 100, 200)]
    report = history(*chain, cost_per_device_hour=3600, devices=4).to_dict()
    assert (report["allocated_seconds"], report["allocated_goodput"]) == pytest.approx((36, 30 / 36))
    elapsed = 36 + 2 * gap
    assert (report["elapsed_seconds"], report["elapsed_goodput"]) == pytest.approx((elapsed, 30 / elapsed))
    assert report["cost"]["allocated"] == pytest.approx(4 * 36)


def test_a_timer_adds_up_by_rank_though_some_attempts_lack_a_rank():
    seconds = [[1, 2, 4], [10, 20, 40], [None, 300, 100], [1000, None, 2000], [3, 5, 7]]
    attempts = [
        Attempt(10 * index, 10 * index + 10, "failed", ranks=3, timers={"work": times})
        for index, times in enumerate(seconds)
    ]
    timer = history(*attempts).to_dict()["timers"]["work"]
    assert timer == {"min_seconds": 327, "max_seconds": 2151, "min_rank": 1, "max_rank": 2, "ranks": 3}


def test_a_rank_that_took_part_for_longer_does_not_look_slower():
    two = Attempt(0, 50, "failed", ranks=2, timers={"work": [5.0, 5.1]})
    timer = history(two, Attempt(50, 100, timers={"work": [5.0]})).to_dict()["timers"]["work"]
    assert timer == {"min_seconds": 10, "max_seconds": 10.1, "min_rank": 0, "max_rank": 1, "ranks": 2}
