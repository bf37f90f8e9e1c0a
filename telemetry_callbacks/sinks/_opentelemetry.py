"""The run's latest figures as OpenTelemetry gauges, sent by the SDK's exporter for OTLP over HTTP."""

from __future__ import annotations

import importlib
import logging
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._core.extras import require
from .._core.text import printable
from .._core.version import __version__
from ._base import PartlyDropped, Record, RunInfo, SetupError, Sink
from ._details import ENDING, TOTALS
from ._gauges import Gauges
from ._scalars import numbers
from ._webhook_http import is_address

_EXPORTER_MODULE = "opentelemetry.exporter.otlp.proto.http.metric_exporter"
_DEFAULT_INTERVAL_SECONDS = 60.0


class _Instrument(NamedTuple):
    name: str
    unit: str
    description: str
    scale: float = 1.0


_TIME_SPENT = _Instrument("training.time.spent", "s", "The run's wall time in a category, over all attempts")
_OF_THE_RUN = {
    "goodput_ratio": _Instrument("training.goodput", "1", "Productive share of the run's wall time"),
    "remaining_seconds": _Instrument("training.time.remaining", "s", "Estimated time until the last step"),
    "steps": _Instrument("training.step.completed", "{step}", "Optimizer steps finished"),
    "planned_steps": _Instrument("training.step.planned", "{step}", "Optimizer steps planned"),
    "step_time_seconds": _Instrument("training.step.duration", "s", "Mean step time in the latest window"),
    "samples_per_second": _Instrument("training.sample.rate", "{sample}/s", "The whole job's samples"),
    "tokens_per_second": _Instrument("training.token.rate", "{token}/s", "The whole job's tokens"),
    "mfu_ratio": _Instrument("training.flops.utilization", "1", "Model FLOPs utilization"),
    # With the unit "1", Prometheus would call these two ratios.
    "loss": _Instrument("training.loss", "", "Mean loss in the latest window"),
    "running": _Instrument("training.running", "", "1 until the attempt ends"),
    "devices": _Instrument("training.device.count", "{device}", "Devices that this attempt uses"),
    "attempt": _Instrument("training.attempt.count", "{attempt}", "Attempts so far, with this one"),
    "disruptions": _Instrument(
        "training.disruption.count", "{disruption}", "Times that the run was cut short"
    ),
}
_OF_A_GPU = {
    "utilization_percent": _Instrument("hw.gpu.utilization", "1", "Share of time with work running", 0.01),
    "memory_percent": _Instrument("hw.gpu.memory.utilization", "1", "Share of GPU memory in use", 0.01),
    "power_watts": _Instrument("hw.power", "W", "Power draw"),
    "temperature_celsius": _Instrument("hw.temperature", "Cel", "Temperature of the die"),
}
_GPU_KEY = re.compile(r"system/gpu/(\d+)/(\w+)")

_DataPoint = tuple[_Instrument, dict[str, str], float]


class OpenTelemetrySink(Sink):
    """Exports goodput, seconds by category, rates and progress. The `OTEL_*` variables set it up.

    It makes no meter provider, so it leaves the application's alone and starts no thread of the SDK's.

    Args:
        endpoint: The whole URL for metrics, such as "http://collector:4318/v1/metrics". By default it comes
            from OTEL_EXPORTER_OTLP_METRICS_ENDPOINT or OTEL_EXPORTER_OTLP_ENDPOINT.
    """

    _private_kinds_wanted = frozenset({TOTALS, ENDING})
    _only_kinds_wanted = frozenset({"metrics", "system", TOTALS, ENDING})
    _modules_to_preload = (_EXPORTER_MODULE, "encodings.idna")

    def __init__(self, endpoint: str | None = None) -> None:
        require("opentelemetry.exporter.otlp.proto.http", 'The "otel" sink', "otel")
        if endpoint is not None and not (isinstance(endpoint, str) and is_address(endpoint)):
            raise ValueError(
                "endpoint must be an http:// or https:// address, or None for the OTEL_* variables"
            )
        self._endpoint = endpoint
        self._exports: _Exports | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_exports": None, "_empty_write_due": None}

    def _preload_imports(self) -> None:
        super()._preload_imports()
        # The exporter chooses its HTTP library, and imports it, only when it is made. It connects later.
        importlib.import_module(_EXPORTER_MODULE).OTLPMetricExporter(self._endpoint).shutdown()

    def open(self, run: RunInfo) -> None:
        if _variable("OTEL_SDK_DISABLED") == "true" or _variable("OTEL_METRICS_EXPORTER") == "none":
            return
        protocol = _variable("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL") or _variable(
            "OTEL_EXPORTER_OTLP_PROTOCOL"
        )
        if protocol == "grpc" and self._endpoint is None:
            raise SetupError(
                "The otel sink is off: it speaks HTTP, and the OTEL_* variables ask for gRPC. Set "
                "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL=http/protobuf and OTEL_EXPORTER_OTLP_METRICS_ENDPOINT."
            )
        self._exports = _Exports(run, self._endpoint)

    def write(self, records: Sequence[Record]) -> None:
        if (exports := self._exports) is None:
            return
        lost = 0
        for record in records:
            # Between windows, so that a point has all that was known at its time. `sync` sends a series so.
            if record.kind == "metrics" and exports.is_due:
                lost += exports.send()
            exports.add(record)
        if not records or exports.is_due:
            lost += exports.send()
        self._empty_write_due = exports.due
        _raise_if_lost(lost)

    def close(self) -> None:
        exports, self._exports, self._empty_write_due = self._exports, None, None
        if exports is not None:
            try:
                _raise_if_lost(exports.send())
            finally:
                exports.close()


