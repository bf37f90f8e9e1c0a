"""The records that a journal holds.

`docs/journal.md` describes the format; stored journals must stay readable.

Times are whole microseconds. `at` counts from the attempt's origin on that rank's monotonic clock.
Step numbers count finished optimizer steps.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from msgspec import Struct

FORMAT_VERSION = 2
CAUSE_RANKS = 64  # the ranks that send their causes to rank zero
GARBAGE_COLLECTION = "garbage_collection"  # a kind of `CauseTime`, and a finding

FIT = "fit"  # the stage that trains; the others are "validate", "test" and "predict"

# "exited" is a `SystemExit` whose code is not known.
Ending = Literal["completed", "failed", "preempted", "interrupted", "exited"]
# "lost_peer" is an error that another rank's end caused.
ExitKind = Literal["exception", "out_of_memory", "preempted", "lost_peer", "killed"]
# How a survey tells the host's time from the device's. Empty where it cannot.
SurveyMethod = Literal["cpu", "cuda", "jax", ""]
Setting = str | int | float | bool | None


class _Tagged(Struct, tag_field="type", omit_defaults=True, gc=False):
    pass


class StageTotals(Struct, frozen=True, gc=False):
    """Where the time of one stage went, for the report of the fit that it ran beside."""

    stage: str
    status: str
    origin: float  # Unix time of its call
    totals: dict[str, int]  # by category
    samples: int | None = None
    samples_are_guessed: bool = False


class Start(_Tagged, tag="start"):
    """Identifies the attempt and the rank. It is the first line of every journal file."""

    version: int
    run_name: str
    token: str  # this attempt's, on this rank
    origin: float  # Unix time of `at` = 0
    rank: int = 0
    world_size: int = 1
    host: str = ""
    pid: int = 0
    process: str = ""  # tells this process from a later one with its pid
    framework: str = ""
    fingerprint: str = ""  # a hash that tells the fits of one scheduler job apart
    max_downtime_seconds: float = 86400.0
    rival: str = ""  # the token of an attempt under this name that was still running
    labels: dict[str, str] = {}  # as the user gave them
    oom_kills: tuple[int, int] | None = None  # the control group's inode, and the kernel's kills in it so far
    automatic_labels: dict[str, str] = {}  # the scheduler job, account and partition; a tuner trial
    pod: str = ""  # the container's own host name, where `host` is the Kubernetes node under it
    stage: str = FIT  # in any other, a step is a batch
    beside: str = ""  # for a stage, the token of the fit's attempt that came before it in its process
    stages_before: list[StageTotals] = []  # for a fit, those that came before it in its process
    resume_step_is_unknown: bool = False  # its steps count from 0, and compare with no other attempt's


class Begin(_Tagged, tag="begin"):
    """Records that training is about to run from `step`."""

    step: int
    settings: dict[str, Setting] = {}


class Settings(_Tagged, tag="settings"):
    """Records settings that were learnt after `Begin`."""

    settings: dict[str, Setting]


class Phase(Struct, array_like=True, gc=False):
    """Time in a category that has no column. `offset` counts from the start of its row."""

    row: int
    category: str
    offset: int
    duration: int


class Column(Struct, array_like=True, gc=False):
    """One named value for each row."""

    name: str
    values: list[int]


class Steps(_Tagged, tag="steps"):
    """The times of consecutive steps, as rows.

    A row holds all time from the end of one step to the end of the next.

    `compute`, `data`, `other`, `wait` and the phases add up to the row. An empty column is all zeros.
    """

    at: int
    step: int  # steps finished before the first row
    compute: list[int]
    data: list[int] = []
    other: list[int] = []
    wait: list[int] = []  # for slower ranks; only in reduced rows
    sync: list[int] = []  # the part of `compute` that was blocked in collectives
    phases: list[Phase] = []
    stride: int = 1  # steps that each row finishes; 0 for the row still open
    batches: int = 1  # micro-batches that each row accumulated
    sizes: list[int] = []  # each row's work, such as its tokens; one value stands for all; 0 is unknown
    parts: list[Column] = []  # of `compute`, such as the rollout; `parts.py` has the names
    tallies: list[Column] = []  # of the rollouts in each row


class Beat(_Tagged, tag="beat"):
    """A sign of life, with the row still open. Any later `Steps`, `Beat` or `End` supersedes it."""

    open: Steps
    clock_shift: float = 0.0  # seconds by which the wall clock has jumped since `origin`


class End(_Tagged, tag="end"):
    """Records how an attempt ended, with the time after its last step."""

    status: Ending
    open: Steps
    error: str = ""  # the exception's type, never its text
    clock_shift: float = 0.0
    cpu_wait: float = 0.0  # the share of its time in which the training thread waited for a processor
    amounts: dict[str, float] = {}  # of a stage, whose ranks may run different numbers of batches
    cpu_busy: float = 0.0  # the share of its time in which the training thread ran


class Exit(_Tagged, tag="exit"):
    """How a rank ended, unless it was in good order. Rank zero also records the first of the other ranks'."""

    rank: int
    host: str
    kind: ExitKind
    error: str = ""  # the exception's type
    time: float = 0.0  # Unix time on that host; 0 for a rank that was found gone


