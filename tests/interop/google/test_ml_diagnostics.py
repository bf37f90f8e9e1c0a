import pickle
import signal
import sys

import pytest

from telemetry_callbacks._core import metrics as m
from telemetry_callbacks.sinks import MLDiagnosticsSink, Record, _ml_diagnostics
from telemetry_callbacks.sinks._base import PartlyDropped, SetupError
from tests.interop.google.jobs import EPOCH, run_info, send
from tests.support.google_fakes import PROJECT

LOG = "ml_diagnostics_metric"
FULL_NAME = f"projects/{PROJECT}/locations/us-east5/machineLearningRuns/abc"


def sink_for(server):
    return MLDiagnosticsSink(run_id="abc", region="us-east5", client=server.client)


def sdk_run(**options):
    from google_cloud_mldiagnostics.custom_types.mlrun_types import MLRun

    return MLRun(name="abc", location="us-east5", project=PROJECT, **options)


def taken(server):
    entries = [{key: value for key, value in entry.items() if key != "insertId"} for entry in server.entries]
    server.entries.clear()
    for entry in entries:
        entry["timestamp"] = entry["timestamp"][:19]
    return sorted(entries, key=lambda entry: entry["resource"]["labels"]["namespace"])


def names(server):
    return {e["resource"]["labels"]["namespace"]: e["jsonPayload"]["values"] for e in server.stored(LOG)}


@pytest.fixture
def sdk_client(either_server, undetected, monkeypatch):
    from google_cloud_mldiagnostics.clients.logging_client import LoggingClient

    monkeypatch.setattr("google.cloud.logging.Client", lambda **_: either_server.client())
    return LoggingClient(PROJECT)


def test_training_entries_equal_the_sdks(either_server, sdk_client):
    from google_cloud_mldiagnostics.core.metrics import metrics_recorder
    from google_cloud_mldiagnostics.exporters.cloud_logging import CloudLoggingMetricsExporter

    from telemetry_callbacks.sinks._google_log import utc

    table = [
        (m.LOSS, 0.5, "loss", 0.5),
        (m.LEARNING_RATE, 1e-5, "learning_rate", 1e-5),
        (m.GRAD_NORM, 2.5, "gradient_norm", 2.5),
        (m.PARAMETER_COUNT, 7e9, "total_weights", 7e9),
        (m.STEP_TIME, 1.5, "step_time", 1.5),
        (m.DEVICE_TFLOPS_PER_SECOND, 300.0, "tflops", 300.0),
        (m.DEVICE_TOKENS_PER_SECOND, 900.0, "throughput", 900.0),
        (m.MFU, 0.375, "mfu", 37.5),
        (m.SAMPLES_PER_SECOND, 64.0, m.SAMPLES_PER_SECOND, 64.0),
        ("val/accuracy", 0.75, "val/accuracy", 0.75),
        ("latency", 0.25, "latency", 0.25),
    ]
    points = []
    for _, _, name, value in table:
        info = {"metric_name": name, "value": value, "step": 3, "timestamp": utc(EPOCH)}
        item = {"metric_info": info, "record_on_all_hosts": False}
        points.append(metrics_recorder._process_single_metric_item(item, is_master_host=True))
    place = {"project_id": PROJECT, "run_id": "abc", "location": "us-east5"}
    CloudLoggingMetricsExporter(place, sdk_client).export(points)
    theirs = taken(either_server)

    send(sink_for(either_server), [Record("metrics", 3, EPOCH, {key: value for key, value, _, _ in table})])
    assert len(theirs) == len(table) and taken(either_server) == theirs


