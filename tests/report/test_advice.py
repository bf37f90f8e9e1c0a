"""Advice that is safe to follow, in the words of the run's framework."""

import math
import re

import pytest
from msgspec import structs

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._report import rates
from tests.report.histories import EVALUATION, SAVE, Attempt, found, history
from tests.support.accounting import quiet

SAVES = ((SAVE, 10, 0.01),)


def advice(findings):
    return " ".join(finding["advice"] for finding in findings.values())


def test_costly_saves_and_a_crash_give_one_interval():
    stops = ((SAVE, 40, 1.5),)
    findings = found(Attempt(0, 128, "failed", stops=stops), Attempt(120, 200, stops=stops))
    assert re.findall(r"every_n_train_steps=(\d+)\)", advice(findings)) == ["82"]  # Daly, for 28.3 s
    findings = found(Attempt(0, 159, "failed", stops=stops), Attempt(120, 200, stops=stops))
    assert len(re.findall(r"every_n_train_steps=(\d+)\)", advice(findings))) == 1
    assert "Saving more often would cost more" in findings["lost_progress"]["advice"]


def test_a_short_run_is_told_intervals_that_still_save_and_validate():
    findings = found(Attempt(0, 60, stops=((SAVE, 20, 1), (EVALUATION, 10, 1))), val_check_interval=10)
    assert "every_n_train_steps=30)" in findings[SAVE]["advice"] and "33%" in findings[SAVE]["advice"]
    assert "val_check_interval=30 in place of 10" in findings[EVALUATION]["advice"]
    assert "changes what the model learns" in findings[EVALUATION]["advice"]
    assert "every_n_train_steps" not in advice(found(Attempt(0, 60, stops=((SAVE, 30, 1),))))


def test_saves_are_never_advised_to_be_over_an_hour_apart():
    findings = found(Attempt(0, 400, step=120, stops=((SAVE, 10, 300),)))
    assert "every_n_train_steps=30)" in findings[SAVE]["advice"]


@pytest.mark.parametrize(
    ("framework", "expected"),
    [
        ("lightning", ["Try num_workers=2", "every_n_train_steps=100)", "val_check_interval=100"]),
        ("keras", ["Try num_workers=2", "save_freq=200", "validation_freq=10"]),
        ("transformers", ["Try dataloader_num_workers=2", "save_steps=100", "eval_steps=100"]),
        ("loop", ["Try num_workers=2", "every 100 steps, in place", "every 100 steps in place"]),
    ],
)
def test_each_framework_gets_its_own_words(framework, expected):
    attempt = Attempt(0, 300, fetch=0.1, stops=((SAVE, 10, 1), (EVALUATION, 10, 1)))
    settings = {"num_workers": 0, "val_check_interval": 10, "accumulate_grad_batches": 2}
    findings = found(attempt, framework=framework, **settings)
    for category, words in zip(["data_loading", SAVE, EVALUATION], expected, strict=True):
        assert words in findings[category]["advice"]


@pytest.mark.parametrize("settings", [{"num_workers": 0}, {"num_workers": 31}, {}])
def test_an_iterable_dataset_must_be_sharded_first(settings):
    attempt = Attempt(0, 50, fetch=0.5)
    assert "must be sharded first" in advice(found(attempt, iterable_dataset=True, **settings))
    assert "shard" not in advice(found(attempt, iterable_dataset=False, **settings))


def test_a_pipeline_that_prefetches_is_not_told_to():
    slow = {"framework": "keras", "input_kind": "tf.data"}
    assert ".prefetch" in advice(found(Attempt(0, 50, fetch=0.1), **slow))
    assert ".prefetch" not in advice(found(Attempt(0, 50, fetch=0.1), prefetches=True, **slow))


