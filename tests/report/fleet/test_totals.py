"""The sums over runs, against times that are known exactly."""

import pytest

from telemetry_callbacks import list_runs, load_report
from telemetry_callbacks._core.records import Exit
from tests.report.fleet.journals import HOUR, NOW, attempt
from tests.support.synthetic import write_run

pytestmark = pytest.mark.usefixtures("clock")


def by_name(rows, key="run_name"):
    return {row[key]: row for row in rows}


def test_goodput_is_weighted_by_device_time(command):
    attempt("small", devices=1, cost_per_device_hour=2.0)
    attempt("large", step=18, data=18, devices=9)
    fleet = command("runs", "--json").json
    assert fleet["device_seconds"] == 10 * HOUR
    assert fleet["seconds"] == {"productive": 5.5 * HOUR, "data_loading": 4.5 * HOUR}
    assert fleet["goodput"] == pytest.approx(0.55)
    assert (fleet["cost"], fleet["runs_with_cost"]) == (2.0, 1)
    assert fleet["runs"] == list_runs()


def test_a_row_agrees_with_its_report():
    folder = write_run("telemetry", steps=400, world_size=4, kills=(230,), price=3.0, data_seconds=0.1)
    (row,), report = list_runs(), load_report(folder).to_dict()
    same = ["run_name", "run_dir", "run", "status", "steps", "goodput", "wall_seconds", "device_seconds"]
    same += ["seconds", "allocated_seconds", "allocated_goodput", "elapsed_seconds", "elapsed_goodput"]
    assert {key: row[key] for key in same} == {key: report[key] for key in same}
    assert (row["cost"], row["allocated_cost"]) == (report["cost"]["total"], report["cost"]["allocated"])
    assert row["allocated_device_seconds"] == pytest.approx(4 * report["allocated_seconds"])
    assert (row["attempts"], row["first_finding"]) == (2, report["findings"][0]["title"])


def test_allocated_time_is_the_same_however_a_chain_exits(command):
    found = {}
    for ending in ("interrupted", "preempted", None):
        attempt("chain", log_dir=str(ending), ending=ending, devices=8)
        attempt("chain", log_dir=str(ending), start=100, began=NOW - 44 * HOUR, devices=8)
        fleet = command("runs", str(ending), "--json").json
        found[ending] = (fleet["allocated_device_seconds"], fleet["allocated_goodput"])
    assert set(found.values()) == {(16 * HOUR, 1.0)}
    assert (fleet["device_seconds"], fleet["goodput"]) == (40 * HOUR, 0.4)


def test_groups_add_up_and_keep_the_unlabelled(command):
    attempt("a", labels={"team": "vision"}, devices=2)
    attempt("b", labels={"team": "vision"}, step=18, data=18, devices=2)
    attempt("c", labels={"team": "speech"}, devices=8)
    attempt("d", ending="failed")
    groups = command("runs", "--by", "team", "--json").json["groups"]
    assert [(g["value"], g["run_count"], g["device_seconds"] / HOUR) for g in groups] == [
        ("speech", 1, 8),
        ("vision", 2, 4),
        (None, 1, 1),
    ]
    assert groups[1]["goodput"] == 0.75
    groups = command("runs", "--by", "status", "--json").json["groups"]
    assert [(group["value"], group["run_count"]) for group in groups] == [("completed", 3), ("failed", 1)]
    assert "these can be used: device, framework, status, team" in command("runs", "--by", "taem").err


def test_fixes_are_ranked_by_device_time_not_by_wall_time(command):
    attempt("long", step=18, data=18, cost_per_device_hour=1.0)
    attempt("short", step=27, data=9, devices=4, cost_per_device_hour=3.0)
    attempt("wide", ending="preempted", devices=64)
    attempt("wide", start=100, began=NOW - 46.75 * HOUR, devices=64)
    downtime, waiting = command("runs", "--json").json["findings"]
    assert (downtime["category"], downtime["device_seconds"], downtime["cost"]) == (
        "downtime",
        16 * HOUR,
        None,
    )
    assert (waiting["category"], waiting["run_count"]) == ("data_loading", 2)
    assert (waiting["device_seconds"], waiting["cost"]) == pytest.approx((1.5 * HOUR, 3.5), rel=0.02)
    assert waiting["worst_run"]["run_name"] == "short"


def test_hosts_are_ranked_against_their_hours_of_use(command):
    for index in range(3):
        attempt(f"busy-{index}", hosts=["busy"], ending="failed", step=3600, began=NOW - 200 * HOUR)
        attempt(f"bad-{index}", hosts=["bad", "bad"], ending="failed" if index else None)
    attempt("blip", hosts=["blip"], ending="failed", step=3)
    attempt("spot", hosts=["spot"], ending="preempted")
    attempt("stopped", hosts=["spot"], ending="interrupted")
    attempt("unknown", hosts=["first", "second"], ending="failed", version=1)
    fleet = command("runs", "--json").json
    hosts = by_name(fleet["hosts"], "host")
    assert list(hosts)[:3] == ["bad", "blip", "busy"]
    assert (hosts["bad"]["seconds"], hosts["bad"]["failed_runs"]) == (3 * HOUR, 3)
    assert hosts["bad"]["failures_by_kind"] == {"exception": 2, "killed": 1}
    assert (hosts["bad"]["incidents_per_hour"], hosts["busy"]["incidents_per_hour"]) == (1, 0.01)
    assert sum(host["expected_incidents"] for host in hosts.values()) == pytest.approx(7)
    assert (hosts["spot"]["failures"], hosts["spot"]["preemptions"]) == (0, 1)
    # Rank zero's host is not blamed for a failure that may have begun elsewhere.
    assert (hosts["first"]["failures"], hosts["second"]["seconds"]) == (0, HOUR)
    assert fleet["failures_without_host"] == 1


def test_a_failure_counts_against_the_host_where_it_began(command):
    exits = [
        Exit(1, "second", "out_of_memory", "OutOfMemoryError", NOW),
        Exit(0, "first", "lost_peer", "", NOW),
    ]
    attempt("run", hosts=["first", "second"], ending="failed", more=exits)
    hosts = command("runs", "--json").json["hosts"]
    assert [(h["host"], h["failures_by_kind"]) for h in hosts] == [
        ("second", {"out_of_memory": 1}),
        ("first", {}),
    ]


def test_a_straggler_counts_against_its_own_host(command):
    folder = write_run("telemetry", steps=600, world_size=16, straggler=11)
    (straggler,) = load_report(folder).to_dict()["stragglers"]
    slow, other = command("runs", "--json").json["hosts"]
    assert (slow["host"], slow["stragglers"]) == ("node-1", 1)
    assert slow["straggler_seconds"] == straggler["seconds_lost"]
    assert (other["host"], other["stragglers"], other["seconds"]) == ("node-0", 0, slow["seconds"])


def test_last_keeps_the_runs_that_were_alive_then(command):
    attempt("old", began=NOW - 200 * HOUR)
    attempt("across", began=NOW - 24.5 * HOUR)
    attempt("new", began=NOW - 2 * HOUR)
    fleet = command("runs", "--last", "1d", "--json").json
    assert [row["run_name"] for row in fleet["runs"]] == ["across", "new"]
    assert fleet["runs"] == list_runs(last_seconds=86400)
    assert "each counted whole" in command("runs", "--last", "1d").out
    nothing = command("runs", "--last", "1m", "--json", "--html", "page.html").json
    assert (nothing["runs"], nothing["device_seconds"], nothing["goodput"]) == ([], 0, None)
