"""Whatever a job does during our trace, it goes on, and a profiler of its own gets its events."""

from pathlib import Path

import pytest

from tests.support.processes import finish, start_python


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("profiling_on_this_thread", []),
        ("profiling_on_a_thread_that_training_waits_for", []),
        ("profiling_on_a_thread_that_training_waits_for", ["--stacks"]),
        ("profiling_on_a_thread_for_many_steps", []),
        ("profiling_from_inside_a_range", []),
        ("profiling_on_both_threads", []),
        ("profiling_jax_on_another_thread", []),
        ("profiled_throughout", []),
        ("profiled_throughout_on_another_thread", []),
    ],
)
def test_a_trace_yields_to_the_jobs_own_profiler(job, name, flags):
    job.start(name)
    assert "a profiler of its own" in job.profile(*flags, refused=True)
    assert job.finish()["status"] == "completed" and Path("theirs").exists()


def test_a_profiler_that_has_finished_is_no_obstacle(job):
    job.start("profiled_earlier")
    assert job.profile()["operators"]
    job.finish()


def test_a_forked_child_records_nothing(job):
    job.start("forking")
    assert len(job.profile("--stacks")["traces"][0]["steps"]) == 3
    job.finish()
    assert Path("theirs").exists()


def test_a_child_that_is_forked_after_a_trace_can_exit(job):
    root = Path(__file__).parents[3]
    script = start_python("-m", "tests.session.traces.jobs", "forking_afterwards", Path.cwd(), cwd=root)
    try:
        job.wait_for("ready", script.pid)
        job.profile()
    finally:
        Path("stop").touch()
        finish(script)


def test_a_fit_that_ends_in_the_trace_keeps_its_whole_steps(job):
    job.start("ending_in_the_trace")
    assert len(job.profile("--steps", "50")["traces"][0]["steps"]) == 1
    assert job.finish()["status"] == "completed" and Path("theirs").exists()


@pytest.mark.parametrize("name", ["failing_in_the_trace", "closed_by_another_thread"])
def test_a_fit_that_is_cut_short_leaves_the_profiler_fit_for_use(job, name):
    job.start(name)
    assert "ended" in job.profile("--steps", "50", refused=True)
    job.finish()
    assert Path("theirs").exists()


def test_a_job_that_is_killed_in_the_trace_leaves_no_file_and_no_wait(job):
    job.start("killed_in_the_trace")
    assert "died" in job.profile(refused=True)
    job.finish(expect=-9)
    assert "is dead" in job.profile(refused=True)


def test_a_failed_export_does_not_reach_the_job(job):
    job.start("failing_export")
    assert "The profiler failed" in job.profile(refused=True)
    assert job.finish()["status"] == "completed"


def test_weights_and_random_state_are_those_of_a_fit_with_no_trace(job):
    job.start("learning")
    assert "aten::addmm" in {each["name"] for each in job.profile()["operators"]}
    job.finish()