@pytest.mark.parametrize("launcher", [None, "torchrun", "slurm", "kubernetes"])
def test_a_job_that_a_launcher_restarted_is_not_told_to_use_one(launcher):
    again = Attempt(50, 60, gap=30, settings={"restarted_by": launcher})
    text = found(Attempt(0, 50, "failed", stops=SAVES), again)["downtime"]["advice"]
    assert ("--max-restarts" in text, "--requeue" in text) == (not launcher, not launcher)


@pytest.mark.parametrize("framework", ["lightning", "keras", "transformers", "loop"])
def test_a_preempted_job_is_told_to_save_on_preemption_unless_it_does(framework):
    attempts = Attempt(0, 90, "preempted", stops=((SAVE, 50, 0.1),)), Attempt(50, 100)
    text = found(*attempts, framework=framework)["lost_progress"]["advice"]
    assert "save_on_preemption" in text and "then loses nothing" in text
    text = found(*attempts, framework=framework, save_on_preemption=True)["lost_progress"]["advice"]
    assert text.startswith("save_on_preemption is on, yet")


@pytest.mark.parametrize("status", ["completed", "interrupted", "failed"])
def test_a_rollback_is_called_one(status):
    stops = ((SAVE, 20, 0.01),)
    finding = found(Attempt(0, 100, status, stops=stops), Attempt(20, 60, stops=stops))["lost_progress"]
    assert "rollback" in finding["title"] and "more often" not in finding["advice"]
    assert (finding["start_step"], finding["end_step"], finding["seconds"]) == (20, 100, pytest.approx(8))


def test_going_back_by_one_save_after_a_kill_is_no_rollback():
    stops = ((SAVE, 20, 0.01),)
    assert "rollback" not in str(found(Attempt(0, 100, "killed", stops=stops), Attempt(80, 90)))


def test_a_loop_whose_saves_are_unmarked_is_not_told_to_start_saving():
    findings = found(Attempt(0, 90, "failed"), Attempt(50, 100, "failed"), framework="loop")
    assert list(findings) == ["lost_progress"] and "resumes from checkpoints" in advice(findings)


@pytest.mark.parametrize(("resume", "stops", "seconds"), [(30, SAVES, 2 * 4.5), (0, (), 3 * 5.5 + 2 * 2)])
def test_three_failures_at_one_step_are_a_crash_loop(resume, stops, seconds):
    again = Attempt(resume, 35, "failed", startup=2, gap=2, stops=stops)
    attempts = Attempt(0, 35, "failed", startup=2, stops=stops), again, again
    findings = found(*attempts)
    loop = findings["crash_loop"]
    assert (loop["seconds"], loop["end_step"]) == (pytest.approx(seconds), 35)
    assert "ended at step 35 (ValueError)" in loop["evidence"] and list(findings) == ["crash_loop"]
    assert history(*attempts).to_dict()["checkpoints"]["advice"] is None
    assert "crash_loop" not in found(*attempts[:2])


def test_attempts_that_end_before_their_first_save_are_told_how_to_keep_something():
    stops = ((SAVE, 100, 0.1),)
    stuck = [Attempt(100, end, "failed", stops=stops) for end in (150, 120, 170)]
    findings = found(Attempt(0, 110, "failed", stops=stops), *stuck, Attempt(100, 200, stops=stops))
    assert findings["crash_loop"]["seconds"] == pytest.approx(14)
    assert "was in a crash loop" in findings["crash_loop"]["title"]
    assert int(re.search(r"every_n_train_steps=(\d+)\)", findings["crash_loop"]["advice"])[1]) < 20


def test_failures_with_headway_between_them_are_no_crash_loop():
    attempts = [Attempt(start, start + 15, "failed", stops=SAVES) for start in (0, 10, 20, 30)]
    assert "crash_loop" not in found(*attempts)


def test_a_killed_run_with_no_checkpoint():
    [finding] = found(Attempt(0, 50, "killed")).values()
    assert "All of this is lost unless it was saved" in finding["evidence"]
    assert "ModelCheckpoint" in finding["advice"]
    assert list(found(Attempt(0, 55, "killed", stops=SAVES))) == ["unsaved_work"]
    assert found(Attempt(0, 50, "failed", stops=SAVES)) == found(Attempt(0, 50)) == {}


