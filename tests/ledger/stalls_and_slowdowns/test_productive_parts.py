"""Hand-written RL loops on the scripted clock: `phase(name, productive=True)`."""

import json
import random
import time
from itertools import pairwise

import pytest
from pytest import approx

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli import main
from telemetry_callbacks._core import row_math
from telemetry_callbacks._core.records import Column, Steps
from telemetry_callbacks._ledger.ledger import Ledger
from telemetry_callbacks._ledger.state import dump_state, load_state
from telemetry_callbacks._report.model import render_html
from tests.support.accounting import Keeping, exactly, quiet, report, spent
from tests.support.loops import Crash, new_process
from tests.support.step_series import findings_of


def rl(
    clock, steps, every=8, rollout=2.0, reward=1.0, update=0.1, lengths=None, start=0, inside=False, **options
):
    """Each cost is a number or a function of the step. The rollout precedes its step, or lies `inside` it."""

    def sleep(cost, step):
        clock.sleep(cost(step) if callable(cost) else cost)

    def collect(step):
        if step % every == 0 or step == start:
            with telemetry.phase("rollout", productive=True):
                sleep(rollout, step)
            if lengths:
                telemetry.record_completions(lengths(step))
            with telemetry.phase("reward/judge", productive=True):
                sleep(reward, step)

    with Telemetry(**quiet(samples_per_batch=8, **options)) as telemetry:
        for step in range(start, steps):
            inside or collect(step)
            with telemetry.step(step):
                inside and collect(step)
                sleep(update, step)
    return report(options.get("run_name", "run"))


def about_pace(figures):
    return [f for f in figures["findings"] if f["category"] != "dominant_part"]


def noisy(cost, seed=0, spread=0.05):
    dice = random.Random(seed)
    return lambda step: cost(step) * dice.lognormvariate(0, spread)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("steps", "every"), [(16, 8), (64, 8), (30, 1), (300, 100), (24, 2), (3, 3)])
def test_uneven_steps_are_all_productive(clock, steps, every, inside):
    figures = rl(clock, steps, every, inside=inside)
    cycles = steps // every
    assert spent() == exactly(productive=3 * cycles + 0.1 * steps)
    timers = {name: timer["max_seconds"] for name, timer in figures["timers"].items()}
    assert timers == approx(
        {
            "train/step": 3 * cycles + 0.1 * steps,
            "train/rollout": 2 * cycles,
            "train/reward": cycles,
            "train/reward/judge": cycles,
        }
    )
    assert (about_pace(figures), figures["events"]) == ([], [])
    assert figures["throughput"]["samples_per_second"] == approx(8 * every / (3 + 0.1 * every))
    assert figures["step_time"]["mean_seconds"] == approx(3 / every + 0.1, rel=0.1)


@pytest.mark.parametrize("steps", [17, 20, 23, 41])
@pytest.mark.parametrize("window", [3, 10, 50])
def test_rates_cover_whole_cycles_wherever_a_window_or_the_run_ends(clock, steps, window):
    sink = Keeping()
    figures = rl(clock, steps, sinks=[sink], log_every_n_steps=window, total_steps=steps + 80)
    rate = 64 / 3.8
    assert figures["throughput"]["samples_per_second"] == approx(rate)
    assert figures["progress"]["remaining_seconds"] == approx(38)
    series = sink.series("perf/samples_per_sec")
    assert all(value == approx(rate) for step, value in series if step > 8)
    assert all(value < 2 * rate for _, value in series)


def test_one_long_productive_phase_does_not_weigh_on_later_windows(clock):
    sink = Keeping()
    with Telemetry(**quiet(samples_per_batch=1, sinks=[sink], log_every_n_steps=10)) as telemetry:
        with telemetry.phase("fill the buffer", productive=True):
            clock.sleep(100)
        for step in range(30):
            with telemetry.step(step):
                clock.sleep(0.1)
    assert sink.values("perf/samples_per_sec") == approx([10 / 101, 10, 10])


@pytest.mark.parametrize(("steps", "every"), [(160, 8), (40, 1), (4000, 4)])
@pytest.mark.parametrize("part", ["rollout", "reward"])
def test_a_slowdown_is_named_as_that_parts(clock, part, steps, every):
    cost = noisy(lambda step: 2.0 if step < steps / 2 else 3.0)
    figures = rl(clock, steps, every, lengths=lambda step: [50, 100], **{part: cost})
    [finding] = about_pace(figures)
    assert finding["category"] == "slowdown" and f"`train/{part}`" in finding["evidence"]
    assert "longer" in finding["title"] and "Completions" not in finding["title"]
    assert finding["start_step"] == approx(steps / 2, abs=steps / 50)
    assert finding["seconds"] == approx(steps / every / 2, rel=0.15)
    assert [cause["name"] for cause in finding["causes"]] == ["judge"] * (part == "reward")
    assert [f"`{part}`" in event["message"] for event in figures["events"]] == [True]
    assert sum(f["seconds"] for f in figures["findings"]) <= figures["seconds"]["productive"]


