import random

import pytest

from telemetry_callbacks._core import records as r
from telemetry_callbacks._ledger.trend import Trend
from tests.report.runs import from_records, job, worth
from tests.support.accounting import Keeping

MIB = 2**20


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_no_finding(clock, seed):
    noise = random.Random(seed)
    step = lambda index: 3.0 if index == 0 else 0.1 * noise.lognormvariate(0, 0.3)  # noqa: E731
    stops = [("checkpoint_save", 100, 0.2), ("evaluation", 100, 0.7)]
    report = job(clock, steps=noise.choice([20, 150, 600]), step=step, fetch=0.002, stops=stops, age=12)
    assert report["findings"] == []


def test_findings_come_largest_first_and_promise_no_more_than_the_badput(clock):
    stops = [("export", 10, 0.5), (None, 1, 0.031), ("evaluation", 50, 4)]
    report = job(clock, fetch=0.02, stops=stops, age=60)
    expected = {"startup": 55, "evaluation": 8, "custom/export": 5, "other": 3, "data_loading": 2}
    assert worth(report) == pytest.approx(expected) and list(worth(report)) == list(expected)
    assert all(seconds <= report["seconds"][category] for category, seconds in worth(report).items())
    for finding in report["findings"]:
        assert list(finding) == [
            "category",
            "seconds",
            "title",
            "evidence",
            "advice",
            "start_step",
            "end_step",
            "causes",
        ]
        assert all(finding[key] for key in ("category", "seconds", "title", "evidence", "advice"))


def test_a_small_share_counts_in_a_long_run(clock):
    assert worth(job(clock, "short", step=1, fetch=0.03)) == {}
    assert worth(job(clock, "long", step=300, fetch=9)) == {"data_loading": pytest.approx(900)}


def test_a_slow_first_step_is_told_from_an_ordinary_one(clock):
    assert worth(job(clock, "quick", step=lambda index: 0.1 if index else 10)) == {}
    (finding,) = job(clock, "slow", step=lambda index: 0.1 if index else 100.1)["findings"]
    assert (finding["category"], finding["seconds"]) == ("compilation", pytest.approx(95))
    assert finding["title"] == "Warm-up is slow" and "CACHE_DIR" in finding["advice"]


def test_failures_give_the_best_checkpoint_interval(clock):
    for start in (0, 100, 200):
        report = job(
            clock, steps=start + 190, start=start, stops=[("checkpoint_save", 100, 0.1)], crashes=True
        )
    best = report["checkpoints"]["advice"]["interval_steps"]
    first = report["findings"][0]
    assert best == 19 and first["category"] == "lost_progress"
    assert "best interval is every 19 steps" in first["advice"] and "190 to step 100" in first["evidence"]


def test_a_restart_from_nothing_is_told_to_resume(clock):
    job(clock, stops=[("checkpoint_save", 10, 0.01)], crashes=True)
    assert "began from step 0" in job(clock)["findings"][0]["advice"]


def test_creeping_step_time_is_the_same_live_and_offline(clock):
    sink = Keeping()
    report = job(clock, steps=1000, step=lambda i: 0.1 + i * 1e-4, log_every_n_steps=10, sinks=[sink])
    assert worth(report) == {"step_time_creep": pytest.approx(50, rel=0.1)}
    assert sink.records[-1].values["report"]["findings"] == report["findings"]


@pytest.mark.parametrize("step", [lambda i: 0.1 if i < 500 else 0.2, lambda i: 0.9 if i > 980 else 0.1])
def test_a_jump_or_a_spike_is_no_creep(clock, step):
    assert "step_time_creep" not in worth(job(clock, steps=1000, step=step))


def test_a_trend_stays_small_and_keeps_its_sum():
    trend = Trend()
    for index in range(10_001):
        trend.add(index, index, 2)
    points = trend.points()
    assert 16 <= len(points) <= 32
    assert sum(point.value * point.weight for point in points) == pytest.approx(10_000 * 10_001)


def samples(values, device=None):
    for index, value in enumerate(values):
        own = {} if device else {"system/process_memory_bytes": value * MIB}
        devices = [r.Device("gpu", 3, {device: value})] if device else []
        yield r.System(index * 10**7, index + 1, "node-7", 0, own, devices)


@pytest.mark.parametrize(
    ("values", "leaks"),
    [
        (range(1000, 3000, 50), True),
        ([500, 1000, 1500, *[2000] * 30], False),
        ([1000, 1500, 2000] * 12, False),
        (range(100, 140), False),
    ],
)
def test_memory_creep(values, leaks):
    assert worth(from_records(*samples(values))) == ({"memory_creep": None} if leaks else {})


def test_health_findings_follow_those_with_a_price():
    hot = samples([0, 1, 1, 0], "throttled")
    leak = samples(range(2**30, 2**32, 2**27), "allocated_bytes")
    settings = {"peak_flops_per_second": 1e14, "precision": "fp32", "batch_size": 8}
    report = from_records(*hot, *leak, settings=settings, framework="lightning", data=50_000)
    assert list(worth(report)) == ["data_loading", "memory_creep", "throttling", "low_mfu"]
    _, memory, throttling, mfu = report["findings"]
    assert "GPU 3 of node-7" in memory["evidence"] and "GPU 3 of node-7 in 50%" in throttling["evidence"]
    assert "would be 10.0%" in mfu["evidence"] and "bf16-mixed" in mfu["advice"]


def test_mfu_that_is_low_only_for_want_of_input_is_not_blamed_twice():
    assert list(worth(from_records(settings={"peak_flops_per_second": 2e13}, data=400_000))) == [
        "data_loading"
    ]


EPOCHS = {"train/first_batch": r.Spread(10, 9_000_000, 900_000, 900_000)}
TRANSFER = {"train/transfer": r.Spread(100, 9_000_000, 90_000, 90_000)}


@pytest.mark.parametrize(
    ("framework", "settings", "inputs", "expected"),
    [
        ("lightning", {"num_workers": 4}, None, "num_workers=4. Try num_workers=9"),
        ("lightning", {"num_workers": 4, "persistent_workers": False}, EPOCHS, "persistent_workers=True"),
        ("lightning", {"num_workers": 4, "pin_memory": False}, TRANSFER, "pin_memory=True"),
        ("keras", {"input_kind": "tf.data"}, None, ".prefetch(tf.data.AUTOTUNE)"),
        ("keras", {"input_kind": "PyDataset", "num_workers": 1}, None, "workers=1. Try workers=4"),
        ("keras", {"input_kind": "generator"}, None, "keras.utils.PyDataset"),
        ("loop", {"num_workers": "many"}, None, "background workers"),
    ],
)
def test_input_advice_fits_the_settings(framework, settings, inputs, expected):
    report = from_records(settings=settings, framework=framework, data=100_000, inputs=inputs)
    assert expected in report["findings"][0]["advice"]


@pytest.mark.parametrize(
    ("phase", "settings", "expected"),
    [
        ("evaluation", {"validation_freq": 2}, "validation_freq=4 in place of 2"),
        ("checkpoint_save", {"checkpoint_every_n_epochs": 1}, 'save_freq=50, in place of save_freq="epoch"'),
        ("compilation", {"backend": "jax"}, "JAX_EXPLAIN_CACHE_MISSES"),
    ],
)
def test_keras_gets_keras_advice(phase, settings, expected):
    phases = [r.Phase(row, phase, 0, 10**6) for row in range(0, 100, 20)]
    assert (
        expected in from_records(settings=settings, framework="keras", phases=phases)["findings"][0]["advice"]
    )
