import json
import random

import pytest

from tests.report.runs import job

PAIR = ("compare", "telemetry/a", "telemetry/b")


@pytest.mark.parametrize(
    ("change", "cause", "percent"),
    [
        ({"fetch": 0.02}, "data_loading", 20),
        ({"step": 0.11}, "productive", 10),
        ({"stops": [("checkpoint_save", 10, 0.5)]}, "checkpoint_save", 50),
        ({"stops": [("export", 50, 1.5)]}, "custom/export", 30),
    ],
)
def test_the_cause_is_named_though_lengths_differ(clock, command, change, cause, percent):
    job(clock, "a", age=3)
    job(clock, "b", steps=300, age=6, **change)
    comparison = command(*PAIR, "--json").json
    assert (comparison["verdict"], comparison["cause"]) == ("slower", cause)
    assert comparison["change_percent"] == pytest.approx(percent)
    assert [row["category"] for row in comparison["training"] if row["beyond_noise"]] == [cause]
    assert f"B is slower: +{percent}.0%" in command(*PAIR, "--fail-if-slower", percent - 1, expect=1).out
    command(*PAIR, "--fail-if-slower", f"{percent + 1}%")
    faster = command("compare", "telemetry/b", "telemetry/a", "--fail-if-slower", 0, "--allow-shorter")
    assert "B is faster" in faster.out


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_no_change_and_does_not_hide_one(clock, command, seed):
    noise = random.Random(seed)
    for name, steps, mean in (("a", 80, 0.1), ("b", 300, 0.1), ("c", 120, 0.125)):
        job(clock, name, steps, step=lambda _, mean=mean: mean * noise.lognormvariate(0, 0.2), age=3)
    assert command(*PAIR, "--json").json["verdict"] == "same"
    command(*PAIR, "--fail-if-slower", 15)
    command("compare", "telemetry/a", "telemetry/c", "--fail-if-slower", 10, expect=1)


def test_a_run_that_ends_just_before_its_next_save_is_no_faster(clock, command):
    for name, steps in (("short", 79), ("long", 400)):
        report = job(clock, name, steps, step=0.01, stops=[("checkpoint_save", 40, 0.6)])
        assert report["checkpoints"]["interval_steps"] == 40
    for pair in (("short", "long"), ("long", "short")):
        folders = [f"telemetry/{name}" for name in pair]
        assert json.loads(command("compare", *folders, "--json").out)["verdict"] == "same"


def test_what_happens_once_is_not_scaled(clock, command):
    job(clock, "a", steps=500, age=5, stops=[("checkpoint_save", 500, 3)])
    job(clock, "b", steps=20, age=50, stops=[("checkpoint_save", 20, 3)])
    assert command(*PAIR, "--json").json["change_percent"] == pytest.approx(0)
    assert "startup took 45.0 s more" in " ".join(command(*PAIR).out.split())


def test_another_batch_size_is_compared_by_the_sample(clock, command):
    job(clock, "a", size=4, step=0.1)
    job(clock, "b", size=8, step=0.15, log_every_n_steps=10)
    comparison = command(*PAIR, "--json").json
    assert (comparison["unit"], comparison["change_percent"]) == ("sample", pytest.approx(-25))
    assert comparison["settings"] == {"log_every_n_steps": {"a": 50, "b": 10}}


def test_two_runs_under_one_name(clock, command):
    job(clock)
    job(clock, step=0.2)
    out = command("compare", "telemetry/run", "telemetry/run", "--run-a", 1).out
    assert "run 1 of 2" in out and "+100.0%" in out


def test_errors(clock, command):
    job(clock, "a")
    assert "no such file" in command(*PAIR, expect=2).err
    job(clock, "b", steps=0)
    assert "b has no finished step" in command(*PAIR, expect=2).err
    assert "percentage" in command(*PAIR, "--fail-if-slower", "nan", expect=2).err
