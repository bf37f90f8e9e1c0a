"""Attempts and runs, exactly, on the scripted clock."""

import shutil
import threading
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry, load_report
from tests.support.accounting import Keeping, exactly, journals, quiet, report, spent
from tests.support.loops import Crash, make_killed, new_process, train
from tests.support.sinks import wait_until


def attempts(name="run", **options):
    return [(a["status"], a["start_step"], a["end_step"]) for a in report(name, **options)["attempts"]]


def folders():
    return sorted(path.name for path in Path("telemetry").iterdir())


def test_what_a_crash_cost(clock):
    new_process(clock, age=2)
    train(clock, [1] * 40)
    make_killed()
    clock.sleep(9)
    new_process(clock, age=2)
    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink], log_every_n_steps=10)) as telemetry:
        with telemetry.phase("checkpoint_restore"):
            clock.sleep(0.5)
        for step in range(25, 100):
            with telemetry.step(step):
                clock.sleep(4 if step == 25 else 1)
    assert spent() == exactly(
        productive=100, lost_progress=15, downtime=9, startup=4, checkpoint_restore=0.5, compilation=3
    )
    assert attempts() == [("killed", 0, 40), ("completed", 25, 100)]
    figures = report()
    assert figures["disruption_cost_seconds"] == pytest.approx(15 + 9 + 2 + 0.5 + 3)
    assert figures["disruptions"][0]["seconds"] == exactly(
        lost_progress=15, downtime=9, startup=2, checkpoint_restore=0.5, compilation=3
    )
    assert (sink.runs[0].attempt, sink.runs[0].start_step) == (2, 25)
    assert sink.series("goodput/goodput")[0] == (30, pytest.approx(100 * 30 / 61.5))
    assert sink.records[-1].values["report"] == figures


def test_lost_progress_takes_only_productive_time(clock):
    train(clock, [1] * 15 + [20] + [1] * 4, fetch=0.5, error=Crash())
    train(clock, [1] * 10, start=10)
    assert spent() == exactly(productive=20, lost_progress=10, stall=19, data_loading=10)


def test_a_restart_from_step_zero(clock):
    train(clock, [1] * 10, error=Crash())
    clock.sleep(5)
    train(clock, [1] * 10)
    assert spent() == exactly(productive=10, lost_progress=10, downtime=5)


def test_a_crash_before_the_first_step(clock):
    train(clock, [1] * 10, error=Crash())
    clock.sleep(5)
    with pytest.raises(Crash), Telemetry(**quiet()):
        clock.sleep(2)
        raise Crash
    clock.sleep(5)
    train(clock, [1] * 5, start=8)
    assert attempts() == [("failed", 0, 10), ("failed", None, None), ("completed", 8, 13)]
    assert spent() == exactly(productive=13, lost_progress=2, downtime=10, training_preparation=2)


def test_a_rollback_past_several_attempts(clock):
    for start in (0, 10, 20):
        train(clock, [1] * 10, start=start, error=Crash())
    train(clock, [1] * 10, start=5)
    assert spent() == exactly(productive=15, lost_progress=25)
    assert report()["throughput"]["samples"] == 60


def test_a_hang_before_a_kill_is_not_downtime(clock):
    with pytest.raises(Crash), Telemetry(**quiet()) as telemetry:
        for step in range(11):
            with telemetry.step(step):
                clock.sleep(1)
                if step == 10:
                    clock.sleep(600)
                    wait_until(lambda: journals() and b'"compute":[601000000]' in journals()[0].read_bytes())
                    snapshot = journals()[0].read_bytes()
                    raise Crash
    journals()[0].write_bytes(snapshot)
    make_killed()
    clock.sleep(7)
    train(clock, [1] * 5, start=10)
    assert spent() == exactly(productive=15, stall=600, lost_progress=1, downtime=7)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt()])
def test_the_gap_after_a_chosen_end_is_not_job_time(clock, error):
    train(clock, [1] * 10, error=error)
    clock.sleep(500)
    train(clock, [1] * 10, start=10)
    assert spent() == exactly(productive=20)
    assert attempts()[0][0] == ("completed" if error is None else "interrupted")


