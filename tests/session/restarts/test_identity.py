"""Which attempts are one run: branches, arrays, rollbacks and names as people write them."""

from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli import main
from tests.support.accounting import Keeping, quiet, report
from tests.support.loops import Crash, train


def resume(clock, state, start, steps, **options):
    telemetry = Telemetry(**quiet(**{"run_name": None, **options}))
    telemetry.load_state_dict(state)
    with telemetry:
        for step in range(start, start + steps):
            with telemetry.step(step):
                clock.sleep(1)
    return telemetry


def test_fine_tunes_from_one_checkpoint_are_runs_of_their_own(clock):
    state, sink = train(clock, [1] * 20).state_dict(), Keeping()
    tuned = [resume(clock, state, 20, 10, sinks=[sink]) for _ in range(3)]
    assert [Path(each.run_dir).name for each in tuned] == ["run", "run-branch", "run-branch-2"]
    reports = [load_report(each.run_dir).to_dict() for each in tuned]
    assert [(r["steps"], len(r["disruptions"]), r["seconds"]["productive"]) for r in reports] == [
        (30, 0, 30),
        (30, 0, 10),
        (30, 0, 10),
    ]
    assert [r["seconds"] for r in reports] == [each["seconds"] for each in sink.values("report")]
    assert any("branch of 'run'" in note for note in reports[1]["notes"])
    assert resume(clock, tuned[1].state_dict(), 30, 5).run_dir == tuned[1].run_dir


def test_a_named_run_that_goes_back_is_a_rollback(clock):
    state = train(clock, [1] * 20).state_dict()
    resume(clock, state, 20, 80, run_name="run")
    resume(clock, state, 20, 10, run_name="run")
    assert report()["seconds"]["lost_progress"] == 80
    assert [finding["title"] for finding in report()["findings"]] == ["A rollback threw work away"]


def test_a_crashed_continuation_is_restarted_and_not_branched(clock):
    state = train(clock, [1] * 20).state_dict()
    train(clock, [1] * 5, start=20, error=Crash())
    assert Path(resume(clock, state, 20, 10).run_dir).name == "run"
    assert (len(report()["disruptions"]), report()["seconds"]["lost_progress"]) == (1, 5)


def test_tasks_of_an_array_are_separate_runs_and_each_resumes_its_own(clock, monkeypatch):
    sink = Keeping()
    for task, start, error in [(0, 0, Crash()), (1, 0, None), (0, 4, None)]:
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        train(clock, [1] * 6, start=start, error=error, sinks=[sink])
    first, second = report(run=1), report(run=2)
    assert [(a["status"], a["start_step"]) for a in first["attempts"]] == [("failed", 0), ("completed", 4)]
    assert (len(second["attempts"]), second["disruptions"], second["runs_in_folder"]) == (1, [], 2)
    assert sink.values("report")[-1]["attempts"] == first["attempts"]


def test_an_array_that_is_a_chain_stays_one_run(clock, monkeypatch):
    for task in range(3):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        train(clock, [1] * 5, start=5 * task, error=Crash())
    assert (report()["runs_in_folder"], len(report()["attempts"])) == (1, 3)


def test_a_resume_that_nothing_names_says_how_to_join(clock):
    notes = load_report(train(clock, [1] * 3, start=60, run_name=None).run_dir).to_dict()["notes"]
    assert any("begins at step 60" in note and "run_name" in note for note in notes)


@pytest.mark.parametrize(
    ("variable", "value", "told"),
    [
        ("TORCHELASTIC_MAX_RESTARTS", "3", "torchrun restarts it already"),
        ("SLURM_RESTART_COUNT", "1", "Slurm requeues it already"),
        ("SLURM_RESTART_COUNT", "0", "--max-restarts"),
    ],
)
def test_a_job_is_not_told_to_use_the_restarter_that_it_has(clock, monkeypatch, variable, value, told):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv(variable, value)
    train(clock, [1] * 10, error=Crash())
    clock.sleep(100)
    train(clock, [1] * 10, start=10)
    [advice] = [finding["advice"] for finding in report()["findings"] if finding["category"] == "downtime"]
    assert told in advice


@pytest.mark.parametrize("name", ["run\u00a01", "実験\u30001", "\u0645\u06cc\u200c\u0631\u0648"])
def test_names_with_other_spaces(clock, capsys, name):
    train(clock, [1], run_name=name)
    main(["report"])
    assert f"Run {name}: completed" in capsys.readouterr().out


def test_lone_surrogates_are_spelt_out(clock, caplog):
    odd = "caf\udce9"
    telemetry = Telemetry(**quiet(labels={odd: odd}, html_report=True))
    with telemetry, telemetry.step(0), telemetry.phase(odd):
        telemetry.record({odd: 1, f"{odd}_loss": float("nan")})
        clock.sleep(1)
    assert report()["seconds"]["custom/caf\\udce9"] == 1 and report()["labels"] == {
        "caf\\udce9": "caf\\udce9"
    }
    assert load_report("telemetry/run").history()[0]["caf\\udce9"] == 1 and "failed" not in caplog.text


def test_lightnings_default_root_dir_is_not_ignored_in_silence(capsys):
    from telemetry_callbacks.lightning import TelemetryCallback
    from tests.support.lightning_jobs import Model, loader, trainer

    callback = TelemetryCallback(**quiet(print_summary=True))
    trainer(callback, max_steps=2, default_root_dir="elsewhere").fit(Model(), loader(2))
    assert f"Folder: {Path('telemetry/run').absolute()}" in capsys.readouterr().out
    assert any("default_root_dir" in note for note in report()["notes"])
