"""The real s3fs, against a server on loopback that goes away."""

import logging

import fsspec
import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import MaxTextSink, TensorBoardSink, _files, _queue
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from tests.support import s3 as store
from tests.support.readback import tensorboard_scalars
from tests.support.sinks import deliver, run_info, wait_until, window

s3 = store.s3
FOLDER = f"s3://{store.BUCKET}/run"


def timed(*steps):
    return [window(step, {"perf/step_time_seconds": 1.0}) for step in steps]


@pytest.mark.parametrize("down_at_opening", [False, True])
def test_both_files_are_whole_after_an_outage(s3, down_at_opening, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "telemetry_callbacks")
    monkeypatch.setattr(_files, "UPLOAD_SECONDS", 0)
    deliver([TensorBoardSink(), MaxTextSink()], timed(1, 2), run_info(FOLDER))
    dispatcher = Dispatcher([TensorBoardSink(), MaxTextSink()], Guard())
    if down_at_opening:
        s3.stop()
    dispatcher.start(run_info(FOLDER, attempt=2, start_step=2))
    if not down_at_opening:
        dispatcher._await_opening()
        s3.stop()
    dispatcher.publish(timed(3, 4))
    wait_until(
        lambda: all(f"{name} sink will be tried" in caplog.text for name in ("tensorboard", "maxtext"))
    )
    s3.start()
    dispatcher.close(60)

    assert not dispatcher.dropped() and all(record.levelno < logging.WARNING for record in caplog.records)
    fsspec.filesystem("s3").get(FOLDER, "copy", recursive=True)
    assert tensorboard_scalars("copy") == {"perf/step_time_seconds": [(step, 1) for step in (1, 2, 3, 4)]}
    assert len((tmp_path / "copy/maxtext_metrics.jsonl").read_text().splitlines()) == 4


def test_an_outage_that_lasts_promises_nothing_about_the_journal(s3, monkeypatch):
    monkeypatch.setattr(_queue, "QUEUE_SIZE", 50)
    notes = []
    s3.stop()
    dispatcher = Dispatcher([TensorBoardSink()], Guard(notes.append))
    dispatcher.start(run_info(FOLDER))
    dispatcher.publish(timed(*range(10)))
    dispatcher.close(0.2)
    assert dispatcher.dropped() == {"tensorboard": 10}
    assert notes[0].endswith("can send whatever reached the journal.")