def test_a_long_gap_is_a_pause(clock):
    train(clock, [1] * 10, error=Crash())
    clock.sleep(101)
    train(clock, [1] * 10, start=10, max_downtime_seconds=100)
    assert spent() == exactly(productive=20)
    assert any("pause" in note for note in report()["notes"])


def test_a_clock_that_is_behind_gives_no_negative_downtime(clock):
    train(clock, [1] * 10, error=Crash())
    clock.epoch -= 8
    train(clock, [1] * 10, start=5)
    assert spent() == exactly(productive=15, lost_progress=5)
    assert any("downtime between them is unknown" in note for note in report()["notes"])


def test_a_new_start_after_completion_is_a_new_run(clock):
    sink = Keeping()
    train(clock, [1] * 10, sinks=[sink])
    train(clock, [2] * 3, sinks=[sink])
    assert (spent(), spent(run=1)) == (exactly(productive=6), exactly(productive=10))
    assert [run.attempt for run in sink.runs] == [1, 1]
    assert sink.runs[0].run_id != sink.runs[1].run_id
    with pytest.raises(ValueError, match="no run 3"):
        report(run=3)


def test_a_running_job_reads_and_silence_on_another_host_is_death(clock, monkeypatch):
    with Telemetry(**quiet()) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                clock.sleep(1)
        wait_until(lambda: journals() and journals()[0].stat().st_size and report()["steps"] == 3)
        assert (report()["status"], report()["goodput"]) == ("running", 1)
        shutil.copytree("telemetry/run", "telemetry/copy")
    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    assert report("copy")["status"] == "running"
    clock.sleep(31)
    assert (report("copy")["status"], report("copy")["wall_seconds"]) == ("killed", 3)


def test_intervals(clock):
    began = clock.wall()
    train(clock, [1] * 10, fetch=1, error=Crash())
    clock.sleep(10)
    train(clock, [1] * 10, start=5)
    assert spent(since=began + 0.5, until=began + 3.25) == exactly(data_loading=1.5, productive=1.25)
    assert spent(since=began + 18, until=began + 25) == exactly(data_loading=1, lost_progress=1, downtime=5)
    assert spent(last_seconds=12) == exactly(downtime=2, productive=10)
    assert spent(since=0) == spent()
    with pytest.raises(ValueError, match="none of the run"):
        report(since=began + 100)


def test_checkpoint_advice_needs_failures(clock):
    def attempt(start, end, error):
        try:
            with Telemetry(**quiet()) as telemetry:
                for step in range(start, end):
                    with telemetry.step(step):
                        clock.sleep(1)
                    if (step + 1) % 400 == 0:
                        with telemetry.phase("checkpoint_save"):
                            clock.sleep(2)
                if error:
                    raise error
        except Crash:
            pass

    attempt(0, 700, Crash())
    assert report()["checkpoints"]["advice"] is None
    attempt(400, 1100, Crash())
    attempt(800, 1400, None)
    advice = report()["checkpoints"]["advice"]
    assert advice["interval_steps"] == pytest.approx((2 * 2 * 1000) ** 0.5, rel=0.05)
    assert advice["seconds_saved"] == pytest.approx(606 - 2 * 63, rel=0.02)


def saved_at_step_ten(clock, **options):
    with pytest.raises(Crash), Telemetry(**quiet(run_name=None, **options)) as telemetry:
        for step in range(15):
            with telemetry.step(step):
                clock.sleep(1)
            if step == 9:
                state = telemetry.state_dict()
        raise Crash
    return state


def resume(clock, state, **options):
    with Telemetry(**quiet(run_name=None, **options)) as telemetry:
        telemetry.load_state_dict(state)
        for step in range(10, 20):
            with telemetry.step(step):
                clock.sleep(1)
    return Path(telemetry.run_dir).name


def test_a_checkpoint_names_its_run(clock, monkeypatch):
    state = saved_at_step_ten(clock)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    name = resume(clock, state)
    assert folders() == [name] == [state["run_name"]]
    assert spent(name) == exactly(productive=20, lost_progress=5)


