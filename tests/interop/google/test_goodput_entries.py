"""Google's real calculator, fed what the sink sent."""

import random
import time
from datetime import datetime, timezone

import pytest

from tests.interop.google.jobs import EPOCH, ListLog, Timeline, calculate, logging_sink, send

LOG = "goodput_job"
OPENING = [("startup", 4), ("device_init", 3), ("training_preparation", 2), ("data_loading", 1)]


def near(value, within=1e-3):
    return pytest.approx(value, abs=within)


def test_every_category_reaches_the_calculator(either_server):
    job = Timeline().row(*OPENING, ("compilation", 2), ("productive", 1), ("compilation", 7))
    job.steps(20, ("data_loading", 1), ("productive", 1), ("straggler_wait", 0.25))
    job.row(
        ("evaluation", 5), ("checkpoint_save", 3), ("other", 1), ("checkpoint_save", 3), ("productive", 1)
    )
    job.row(("custom/export", 2), ("custom/stall", 1), ("productive", 1), ("stall", 100))
    job.row(("checkpoint_save", 2), ("other", 50), stride=0).send(either_server, "completed")

    percent, badput, disruptions = calculate(either_server.payloads(LOG))
    assert percent == near(100 * 23 / (job.now - EPOCH))
    assert disruptions == 0
    assert {name: seconds for name, seconds in badput.items() if seconds} == near(
        {
            "OTHER": 4,
            "TPU_INITIALIZATION": 3,
            "TRAINING_PREP": 2,
            "DATA_LOADING_SYNC": 1,
            "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME": 5,
            "custom CHECKPOINT_SAVE": 3,
            "custom COMPILATION": 9,
            "custom DATA_LOADING": 20,
            "custom STRAGGLER_WAIT": 5,
            "custom EVALUATION": 5,
            "custom OTHER": 51,
            "custom EXPORT": 2,
            "custom CUSTOM/STALL": 1,
            "custom STALL": 100,
        }
    )


def test_payloads_are_those_of_googles_recorder(server):
    from ml_goodput_measurement import goodput

    def at(seconds):
        return datetime.fromtimestamp(EPOCH + seconds, timezone.utc)

    log = ListLog()
    recorder = goodput.GoodputRecorder("job", "unused", True, cloud_logger=log)
    recorder.record_job_start_time(at(0))
    for start, name in enumerate(["tpu_init", "training_preparation", "data_loading"]):
        getattr(recorder, f"record_{name}_start_time")(at(start))
        getattr(recorder, f"record_{name}_end_time")(at(start + 1))
    recorder.record_step_start_time(0, at(3))
    recorder.record_custom_badput_event_start_time(at(4), "export")
    recorder.record_custom_badput_event_end_time(at(5), "export")
    recorder.record_job_end_time(at(5))

    job = Timeline().row(
        ("device_init", 1), ("training_preparation", 1), ("data_loading", 1), ("productive", 1)
    )
    job.row(("custom/export", 1), stride=0).send(server, "completed")
    assert server.payloads(LOG) == log.payloads


def test_short_waits_take_few_entries_and_keep_their_totals(server):
    job = Timeline().steps(1010, ("other", 0.0002), ("data_loading", 0.0005), ("productive", 0.02))
    job.row(("other", 0.0001), stride=0).send(server, "completed")
    percent, badput, _ = calculate(server.payloads(LOG))
    assert len(server.entries) < 1.06 * 1010
    assert percent == near(100 * 0.02 / 0.0207, 0.01)
    assert badput["custom DATA_LOADING"] == near(1009 * 0.0005)


def test_a_row_of_several_steps_is_no_disruption(server):
    parts = [("data_loading", 2), ("productive", 3.5), ("custom/sync", 1), ("productive", 6.5)]
    job = Timeline().steps(5, *parts, stride=10).row(("productive", 5), stride=5).send(server, "completed")
    percent, _, disruptions = calculate(server.payloads(LOG))
    assert [p["step_count"] for p in server.payloads(LOG) if "step_count" in p] == list(range(55))
    assert (percent, disruptions) == (near(100 * 55 / (job.now - EPOCH)), 0)


