"""The table and the CSV."""

import csv
import io
import re

import pytest
from rich.cells import cell_len

from telemetry_callbacks._report.fleet import listing, text, totals
from tests.report.fleet.journals import HOUR, NOW, attempt
from tests.report.runs import job

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def two_runs():
    attempt("small", labels={"team": "vision"}, cost_per_device_hour=2.0, total_steps=100)
    attempt(
        "\u65e5\u672c/large",
        step=18,
        data=18,
        devices=9,
        total_steps=300,
        ending="failed",
        began=NOW - 4 * HOUR,
    )


def test_the_table_and_its_totals(command, two_runs):
    lines = command("runs", "--by", "team").out.splitlines()
    cells = [re.split(r"\s{2,}", line.strip()) for line in lines]
    assert cells[0] == [
        "Run",
        "Status",
        "Steps",
        "Done",
        "Step time",
        "Goodput",
        "Device-h",
        "Cost",
        "Last seen",
        "First finding",
    ]
    assert cells[1] == ["small", "completed", "100", "100%", "36.0 s", "100.0%", "1.0", "2.00", "47.0 h ago"]
    assert cells[2][1:] == [
        "failed",
        "100",
        "33%",
        "36.0 s",
        "50.0%",
        "9.0",
        "-",
        "3.0 h ago",
        "Training waits for input",
    ]
    assert len({cell_len(line[: line.index(" ago")]) for line in lines[1:3]}) == 1
    assert "Goodput 55.0% of 10.0 device-hours" in lines
    assert ["Cost", "2.00, for the 1 run with a price"] in cells
    assert ["(none)", "1", "9.0", "90.0%", "50.0%", "-", "data_loading 50.0%"] in cells
    assert ["node", "2.0", "1", "0", "1.0", "1 exception, in 1 run"] in cells


def test_a_slower_step_shows_though_it_has_the_better_goodput(clock, command):
    job(clock, "quick", step=0.1, age=5)
    job(clock, "slow", step=0.175, age=5)
    job(clock, "text", step=0.1, tokens_per_batch=1000)
    quick, slow, _ = command("runs", "--json").json["runs"]
    assert slow["goodput"] > quick["goodput"]
    assert (slow["step_seconds"], slow["samples_per_second"]) == pytest.approx((0.175, 4 / 0.175), rel=0.002)
    cells = [re.split(r"\s{2,}", line)[3:5] for line in command("runs").out.splitlines()[:4]]
    assert cells[1:] == [
        ["100 ms", "40 samples/s"],
        ["175 ms", "22.86 samples/s"],
        ["100 ms", "10,000 tokens/s"],
    ]
    rows = listing.read_rows(["telemetry"])
    narrow = text.fleet_lines(rows, {"last_seconds": None} | totals.summary(rows), NOW, 80)[:4]
    assert "Throughput" in narrow[0].text and max(len(line.text) for line in narrow) <= 80


@pytest.mark.parametrize("width", [80, 100])
def test_a_terminal_gets_lines_that_fit(two_runs, width):
    attempt("a-run-with-a-rather-long-name/" * 3 + "end", data=30)
    rows = listing.read_rows(["telemetry"])
    lines = text.fleet_lines(rows, {"last_seconds": None} | totals.summary(rows, "team"), NOW, width)
    assert [
        line.text for line in lines if cell_len(line.text) > width and "name/a-run" not in line.text
    ] == []
    assert all(cell_len(line.text) <= width for line in lines[:4])
    assert any("end " in line.text for line in lines[:4])


def test_names_cannot_steer_a_terminal(command):
    steering = "\x1b[2J\nx\u202e"
    attempt("run", hosts=[steering], labels={steering: steering}, ending=None, data=30)
    attempt(steering).write_text("junk")
    for output in (command("runs", "--by", steering).out, command("runs", "--csv").out):
        assert output.replace("\n", "").isprintable() and "\\x1b[2J\\nx\\u202e" in output


def test_csv_has_whole_figures_and_text_that_stays_text(command):
    formulas = {"a": "=1+1", "b": "+1", "c": "-1", "d": "@SUM(A1)", "e": " =1", "=f": 'say "hi", twice'}
    attempt("=cmd()", labels=formulas, step=18, data=18, devices=2)
    attempt("broken").write_text("junk")
    broken, row = csv.DictReader(io.StringIO(command("runs", "--csv").out))
    assert row["run_name"] == "'=cmd()"
    assert [row[f"labels/{name}"] for name in "abcde"] == [f"'{formulas[name]}" for name in "abcde"]
    assert row["labels/=f"] == formulas["=f"]
    assert (float(row["goodput"]), float(row["device_seconds/data_loading"]), row["cost"]) == (0.5, HOUR, "")
    assert (broken["status"], broken["goodput"], broken["labels/a"]) == ("damaged", "", "")
    first, rest = csv.DictReader(io.StringIO(command("runs", "--csv", "--by", "a").out))
    assert (first["labels/a"], first["run_count"], float(first["device_seconds"])) == ("'=1+1", "1", 2 * HOUR)
    assert (rest["labels/a"], rest["goodput"]) == ("", "")
