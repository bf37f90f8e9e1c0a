"""What the report makes of a survey's record. The clock is scripted, so every figure is exact."""

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core.records import (
    GARBAGE_COLLECTION,
    Causes,
    CauseTime,
    Settings,
    StepLine,
    Survey,
)
from telemetry_callbacks._session.causes.survey_plan import SurveyPlan
from tests.support.accounting import quiet, report


@pytest.fixture
def surveyed(clock, monkeypatch):
    """Runs 200 steps whose survey, of 1,000 parts of time, is the one given."""

    def run(step_seconds=lambda step: 0.1, others=(), job=None, **fields):
        first = Survey(**{"method": "cuda", "looks": 200, "time": 1000} | fields)
        records = [Settings(job or {}), first, *others]
        monkeypatch.setattr(SurveyPlan, "update", lambda plan, rank, is_last: records * is_last)
        with Telemetry(**quiet()) as telemetry:
            for step in range(200):
                with telemetry.step(step):
                    clock.sleep(step_seconds(step))
        return report()

    return run


def line(time, excess, since=3, name="forward"):
    return StepLine("line", name, "/project/model.py", 41, time, time, excess, 0, since)


def worth(figures):
    return {each["title"]: each["seconds"] for each in figures["findings"]}


def test_only_the_excess_over_a_healthy_step_is_promised(surveyed):
    figures = surveyed(host=600, lines=[line(450, 400)])
    assert figures["step_breakdown"]["host_seconds"] == pytest.approx(12)
    assert worth(figures) == {"The step waits for Python": pytest.approx(8)}
    assert figures["findings"][0]["causes"][0]["seconds"] == pytest.approx(8)


@pytest.mark.parametrize(("step", "seconds"), [(0.02, None), (0.1, 200 * (0.09 - 0.03))])
def test_launches_alone_mean_a_small_model_or_else_a_finding_with_no_line(surveyed, step, seconds):
    figures = surveyed(lambda _: step, host=900, lines=[line(900, 0)])
    assert figures["step_breakdown"]["small_model"] is (seconds is None)
    assert worth(figures) == (
        {} if seconds is None else {"The step waits for Python": pytest.approx(seconds)}
    )
    assert not any(each["causes"] for each in figures["findings"])


@pytest.mark.parametrize(("looks", "is_small"), [(60, False), (1000, True)])
def test_a_model_is_called_small_only_on_enough_looks(surveyed, looks, is_small):
    figures = surveyed(lambda _: 0.02, host=350, looks=looks)
    assert figures["step_breakdown"]["small_model"] is is_small


def test_the_collectors_pauses_are_not_taken_from_a_line_that_never_held_them(surveyed):
    pauses = CauseTime("productive", GARBAGE_COLLECTION, "automatic collections", "", 0, 4_000_000)
    figures = surveyed(others=[Causes(0, 200, found=[pauses])], host=700, lines=[line(450, 400)])
    assert worth(figures) == {
        "The step waits for Python": pytest.approx(8),
        "Garbage collection pauses training": pytest.approx(4),
    }


def test_a_line_that_is_slow_on_one_rank_of_three_is_not_the_whole_jobs(surveyed):
    healthy = [Survey(rank=rank, method="cuda", time=1000, host=50) for rank in (1, 2)]
    figures = surveyed(others=healthy, host=800, lines=[line(750, 750)])
    assert figures["step_breakdown"]["host_seconds"] == pytest.approx(6) and worth(figures) == {}


def test_a_line_behind_heavy_steps_is_their_cause_and_is_promised_once(surveyed):
    figures = surveyed(lambda step: 0.1 + 0.5 * (step % 10 == 9), host=333, lines=[line(333, 333)])
    [finding] = figures["findings"]
    assert (finding["category"], finding["causes"][0]["line"]) == ("periodic_steps", 41)


@pytest.mark.parametrize(
    ("setting", "job", "title"),
    [
        ("optimizer_loop", {}, "The optimizer loops over parameters"),
        ("host_copies", {"pin_memory": False}, "Batches are copied from unpinned memory"),
        ("host_copies", {"pin_memory": True}, None),
    ],
)
def test_a_setting_is_named_with_its_seconds_where_it_applies(surveyed, setting, job, title):
    assert worth(surveyed(job=job, host=300, settings={setting: 250})) == (
        {title: pytest.approx(5)} if title else {}
    )


@pytest.mark.parametrize(
    ("job", "is_named"), [({"precision": "fp32"}, True), ({"precision": "bf16"}, False), ({}, False)]
)
def test_without_counters_tf32_is_advised_by_the_trainers_precision(surveyed, job, is_named):
    figures = surveyed(job=job | {"matmul_tf32": False}, host=50)
    assert worth(figures) == ({"Float32 products run without TF32": None} if is_named else {})
