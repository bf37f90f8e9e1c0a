"""The numbers behind the page's charts."""

import math
import random
from itertools import pairwise

import pytest

from telemetry_callbacks import load_report
from telemetry_callbacks._core import records as r
from telemetry_callbacks._ledger.series.lines import Envelope
from telemetry_callbacks._ledger.series.ranks import COLUMNS, HeatMap
from telemetry_callbacks._report.build import report_from_records
from telemetry_callbacks._report.html.series import read_series
from telemetry_callbacks._report.model import render_html
from tests.support.synthetic import write_run


def series_of(report):
    return read_series(report._figures, report._run, report._account)


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_the_extremes_however_the_values_arrive(seed):
    rng = random.Random(seed)
    first, stride = rng.randrange(100), rng.choice([1, 3, 64])
    values = [rng.randrange(10, 5000) for _ in range(rng.randrange(2, 3000))]
    values[spike := rng.randrange(len(values))] = 9999
    in_runs, singly = (Envelope(50) for _ in range(2))
    for start, end in pairwise(sorted({0, len(values), *rng.choices(range(len(values)), k=9)})):
        in_runs.add_run(first + start * stride, stride, values[start:end])
    for index, value in enumerate(values):
        singly.add(first + index * stride, value)
    columns = in_runs.columns()
    assert columns == singly.columns()
    assert len(columns["x"]) <= 51
    assert min(columns.get("low", columns["mean"])) == min(values)
    assert columns["x"][columns.get("high", columns["mean"]).index(9999)] == first + spike * stride


def test_a_nan_is_marked_and_spoils_no_neighbour():
    envelope = Envelope(10)
    for x, value in [(1, 2.0), (2, math.nan), (3, 4.0), (15, math.inf)]:
        envelope.add(x, value)
    envelope.thin(2)
    columns = envelope.columns()
    assert (columns["mean"], columns["nonFinite"]) == ([3.0, None], [2, 15])


@pytest.mark.parametrize(
    "plan", [{"steps": 60, "kills": (47,)}, {"steps": 90_000, "kills": (50_500, 50_900)}]
)
def test_the_timeline_adds_up_to_the_ledger(plan):
    report = load_report(write_run("logs", world_size=2, straggler=1, stalls={20: 30}, phase="x", **plan))
    shares = series_of(report).shares
    slice_seconds = shares.width / 1e6
    drawn = {name: sum(layer) / 10_000 * slice_seconds for name, layer in shares.layers().items()}
    assert drawn == pytest.approx(report.to_dict()["seconds"], abs=0.03 * slice_seconds)


def test_replayed_steps_are_in_both_lines():
    series = series_of(load_report(write_run("logs", steps=300, checkpoints=3, kills=(170,))))
    assert series.step_time.lost.columns()["x"] == list(range(101, 171))
    assert series.step_time.kept.columns()["x"] == list(range(1, 301))
    assert series.loss.lost.columns()["x"] == [150, 170]


def test_the_heat_map_is_bounded_over_many_attempts_and_leaves_absent_ranks_blank():
    heat = HeatMap(3)
    for attempt in range(1000):
        part = HeatMap(3)
        part.add(r.RankSums(0, 1000, rows=[5, 5, 0], time=1000, lag=[0, 250 if attempt == 777 else 0, 0]))
        part.thin(1)
        heat.merge(part, attempt * 10**6, [])
    heat.thin(COLUMNS)
    data = heat.data([])
    cells = data["views"][0]["cells"]
    assert len(cells) <= COLUMNS
    [(slow, (start, end))] = [
        pair for pair in zip(cells, data["columns"], strict=True) if pair[0] != [0, 0, None]
    ]
    assert start <= 777 < end
    # A column is the mean over the attempts in it.
    assert slow == [0, pytest.approx(250 / math.ceil(end - start), abs=2), None]


def test_a_thousand_long_names_of_each_kind_still_make_a_small_page():
    names = [f"{index:04}{'<' * 196}" for index in range(1000)]
    records = [r.Start(1, "many", "a", 1.7e9), r.Begin(0)]
    for step, name in enumerate(names):
        records.append(r.Steps(step * 2000, step, [1000], phases=[r.Phase(0, f"custom/{name}", 0, 1000)]))
        values = dict.fromkeys([*names[:30], name], step / 7)
        records.append(r.Window(step + 1, 1, (step + 1) * 2000, 1000, values=values, timers={name: 5}))
    page = render_html(report_from_records("many", [records], []))
    assert len(page.encode()) < 3e6
    assert "100 of 1,000 timers are shown" in page
    assert "metrics have charts" in page
    assert "Further phases" in page
