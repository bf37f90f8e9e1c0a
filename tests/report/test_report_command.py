import json
import re
from datetime import datetime, timezone
from pathlib import Path

import fsspec
import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli import watch
from tests.report.runs import job
from tests.support.accounting import quiet
from tests.support.processes import run_python

START = 1_700_000_000


def test_json_is_the_report(clock, command):
    report = job(clock, fetch=0.05)
    shown = command("report", "telemetry/run", "--json")
    assert (shown.json, shown.err) == (report, "")
    assert json.loads(run_python("-m", "telemetry_callbacks", "report", "--json").stdout) == report


def test_every_key_is_documented(clock, command):
    for start in (0, 10, 20):
        stops = [("checkpoint_save", 10, 1)]
        job(clock, steps=start + 15, start=start, stops=stops, crashes=True, cost_per_device_hour=1)
    report = command("report", "--json", "--rolling", "--last", "2").json
    comparison = command("compare", "telemetry", "telemetry", "--json").json
    groups = ("step_time", "throughput", "checkpoints", "cost", "model", "hardware", "interval")
    parts = [report, comparison, comparison["training"][0], report["checkpoints"]["advice"]]
    parts += [report["timers"]["train/step"], *(report[group] for group in groups)]
    parts += [report[name][0] for name in ("attempts", "disruptions", "findings", "rolling")]
    documented = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/report.md").read_text()))
    assert {key for part in parts for key in part} <= documented


@pytest.mark.parametrize("log_dir", ["telemetry", "memory://report-tests"])
def test_the_latest_run_is_found_and_named(clock, command, log_dir):
    for name in ("zebra", "team/sweep/b", "team"):
        job(clock, name, steps=3, log_dir=log_dir)
    job(clock, "team/sweep/a", steps=7, log_dir=log_dir)
    shown = command("report", *([log_dir] if "://" in log_dir else []), "--json")
    assert shown.json["steps"] == 7 and f"latest of 4 runs in {log_dir}: team/sweep/a" in shown.err
    assert command("report", f"{log_dir}/team/", "--json").json["run_name"] == "team"
    if "://" in log_dir:
        fsspec.filesystem("memory").rm("report-tests", recursive=True)


def test_older_runs(clock, command):
    job(clock, steps=5)
    job(clock, steps=9)
    newest = command("report", "telemetry/run")
    assert "step 9" in newest.out and "--run N" in newest.err
    assert command("report", "telemetry/run", "--run", 1, "--json").json["steps"] == 5
    assert "no run 3" in command("report", "telemetry/run", "--run", 3, expect=2).err


@pytest.mark.parametrize(
    ("options", "since", "until"),
    [
        (["--last", "90s"], 510, 600),
        (["--last", "90"], 510, 600),
        (["--last", "2h"], 0, 600),
        (["--since", "1m30s", "--until", "300"], 90, 300),
        (["--since", "0", "--until=-1m"], 0, 540),
        (["--until", "5m", "--last", "1m"], 240, 300),
        (["--since", START + 120], 120, 600),
        (["--since", "2023-11-14T22:15:20Z"], 120, 600),
        (["--until", "2023-11-14T23:15:20+01:00"], 0, 120),
        (
            ["--since", datetime.fromtimestamp(START + 120, timezone.utc).astimezone().strftime("%F %T")],
            120,
            600,
        ),
    ],
)
def test_intervals(clock, command, options, since, until):
    job(clock, steps=60, step=7.5, fetch=2.5)
    report = command("report", "--json", *options).json
    assert report["interval"] == {"since": START + since, "until": START + until}
    assert (report["wall_seconds"], report["goodput"]) == (until - since, 0.75)


def test_rolling_windows(clock, command):
    job(clock, steps=48, step=3600, stops=[("export", 48, 1800)])
    windows = command("report", "--rolling", "--json").json["rolling"]
    assert [window["goodput"] for window in windows] == pytest.approx([0.5, 23.5 / 24, 48 / 48.5])
    assert re.search(r"last hour +50.0% +60.0 min +custom/export 50.0%", command("report", "--rolling").out)