def test_a_slowdown_shows_through_lengths_that_vary_much_more(clock):
    dice = random.Random(0)
    longest = [round(dice.lognormvariate(6, 0.5)) for _ in range(240)]
    rollout = noisy(lambda step: (0.5 + longest[step] / 100) * (1.25 if step >= 120 else 1), spread=0.02)
    [finding] = about_pace(rl(clock, 240, 4, rollout, lengths=lambda step: [40, longest[step]]))
    assert finding["start_step"] == approx(120, abs=4) and "length does not explain" in finding["evidence"]


def test_a_slowdown_that_ends_and_one_that_is_tenfold(clock):
    figures = rl(clock, 400, reward=noisy(lambda step: 10.0 if 160 <= step < 240 else 1.0))
    [finding] = about_pace(figures)
    assert (finding["start_step"], finding["end_step"]) == (160, 240)
    assert finding["seconds"] == approx(90, rel=0.1) and "stall" not in figures["seconds"]


def test_a_slowdown_of_the_update_is_found_behind_larger_rollouts(clock):
    figures = rl(
        clock, 400, rollout=noisy(lambda step: 20, spread=0.3), update=lambda s: 0.5 + 0.5 * (s >= 200)
    )
    [finding] = about_pace(figures)
    assert (finding["start_step"], finding["seconds"]) == (200, approx(100, rel=0.05))
    assert "beside its rollouts" in finding["evidence"]


