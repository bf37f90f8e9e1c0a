"""Ranks that Lightning launches itself, with default options."""

import json
import signal
from pathlib import Path

import pytest

from telemetry_callbacks import load_report
from tests.session.distributed.outcome import named
from tests.support.processes import free_port, run_python

pytestmark = pytest.mark.warm("trainers", launches=True)

pytest.importorskip("lightning")


def launch(*args, expect=0):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    done = run_python(Path(__file__).with_name("launched_fit.py"), *args, env=env, expect=expect)
    [run_dir] = Path("telemetry").iterdir()
    return done, load_report(run_dir).to_dict()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_default_folder_with_checkpoints(strategy):
    done, report = launch(strategy, 2)
    assert (report["status"], report["world_size"], report["steps"]) == ("completed", 2, 30)
    assert len(list(Path(report["run_dir"], "journal").iterdir())) == 2
    assert {"checkpoint_save", "evaluation", "startup"} <= report["seconds"].keys()
    assert report["timers"]["train/step"]["ranks"] == 2
    assert done.stdout.count(report["run_dir"] + "\n") <= 1 <= done.stdout.count(report["run_name"])
    keys = [json.loads(Path(f"keys-{rank}.json").read_text()) for rank in (0, 1)]
    assert keys == [["train_loss", "val_loss"]] * 2


def test_two_killed_ranks_resume_as_one():
    _, killed = launch("ddp", 2, 17, expect=-signal.SIGKILL)
    # No window had ended, so this comes from both ranks' journals.
    assert (killed["status"], killed["steps"], named(killed)) == ("killed", 17, [(1, "data")])
    assert killed["stragglers"][0]["host"]
    _, report = launch("ddp", 1)
    attempts = [(a["status"], a["start_step"], a["end_step"], a["world_size"]) for a in report["attempts"]]
    assert attempts == [("killed", 0, 17, 2), ("completed", 10, 30, 1)]
    assert report["seconds"]["lost_progress"] >= 7 * 0.04
    assert report["seconds"]["downtime"] > 0
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    assert named(report) == [(1, "data")]
