"""The sink for one of a Lightning Trainer's own loggers: MLflow, Comet, CSV and the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ._base import Record, RunInfo, Sink
from ._scalars import ScalarNamer, stage_prefix


class LoggerSink(Sink):
    """Writes records to one of a Lightning Trainer's loggers.

    Those loggers are not thread-safe, so this sink alone is called on the training thread.
    """

    _needs_training_thread = True

    def __init__(self, logger: Any = None, logged: Callable[[str], bool] | None = None) -> None:
        self._logger, self._logged = logger, logged
        self._scalars, self._prefix = ScalarNamer(""), ""

    def open(self, run: RunInfo) -> None:
        self._scalars, self._prefix = ScalarNamer(run.host), stage_prefix(run)

    def write(self, records: Sequence[Record]) -> None:
        # One call a step, because a call may be a round trip that training waits for.
        rows: dict[int, dict[str, float]] = {}
        for record in records:
            for key, value in self._scalars.of(record).items():
                if self._logged is None or not self._logged(key):
                    rows.setdefault(record.step, {})[self._prefix + key] = value
        for step, row in rows.items():
            self._logger.log_metrics(row, step=step)
        if rows:
            self._logger.save()

    def close(self) -> None:
        # The Trainer may have finalized its loggers already, and TensorBoard's does not flush in `save`.
        flush = getattr(getattr(self._logger, "_experiment", None), "flush", None)
        if flush is not None and type(self._logger).__name__ == "TensorBoardLogger":
            flush()
