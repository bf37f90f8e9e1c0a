"""A job that passes a limit tenfold gets one warning, and loses nothing that was within the limit."""

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import Keeping, quiet, report


class Uncopyable:
    """Fails the fit, since the guard is strict, if anything is done with it."""

    is_cuda = False

    def numel(self):
        raise AssertionError("a refused value was looked at")


def run(work, steps=200, **options):
    with Telemetry(**quiet(**options)) as telemetry:
        for step in range(steps):
            with telemetry.step(step):
                work(telemetry)
    figures = report()
    assert (figures["status"], figures["steps"]) == ("completed", steps)
    return figures


def test_ten_thousand_metric_names(caplog):
    values = {f"m{index}": 1.0 if index < 1000 else Uncopyable() for index in range(10_000)} | {"loss": 2.0}
    sink = Keeping()
    run(lambda telemetry: telemetry.record(values), sinks=[sink])
    assert [record.getMessage() for record in caplog.records] == [
        "telemetry: Over 1000 metric names were used; 'm1000' and later ones are left out."
    ]
    assert (sink.values("m999"), sink.values("m1000")) == ([1.0] * 4, [])
    assert sink.values("learning/loss") == [2.0] * 4


def test_new_metric_names_in_every_step(caplog):
    names, sink = iter(range(10**6)), Keeping()
    run(lambda telemetry: telemetry.record({f"m{next(names)}": 1.0 for _ in range(50)}), sinks=[sink])
    assert (len(caplog.records), sink.values("m999"), sink.values("m1000")) == (1, [1.0], [])


@pytest.mark.parametrize(("open_block", "count"), [("timers", 2560), ("phase", 1000)])
def test_too_many_names_of_blocks(clock, caplog, open_block, count):
    def work(telemetry):
        for index in range(count):
            with getattr(telemetry, open_block)(f"block {index}"):
                clock.sleep(0.001)

    assert run(work, steps=3)["wall_seconds"] == pytest.approx(0.003 * count)
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("batches", "samples"), [(4096, 2 * 4096 * 8), (40_960, None)])
def test_a_step_of_too_many_batches_has_no_count_rather_than_a_low_one(batches, samples):
    figures = run(lambda telemetry: list(telemetry.track([[0.0] * 8] * batches)), steps=2)
    assert figures["throughput"]["samples"] == samples
    assert any("batches" in note for note in figures["notes"]) == (samples is None)
