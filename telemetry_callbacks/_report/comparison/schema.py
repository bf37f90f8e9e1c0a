"""A comparison's figures. Each field is a key of `compare --json`, which `docs/report.md` explains."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from ..._core.records import Setting
from ..schema import StepTimeFigures, ThroughputFigures


class RunInBrief(Struct, frozen=True):
    """Those of a report's figures that a comparison repeats."""

    run_name: str
    run_dir: str | None
    run: int
    runs_in_folder: int
    status: str
    world_size: int
    compiler_ran: bool
    steps: int
    wall_seconds: float
    goodput: float | None
    step_time: StepTimeFigures
    throughput: ThroughputFigures


class CategoryChange(Struct, frozen=True):
    """One category's seconds in the baselines, as their mean, and in B."""

    category: str
    a_seconds: float
    b_seconds: float
    change_seconds: float
    beyond_noise: bool


class SettingChange(Struct, frozen=True):
    """A setting's value in the first baseline, and in B."""

    a: Setting
    b: Setting


class GateResult(Struct, frozen=True):
    """What `--fail-if-slower` decides, with a sentence for each reason."""

    outcome: Literal["passed", "failed", "inconclusive"]
    limit_percent: float
    reasons: list[str]


class Comparison(Struct, frozen=True, kw_only=True):
    """What changed from the baselines, of which `a` is the first, to `b`."""

    a: RunInBrief
    b: RunInBrief
    baselines: list[RunInBrief]
    unit: str = "step"
    verdict: Literal["slower", "faster", "same", "inconclusive"] = "inconclusive"
    change_percent: float | None = None
    noise_percent: float | None = None
    cause: str | None = None
    training: list[CategoryChange] = []
    start_and_restarts: list[CategoryChange] = []
    settings: dict[str, SettingChange]
    notes: list[str]
    gate: GateResult | None = None
