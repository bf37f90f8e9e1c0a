"""The MLflow sink against a real `mlflow server` on loopback."""

import dataclasses
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import mlflow
import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli import main
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import MLflowSink, _mlflow
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from tests.support.accounting import quiet
from tests.support.loops import Crash, train
from tests.support.processes import free_port
from tests.support.sinks import deliver, odd_values, run_info, summary, wait_until, window


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/runs.db"]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | settings, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port), 200)
        assert process.poll() is None, (folder / "log").read_text()
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_listening(port):
    time.sleep(0.1)
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    mlflow.set_tracking_uri(server)
    yield mlflow.MlflowClient(server)
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


def series(client, run_id, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))


def artifact(client, run_id, name):
    return Path(client.download_artifacts(run_id, f"telemetry/{name}", ".")).read_text()


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "telemetry_callbacks"]


def test_the_active_run_gets_metrics_summary_and_page_unasked_and_stays_open(client, clock, caplog):
    with mlflow.start_run() as active:
        run_id = active.info.run_id
        telemetry = train(clock, [1] * 6, fetch=1, sinks=None, html_report=True, log_every_n_steps=2)
        assert mlflow.active_run().info.run_id == run_id
        run = client.get_run(run_id)
        assert run.info.status == "RUNNING"
    assert series(client, run_id, "perf/step_time_seconds") == [(2, 2), (4, 2), (6, 2)]
    assert (run.data.metrics["goodput/goodput"], run.data.metrics["telemetry/goodput"]) == (50, 0.5)
    assert run.data.tags["telemetry.status"] == "completed"
    figures = load_report(telemetry.run_dir).to_dict()
    assert json.loads(artifact(client, run_id, "report.json"))["seconds"] == figures["seconds"]
    assert "50.0%" in artifact(client, run_id, "summary.txt")
    assert artifact(client, run_id, "report.html") == Path(telemetry.run_dir, "report.html").read_text()
    assert not warnings(caplog)


def test_by_default_it_starts_no_run_and_ignores_another_threads_but_joins_a_late_one(client, clock):
    other = []
    thread = threading.Thread(target=lambda: other.append(mlflow.start_run().info.run_id))
    thread.start()
    thread.join()
    before = len(client.search_runs(["0"]))
    train(clock, [1] * 4, sinks=None, run_name="alone")
    assert len(client.search_runs(["0"])) == before and not client.get_run(other[0]).data.metrics

    with Telemetry(**quiet(sinks=None, log_every_n_steps=2)) as telemetry:
        for step in range(8):
            with telemetry.step(step):
                clock.sleep(1)
            if step == 3:
                run_id = mlflow.start_run().info.run_id
        mlflow.end_run("FAILED")
    assert [step for step, _ in series(client, run_id, "perf/step_time_seconds")] == [2, 4, 6, 8]
    assert client.get_run(run_id).info.status == "FAILED"


def test_a_run_of_its_own_is_shared_by_attempts_and_ends_as_they_do(client, clock):
    sink = MLflowSink(experiment="own")
    train(clock, [1] * 4, error=Crash(), sinks=[sink], log_every_n_steps=2)
    experiment = client.get_experiment_by_name("own").experiment_id
    [run] = client.search_runs([experiment])
    assert (run.info.run_name, run.info.status) == ("run", "FAILED") and mlflow.active_run() is None
    assert "raised Crash" in run.data.tags["telemetry.event.failure"]
    train(clock, [1] * 4, start=4, sinks=[pickle.loads(pickle.dumps(sink))], log_every_n_steps=2)
    [run] = client.search_runs([experiment])
    assert run.info.status == "FINISHED" and run.data.metrics["telemetry/attempts"] == 2
    assert [step for step, _ in series(client, run.info.run_id, "perf/step_time_seconds")] == [2, 4, 6, 8]


def test_sync_sends_a_stored_run_with_its_page(client, clock, monkeypatch):
    train(clock, [1] * 4, error=Crash())
    train(clock, [1] * 4, start=4)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "synced")
    assert main(["sync", "telemetry/run", "--sink", "mlflow"]) == 0
    [run] = client.search_runs([client.get_experiment_by_name("synced").experiment_id])
    assert (run.info.status, run.data.metrics["telemetry/steps"]) == ("FINISHED", 8)
    assert "<html" in artifact(client, run.info.run_id, "report.html")


def test_the_run_that_a_launcher_has_named_is_joined_and_left_open(client, clock, monkeypatch):
    run_id = client.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    train(clock, [1] * 4, sinks=None)
    run = client.get_run(run_id)
    assert (run.info.status, run.data.metrics["telemetry/steps"]) == ("RUNNING", 4)


