"""Writes a profile as one screen of a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.text import duration, fine_duration, printable
from ..._interop.traces.summary import TimeSplit
from ..text.lines import WIDTH, Line, wrapped
from . import phrases
from .findings import awaited_rank, idle_by_kind
from .model import CallTime, DeviceTimes, TraceProfile, mean_split

_MAX_DEVICES = 8
_MAX_CALLS = 4
_MAX_HOST_ONLY_CALLS = 12
_MAX_CAUSES = 3
_NAME_WIDTH = 28
_COLUMNS = {"compute": 8, "exposed comm.": 14, "exposed copies": 15, "idle": 7}


def profile_lines(profile: TraceProfile, width: int = WIDTH) -> list[Line]:
    models = sorted({device.model for device in profile.devices if device.model})
    where = f" on {', '.join(models[:2])}" if models else ""
    most = _MAX_CALLS if profile.devices else _MAX_HOST_ONLY_CALLS
    notes = [line for note in profile.notes for line in wrapped(note, width, "Note: ")]
    sections = [
        [
            *wrapped(
                f"Profile of {phrases.title(profile)}: {phrases.extent(profile)}{where}", width, style="bold"
            ),
            *(_devices(profile.devices) if profile.devices else notes),
        ],
        list(_waits(profile, width)),
        [
            *_calls("Kernels", profile.kernels, most, width),
            *_calls("Host operators, by their own time", profile.operators, most, width),
        ],
        list(_findings(profile, width)),
        notes if profile.devices else [],
    ]
    return [line for section in sections if section for line in (*section, Line(""))][:-1]


def _devices(devices: list[DeviceTimes]) -> Iterator[Line]:
    """Lay out the table of devices, over whole steps.

    One device also gets the window of its events, which other tools report.
    """
    rows = [(device.name, device.headline) for device in devices]
    if len(devices) > _MAX_DEVICES:
        rows.sort(key=lambda row: row[1].compute_seconds)
        rows = [(f"Mean of {len(devices):,}", mean_split(devices)), *rows[:2], *rows[-2:]]
    elif len(devices) == 1 and devices[0].steps:
        rows = [(f"{devices[0].name}, whole steps", devices[0].steps), ("first to last event", devices[0])]
    names = [_cut(name, _NAME_WIDTH) for name, _ in rows]
    column = max(map(len, names))
    headings = " ".join(heading.rjust(width) for heading, width in _COLUMNS.items())
    yield Line(f"  {'':<{column}} {'time':>9} {headings}", "dim")
    for name, (_, split) in zip(names, rows, strict=True):
        yield Line(f"  {name:<{column}} {fine_duration(split.window_seconds):>9} {_shares(split)}")
    if len(devices) > _MAX_DEVICES:
        yield Line("  These are the devices with the least and the most compute. --json has all.", "dim")


def _shares(split: TimeSplit) -> str:
    parts = (split.compute_seconds, split.communication_seconds, split.copy_seconds, split.idle_seconds)
    widths = _COLUMNS.values()
    return " ".join(
        f"{part / (split.window_seconds or 1):>{width}.1%}" for part, width in zip(parts, widths, strict=True)
    )


def _waits(profile: TraceProfile, width: int) -> Iterator[Line]:
    kinds = idle_by_kind(profile.idle)
    total = sum(seconds for _, seconds in kinds)
    parts = [
        f"{duration(seconds)} {phrases.IDLE_KINDS[kind]}" for kind, seconds in kinds if seconds >= total / 100
    ]
    if parts:
        yield from wrapped(", ".join(parts), width, "Idle   ")
    if profile.ranks:
        yield from wrapped(
            phrases.wait_in_words(awaited_rank(profile.ranks), profile.ranks), width, "Ranks  "
        )


def _calls(heading: str, calls: list[CallTime], most: int, width: int) -> Iterator[Line]:
    total = sum(call.seconds for call in calls) or 1
    if calls:
        yield Line(heading, "bold")
    for call in calls[:most]:
        figures = f"  {duration(call.seconds):>9} {call.seconds / total:>6.1%} {call.calls:>7,} x  "
        yield Line(figures + _cut(call.name.removeprefix("void "), max(20, width - len(figures))))


def _findings(profile: TraceProfile, width: int) -> Iterator[Line]:
    if profile.findings:
        yield Line("What to fix first", "bold")
    elif profile.devices:
        yield from wrapped(f"No findings: {phrases.EXAMINED}", width, style="green")
    for place, finding in enumerate(profile.findings, 1):
        worth = f"{finding.title}: up to {duration(finding.seconds or 0)} to win back"
        yield from wrapped(worth, width, f"{place:>3}. ", "bold yellow")
        yield from wrapped(_cut(finding.evidence, 3 * width), width, "     ")
        for cause in finding.causes[:_MAX_CAUSES]:
            yield from wrapped(_cut(phrases.cause_in_words(cause), 2 * width), width, "       * ", "cyan")
        yield from wrapped(finding.advice, width, "     -> ")


def _cut(name: str, width: int) -> str:
    name = printable(name[: width + 1])
    return name if len(name) <= width else name[: width - 3] + "..."
