import json
import os
import signal
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support.accounting import assert_close, report
from tests.support.processes import finish, run_python, start_python

DEATHS = {
    "SIGKILL": ("killed", -9),
    "SIGTERM": ("preempted", 0),
    "SIGINT": ("interrupted", 1),
    "exception": ("failed", 1),
}


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories")
    run_python(Path(__file__).with_name("dying_lightning_jobs.py"), *DEATHS, cwd=folder)
    return folder


@pytest.mark.warm("trainers")
@pytest.mark.parametrize("death", DEATHS)
def test_a_lightning_job_dies_and_resumes(stories, death):
    os.chdir(stories / death)
    facts = [json.loads(line) for line in Path("truth.jsonl").read_text().splitlines()]
    died = next(index for index, fact in enumerate(facts) if "died" in fact)
    planted = Counter()
    for index, fact in enumerate(facts):
        if "category" in fact:
            lost = index < died and fact.get("step", 0) >= 4
            planted["lost_progress" if lost else fact["category"]] += fact["seconds"]
    status, code = DEATHS[death]
    planted["downtime"] = 0 if status == "interrupted" else facts[died + 1]["time"] - facts[died - 1]["time"]

    (folder,) = Path("telemetry").iterdir()
    figures = report(folder.name)
    assert facts[died]["died"] == code
    assert [(a["status"], a["start_step"]) for a in figures["attempts"]] == [(status, 0), ("completed", 4)]
    assert figures["steps"] == 10
    if status == "killed":
        # The last second may be gone, and is then downtime.
        last_second = {name: planted.pop(name) for name in ("lost_progress", "data_loading", "downtime")}
        assert_close(figures, last_second, slack=1)
        assert sum(figures["seconds"][name] for name in last_second) == pytest.approx(
            sum(last_second.values()), rel=0.05
        )
    assert_close(figures, planted)
    assert figures["seconds"]["other"] < 0.02 * figures["wall_seconds"]


LOOP = """
import os, signal, sys, time
from telemetry_callbacks import Telemetry
signal.signal(signal.SIGINT, signal.default_int_handler)
{before}
with Telemetry(run_name="run", sinks=[], html_report=False) as telemetry:
    for step in range(6):
        with telemetry.step(step):
            time.sleep(0.01)
    {inside}
"""
SIGTERM = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.2)"


@pytest.mark.parametrize(
    ("before", "inside", "status", "code"),
    [
        ("", SIGTERM, "preempted", -signal.SIGTERM),
        ("", "os.kill(os.getpid(), signal.SIGINT); time.sleep(5)", "interrupted", -signal.SIGINT),
        ("", "sys.exit(3)", "failed", 3),
        ("", "sys.exit()", "completed", 0),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))", SIGTERM, "failed", 42),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", SIGTERM, "completed", 0),
        # A handler that comes later, and passes the signal on, keeps the say over the exit.
        ("", f"old = signal.signal(signal.SIGTERM, lambda *a: old(*a)); {SIGTERM}", "preempted", 0),
        (
            "import multiprocessing as mp",
            "[mp.get_context('fork').Pool(2).terminate() for _ in range(5)]; time.sleep(0.7)",
            "completed",
            0,
        ),
    ],
)
def test_a_loop_keeps_its_exit_code(before, inside, status, code):
    run_python("-c", LOOP.format(before=before, inside=inside), expect=code)
    assert [(attempt["status"], attempt["end_step"]) for attempt in report()["attempts"]] == [(status, 6)]


def test_sigterm_still_ends_a_process_that_is_stuck_outside_python():
    lock = "libc.pthread_mutex_lock(mutex)"
    stuck = f"mutex = ctypes.create_string_buffer(64); {lock}; print('stuck', flush=True); {lock}"
    process = start_python("-c", LOOP.format(before="import ctypes; libc = ctypes.CDLL(None)", inside=stuck))
    assert process.stdout.readline() == "stuck\n"
    time.sleep(0.3)
    process.terminate()
    finish(process, expect=-signal.SIGTERM, timeout=30)
    assert report()["status"] == "preempted"


@pytest.mark.parametrize(("last_line", "status", "code"), [("", "completed", 0), ("1 / 0", "failed", 1)])
def test_a_process_that_exits_without_closing_delivers_its_rows(last_line, status, code):
    script = f"""
        from telemetry_callbacks import Telemetry
        from telemetry_callbacks.sinks import Sink
        class Printing(Sink):
            def write(self, records):
                for record in records:
                    print(record.kind, record.values.get("loss"))
        telemetry = Telemetry(run_name="run", sinks=[Printing()])
        with telemetry.step(0):
            telemetry.record({{"loss": 7}})
        {last_line}
    """
    result = run_python("-c", textwrap.dedent(script), expect=code)
    assert "metrics 7.0" in result.stdout
    assert result.stderr.count("Traceback") == code
    assert report()["status"] == status
    assert Path("telemetry/run/report.html").exists()


def test_a_kill_before_the_first_step_leaves_a_trace():
    script = """
        import os, time
        from telemetry_callbacks import Telemetry
        with Telemetry(run_name="run") as telemetry, telemetry.phase("checkpoint_restore"):
            time.sleep(2)
            os.kill(os.getpid(), 9)
    """
    run_python("-c", textwrap.dedent(script), expect=-9)
    figures = report()
    assert (figures["status"], figures["attempts"][0]["start_step"]) == ("killed", None)
    assert 1 <= figures["seconds"]["checkpoint_restore"] <= 2.5
