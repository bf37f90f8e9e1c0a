"""A scheduler's chain of real processes, against a stopwatch."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from telemetry_callbacks import list_runs
from tests.support.processes import start_python

JOB = """
import sys, time
from telemetry_callbacks import Telemetry

first, stops_itself = int(sys.argv[1]), sys.argv[2] == "True"
with Telemetry(run_name="chain", sinks=[], print_summary=False, html_report=False) as telemetry:
    for step in range(first, first + 10):
        with telemetry.step(step):
            time.sleep(0.05)
    with telemetry.phase("checkpoint_save"):
        time.sleep(1.2)  # so that even a kill loses no step
        print(time.time(), flush=True)
        time.sleep(0 if stops_itself else 60)
"""
QUEUE_SECONDS = 2.5
STATUSES = {None: "completed", signal.SIGTERM: "preempted", signal.SIGKILL: "killed"}


def run_chain(stop, folder):
    """Give each attempt's start and end, the status after the first, and the run's row after both."""
    spans, rows = [], []
    for first in (0, 10):
        time.sleep(QUEUE_SECONDS if spans else 0)
        began, is_stopped = time.time(), stop is not None and not spans
        with start_python("-c", JOB, first, not is_stopped, cwd=folder) as process:
            spans.append((began, float(process.stdout.readline())))
            if is_stopped:
                process.send_signal(stop)
            process.communicate(timeout=30)
        (row,) = list_runs(folder / "telemetry")
        rows.append(row)
    return spans, rows[0]["status"], rows[1]


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    """They mostly sleep, so they run side by side."""
    with ThreadPoolExecutor() as pool:
        return {stop: pool.submit(run_chain, stop, tmp_path_factory.mktemp("chain")) for stop in STATUSES}


@pytest.mark.parametrize("stop", STATUSES)
def test_the_queue_is_never_billed_and_always_elapses(chains, stop):
    spans, first_status, run = chains[stop].result()
    assert first_status == STATUSES[stop]
    # A kill may lose its last second.
    assert run["allocated_seconds"] == pytest.approx(sum(end - began for began, end in spans), abs=1.2)
    assert run["elapsed_seconds"] == pytest.approx(spans[1][1] - spans[0][0], abs=0.6)
    assert run["elapsed_seconds"] - run["allocated_seconds"] >= QUEUE_SECONDS - 0.1
    assert (run["steps"], "lost_progress" in run["seconds"]) == (20, False)
