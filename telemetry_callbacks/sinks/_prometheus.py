"""The run's latest figures for Prometheus, in a text file or on a port."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from .._core.extras import require
from .._core.text import printable
from .._journal import storage
from ._base import Record, RunInfo, SetupError, Sink
from ._details import ENDING, TOTALS
from ._files import checked_path, path_for_stage
from ._gauges import Gauges

_PREFIX = "telemetry_"

_HELP = {
    "category_seconds": "The run's wall time in each category, over all attempts",
    "goodput_ratio": "Productive share of the run's wall time",
    "devices": "Devices that this attempt uses",
    "disruptions": "Times that the run was cut short and started again",
    "attempt": "This attempt's number, from 1",
    "attempt_start_timestamp_seconds": "When this attempt started",
    "heartbeat_timestamp_seconds": "When the job last updated these figures",
    "running": "1 until the attempt ends; a killed job leaves it at 1, and its heartbeat stops",
    "steps": "Optimizer steps finished",
    "planned_steps": "Optimizer steps planned",
    "last_step_timestamp_seconds": "When the latest step ended",
    "remaining_seconds": "Estimated time until the last planned step",
    "step_time_seconds": "Mean step time in the latest window",
    "samples_per_second": "The whole job's samples in the latest window",
    "tokens_per_second": "The whole job's tokens in the latest window",
    "mfu_ratio": "Model FLOPs utilization in the latest window",
    "loss": "Mean loss in the latest window",
}


class PrometheusSink(Sink):
    """Publishes seconds by category, rates and progress, each with the label `run`.

    Args:
        path: A local file to keep up to date, for node_exporter's textfile collector. With neither
            `path` nor `port`, it is `RUN_DIR/metrics.prom`.
        port: Serve the figures on this port while the fit runs.
        address: The interface to serve on. The default lets only this host connect.
    """

    _private_kinds_wanted = frozenset({TOTALS, ENDING})
    _only_kinds_wanted = frozenset({"metrics", TOTALS, ENDING})
    _modules_to_preload = ("prometheus_client", "prometheus_client.core", "encodings.idna", "psutil")

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        port: int | None = None,
        address: str = "127.0.0.1",
    ) -> None:
        require("prometheus_client", 'The "prometheus" sink', "prometheus")
        self._path = checked_path("path", path)
        if self._path is not None and storage.is_url(self._path):
            raise ValueError("path must be a local file, since node_exporter reads no URLs")
        if port is not None and not (type(port) is int and 0 < port < 65536):
            raise ValueError(f"port must be a whole number from 1 to 65535, or None, not {port!r}")
        if not (isinstance(address, str) and address):
            raise ValueError(f'address must be an interface such as "0.0.0.0", not {address!r}')
        self._port, self._address = port, address
        self._collector: _Collector | None = None
        self._file: str | None = None
        self._server: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_collector": None, "_server": None}

    def open(self, run: RunInfo) -> None:
        from prometheus_client import start_http_server

        path = path_for_stage(self._path, run)
        self._file = path or (None if self._port else storage.join(run.folder, "metrics.prom"))
        if self._file is not None and storage.is_url(self._file):
            raise SetupError("The prometheus sink is off: log_dir is a URL, so give it a path or a port.")
        self._collector = _Collector(run)
        self._write_file(self._collector)
        if self._port is not None:
            try:
                self._server, thread = start_http_server(self._port, self._address, self._collector.registry)
            except OSError as error:
                raise SetupError(
                    f"The prometheus sink is off: it cannot serve on {self._address}, port {self._port} "
                    f"({error.strerror}). Each job on a host needs a port of its own."
                ) from error
            thread.name = "telemetry-prometheus-server"
            self._server.handle_error = lambda *request: None  # a scraper that hangs up is no news

    def write(self, records: Sequence[Record]) -> None:
        assert self._collector is not None, "open comes first"
        self._collector.update(records)
        self._write_file(self._collector)

    def close(self) -> None:
        server, self._server, self._collector = self._server, None, None
        if server is not None:
            _stop(server)

    def _write_file(self, collector: _Collector) -> None:
        from prometheus_client import generate_latest

        if self._file is not None:
            storage.write_whole(storage.absolute(self._file), generate_latest(collector.registry))


def _stop(server: Any) -> None:
    import socket

    # Forked loader workers hold copies of the socket, which would keep the port from the next fit.
    with contextlib.suppress(OSError):
        server.socket.shutdown(socket.SHUT_RDWR)
    server.shutdown()
    server.server_close()


class _Collector:
    """Gives the client the latest gauges. The sink's thread replaces them, and scrapes only read them."""

    def __init__(self, run: RunInfo) -> None:
        from prometheus_client import CollectorRegistry

        self._run, self._gauges = printable(run.name), Gauges.at_start_of(run)
        self.registry = CollectorRegistry()  # the client's global one is the user's
        self.registry.register(self)

    def update(self, records: Sequence[Record]) -> None:
        gauges = functools.reduce(Gauges.after, records, self._gauges)
        # The file outlives the job, and a sum of rates over jobs must not count those that have ended.
        self._gauges = gauges if gauges.values["running"] else gauges.without_rates()

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        gauges = self._gauges
        name = "category_seconds"
        family = GaugeMetricFamily(_PREFIX + name, _HELP[name], labels=["run", "category"])
        for category, amount in gauges.seconds.items():
            family.add_metric([self._run, category], amount)
        yield family
        for name, value in gauges.values.items():
            family = GaugeMetricFamily(_PREFIX + name, _HELP[name], labels=["run"])
            family.add_metric([self._run], value)
            yield family
