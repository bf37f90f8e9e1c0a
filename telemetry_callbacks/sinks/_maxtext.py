"""The sink that writes MaxText's metrics file, in the form that Ramble's analysis accepts."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from typing import Any

from .._core import metrics
from .._interop.maxtext_columns import COLUMNS, TOTAL_WEIGHTS, WINDOW_STEPS
from .._journal import storage
from ._base import PartlyDropped, Record, RunInfo, Sink
from ._files import GrowingFile, checked_path, path_for_stage, preload_store, retryable
from ._scalars import numbers

# Ramble needs all of these, and reads the first group with a pattern that has no sign or exponent.
_PLAIN = [column.key for column in COLUMNS if not column.signed and column.key != WINDOW_STEPS]
_SIGNED = [column.key for column in COLUMNS if column.signed]


class MaxTextSink(Sink):
    """Writes a JSON line a window to `path`, a path or an fsspec URL.

    The default is `RUN_DIR/maxtext_metrics.jsonl`. A key that Ramble demands and the job lacks is 0.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = checked_path("path", path)
        self._file: GrowingFile | None = None
        self._run_name = ""
        self._last_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_file": None}

    def _preload_imports(self) -> None:
        preload_store(self._path)

    def open(self, run: RunInfo) -> None:
        path = path_for_stage(self._path, run) or f"{run.folder.rstrip('/')}/maxtext_metrics.jsonl"
        self._file = GrowingFile(path, _kept_lines(path, run))
        self._run_name, self._last_step = run.name, run.start_step

    def write(self, records: Sequence[Record]) -> None:
        assert self._file is not None, "open comes first"
        lines, diverged, last_step = [], 0, self._last_step
        for record in records:
            # Ramble takes a step's second row for a second device.
            if record.kind != "metrics" or record.step <= last_step:
                continue
            values = numbers(record.values)
            if metrics.STEP_TIME not in values:
                continue
            steps, last_step = record.step - last_step, record.step
            if not math.isfinite(values[metrics.STEP_TIME] + values.get(metrics.LOSS, 0.0)):
                diverged += 1
                continue
            # MaxText numbers steps from 0, and Ramble's total is the highest plus one.
            row = {**_row(values), "step": float(record.step - 1), "run_name": self._run_name}
            lines.append(json.dumps({**row, WINDOW_STEPS: steps}) + "\n")
        if lines:
            self._file.append("".join(lines).encode())
        self._last_step = last_step
        if diverged:
            raise PartlyDropped(
                diverged, "The MaxText file leaves out windows whose loss is not finite: Ramble rejects them."
            )

    def close(self) -> None:
        if self._file is not None:
            self._file.flush()
            self._file = None


def _row(values: dict[str, float]) -> dict[str, float]:
    row = {key: value for key, value in values.items() if math.isfinite(value)}
    if metrics.TOKENS_PER_SECOND in row:
        row.setdefault(TOTAL_WEIGHTS, round(row[metrics.TOKENS_PER_SECOND] * row[metrics.STEP_TIME], 0))
    for key in _PLAIN:
        value = row.get(key, 0.0)
        row[key] = value if value >= 1e-4 else round(max(0.0, value), 4)
    for key in _SIGNED:
        value = row.get(key, 0.0)
        text = repr(value if abs(value) > 1e-300 else 0.0)  # below that, too few digits are left to nudge
        # Ramble reads an exponent only after a decimal point, so it would report 1e-05 as 1.
        row[key] = float(text if "." in text else text.replace("e", ".0000001e"))
    return row


def _kept_lines(path: str, run: RunInfo) -> bytes:
    """Give the file's whole rows up to the checkpoint.

    Ramble would average repeated steps with the lost ones.
    """
    if not run.start_step:
        return b""
    try:
        with retryable(path):
            lines = storage.read(storage.absolute(path)).splitlines()
    except FileNotFoundError:
        return b""
    return b"".join(line.rstrip() + b"\n" for line in lines if _is_kept(line, run))


def _is_kept(line: bytes, run: RunInfo) -> bool:
    try:
        row = json.loads(line)
        whole = all(math.isfinite(row[key]) for key in (*_PLAIN, *_SIGNED))
        return bool(whole and row["run_name"] == run.name and row["step"] < run.start_step)
    except (ValueError, KeyError, TypeError):
        return False