class Spread(NamedTuple):
    """The count, total and extremes of a repeated duration."""

    samples: int
    total: int
    shortest: int
    longest: int


class Window(_Tagged, tag="window"):
    """One rank's figures for the `steps` steps that end at `step`. Its rows precede it."""

    step: int
    steps: int
    at: int
    time: int  # those steps with their waits for input and ranks
    samples: float | None = None  # amounts in the batches that this rank's step was given
    tokens: float | None = None
    flops: float | None = None
    values: dict[str, float] = {}  # by metric key
    timers: dict[str, int] = {}
    inputs: dict[str, Spread] = {}  # such as "train/blocked"
    positions: float | None = None  # in `input_ids`, where a mask was seen; `tokens` is then its sum


class Scalars(_Tagged, tag="scalars"):
    """Values that belong to one step rather than a window: an evaluation's results, an epoch's totals."""

    at: int
    step: int
    values: dict[str, float]
    epoch: bool = False


class TimerRange(NamedTuple):
    """A timer's least and greatest total over the ranks, and which ranks had them."""

    shortest: int
    longest: int
    shortest_rank: int
    longest_rank: int
    ranks: int


class Reduced(_Tagged, tag="reduced"):
    """Means over ranks, which stand in for rank zero's own rows and window up to the same step."""

    ranks: int  # how many took part
    rows: list[Steps] = []
    window: Window | None = None
    timers: dict[str, TimerRange] = {}
    open: Steps | None = None  # after the last step, once the ranks have ended
    lead: int = 0  # how much earlier than rank zero the first rank started
    slowest: list[tuple[int, int]] = []  # (step, longest compute of any rank), where far above the mean
    missing: list[int] = []  # the first few
    amounts: dict[str, float] = {}  # the means of those in the ranks' `End`, if all have given them


class RankSums(_Tagged, tag="ranks"):
    """Each rank's sums since the last such record. Lists go by rank; None is a rank that gave nothing."""

    step: int
    at: int
    rows: list[int] = []  # rows compared across ranks
    time: int = 0  # those rows, with their waits
    lag: list[int] = []  # own time above the middle rank's
    spikes: list[int] = []  # the part of `severe_lag` in rows that it held up like a stall
    data_lag: list[int] = []  # the part of `late_lag` that was spent on input
    timers: dict[str, list[int | None]] = {}
    late: list[int] = []  # rows in which it was clearly behind the middle rank
    late_lag: list[int] = []  # its lag in those
    severe: list[int] = []  # those of them in which it was behind by over half a step
    severe_lag: list[int] = []
    other_lag: list[int] = []  # the part of `late_lag` that was spent between steps
    chores: int = 0  # rank zero's small extra time between steps, which counts as no lag


class Roster(_Tagged, tag="roster"):
    """Each rank's host and device UUID. Lists go by rank, and an entry is empty where unknown."""

    hosts: list[str]
    device_uuids: list[str] = []


class Device(Struct, omit_defaults=True, gc=False):
    """One accelerator's readings in a hardware sample."""

    kind: str  # "gpu" or "tpu"
    index: int
    values: dict[str, float]  # by the last part of the metric key
    uuid: str = ""


class System(_Tagged, tag="system"):
    """One host's hardware sample, or the means of several, whose `at` is the mean too."""

    at: int
    step: int
    host: str
    rank: int
    values: dict[str, float] = {}  # by metric key
    devices: list[Device] = []
    samples: int = 1
    ranges: dict[str, tuple[float, float]] = {}  # least and most; a device's keys go without its index


class Pipeline(_Tagged, tag="pipeline"):
    """An input pipeline's own statistics by metric key, cumulative over the attempt."""

    at: int
    step: int
    values: dict[str, float]
    rank: int = 0


