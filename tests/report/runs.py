"""Exact runs for the report's tests: hand-written loops on the scripted clock, and bare records."""

import contextlib

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._core import records as r
from telemetry_callbacks._report.build import report_from_records
from tests.support.accounting import quiet
from tests.support.loops import Crash, batches, new_process


def job(clock, name="run", steps=100, start=0, *, step=0.1, fetch=0.0, stops=(), age=0.0, size=4, **options):
    """One attempt. `step` is seconds or a function of the step; `stops` holds (phase, every, seconds)."""
    crashes = options.pop("crashes", False)
    new_process(clock, age)
    with contextlib.suppress(Crash), Telemetry(**quiet(run_name=name, **options)) as telemetry:
        for index, _ in enumerate(telemetry.track(batches(clock, steps - start, fetch, size)), start):
            with telemetry.step(index):
                clock.sleep(step(index) if callable(step) else step)
            for phase, every, seconds in stops:
                if (index + 1) % every == 0:
                    with telemetry.phase(phase) if phase else contextlib.nullcontext():
                        clock.sleep(seconds)
        if crashes:
            raise Crash
    return load_report(telemetry.run_dir).to_dict()


def from_records(*more, settings=None, framework="loop", data=0, phases=(), inputs=None):
    """100 steps of 0.1 s, and then `more`."""
    rows = r.Steps(0, 0, [100_000] * 100, [data] * 100, phases=list(phases))
    time = 100 * (100_000 + data)
    end = time + sum(phase.duration for phase in phases)
    records = [
        r.Start(1, "run", "ab", 1.7e9, framework=framework),
        r.Begin(0, settings or {}),
        rows,
        r.Window(100, 100, end, time, flops=1e14, inputs=inputs or {}),
        *more,
        r.End("completed", r.Steps(end, 100, [0], stride=0)),
    ]
    return report_from_records("run", [records], []).to_dict()


def worth(report):
    return {finding["category"]: finding["seconds"] for finding in report["findings"]}
