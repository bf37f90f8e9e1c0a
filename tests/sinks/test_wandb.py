import dataclasses
import math
import pickle
import types

import pytest
import wandb

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import WandbSink
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from telemetry_callbacks.sinks._registry import FrameworkLoggers, make_sinks, name_of
from telemetry_callbacks.sinks._wandb_run import SharedRun
from tests.support.accounting import quiet
from tests.support.processes import run_python
from tests.support.readback import (
    tensorboard_scalars,
    wandb_axes,
    wandb_history,
    wandb_records,
    wandb_summary,
)
from tests.support.sinks import deliver, host_sample, odd_values, run_info, summary, wait_until, window


@pytest.fixture(autouse=True)
def own_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb.teardown()
    yield
    wandb.teardown()
    wandb.run = None  # a disabled run stays there for good


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "telemetry_callbacks"]


def series(key, axis=None):
    axis = axis or wandb_axes(".")[key]
    return [(row[axis], row[key]) for row in wandb_history(".") if key in row]


def opened(checked=("wandb",), run=None, **framework_loggers):
    (sink,) = [
        s
        for s in make_sinks(checked, FrameworkLoggers(**framework_loggers), Guard())
        if name_of(s) == "wandb"
    ]
    sink.open(run or run_info())
    return sink


def test_our_own_run_is_shared_by_attempts_and_ends_with_the_breakdown():
    sink = WandbSink(project="speed", tags=["a"])
    hosts = [host_sample(80, rank, {"system/cpu": float(rank)}) for rank in (1, 0)]
    assert not deliver([sink], [window(80), *hosts, window(90, odd_values()), window(100)]).dropped()
    sink = pickle.loads(pickle.dumps(sink))
    assert not deliver([sink], [window(90), summary(90)], run_info(attempt=2, start_step=80)).dropped()

    assert series("learning/loss") == [(80, 80), (100, 100), (90, 90)]
    assert wandb_axes(".")["learning/loss"] == "telemetry/step"
    assert series("tensor") == [(90, 2.5)] and math.isnan(float(series("nan")[0][1]))
    assert (series("system/cpu"), series("system/hosts/node1/cpu")) == ([(80, 0)], [(80, 1)])
    assert (series("hardware/cpu"), series("hardware/hosts/node1/cpu")) == ([(80, 0)], [(80, 1)])
    final = wandb_summary(".")
    assert (final["telemetry/goodput"], final["telemetry/seconds/custom/export"]) == (0.75, 0.5)
    assert any(key.startswith("telemetry/breakdown") for key in wandb_history(".")[-1])
    runs = [record.run for record in wandb_records(".") if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert (runs[0].project, runs[0].display_name) == ("speed", "demo")


@pytest.mark.parametrize("alerts", [False, True])
def test_alerts_are_raised_on_request_once_for_each_problem(alerts):
    names = ["hang", "hang_ranks", "loss_spike", "straggler", "straggler"]
    events = [window(5, {"name": name, "message": f"{name} <@U1>"}, "event") for name in names]
    drops = window(5, {"system/dropped_records": 3.0}, "goodput")
    run = dataclasses.replace(run_info(), world_size=2)
    assert not deliver([WandbSink(alerts=alerts)], [*events, drops], run).dropped()
    raised = [(r.alert.title, r.alert.level, r.alert.text) for r in wandb_records(".") if r.HasField("alert")]
    assert raised == alerts * [
        ("Telemetry: hang", "ERROR", "Step 5: hang_ranks &lt;@\u200bU1&gt;"),
        ("Telemetry: straggler", "WARN", "Step 5: straggler &lt;@\u200bU1&gt;"),
    ]
    assert series("telemetry/records_dropped") == [(5, 3)]


def test_a_run_that_cannot_be_watched_leaves_a_note():
    notes = []
    SharedRun(types.SimpleNamespace(), Guard(notes.append), watch=True)
    assert len(notes) == 1 and "wandb" in notes[0]


def test_a_user_who_starts_a_run_beside_ours_gets_their_own():
    sink = opened()
    assert wandb.run is None
    theirs = wandb.init(name="theirs")
    pickle.dumps(sink)
    sink.write([window(1), summary(1, "failed")])
    sink.close()
    wandb.log({"after": 1})
    assert theirs.name == "theirs"
    theirs.finish()
    assert series("after", "_step") == [(0, 1)]
    codes = {}
    for record in wandb_records("."):
        if record.HasField("run"):
            is_theirs = record.run.run_id == theirs.id
        elif record.HasField("exit"):
            codes.setdefault("theirs" if is_theirs else "ours", []).append(record.exit.exit_code)
    assert codes == {"ours": [1], "theirs": [0]}


def test_a_user_who_passes_step_loses_no_row_across_a_restart():
    for attempt, (start, end) in enumerate([(0, 100), (80, 120)], 1):
        with wandb.init(id="theirs", resume="allow"):
            sink = opened(None, run_info(attempt=attempt, start_step=start))
            for step in range(start, end):
                wandb.log({"accuracy": step}, step=step)
                if step % 20 == 19:
                    sink.write(
                        [window(step + 1, {"learning/loss": step + 1.0, "accuracy": -1.0, "extra": 1})]
                    )
                    sink.write([window(step + 3, {"goodput/goodput": 50.0}, "goodput")])
            sink.write([summary(end)])
            sink.close()
    assert series("accuracy", "_step") == [(step, step) for step in [*range(100), *range(80, 120)]]
    assert series("learning/loss") == [(step, step) for step in (20, 40, 60, 80, 100, 100, 120)]
    assert series("goodput/goodput")[-1] == (122, 50)
    assert len(series("extra", "telemetry/step")) == 7
    assert set(wandb_axes(".")) == {"learning/loss", "goodput/goodput"}


def test_a_key_is_the_users_from_the_moment_that_they_log_it():
    with wandb.init() as run:
        sink = opened(None)
        sink.write([window(1, {"loss": 1.0})])
        for step in (10, 20):
            wandb.log({"loss": 777}, step=step)
            sink.write([window(step, {"loss": 1.0, "perf/mfu": 0.5})])
        sink.close()
        assert "_log" not in vars(run)
    assert series("loss", "_step") == [(0, 1), (10, 777), (20, 777)]
    assert series("perf/mfu") == [(10, 0.5), (20, 0.5)]


def test_beside_a_wandb_logger_a_user_who_passes_step_loses_no_row():
    from lightning.pytorch.loggers import WandbLogger

    logger = WandbLogger()
    with logger.experiment as run:
        sink = opened(loggers=[logger], axis=lambda: 0)
        for step in range(6):
            run.log({"accuracy": step}, step=step)
            sink.write([window(step), window(step, {"goodput/goodput": 50.0}, "goodput")])
        sink.close()
    assert series("accuracy", "_step") == series("learning/loss") == [(step, step) for step in range(6)]


@pytest.mark.parametrize(("commit", "steps"), [(None, [1, 2, 3, 4]), (True, [1, 2, 3, 4]), (False, [4])])
def test_a_silent_user_gets_every_window_unless_merging_is_asked_for(commit, steps):
    with wandb.init() as run:
        sink = WandbSink(commit=commit)
        deliver([sink], [window(1), window(2)])
        deliver([sink], [window(3), window(4)])
    assert series("learning/loss") == [(step, step) for step in steps]
    assert "_finish" not in vars(run)


@pytest.mark.parametrize(
    "their_step", [lambda step: step, lambda step: step // 50 - 1], ids=["step", "epoch"]
)
def test_a_user_who_passes_step_rarely_loses_no_row_and_nor_do_we(their_step):
    with wandb.init():
        sink = opened(None)
        for step in range(10, 210, 10):
            sink.write([window(step), window(step, {"goodput/goodput": 50.0}, "goodput")])
            if step % 50 == 0:
                wandb.log({"accuracy": step}, step=their_step(step))
        sink.close()
        wandb.log({"test": 1}, step=their_step(200))
    assert series("accuracy", "_step") == [(their_step(step), step) for step in (50, 100, 150, 200)]
    assert series("test", "_step") == [(their_step(200), 1)]
    assert series("learning/loss") == [(step, step) for step in range(10, 210, 10)]
    assert series("goodput/goodput") == [(step, 50) for step in range(10, 210, 10)]
    if their_step(50):  # there was room between the user's rows, so little waited for the end
        assert sum(at <= 200 for at, _ in series("learning/loss", "_step")) >= 15


def test_rows_are_committed_once_the_users_own_show_that_it_is_safe():
    with wandb.init() as run:
        sink = opened(None)
        sink.write([window(1), window(2)])
        assert run.summary["learning/loss"] == 2
        for epoch in range(2):
            wandb.log({"epoch": epoch})
        wandb.log({"first half": 1}, commit=False)
        sink.write([window(3), window(4)])
        wandb.log({"second half": 2})
        sink.write([window(5)])
        sink.close()
        assert "_log" not in vars(run)  # nothing is held
    assert series("learning/loss") == [(step, step) for step in range(1, 6)]
    assert series("first half", "second half") == [(2, 1)]


def test_beside_the_trainers_own_callback_rows_are_committed_on_its_axis():
    with wandb.init() as run:
        sink = opened(None, wandb_step_key="train/global_step")
        sink.write([window(step) for step in (50, 100, 150)])
        assert run.step == 3
        sink.close()
    assert series("learning/loss", "train/global_step") == [(50, 50), (100, 100), (150, 150)]


def test_a_script_that_never_finishes_its_run_keeps_every_window():
    script = """
import wandb
from telemetry_callbacks import Telemetry
wandb.init()
with Telemetry(sinks=["wandb"], log_every_n_steps=2, html_report=False) as telemetry:
    for step in range(20):
        with telemetry.step(step):
            telemetry.record({"loss": step // 2})
"""
    run_python("-c", script)
    assert series("learning/loss") == [(2 * window + 2, window) for window in range(10)]


def test_finishing_the_run_before_the_fit_ends_keeps_the_windows_and_the_totals(clock, caplog):
    wandb.init()
    with Telemetry(**quiet(sinks=[WandbSink()], log_every_n_steps=2)) as telemetry:
        for step in range(21):
            with telemetry.step(step):
                clock.sleep(1)
        wandb.finish()
    assert series("perf/step_time_seconds") == [(step, 1) for step in [*range(2, 22, 2), 21]]
    final = wandb_summary(".")
    assert (final["telemetry/steps"], final["telemetry/seconds/productive"]) == (21, 21)
    assert not warnings(caplog)


def test_a_later_fit_on_the_same_run_keeps_our_keys():
    with wandb.init():
        for step in (1, 2):
            deliver([WandbSink()], [window(step)])
            wandb.log({"theirs": step})
    assert series("learning/loss") == [(1, 1), (2, 2)]


def test_a_wandb_logger_starts_its_own_run_and_keeps_its_axis():
    from lightning.pytorch.loggers import WandbLogger

    logger = WandbLogger()
    around = {"loggers": [logger], "axis": lambda: 7, "logged": lambda key: key == "val"}
    assert len(make_sinks(["wandb", "logger"], FrameworkLoggers(**around), Guard())) == 1
    sink = opened(**around)
    sink.write([window(1)])
    assert wandb.run is None
    logger.log_metrics({"loss": 1.0}, step=3)
    sink.write([window(2, {"learning/loss": 2.0, "val": 9.0})])
    logger.log_metrics({"loss": 2.0, "val": 1.0}, step=8)
    sink.close()
    logger.experiment.finish()
    assert series("loss", "trainer/global_step") == [(3, 1), (8, 2)]
    assert series("val", "trainer/global_step") == [(8, 1)]
    assert series("learning/loss") == [(1, 1), (2, 2)]
    assert series("learning/loss", "trainer/global_step") == [(7, 1), (7, 2)]


def test_a_wandb_logger_that_never_starts_is_reported(caplog):
    from lightning.pytorch.loggers import WandbLogger

    sinks = make_sinks(["wandb"], FrameworkLoggers([WandbLogger()]), Guard())
    assert deliver(sinks, [window(1), window(2)]).dropped() == {"wandb": 2}
    assert len(warnings(caplog)) == 1 and wandb.run is None


def test_the_default_starts_no_run_but_joins_a_late_one(tmp_path):
    sink = opened(None)
    sink.write([window(1)])
    assert not list(tmp_path.rglob("*.wandb"))
    with wandb.init():
        sink.write([window(2, {"perf/mfu": 0.5})])
        sink.close()
    assert (series("learning/loss"), series("perf/mfu")) == ([(1, 1)], [(2, 0.5)])


def test_a_run_finished_too_early_is_one_warning_and_counted(caplog):
    sink = WandbSink()
    dispatcher = Dispatcher([sink], Guard())
    with wandb.init():
        dispatcher.start(run_info())
        wait_until(lambda: sink._rows)
    dispatcher.publish([window(1), summary(1)])
    dispatcher.close(30)
    assert dispatcher.dropped() == {"wandb": 2}
    assert len(warnings(caplog)) == 1 and "wandb.finish()" in caplog.text


def test_disabled_runs_take_everything_quietly(caplog):
    deliver([WandbSink(mode="disabled")], [window(1), summary(1)])
    with wandb.init(mode="disabled"):
        deliver([WandbSink()], [window(1), summary(1)])
    assert not warnings(caplog)


def test_no_key_gives_one_message_with_the_remedy(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    assert deliver([WandbSink(mode="online")], [window(1)]).failed() == ["wandb"]
    assert len(warnings(caplog)) == 1 and "wandb login" in caplog.text


def test_exiting_while_sinks_open_still_delivers_ahead_of_wandbs_own_exit_hook():
    script = """
import atexit
from telemetry_callbacks.sinks import TensorBoardSink, WandbSink
from tests.support.sinks import *

def end():
    dispatcher.publish([window(2), summary(2)])
    dispatcher.close(60)

dispatcher = Dispatcher([WandbSink(), TensorBoardSink()], Guard(), on_exit=end)
atexit.register(end)
dispatcher.start(run_info())
dispatcher.publish([window(1)])
"""
    assert run_python("-c", script).stderr == ""
    assert series("learning/loss") == [(1, 1), (2, 2)]
    assert wandb_summary(".")["telemetry/goodput"] == 0.75
    assert tensorboard_scalars("run") == {"learning/loss": [(1, 1), (2, 2)]}


def test_another_stage_keeps_to_its_own_keys_and_axis():
    with wandb.init():
        deliver([WandbSink()], [window(100), summary(100)])
        deliver(
            [WandbSink()], [window(7), summary(7, "failed")], dataclasses.replace(run_info(), stage="test")
        )
    assert (series("learning/loss"), series("test/learning/loss")) == ([(100, 100)], [(7, 7)])
    final = wandb_summary(".")
    assert (final["telemetry/status"], final["test/telemetry/status"]) == ("completed", "failed")


def test_with_report_to_wandb_no_window_waits_for_the_trainers_rare_rows():
    from telemetry_callbacks.transformers import TelemetryCallback
    from tests.support.transformers_jobs import trainer

    telemetry = TelemetryCallback(**quiet(sinks=None, log_every_n_steps=2))
    trainer(telemetry, report_to="wandb", max_steps=10, logging_strategy="steps", logging_steps=5).train()
    assert "_log" not in vars(wandb.run)  # nothing is held
    wandb.finish()
    assert [step for step, _ in series("perf/step_time_seconds")] == [2, 4, 6, 8, 10]
    assert [step for step, _ in series("train/loss", "train/global_step")] == [5, 10]
