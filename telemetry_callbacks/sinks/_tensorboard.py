"""The sink that writes TensorBoard event files, without torch or TensorFlow."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from .._core import clock
from .._core.extras import require
from .._core.text import printable
from .._journal import storage
from ._base import Record, RunInfo, Sink
from ._files import GrowingFile, checked_path, path_for_stage, preload_store, retryable
from ._scalars import ScalarNamer, timer_names

PART_BYTES = 500_000  # on an object store, where each upload sends the whole file
_MOST_CHARTS = 200
_LONGEST_TEXT = 50_000


class TensorBoardSink(Sink):
    """Writes event files under `log_dir`, a path or an fsspec URL. The default is `RUN_DIR/tensorboard`.

    Give it a folder of its own: a restart hides the repeated steps of every tag there.
    """

    _modules_to_preload = (
        "tensorboard.compat.proto.event_pb2",
        "tensorboard.plugins.custom_scalar.layout_pb2",
        "tensorboard.summary.writer.record_writer",
    )

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        require("tensorboard", 'The "tensorboard" sink', "tensorboard")
        self._log_dir = checked_path("log_dir", log_dir)
        self._files: _EventFiles | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_files": None}

    def _preload_imports(self) -> None:
        super()._preload_imports()
        preload_store(self._log_dir)

    def _may_gather_figures(self) -> bool:
        return True

    def open(self, run: RunInfo) -> None:
        folder = path_for_stage(self._log_dir, run) or f"{run.folder.rstrip('/')}/tensorboard"
        self._files = _EventFiles(folder, run)

    def write(self, records: Sequence[Record]) -> None:
        assert self._files is not None, "open comes first"
        self._files.write(records)

    def close(self) -> None:
        if self._files is not None:
            self._files.flush()
            self._files = None


class _EventFiles:
    def __init__(self, folder: str, run: RunInfo) -> None:
        from tensorboard.compat.proto import event_pb2

        self._event = event_pb2.Event
        self._scalars = ScalarNamer(run.host)
        self._timers: list[str] = []
        self._start_step = run.start_step
        self._latest_steps: dict[str, int] = {}  # by tag, for samples of hardware and goodput
        self._texts: dict[
            str, tuple[int, str]
        ] = {}  # by an event's name: its latest step, and all said there
        folder = storage.absolute(folder)
        # Readers take files in the order of their names. An attempt that is sent again replaces its own.
        self._began = run.start_time or clock.current.wall()
        token = re.sub(r"\W", "_", run.attempt_id) or os.urandom(4).hex()
        self._stem = f"{folder}/events.out.tfevents.{self._began:014.3f}.{run.attempt:04d}.{token}"
        self._parts = 0
        self._file = self._next_file()
        stale = 1
        with retryable(folder):
            while storage.entry(self._part_path(stale)):
                storage.remove(self._part_path(stale))
                stale += 1
        # This hides the steps that the restart threw away; the window that ended at the checkpoint stays.
        # The Python server skips the first marker that it meets, so a first attempt has one too.
        marker = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        first_lost = run.start_step + 1 if run.start_step else 0
        self._file.append(_framed([self._event(wall_time=self._began, step=first_lost, session_log=marker)]))

    def write(self, records: Sequence[Record]) -> None:
        events = []
        timers = dict.fromkeys(self._timers)
        latest_steps, texts = dict(self._latest_steps), dict(self._texts)  # a failed batch may come again
        for record in records:
            # TensorBoard's default loader lets a point erase those of its tag from that step on. So a sample
            # from before the checkpoint was restored moves up to it, and one that was overtaken is left out.
            step = max(int(record.step), self._start_step)
            event = self._event(wall_time=record.time, step=step)
            values = self._scalars.of(record)
            if record.kind in ("goodput", "system"):
                values = {tag: value for tag, value in values.items() if step >= latest_steps.get(tag, 0)}
                latest_steps.update(dict.fromkeys(values, step))
            for tag, value in values.items():
                event.summary.value.add(tag=tag, simple_value=value)
            timers.update(dict.fromkeys(timer_names(values)))
            if record.kind == "summary":
                _add_text(event, "telemetry/summary", record.values.get("text", ""))
            elif record.kind == "event":
                name = printable(record.values.get("name", "event"))[:100]
                text = str(record.values.get("message", ""))
                if name in texts and texts[name][0] >= step:  # for the same reason, it joins the earlier one
                    event.step, text = texts[name][0], f"{texts[name][1]}\n{text}"[-_LONGEST_TEXT:]
                texts[name] = event.step, text
                _add_text(event, f"telemetry/events/{name}", text)
            if event.summary.value:
                events.append(event)
        charted = list(timers)[:_MOST_CHARTS]
        if charted != self._timers:
            events.append(self._layout(charted))
        if self._file.held_bytes > PART_BYTES:
            self._file.flush()
            self._file = self._next_file()
        self._file.append(_framed(events))
        self._timers, self._latest_steps, self._texts = charted, latest_steps, texts

    def flush(self) -> None:
        self._file.flush()

    def _part_path(self, part: int) -> str:
        return f"{self._stem}.{part:06d}"

    def _next_file(self) -> GrowingFile:
        head = _framed([self._event(wall_time=self._began, file_version="brain.Event:2")])
        self._parts += 1
        return GrowingFile(self._part_path(self._parts - 1), head)

    def _layout(self, timers: list[str]) -> Any:
        """The Custom Scalars tab's charts: each timer's min and max together."""
        from tensorboard.plugins.custom_scalar import layout_pb2

        layout = layout_pb2.Layout()
        category = layout.category.add(title="Timers: least and most over ranks, in seconds")
        for name in sorted(timers):
            patterns = [f"^timers/{re.escape(name)}/{end}_seconds$" for end in ("min", "max")]
            category.chart.add(title=name).multiline.tag.extend(patterns)
        event = self._event(wall_time=self._began, step=0)
        _add_bytes(event, "custom_scalars__config__", "custom_scalars", layout.SerializeToString())
        return event


def _add_text(event: Any, tag: str, text: object) -> None:
    # TensorBoard renders Markdown. An indented block keeps the columns, and keeps users' text as text.
    block = "\n".join(f"    {printable(line)}" for line in str(text)[:_LONGEST_TEXT].splitlines())
    _add_bytes(event, tag, "text", block.encode())


def _add_bytes(event: Any, tag: str, plugin: str, content: bytes) -> None:
    from tensorboard.compat.proto import types_pb2

    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(content)


def _framed(events: Iterable[Any]) -> bytes:
    # Not `EventFileWriter`: it imports TensorFlow, and on an object store each event replaces the file.
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
