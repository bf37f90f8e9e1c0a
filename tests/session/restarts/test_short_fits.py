"""Many short fits of one run in one process share their summaries."""

from pathlib import Path

from tests.support.processes import run_python

FITS = """
import threading
from telemetry_callbacks import Telemetry
for fit in range(8):
    with Telemetry(run_name="run", sinks=[], system_interval_seconds=None) as telemetry:
        with telemetry.step(fit):
            pass
print("threads:", [thread.name for thread in threading.enumerate() if "summary" in thread.name])
"""


def test_a_summary_that_was_put_off_comes_at_exit_and_needs_no_thread():
    during, at_exit = run_python("-c", FITS).stdout.split("threads: []")
    assert during.count("Run run: completed") == 5 and "these fits are short" in during
    assert at_exit.count("Run run: completed at step 8") == 1
    assert "out of date" not in Path("telemetry/run/report.html").read_text(encoding="utf-8")
