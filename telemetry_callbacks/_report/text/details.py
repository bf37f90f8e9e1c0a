"""What `report` shows beyond the summary: timers, input, hardware and rolling windows."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import UNSET

from ..._core import categories
from ..._core.text import byte_size, counted, duration
from ..schema import Figures
from .lines import Line, labelled, number, shortened
from .phrases import category_name, split_name

_MAX_TIMERS = 20
_WINDOW_NAMES = {3600: "hour", 86400: "day", 604800: "week"}
_PERCENTAGES = {
    "system/cpu_percent": "CPU",
    "system/memory_percent": "memory",
    "system/gpu/utilization_percent": "GPU",
    "system/gpu/memory_percent": "GPU memory",
    "system/tpu/utilization_percent": "TPU",
    "system/tpu/memory_percent": "TPU memory",
}


def detail_sections(report: Figures, width: int) -> list[list[Line]]:
    facts = [*_checkpoints(report, width), *_hardware(report, width), *_ray(report, width)]
    return [_rolling(report), _timers(report), _input(report), facts]


def table(rows: Sequence[Sequence[str]]) -> list[Line]:
    """Lay out a table. The first row is the heading. The first column is aligned left, and the rest right."""
    rows = [rows[0], *([f"  {row[0]}", *row[1:]] for row in rows[1:])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    texts = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return [Line(text.rstrip(), "" if index else "bold") for index, text in enumerate(texts)]


def _rolling(report: Figures) -> list[Line]:
    rows = [["Rolling windows", "goodput", "of", "largest badput"]]
    for window in [] if report.rolling is UNSET else report.rolling:
        if window.goodput is not None:
            name, seconds = next(item for item in window.seconds.items() if item[0] != categories.PRODUCTIVE)
            name = category_name(name, report.compiler_ran, report.stage)
            badput = f"{shortened(name)} {seconds / window.wall_seconds:.1%}"
            label = f"last {_WINDOW_NAMES[window.window_seconds]}"
            rows.append([label, f"{window.goodput:.1%}", duration(window.wall_seconds), badput])
    return table(rows) if rows[1:] else []


def _timers(report: Figures) -> list[Line]:
    timers = sorted(report.timers.items(), key=lambda item: -item[1].max_seconds)
    if not timers:
        return []
    several = any(attempt.world_size not in (None, 1) for attempt in report.attempts)
    rows = [["Timers", "min", "on rank", "max", "on rank"] if several else ["Timers", "total"]]
    for name, timer in timers[:_MAX_TIMERS]:
        least = [duration(timer.min_seconds), str(timer.min_rank)]
        most = [duration(timer.max_seconds), str(timer.max_rank)]
        rows.append([shortened(name), *least, *most] if several else [shortened(name), most[0]])
    more = len(timers) - _MAX_TIMERS
    return table(rows) + ([Line(f"  and {more} more in --json")] if more > 0 else [])


def _input(report: Figures) -> list[Line]:
    rows = [["Input, per batch", "avg", "min", "max", "total"]]
    for split in ("train", "validation"):
        figures = report.input.get(split, {})
        for part in ("blocked", "transfer", "compute", "first_batch"):
            if f"{part}_total_seconds" in figures:
                times = (duration(figures[f"{part}_{statistic}_seconds"]) for statistic in rows[0][1:])
                rows.append([f"{split_name(split, report)} {part.replace('_', ' ')}", *times])
    return table(rows) if rows[1:] else []


def _ray(report: Figures, width: int) -> list[Line]:
    figures = {key: value for key, value in report.input.get("ray", {}).items() if value is not None}
    parts = [
        f"{key.removesuffix('_total_seconds')} {duration(value)}"
        for key, value in figures.items()
        # The table of input has the waits and the time between them, as training met them.
        if key.endswith("_total_seconds") and not key.startswith(("blocked", "training", "first_batch"))
    ]
    if "spilled_bytes" in figures:
        parts.append(f"spilled {byte_size(figures['spilled_bytes'])}")
    return labelled("Ray Data", ", ".join(parts), width)


def _checkpoints(report: Figures, width: int) -> list[Line]:
    figures = report.checkpoints
    if figures.save_seconds is None:
        return []
    text = (
        f"{counted(figures.saves, 'save')} of {duration(figures.save_seconds)}, "
        f"one in {counted(max(1, figures.interval_steps or 0), 'step')}"
    )
    if best := figures.advice:
        interval = counted(best.interval_steps, "step")
        between = duration(best.seconds_between_failures)
        text += (
            f". With a failure every {between}, one in {interval} is best, "
            f"and would have saved {duration(best.seconds_saved)}"
        )
    return labelled("Checkpoints", text, width)


def _hardware(report: Figures, width: int) -> list[Line]:
    hardware = report.hardware
    readings = {key: value for key, value in hardware.readings.items() if value.mean is not None}
    parts = [
        f"{name} {readings[key].mean:.0f}% (peak {readings[key].max:.0f}%)"
        for key, name in _PERCENTAGES.items()
        if key in readings
    ]
    if memory := readings.get("system/process_memory_bytes"):
        parts.append(f"process memory up to {byte_size(memory.max)}")
    if power := readings.get("system/gpu/power_watts"):
        parts.append(f"{number(power.mean or 0)} W per GPU")
    if hardware.energy_joules:
        parts.append(f"{number(hardware.energy_joules / 3.6e6)} kWh")
    hosts = f"{len(hardware.hosts)} hosts: " if len(hardware.hosts) > 1 and parts else ""
    return labelled("Hardware", hosts + ", ".join(parts), width)
