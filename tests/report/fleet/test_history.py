"""`Report.history()` and `report --csv`, against what a sink heard while the job ran."""

import contextlib
import csv
import io
import math

import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks.sinks import Sink
from tests.support.accounting import quiet
from tests.support.loops import Crash, batches, new_process
from tests.support.synthetic import write_run


class Heard(Sink):
    def __init__(self):
        self.by_step = {}

    def write(self, records):
        for record in records:
            if record.kind in ("metrics", "epoch", "goodput"):
                self.by_step.setdefault(record.step, {}).update(record.values)


def fit(clock, start, end, *, crashes=False, extra=lambda step: {}):
    new_process(clock, 3)
    sink = Heard()
    options = quiet(sinks=[sink], log_every_n_steps=10, tokens_per_batch=64, flops_per_batch=1e9)
    with contextlib.suppress(Crash), Telemetry(**options) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, end - start, 0.05)), start):
            with telemetry.step(step):
                with telemetry.timers("forward"):
                    clock.sleep(2.0 if step == start else 0.2 + step % 7 / 100)
                telemetry.record({"loss": 1 / (step + 1), **extra(step)})
        if crashes:
            raise Crash
    return sink.by_step


def test_each_window_has_what_the_sinks_got(clock):
    heard = {1: fit(clock, 0, 35, crashes=True), 2: fit(clock, 20, 50)}
    rows = load_report("telemetry/run").history()
    assert [(row["attempt"], row["step"]) for row in rows] == [
        *((1, step) for step in (10, 20, 30, 35)),
        *((2, step) for step in (30, 40, 50)),
    ]
    assert [row["time"] for row in rows] == sorted({row["time"] for row in rows})
    assert rows[-1]["time"] == pytest.approx(clock.wall())
    assert rows[1].keys() > {"learning/loss", "perf/step_time_seconds", "timers/forward/max_seconds"}
    for row in rows:
        attempt, step, _ = row.pop("attempt"), row.pop("step"), row.pop("time")
        assert row == pytest.approx(heard[attempt][step])


def test_an_evaluation_joins_its_window_and_an_interval_keeps_its_own():
    folder = write_run("telemetry", steps=1000, world_size=2, checkpoints=10)
    rows = load_report(folder).history()
    assert [row["step"] for row in rows] == list(range(50, 1001, 50))
    assert [row["step"] for row in rows if "val_loss" in row] == [500]
    assert {row["ranks/reporting"] for row in rows} == {2}
    assert load_report(folder, since=rows[3]["time"], until=rows[6]["time"]).history() == rows[4:7]


def test_csv_reads_back_in_pandas_and_names_stay_text(clock, command):
    pandas = pytest.importorskip("pandas")
    fit(clock, 0, 30, extra=lambda step: {"=1+1": math.inf, "time": 7.0} if step >= 20 else {})
    rows, output = load_report("telemetry/run").history(), command("report", "--csv").out
    assert (rows[-1]["logged/time"], rows[-1]["time"]) == (7.0, pytest.approx(clock.wall()))
    header = next(csv.reader(io.StringIO(output)))
    assert header[:3] == ["step", "time", "attempt"] and "'=1+1" in header
    read = pandas.read_csv(io.StringIO(output)).rename(columns={"'=1+1": "=1+1"})
    pandas.testing.assert_frame_equal(read, pandas.DataFrame(rows), check_like=True)
    for other in (["--json"], ["--watch"], ["--rolling"], ["--html", "-"]):
        assert "--csv" in command("report", "--csv", *other, expect=2).err
