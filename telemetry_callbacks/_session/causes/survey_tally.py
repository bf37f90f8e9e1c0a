"""Adds up a survey's looks, and decides which lines answer for the host's time."""

from __future__ import annotations

import enum
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..._core.categories import STALL_RATIO
from ..._core.records import StepLine, Survey, SurveyMethod
from ..._core.text import well_formed
from ..recording.owners import CodeLocation

FEWEST_LOOKS = 25
_LARGE_SHARE = 0.05  # of the step
_FEWEST_STEPS = 3  # a line that was slow in fewer did something once, such as an import
_ONE_OFF_NS = 100_000_000
_HOST_LOOKS_PER_OPERATOR = 6
_MAX_LINES = 16
_FEWEST_SECOND_ANSWERS = 20  # fewer are made up with queues that did not drain
_LEAST_SURVIVING = 0.5  # below that, the few queues that had work say little of the rest
_NVML_READINGS, _NVML_MARGIN = 2, 0.05
_UTILIZATION = "utilization_percent"


class Blame(enum.IntEnum):
    """Whether a look's host time is more than a healthy step needs."""

    NONE = 0
    IF_DOMINANT = 1  # the line was calling short operators, as any line of a small model does
    IF_LARGE = 2  # the line was doing work of its own, which a model's lines do for moments too
    SURE = 3


# The share of the step from which a line's looks of each kind count against it.
_BLAMED_FROM = {Blame.IF_DOMINANT: 0.2, Blame.IF_LARGE: _LARGE_SHARE}


class StepLook(NamedTuple):
    """One look at productive time, which stands for `ns`."""

    step: int
    ns: int
    line: CodeLocation | None = None
    is_host: bool = False
    blame: Blame = Blame.NONE
    setting: str = ""
    is_unclear: bool = False  # the thread had no core, so nothing told whether it was in an operator
    in_part: bool = False  # such as a rollout, whose time is uneven by design
    is_near_an_end: bool = False  # of an operator, which was only just long enough to be seen
    was_put_off: bool = False  # the job let go of the GIL again and again, each time too briefly


class _Scales(NamedTuple):
    """The microseconds of true host time for each nanosecond of looks that seemed to find some."""

    blamed: float
    rest: float


class SurveyTally:
    """Collects one survey's looks and GPU readings, and turns them into a `Survey`."""

    def __init__(self, method: SurveyMethod) -> None:
        self.looks: list[StepLook] = []
        # If no framework is seen at work, nothing says what the step's own work is.
        self.framework_looks = self.operator_looks = 0
        self.collecting: Counter[CodeLocation | None] = Counter()  # by the line that set the collector off
        self.method = method
        self._queued_ns = 0
        self._drained: list[bool] = []
        self._watched_ns = self._busy_ns = 0
        self._gpu: defaultdict[str, list[float]] = defaultdict(list)

    @property
    def has_nvml(self) -> bool:
        """Whether NVML has told often enough how busy the GPU is."""
        return len(self._gpu.get(_UTILIZATION, ())) >= _NVML_READINGS

    def add_queue_reading(self, ns: int, is_busy: bool) -> None:
        self._watched_ns += ns
        self._busy_ns += ns * is_busy

    def add_queued_work(self, ns: int, drained_soon: bool | None) -> None:
        """Count a look in the step that found work queued, and whether that was done a moment later."""
        self._queued_ns += ns
        if drained_soon is not None:
            self._drained.append(drained_soon)

    def add_gpu_readings(self, readings: Mapping[str, float]) -> None:
        for name, value in readings.items():
            self._gpu[name].append(value)

    def host_share(self) -> float:
        looks = _corrected(self.looks)
        return sum(look.ns for look in looks if look.is_host) / max(1, sum(look.ns for look in looks))

    def suspect_share(self, doubt: float) -> float:
        """Give the share of the step that lines and settings would answer for.

        A line counts here from `doubt` times the share that it needs for a finding.
        """
        total = sum(look.ns for look in self.looks)
        suspect = [look for look in self.looks if look.setting]
        for own in _by_line(_cleared_up(_corrected(self.looks))).values():
            suspect += _blamed(own, total * doubt)
        return sum(look.ns for look in suspect) / max(1, total)

    def result(self) -> Survey | None:
        """Give the survey's result, or None if the looks were too few to tell anything.

        Its times are those that the looks stand for.
        """
        looks = _cleared_up(_corrected(_without_stalls(self.looks)))
        total = sum(look.ns for look in looks)
        if len(looks) < FEWEST_LOOKS or not total:
            return None
        is_known = self.framework_looks >= 2 or self.operator_looks >= _LARGE_SHARE * len(looks)
        method = self.method if is_known else ""
        host = sum(look.ns for look in looks if look.is_host)
        by_line = _by_line(looks)
        blamed = {place: _recurring(_blamed(own, total), looks) for place, own in by_line.items()}
        excess = sum(look.ns for own in blamed.values() for look in own)
        confirmed = self._confirmed_share(host) * host if method else 0.0
        # Looks miss the device's work where the host launches it, so a slow line's are the last to be cut.
        scales = _Scales(
            blamed=min(confirmed, excess) / max(1, excess) / 1000,
            rest=max(0.0, confirmed - excess) / max(1, host - excess) / 1000,
        )
        settings = Counter[str]()
        for look in looks:
            settings[look.setting] += look.ns
        lines = [
            _line(place, own, blamed[place], self.collecting[place], scales) for place, own in by_line.items()
        ]
        readings = [name for name in self._gpu if name != _UTILIZATION or self.has_nvml]
        return Survey(
            method=method,
            looks=len(looks),
            time=total // 1000,
            host=round(confirmed / 1000),
            # A line that drains the queue can be short itself.
            lines=sorted(lines, key=lambda line: -(line.time + 4 * line.excess))[:_MAX_LINES],
            settings={name: round(ns * scales.rest) for name, ns in settings.items() if name},
            gpu={name: statistics.fmean(self._gpu[name]) for name in readings},
        )

    def _confirmed_share(self, host_ns: int) -> float:
        """Give the share of the device's seen idleness that was real.

        Short kernels end while a look holds the job up, and other streams are not asked. NVML sees all
        kernels. Without it, the looks' second answers tell how many queues a look drains.
        """
        if not self.has_nvml:
            # Each such moment drains the same share of the queues that have work, the unseen first one too.
            draining = sum(self._drained) / max(len(self._drained), _FEWEST_SECOND_ANSWERS)
            missed_ns = self._queued_ns * draining / max(_LEAST_SURVIVING, 1 - draining)
            return max(0.0, 1 - missed_ns / max(1, host_ns))
        idle = 1 - self._busy_ns / max(1, self._watched_ns)
        by_nvml = 1 - statistics.fmean(self._gpu[_UTILIZATION]) / 100
        return by_nvml / idle if idle > by_nvml + _NVML_MARGIN else 1.0


