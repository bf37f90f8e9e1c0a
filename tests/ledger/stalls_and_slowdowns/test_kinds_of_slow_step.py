"""Warm-up, a stall, heavy steps that recur, a spell, a shift, a rise and larger batches are told apart."""

import random

import pytest

from benchmarks.slowdowns import accused, planted
from telemetry_callbacks._core import records as r
from telemetry_callbacks._core import row_math
from telemetry_callbacks._ledger.ledger import Ledger
from telemetry_callbacks._ledger.state import dump_state
from telemetry_callbacks._report.build import narrowed, report_from_records
from tests.report.runs import job, worth
from tests.support.repeats import repeats
from tests.support.step_series import findings_of, healthy, records_of, report_of


def noisy(count, time, seed=0, noise=0.02):
    dice = random.Random(seed)
    return [time(step) * dice.lognormvariate(0, noise) for step in range(count)]


def steps_of(finding):
    return finding["start_step"], finding["end_step"]


@pytest.mark.parametrize(
    ("count", "usual", "heavy", "every"),
    [
        (1000, 0.255, 1.3, 10),
        (1003, 0.255, 2, 10),
        (600, 0.02, 0.3, 20),
        (300, 0.2, 1.5, 2),
        (6000, 0.2, 60, 1000),
    ],
)
def test_heavy_steps_at_a_fixed_interval_are_productive(count, usual, heavy, every):
    times = noisy(count, lambda step: heavy if (step + 1) % every == 0 else usual)
    report = report_of(times)
    assert worth(report) == {"periodic_steps": pytest.approx(count // every * (heavy - usual), rel=0.03)}
    assert f"every {every:,} steps" in report["findings"][0]["title"]
    assert "stall" not in report["seconds"] and report["goodput"] > 0.99
    assert report["throughput"]["samples_per_second"] == pytest.approx(8 * count / sum(times), rel=0.01)


@pytest.mark.parametrize(
    "extra",
    [
        lambda step: 1.5 * (step % 10 == 9) + 8 * (step % 100 == 49),
        lambda step: 1.5 * (step % 47 % 10 == 9),  # counted from the start of each epoch
    ],
)
def test_rhythms_that_meet_or_start_again(extra):
    report = report_of(noisy(2000, lambda step: 0.2 + extra(step)))
    assert worth(report) == {"periodic_steps": pytest.approx(sum(map(extra, range(2000))), rel=0.03)}


@pytest.mark.parametrize("stalled", [503, 509])
def test_a_stall_among_heavy_steps_is_still_one(stalled):
    report = report_of(noisy(1000, lambda step: 0.25 + 1.2 * (step % 10 == 9) + 30 * (step == stalled)))
    assert worth(report) == pytest.approx({"periodic_steps": 120, "stall": 30}, rel=0.08)


@pytest.mark.parametrize(
    "stalls", [range(200, 215), range(12, 19), [100, 200, 300], random.Random(0).sample(range(10, 3000), 90)]
)
def test_stalls_with_no_rhythm_stay_stalls(stalls):
    report = report_of(noisy(3000, lambda step: 0.02 + 3 * (step in stalls)))
    assert worth(report) == {"stall": pytest.approx(3 * len(stalls), rel=0.03)}


@pytest.mark.parametrize(
    ("ratio", "start", "end"),
    [(1.06, 500, 1000), (1.2, 503, 1000), (1.2, 203, 303), (2, 407, 457), (1.5, 203, 223), (8, 803, 1000)],
)
def test_a_slowdown_has_its_steps_and_its_excess(ratio, start, end):
    report = report_of(noisy(1000, lambda step: 0.3 * (ratio if start <= step < end else 1)))
    assert worth(report) == {"slowdown": pytest.approx(0.3 * (ratio - 1) * (end - start), rel=0.1)}
    assert steps_of(report["findings"][0]) == pytest.approx((start, end), abs=3)
    assert "stall" not in report["seconds"]


@pytest.mark.parametrize(
    "time",
    [
        lambda step: 0.3 * (1.03 if step >= 500 else 1),
        lambda step: 0.3 * (1.2 if 200 <= step < 260 else 1),
        lambda step: 0.3 * (2 if 200 <= step < 212 else 1),
        lambda step: 0.002 * (1.5 if step >= 500 else 1),  # half a second in all
        lambda step: 0.3 * (6 if step < 300 else 1),
        lambda step: 0.3 * (1 + 0.08 * step / 1000),
    ],
)
def test_what_is_too_slight_too_short_or_a_speed_up(time):
    report = report_of(noisy(1000, time))
    assert (report["findings"], report["events"]) == ([], []) and report["goodput"] > 0.99


def test_two_spells_are_two_findings():
    report = report_of(noisy(1000, lambda step: 0.2 if 200 <= step < 250 or 600 <= step < 680 else 0.1))
    assert [steps_of(finding) for finding in report["findings"]] == [(600, 680), (200, 250)]


@pytest.mark.parametrize(("count", "rise"), [(2000, 0.222), (200, 0.222), (20_000, 0.18), (600, 9), (60, 2)])
def test_a_steady_rise(count, rise):
    report = report_of(noisy(count, lambda step: 0.3 * (1 + rise * step / count)))
    assert worth(report) == {"step_time_creep": pytest.approx(0.3 * rise * count / 2, rel=0.2)}
    assert steps_of(report["findings"][0]) == pytest.approx((0, count), abs=count / 20)


def test_a_spell_on_top_of_a_rise_is_promised_once():
    times = noisy(2000, lambda step: 0.3 * (1 + step / 8000) + 0.4 * (900 <= step < 960))
    assert worth(report_of(times)) == pytest.approx({"step_time_creep": 75, "slowdown": 24}, rel=0.12)


COSTS = [
    lambda size: size / 4000,
    lambda size: 0.1 + size / 8000,
    lambda size: size / 8000 + (size / 6000) ** 2,
]


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("order", ["shortest first", "longest first", "doubled", "rarely huge"])
@pytest.mark.parametrize("count", [40, 600])
def test_larger_batches_are_no_fault(cost, order, count):
    dice = random.Random(count)
    sizes = sorted(
        (round(dice.lognormvariate(7, 0.8)) for _ in range(count)), reverse=order == "longest first"
    )
    if order == "doubled":
        sizes = [1000 if step < count / 2 else 2000 for step in range(count)]
    elif order == "rarely huge":
        sizes = [12_000 if step % 100 in (33, 71) else 1000 for step in range(count)]
    report = report_of(noisy(count, lambda step: cost(sizes[step])), sizes=sizes)
    assert (report["findings"], report["events"]) == ([], []) and report["goodput"] > 0.995


def test_with_lengths_that_vary_steps_are_judged_per_token():
    dice = random.Random(0)
    sizes = [dice.randint(200, 2000) for _ in range(600)]
    extra = {0: 5, 150: 20}
    times = noisy(600, lambda step: sizes[step] / 4000 * (1.1 if step >= 300 else 1) + extra.get(step, 0))
    report = report_of(times, sizes=sizes)
    assert worth(report) == pytest.approx({"stall": 20, "slowdown": sum(sizes[300:]) / 40_000}, rel=0.1)
    assert steps_of(findings_of(report, "slowdown")[0]) == pytest.approx((300, 600), abs=3)
    assert report["seconds"]["compilation"] == pytest.approx(5, rel=0.1)


def test_sizes_that_are_known_late_or_only_now_and_then():
    sizes = [0 if step < 130 or step % 7 == 0 else 4096 for step in range(600)]
    report = report_of(noisy(600, lambda step: 0.3 * (1.2 if step >= 300 else 1)), sizes=sizes)
    assert worth(report) == {"slowdown": pytest.approx(18, rel=0.05)}


def test_slow_input_keeps_its_seconds_and_the_slowdown_tells_when():
    report = report_of(noisy(1000, lambda step: 0.1), data=[0.05 * (step >= 500) for step in range(1000)])
    assert worth(report) == {"data_loading": pytest.approx(25), "slowdown": None}
    assert steps_of(report["findings"][1]) == (500, 1000) and "outside" in report["findings"][1]["evidence"]


def test_steps_that_a_restart_threw_away_are_not_promised_twice():
    first = records_of([0.1] * 300 + [0.2] * 300, status="failed")
    second = records_of([0.1] * 200, start=400, origin=1.7e9 + 90)
    found = worth(report_from_records("run", [first, second], []).to_dict())
    assert (found["slowdown"], found["lost_progress"]) == pytest.approx((10, 40))


@pytest.mark.parametrize("seed", range(6))
def test_intervals_agree_with_the_totals(seed):
    dice = random.Random(seed)
    every, spell, stalls = dice.choice([7, 50]), dice.randrange(100, 700), dice.sample(range(900), 6)
    times = noisy(
        903, lambda i: (2.5 if spell <= i < spell + 70 else 0.2) + 2 * (i % every == 0) + 30 * (i in stalls)
    )
    report = report_from_records("run", [records_of(times)], [])
    parts = [narrowed(report, *ends, None).to_dict() for ends in ((None, 1.7e9 + 99), (1.7e9 + 99, None))]
    whole = report.to_dict()["seconds"]
    assert {name: sum(part["seconds"].get(name, 0) for part in parts) for name in whole} == pytest.approx(
        whole
    )
    assert whole["stall"] + whole.get("compilation", 0) == pytest.approx(180, rel=0.1)


def test_the_state_stays_small_and_no_stall_is_forgotten():
    dice, ledger, sizes, stalls = random.Random(0), Ledger(), [], 0
    for first in range(0, 120_000, 500):
        stalled = [first > 0 and dice.random() < 0.08 for _ in range(500)]
        stalls += sum(stalled)
        ledger.add(r.Steps(0, first, [100_000 + dice.randrange(99) + 3_000_000 * each for each in stalled]))
        sizes.append(len(dump_state(ledger)))
    assert max(sizes) < 300_000 and max(sizes[120:]) < 1.1 * max(sizes[:120])
    rules = ledger.rules(*ledger.typical(), None, True)
    assert ledger.totals(rules)["stall"] == pytest.approx(3_000_000 * stalls, rel=0.01)


def test_a_copy_goes_on_by_itself():
    blocks = [
        record for record in records_of(healthy(3).slower(2, 300).compute) if isinstance(record, r.Steps)
    ]
    ledger = Ledger()
    for block in blocks[:5]:
        ledger.add(block)
    before, twin = dump_state(ledger), ledger.copy()
    for block in blocks[5:]:
        twin.add(block)
    assert dump_state(ledger) == before and twin.model.slowdowns()


def test_realistic_noise():
    runs = repeats(20, 100)
    assert sum(error <= 25 for error, _, _ in planted(range(runs), 1.06)) >= 0.95 * runs
    assert len(accused(range(runs))) <= 0.01 * runs


def odd_rows(dice):
    """Any that a journal may hold: of no length or days long, with shapes that change and steps that jump."""
    at = step = 0
    for _ in range(dice.randint(1, 25)):
        count, scale = dice.choice([1, 7, 30, 130]), dice.choice([0, 1, 10**4, 10**5, 10**6, 10**7, 10**11])
        spread, most = dice.choice([0, 0.02, 1]), dice.choice([1, 1000, 2**52])
        block = r.Steps(at, step, [round(scale * dice.lognormvariate(0, spread)) for _ in range(count)])
        block.stride, block.batches = dice.choice([1, 1, 1, 8]), dice.choice([1, 1, 4])
        block.sizes = dice.choice([[], [], [most], [dice.randint(0, most) for _ in range(count)]])
        block.data = dice.choice([[], [dice.choice([0, 10**6])] * count])
        yield block
        at, step = at + row_math.length(block), row_math.end_step(block) + dice.choice([0] * 9 + [-40, 1000])


def test_any_rows_give_a_report_that_adds_up():
    for seed in range(repeats(75, 300)):
        blocks = list(odd_rows(random.Random(seed)))
        report = report_from_records("run", [[*records_of([])[:2], *blocks]], []).to_dict()
        assert sum(report["seconds"].values()) == pytest.approx(sum(map(row_math.length, blocks)) / 1e6), seed
        assert min(report["seconds"].values()) >= 0, seed
        assert sum(each["seconds"] or 0 for each in report["findings"]) <= report["wall_seconds"] * 1.001, (
            seed
        )


@pytest.mark.parametrize("ends", [(300, 370), (120, 420), (120, 240, 360, 480)])
def test_a_rhythm_holds_across_restarts_however_few_of_its_steps_an_attempt_has(clock, ends):
    def seconds(step):
        return 3 if step % 50 == 49 else 8 if step == 333 else 0.1

    for start, end in zip((0, *ends), ends, strict=False):
        figures = job(clock, steps=end, start=start, step=seconds, crashes=end != ends[-1])
    assert figures["seconds"]["stall"] == pytest.approx(7.9)
    assert worth(figures)["periodic_steps"] == pytest.approx(2.9 * (ends[-1] // 50))
