"""Draws a profile as one page that needs no network and no script."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..._interop.traces import idle as idleness
from ..._interop.traces.step_picture import COLUMNS, Block, StepPicture
from ..._interop.traces.summary import TimeSplit, TraceSummary
from ..html.templates import asset, page_template
from . import phrases
from .build import named_devices, trace_names
from .findings import awaited_rank
from .model import TraceProfile, computing, mean_split

if TYPE_CHECKING:
    import jinja2

MAX_PICTURES = 8
_LANES = {
    "functions": "Function",
    "host": "Host operators",
    "compute": "Compute",
    "communication": "Communication",
    "copy": "Copies",
    "idle": "Idle, by cause",
}
_TONES = {
    "function": "restore",
    "compute": "productive",
    "communication": "straggler",
    "copy": "evaluation",
    idleness.INPUT: "data",
    idleness.SYNC: "stall",
    idleness.OPERATOR: "save",
    idleness.PYTHON: "compilation",
    idleness.QUEUED: "other",
    idleness.UNKNOWN: "other",
    "host_bound": "compilation",
    "exposed_communication": "straggler",
    "blocking_copies": "evaluation",
}


def render_profile(profile: TraceProfile, traces: Sequence[TraceSummary]) -> str:
    return _template().render(
        profile=profile,
        mean=mean_split(profile.devices) if profile.devices else None,
        pictures=list(_pictures(profile, traces))[:MAX_PICTURES],
        waits=phrases.wait_in_words(awaited_rank(profile.ranks), profile.ranks) if profile.ranks else "",
        phrases=phrases,
        parts=_parts,
        block_name=_block_name,
        lanes=_LANES,
        tones=_TONES,
        columns=COLUMNS,
    )


def _pictures(profile: TraceProfile, traces: Sequence[TraceSummary]) -> Iterator[tuple[str, StepPicture]]:
    shown = {device.name for device in computing(profile.devices)}
    for name, _, device in named_devices(traces):
        if device.picture is not None and name in shown:
            yield name, device.picture
    for name, trace in zip(trace_names(traces), traces, strict=True):
        if trace.host_picture is not None:
            yield name if len(traces) > 1 else "Host", trace.host_picture


def _parts(split: TimeSplit) -> list[tuple[str, str, float]]:
    """Each part's name, tone and share."""
    window = split.window_seconds or 1
    return [
        ("Compute", "productive", split.compute_seconds / window),
        ("Exposed communication", "straggler", split.communication_seconds / window),
        ("Exposed copies", "evaluation", split.copy_seconds / window),
        ("Idle", "other", split.idle_seconds / window),
    ]


def _block_name(block: Block) -> str:
    if block.kind in phrases.IDLE_KINDS:
        return phrases.activity_in_words(block.kind, block.name)
    return block.name.removeprefix("void ")


@functools.cache
def _template() -> jinja2.Template:
    styles = asset("page.css") + asset("profile.css", __package__)
    return page_template(asset("profile.html", __package__), styles, [asset("common.js")])
