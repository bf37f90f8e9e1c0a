"""The figures of `profile`, under the names that `--json` gives them."""

from __future__ import annotations

from msgspec import Struct

from ..._interop.traces.collectives import CollectiveWaits
from ..._interop.traces.summary import TimeSplit
from ..schema import Finding


class TraceFacts(Struct, frozen=True):
    """The facts of one trace file.

    `steps` are the numbers of its whole steps, which take `step_seconds` together.
    """

    path: str
    rank: int | None
    events: int
    steps: list[int]
    step_seconds: float | None


class DeviceTimes(TimeSplit, frozen=True):
    """How a device's time splits, from its first event to its last.

    `steps` has the same over the profiler's whole steps.
    """

    name: str
    model: str | None
    rank: int | None
    steps: TimeSplit | None

    @property
    def headline(self) -> TimeSplit:
        return self.steps or self


class CallTime(Struct, frozen=True):
    """The total time and number of calls of one kernel, copy or operator."""

    name: str
    seconds: float
    calls: int


class IdleCause(Struct, frozen=True):
    """Idle time, as a mean over devices, and what the host did meanwhile. `line` is that of the `def`."""

    kind: str
    name: str | None
    function: str | None
    file: str | None
    line: int | None
    seconds: float


class TraceProfile(Struct, frozen=True):
    """All that `profile` says of some traces."""

    traces: list[TraceFacts]
    devices: list[DeviceTimes]
    idle: list[IdleCause]
    kernels: list[CallTime]
    copies: list[CallTime]
    operators: list[CallTime]
    ranks: list[CollectiveWaits]
    findings: list[Finding]
    notes: list[str]


def computing(devices: list[DeviceTimes]) -> list[DeviceTimes]:
    """The devices that findings are about. One that only took part in copies says nothing of the job."""
    return [each for each in devices if each.compute_seconds or each.communication_seconds] or devices


def mean_split(devices: list[DeviceTimes]) -> TimeSplit:
    splits = [device.headline for device in computing(devices)]
    return TimeSplit(
        *(sum(getattr(split, name) for split in splits) / len(splits) for name in TimeSplit.__struct_fields__)
    )
