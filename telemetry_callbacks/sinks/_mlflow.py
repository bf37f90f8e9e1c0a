"""The sink for MLflow. Metrics, the summary and the page go to the job's run, or else to one of our own."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from .._core import metrics
from .._core.extras import require
from .._core.text import printable, well_formed
from ._base import PartlyDropped, Record, RunInfo, Sink
from ._details import PAGE
from ._mlflow_run import MLflowRun, RefusedRequest, run_of_job, sorting_errors, start_run
from ._scalars import KINDS, ScalarNamer, stage_prefix, summary_figures

# The client does much of its work in Python, which holds up training, so requests are few.
SEND_EVERY_SECONDS = 10.0
_BATCH_METRICS = 500  # MLflow takes 1,000, in 1 MB, which long names in other scripts would pass
_MOST_WAITING_RECORDS = 200  # for a run that the user has not started yet
_LONGEST_KEY, _LONGEST_TAG = 250, 5000
_OUR_KEYS_TAG = "telemetry.keys"
_STATUSES = {"completed": "FINISHED", "exited": "FINISHED", "failed": "FAILED", "running": "RUNNING"}


class MLflowSink(Sink):
    """Logs to the run of an `MLFlowLogger`, or to the active run. With neither, it starts its own.

    It ends only a run that it has started.

    Args:
        run_id: Log to this run instead.
        experiment: The experiment for a run of its own. By default MLflow's variables choose it.
        tracking_uri: The server for either of those. By default MLflow's own setting.
    """

    _private_kinds_wanted = frozenset({PAGE})
    _only_kinds_wanted = KINDS | {"event", "summary", PAGE}
    _modules_to_preload = ("mlflow", "mlflow.tracking.request_header.registry", "encodings.idna")

    def __init__(
        self, *, run_id: str | None = None, experiment: str | None = None, tracking_uri: str | None = None
    ) -> None:
        require("mlflow", 'The "mlflow" sink', "mlflow")
        for option, text in {
            "run_id": run_id,
            "experiment": experiment,
            "tracking_uri": tracking_uri,
        }.items():
            if text is not None and not (isinstance(text, str) and text):
                raise ValueError(f"{option} must be a non-empty string or None, not {text!r}")
        self._run_id, self._experiment, self._tracking_uri = run_id, experiment, tracking_uri
        self._forget()

    def _forget(self) -> None:
        self._found = MLflowRun(self._run_id, tracking_uri=self._tracking_uri) if self._run_id else None
        self._may_start, self._looks_for_a_run = True, False
        self._logged: Callable[[str], bool] | None = None
        self._info: RunInfo | None = None
        self._upload: _Upload | None = None
        self._waiting: deque[Record] = deque(maxlen=_MOST_WAITING_RECORDS)
        self._batch: Sequence[Record] | None = None  # one that may be given again
        self._empty_write_due = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_run_id", "_experiment", "_tracking_uri")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def _surround(self, logger: Any, logged: Callable[[str], bool] | None, may_start: bool) -> None:
        """Find the job's MLflow run, and note whether the sink may start one.

        It runs on the training thread, before `open`.
        """
        self._found = self._found or run_of_job(logger)
        self._logged = logged if logger is not None else None
        self._may_start, self._looks_for_a_run = may_start, not may_start

    def _look_around(self) -> None:
        if self._looks_for_a_run and self._found is None:
            self._found = run_of_job(None)

    def open(self, run: RunInfo) -> None:
        self._info = run
        if self._found is None and self._may_start:
            client = _client(self._tracking_uri)
            with sorting_errors():
                self._upload = _Upload(client, start_run(client, run, self._experiment), run, None, ours=True)

    def write(self, records: Sequence[Record]) -> None:
        if (upload := self._upload or self._join()) is None:
            self._waiting += records
            return
        if records is not self._batch:  # or else this is a retry, which sends only what is left
            if self._batch is not None:
                upload.give_up()
            self._batch = records
            upload.add([*self._waiting, *records])
            self._waiting.clear()
        self._empty_write_due = upload.due
        try:
            if not records or upload.is_urgent:
                self._empty_write_due = None
                upload.send()
        except PartlyDropped:
            self._batch = None
            raise
        self._batch = None

    def close(self) -> None:
        if (upload := self._upload or self._join()) is not None:
            upload.add(self._waiting)
            self._waiting.clear()
            upload.finish()
        self._forget()

    def _join(self) -> _Upload | None:
        if (found := self._found) is not None and self._info is not None:
            client = found.client or _client(found.tracking_uri)
            self._upload = _Upload(client, found.id, self._info, self._logged, ours=False)
        return self._upload


class _Upload:
    """What waits to be sent to one run. After a `RetryableError`, `send` goes on where it stopped."""

    def __init__(
        self, client: Any, run_id: str, info: RunInfo, logged: Callable[[str], bool] | None, *, ours: bool
    ) -> None:
        self.due: float | None = None  # by `time.monotonic`, while something waits
        self._client, self._run_id, self._logged, self._is_ours = client, run_id, logged, ours
        self._scalars, self._prefix = ScalarNamer(info.host), stage_prefix(info)
        self._metrics: list[tuple[str, float, int, int]] = []
        self._tags: dict[str, str] = {}
        self._files: dict[str, Callable[[], str | None]] = {}
        self._records = 0
        self._is_free: dict[str, bool] = {}  # by the user's own keys: False where they log it themselves
        self._status = "killed"  # unless a summary says otherwise

    @property
    def is_urgent(self) -> bool:
        is_overdue = self.due is not None and time.monotonic() >= self.due
        return is_overdue or bool(self._tags) or len(self._metrics) >= 4 * _BATCH_METRICS

    def add(self, records: Sequence[Record]) -> None:
        for record in records:
            values = self._scalars.of(record)
            if record.kind == "event":
                name, message = (str(record.values.get(key, "")) for key in ("name", "message"))
                self._tags[_key(f"{self._prefix}telemetry.event.{name}")] = f"step {record.step}: {message}"
            elif record.kind == "summary":
                values = self._add_summary(record.values.get("report") or {}, record.values.get("text", ""))
            elif record.kind == PAGE:
                self._files["report.html"] = record.values["detail"]
            when = round(record.time * 1000), record.step
            self._metrics += [(_key(self._prefix + key), value, *when) for key, value in values.items()]
            self._records += 1
            self.due = self.due or time.monotonic() + SEND_EVERY_SECONDS

    def send(self) -> None:
        try:
            with sorting_errors():
                self._send_metrics()
                for name, read in list(self._files.items()):
                    if (text := read()) is not None:
                        self._client.log_text(
                            self._run_id, well_formed(text), f"telemetry/{self._prefix}{name}"
                        )
                    del self._files[name]
        except RefusedRequest as error:
            raise PartlyDropped(self.give_up(), f"MLflow refused a request ({error}).") from None
        self._records, self.due = 0, None

    def give_up(self) -> int:
        """Forget all that waits, and give the number of records that it came from."""
        lost, self._records, self.due = self._records, 0, None
        self._metrics, self._tags, self._files = [], {}, {}
        return lost

    def finish(self) -> None:
        try:
            self.send()
        finally:
            if self._is_ours:
                with sorting_errors():
                    self._client.set_terminated(self._run_id, _STATUSES.get(self._status, "KILLED"))

    def _add_summary(self, report: Mapping[str, Any], text: str) -> dict[str, float]:
        self._status = self._tags[f"{self._prefix}telemetry.status"] = str(report.get("status", self._status))
        self._files["summary.txt"] = lambda: text
        self._files["report.json"] = lambda: msgspec.json.encode(report).decode()
        return {f"telemetry/{key}": value for key, value in summary_figures(report).items()}

    def _send_metrics(self) -> None:
        from mlflow.entities import Metric, RunTag

        self._claim({key for key, *_ in self._metrics if key not in self._is_free})
        while self._metrics or self._tags:
            batch = [Metric(*each) for each in self._metrics[:_BATCH_METRICS] if self._is_free[each[0]]]
            tags = [RunTag(key, printable(text)[:_LONGEST_TAG]) for key, text in self._tags.items()]
            self._client.log_batch(self._run_id, metrics=batch, tags=tags, synchronous=True)
            del self._metrics[:_BATCH_METRICS]
            self._tags = {}

    def _claim(self, keys: set[str]) -> None:
        """Leave to the user those of their own names that they log too, or both would share one curve."""
        own_names = {
            key for key in keys if not (self._is_ours or metrics.is_built_in(key.removeprefix(self._prefix)))
        }
        taken: set[str] = set()
        if own_names:
            data = self._client.get_run(self._run_id).data
            # The tag keeps a later fit or attempt from taking our earlier points for the user's.
            claimed = set(filter(None, data.tags.get(_OUR_KEYS_TAG, "").split(",")))
            taken = own_names.intersection(data.metrics) - claimed
            taken.update(filter(self._logged, own_names) if self._logged else ())
            self._tags[_OUR_KEYS_TAG] = ",".join(sorted(claimed | (own_names - taken)))
        self._is_free |= {key: key not in taken for key in keys}


def _client(tracking_uri: str | None) -> Any:
    from mlflow import MlflowClient

    return MlflowClient(tracking_uri)


def _key(name: str) -> str:
    """Spell a name as MLflow allows, since a single bad one has its whole batch refused."""
    parts = re.sub(r"[^/\w.\- ]", "_", name[:_LONGEST_KEY]).split("/")
    return "/".join(re.sub(r"^\.", "_", part) or "_" for part in parts)[:_LONGEST_KEY].rstrip("/")
