"""What rank zero tells all ranks about a trace, and what a training thread answers."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from ..._core import categories


class TraceOrder(Struct, frozen=True, array_like=True):
    """Rank zero's order for a trace: each of `ranks` starts its profiler when step `start` ends."""

    request: int  # the id of the command's request, or 0 for a slowdown
    ranks: list[int]
    start: int
    warm_up: int  # steps that run under the profiler before those that count
    steps: int
    stacks: bool = False

    @property
    def category(self) -> str:
        """Where the time that the trace costs is booked."""
        return categories.REQUESTED_TRACE if self.request else categories.SLOWDOWN_TRACE


class Exported(NamedTuple):
    """A training thread's answer that it has traced the `steps` steps after `first_step` into `folder`."""

    order: TraceOrder
    folder: str
    first_step: int
    steps: int
    is_on_cpu: bool


class Refused(NamedTuple):
    """A training thread's answer that it took no trace, with the reason."""

    order: TraceOrder
    reason: str
