"""One rank's surveys of the step, summed over an attempt. Bounded in memory."""

from __future__ import annotations

from msgspec import Struct

from .._core.records import StepLine, Survey, SurveyMethod

_MAX_LINES = 64
_MAX_NAMES = 16


class SurveyTotals(Struct):
    """The sums of one rank's surveys. The fields are those of `Survey`."""

    method: SurveyMethod = ""
    looks: int = 0
    time: int = 0
    measured: int = 0  # the part of `time` in which the host's share could be told
    host: int = 0
    lines: list[StepLine] = []
    settings: dict[str, int] = {}
    gpu: dict[str, tuple[float, int]] = {}  # each reading times the time that it stands for, and that time

    def add(self, record: Survey) -> None:
        self.looks += record.looks
        self.time += record.time
        if record.method:
            self.method = record.method
            self.measured += record.time
            self.host += record.host
        for name, time in list(record.settings.items())[:_MAX_NAMES]:
            self.settings[name] = self.settings.get(name, 0) + time
        for name, value in list(record.gpu.items())[:_MAX_NAMES]:
            total, time = self.gpu.get(name, (0.0, 0))
            self.gpu[name] = (total + value * record.time, time + record.time)
        self.lines = merged_lines([*self.lines, *record.lines])[:_MAX_LINES]


def merged_lines(lines: list[StepLine]) -> list[StepLine]:
    """Merge the lines of each place into one, and sort them with the largest first."""
    by_place: dict[tuple[str, str, str, int], StepLine] = {}
    for line in lines:
        if (same := by_place.get(line[:4])) is not None:
            line = line._replace(
                time=same.time + line.time,
                host=same.host + line.host,
                excess=same.excess + line.excess,
                collecting=same.collecting + line.collecting,
                since=same.since if same.excess else line.since,
            )
        by_place[line[:4]] = line
    return sorted(by_place.values(), key=lambda line: -max(line.time, line.host))
