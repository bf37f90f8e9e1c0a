"""What a set of ranks left in its folder."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from telemetry_callbacks import load_report
from tests.session.distributed.stopwatch import Slept
from tests.support.processes import finish, start_ranks


@dataclass
class Outcome:
    folder: Path
    logs: list[str]

    def report(self, name):
        report = load_report(self.folder / "telemetry" / name).to_dict()
        assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
        return report

    def slept(self, name):
        return Slept(self.folder, name)

    def seen(self, rank=0):
        return json.loads((self.folder / f"seen-{rank}.json").read_text())


def run_ranks(folder, count, *args):
    processes = start_ranks(count, *args, cwd=folder)
    try:
        return Outcome(folder, [finish(process).stderr for process in processes])
    finally:
        for process in processes:
            process.kill()


def named(report):
    return sorted((straggler["rank"], straggler["cause"]) for straggler in report["stragglers"])