def _corrected(looks: list[StepLook]) -> list[StepLook]:
    return _with_operators_ends(_where_they_were_due(looks))


def _where_they_were_due(looks: list[StepLook]) -> list[StepLook]:
    """Move the looks that a run of tiny operators put off until the next long one.

    They were due in that run, whose lines the looks that did get through in it tell.
    """
    through = [look for look in looks if look.was_put_off and look.is_host]
    if len(through) < _FEWEST_STEPS:
        return looks
    return [
        through[index % len(through)]._replace(step=look.step, ns=look.ns)
        if look.was_put_off and not look.is_host
        else look
        for index, look in enumerate(looks)
    ]


def _with_operators_ends(looks: list[StepLook]) -> list[StepLook]:
    """Give back to operators the looks that came in their last moment, and so seemed to find Python.

    At least as many come then as in the moment before, where they can be told.
    """
    owed = Counter(look.line for look in looks if look.is_near_an_end)
    corrected = []
    for look in looks:
        if look.is_host and owed[look.line] and look.blame <= Blame.IF_DOMINANT and not look.setting:
            owed[look.line] -= 1
            look = look._replace(is_host=False, blame=Blame.NONE)
        corrected.append(look)
    return corrected


def _cleared_up(looks: list[StepLook]) -> list[StepLook]:
    """Settle the unclear looks: they count as an operator's, unless their line was all but never seen in one.

    A long operator is the likelier place to lose a core in, so clear looks are no fair sample of the rest.
    """
    on_host: defaultdict[CodeLocation | None, list[StepLook]] = defaultdict(list)
    in_operators = Counter[CodeLocation | None]()
    for look in looks:
        if look.is_host:
            on_host[look.line].append(look)
        elif not look.is_unclear:
            in_operators[look.line] += 1
    cleared = []
    for index, look in enumerate(looks):
        alike = on_host[look.line]
        is_typical = len(alike) >= _HOST_LOOKS_PER_OPERATOR * (in_operators[look.line] + 0.5)
        if look.is_unclear and is_typical:
            look = alike[index % len(alike)]._replace(step=look.step, ns=look.ns)
        cleared.append(look)
    return cleared


def _without_stalls(looks: list[StepLook]) -> list[StepLook]:
    """Drop the looks of a single step that is far longer than the others, as by a full collection.

    Such a step must not stand for all.
    """
    lengths = Counter[int]()
    for look in looks:
        lengths[look.step] += 0 if look.in_part else look.ns
    if len(lengths) < _FEWEST_STEPS:
        return looks
    (longest, length), (_, second) = lengths.most_common(2)
    if length > max(STALL_RATIO * second, second + _ONE_OFF_NS):
        return [look for look in looks if look.step != longest]
    return looks


def _by_line(looks: list[StepLook]) -> dict[CodeLocation, list[StepLook]]:
    by_line: defaultdict[CodeLocation, list[StepLook]] = defaultdict(list)
    for look in looks:
        if look.line is not None:
            by_line[look.line].append(look)
    return by_line


def _blamed(looks: list[StepLook], total: float) -> list[StepLook]:
    """Those of one line's looks that count against it. A setting answers for its own."""
    on_host = [look for look in looks if look.is_host and not look.setting]
    for blame, share in _BLAMED_FROM.items():
        if sum(look.ns for look in on_host if look.blame >= blame) >= share * total:
            return on_host
    return [look for look in on_host if look.blame == Blame.SURE]


def _recurring(blamed: list[StepLook], looks: list[StepLook]) -> list[StepLook]:
    """Give a line's blamed looks if they come from enough of the steps that `looks` cover, or else none."""
    steps = len({look.step for look in blamed})
    return blamed if steps >= _FEWEST_STEPS or (steps and steps >= len({look.step for look in looks})) else []


def _line(
    place: CodeLocation, own: list[StepLook], blamed: list[StepLook], collecting: int, scales: _Scales
) -> StepLine:
    excess = sum(look.ns for look in blamed)
    rest = sum(look.ns for look in own if look.is_host) - excess
    time, host = sum(look.ns for look in own) // 1000, round(excess * scales.blamed + rest * scales.rest)
    line = StepLine(place.kind, well_formed(place.name), well_formed(place.file), place.line, time, host)
    if not round(excess * scales.blamed):
        return line
    return line._replace(
        excess=round(excess * scales.blamed),
        collecting=round(collecting * scales.rest),
        since=min(look.step for look in blamed),
    )