def test_a_failed_save_is_no_save():
    failing = Attempt(0, 15, "killed", stops=SAVES, events=((10, "failed_save"),))
    figures = history(failing).to_dict()["checkpoints"]
    assert (figures["saves"], figures["failed_saves"]) == (0, 1)
    assert "no save succeeded" in found(failing)["no_checkpoint"]["evidence"]
    retried = Attempt(0, 15, stops=SAVES * 2, events=((10, "failed_save"),))
    assert history(retried).to_dict()["checkpoints"]["saves"] == 1
    many = Attempt(0, 305, stops=((SAVE, 2, 0.01),), events=[(s, "failed_save") for s in range(4, 305, 2)])
    figures = history(many).to_dict()["checkpoints"]
    assert (figures["saves"], figures["failed_saves"]) == (1, 151)


def test_divergence_comes_first_and_takes_its_time_from_the_other_findings():
    stops = ((SAVE, 50, 0.001),)
    healthy = history(Attempt(0, 300, fetch=0.1, startup=100, stops=stops)).to_dict()
    report = history(Attempt(0, 300, fetch=0.1, startup=100, stops=stops, nan_from=101)).to_dict()
    assert report["seconds"] == healthy["seconds"]
    assert [(f["category"], round(f["seconds"])) for f in report["findings"]] == [
        ("divergence", 40),
        ("startup", 95),
        ("data_loading", 10),
    ]
    first = report["findings"][0]
    assert (first["start_step"], first["end_step"]) == (101, 300) and "step 100 or an" in first["advice"]


def test_a_loss_that_recovers_has_not_diverged():
    assert found(Attempt(0, 45, events=((42, "non_finite_loss"), (43, "finite_loss")))) == {}
    # A version 1 journal has no event for the recovery.
    assert found(Attempt(0, 45, events=((12, "non_finite_loss"),))) == {}
    assert list(found(Attempt(0, 45, events=((42, "non_finite_loss"),)))) == ["divergence"]


def test_divergence_is_seen_after_hundreds_of_other_events():
    flickers = [(step, ("non_finite_loss", "finite_loss")[step % 2]) for step in range(2, 300)]
    assert found(Attempt(0, 400, events=flickers, nan_from=350))["divergence"]["start_step"] == 350


@pytest.mark.parametrize(("resume", "nan_from", "expected"), [(70, 55, (55, 9.6)), (50, math.inf, None)])
def test_divergence_outlives_a_restart_only_in_the_weights(resume, nan_from, expected):
    first = Attempt(0, 70, "failed", nan_from=55, stops=((SAVE, 10, 1e-6),))
    finding = found(first, Attempt(resume, 100, gap=5, nan_from=nan_from)).get("divergence")
    assert (finding and (finding["start_step"], round(finding["seconds"], 1))) == expected


def test_divergence_in_a_real_loop(clock):
    with Telemetry(**quiet()) as telemetry:
        for index in range(300):
            with telemetry.step(index):
                clock.sleep(0.1)
                telemetry.record({"loss": math.nan if index >= 100 else 1.0})
    [finding] = load_report(telemetry.run_dir).to_dict()["findings"]
    assert (finding["category"], finding["start_step"]) == ("divergence", 101)
    assert finding["seconds"] == pytest.approx(20)


@pytest.mark.parametrize(("fraction", "seconds"), [(0.2, None), (0.6, 6.0)])
def test_padding_is_an_upper_bound(monkeypatch, fraction, seconds):
    real = rates.throughput
    monkeypatch.setattr(
        rates, "throughput", lambda *args: structs.replace(real(*args), padding_fraction=fraction)
    )
    finding = found(Attempt(0, 100), framework="transformers").get("padding")
    assert (finding and finding["seconds"]) == pytest.approx(seconds)
    assert not finding or ("upper bound" in finding["evidence"] and "model learns" in finding["advice"])
