"""The OpenTelemetry sink against a loopback receiver that decodes OTLP's protobuf."""

import gzip
import http.server
import logging
import os
import pickle
import re
import threading

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli import main
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import OpenTelemetrySink
from telemetry_callbacks.sinks._details import TOTALS, Totals
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from tests.support.accounting import quiet
from tests.support.loops import Crash, train
from tests.support.processes import free_port, run_python
from tests.support.sinks import deliver, host_sample, run_info, wait_until, window


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        status = self.server.answers.pop(0) if self.server.answers else 200
        if status == 200:
            [export] = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.server.requests.append((self.path, self.headers))
            self.server.exports.append(export)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.requests, server.exports, server.answers = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def attributes(thing):
    return {pair.key: pair.value.string_value for pair in thing.attributes}


def metrics_of(export):
    return {metric.name: metric for scope in export.scope_metrics for metric in scope.metrics}


def value(export, name):
    [point] = metrics_of(export)[name].gauge.data_points
    return point.as_double


def totals(step, **seconds):
    return window(step, {"detail": Totals(seconds, 0, None, None, {})}, TOTALS)


def test_a_real_jobs_figures_are_its_reports_with_conventional_names_and_units(receiver, clock):
    telemetry = train(clock, [3] * 10, fetch=1, sinks=["otel"], total_steps=10)
    figures, last = load_report(telemetry.run_dir).to_dict(), receiver.exports[-1]
    found = metrics_of(last)
    assert (value(last, "training.goodput"), found["training.goodput"].unit) == (0.75, "1")
    assert (value(last, "training.step.duration"), found["training.step.duration"].unit) == (4, "s")
    assert [value(last, f"training.{name}") for name in ("step.completed", "sample.rate", "running")] == [
        10,
        1,
        0,
    ]
    points = found["training.time.spent"].gauge.data_points
    spent = {attributes(point)["training.category"]: point.as_double for point in points if point.as_double}
    assert spent == {name: seconds for name, seconds in figures["seconds"].items() if seconds}
    assert {attributes(point)["training.run.name"] for point in points} == {"run"}
    assert points[0].time_unix_nano / 1e9 == pytest.approx(clock.wall(), abs=0.01)
    for name, metric in found.items():
        assert re.fullmatch(r"[a-z]+(\.[a-z]+)+", name) and metric.description
        assert not any(other.startswith(f"{name}.") for other in found)
    path, headers = receiver.requests[0]
    assert (path, headers["Content-Type"]) == ("/v1/metrics", "application/x-protobuf")


def test_the_standard_variables_apply(receiver, monkeypatch):
    variables = {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{receiver.url}/mine",
        "OTEL_EXPORTER_OTLP_HEADERS": "api-key=a%20b",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "vision",
        "OTEL_RESOURCE_ATTRIBUTES": "team=a,host.name=chosen",
    }
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    deliver([pickle.loads(pickle.dumps(OpenTelemetrySink()))], [window(1)], run_info(name="half \ud800"))
    [(path, headers)], [export] = receiver.requests, receiver.exports
    assert (path, headers["api-key"], headers["Content-Encoding"]) == ("/mine", "a b", "gzip")
    assert attributes(export.resource) == {
        "service.name": "vision",
        "service.instance.id": "one",
        "host.name": "chosen",
        "team": "a",
    }


@pytest.mark.parametrize(
    ("name", "text", "warned"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", False),
        ("OTEL_METRICS_EXPORTER", "none", False),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", True),
    ],
)
def test_variables_that_rule_it_out_are_obeyed(receiver, monkeypatch, caplog, name, text, warned):
    monkeypatch.setenv(name, text)
    assert bool(deliver([OpenTelemetrySink()], [window(1)]).failed()) == warned
    assert not receiver.requests and len(caplog.messages) == warned


@pytest.mark.parametrize(("interval", "exports"), [(None, 5), ("20000", 13), ("soon", 5)])
def test_sync_sends_a_series_at_the_export_interval(receiver, clock, monkeypatch, interval, exports):
    if interval:
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", interval)
    train(clock, [1] * 250, log_every_n_steps=10)
    assert main(["sync", "telemetry/run", "--sink", "otel"]) == 0
    steps = [value(export, "training.step.completed") for export in receiver.exports]
    assert exports <= len(steps) <= exports + 1 and steps == sorted(steps) and steps[-1] == 250


def test_a_figure_that_waits_is_sent_when_the_interval_is_over(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "50")
    dispatcher = Dispatcher([OpenTelemetrySink()], Guard())
    dispatcher.start(run_info())
    dispatcher.publish([window(1), host_sample(1, 1, {"system/gpu/0/utilization_percent": 80.0})])
    wait_until(lambda: receiver.exports)
    dispatcher.close(30)
    [point] = metrics_of(receiver.exports[0])["hw.gpu.utilization"].gauge.data_points
    assert (point.as_double, attributes(point)["hw.id"]) == (0.8, "node1/gpu0")


def test_a_restart_goes_on_in_the_same_series(receiver, clock):
    train(clock, [1] * 5, error=Crash(), sinks=["otel"])
    train(clock, [1] * 5, start=3, sinks=["otel"])
    assert len({attributes(export.resource)["service.instance.id"] for export in receiver.exports}) == 1
    assert value(receiver.exports[-1], "training.goodput") == 0.8


def test_refusals_are_one_warning_and_later_exports_go_on(receiver, caplog):
    receiver.answers += [401, 400]
    records = [each for step in (100, 200, 300, 400) for each in (window(step), totals(step, productive=1.0))]
    dispatcher = deliver([OpenTelemetrySink()], records)
    assert dispatcher.dropped() == {"otel": 4} and len(caplog.records) == 1
    assert value(receiver.exports[-1], "training.step.completed") == 400
    assert not logging.getLogger("opentelemetry.exporter.otlp.proto.http.metric_exporter").filters


def test_a_collector_that_is_down_does_not_hold_up_the_job(receiver, clock, caplog, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.3")
    sink = OpenTelemetrySink(f"http://127.0.0.1:{free_port()}/v1/metrics")
    with Telemetry(**quiet(sinks=[sink])) as telemetry, telemetry.step(0):
        clock.sleep(1)
    assert len(caplog.records) == 1 and load_report(telemetry.run_dir).to_dict()["dropped_records"]


def test_the_applications_provider_is_left_alone_and_a_forked_worker_sends_nothing(receiver):
    script = """
import os, sys, threading, time
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
with Telemetry(**quiet(sinks=["otel"], log_every_n_steps=1)) as telemetry:
    for step in range(3):
        with telemetry.step(step):
            time.sleep(0.01)
    while not any(thread.name == "telemetry-otel" for thread in threading.enumerate()):
        time.sleep(0.01)
    if (child := os.fork()) == 0:
        sys.exit(threading.active_count() - 1)
    assert os.waitpid(child, 0)[1] == 0
    provider = MeterProvider([reader := InMemoryMetricReader()])
    metrics.set_meter_provider(provider)
assert metrics.get_meter_provider() is provider and reader.get_metrics_data() is None
"""
    assert run_python("-W", "ignore::DeprecationWarning", "-c", script).stderr == ""
    assert [value(export, "training.running") for export in receiver.exports].count(0) == 1
