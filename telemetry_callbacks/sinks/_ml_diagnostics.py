"""The sink for Google Cloud's ML Diagnostics, which reads its metrics from Cloud Logging."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._core import metrics as m
from .._core.extras import require
from .._core.text import well_formed
from .._interop.google_client import LogEntry
from ._base import Record, RunInfo, SetupError
from ._google_delivery import Delivery, GoogleSink, check_client, check_text
from ._google_log import LogConnection, utc
from ._scalars import number

RUN_VARIABLE = "TELEMETRY_ML_DIAGNOSTICS_RUN"
_FULL_NAME = "projects/PROJECT/locations/REGION/machineLearningRuns/ID"
_ENTRY_BYTES = 2000

_NAMES = {
    m.LOSS: "loss",
    m.LEARNING_RATE: "learning_rate",
    m.GRAD_NORM: "gradient_norm",
    m.PARAMETER_COUNT: "total_weights",
    m.STEP_TIME: "step_time",
    m.DEVICE_TFLOPS_PER_SECOND: "tflops",
    m.MFU: "mfu",
}
_UNITS = {"step_time": "s", "latency": "s", "throughput": "1/s", "tflops": "TFLOPS", "mfu": "%"}
_HOST_NAMES = {
    "system/cpu_percent": "host_cpu_utilization",
    "system/memory_percent": "host_memory_utilization",
}
_DEVICE_NAMES = {
    ("gpu", "utilization_percent"): ("gpu_duty_cycle", "gpu_utilization"),  # one figure in the SDK too
    ("gpu", "tensor_core_percent"): ("gpu_tensorcore_utilization",),
    ("gpu", "memory_percent"): ("vram_utilization",),
    ("tpu", "utilization_percent"): ("tpu_duty_cycle",),
    ("tpu", "tensor_core_percent"): ("tpu_tensorcore_utilization",),
    ("tpu", "memory_percent"): ("hbm_utilization",),
}
_DEVICE_KEY = re.compile(r"system/(\w+)/(\d+)/(\w+)")


class _Target(NamedTuple):
    run_id: str
    region: str
    project: str | None
    samples_hardware: bool = False  # the SDK already does


class _DiagnosticsConnection(NamedTuple):
    target: _Target
    log: LogConnection


class MLDiagnosticsSink(GoogleSink):
    """Writes metrics to an ML Diagnostics run. It never creates one.

    With neither `run` nor `run_id`, it takes the run named in TELEMETRY_ML_DIAGNOSTICS_RUN, or else the one
    that Google's SDK has active when training starts.

    Args:
        run: What the SDK's `machinelearning_run()` returned.
        run_id: A run's id, with `region`; or "projects/PROJECT/locations/REGION/machineLearningRuns/ID".
        region: The run's region, such as "us-central1".
        project: By default the run's, or else the client's.
        client: As for `CloudLoggingSink`.
    """

    _service = "ML Diagnostics"
    _role = "roles/logging.logWriter"
    _connection: _DiagnosticsConnection

    def __init__(
        self,
        *,
        run: Any = None,
        run_id: str | None = None,
        region: str | None = None,
        project: str | None = None,
        client: Any = None,
    ) -> None:
        require("google.cloud.logging_v2", "MLDiagnosticsSink", "gcp")
        check_text(run_id=run_id, region=region, project=project)
        check_client(client, "logger")
        if run is not None and run_id is not None:
            raise ValueError("Give run or run_id, not both")
        self._region = None if region is None else _checked_region(region)
        self._project, self._client = project, client
        self._target: _Target | None = None
        if run is not None:
            self._target = _target_of_run(run)
        elif run_id is not None:
            self._target = _target_of_name(run_id, region)

    def open(self, run: RunInfo) -> None:
        target = self._target or self._find_target()
        log = LogConnection(run, self._client, self._project or target.project)
        self._connection = _DiagnosticsConnection(target, log)

    def _find_target(self) -> _Target:
        if name := os.environ.get(RUN_VARIABLE):
            try:
                return _target_of_name(name, self._region)
            except ValueError as error:
                raise SetupError(f"{RUN_VARIABLE} must have the form {_FULL_NAME}.") from error
        # Importing the SDK starts a thread, and it has no run unless the user has imported it.
        manager = sys.modules.get("google_cloud_mldiagnostics.core.global_manager")
        if manager is not None and (active := manager.get_current_run()) is not None:
            return _target_of_run(active)
        raise SetupError(
            "ML Diagnostics has no run to write to. Call google_cloud_mldiagnostics.machinelearning_run() "
            f"before training, pass MLDiagnosticsSink(run_id=..., region=...), or set {RUN_VARIABLE} to "
            f"{_FULL_NAME}."
        )

    def _prepare(self, delivery: Delivery) -> None:
        target, log = self._connection
        place = {"project_id": log.project, "location": target.region, "node_id": target.run_id}
        entries: list[tuple[LogEntry, int, int]] = []
        for index, record in enumerate(delivery.records):
            if record.kind in ("metrics", "epoch", "goodput"):
                points = _training_points(record)
            elif record.kind == "system" and not target.samples_hardware:
                points = _hardware_points(record)
            else:
                continue
            record_id, stamp = log.record_id(record), utc(record.time)
            for part, (name, payload) in enumerate(points):
                if all(value is not None and math.isfinite(value) for value in payload["values"]):
                    resource = {"type": "generic_node", "labels": {**place, "namespace": name}}
                    entry = LogEntry(f"{record_id}-{part}", stamp, "INFO", payload, resource)
                    entries.append((entry, index, _ENTRY_BYTES))
                else:
                    delivery.lose([index], f"ML Diagnostics takes finite numbers only; {name} was not one.")
        log.queue(delivery, "ml_diagnostics_metric", entries)


def _training_points(record: Record) -> Iterator[tuple[str, dict[str, Any]]]:
    counts_tokens = m.DEVICE_TOKENS_PER_SECOND in record.values
    throughput = m.DEVICE_TOKENS_PER_SECOND if counts_tokens else m.SAMPLES_PER_SECOND
    names = {**_NAMES, throughput: "throughput"}
    for key in sorted(record.values):
        name, value = names.get(key, key), number(record.values[key])
        if name != key and name in record.values:
            name = key  # The user's own metric has that name, and keeps it.
        elif key == m.MFU and value is not None:
            value *= 100
        payload = {"values": [value], "step_index": record.step, "unit": _UNITS.get(name, "1")}
        yield well_formed(name)[:256], payload


def _hardware_points(record: Record) -> Iterator[tuple[str, dict[str, Any]]]:
    host = well_formed(record.labels.get("host", ""))
    labels = {"hostname": host, "process_index": record.labels.get("rank", "0"), "unit": "%"}
    devices: dict[tuple[str, str], dict[int, float | None]] = {}
    for key in sorted(record.values):
        if key in _HOST_NAMES:
            yield _HOST_NAMES[key], {"values": [number(record.values[key])], **labels}
        elif (match := _DEVICE_KEY.fullmatch(key)) and (match[1], match[3]) in _DEVICE_NAMES:
            devices.setdefault((match[1], match[3]), {})[int(match[2])] = number(record.values[key])
    for (kind, figure), by_index in devices.items():
        payload = {
            "values": [by_index[index] for index in sorted(by_index)],
            "accelerator_labels": [f"{host}-{kind}{index}" for index in sorted(by_index)],
            "accelerator_type": kind,
        }
        for name in _DEVICE_NAMES[kind, figure]:
            yield name, {**payload, **labels}


def _target_of_run(run: Any) -> _Target:
    if not all(isinstance(getattr(run, field, None), str) for field in ("name", "location")):
        raise TypeError("run must be what machinelearning_run() returned. For an id, pass run_id")
    samples_hardware = bool(getattr(run, "log_system_metrics", False))
    return _Target(run.name, _checked_region(run.location), getattr(run, "project", None), samples_hardware)


def _target_of_name(name: str, region: str | None) -> _Target:
    if full := re.fullmatch(r"projects/([^/]+)/locations/([^/]+)/machineLearningRuns/([^/]+)", name):
        return _Target(full[3], _checked_region(full[2]), full[1])
    if region is None or "/" in name:
        raise ValueError(f"run_id needs a region, or the form {_FULL_NAME}")
    return _Target(name, region, None)


def _checked_region(region: str) -> str:
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+\d+", region):
        raise ValueError(f"region must be a region such as 'us-central1', not a zone or {region!r}")
    return region
