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
import atexit, multiprocessing, sys, threading
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
def fork(target):
    (child := multiprocessing.get_context("fork").Process(target=target)).start()
    child.join()
def main(code=None):
    global telemetry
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


@pytest.mark.parametrize(
    ("ending", "code", "status", "error"),
    [
        ("main(); atexit.register(telemetry.close); 1 / 0", 1, "failed", "ZeroDivisionError"),
        ("main(); atexit.register(telemetry.close); raise SystemExit(2)", 2, "failed", "SystemExit"),
        ("main(); atexit.register(telemetry.close)", 0, "completed", None),
        ("fork(main)", 0, "completed", None),
        ("fork(lambda: main() or 1 / 0)", 0, "failed", "ZeroDivisionError"),
        ("fork(lambda: sys.exit(main(3)))", 0, "failed", "SystemExit"),
    ],
)
def test_an_exit_handlers_close_and_a_forked_child_end_as_the_script_did(ending, code, status, error):
    run_python("-c", OPEN.format(ending=ending, options={}), expect=code)
    assert [(each["status"], each["error"]) for each in report()["attempts"]] == [(status, error)]


class EarlyStopping(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyError(), "failed"),
        (SystemExit(1), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "completed"),
        (StopIteration(), "completed"),
        (EarlyStopping(), "completed"),
    ],
)
def test_a_close_in_finally_goes_by_the_error_in_flight(error, status):
    telemetry = Telemetry(**quiet())
    with pytest.raises(type(error)):
        try:
            with telemetry.step(0):
                pass
            raise error
        finally:
            telemetry.close()
    assert report()["status"] == status


def test_a_second_try_inside_except_can_complete():
    try:
        raise MemoryError
    except MemoryError:
        telemetry = Telemetry(**quiet())
        with telemetry.step(0):
            pass
        telemetry.close()
    assert report()["status"] == "completed"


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
