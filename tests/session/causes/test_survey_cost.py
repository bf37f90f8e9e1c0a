"""A survey takes no more looks than its answer needs, and all looks together stay below any finding."""

import contextlib
import itertools
import os
import random
import statistics
import sys
import threading
import time

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._session.causes import sampler, scheduler
from telemetry_callbacks._session.causes.survey_length import SurveyLength
from telemetry_callbacks._session.causes.survey_tally import Blame, StepLook, SurveyTally
from telemetry_callbacks._session.recording.owners import CodeLocation
from telemetry_callbacks._session.recording.timeline import Timeline
from tests.support.accounting import quiet

LINE = CodeLocation("line", "forward", "model.py", 41)


def looks_needed(seed, step_seconds, in_calls, at_fault=0.0, blame=Blame.SURE):
    chance, tally = random.Random(seed), SurveyTally("cpu")
    length = SurveyLength(tally, step_seconds)
    while not length.is_enough:
        draw, step = chance.random(), len(tally.looks)
        look = StepLook(step, 1000, is_host=draw < in_calls + at_fault)
        tally.looks.append(look._replace(line=LINE, blame=blame) if draw < at_fault else look)
        length.update(len(tally.looks))
    return len(tally.looks)


@pytest.mark.parametrize(("in_calls", "most"), [(0.02, 64), (0.95, 88), (0.3, 200)])
def test_a_healthy_step_gets_few_looks(in_calls, most):
    assert max(looks_needed(seed, 0.02, in_calls) for seed in range(30)) <= most


def test_a_step_too_small_to_mend_gets_the_fewest_whatever_it_shows():
    assert looks_needed(0, 0.0004, 0.3, at_fault=0.6) == 32


@pytest.mark.parametrize(
    ("share", "blame"), [(0.12, Blame.SURE), (0.12, Blame.IF_LARGE), (0.25, Blame.IF_DOMINANT)]
)
def test_an_early_stop_seldom_misses_a_fault_just_over_the_threshold(share, blame):
    assert sum(looks_needed(seed, 0.02, 0.05, share, blame) < 1000 for seed in range(100)) <= 2


def test_a_survey_that_seldom_meets_a_step_ends_all_the_same():
    length = SurveyLength(SurveyTally("cpu"), 0.02)
    for taken in range(401):
        length.update(taken)
    assert length.is_enough


def test_the_share_of_queues_that_drain_after_a_look_corrects_the_idle_time():
    """60% of the queues had work, and a third of those drain in each moment."""
    tally = SurveyTally("cuda")
    tally.framework_looks = 300
    for index in range(300):
        tally.looks.append(StepLook(index, 1_000_000, is_host=index >= 120))
        if index < 120:
            tally.add_queued_work(1_000_000, drained_soon=index < 40)
    result = tally.result()
    assert result.host / result.time == pytest.approx(0.4)


@pytest.mark.parametrize(("utilization", "host", "excess"), [(20, 80, 70), (50, 50, 50), (8, 95, 70)])
def test_work_that_only_nvml_saw_is_taken_from_the_launches_before_a_slow_line(utilization, host, excess):
    """70 looks find a slow line and 25 the model's launches, all with an empty queue, and 5 find work."""
    tally, slow = SurveyTally("cuda"), CodeLocation("line", "forward", "model.py", 7)
    tally.framework_looks = 100
    for step in range(100):
        line, blame = (slow, Blame.SURE) if step < 70 else (LINE, Blame.NONE)
        tally.looks.append(StepLook(step, 1_000_000, line, step < 95, blame))
        tally.add_queue_reading(1_000_000, is_busy=step >= 95)
    tally.add_queued_work(5_000_000, drained_soon=True)
    for _ in range(2):
        tally.add_gpu_readings({"utilization_percent": utilization})
    result = tally.result()
    assert (result.host, result.lines[0].excess) == (1000 * host, 1000 * excess)
    assert sum(line.host for line in result.lines) == result.host


