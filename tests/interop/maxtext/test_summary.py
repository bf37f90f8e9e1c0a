import pytest

from tests.interop.maxtext.samples import SECONDS, row, write


def run_of(seconds):
    return write("m.txt", [row(step, value) for step, value in enumerate(seconds)])


def test_the_steady_state_has_neither_warmup_nor_outliers(analyze):
    result = analyze(run_of([40.0, 4.0, *[1.0, 1.25] * 10, 30.0])).json
    assert result["totals"] == {
        "steps": 23,
        "first_step": 0,
        "last_step": 22,
        "seconds": 96.5,
        "per_device_tflops": 23 * 120,
        "per_device_tokens": 23 * 2048,
        "final_loss": 9.5 - 22 / 64,
    }
    assert result["steady_state"] == {
        "steps": 20,
        "warmup_steps": 2,
        "outlier_steps": 1,
        "mean_seconds": 1.125,
        "median_seconds": 1.125,
        "p95_seconds": 1.25,
        "per_device_tflops_per_sec": pytest.approx(120 / 1.125),
        "per_device_tokens_per_sec": pytest.approx(2048 / 1.125),
    }


@pytest.mark.parametrize(
    ("opening", "warmup"), [([], 0), ([9, 0.3], 2), ([1, 9], 2), ([9, 5, 4, 3, 2], 5), ([1, 1, 1, 1, 2], 0)]
)
def test_warmup_is_found_from_the_step_times(analyze, opening, warmup):
    assert analyze(run_of([*opening, *[1.0] * 20])).json["steady_state"]["warmup_steps"] == warmup


def test_warmup_can_be_given(analyze):
    path = run_of([2.0, 2.0, 2.0, 1.0, 1.0])
    steady = analyze(path, "--warmup-steps", 3).json["steady_state"]
    assert (steady["steps"], steady["mean_seconds"]) == (2, 1)
    result = analyze(path, "--warmup-steps", 5)
    assert result.json["steady_state"] is None and "no steady state" in result.err


@pytest.mark.parametrize(
    ("rows", "steps"),
    [
        ([50, 100, 150], 150),
        ([50, 100, 101], 101),
        ([400, 450], 100),
        ([49, 99, 119], 120),
        ([1000, 1002], 4),
        ([49, 99], 100),
        ([1050, 1100, 1150], 150),
        ([1, 3, 4], 3),
        ([50, 73, 100, 150, 200, 250], 250),
        ([100, 101], 2),
        ([1, 2, 3, 7, 8], 5),
        ([0, 2], 2),
    ],
)
def test_a_row_stands_for_its_window(analyze, rows, steps):
    totals = analyze(write("m.txt", map(row, rows))).json["totals"]
    assert (totals["steps"], totals["seconds"]) == (steps, 2 * steps)


def test_a_row_can_state_its_window(analyze):
    assert analyze(write("m.txt", [row(29, window_steps=30)])).json["totals"]["seconds"] == 60


def test_a_restart_that_has_not_caught_up_is_pointed_out(analyze):
    result = analyze(write("m.txt", map(row, [*range(40), *range(10, 15)])))
    assert result.json["totals"]["steps"] == 40
    assert "ends at step 14 after a restart" in result.err


def test_a_loss_that_is_always_zero_was_not_measured(analyze):
    rows = [row(step, **{"learning/loss": 0.0}) for step in range(3)]
    assert analyze(write("m.txt", rows)).json["totals"]["final_loss"] is None


def test_zeros_written_for_ramble_are_not_measurements(analyze):
    zeros = {"perf/per_device_tokens": 0.0, "perf/per_device_tokens_per_sec": 0.0}
    result = analyze(write("m.txt", [row(step, **zeros) for step in range(3)])).json
    assert result["totals"]["per_device_tokens"] is None
    assert result["steady_state"]["per_device_tokens_per_sec"] is None


def test_what_was_never_measured_is_null(analyze):
    result = analyze(write("m.txt", ['{"step": 0, "learning/loss": 1}', '{"step": 2, "learning/loss": 2}']))
    assert result.json["totals"]["seconds"] is None and result.json["steady_state"] is None
    assert result.json["steps"][0][SECONDS] is None
    assert "no row for 1 of the steps from 0 to 2" in result.err
