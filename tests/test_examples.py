from pathlib import Path

import pytest

from telemetry_callbacks import list_runs
from tests.support.accounting import report
from tests.support.processes import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def only_report():
    (folder,) = Path("telemetry").iterdir()
    assert (folder / "report.html").exists()
    return report(folder.name)


@pytest.mark.warm("trainers", launches=True)
def test_the_demo_survives_its_kill():
    output = run_python(EXAMPLES / "demo.py", "--steps", 120).stdout
    figures = only_report()
    assert [(a["status"], a["start_step"]) for a in figures["attempts"]] == [("killed", 0), ("completed", 60)]
    assert (figures["world_size"], figures["steps"]) == (2, 120)
    assert figures["seconds"].keys() >= {"evaluation", "checkpoint_save", "checkpoint_restore", "downtime"}
    assert figures["throughput"]["tflops_per_second_per_device"] > 0
    [cause] = [f["causes"][0] for f in figures["findings"] if f["category"] == "data_loading"]
    assert "the planted fault" in (EXAMPLES / "demo.py").read_text().splitlines()[cause["line"] - 1]
    assert figures["model"]["last_loss"] < 4
    assert output.count(figures["run_dir"]) == 1


@pytest.mark.warm("trainers")
def test_lightning():
    run_python(EXAMPLES / "lightning_fit.py")
    assert only_report()["throughput"]["samples"] == 2 * 8192


@pytest.mark.warm("trainers")
def test_lightning_cli():
    run_python(EXAMPLES / "lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml")
    assert only_report()["settings"]["log_every_n_steps"] == 100
    assert len(Path("telemetry/from-yaml/maxtext.jsonl").read_text().splitlines()) == 3


@pytest.mark.warm("trainers")
def test_predict():
    run_python(EXAMPLES / "predict.py")
    figures = only_report()
    assert (figures["stage"], figures["throughput"]["samples"]) == ("predict", 32768)
    [cause] = [f["causes"][0] for f in figures["findings"] if f["category"] == "writing_results"]
    assert "json.dumps" in (EXAMPLES / "predict.py").read_text().splitlines()[cause["line"] - 1]


@pytest.mark.warm("torch")
def test_plain_loop():
    run_python(EXAMPLES / "plain_loop.py")
    figures = only_report()
    assert (figures["steps"], figures["checkpoints"]["saves"]) == (2000, 4)
    assert "forward" in figures["timers"]


@pytest.mark.warm("trainers")
def test_the_accelerate_loop_joins_its_run_through_the_checkpoint():
    run_python(EXAMPLES / "accelerate_loop.py", "--steps", 130)
    run_python(EXAMPLES / "accelerate_loop.py", "--steps", 150)
    figures = only_report()
    assert [(a["start_step"], a["end_step"]) for a in figures["attempts"]] == [(0, 130), (100, 150)]
    assert figures["seconds"]["lost_progress"] > 0 and figures["throughput"]["samples"] == 150 * 64


@pytest.mark.warm("trainers")
def test_grpo():
    output = run_python(EXAMPLES / "grpo_fit.py", "--steps", 8).stdout
    figures = only_report()
    assert figures["throughput"]["samples"] == 64 and "slow_judge" in output
    assert figures["timers"]["train/reward/slow_judge"]["max_seconds"] >= 1.28


def test_the_fleet_shows_each_trouble():
    output = run_python(EXAMPLES / "fleet.py").stdout
    runs = {row["run_name"]: row for row in list_runs("fleet")}
    assert all(name in output for name in runs) and "KILLED" in output
    assert (len(runs), runs["speech/crashes-once"]["attempts"]) == (5, 2)
    assert runs["vision/slow-input"]["findings"][0]["category"] == "data_loading"
    assert Path("fleet/runs.html").exists()
