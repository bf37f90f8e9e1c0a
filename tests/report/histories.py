"""Runs of several attempts as bare records, with exact times, for any framework."""

import math
from dataclasses import dataclass, field

from msgspec import structs

from telemetry_callbacks._core import records as r
from telemetry_callbacks._ledger.first_cause import FirstCause
from telemetry_callbacks._report.build import report_from_records
from telemetry_callbacks._report.schema import Cause

SAVE, EVALUATION = "checkpoint_save", "evaluation"


@dataclass
class Attempt:
    """From step `start` to step `end`, in seconds. `stops` holds (category, every, seconds)."""

    start: int
    end: int
    status: str = "completed"
    step: float = 0.1
    fetch: float = 0.0
    startup: float = 0.0
    gap: float = 0.0  # before it
    stops: tuple = ()
    events: tuple = ()  # (step, name)
    nan_from: float = math.inf
    ranks: int = 1
    timers: dict = field(default_factory=dict)  # by name, each rank's seconds, or None
    settings: dict = field(default_factory=dict)

    def records(self, origin, framework, settings):
        found = [
            r.Start(1, "run", f"t{origin}", origin, world_size=self.ranks, framework=framework),
            r.Begin(self.start, {"log_every_n_steps": 10, **settings, **self.settings}),
        ]
        at, step, fetch = 0, round(self.step * 1e6), round(self.fetch * 1e6)
        events = [*self.events, (max(self.nan_from, self.start + 1), "non_finite_loss")]
        for done in range(self.start, self.end):
            phases = self._phases(done)
            found.append(r.Steps(at, done, [step], [fetch], phases=phases))
            at += step + fetch + sum(phase.duration for phase in phases)
            found += [r.Event(at, done + 1, name, name) for when, name in events if when == done + 1]
            if (done + 1 - self.start) % 10 == 0:
                loss = {"learning/loss": math.nan if done + 1 >= self.nan_from else 1.0}
                found.append(r.Window(done + 1, 10, at, 10 * (step + fetch), values=loss))
        timers = {name: [s and round(s * 1e6) for s in times] for name, times in self.timers.items()}
        found += [r.RankSums(self.end, at, timers=timers)] if timers else []
        last = r.Steps(at, self.end, [0], phases=self._phases(self.end), stride=0)
        error = "ValueError" if self.status == "failed" else ""
        found.append(r.Beat(last) if self.status == "killed" else r.End(self.status, last, error))
        return found, (at + sum(phase.duration for phase in last.phases)) / 1e6

    def _phases(self, done):
        due = [(name, seconds) for name, every, seconds in self.stops if done % every == 0]
        phases, offset = [], 0
        for name, seconds in [("startup", self.startup)] if done == self.start else due:
            if seconds:
                phases.append(r.Phase(0, name, offset, round(seconds * 1e6)))
                offset += phases[-1].duration
        return phases


def history(*attempts, framework="lightning", **settings):
    now, journals = 1.7e9, []
    for attempt in attempts:
        records, length = attempt.records(now + attempt.gap, framework, settings)
        journals.append(records)
        now += attempt.gap + length
    return report_from_records("run", journals, [])


def found(*attempts, **options):
    """The findings by category."""
    return {f["category"]: f for f in history(*attempts, **options).to_dict()["findings"]}


def with_causes(report):
    """Gives the first finding and the first attempt causes."""
    causes = [Cause("line", "__getitem__", "/src/data.py", 41, 2.6), Cause("callback", "<b>\x1b[2J")]
    findings, attempts = report._figures.findings, report._figures.attempts
    findings[0] = structs.replace(findings[0], causes=causes)
    ending = FirstCause(1, "node-3", "OutOfMemoryError", "out_of_memory")
    attempts[0] = structs.replace(attempts[0], cause=ending)
    return report
