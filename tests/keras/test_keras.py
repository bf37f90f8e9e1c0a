"""Jobs that need processes of their own."""

import json
import signal
from pathlib import Path

import pytest
from pytest import approx

from telemetry_callbacks import load_report
from tests.support.processes import finish, run_python, start_ranks
from tests.support.readback import tensorboard_scalars, wandb_history

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
on_each_backend = pytest.mark.parametrize("backend", ["jax", "torch", "tensorflow"])


@pytest.fixture
def env(backend, tmp_path_factory):
    return {"KERAS_BACKEND": backend, "KERAS_HOME": tmp_path_factory.mktemp("keras")}


def only_report():
    (folder,) = Path("telemetry").iterdir()
    return load_report(folder).to_dict()


@pytest.mark.warm("keras")
@on_each_backend
def test_backup_and_restore_makes_one_run_of_four_deaths(env):
    codes = json.loads(run_python(HERE / "restarting_job.py", env=env).stdout)
    assert codes == [-signal.SIGKILL, -signal.SIGTERM, 1, 1, 0]
    report = only_report()
    assert [(a["status"], a["start_step"], a["end_step"]) for a in report["attempts"]] == [
        ("killed", 0, 10),
        ("preempted", 6, 16),
        ("interrupted", 12, 22),
        ("failed", 18, 28),
        ("completed", 24, 30),
    ]
    # Attempts start 100 s apart and last 19.5 s, or 22.5 with a restore. Ctrl-C is followed by no downtime.
    expected = {
        "productive": 30,
        "lost_progress": 16,
        "data_loading": 46 * 0.25,
        "checkpoint_save": 5 * 2,
        "checkpoint_restore": 4 * 3,
        "startup": 5 * 5,
        "downtime": 80.5 + 2 * 77.5,
    }
    assert {name: time for name, time in report["seconds"].items() if time > 0.01} == approx(
        expected, rel=1e-3
    )
    assert sum(report["seconds"].values()) == approx(report["wall_seconds"])
    assert sorted(path.name for path in Path("backup").iterdir()) == [
        "latest.weights.h5",
        "training_metadata.json",
    ]


@pytest.mark.parametrize(("backend", "causes"), [("jax", ["data"]), ("torch", ["data", "compute"])])
def test_two_ranks_name_the_straggler_and_log_once_without_tensorflow(env, backend, causes):
    ranks = start_ranks(2, HERE / "two_ranks.py", *causes, env=env)
    try:
        for rank in ranks:
            finish(rank)
    finally:
        for rank in ranks:
            rank.kill()
    for cause in causes:
        report = load_report(f"telemetry/{cause}").to_dict()
        assert (report["status"], report["world_size"], report["steps"]) == ("completed", 2, 20)
        assert [(found["rank"], found["cause"]) for found in report["stragglers"]] == [(1, cause)]
        assert report["seconds"]["straggler_wait"] > 0.3
        assert any("computes slowly" in note for note in report["notes"]) == (backend == "jax")
        assert ("Goodput at most" in str(load_report(f"telemetry/{cause}"))) == (backend == "jax")
        scalars = tensorboard_scalars(f"telemetry/{cause}")
        assert scalars["perf/total_samples"] == [(10, 40), (20, 80)]
        for key, steps in (("learning/loss", [10, 20]), ("val_loss", [20])):
            assert [step for step, _ in scalars[key]] == steps
    totals = [row["perf/total_samples"] for row in wandb_history(".") if "perf/total_samples" in row]
    assert totals == [40, 80] * len(causes)


@pytest.mark.warm("keras")
@pytest.mark.parametrize("backend", ["jax"])
def test_the_example(env):
    output = run_python(ROOT / "examples" / "keras_fit.py", env=env).stdout
    report = only_report()
    assert (report["status"], report["steps"]) == ("completed", 300)
    assert report["seconds"].keys() >= {"productive", "evaluation", "checkpoint_save"}
    assert report["run_name"] in output
