"""Endings that no exception names: an exit with the attempt still open, and a child killed for memory."""

import sys

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._platform.probes.cgroup import Cgroup
from tests.support.accounting import quiet, report
from tests.support.processes import run_python

OPEN = """
import sys, threading
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
def main(code=None):
    telemetry = Telemetry(**quiet(total_steps={total}))
    for step in range(6):
        with telemetry.step(step):
            pass
    return code
{ending}
"""


@pytest.mark.parametrize(
    ("ending", "total", "code", "status", "is_sure"),
    [
        ("main(); sys.exit(1)", None, 1, "failed", True),
        ("main(); sys.exit('out of data')", 6, 1, "failed", True),
        ("main(); exit(2)", None, 2, "failed", True),
        ("main(); sys.exit(0)", 100, 0, "completed", True),
        ("main()", 100, 0, "completed", True),  # stopped early, on purpose
        ("main()\ntry: sys.exit(1)\nexcept SystemExit: pass", None, 0, "completed", True),
        ("main(); threading.Thread(target=sys.exit, args=(1,)).start()", None, 0, "completed", True),
        ("main(); raise SystemExit(1)", 100, 1, "failed", False),
        ("sys.exit(main(1))", 100, 1, "failed", False),
        ("sys.exit(main(0))", 6, 0, "completed", False),
    ],
)
def test_an_open_attempt_ends_as_the_script_did(ending, total, code, status, is_sure):
    run_python("-c", OPEN.format(ending=ending, total=total), expect=code)
    figures = report()
    assert figures["status"] == status
    assert any("could not be seen" in note for note in figures["notes"]) != is_sure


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
