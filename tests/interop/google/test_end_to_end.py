"""From real training to Google's calculator, and back into a report."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._interop.google_reader import read_entries_file
from telemetry_callbacks._report.build import report_from_records
from telemetry_callbacks.sinks import CloudMonitoringSink, MLDiagnosticsSink
from tests.interop.google.jobs import calculate, logging_sink
from tests.support.google_fakes import PROJECT
from tests.support.processes import run_python

pytestmark = pytest.mark.warm("trainers")

LOG = "goodput_job"


def report_on_entries(server):
    Path("entries.json").write_text(json.dumps(server.stored(LOG)[::-1], indent=2))
    run = read_entries_file("entries.json")
    return report_from_records(run.name, run.attempts, run.notes).to_dict()


def train(clock, sinks, first, last, crash=False):
    def batches():
        for _ in range(first, last):
            clock.sleep(0.4)
            yield None

    options = {"system_interval_seconds": None, "html_report": False, "print_summary": False}
    with suppress(KeyError), Telemetry(run_name="job", sinks=sinks, **options) as telemetry:
        with telemetry.phase("checkpoint_restore" if first else "device_init"):
            clock.sleep(3)
        for step, _ in enumerate(telemetry.track(batches()), first):
            with telemetry.step(step):
                clock.sleep(9 if step == first else 31 if step == 20 else 1)
                telemetry.record({"loss": 0.5})
            clock.sleep(0.002)
            if step % 25 == 24:
                for phase in ("evaluation", "checkpoint_save", "export"):
                    with telemetry.phase(phase):
                        clock.sleep(2)
        if crash:
            raise KeyError


def test_all_sinks_follow_a_run_with_a_stall_and_a_crash(clock, server, monitoring):
    sinks = [
        logging_sink(server),
        MLDiagnosticsSink(run_id="abc", region="us-east5", client=server.client),
        CloudMonitoringSink(project=PROJECT, location="us-east5", client=monitoring.client),
    ]
    train(clock, sinks, 0, 65, crash=True)
    clock.sleep(40)
    train(clock, sinks, 50, 125)
    ours = load_report("telemetry/job").to_dict()
    assert ours["dropped_records"] == 0
    assert min(ours["seconds"][name] for name in ("stall", "lost_progress", "downtime", "compilation")) > 14

    percent, _, disruptions = calculate(server.payloads(LOG))
    assert (percent, disruptions) == (pytest.approx(100 * ours["goodput"], abs=0.1), 1)

    read_back = report_on_entries(server)
    assert read_back["seconds"] == pytest.approx(ours["seconds"], abs=0.01)
    assert [attempt["status"] for attempt in read_back["attempts"]] == ["failed", "completed"]
    assert read_back["steps"] == ours["steps"] == 125

    assert monitoring.values("goodput_time")[-1] == pytest.approx(ours["seconds"]["productive"], abs=0.01)
    assert monitoring.values("disruptions")[-1] == 1
    hour = monitoring.values("interval_goodput", rolling_window_size="3600")[-1]
    assert hour == pytest.approx(100 * ours["goodput"], abs=1)
    names = {entry["resource"]["labels"]["namespace"] for entry in server.stored("ml_diagnostics_metric")}
    assert {"loss", "step_time"} <= names
    assert {"metrics", "goodput", "summary"} <= {p["kind"] for p in server.payloads("telemetry_job")}


def test_a_lightning_job_with_slow_input_accumulation_checkpoints_and_a_crash(server):
    script = Path(__file__).with_name("crashing_fit.py")
    assert "RuntimeError: crash" in run_python(script, server.port, 30, expect=1).stderr
    run_python(script, server.port, -1)
    ours = load_report("telemetry/job").to_dict()
    assert min(ours["seconds"][name] for name in ("data_loading", "checkpoint_save", "lost_progress")) > 0.5

    percent, _, disruptions = calculate(server.payloads(LOG))
    assert (percent, disruptions) == (pytest.approx(100 * ours["goodput"], abs=1), 1)
    read_back = report_on_entries(server)
    assert read_back["steps"] == ours["steps"] == 60
    assert read_back["goodput"] == pytest.approx(ours["goodput"], abs=0.01)
