"""Endings that no exception names: an exit with the attempt still open, and a child killed for memory."""

import sys
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._cli import main
from telemetry_callbacks._platform.probes.cgroup import Cgroup
from tests.support.accounting import quiet, report
from tests.support.processes import run_python

OPEN = """
import sys, threading
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
def main(code=None):
    telemetry = Telemetry(**quiet(print_summary=True, **{options}))
    for step in range(6):
        with telemetry.step(step):
            pass
    return code
{ending}
"""
ALWAYS_SUMMARISE = "from telemetry_callbacks._journal import summaries; summaries._MANY_ATTEMPTS = 0"


@pytest.mark.parametrize(
    ("ending", "total", "code", "status", "is_seen_in_time"),
    [
        ("main(); sys.exit(1)", None, 1, "failed", True),
        ("main(); sys.exit('out of data')", 6, 1, "failed", True),
        ("main(); exit(2)", None, 2, "failed", True),
        ("main(); sys.exit(0)", 100, 0, "completed", True),
        ("main()", 100, 0, "completed", True),  # stopped early, on purpose
        ("main()\ntry: sys.exit(1)\nexcept SystemExit: pass", None, 0, "completed", True),
        ("main(); threading.Thread(target=sys.exit, args=(1,)).start()", None, 0, "completed", True),
        ("main(); raise SystemExit(1)", None, 1, "failed", False),
        ("raise SystemExit(main('out of data'))", 6, 1, "failed", False),
        ("raise SystemExit(main())", 100, 0, "completed", False),
        ("sys.exit(main(10))", None, 10, "failed", False),
        ("sys.exit(main(0))", 100, 0, "completed", False),
        (
            "(t := threading.Thread(target=main)).start(); t.join(); raise SystemExit(3)",
            6,
            3,
            "failed",
            False,
        ),
    ],
)
def test_an_open_attempt_ends_as_the_script_did(ending, total, code, status, is_seen_in_time):
    printed = run_python("-c", OPEN.format(ending=ending, options={"total_steps": total}), expect=code).stdout
    assert f"Run run: {status if is_seen_in_time else 'exited'} " in printed
    figures = report()
    assert (figures["status"], figures["steps"]) == (status, 6)
    assert not any("exited" in note for note in figures["notes"])
    assert [attempt["error"] for attempt in figures["attempts"]] == ["SystemExit" if code else None]


def test_a_late_exit_code_outdates_what_was_stored_before_it_and_makes_downtime(capsys):
    job = OPEN.format(ending="sys.exit(main(1))", options={"html_report": True})
    for _ in range(2):
        run_python("-c", f"{ALWAYS_SUMMARISE}\n{job}", expect=1)
    figures = report()
    assert [attempt["status"] for attempt in figures["attempts"]] == ["failed", "failed"]
    assert figures["seconds"]["downtime"] > 0
    main(["runs", "telemetry", "--json"])
    assert '"exited"' not in (listing := capsys.readouterr().out) and '"failed"' in listing


def test_with_no_exit_code_the_status_claims_no_success(capsys):
    run_python("-c", OPEN.format(ending="sys.exit(main(1))", options={}), expect=1)
    [code] = Path("telemetry").rglob("*.exit")
    code.unlink()  # as where the C library or the folder cannot keep it
    figures = report()
    assert figures["status"] == "exited"
    assert any("SystemExit" in note for note in figures["notes"])
    assert main(["compare", "telemetry/run", "telemetry/run", "--fail-if-slower", "5"]) != 0
    assert "exit code is not known" in "".join(capsys.readouterr())


def test_exit_is_put_back():
    original = sys.exit
    with Telemetry(**quiet()):
        assert sys.exit is not original
    assert sys.exit is original


def wrapped(cause):
    error = RuntimeError("the loader failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kills", "kind"),
    [
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), 1, "out_of_memory"),
        (RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly"), 1, "out_of_memory"),
        (ConnectionResetError(104, "Connection reset by peer"), 1, "out_of_memory"),
        (wrapped(EOFError()), 2, "out_of_memory"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), 0, "exception"),
        (KeyError("label"), 1, "exception"),
    ],
)
def test_a_worker_that_the_kernel_killed_is_a_lack_of_host_memory(monkeypatch, error, kills, kind):
    count = 3
    monkeypatch.setattr(Cgroup, "oom_kills", lambda self: (99, count))
    with pytest.raises(type(error)), Telemetry(**quiet()) as telemetry, telemetry.step(0):
        count += kills
        raise error
    figures = report()
    [attempt] = figures["attempts"]
    assert (attempt["cause"]["kind"], attempt["error"]) == (kind, type(error).__name__)
    advice = [finding["advice"] for finding in figures["findings"] if finding["category"] == "out_of_memory"]
    assert ["host memory" in text for text in advice] == [True] * (kind == "out_of_memory")


KILLED_WORKER = """
import os, signal, torch
from pathlib import Path
from telemetry_callbacks import Telemetry
from telemetry_callbacks._platform.probes.cgroup import Cgroup
from tests.support.accounting import quiet
Cgroup.oom_kills = lambda self: (99, int(Path("killed").exists()))
def collate(rows):
    if rows[0] == 5:
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.tensor(rows)
loader = torch.utils.data.DataLoader(range(20), num_workers=1, collate_fn=collate)
with Telemetry(**quiet()) as telemetry:
    for step, _ in enumerate(telemetry.track(loader)):
        with telemetry.step(step):
            pass
"""


def test_the_error_that_torch_really_raises_for_a_killed_worker_is_known():
    run_python("-c", KILLED_WORKER, expect=1)
    assert report()["attempts"][0]["cause"]["kind"] == "out_of_memory"
