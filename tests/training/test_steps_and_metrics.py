import dataclasses
import math

import numpy as np
import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core import metrics
from tests.support.accounting import Keeping, exactly, journals, quiet, records, report, spent
from tests.support.loops import Crash, batches, train


def run(clock, numbers, loader=None, **options):
    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink], **options)) as telemetry:
        for number, _ in zip(numbers, telemetry.track(loader or batches(clock, len(numbers))), strict=False):
            with telemetry.step(number):
                clock.sleep(1)
                telemetry.record({"loss": number})
    return sink


def test_uneven_batches_add_up(clock):
    sink = run(clock, range(3), [np.zeros((size, 8)) for size in (1, 2, 1)], log_every_n_steps=1)
    assert sink.series("perf/total_samples") == [(1, 1), (2, 3), (3, 4)]


def test_the_last_window_is_reported_too(clock):
    sink = run(clock, range(7), log_every_n_steps=5)
    assert sink.series("learning/loss") == sink.series("loss") == [(5, 2), (7, 5.5)]
    assert [step for step, _ in sink.series("goodput/goodput")] == [5, 7]


def test_a_repeated_number_is_accumulation(clock):
    sink = run(clock, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2], log_every_n_steps=1)
    assert sink.series("perf/total_samples") == [(1, 16), (2, 32), (3, 40)]
    assert sink.values("perf/step_time_seconds") == [4, 4, 2]
    assert report()["steps"] == 3
    assert spent() == exactly(productive=10)


@pytest.mark.parametrize(
    ("numbers", "steps"),
    [([0, 2, 4, 6], 7), ([0, 1, 2, 2, 3, 3, 4], 5), ([0, 1, 2, 10, 11], 12), ([5, 6, 7, 0, 1], 10)],
)
def test_odd_numbering_keeps_the_count_and_the_time(clock, numbers, steps):
    run(clock, numbers)
    assert report()["steps"] == steps
    assert report()["wall_seconds"] == len(numbers)
    assert report()["throughput"]["samples"] == 4 * len(numbers)


def test_a_step_that_raises_is_not_finished(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in (0, 1, 2, 2, 3):
            try:
                with telemetry.step(step):
                    clock.sleep(1)
                    if clock.ns == 10**12 + 3 * 10**9:
                        raise Crash
            except Crash:
                pass
    assert report()["steps"] == 4


@dataclasses.dataclass
class Batch:
    name: None
    inputs: np.ndarray


@pytest.mark.parametrize(
    "batch",
    [
        np.zeros((3, 2)),
        (np.zeros(3), np.zeros(3)),
        {"epoch": np.array(1), "x": [np.zeros((3, 5))]},
        Batch(None, np.zeros(3)),
        ["a", "b", "c"],
    ],
)
def test_samples_are_inferred(clock, batch):
    assert run(clock, range(2), [batch, batch]).values("perf/samples_per_sec") == [3]


def test_an_opaque_batch_gives_no_rate_and_says_why(clock):
    assert run(clock, range(2), [object(), object()]).values("perf/samples_per_sec") == []
    assert report()["throughput"]["samples_per_second"] is None
    assert any("samples_per_batch" in note for note in report()["notes"])


def test_rates_and_mfu_from_the_first_window_of_a_resume(clock):
    sink = Keeping()
    amounts = {"tokens_per_batch": lambda batch: 100 * len(batch), "flops_per_batch": 1e12}
    train(
        clock, [9] + [0.4] * 19, start=1000, fetch=0.1, sinks=[sink], log_every_n_steps=10,
        data_parallel_size=2, peak_flops_per_second=8e12, **amounts,
    )  # fmt: skip
    assert sink.runs[0].start_step == 1000
    assert sink.series("perf/tokens_per_sec") == [(1010, 1600), (1020, 1600)]
    assert sink.values("perf/mfu") == [0.5, 0.5]
    rates = report()["throughput"]
    assert (rates["tokens_per_second"], rates["mfu"]) == (1600, 0.5)
    assert rates["end_to_end_tokens_per_second"] == pytest.approx(20 * 800 / 18.6)


def test_mfu_needs_a_peak_and_warns_of_an_impossible_one(clock, caplog):
    train(clock, [1] * 3, flops_per_batch=1e12)
    assert report()["throughput"]["mfu"] is None
    assert any("peak_flops_per_second" in note for note in report()["notes"])
    train(clock, [1] * 3, flops_per_batch=1e12, peak_flops_per_second=5e11)
    assert any("200%" in note for note in report()["notes"])
    assert caplog.text.count("MFU is 200%") == 1


def test_a_diverged_loss_is_an_event_and_reads_back(clock):
    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink], log_every_n_steps=2)) as telemetry:
        for step, loss in enumerate([1, 2, 3, math.inf, math.nan, math.nan]):
            with telemetry.step(step):
                clock.sleep(1)
                telemetry.record({"loss": loss})
    assert [(event["name"], event["step"]) for event in report()["events"]] == [("non_finite_loss", 4)]
    assert sink.series("name") == [(4, "non_finite_loss")]
    stored = [record.values["loss"] for record in records(journals()[0]) if getattr(record, "values", None)]
    assert stored[:2] == [1.5, math.inf]
    assert math.isnan(stored[2])


