"""Ranks with no store each keep a journal, and the report reduces them."""

import shutil
import signal
from pathlib import Path

from telemetry_callbacks import load_report
from tests.session.distributed.outcome import named
from tests.session.distributed.stopwatch import Slept
from tests.support.processes import finish, start_ranks


def launch(*args, expect=0):
    shutil.rmtree("meetings", ignore_errors=True)
    Path("meetings").mkdir()
    before = set(Path().glob("telemetry/*"))
    # Nothing listens here. It only makes the launches look alike.
    for process in start_ranks(2, "-m", "tests.session.distributed.storeless", *args, env={"MASTER_PORT": 9}):
        finish(process, expect)
    [run_dir] = set(Path().glob("telemetry/*")) - before
    assert len(list((run_dir / "journal").iterdir())) == 2
    return load_report(run_dir).to_dict()


def test_each_launch_has_one_fresh_name_and_is_reduced_offline():
    killed = launch(17, expect=-signal.SIGKILL)
    assert (killed["status"], killed["steps"], named(killed)) == ("killed", 17, [(1, "data")])
    assert killed["stragglers"][0]["seconds_lost"] == Slept(Path(), "killed").lag(1, steps=17)
    assert not any("lack the figures" in note for note in killed["notes"])

    report = launch()
    assert (report["status"], len(report["attempts"]), report["world_size"]) == ("completed", 1, 2)
    assert named(report) == [(1, "data")] and report["stragglers"][0]["host"]
    assert report["seconds"]["straggler_wait"] == Slept(Path(), "whole").wait()
    assert report["timers"]["work"]["ranks"] == 2
    for words in ("no store", "could be timed"):
        assert any(words in note for note in report["notes"])