def test_page_and_trace(clock, command):
    job(clock, fetch=0.05)
    shown = command("report", "--html", "page.html", "--trace", "trace.json")
    assert "Goodput" in shown.out and "wrote page.html" in shown.err
    assert "Training waits for input" in Path("page.html").read_text(encoding="utf-8")
    assert json.loads(command("report", "--trace", "-").out) == json.loads(Path("trace.json").read_text())


def google_entries():
    steps = [{"step_count": step, "step_start_time": START + 5 + step} for step in range(10)]
    entries = [{"job_start_time": START}, *steps, {"job_end_time": START + 15}]
    return [{"job_name": "maxtext", **entry} for entry in entries]


def test_google_entries_from_a_file(command):
    Path("entries.json").write_text(json.dumps([{"jsonPayload": entry} for entry in google_entries()[::-1]]))
    report = command("report", "entries.json", "--json").json
    assert (report["run_name"], report["goodput"]) == ("maxtext", pytest.approx(10 / 15))
    assert "Folder" not in command("report", "entries.json", "--html", "page.html").out
    assert "is one of the inputs" in command("report", "entries.json", "--html", "entries.json", expect=2).err
    assert "not a file" in command("report", "entries.json", "--watch", expect=2).err


def test_google_entries_from_cloud_logging(command, monkeypatch):
    pytest.importorskip("google.cloud.logging_v2")
    from google.cloud.logging_v2 import Resource

    from tests.support.google_fakes import FakeLogging

    with FakeLogging() as server:
        client = server.client() if callable(server.client) else server.client
        log = client.logger("goodput_maxtext", resource=Resource("global", {}))
        batch = log.batch()
        for entry in google_entries():
            batch.log_struct(entry, timestamp=datetime.now(timezone.utc))
        batch.commit()
        monkeypatch.setattr("telemetry_callbacks._interop.google_client.logging_client", lambda *_: client)
        shown = command("report", "--cloud-logging", "maxtext", "--project", client.project, "--json")
    assert shown.json["goodput"] == pytest.approx(10 / 15)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "no ./telemetry here"),
        (["missing"], "no such file or folder"),
        (["folder"], "holds no run"),
        (["empty"], "empty"),
        (["--html", "attempt-0001-ab.jsonl"], "could be a journal"),
        (["notes.txt"], "holds no Google goodput entries"),
        (["unknown://x"], "Cannot open unknown://"),
        (["logs", "--last", "0"], "duration above 0"),
        (["logs", "--since", "yesterday"], "expected an ISO time"),
        (["logs/run", "--since", "2h"], "holds none of the run"),
        (["logs/run", "--since", "9" * 60], "year 30000"),
        (["logs", "--since", "1", "--last", "1"], "not allowed with"),
        (["logs", "--watch", "--json"], "cannot go with"),
        (["logs", "--html", "-", "--json"], "same place"),
        (["logs/run", "--html", "nowhere/page.html"], "No such file"),
        (["logs", "--project", "p"], "only to --cloud-logging"),
        (["logs", "--cloud-logging", "x"], "takes the place of PATH"),
    ],
)
def test_errors_take_one_line(clock, command, args, cause):
    job(clock, steps=3, log_dir="logs")
    Path("folder").mkdir()
    Path("empty").touch()
    Path("notes.txt").write_text("hello\n")
    assert cause in command("report", *args, expect=2).err


def test_watch_follows_a_job_to_its_end(command, monkeypatch):
    telemetry = Telemetry(**quiet())
    with telemetry.step(0):
        pass
    while not list(Path("telemetry").glob("run/journal/*/*.jsonl")) or not is_readable():
        watch.time.sleep(0.05)

    def finish(seconds):
        with telemetry.step(1):
            pass
        telemetry.close()

    real = watch.time
    monkeypatch.setattr(watch, "time", type("Time", (), {"sleep": finish, "monotonic": real.monotonic}))
    out = command("report", "--watch").out
    assert re.findall(r"Run run: (\w+)", out) == ["running", "completed"] and "at step 2" in out


def is_readable():
    try:
        return load_report("telemetry/run") is not None
    except ValueError:
        return False
