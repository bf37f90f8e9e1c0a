import dataclasses
import json
import pickle
import re
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks.sinks import PrometheusSink, Record
from telemetry_callbacks.sinks._details import ENDING, TOTALS, Totals
from tests.support.sinks import NOW, deliver, run_info, window


def gauges(text, run="demo"):
    """By name without the prefix, or by category."""
    found = {}
    for family in text_string_to_metric_families(text):
        assert family.type == "gauge" and family.documentation
        for sample in family.samples:
            assert sample.labels["run"] == run
            found[sample.labels.get("category", sample.name.removeprefix("telemetry_"))] = sample.value
    return found


def totals(step, **seconds):
    return window(step, {"detail": Totals(seconds, 1, None, None, {}, 8, 1000, NOW + step)}, TOTALS)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        return gauges(response.read().decode())


def test_the_file_has_seconds_rates_and_progress():
    rates = {"perf/samples_per_sec": 5.0, "perf/remaining_seconds": 90.0, "mine": 1.0}
    records = [totals(90, productive=1.0, stall=1.0), window(100, rates), totals(100, productive=6, other=2)]
    assert not deliver([PrometheusSink()], records, run_info(attempt=2, start_step=80)).dropped()
    assert gauges(Path("run/metrics.prom").read_text()) == {
        "productive": 6,
        "other": 2,
        "stall": 0,
        "goodput_ratio": 0.75,
        "devices": 8,
        "disruptions": 1,
        "attempt": 2,
        "attempt_start_timestamp_seconds": NOW + 2,
        "running": 1,
        "heartbeat_timestamp_seconds": NOW + 100,
        "samples_per_second": 5,
        "steps": 100,
        "planned_steps": 1000,
        "remaining_seconds": 90,
        "last_step_timestamp_seconds": NOW + 100,
    }
    assert [path.name for path in Path("run").iterdir()] == ["metrics.prom"]
    assert not any(family.name.startswith("telemetry") for family in REGISTRY.collect())


def test_an_ended_job_has_no_rates_and_names_stay_text():
    name = 'a"} 1\\\ud800\n'
    records = [window(1, {"perf/samples_per_sec": 5.0}), totals(1, **{name: 2.0})]
    deliver(
        [PrometheusSink("a.prom")], [*records, window(1, {"detail": "failed"}, ENDING)], run_info(name=name)
    )
    spelt = r'a"} 1\\ud800\n'
    found = gauges(Path("a.prom").read_text(), spelt)
    assert (found["running"], found[spelt]) == (0, 2) and "samples_per_second" not in found


def test_the_port_is_on_loopback_and_is_freed_even_beside_a_forked_worker():
    port = free_port()
    sink = PrometheusSink(port=port)
    sink.open(run_info())
    assert sink._server.server_address == ("127.0.0.1", port)
    sink.write([totals(5, productive=3.0)])
    assert scrape(port)["productive"] == 3
    again = pickle.loads(pickle.dumps(sink))
    with sink._server.socket.dup():  # what a fork leaves in a loader worker
        sink.close()
        again.open(run_info(start_step=4))
    assert scrape(port)["steps"] == 4
    again.close()
    assert not Path("run").exists()


def test_a_port_in_use_or_a_bucket_is_one_warning_with_the_remedy(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert deliver([PrometheusSink(port=taken.getsockname()[1])], [window(1)]).failed()
    assert deliver([PrometheusSink()], [window(1)], run_info("memory://run")).failed()
    busy, bucket = caplog.messages
    assert "a port of its own" in busy and "a path or a port" in bucket


@pytest.mark.parametrize(
    "options", [{"port": 0}, {"port": "80"}, {"port": True}, {"path": "s3://a/b"}, {"address": ""}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PrometheusSink(**options)


def test_a_real_jobs_seconds_are_its_reports(clock):
    with Telemetry(run_name="demo", sinks=["prometheus"], html_report=False) as telemetry:
        for step in range(20):
            with telemetry.step(step):
                clock.sleep(1)
        last_step = clock.wall()
        with telemetry.phase("export"):
            clock.sleep(5)
    report = load_report(telemetry.run_dir).to_dict()
    found = gauges(Path(telemetry.run_dir, "metrics.prom").read_text())
    assert {name: found[name] for name in report["seconds"]} == pytest.approx(report["seconds"])
    assert (found["steps"], found["running"], found["custom/export"]) == (20, 0, 5)
    assert found["devices"] == 1 and found["last_step_timestamp_seconds"] == pytest.approx(
        last_step, abs=1e-3
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_the_manuals_queries_count_a_moved_run_once_and_forget_a_killed_one():
    manual = (Path(__file__).parents[2] / "docs/sinks/prometheus.md").read_text()
    hours, rate, stalled, dead = re.findall(r"```promql\n(.*?)```", manual, re.DOTALL)
    now, series = 7200, []
    # (run, host, attempt, productive seconds, time of its last update, time of its last step)
    for run, host, attempt, productive, updated, stepped in [
        ("moved", "old", 1, 450, now - 1000, now - 1000),
        ("moved", "new", 2, 900, now - 10, now - 10),
        ("stalled", "a", 1, 450, now - 10, now - 700),
        ("killed", "b", 1, 450, now - 1000, now - 1000),
        ("forgotten", "c", 1, 450, now - 5000, now - 5000),
    ]:
        detail = Totals({"productive": productive}, 0, None, None, {}, 8, 1000, stepped)
        records = [
            Record("metrics", 1, updated, {"perf/samples_per_sec": 5.0}),
            Record(TOTALS, 1, updated, {"detail": detail}),
        ]
        info = dataclasses.replace(run_info(name=run, attempt=attempt), start_time=1.0)
        deliver([PrometheusSink("file.prom")], records, info)
        for line in re.findall(r"^telemetry.*", Path("file.prom").read_text(), re.MULTILINE):
            name, value = line.replace("{", f'{{instance="{host}",').split()
            series.append({"series": name, "values": f"{value}+0x{now // 60}"})

    def check(query, *samples):
        expected = [{"labels": labels, "value": value} for labels, value in samples]
        return {"expr": query, "eval_time": f"{now}s", "exp_samples": expected}

    checks = [
        check(hours, ('{category="productive"}', 5)),
        check(rate, ("{}", 10)),
        check(stalled, ('{instance="a",run="stalled"}', 700)),
        check(dead, ('{instance="b",run="killed"}', 1000)),
    ]
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    Path("queries.json").write_text(json.dumps({"tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", "queries.json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
