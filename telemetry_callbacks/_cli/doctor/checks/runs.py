"""Checks that need no framework: a restart, a hang, and the user's log folder."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from statistics import median

from .... import Telemetry, load_report
from ..bench import Bench, quiet_options, read_report, sleep
from ..results import Verdict, exactly, judge
from .training import timing

HANG_OPTIONS = {"hang_timeout_seconds": 0.5}
HANG_SECONDS = 4.0


class _PlantedError(Exception):
    pass


def restart(bench: Bench) -> Verdict:
    """Check that a failed job and its restart are one run.

    The job fails after 25 steps, and resumes from step 15.
    """
    options, lengths = quiet_options(), []
    with suppress(_PlantedError), Telemetry(**options) as telemetry:
        for step in range(25):
            with telemetry.step(step):
                lengths.append(sleep(0.02).seconds)
        raise _PlantedError
    with Telemetry(**options) as telemetry:
        for step in range(15, 30):
            with telemetry.step(step):
                sleep(0.02)
    report = read_report(options)
    return judge(
        "A failed job and its restart are one run.",
        exactly("attempts", 2, len(report["attempts"])),
        exactly("steps", 30, report["steps"]),
        timing("lost_progress", sum(lengths[15:]), report["seconds"].get("lost_progress"), median(lengths)),
    )


def hang(bench: Bench) -> Verdict:
    reported = threading.Event()
    with Telemetry(**quiet_options(**HANG_OPTIONS, on_hang=lambda _: reported.set())) as telemetry:
        for step in range(4):
            with telemetry.step(step):
                reported.wait(HANG_SECONDS if step == 3 else 0.01)
    if reported.is_set():
        return Verdict("passed", "A step that hangs is reported.")
    return Verdict("failed", f"A step hung for {HANG_SECONDS:g} s, and that was not reported.")


def round_trip(bench: Bench) -> Verdict:
    """Check that a run can be written to the user's log folder and read back.

    The job lasts long enough to add to a journal that is stored already.
    """
    import fsspec

    telemetry = Telemetry(**quiet_options(log_dir=bench.log_dir, html_report=True))
    with telemetry:
        for step in range(25):
            with telemetry.step(step):
                time.sleep(0.1)
    assert telemetry.run_dir is not None
    try:
        report = load_report(telemetry.run_dir).to_dict()
    finally:
        leftover = f" Its folder, {telemetry.run_dir.rpartition('/')[2]}, could not be removed."
        with suppress(OSError):
            system, path = fsspec.core.url_to_fs(telemetry.run_dir)
            system.rm(path, recursive=True)
            leftover = ""
    return judge(
        f"A run was written there and read back.{leftover}",
        exactly("steps", 25, report["steps"]),
        exactly("completed attempts", 1, int(report["status"] == "completed")),
    )