def test_many_metrics_and_odd_names_fit_the_servers_limits(client, monkeypatch):
    sizes, log_batch = [], mlflow.MlflowClient.log_batch
    monkeypatch.setattr(
        mlflow.MlflowClient,
        "log_batch",
        lambda self, *args, **kwargs: (
            sizes.append(len(kwargs["metrics"])) or log_batch(self, *args, **kwargs)
        ),
    )
    run_id = client.create_run("0").info.run_id
    names = {"acc@1": 1.0, "../up": 2.0, "/a//b/": 3.0, "\N{CJK UNIFIED IDEOGRAPH-640D}": 4.0}
    records = [window(step, {f"m{index}": float(step) for index in range(12)}) for step in range(100)]
    dispatcher = deliver([MLflowSink(run_id=run_id)], [*records, window(1, odd_values() | names)])
    assert not dispatcher.dropped() and len(sizes) == 3 and max(sizes) <= 1000
    assert len(series(client, run_id, "m11")) == 100
    found = client.get_run(run_id).data.metrics
    assert [found[key] for key in ("acc_1", "_./up", "_/a/_/b/_", "\N{CJK UNIFIED IDEOGRAPH-640D}")] == [
        1,
        2,
        3,
        4,
    ]
    assert math.isnan(found["nan"]) and found["tensor"] == 2.5


def test_a_name_that_the_user_logs_is_left_to_them(client):
    run_id = client.create_run("0").info.run_id
    client.log_metric(run_id, "loss", 777, step=1)
    for step in (2, 3):
        deliver([MLflowSink(run_id=run_id)], [window(step, {"loss": 1.0, "mine": 2.0, "learning/loss": 1.0})])
    assert series(client, run_id, "loss") == [(1, 777)]
    assert series(client, run_id, "mine") == [(2, 2), (3, 2)] and series(client, run_id, "learning/loss")


def test_figures_arrive_while_the_job_runs_and_survive_an_outage(client, monkeypatch):
    monkeypatch.setattr(_mlflow, "SEND_EVERY_SECONDS", 0.05)
    failures, log_batch = [1, 2], mlflow.MlflowClient.log_batch

    def flaky(self, *args, **kwargs):
        if failures and failures.pop():
            raise mlflow.MlflowException("busy", mlflow.protos.databricks_pb2.TEMPORARILY_UNAVAILABLE)
        return log_batch(self, *args, **kwargs)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", flaky)
    run_id = client.create_run("0").info.run_id
    dispatcher = Dispatcher([MLflowSink(run_id=run_id)], Guard())
    dispatcher.start(run_info())
    dispatcher.publish([window(1), window(2)])
    wait_until(lambda: series(client, run_id, "learning/loss"))
    dispatcher.close(30)
    assert series(client, run_id, "learning/loss") == [(1, 1), (2, 2)] and not dispatcher.dropped()


@pytest.mark.parametrize("trouble", ["no such run", "deleted run", "no server"])
def test_a_broken_destination_is_one_warning_and_counted(client, caplog, trouble):
    run_id = client.create_run("0").info.run_id
    client.delete_run(run_id)
    uri = f"http://me:hunter2@127.0.0.1:{free_port()}" if trouble == "no server" else None
    sink = MLflowSink(run_id="0" * 32 if trouble == "no such run" else run_id, tracking_uri=uri)
    dispatcher = Dispatcher([sink], Guard())
    dispatcher.start(run_info())
    dispatcher.publish([window(1), summary(1)])
    dispatcher.close(1 if uri else 30)
    assert dispatcher.dropped() == {"mlflow": 2}
    assert 1 <= len(warnings(caplog)) <= 1 + bool(uri) and "hunter2" not in caplog.text


def test_lightnings_logger_is_joined_unasked(client, server):
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import MLFlowLogger

    from telemetry_callbacks.lightning import TelemetryCallback
    from tests.support.lightning_jobs import Model, loader

    logger = MLFlowLogger("lightning", tracking_uri=server)
    callbacks = [TelemetryCallback(**quiet(sinks=None))]
    Trainer(logger=logger, callbacks=callbacks, max_epochs=1, enable_checkpointing=False).fit(
        Model(), loader(4)
    )
    run = client.get_run(logger.run_id)
    assert run.info.status == "FINISHED" and run.data.tags["telemetry.status"] == "completed"
    assert {"learning/loss", "telemetry/goodput"} <= run.data.metrics.keys()


def test_another_stage_keeps_to_its_own_keys_and_artifacts(client):
    run_id = client.create_run("0").info.run_id
    for stage, step in (("fit", 100), ("test", 7)):
        records = [window(step), summary(step, text=stage)]
        deliver([MLflowSink(run_id=run_id)], records, dataclasses.replace(run_info(), stage=stage))
    assert series(client, run_id, "learning/loss") == [(100, 100)]
    assert series(client, run_id, "test/learning/loss") == [(7, 7)]
    assert [artifact(client, run_id, name) for name in ("summary.txt", "test/summary.txt")] == ["fit", "test"]


def test_the_run_of_report_to_mlflow_is_joined_although_the_trainer_ends_it_first(client, caplog):
    from telemetry_callbacks.transformers import TelemetryCallback
    from tests.support.transformers_jobs import trainer

    telemetry = TelemetryCallback(**quiet(sinks=None, log_every_n_steps=2))
    trainer(telemetry, report_to="mlflow", max_steps=6, logging_strategy="steps", logging_steps=3).train()
    run = mlflow.last_active_run()
    assert run.info.status == "FINISHED" and run.data.metrics["telemetry/steps"] == 6
    assert [step for step, _ in series(client, run.info.run_id, "learning/loss")] == [2, 4, 6]
    assert [step for step, _ in series(client, run.info.run_id, "loss")] == [3, 6] and not warnings(caplog)
