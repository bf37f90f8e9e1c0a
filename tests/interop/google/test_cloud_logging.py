import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import CloudLoggingSink, Record, RetryableError
from telemetry_callbacks.sinks._base import PartlyDropped, SetupError
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from tests.interop.google.jobs import EPOCH, Timeline, logging_sink, run_info, send
from tests.support.google_fakes import PROJECT, RESOURCE, logging_client
from tests.support.processes import free_port, run_python

LOG = "telemetry_job"


def metrics(step, **values):
    return Record("metrics", step, EPOCH + step, values or {"learning/loss": 0.5})


def test_records_become_structured_entries(either_server):
    from google.cloud.logging_v2 import Resource

    resource = Resource("generic_task", {"job": "mine"})
    records = [
        metrics(1),
        Record("system", 1, EPOCH + 2, {"system/cpu_percent": 9.0}, {"host": "a", "rank": "0"}),
        Record("system", 1, EPOCH + 2, {"system/cpu_percent": 7.0}, {"host": "b", "rank": "8"}),
        Record("event", 1, EPOCH + 3.25, {"name": "hang", "message": "No progress"}),
        Record("of a later version", 1, EPOCH + 4, {}),
    ]
    send(CloudLoggingSink(client=either_server.client(), resource=resource), records)

    first, *hosts, event = either_server.stored(LOG)
    head = {"run_name": "job", "attempt": 1, "kind": "metrics", "step": 1}
    assert first["jsonPayload"] == {**head, "values": {"learning/loss": 0.5}}
    assert (first["timestamp"], first["severity"]) == ("2023-11-14T22:13:21Z", "INFO")
    assert first["resource"] == {"type": "generic_task", "labels": {"job": "mine"}}
    assert {entry["jsonPayload"]["host"] for entry in hosts} == {"a", "b"}
    assert event["severity"] == "WARNING" and event["timestamp"].startswith("2023-11-14T22:13:23.25")


def test_odd_values_arrive_with_the_good_ones(either_server):
    import torch

    odd = {"nan": float("nan"), "low": -np.inf, "numpy": np.float32(0.5), "tensor": torch.tensor(2.0)}
    odd |= {"vector": torch.ones(3), "text": "hi \ud800", "huge": "é" * 300_000, "good": 1.0}
    send(logging_sink(either_server), [metrics(1), metrics(2, **odd), metrics(3)])

    before, values, after = (payload["values"] for payload in either_server.payloads(LOG))
    assert before == after == {"learning/loss": 0.5}
    assert values.pop("huge").endswith("(284000 more characters)")
    expected = {"nan": "NaN", "low": "-Infinity", "numpy": 0.5, "tensor": 2, "vector": "<Tensor>"}
    assert values == {**expected, "text": r"hi \ud800", "good": 1}


def test_large_records_and_batches_are_split(server):
    wide = {f"{'metric' * 30}{index}": float(index) for index in range(2000)}
    summary = Record("summary", 99, EPOCH + 99, {"report": {"notes": ["note" * 100] * 2000}, "text": "done"})
    send(logging_sink(server), [*(metrics(step, **wide) for step in range(30)), summary])

    payloads = server.payloads(LOG)
    assert {k: v for p in payloads if p["step"] == 29 for k, v in p["values"].items()} == wide
    assert sum(len(p["values"].get("report", {}).get("notes", [])) for p in payloads) == 2000


def test_any_run_name_makes_a_valid_log_id(server):
    name = 'sweep/lr=3e-4 "é"' + "/" * 300
    send(logging_sink(server), [metrics(1)], run_info(name))
    [entry] = server.entries
    assert entry["logName"].startswith(f"projects/{PROJECT}/logs/telemetry_sweep%2Flr_3e-4____%2F")
    assert entry["jsonPayload"]["run_name"] == name


def test_a_retry_sends_only_what_is_left(either_server):
    job = Timeline().steps(2500, ("productive", 0.01))
    records, sink = [*job.records("completed"), metrics(1)], logging_sink(either_server)
    either_server.failures += [None, 503, 429]
    sink.open(job.run)
    for _ in range(2):
        with pytest.raises(RetryableError):
            sink.write(list(records))
    sink.write(list(records))
    assert len(either_server.entries) == len(either_server.stored("goodput_job")) + 1 == 2503


def test_five_refusals_for_quota_back_off_and_lose_nothing(server):
    server.failures += [429] * 5
    dispatcher = Dispatcher([logging_sink(server)], Guard())
    dispatcher.start(run_info())
    dispatcher.publish([metrics(step) for step in range(20)])
    assert server.entries == []
    dispatcher.close(120)

    assert [entry["jsonPayload"]["step"] for entry in server.entries] == list(range(20))
    assert dispatcher.dropped() == {}
    times = server.request_times
    assert len(times) == 6 and times[5] - times[4] > times[1] - times[0]


def test_a_partial_failure_counts_only_the_refused(either_server):
    either_server.refuses = lambda entry: entry["jsonPayload"]["step"] in (1, 3)
    with pytest.raises(PartlyDropped) as raised:
        send(logging_sink(either_server), [metrics(step) for step in range(5)])
    assert raised.value.count == 2
    assert [payload["step"] for payload in either_server.payloads(LOG)] == [0, 2, 4]


@pytest.mark.parametrize(("status", "remedy"), [(401, "gcloud auth"), (403, "roles/logging.logWriter")])
def test_refused_access_names_the_remedy(either_server, status, remedy):
    either_server.failures.append(status)
    with pytest.raises(SetupError, match=remedy):
        send(logging_sink(either_server), [metrics(1)])


def test_a_service_that_is_down_is_worth_a_retry():
    with pytest.raises(RetryableError):
        send(CloudLoggingSink(client=logging_client(free_port()), resource=RESOURCE), [metrics(1)])


def test_missing_credentials_name_the_remedy(no_credentials):
    with pytest.raises(SetupError, match="gcloud auth application-default login"):
        CloudLoggingSink().open(run_info())


def test_a_client_without_the_private_layer_still_delivers(server):
    real = server.client()
    send(CloudLoggingSink(client=SimpleNamespace(project=PROJECT, logger=real.logger)), [metrics(1)])
    send(logging_sink(server), [metrics(1)])
    assert len(server.entries) == 2 and len(server.stored(LOG)) == 1


def test_a_sink_pickles_while_open_and_serves_a_later_fit(server):
    sink = logging_sink(server)
    sink.open(run_info())
    copy = pickle.loads(pickle.dumps(sink))
    sink.close()
    for attempt, each in enumerate([sink, copy, sink], 1):
        job = Timeline(attempt=attempt).row(("productive", 1))
        send(each, job.records(), job.run)
    assert sum("job_start_time" in payload for payload in server.payloads("goodput_job")) == 3


@pytest.mark.parametrize("options", [{"project": ""}, {"client": "x"}, {"resource": "global"}])
def test_bad_options_raise_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        CloudLoggingSink(**options)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.logging_v2", None)
    with pytest.raises(ImportError, match=r"telemetry-callbacks\[gcp\]"):
        CloudLoggingSink()


def test_constructors_import_no_client():
    script = (
        "import json, sys; from telemetry_callbacks import sinks;"
        "sinks.CloudLoggingSink(); sinks.MLDiagnosticsSink(); sinks.CloudMonitoringSink();"
        "print(json.dumps(list(sys.modules)))"
    )
    loaded = json.loads(run_python("-c", script).stdout)
    assert not [name for name in loaded if name.startswith(("grpc", "google.cloud.", "google.auth"))]
