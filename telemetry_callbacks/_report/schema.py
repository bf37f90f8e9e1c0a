"""The figures of a report, as one frozen struct for each section.

Each field is a key of `report --json`, in the same order, and `docs/report.md` explains it.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

from msgspec import UNSET, Struct, UnsetType, structs

from .._core.records import Setting
from .._ledger.first_cause import FirstCause

_T = TypeVar("_T")


class Cause(Struct, frozen=True):
    """Where some of a finding's seconds went. `kind` is "line", "callback", "logger", "recompile", ..."""

    kind: str
    name: str
    file: str | None = None
    line: int | None = None
    seconds: float | None = None


class Finding(Struct, frozen=True):
    """One thing worth fixing.

    `seconds` is what a fix could win, which no other finding promises too; None where it is unknown.
    `start_step` and `end_step` are None for a finding on the whole run.
    """

    category: str
    seconds: float | None
    title: str
    evidence: str
    advice: str
    start_step: int | None = None
    end_step: int | None = None
    causes: list[Cause] = []


class ProgressFigures(Struct, frozen=True):
    """The run's plan, and what finishing it takes."""

    total_steps: int | None
    remaining_steps: int | None
    remaining_seconds: float | None
    remaining_cost: float | None
    is_lower_bound: bool | None  # saves or evaluations may come, and none has been timed yet


class Interval(Struct, frozen=True):
    """The Unix times between which a narrowed report counts."""

    since: float
    until: float


class AttemptFigures(Struct, frozen=True):
    """One start of the job. One that is known only from a checkpoint has only the first three fields."""

    status: str
    start_step: int | None
    end_step: int | None
    start_time: float | None = None
    wall_seconds: float | None = None
    seconds: dict[str, float] | None = None
    world_size: int | None = None
    host: str | None = None
    error: str | None = None
    cause: FirstCause | None = None


class DisruptionFigures(Struct, frozen=True):
    """What the end of one attempt cost, in all and by category."""

    attempt: int
    status: str
    cost_seconds: float
    seconds: dict[str, float]


class StepTimeFigures(Struct, frozen=True):
    """How long steps took after warm-up, with their waits for input and ranks. All None without a step."""

    median_seconds: float | None = None
    p90_seconds: float | None = None
    p95_seconds: float | None = None
    p99_seconds: float | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None
    mean_seconds: float | None = None
    deviation_seconds: float | None = None
    typical_compute_seconds: float | None = None


class KeptTrace(Struct, frozen=True):
    """A profiler's trace of a few steps. The costliest kernels, or else operators, come with their shares."""

    reason: str  # "request" or "slowdown"
    start_step: int
    end_step: int
    files: list[str]  # inside the run's folder, one for each rank
    kernels: dict[str, float | None]
    operators: dict[str, float | None]


class StepBreakdown(Struct, frozen=True):
    """Estimates of parts of `productive`. Each is None where it was not measured."""

    host_seconds: float | None = None  # the device had no work, or on a CPU no operator ran
    communication_seconds: float | None = None  # that no compute overlapped
    copy_seconds: float | None = None  # likewise
    gpu_utilization: float | None = None  # these three run from 0 to 1
    tensor_core_activity: float | None = None
    flop_utilization: float | None = None
    on_device: bool = False  # whether `host_seconds` is a device's idle time
    small_model: bool = False  # the host's time is that of calling operators which are soon done
    sources: dict[str, str] = {}  # how each was measured, by its key
    lines: list[Cause] = []  # where the step's time goes, largest first
    traces: list[KeptTrace] = []


class ThroughputFigures(Struct, frozen=True):
    """Rates of work while stepping, and of kept work over the whole run."""

    samples_per_second: float | None
    tokens_per_second: float | None
    tokens_per_second_per_device: float | None
    tflops_per_second_per_device: float | None
    mfu: float | None
    end_to_end_samples_per_second: float | None
    end_to_end_tokens_per_second: float | None
    end_to_end_tflops_per_second_per_device: float | None
    end_to_end_mfu: float | None
    samples: int | None
    tokens: int | None
    padding_fraction: float | None
    sources: dict[str, str]  # where "samples" and "tokens" came from, such as "loader" or "mask"
    guessed: list[str]  # those of the two that are a guess, or are disputed. They decide nothing


class SavingAdvice(Struct, frozen=True):
    """The interval between saves that loses least to saves and failures together."""

    seconds_between_failures: float
    interval_seconds: float
    interval_steps: int
    seconds_saved: float


