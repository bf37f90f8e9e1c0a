"""Time that is lost by a group of ranks, by one rank between its steps, or by nobody in the job."""

import pytest
from msgspec.structs import replace

from telemetry_callbacks._core import records as r
from telemetry_callbacks._core.text import name_ranks
from telemetry_callbacks._ledger.reduction.reduction import Reducer
from telemetry_callbacks._report.build import report_from_records
from tests.report.runs import worth
from tests.support.simulated_ranks import shares_of
from tests.support.step_series import records_of


def ranks_report(ranks, steps, costs, *more):
    """`costs(rank, step)` is its (data, work, other) in microseconds. A host has eight ranks."""
    records = [
        r.Start(r.FORMAT_VERSION, "run", "ab", 1.7e9, world_size=ranks),
        r.Begin(0, {"exchange": True}),
    ]
    records.append(r.Roster([f"node-{rank // 8}" for rank in range(ranks)]))
    reducer = Reducer(ranks)
    for shares in shares_of(ranks, steps, costs):
        records += [*shares[0].blocks, shares[0].window, *reducer.reduce(shares)]
    end = r.End("completed", r.Steps(shares[0].window.at, steps, [0], stride=0))
    return report_from_records("run", [[*records, *reducer.take_sums(), *more, end]], []).to_dict()


@pytest.mark.parametrize("steps", [range(60), range(0, 60, 3)], ids=["always", "at times"])
def test_a_heavy_pipeline_stage_is_one_finding(steps):
    report = ranks_report(
        64, 60, lambda rank, step: (0, 200_000 + 150_000 * (rank > 32 and step in steps), 0)
    )
    [finding] = [finding for finding in report["findings"] if finding["category"] == "straggler_wait"]
    assert finding["title"] == "31 of 64 ranks hold the others up" and "33-63" in finding["evidence"]
    assert "stage" in finding["advice"] and "leave" not in finding["advice"]
    assert finding["seconds"] == pytest.approx(0.15 * len(steps) * 33 / 64, rel=0.06)
    assert sum(each["seconds_lost"] for each in report["stragglers"]) == pytest.approx(
        0.15 * len(steps), abs=1e-3
    )
    assert sum(each["seconds"] or 0 for each in report["findings"]) <= 0.15 * len(steps) * 1.001


def test_the_ranks_of_one_host_are_no_group():
    report = ranks_report(64, 60, lambda rank, step: (0, 200_000 + 50_000 * (rank // 8 == 3), 0))
    [finding] = report["findings"]
    assert "node-3" in finding["evidence"] and "leave that host out" in finding["advice"]
    assert finding["seconds"] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize(("steps", "each"), [(60, 40_000), (300, 8_000)])
def test_a_callback_on_rank_zero_is_promised_once(ranks, steps, each):
    report = ranks_report(ranks, steps, lambda rank, step: (0, 30_000, 1_000 + each * (rank == 0)))
    [finding] = report["findings"]
    assert (finding["category"], finding["seconds"]) == ("other", pytest.approx(2.4, rel=0.03))
    assert "between steps" in finding["title"] and "rank 0" in finding["evidence"]
    assert "host" not in finding["advice"]


def test_ranks_are_listed_in_ranges():
    assert name_ranks({0, 2, 3, 7, 8, 9}) == "ranks 0, 2, 3, 7-9"
    assert name_ranks(set(range(0, 64, 2))).endswith("28, 30, ... (32 in all)")


def suspension(step, rank=0):
    return r.Event(0, step, "suspension", "The process was suspended.", rank, seconds=39.8)


@pytest.mark.parametrize(
    ("column", "category"), [("compute", "stall"), ("data", "data_loading"), ("other", "other")]
)
def test_a_suspension_is_called_one_wherever_it_falls(column, category):
    columns = {"compute": [0.1] * 200, "data": [0.0] * 200, "other": [0.0] * 200}
    columns[column][120] += 40
    records = records_of(**columns)
    fetches = {"train/blocked": r.Spread(50, 0, 0, round(max(columns["data"]) * 1e6))}
    records = [
        replace(record, inputs=fetches) if isinstance(record, r.Window) else record for record in records
    ]
    report = report_from_records("run", [[*records[:-1], suspension(119), records[-1]]], []).to_dict()
    [finding] = report["findings"]
    assert worth(report) == {category: pytest.approx(40, rel=0.01)}
    assert finding["title"] == "The process was suspended" and "garbage" not in finding["advice"]


@pytest.mark.parametrize("rank", [0, 1])
def test_one_suspended_rank_is_not_blamed_on_its_host(rank):
    costs = lambda each, step: (0, 100_000 + 40_000_000 * (each == rank and step == 30), 0)  # noqa: E731
    [finding] = ranks_report(2, 60, costs, suspension(30, rank))["findings"]
    assert finding["seconds"] == pytest.approx(40) and "suspended" in finding["evidence"]
    assert "leave" not in finding["advice"]
