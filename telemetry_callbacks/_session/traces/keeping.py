"""Compresses an exported trace into the run's folder and reads it, in a process that outlives the fit."""

from __future__ import annotations

import gzip
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

import msgspec

from ..._core.records import TracedStep
from ..._journal import storage
from ..children import start_child
from .orders import Exported

_NICENESS = 5  # someone is waiting for it
_COMPRESSION = 3
_COSTLIEST, _NAME_LENGTH = 5, 160


class Kept(msgspec.Struct):
    """The child's answer, once it has stored a trace.

    `figures` is None for a trace that could not be read, or shows nothing of the job's device.
    """

    figures: TracedStep | None = None


class Keeping:
    """Stores and reads one exported trace, in a child process.

    `start` and `poll` are for the journal's thread; any thread may read the result.
    """

    def __init__(self, exported: Exported, file: str) -> None:
        self.exported, self.file = exported, file
        self.is_over = False
        self.kept: Kept | None = None  # still None when it is over, if the trace could not be stored
        self._process: subprocess.Popen[bytes] | None = None
        self._answers: IO[bytes] | None = None

    def start(self, run_dir: str) -> None:
        exported = self.exported
        arguments = exported.folder, storage.join(run_dir, self.file), exported.steps, int(exported.is_on_cpu)
        try:
            # A file, since a pipe stays open in any loader worker that is forked meanwhile.
            self._answers = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = start_child(__name__, map(str, arguments), _NICENESS, self._answers)
        finally:
            if self._process is None:
                shutil.rmtree(exported.folder, ignore_errors=True)
                self.is_over = True

    def poll(self) -> None:
        if not self.is_over and self._process and self._answers and self._process.poll() is not None:
            with self._answers as answers:
                answers.seek(0)
                lines = [line for line in answers.read().split(b"\n")[:-1] if line.startswith(b'{"figures"')]
            self.kept = msgspec.json.decode(lines[-1], type=Kept) if lines else None
            shutil.rmtree(self.exported.folder, ignore_errors=True)
            self.is_over = True


def main() -> None:
    folder, destination, steps, is_on_cpu = sys.argv[1:]
    try:
        source = next(Path(folder).rglob("*trace.json*"))
        packed = source if source.suffix == ".gz" else _compressed(source)
        storage.write_whole(destination, packed.read_bytes())
        _answer(Kept())
        _answer(Kept(traced_step(str(source), int(steps), is_on_cpu=is_on_cpu == "1")))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def traced_step(location: str, steps: int, *, is_on_cpu: bool) -> TracedStep | None:
    """Read a trace, and give the figures of its mean step on a mean device."""
    from ..._interop.traces.idle import QUEUED
    from ..._interop.traces.summary import summarize_trace

    trace = summarize_trace(location)
    devices = [device for device in trace.devices if device.steps_work and device.steps_work.compute_seconds]
    splits = [device.steps_work for device in devices if device.steps_work]
    if not devices and (trace.is_jax or not is_on_cpu):
        return None
    calls = trace.kernels if devices else trace.operators
    total = sum(calls.seconds.values()) or 1
    costliest = sorted(calls.seconds.items(), key=lambda item: -item[1])[:_COSTLIEST]
    queued = sum(time for each in devices for (cause, _), time in each.idle.items() if cause.kind == QUEUED)
    busy = queued + sum(split.window_seconds - split.idle_seconds for split in splits)

    def per_step(seconds: float) -> int:
        return round(1e6 * seconds / steps / max(1, len(devices)))

    return TracedStep(
        has_device=bool(devices),
        busy=per_step(busy if devices else trace.operator_seconds),
        communication=per_step(sum(split.communication_seconds for split in splits)),
        copies=per_step(sum(split.copy_seconds for split in splits)),
        host_copies=per_step(sum(split.host_copy_seconds for split in splits)),
        costliest=[(name[:_NAME_LENGTH], round(seconds / total, 4)) for name, seconds in costliest],
    )


def _compressed(source: Path) -> Path:
    packed = source.with_name("packed.gz")
    with source.open("rb") as plain, gzip.open(packed, "wb", _COMPRESSION) as file:
        shutil.copyfileobj(plain, file)
    return packed


def _answer(kept: Kept) -> None:
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(kept) + b"\n")
    sys.stdout.buffer.flush()
