"""What a check found."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Status = Literal["passed", "failed", "skipped"]


class Figure(Struct):
    """What the library measured beside the truth, and the range in which that counts as right."""

    name: str
    unit: Literal["seconds", "bytes", ""]
    truth: float
    measured: float | None
    least: float
    most: float
    unplanted: float = 0  # the framework's own work, any of which may rightly add to the truth

    @property
    def is_right(self) -> bool:
        return self.measured is not None and self.least <= self.measured <= self.most


class Verdict(Struct):
    """How a check came out: its status, the reason, and the figures that it compared."""

    status: Status
    reason: str
    figures: list[Figure] = []


class Check(Struct):
    """A check's verdict under the check's name, as `doctor` prints it."""

    name: str  # such as "lightning/gpu/time"
    status: Status
    reason: str
    figures: list[Figure] = []


class CheckedDevice(Struct):
    """The device that a suite trains on."""

    kind: str = "cpu"  # or "gpu", "tpu"
    name: str = ""
    cuda_index: int | None = None  # where torch drives it


def exactly(name: str, truth: float, measured: float | None) -> Figure:
    return Figure(name, "", truth, measured, truth, truth)


def judge(reason: str, *figures: Figure) -> Verdict:
    """Pass if all `figures` are right, with `reason`, and fail otherwise."""
    if wrong := [figure.name for figure in figures if not figure.is_right]:
        return Verdict("failed", f"The report is wrong about: {', '.join(wrong)}.", list(figures))
    return Verdict("passed", reason, list(figures))
