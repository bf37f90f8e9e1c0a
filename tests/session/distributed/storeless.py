"""A rank that knows its place from the environment alone. With an argument, it is killed at that step."""

import os
import signal
import sys
import time
from pathlib import Path

from telemetry_callbacks import Telemetry
from tests.session.distributed import stopwatch

rank = int(os.environ["RANK"])


def meet(step):
    """Stands in for a framework's collective."""
    Path(f"meetings/{step}-{rank}").touch()
    while not Path(f"meetings/{step}-{1 - rank}").exists():
        time.sleep(0.001)


def batches():
    for step in range(25):
        stopwatch.sleep(0.03 * rank, step, "data")
        yield step


with Telemetry(sinks=[], log_every_n_steps=10, print_summary=False, html_report=False) as telemetry:
    for step in telemetry.track(batches()):
        with telemetry.step(step), telemetry.timers("work"):
            if sys.argv[1:] == [str(step)]:
                stopwatch.save("killed")
                time.sleep(1.2)  # for the journal
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)
            meet(step)
stopwatch.save("whole")