class CheckpointFigures(Struct, frozen=True):
    """The saves of the attempts that have journals."""

    saves: int
    failed_saves: int
    save_seconds: float | None
    interval_steps: int | None
    last_step: int | None
    failures: int
    advice: SavingAdvice | None


class CostFigures(Struct, frozen=True):
    """What the run cost, in the currency of `cost_per_device_hour`."""

    per_device_hour: float
    total: float | None
    allocated: float | None
    badput: float | None
    by_category: dict[str, float]


class ModelFigures(Struct, frozen=True):
    """The model's size and its latest loss."""

    parameter_count: float | None
    last_loss: float | None


class TimerFigures(Struct, frozen=True):
    """One timer's total on the rank with the least, and on the rank with the most."""

    min_seconds: float
    max_seconds: float
    min_rank: int
    max_rank: int
    ranks: int


class StragglerFigures(Struct, frozen=True):
    """A rank that held the others up."""

    rank: int
    host: str | None
    cause: str
    seconds_lost: float


class ReadingFigures(Struct, frozen=True):
    """One hardware metric, over all hosts and devices."""

    mean: float | None
    min: float
    max: float


class HardwareFigures(Struct, frozen=True):
    """What the hosts and devices reported. `readings` go by metric key."""

    hosts: list[str]
    energy_joules: float | None
    readings: dict[str, ReadingFigures]


class EventFigures(Struct, frozen=True):
    """Something that happened in the run, such as a hang. `time` is Unix time."""

    name: str
    attempt: int
    step: int
    rank: int
    time: float
    message: str


class StageFigures(Struct, frozen=True):
    """A validation, test or prediction that ran beside the fit. Its rate is over its whole wall time."""

    stage: str
    status: str
    start_time: float
    wall_seconds: float
    seconds: dict[str, float]
    samples: int | None
    samples_per_second: float | None
    samples_are_guessed: bool


class RollingWindow(Struct, frozen=True):
    """Where the run's last `window_seconds` went."""

    window_seconds: int
    wall_seconds: float
    goodput: float | None
    seconds: dict[str, float]


class PartFigures(Struct, frozen=True):
    """A productive part of the steps, such as the rollout. Its time includes that of its `members`."""

    name: str
    seconds: float
    share: float  # of the steps' compute
    steps: int  # that held it
    members: list[PartFigures]


class GenerationFigures(Struct, frozen=True):
    """What the rollouts made. Lengths are in tokens, and the wait is estimated from them."""

    tokens_per_second: float | None
    mean_length: float
    longest_length: float  # in one rank's rollout, on average
    wait_for_longest_seconds: float | None
    wait_for_longest_share: float | None  # of the rollouts' time


class StepParts(Struct, frozen=True):
    """How the steps' compute divides, as the mean over ranks."""

    parts: list[PartFigures]
    rest_seconds: float
    rest_share: float
    generation: GenerationFigures | None


class Figures(Struct, frozen=True, kw_only=True):
    """All that a report says of a run."""

    run_name: str
    run_dir: str | None
    run: int
    runs_in_folder: int
    labels: dict[str, str]
    stage: str
    status: str
    framework: str | None
    world_size: int
    steps: int
    wall_seconds: float
    goodput: float | None
    seconds: dict[str, float]  # by category, largest first
    allocated_seconds: float
    allocated_goodput: float | None
    elapsed_seconds: float
    elapsed_goodput: float | None
    progress: ProgressFigures
    compiler_ran: bool
    interval: Interval | None = None
    device_seconds: float | None
    attempts: list[AttemptFigures]
    stages: list[StageFigures]
    disruptions: list[DisruptionFigures]
    disruption_cost_seconds: float | None
    step_time: StepTimeFigures
    step_breakdown: StepBreakdown
    throughput: ThroughputFigures
    checkpoints: CheckpointFigures
    cost: CostFigures | None
    model: ModelFigures
    step_parts: StepParts | None = None
    timers: dict[str, TimerFigures]
    stragglers: list[StragglerFigures]
    input: dict[str, dict[str, float]]  # by split, then by the last part of the metric key
    hardware: HardwareFigures
    events: list[EventFigures]
    findings: list[Finding] = []
    settings: dict[str, Setting]
    dropped_records: int
    skipped_lines: int
    notes: list[str]
    rolling: list[RollingWindow] | UnsetType = UNSET  # only `report --rolling` has this key


def without_non_finite(figures: _T) -> _T:
    """Put None in place of each NaN and infinity, at any depth, because JSON has neither."""
    finite: _T = _finite(figures)
    return finite


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Struct):
        return structs.replace(value, **_finite(structs.asdict(value)))
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list) else value