class _Exports:
    """One attempt's exporter, and the figures that wait for it. For the sink's thread."""

    def __init__(self, run: RunInfo, endpoint: str | None) -> None:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

        self.due: float | None = None  # by `time.monotonic`, while something waits
        self._exporter = OTLPMetricExporter(endpoint)
        self._resource = _resource(run)
        self._attributes = {"training.run.name": printable(run.name)}
        self._gauges = Gauges.at_start_of(run)
        self._hardware: dict[str, Mapping[str, Any]] = {}  # by host, the samples since the last export
        self._interval = _interval()
        self._sent_until = -math.inf  # by the records' times
        self._waiting = 0
        self._thread = threading.get_ident()
        logging.getLogger(_EXPORTER_MODULE).addFilter(self._is_anothers)

    @property
    def is_due(self) -> bool:
        return bool(self._gauges.seconds) and self._gauges.time - self._sent_until >= self._interval

    def add(self, record: Record) -> None:
        self._gauges = self._gauges.after(record)
        if record.kind == "system":
            self._hardware[record.labels.get("host", "")] = record.values
        self._waiting += 1
        self.due = self.due or time.monotonic() + self._interval

    def send(self) -> int:
        """Export what waits. Give the number of records that were lost."""
        from opentelemetry.sdk.metrics.export import MetricExportResult

        waiting, self._waiting, self.due = self._waiting, 0, None
        if not waiting:
            return 0
        # A store refuses a second value for one millisecond.
        self._sent_until = max(self._gauges.time, self._sent_until + 0.002)
        data, self._hardware = self._metrics_data(round(self._sent_until * 1e9)), {}
        return 0 if self._exporter.export(data) is MetricExportResult.SUCCESS else waiting

    def close(self) -> None:
        self._exporter.shutdown()
        logging.getLogger(_EXPORTER_MODULE).removeFilter(self._is_anothers)

    def _is_anothers(self, message: logging.LogRecord) -> bool:
        """Filter the exporter's log, where it would tell of every failed try of ours, with the address."""
        return message.thread != self._thread or logging.getLogger("telemetry_callbacks").isEnabledFor(
            logging.DEBUG
        )

    def _points(self) -> Iterator[_DataPoint]:
        for name, value in self._gauges.values.items():
            if name in _OF_THE_RUN:
                yield _OF_THE_RUN[name], {}, value
        for category, seconds in self._gauges.seconds.items():
            yield _TIME_SPENT, {"training.category": category}, seconds
        for host, sample in self._hardware.items():
            for key, value in numbers(sample).items():
                if (match := _GPU_KEY.fullmatch(key)) and match[2] in _OF_A_GPU:
                    device = {"hw.id": f"{printable(host)}/gpu{match[1]}", "hw.type": "gpu"}
                    yield _OF_A_GPU[match[2]], device, value

    def _metrics_data(self, time_ns: int) -> Any:
        from opentelemetry.sdk.metrics import export
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        points: dict[_Instrument, list[Any]] = {}
        for instrument, attributes, value in self._points():
            point = export.NumberDataPoint(
                self._attributes | attributes, 0, time_ns, value * instrument.scale
            )
            points.setdefault(instrument, []).append(point)
        metrics = [
            export.Metric(instrument.name, instrument.description, instrument.unit, export.Gauge(values))
            for instrument, values in points.items()
        ]
        scope = export.ScopeMetrics(InstrumentationScope("telemetry_callbacks", __version__), metrics, "")
        return export.MetricsData([export.ResourceMetrics(self._resource, [scope], "")])


def _resource(run: RunInfo) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # The instance is the run and not its host, so a run that moves goes on in the same series.
    ours = {"service.name": "training", "service.instance.id": run.run_id, "host.name": run.host}
    resource = Resource({key: printable(value) for key, value in ours.items() if value})
    # Not `Resource.create`, whose threads cannot start once a short script has begun to exit.
    return resource.merge(OTELResourceDetector().detect())


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _interval() -> float:
    """Read OTEL_METRIC_EXPORT_INTERVAL. The standard has a bad value give way to the default."""
    milliseconds = _variable("OTEL_METRIC_EXPORT_INTERVAL")
    is_valid = re.fullmatch(r"\d{1,9}(\.\d*)?", milliseconds) and float(milliseconds) > 0
    return float(milliseconds) / 1000 if is_valid else _DEFAULT_INTERVAL_SECONDS


def _raise_if_lost(records: int) -> None:
    if records:
        raise PartlyDropped(
            records,
            "The OpenTelemetry collector could not be reached, or refused an export. Check its address and "
            "headers. The logger telemetry_callbacks shows more at DEBUG.",
        )
