"""Who a stretch of time belongs to, as hooks, samples and the collector's watch tell it."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from ..._core.clock import Marker


class CodeLocation(NamedTuple):
    """A piece of code that time is charged to: a line, a hook, a recompile or the garbage collector."""

    kind: str  # "line", "library", "callback", "logger", "recompile" or "garbage_collection"
    name: str
    file: str = ""
    line: int = 0


class Sample(NamedTuple):
    """One look at the training thread, which stands for `ns`."""

    line: CodeLocation | None
    owner: CodeLocation | None  # a hook or the collector, whose time is measured and not sampled
    may_wait: bool  # if this is a fetch and there are workers, it waits for them
    ns: int


class Span(Struct, gc=False):
    """A stretch of time that belongs to a piece of code, or the moment of a sample."""

    what: CodeLocation | Sample
    start_ns: int
    end_ns: int
    marker: Marker | None = None  # the device's work that was queued before it
    may_enclose: bool = False  # phases, or other spans
