"""Ranks that are killed or frozen. Telemetry adds no hang, no abort and no other exit code."""

import signal

import pytest

from tests.session.distributed.outcome import Outcome, named
from tests.support.processes import finish, start_ranks
from tests.support.stores import eventually

pytestmark = pytest.mark.warm("torch")


@pytest.fixture
def start(tmp_path):
    processes = []

    def start_jobs(*jobs):
        processes.extend(start_ranks(2, "-m", "tests.session.distributed.loops", *jobs, cwd=tmp_path))
        return processes

    yield start_jobs
    for process in processes:
        process.kill()
        process.wait()


def assert_quiet(log):
    assert not any(word in log for word in ("Traceback", "terminate called", "frame #")), log


def test_frozen_ranks_are_reported_and_the_job_goes_on_when_they_thaw(start, tmp_path):
    zero, one = start("frozen_peer", "frozen_zero")
    verdict = tmp_path / "frozen-peer-0"
    eventually(lambda: verdict.exists() and verdict.read_text(), 90)
    assert "Silent: rank 1. Waiting: rank 0, at step 12 in a collective." in verdict.read_text()
    one.send_signal(signal.SIGCONT)
    own_report = tmp_path / "frozen-zero-1"
    eventually(lambda: own_report.exists() and own_report.read_text(), 60)
    assert "at step 12 in a collective" in own_report.read_text()
    zero.send_signal(signal.SIGCONT)
    outcome = Outcome(tmp_path, [finish(process).stderr for process in (zero, one)])
    for name in ("frozen-peer", "frozen-zero"):
        report = outcome.report(name)
        assert (report["status"], report["steps"]) == ("completed", 20)
        assert not any("lack the figures" in note for note in report["notes"])
    assert_quiet("".join(outcome.logs))


@pytest.mark.parametrize(
    ("job", "victim", "status"), [("killed_peer", 1, "failed"), ("killed_zero", 0, "killed")]
)
def test_the_survivor_of_a_kill_exits_with_its_own_code(start, tmp_path, monkeypatch, job, victim, status):
    monkeypatch.setattr("socket.gethostname", lambda: "node0")  # as the ranks call this machine
    processes = start(job)
    finish(processes[victim], expect=-signal.SIGKILL)
    assert_quiet(finish(processes[1 - victim], expect=7, timeout=30).stderr)
    report = Outcome(tmp_path, []).report("lost")
    assert (report["status"], report["steps"], named(report)) == (status, 16, [(1, "data")])


@pytest.mark.parametrize(("job", "victim"), [("peer_frozen_for_good", 1), ("zero_frozen_for_good", 0)])
def test_nobody_waits_long_for_a_rank_that_stays_frozen(start, job, victim):
    log = finish(start(job)[1 - victim], timeout=90).stderr
    assert "timer 'after'" in log
    assert_quiet(log)