@pytest.mark.parametrize("ending", [None, "failed", "preempted"])
@pytest.mark.parametrize("resumed_at", [0, 25, 40])
def test_a_restart_keeps_only_the_steps_before_its_checkpoint(server, ending, resumed_at):
    step = [("data_loading", 0.5), ("productive", 1)]
    first = Timeline().row(*OPENING, ("productive", 1)).steps(24, *step)
    first.row(("checkpoint_save", 3), *step).steps(14, *step)
    if ending:
        first.row(("checkpoint_save", 2), ("other", 0.3), stride=0)
    first.send(server, ending)
    assert not any("job_end_time" in payload for payload in server.payloads(LOG))

    second = Timeline(first.now + 20, resumed_at, attempt=2)
    second.row(("startup", 4), ("checkpoint_restore", 2), ("productive", 1))
    while second.step < 60:
        second.row(*[("checkpoint_save", 3)] * (second.step in (25, 40)), *step)
    second.send(server, "completed")

    percent, badput, disruptions = calculate(server.payloads(LOG))
    assert (percent, disruptions) == (near(100 * 60 / (second.now - EPOCH)), 1)
    assert badput["UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME"] == near(2)


@pytest.mark.parametrize("seed", range(12))
def test_any_timeline_agrees(server, seed):
    chance = random.Random(seed)
    step = chance.choice([0.002, 0.05, 3])
    names = ["data_loading", "other", "checkpoint_save", "evaluation", "custom/x", "custom/X", "stall"]
    job = Timeline().row(*OPENING, ("productive", step))
    for _ in range(220):
        waits = [
            (chance.choice(names), step * 10 ** chance.uniform(-3, 0)) for _ in range(chance.randrange(5))
        ]
        stride = chance.choice([1, 1, 3])
        job.row(*waits[1:], ("productive", step * stride), *waits[:1], stride=stride)
    job.row(("other", step), stride=0).send(server, "completed")
    percent, _, disruptions = calculate(server.payloads(LOG))
    assert (percent, disruptions) == (near(100 * job.step * step / (job.now - EPOCH), 0.02), 0)


def test_sync_fills_a_gap_and_repeats_nothing(server):
    job = Timeline().row(*OPENING, ("productive", 0.02))
    job.steps(449, ("data_loading", 0.0005), ("productive", 0.02)).row(("other", 1), stride=0)
    live = job.records("completed", rows_each=30)
    send(logging_sink(server), live[1:4] + live[6:], job.run)
    sent_live = server.stored(LOG)
    server.entries.clear()
    send(logging_sink(server), job.records("completed", rows_each=77), job.run)
    complete = server.stored(LOG)

    server.entries += sent_live
    steps = [p["step_count"] for p in server.payloads(LOG) if "step_count" in p]
    assert len(sent_live) > 200 and steps == list(range(450))
    assert server.stored(LOG) == complete


def test_steps_since_found_lost_are_sent_as_they_were_live(server):
    for category in ("productive", "lost_progress"):
        Timeline().steps(3, ("data_loading", 1), (category, 2), stride=2).send(server)
    half = len(server.entries) // 2
    assert server.entries[:half] == server.entries[half:]


def test_googles_own_reader_finds_the_entries(server, undetected, monkeypatch):
    from ml_goodput_measurement.src import goodput

    Timeline(time.time() - 100).steps(10, ("productive", 1), ("custom/x", 1)).send(server, "completed")
    monkeypatch.setattr("google.cloud.logging.Client", server.client)
    log = goodput._CloudLogger("job", LOG)
    try:
        assert calculate(None, log=log)[0] == near(50)
    finally:
        log._async_handler.close()