class Event(_Tagged, tag="event"):
    """Something notable that happened at a step, such as "hang", "non_finite_loss" or "clash"."""

    at: int
    step: int
    name: str
    message: str
    rank: int = 0
    detail: str = ""
    seconds: float = 0.0  # of one that lasted, such as a suspension, which ended at `at`
    behind: int | None = None  # in a verdict on a hang, the one rank that holds the others up


class CauseTime(NamedTuple):
    """The `time` of `category` that went to one line, hook or recompile, or to the garbage collector."""

    category: str
    kind: str
    name: str
    file: str
    line: int
    time: int


class Causes(_Tagged, tag="causes"):
    """The causes of lost time that one rank has found since its last such record."""

    at: int
    step: int
    rank: int = 0
    found: list[CauseTime] = []
    pauses: list[tuple[int, int]] = []  # (step, time) of the garbage collector's longest
    bursts: int = 0  # of sampling


class Profile(_Tagged, tag="profile"):
    """Where one rank's time went in the steps from `since` to `step`, during a slowdown."""

    since: int
    step: int
    rank: int = 0
    found: list[CauseTime] = []


class TracedStep(Struct, omit_defaults=True, gc=False):
    """A mean step of one rank's trace. Communication and copies count where no compute ran beside them."""

    has_device: bool
    busy: int  # the device had work running or queued; without a device, an operator ran
    communication: int = 0
    copies: int = 0
    host_copies: int = 0  # the part of `copies` that went to or from the host
    costliest: list[tuple[str, float]] = []  # kernels, or else operators, with their shares


class TraceNews(_Tagged, tag="trace"):
    """How a trace of the `steps` steps after `first_step` stands on one rank."""

    at: int
    state: Literal["ordered", "refused", "kept", "timed"]
    request: int = 0  # the id of the command's request, or 0 for a slowdown
    rank: int = 0
    first_step: int = 0
    steps: int = 0
    file: str = ""  # inside the run's folder
    reason: str = ""  # why it was refused
    figures: TracedStep | None = None
    usual: int = 0  # the `compute` of a row just before, without the profiler
    before: int = 0  # once it is timed: a median row before the trace, and after it
    after: int = 0
    is_slower: bool = False


class StepLine(NamedTuple):
    """The productive `time` in which one line or hook was running."""

    kind: str
    name: str
    file: str
    line: int
    time: int
    host: int  # the device's idle time that is charged to it
    excess: int = 0  # the part of `host` that a healthy step would not need
    collecting: int = 0  # beside an `excess`, the garbage collections that it set off
    since: int = 0  # the step in which its `excess` was first seen

    def scaled(self, factor: float) -> StepLine:
        time, host, excess, collecting = (round(part * factor) for part in self[4:8])
        return self._replace(time=time, host=host, excess=excess, collecting=collecting)


class Survey(_Tagged, tag="survey"):
    """How one rank's productive `time` since its last such record splits, by its latest survey."""

    at: int = 0
    step: int = 0
    rank: int = 0
    method: SurveyMethod = ""
    looks: int = 0  # that no earlier record has counted
    time: int = 0
    host: int = 0  # in which the device had no work, or on a CPU no operator ran
    lines: list[StepLine] = []
    settings: dict[str, int] = {}  # the part of `host` that a slow setting took
    gpu: dict[str, float] = {}  # NVML's means during the survey, in percent


class Note(_Tagged, tag="note"):
    """A sentence for the report's reader on why a figure is absent or estimated."""

    text: str


class Dropped(_Tagged, tag="dropped"):
    """Records lost so far in this attempt, by sink name or "journal"."""

    counts: dict[str, int]


class Carried(_Tagged, tag="carried"):
    """The run's totals as the restored checkpoint knew them. Used only where its journals are gone."""

    run_id: str
    token: str  # of the attempt that saved it
    step: int
    saved: float  # Unix time
    totals: dict[str, int]
    attempts: list[tuple[str, int | None, int | None]]  # status, start step, end step


JournalRecord = (
    Start
    | Begin
    | Settings
    | Steps
    | Beat
    | End
    | Exit
    | Window
    | Scalars
    | Reduced
    | RankSums
    | Roster
    | System
    | Pipeline
    | Event
    | Causes
    | Profile
    | Survey
    | TraceNews
    | Note
    | Dropped
    | Carried
)