@pytest.mark.parametrize(
    ("kind", "busy", "cores", "memory"),
    [
        ("gpu", ["gpu_duty_cycle", "gpu_utilization"], "gpu_tensorcore_utilization", "vram_utilization"),
        ("tpu", ["tpu_duty_cycle"], "tpu_tensorcore_utilization", "hbm_utilization"),
    ],
)
def test_hardware_entries_equal_the_sdks(either_server, sdk_client, kind, busy, cores, memory):
    from telemetry_callbacks.sinks._google_log import utc

    host = {"hostname": "node-b", "process_index": "8", "unit": "%"}
    device = {**host, "accelerator_type": kind}
    points = [("host_cpu_utilization", 40.0, host), ("host_memory_utilization", 50.0, host)]
    points += [(name, [90.0, 91.0], device) for name in busy]
    points += [(cores, [30.0, 31.0], device), (memory, [70.0, 71.0], device)]
    sdk_client.write_metrics(
        [
            {"metric_name": n, "value": v, "labels": labels, "timestamp": utc(EPOCH)}
            for n, v, labels in points
        ],
        "abc",
        "us-east5",
    )
    theirs = taken(either_server)

    values = {"system/cpu_percent": 40.0, "system/memory_percent": 50.0, "system/memory_bytes": 1e9}
    for index in range(2):
        figures = {"utilization_percent": 90.0, "tensor_core_percent": 30.0, "memory_percent": 70.0}
        values |= m.device_keys(kind, index, {name: value + index for name, value in figures.items()})
    assert all(m.describe(key) for key in values)
    send(sink_for(either_server), [Record("system", 3, EPOCH, values, {"host": "node-b", "rank": "8"})])
    assert taken(either_server) == theirs


def test_samples_are_the_throughput_without_tokens_and_the_users_names_win(server):
    send(
        sink_for(server), [Record("metrics", 1, EPOCH, {m.SAMPLES_PER_SECOND: 8.0, m.LOSS: 1.0, "loss": 2.0})]
    )
    assert names(server) == {"throughput": [8.0], "loss": [2.0], m.LOSS: [1.0]}


def test_values_that_are_no_finite_number_are_counted_and_the_rest_arrive(server):
    many = {f"metric {index}": 1.0 for index in range(1500)}
    with pytest.raises(PartlyDropped, match="loss") as raised:
        send(sink_for(server), [Record("metrics", 1, EPOCH, {m.LOSS: float("nan"), "text": "a", **many})])
    assert raised.value.count == 1 and names(server).keys() == many.keys()


@pytest.mark.parametrize("way", ["run", "full name", "variable", "active run"])
def test_the_run_is_found_and_never_created(server, monkeypatch, way):
    run = sdk_run()
    hooks = signal.getsignal(signal.SIGTERM), sys.excepthook
    options = {"run": {"run": run}, "full name": {"run_id": FULL_NAME}}.get(way, {})
    sink = pickle.loads(pickle.dumps(MLDiagnosticsSink(client=server.client, **options)))
    if way == "variable":
        monkeypatch.setenv(_ml_diagnostics.RUN_VARIABLE, FULL_NAME)
    elif way == "active run":
        from google_cloud_mldiagnostics.core import global_manager

        monkeypatch.setattr(global_manager.get_global_run_manager(), "_ml_run", run)
    send(sink, [Record("metrics", 1, EPOCH, {m.LOSS: 1.0})])

    [entry] = server.entries
    place = {"project_id": PROJECT, "location": "us-east5", "node_id": "abc", "namespace": "loss"}
    assert entry["resource"]["labels"] == place
    assert (signal.getsignal(signal.SIGTERM), sys.excepthook) == hooks


def test_hardware_is_left_to_an_sdk_run_that_samples_it(server):
    sink = MLDiagnosticsSink(run=sdk_run(log_system_metrics=True), client=server.client)
    send(
        sink, [Record("system", 1, EPOCH, {"system/cpu_percent": 1.0}), Record("metrics", 1, EPOCH, {"a": 1})]
    )
    assert list(names(server)) == ["a"]


def test_no_run_names_the_remedy(server):
    with pytest.raises(SetupError, match=r"machinelearning_run\(\).*run_id="):
        MLDiagnosticsSink(client=server.client).open(run_info())


@pytest.mark.parametrize(
    "options",
    [{"run_id": "a"}, {"run_id": "a", "region": "us-east5-b"}, {"region": "global"}, {"run": "a"}],
)
def test_bad_options_raise_at_once(options):
    with pytest.raises((TypeError, ValueError)):
        MLDiagnosticsSink(**options)