def test_good_values_arrive_among_odd_ones(clock, caplog):
    torch = pytest.importorskip("torch")

    sink = Keeping()
    running = torch.zeros(())
    with Telemetry(**quiet(sinks=[sink])) as telemetry:
        for step in range(2):
            with telemetry.step(step):
                clock.sleep(1)
            running += 1
            weight = torch.ones(1, requires_grad=True)
            odd = {"words": "x" * 300_000, "vector": torch.ones(3), 7: 1.0, "k" * 300_000: 1.0}
            telemetry.record({"numpy": np.float32(1.5), "graph": weight * 2, "running": running, **odd})
    assert [sink.values(key) for key in ("numpy", "graph", "running", "words")] == [[1.5], [2], [1.5], []]
    assert caplog.text.count("not scalars") == 1


def test_a_name_per_step_warns_and_is_bounded(clock, caplog):
    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink])) as telemetry:
        for step in range(1500):
            with telemetry.step(step), telemetry.timers(f"timer {step}"), telemetry.phase(f"phase {step}"):
                clock.sleep(0.001)
                telemetry.record({f"metric {step}": 1})
    keys = {key for record in sink.records for key in record.values}
    assert len([key for key in keys if key.startswith("metric")]) == 1000
    assert len(report()["seconds"]) < 110
    assert len(report()["timers"]) < 270
    assert len(caplog.records) == 3


def test_builtin_timers_can_be_read_like_any_other(clock):
    with Telemetry(**quiet(log_every_n_steps=2)) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, 5, 0.5))):
            with telemetry.step(step), telemetry.timers("forward"):
                clock.sleep(1)
        assert telemetry.timers("train/data").elapsed() == 2.5
        assert telemetry.timers("forward").elapsed() == 5
    timers = report()["timers"]
    assert timers["forward"] == {"min_seconds": 5, "max_seconds": 5, "min_rank": 0, "max_rank": 0, "ranks": 1}
    assert timers["train/step"]["max_seconds"] == 5


def test_every_key_is_in_the_vocabulary(clock):
    sink = run(
        clock,
        range(4),
        tokens_per_batch=1,
        flops_per_batch=1,
        peak_flops_per_second=9,
        system_interval_seconds=1,
    )
    numeric = [record for record in sink.records if record.kind not in ("summary", "event")]
    assert {record.kind for record in numeric} == {"metrics", "goodput", "system"}
    unknown = {key for record in numeric for key in record.values if metrics.describe(key) is None}
    assert unknown == {"loss"}
    assert all(type(value) is float for record in numeric for value in record.values.values())


def test_goodput_is_sent_while_one_step_lasts(clock):
    from tests.support.sinks import wait_until

    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink], upload_interval_seconds=0.05)) as telemetry, telemetry.step(0):
        clock.sleep(60)
        wait_until(lambda: len(sink.values("goodput/goodput")) >= 3)
    assert sink.values("goodput/goodput")[-1] == 100


def test_batches_that_no_step_takes_are_no_samples(clock):
    sink = Keeping()
    with Telemetry(**quiet(sinks=[sink])) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, 100))):
            if step == 93:
                break
            if step >= 90:
                with telemetry.step(step):
                    clock.sleep(1)
        with telemetry.phase("validation"):
            list(telemetry.track(batches(clock, 7)))
        next(iter(telemetry.track(batches(clock, 7))))
        with telemetry.step(93):
            clock.sleep(1)
    assert sink.series("perf/total_samples") == [(94, 16)]


def test_a_nan_recorded_after_its_step_is_an_event(clock):
    with Telemetry(**quiet()) as telemetry:
        for step in range(6):
            with telemetry.step(step):
                clock.sleep(1)
            telemetry.record({"loss": math.nan if step >= 3 else 1.0})
    assert [(event["name"], event["step"]) for event in report()["events"]] == [("non_finite_loss", 4)]
