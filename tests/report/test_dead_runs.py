"""A run that ended badly after its last save, and that nothing has resumed."""

import random
import subprocess
import sys

import pytest

from telemetry_callbacks import Telemetry
from tests.report.histories import EVALUATION, SAVE, Attempt, found, history
from tests.support.accounting import quiet, report
from tests.support.loops import Crash, make_killed, new_process

EVERY_100 = ((SAVE, 100, 2),)


def loop(clock, first, last, saves, *, pace=lambda step: 0.1, inside=False, crashes=True, failing=()):
    """Saves when the steps in `saves` are done: after the step's block, or `inside` it."""

    def save(done):
        if done in saves:
            try:
                with telemetry.phase(SAVE):
                    clock.sleep(1)
                    if done in failing:
                        raise OSError
            except OSError:
                pass

    new_process(clock)
    try:
        with Telemetry(**quiet(total_steps=400)) as telemetry:
            for step in range(first, last):
                with telemetry.step(step):
                    clock.sleep(pace(step))
                    if inside:
                        save(step + 1)
                if not inside:
                    save(step + 1)
            if crashes:
                raise Crash
    except Crash:
        pass


def unsaved(figures):
    return next((each for each in figures["findings"] if each["category"] == "unsaved_work"), None)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("is_killed", [False, True])
def test_saved_at_100_and_dead_at_381(clock, is_killed, inside):
    loop(clock, 0, 381, {100}, inside=inside)
    if is_killed:
        make_killed()
    figures = report()
    finding = unsaved(figures)
    assert (finding["start_step"], finding["end_step"]) == (100, 381)
    assert finding["seconds"] == pytest.approx(28.1) == figures["disruption_cost_seconds"]
    assert "281 steps" in finding["title"]
    assert figures["checkpoints"]["last_step"] == 100
    assert figures["progress"]["remaining_steps"] == 300
    assert figures["progress"]["remaining_seconds"] == pytest.approx(30)


def test_the_summary_says_where_a_restart_begins():
    text = str(history(Attempt(0, 181, "killed", stops=EVERY_100), total_steps=400))
    assert "181 of 400 steps, with 300 to go from the save of step 100, about 36.0 s more" in text
    assert "No checkpoint holds the last 81 steps" in text
    assert "with 400 to go from the start" in str(history(Attempt(0, 81, "failed"), total_steps=400))


@pytest.mark.parametrize("seed", range(6))
def test_it_is_what_a_restart_then_throws_away(clock, seed):
    """With steps that grow, a slow first step, and stalls on both sides of the save."""
    dice = random.Random(seed)
    saved, last = sorted(dice.sample(range(1, 120), 2))
    stalls = {0, *dice.sample(range(last + 2), 3)}
    pace = lambda step: 30 if step in stalls else 0.5 + step / 200  # noqa: E731
    loop(clock, 0, last + 2, {saved}, pace=pace, inside=seed % 2)
    before = report()
    loop(clock, saved, saved + 5, (), crashes=False)
    after = report()
    assert unsaved(before)["seconds"] == pytest.approx(after["seconds"]["lost_progress"])
    assert unsaved(after) is None


def test_the_time_to_finish_is_what_the_restart_then_takes():
    stops = (*EVERY_100, (EVALUATION, 70, 5))
    dead = Attempt(0, 381, "killed", stops=stops)
    finished = history(dead, Attempt(300, 1000, stops=stops)).to_dict()
    left = history(dead, total_steps=1000).to_dict()["progress"]["remaining_seconds"]
    assert left == pytest.approx(finished["attempts"][-1]["wall_seconds"])


@pytest.mark.parametrize("inside", [False, True])
def test_a_save_that_failed_holds_nothing(clock, inside):
    loop(clock, 0, 250, {100, 200}, failing={200}, inside=inside)
    assert report()["checkpoints"]["last_step"] == unsaved(report())["start_step"] == 100
    assert "1 save failed" in unsaved(report())["advice"]


@pytest.mark.parametrize(
    ("attempts", "last_step", "steps"),
    [
        ([Attempt(0, 200, "killed", stops=EVERY_100)], 100, (100, 200)),  # the kill cut the save short
        ([Attempt(0, 200, "failed", stops=EVERY_100)], 200, None),
        ([Attempt(0, 250, "preempted", stops=EVERY_100)], 200, (200, 250)),
        ([Attempt(0, 250, stops=EVERY_100)], 200, None),
        ([Attempt(0, 250, "interrupted", stops=EVERY_100)], 200, None),
        ([Attempt(0, 150, "failed", stops=EVERY_100), Attempt(100, 170, "failed")], 100, (100, 170)),
        ([Attempt(0, 350, "failed", stops=EVERY_100), Attempt(100, 170, "failed")], 100, (100, 170)),
        ([Attempt(0, 150, "failed", stops=EVERY_100), Attempt(0, 70, "failed")], None, None),
        ([Attempt(0, 150, "failed"), Attempt(100, 270, "failed")], None, None),  # it saves unseen
    ],
)
def test_the_save_that_counts(attempts, last_step, steps):
    figures = history(*attempts).to_dict()
    finding = unsaved(figures)
    assert figures["checkpoints"]["last_step"] == last_step
    assert (finding and (finding["start_step"], finding["end_step"])) == steps


def test_a_restart_that_dies_before_training_has_resumed_nothing(clock):
    loop(clock, 0, 181, {100})
    with pytest.raises(Crash), Telemetry(**quiet()):
        clock.sleep(5)
        raise Crash
    assert unsaved(report())["seconds"] == pytest.approx(8.1)


def test_a_second_fit_in_one_process_is_no_checkpoint(clock):
    loop(clock, 0, 150, {100}, crashes=False)
    loop(clock, 150, 180, ())
    assert report()["checkpoints"]["last_step"] == 100
    assert unsaved(report())["seconds"] == pytest.approx(8)


def test_steps_after_a_divergence_are_not_worth_saving():
    findings = found(Attempt(0, 190, "failed", stops=EVERY_100, nan_from=151))
    assert findings["unsaved_work"]["seconds"] == pytest.approx(5)
    assert "unsaved_work" not in found(Attempt(0, 190, "failed", stops=EVERY_100, nan_from=90))


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os.kill(os.getpid(), 15)", "sys.exit(1)"])
def test_a_process_that_ends_in_the_middle_of_a_save(ending):
    script = f"""
import os, sys, time
from pathlib import Path
from telemetry_callbacks import Telemetry
with Telemetry(**{quiet()}) as telemetry:
    for step in range(20):
        with telemetry.step(step):
            time.sleep(0.002)
        if step % 10 == 9:
            with telemetry.phase("checkpoint_save"):
                time.sleep(0.01)
                if step == 19:
                    while '"step":20' not in next(Path().glob("telemetry/**/*.jsonl")).read_text():
                        time.sleep(0.05)
                    {ending}
                    time.sleep(30)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode
    figures = report()
    assert figures["checkpoints"]["last_step"] == 10
    assert (unsaved(figures)["start_step"], unsaved(figures)["end_step"]) == (10, 20)
