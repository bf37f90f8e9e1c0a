"""One typical step of a trace, reduced to the blocks that a picture of it can show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .idle import HostActivity
from .spans import TraceWindow, innermost
from .trace import COMMUNICATION, COMPUTE, DEVICE_COPY, HOST_COPY, MEMSET, Trace, TracedDevice

COLUMNS = 1000
_WORK_LANES = {
    "compute": (COMPUTE, MEMSET),
    "communication": (COMMUNICATION,),
    "copy": (HOST_COPY, DEVICE_COPY),
}


class Block(NamedTuple):
    """Neighbouring columns in which the same thing took most time. `fill` is how much of them is covered."""

    column: int
    width: int
    kind: str
    name: str
    fill: float


class StepPicture(NamedTuple):
    """One step of a trace, as lanes of blocks to draw.

    `step` is None where the trace marks no steps, and the picture shows all of it.
    """

    step: int | None
    seconds: float
    lanes: dict[str, list[Block]]


def picture_of_a_step(trace: Trace, device: TracedDevice | None, host: HostActivity) -> StepPicture | None:
    """Draw the step of median length."""
    step = None
    if trace.steps:
        start, end, step = sorted(trace.steps, key=lambda each: each[1] - each[0])[
            (len(trace.steps) - 1) // 2
        ]
    elif device is not None:
        start, end = device.work.starts[0], max(device.work.ends)
    elif host.main is not None and host.main.calls:
        start, end = host.main.calls.starts[0], host.main.calls.ends[-1]
    else:
        return None
    if end - start < 1e-3:
        return None
    window = start, end
    lanes = {}
    if host.main is not None:
        functions = (
            (a, b, ("function", f"{each.name} ({each.file}:{each.line})"))
            for a, b, each in host.main.functions
        )
        lanes["functions"] = _blocks(functions, window)
        calls = (span for thread in host.threads.values() for span in thread.calls)
        lanes["host"] = _blocks(calls, window)
    if device is not None:
        for lane, kinds in _WORK_LANES.items():
            work = ((a, b, (lane, each.name)) for a, b, each in device.work if each.kind in kinds)
            lanes[lane] = _blocks(innermost(work), window)
        lanes["idle"] = _blocks((span[:3] for span in host.idle_spans(device, [window])), window)
    return StepPicture(step, (end - start) / 1e6, {name: blocks for name, blocks in lanes.items() if blocks})


def _blocks(spans: Iterable[tuple[float, float, tuple[str, str]]], window: TraceWindow) -> list[Block]:
    scale = COLUMNS / (window[1] - window[0])
    columns: list[dict[tuple[str, str], float]] = [defaultdict(float) for _ in range(COLUMNS)]
    for start, end, label in spans:
        if end > window[0] and start < window[1]:
            left, right = max(0.0, (start - window[0]) * scale), min(COLUMNS, (end - window[0]) * scale)
            for column in range(int(left), min(COLUMNS, int(right) + 1)):
                columns[column][label] += min(right, column + 1) - max(left, column)
    blocks: list[Block] = []
    for column, shares in enumerate(columns):
        if fill := round(min(1.0, sum(shares.values())), 1):
            kind, name = max(shares, key=shares.__getitem__)
            last = blocks[-1] if blocks else None
            if last is not None and last.column + last.width == column and last[2:] == (kind, name, fill):
                blocks[-1] = last._replace(width=last.width + 1)
            else:
                blocks.append(Block(column, 1, kind, name, fill))
    return blocks