def test_a_checkpoint_carries_the_totals_when_the_folder_is_gone(clock):
    sink = Keeping()
    state = saved_at_step_ten(clock, sinks=[sink])
    shutil.rmtree("telemetry")
    clock.sleep(3)
    name = resume(clock, state, sinks=[sink])
    assert spent(name) == exactly(productive=20, downtime=8)
    assert attempts(name) == [("killed", 0, 10), ("completed", 10, 20)]
    assert report(name)["disruption_cost_seconds"] is None
    assert any("unknown" in note for note in report(name)["notes"])
    assert [(run.run_id, run.attempt) for run in sink.runs] == [(sink.runs[0].run_id, n) for n in (1, 2)]


@pytest.mark.parametrize(
    "state", [{}, {"version": 99, "run_name": 3}, {"version": 1, "run_name": "../x", "carried": 1}]
)
def test_any_checkpoint_state_loads(clock, state):
    name = resume(clock, state)
    assert folders() == [name]
    assert spent(name) == exactly(productive=10)


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [
        ("TELEMETRY_RUN_NAME", "mine", "mine"),
        ("SLURM_JOB_ID", "7", "slurm-7"),
        ("JOBSET_NAME", "llm/a", "jobset-llm-a"),
        ("TORCHELASTIC_RUN_ID", "x1", "torchrun-x1"),
    ],
)
def test_the_environment_names_a_run(clock, monkeypatch, variable, value, name):
    monkeypatch.setenv(variable, value)
    for start, error in ((0, Crash()), (0, Crash()), (3, None)):
        new_process(clock)
        train(clock, [1] * 5, start=start, error=error, run_name=None)
    assert folders() == [name]
    assert len(attempts(name)) == 3


def test_torchruns_default_id_names_nothing(clock, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    for _ in range(2):
        new_process(clock)
        train(clock, [1], error=Crash(), run_name=None)
    assert [name[:4] for name in folders()] == ["run-", "run-"]


def test_a_sweep_in_one_scheduler_job_is_separate_runs(clock, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    new_process(clock)
    train(clock, [1] * 2, error=Crash(), run_name=None)
    train(clock, [1] * 3, run_name=None)
    new_process(clock)
    monkeypatch.setattr("sys.argv", ["train.py", "--lr", "3"])
    train(clock, [1] * 4, run_name=None)
    assert [attempts(name) for name in folders()] == [
        [("failed", 0, 2)],
        [("completed", 0, 3)],
        [("completed", 0, 4)],
    ]


def test_two_live_jobs_with_one_name_are_kept_apart(clock, caplog):
    with Telemetry(**quiet()) as first:
        with first.step(0):
            clock.sleep(1)
        wait_until(lambda: journals() and journals()[0].stat().st_size)
        rival = threading.Thread(target=train, args=(clock, [1] * 3))
        rival.start()
        rival.join()
        with first.step(1):
            clock.sleep(1)
    assert (attempts(run=1), attempts(run=2)) == ([("completed", 0, 2)], [("completed", 0, 3)])
    assert "clash" in caplog.text
    assert all(any("same time" in note for note in report(run=n)["notes"]) for n in (1, 2))


def test_an_object_store_gets_whole_segments(clock, monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    opened = MemoryFileSystem._open

    def never_appending(self, path, mode="rb", **options):
        assert "a" not in mode
        return opened(self, path, mode, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", never_appending)
    monkeypatch.setattr("telemetry_callbacks._journal.writer._SEGMENT_BYTES", 100)
    train(clock, [1] * 10, error=Crash(), log_dir="memory://bucket/logs")
    train(clock, [1] * 10, start=5, log_dir="memory://bucket/logs", html_report=True)
    assert load_report("memory://bucket/logs/run").to_dict()["seconds"]["lost_progress"] == 5
    names = MemoryFileSystem().find("/bucket/logs/run")
    MemoryFileSystem().rm("/bucket", recursive=True)
    assert "/bucket/logs/run/report.html" in names
    assert any(name.endswith("part-000001.jsonl") for name in names)
    assert not list(Path().iterdir())
