"""`profile RUN_DIR` and `trace_on_slowdown`, on real jobs."""

import json
import time
from pathlib import Path

import pytest

from telemetry_callbacks._journal.trace_request import read_request

OURS = "custom/telemetry_profile"


def calls(found, name="aten::ones"):
    return sum(each["calls"] for each in found["operators"] if each["name"] == name)


def test_a_job_with_no_option_gives_the_steps_that_are_asked_for_again_and_again(job):
    job.start("steady")
    first, second = job.profile("--steps", "5"), job.profile("--stacks", "--html", "page.html")
    assert [len(found["traces"][0]["steps"]) for found in (first, second)] == [5, 3]
    assert (calls(first), calls(second)) == (6, 4)  # with the step in which the profiler warms up
    assert first["notes"][-1].startswith("A step took") and "jobs.py" in Path("page.html").read_text()
    assert "now slower" not in first["notes"][-1]
    assert "there is no rank 1" in job.profile("--ranks", "1", refused=True)
    inside = job.finish()["step_breakdown"]
    assert (
        inside["sources"]["host_seconds"] == "a profiler's trace of 8 steps"
        and inside["copy_seconds"] is None
    )
    for trace, found in zip(inside["traces"], (first, second), strict=True):
        assert list(range(trace["start_step"], trace["end_step"] + 1)) == found["traces"][0]["steps"]
        assert f'href="{trace["files"][0]}"' in Path("telemetry/run/report.html").read_text()
    assert "has ended (completed)" in job.profile(refused=True)


def test_each_step_of_an_execution_counts(job):
    job.start("several_steps_in_a_call")
    [trace] = job.profile("--steps", "8")["traces"]
    [kept] = job.finish()["step_breakdown"]["traces"]
    assert trace["steps"] == list(range(kept["start_step"], kept["start_step"] + 8))


def test_a_jax_job_is_traced(job):
    job.start("on_jax")
    found = job.profile()
    assert len(found["traces"][0]["steps"]) == 3 and calls(found, "PjitFunction(<lambda>)")
    job.finish()


def test_what_a_trace_costs_is_ours_and_no_stall_slowdown_or_hang(job):
    job.start("costly_to_trace")
    job.profile()
    report = job.finish()
    assert report["seconds"][OURS] > 3.1 and report["seconds"].get("stall", 0) == 0
    assert report["step_time"]["max_seconds"] < 1 and report["events"] == []
    assert not {OURS, "stall", "other"} & {finding["category"] for finding in report["findings"]}
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])


def test_a_slowdown_that_outlasts_the_trace_is_told(job):
    job.start("slower_afterwards")
    assert "the job is now slower" in job.profile()["notes"][-1]
    assert any(note.startswith("After the trace at step") for note in job.finish()["notes"])


def test_an_evaluation_is_never_traced(job):
    job.start("evaluating_after_each_step")
    assert len(job.profile()["traces"][0]["steps"]) == 1
    job.finish()


def test_ranks_trace_the_same_steps_and_one_that_waits_for_the_export_books_that_as_ours(job):
    job.start("two_ranks")
    found = job.profile()
    zero, one = found["traces"]
    assert (zero["rank"], one["rank"]) == (0, 1) and zero["steps"] == one["steps"]
    assert (found["ranks"][0]["rank"], found["ranks"][0]["came_last"]) == (1, 3)
    assert [trace["rank"] for trace in job.profile("--ranks", "1")["traces"]] == [1]
    report = job.finish()
    assert report["seconds"][OURS] > 2.9 and report["seconds"].get("straggler_wait", 0) < 1
    assert report["stragglers"] == [] and not any("hang" in event["name"] for event in report["events"])


def test_a_hung_job_gets_an_answer_at_once(job):
    job.start("hanging")
    began = time.monotonic()
    assert "hung" in job.profile(refused=True) and time.monotonic() - began < 20


def test_a_job_that_stands_still_unwatched_gets_an_answer_too(job, monkeypatch):
    job.start("stuck_unwatched")
    time.sleep(1)
    assert "may be hung" in job.profile("--timeout", "1", refused=True)
    monkeypatch.setattr("telemetry_callbacks._cli.live_trace._STANDSTILL_SECONDS", 1)
    assert "has finished no step for" in job.profile(refused=True, timeout=())


def test_a_request_for_another_attempt_starts_nothing(job):
    job.start("steady")
    Path("telemetry/run/trace-request.json").write_text('{"id": 1, "attempt": 5, "ranks": [0]}')
    time.sleep(2.5)
    assert OURS not in job.finish()["seconds"]


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 10**6},
        {"steps": "3"},
        {"ranks": ["../x"]},
        {"ranks": [0] * 5000},
        {"file": "/x"},
        {"id": 2**70},
    ],
)
def test_a_request_holds_only_numbers_within_limits(change):
    request = {"id": 1, "attempt": 5, "ranks": [0]}
    Path("trace-request.json").write_text(json.dumps(request))
    assert read_request(".") is not None
    Path("trace-request.json").write_text(json.dumps(request | change))
    assert read_request(".") is None


def test_a_slowdown_is_traced_and_linked_from_the_page(job):
    job.start("slowing")
    job.wait_for("telemetry/run/traces/step-*.json.gz")
    report = job.finish()
    [trace] = Path("telemetry/run/traces").iterdir()
    assert f'href="traces/{trace.name}"' in Path("telemetry/run/report.html").read_text()
    assert report["seconds"]["custom/trace_on_slowdown"] > 0
    # The steps sleep, so nearly all of their time is the host's.
    assert report["step_breakdown"]["host_seconds"] > 0.9 * report["seconds"]["productive"]
    assert "in a slowdown" in report["step_breakdown"]["sources"]["host_seconds"]
