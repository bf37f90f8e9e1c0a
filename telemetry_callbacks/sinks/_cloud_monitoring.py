"""The sink for Google Cloud Monitoring, under the metric types that Google's goodput dashboards read."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._core import clock
from .._core.categories import PRODUCTIVE
from .._core.extras import require
from .._core.text import well_formed
from .._interop import google_client
from .._interop.google_names import accelerator_type, badput_source
from ._base import Record, RunInfo, SetupError
from ._details import TOTALS, Totals
from ._google_delivery import Delivery, GoogleSink, Request, check_client, check_text

_PREFIX = "compute.googleapis.com/workload/"
_REQUEST_SERIES = 200
_SPACING_MICROS = 5_000_000
_OLDEST_SECONDS = 24.9 * 3600  # the service's limit is 25 hours
_CUMULATIVE = {"window_type": "cumulative"}


@dataclass
class _MonitoringConnection:
    client: Any
    project: str
    resource: dict[str, Any]
    labels: dict[str, str]
    last_point: int = 0  # Unix microseconds
    held: Record | None = None  # the newest totals, if they came too soon to send


class CloudMonitoringSink(GoogleSink):
    """Writes goodput, badput, disruptions and step deviation as the run's `Workload` time series.

    Args:
        project: By default GOOGLE_CLOUD_PROJECT, or that of the default credentials.
        location: The job's zone or region. By default TELEMETRY_GCP_LOCATION, or else the machine's zone,
            from the metadata server.
        replica_id: Tells apart jobs with one run name.
        accelerator_type: A label on the series. By default Google's name for the device.
        cluster_name: A label on the series, if given.
        client: A `google.cloud.monitoring_v3.MetricServiceClient`, or a function that makes one.
    """

    _private_kinds_wanted = frozenset({TOTALS})
    _modules_to_preload = ("google.cloud.monitoring_v3", *GoogleSink._modules_to_preload[1:])
    _service = "Cloud Monitoring"
    _role = "roles/monitoring.metricWriter"
    _connection: _MonitoringConnection

    def __init__(
        self,
        *,
        project: str | None = None,
        location: str | None = None,
        replica_id: str = "0",
        accelerator_type: str | None = None,
        cluster_name: str | None = None,
        client: Any = None,
    ) -> None:
        require("google.cloud.monitoring_v3", "CloudMonitoringSink", "gcp")
        check_text(project=project, location=location, replica_id=replica_id)
        check_text(accelerator_type=accelerator_type, cluster_name=cluster_name)
        check_client(client, "create_time_series")
        self._project, self._location, self._replica_id = project, location, replica_id
        self._accelerator_type, self._cluster_name, self._client = accelerator_type, cluster_name, client

    def open(self, run: RunInfo) -> None:
        client, default_project = self._connect()
        project = self._project or os.environ.get("GOOGLE_CLOUD_PROJECT") or default_project
        if not project:
            raise SetupError(google_client.NO_PROJECT)
        place = {
            "location": self._location or os.environ.get("TELEMETRY_GCP_LOCATION") or _machine_zone(),
            "workload_id": well_formed(run.name)[:256],
            "replica_id": self._replica_id,
        }
        labels = {"accelerator_type": self._accelerator_type or accelerator_type(run.device) or "unknown"}
        if self._cluster_name:
            labels["cluster_name"] = self._cluster_name
        resource = {"type": "compute.googleapis.com/Workload", "labels": place}
        self._connection = _MonitoringConnection(client, project, resource, labels)
        if run.attempt > 1:
            # The last attempt's final point may lie that far ahead of its end.
            self._connection.last_point = round(run.start_time * 1e6) + _SPACING_MICROS

    def close(self) -> None:
        connection = self._connection
        try:
            if connection is not None and connection.held is not None:
                # A point may lie a little ahead, so the final totals need not wait for their turn.
                delivery = Delivery([connection.held])
                self._queue(delivery, 0, connection.last_point + _SPACING_MICROS)
                self._deliver(delivery)
        finally:
            super().close()
            if connection is not None and self._client is None:
                connection.client.transport.close()

    def _connect(self) -> tuple[Any, str | None]:
        import google.auth
        from google.auth.exceptions import DefaultCredentialsError

        try:
            if self._client is not None:
                return self._client if hasattr(self._client, "create_time_series") else self._client(), None
            credentials, project = google.auth.default()
        except DefaultCredentialsError as error:
            raise SetupError(google_client.NO_CREDENTIALS) from error
        from google.cloud.monitoring_v3 import MetricServiceClient

        return MetricServiceClient(credentials=credentials), project

    def _prepare(self, delivery: Delivery) -> None:
        for index, record in enumerate(delivery.records):
            if record.kind != TOTALS:
                continue
            at = round(record.time * 1e6)
            if clock.current.wall() - record.time > _OLDEST_SECONDS:
                delivery.lose([index], "Cloud Monitoring takes no points that are over 25 hours old.")
            elif at - self._connection.last_point < _SPACING_MICROS:
                self._connection.held = record
            else:
                self._queue(delivery, index, at)

    def _queue(self, delivery: Delivery, index: int, at: int) -> None:
        from google.cloud.monitoring_v3 import CreateTimeSeriesRequest

        connection, record = self._connection, delivery.records[index]
        connection.last_point, connection.held = at, None
        interval = {"end_time": {"seconds": at // 10**6, "nanos": at % 10**6 * 1000}}
        series = [
            {
                "metric": {
                    "type": _PREFIX + name,
                    "labels": {} if name == "performance" else {**labels, **connection.labels},
                },
                "resource": connection.resource,
                "points": [{"interval": interval, "value": _typed(name, value)}],
            }
            for name, labels, value in _figures(record.values["detail"], record.step)
            if value is not None and math.isfinite(value)
        ]
        for first in range(0, len(series), _REQUEST_SERIES):
            part = series[first : first + _REQUEST_SERIES]
            message = CreateTimeSeriesRequest.pb()(name=f"projects/{connection.project}", time_series=part)
            send = functools.partial(
                connection.client.create_time_series,
                request=CreateTimeSeriesRequest.wrap(message),
                retry=None,
                timeout=google_client.TIMEOUT_SECONDS,
            )
            delivery.requests.append(Request(send, [index]))


def _figures(totals: Totals, step: int) -> Iterator[tuple[str, dict[str, str], float | None]]:
    badput = _by_source(totals.seconds)
    yield "goodput_time", {"goodput_source": "TOTAL"}, totals.seconds.get(PRODUCTIVE, 0.0)
    for source, seconds in badput.items():
        yield "badput_time", {"badput_source": source}, seconds
    yield "total_elapsed_time", _CUMULATIVE, sum(totals.seconds.values())
    yield "disruptions", _CUMULATIVE, totals.disruptions
    yield "max_productive_steps", {}, step
    yield "step_time_deviation", {}, totals.step_deviation_seconds
    yield "performance", {}, totals.typical_step_seconds
    for length, recent in totals.rolling.items():
        if (wall := sum(recent.values())) <= 0:
            continue
        window = {"rolling_window_size": str(length)}
        percent = 100 * recent.get(PRODUCTIVE, 0.0) / wall
        yield "interval_goodput", {"goodput_source": "TOTAL", **window}, percent
        # A source that has left the window reads 0, or a chart would keep its last value.
        for source, seconds in (dict.fromkeys(badput, 0.0) | _by_source(recent)).items():
            yield "interval_badput", {"badput_source": source, **window}, 100 * seconds / wall


def _by_source(seconds: Mapping[str, float]) -> dict[str, float]:
    """Add up the seconds of badput by Google's label for their source.

    Names that differ only in case share a series, and a request may hold each series once.
    """
    sums: dict[str, float] = {}
    for category, amount in seconds.items():
        if category != PRODUCTIVE:
            source = badput_source(category)
            sums[source] = sums.get(source, 0.0) + amount
    return sums


def _typed(name: str, value: float) -> dict[str, float]:
    whole = name in ("disruptions", "max_productive_steps")
    return {"int64_value": int(value)} if whole else {"double_value": float(value)}


def _machine_zone() -> str:
    import http.client

    # Google's own libraries honour this variable too.
    server = http.client.HTTPConnection(
        os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal", timeout=3
    )
    try:
        server.request("GET", "/computeMetadata/v1/instance/zone", headers={"Metadata-Flavor": "Google"})
        answer = server.getresponse()
        if answer.status == 200 and answer.getheader("Metadata-Flavor") == "Google":
            return answer.read(1000).decode(errors="replace").rpartition("/")[2]
    except (OSError, http.client.HTTPException):
        pass
    finally:
        server.close()
    raise SetupError(
        "Cloud Monitoring needs the job's zone or region, and this machine does not tell it. "
        "Pass CloudMonitoringSink(location=...) or set TELEMETRY_GCP_LOCATION."
    )