def test_looks_in_an_operators_last_moment_are_given_back_to_it():
    """90 looks seem to find Python, 30 of them in a loop. 45 come a moment before an operator's end."""
    tally, loop = SurveyTally("cpu"), CodeLocation("line", "forward", "model.py", 7)
    tally.framework_looks = 300
    kinds = [
        (30, {"line": loop, "is_host": True, "blame": Blame.SURE}),
        (5, {"line": loop, "is_near_an_end": True}),
        (60, {"line": LINE, "is_host": True}),
        (40, {"line": LINE, "is_near_an_end": True}),
        (165, {"line": LINE}),
    ]
    tally.looks = [StepLook(step, 1_000_000, **kind) for count, kind in kinds for step in range(count)]
    result = tally.result()
    assert result.host / result.time == pytest.approx(50 / 300) == tally.host_share()
    assert {line.line: line.host for line in result.lines} == {7: 30_000, 41: 20_000}


def test_looks_that_tiny_operators_put_off_go_to_the_line_where_others_got_through():
    tally, loop = SurveyTally("cpu"), CodeLocation("line", "forward", "model.py", 7)
    tally.framework_looks = 100
    kinds = [
        (20, {"line": loop, "is_host": True, "blame": Blame.SURE, "was_put_off": True}),
        (30, {"line": LINE, "was_put_off": True}),
        (50, {"line": LINE}),
    ]
    tally.looks = [StepLook(step, 1_000_000, **kind) for count, kind in kinds for step in range(count)]
    assert {line.line: (line.time, line.excess) for line in tally.result().lines} == {
        7: (50_000, 50_000),
        41: (50_000, 0),
    }


@pytest.mark.parametrize(("present", "is_ours"), [(1e-5, True), (sampler._TURN_SECONDS, True), (0.02, False)])
def test_a_child_that_is_forked_in_a_burst_gets_the_jobs_switch_interval(monkeypatch, present, is_ours):
    own = sys.getswitchinterval()
    monkeypatch.setattr(sampler, "_own_intervals", [own])
    sys.setswitchinterval(present)
    try:
        if not (child := os.fork()):
            os._exit(sys.getswitchinterval() != pytest.approx(own if is_ours else present, rel=0.01))
    finally:
        sys.setswitchinterval(own + 1e-9)
    assert os.waitpid(child, 0)[1] == 0


class SlowBurst(scheduler.Burst):
    """Each look keeps the GIL for 2 ms, and it asks for one after another."""

    def __init__(self):
        super().__init__(0.001)
        self.looks = 0

    def open(self, resources):
        pass

    def other_threads(self):
        return ()

    def keep(self, look):
        self.looks += 1
        end = time.perf_counter() + 0.002
        while time.perf_counter() < end:
            pass


def test_slow_looks_become_rare_once_the_allowance_is_spent(monkeypatch):
    monkeypatch.setattr(scheduler, "ALLOWANCE_NS", 30_000_000)
    bursts, burst = scheduler.BurstScheduler(Timeline(time.perf_counter_ns), True, Guard()), SlowBurst()
    bursts.start(burst)
    time.sleep(0.6)
    bursts.close()
    assert 3 <= burst.looks <= 24 and bursts.cost_ns >= 2_000_000 * (burst.looks - 1)


@pytest.mark.parametrize("has_a_busy_thread", [False, True])
def test_a_survey_does_not_speed_up_a_job_whose_threads_share_the_gil(has_a_busy_thread):
    """The return to its own pace would be a slowdown."""
    own, seen, is_over = sys.getswitchinterval(), [], threading.Event()

    def spin():
        while has_a_busy_thread and not is_over.is_set():
            pass

    (thread := threading.Thread(target=spin)).start()
    with contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        telemetry, end = stack.enter_context(Telemetry(**quiet())), time.monotonic() + 1.5
        for step in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            with telemetry.step(step):
                time.sleep(0.005)
            if any(each.name == "telemetry-burst" for each in threading.enumerate()):
                seen.append(sys.getswitchinterval())
    thread.join()
    assert (statistics.median(seen) == pytest.approx(own)) is has_a_busy_thread
    assert sys.getswitchinterval() == pytest.approx(own)