@pytest.mark.parametrize("length", [lambda step: 100 + 100 * (step >= 120), lambda step: 100 + step])
def test_longer_completions_are_named_as_the_reason(clock, length):
    figures = rl(
        clock,
        240,
        rollout=noisy(lambda step: 0.2 + length(step) / 50),
        reward=noisy(lambda step: length(step) / 100, seed=1),
        lengths=lambda step: [length(step) // 2, length(step)],
    )
    [finding] = about_pace(figures)
    assert finding["title"].startswith("Completions grew longer") and "`train/reward`" in finding["evidence"]
    assert ["completions grew longer" in event["message"] for event in figures["events"]] == [True]
    if length(0) == length(100):
        assert finding["start_step"] == 120 and "since step 120," in figures["events"][0]["message"]


@pytest.mark.parametrize("seed", range(8))
def test_noisy_rollouts_are_no_slowdown(clock, seed):
    spread = [0.03, 0.1, 0.3, 0.5][seed % 4]
    figures = rl(clock, 240, [1, 4][seed // 4], rollout=noisy(lambda step: 3.0, seed, spread))
    assert (about_pace(figures), figures["events"]) == ([], [])


def test_stalls_and_warm_up_are_still_found_in_either_part(clock):
    rl(clock, 96, reward=lambda step: 1 + 60 * (step == 48), update=lambda s: 0.1 + {0: 4, 64: 9}.get(s, 0))
    assert spent() == exactly(productive=36 + 9.6, stall=69, compilation=4)
    assert report(last_seconds=100)["seconds"]["stall"] == approx(69)


def test_one_rollout_of_far_longer_completions_is_no_stall(clock):
    rl(clock, 96, rollout=lambda s: 20 if s == 48 else 2, lengths=lambda s: [10, 1000 if s == 48 else 100])
    assert "stall" not in spent()


def test_a_reward_that_hangs_until_the_job_dies_is_a_stall(clock):
    def reward(step):
        clock.sleep(600 if step == 48 else 1)
        if step == 48:
            raise Crash
        return 0

    with pytest.raises(Crash):
        rl(clock, 96, reward=reward)
    assert spent() == exactly(productive=18 + 4.8, stall=599, lost_progress=3)


def test_lost_rollouts_are_lost_progress(clock):
    def update(step):
        if step == 44:
            raise Crash
        return 0.1

    with pytest.raises(Crash):
        rl(clock, 64, update=update)
    new_process(clock)
    figures = rl(clock, 64, start=28)
    assert spent() == exactly(productive=9 * 3 + 6.4, lost_progress=2 * 3 + 1.6)
    assert figures["step_parts"]["parts"][0]["steps"] == 11


def test_generation_and_the_dominant_part_reach_the_summary_the_sinks_and_the_page(clock):
    sink = Keeping()
    lengths = lambda step: [100, 100, 200, 400]  # noqa: E731
    figures = rl(clock, 32, rollout=4, lengths=lengths, sinks=[sink], log_every_n_steps=16)
    assert figures["step_parts"]["generation"] == {
        "tokens_per_second": approx(200),
        "mean_length": 200,
        "longest_length": 400,
        "wait_for_longest_seconds": approx(8),
        "wait_for_longest_share": approx(0.5),
    }
    assert sink.values("rollout/tokens_per_sec") == approx([200, 200])
    assert sink.values("timers/train/rollout/max_seconds") == approx([8, 8])
    [finding] = figures["findings"]
    assert (finding["title"], finding["seconds"]) == ("Generation takes 69% of the steps' time", approx(16))
    assert "a lower limit" in finding["advice"]
    loaded = load_report("telemetry/run")
    assert "rollout 16.0 s (69%), reward 4.0 s (17%: judge 4.0 s)" in str(loaded)
    assert "200 tokens/s" in str(loaded)
    page = render_html(loaded)
    assert '<section id="parts">' in page and '"part-0"' in page


def test_a_dominant_reward_names_its_function(clock):
    [finding] = findings_of(rl(clock, 16, reward=7), "dominant_part")
    assert [(cause["name"], cause["seconds"]) for cause in finding["causes"]] == [("judge", approx(14))]


def test_a_quick_reward_beside_a_slow_one_is_no_cause(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in range(16):
            with telemetry.step(step):
                for name, seconds in (("judge", 7), ("length", 0.1)):
                    with telemetry.phase(f"reward/{name}", productive=True):
                        clock.sleep(seconds)
                clock.sleep(0.1)
    [finding] = findings_of(report(), "dominant_part")
    assert [cause["name"] for cause in finding["causes"]] == ["judge"]


def test_a_policys_loss_has_no_spikes_but_can_diverge():
    with Telemetry(**quiet(log_every_n_steps=5)) as telemetry:
        for step, loss in enumerate([0.0] * 60 + [0.3, -0.2, float("nan")]):
            with telemetry.step(step), telemetry.phase("rollout", productive=True):
                telemetry.record({"loss": loss})
    assert [event["name"] for event in report()["events"]] == ["non_finite_loss"]


def test_a_rollout_that_outlasts_the_timeout_is_no_hang():
    hangs = []
    with Telemetry(**quiet(hang_timeout_seconds=0.6, on_hang=hangs.append)) as telemetry:
        for step in range(2):
            with telemetry.step(step), telemetry.phase("rollout", productive=True):
                time.sleep(2 * step)
    assert hangs == [] and "hang" not in [event["name"] for event in report()["events"]]


@pytest.mark.parametrize("lengths", [[], [-1, 5], [2**60], [float("nan")], None, [[1, 2]], ["many"], [0, 0]])
def test_lengths_that_are_none_cost_no_other_figure(clock, lengths):
    figures = rl(clock, 16, lengths=lambda step: lengths)
    assert spent() == exactly(productive=7.6) and figures["skipped_lines"] == 0
    assert (figures["step_parts"]["generation"] is None) == (lengths != [0, 0])


def test_parts_nest_among_other_phases(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in range(4):
            with telemetry.phase("rollout", productive=True):
                clock.sleep(1)
                with telemetry.phase("weight_sync", productive=True):
                    clock.sleep(0.5)
                with telemetry.phase("upload"):
                    clock.sleep(0.25)
            with telemetry.phase("step", productive=True), telemetry.step(step):
                clock.sleep(0.1)
            with telemetry.phase("evaluation"), telemetry.phase("rollout", productive=True):
                clock.sleep(2)
                telemetry.record_completions([5])
    assert spent() == exactly(productive=6.4, custom_upload=1, evaluation=8)
    section = report()["step_parts"]
    assert {part["name"]: part["seconds"] for part in section["parts"]} == approx(
        {"rollout": 4, "weight_sync": 2, "your_step": 0.4}
    )
    assert section["generation"] is None


@pytest.mark.parametrize("seed", range(6))
def test_neither_blocks_nor_storing_change_the_fold(seed):
    dice, count = random.Random(seed), 900
    every = dice.choice([1, 3, 8])
    slower = [(1 + (row > 500)) * (30 if row == 240 else 1) for row in range(count)]
    rollouts = [(row % every == 0) * dice.randint(900_000, 1_100_000) * slower[row] for row in range(count)]
    tallies = [Column(name, [bool(t) * 8 for t in rollouts]) for name in ("completions", "completion_tokens")]
    rows = Steps(
        0, 0, [time + 50_000 for time in rollouts], parts=[Column("rollout", rollouts)], tallies=tallies
    )
    cuts = [0, *sorted(dice.sample(range(1, count), 60)), count]
    blocks = [row_math.cut(rows, first, last) for first, last in pairwise(cuts)]
    assert row_math.join(blocks) == rows
    whole, pieces = Ledger(), Ledger()
    whole.add(rows)
    for block in blocks:
        pieces.add(block)
        pieces = load_state(dump_state(pieces), Ledger)
    assert pieces.parts == whole.parts and whole.parts.stalls.keys() == {240}
    rules = whole.rules(*whole.typical(), None, True)
    assert pieces.totals(rules) == whole.totals(rules) == +rules.totals(rows)


@pytest.mark.parametrize(
    ("steps", "reward", "verdict"), [(64, 2.4, "slower"), (42, 1, "same"), (90, 1, "same")]
)
def test_compare_does_not_take_uneven_steps_for_noise(clock, capsys, steps, reward, verdict):
    rl(clock, 64, rollout=noisy(lambda step: 2, spread=0.02), run_name="a", log_every_n_steps=5)
    rl(clock, steps, rollout=noisy(lambda step: 2, 1, 0.02), reward=reward, run_name="b", log_every_n_steps=5)
    main(["compare", "telemetry/a", "telemetry/b", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["verdict"], result["noise_percent"] < 8) == (verdict, True)
    assert result["change_percent"] == approx(100 * (reward - 1) / 3.8, abs=2)
