"""What the training thread appends to its timeline, for the recorder.

With an asynchronous device, an event's `marker` tells when the device got there. The recorder takes an event,
and those after it, only then. A value is a number, a tensor that nothing changes any more, a function that
gives one, or None; the recorder has it read into a float on another thread.
"""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

from msgspec import Struct

from ..._core.clock import Marker
from ..._core.records import JournalRecord

State = int | str  # see `timeline.py`


class WindowTimers(Protocol):
    """The user's timers over one window."""

    def ready(self) -> bool: ...

    def microseconds(self) -> dict[str, int]: ...


class Switch(Struct, gc=False):
    """Says that `state` begins at `ns` on the host's clock."""

    state: State
    ns: int
    marker: Marker | None = None


class _Unmarked(Struct, gc=False):
    marker: ClassVar[None] = None


class BatchEnd(Struct, gc=False):
    """A training batch's loss and amounts.

    It follows the switch out of that batch. The first five fields are values.
    """

    loss: Any
    samples: Any
    tokens: Any
    flops: Any
    positions: Any  # in `input_ids`, where a mask gave the tokens
    size: float | None  # a measure of its work that is no guess, where it has no tokens
    step: int | None  # optimizer steps finished now, or None while gradients accumulate
    loss_factor: float = 1.0  # undoes the framework's division for accumulation
    loss_is_mean: bool = False  # over the epoch so far, and so no batch's own loss
    marker: Marker | None = None  # where the switch's marker does not cover the loss


class StepEnd(_Unmarked):
    """Says that the last batch turned out to bring the finished steps to `step`."""

    step: int


class Renumber(_Unmarked):
    """Says that the count of finished steps jumps to `step`, with no batch."""

    step: int


class InputTime(_Unmarked):
    """One duration for the input statistics called `name`."""

    name: str  # such as "train/first_batch"
    ns: int


class PartChange(_Unmarked):
    """Says that from the last switch on, compute belongs to this productive part, or to none."""

    name: str | None


class PartTallies(_Unmarked):
    """What a rollout made, under the names in `parts.py`."""

    tallies: dict[str, int]


class SideTime(_Unmarked):
    """Time of a part's member that ran on another thread, perhaps beside other members."""

    name: str
    ns: int


class Entry(_Unmarked):
    """A journal record that keeps its place among the rows."""

    record: JournalRecord


class Occurrence(_Unmarked):
    """Something notable, which becomes an event in the journal at the present step."""

    name: str
    message: str
    detail: str = ""
    seconds: float = 0.0  # of one that lasted


class Alive(_Unmarked):
    """Progress that changes no state, for the hang watch."""


class EvaluationBatch(Struct, gc=False):
    """One batch of an evaluation.

    The host worked on it from `since_ns` to `until_ns`, after waiting `blocked_ns` for it.
    """

    blocked_ns: int
    since_ns: int
    until_ns: int
    marker: Marker | None


class Valued(Struct, gc=False):
    """The base of the events that carry named values, which are read once the device reaches `marker`."""

    values: dict[str, Any]
    marker: Marker | None


class Recorded(Valued):
    """The user's values, to be averaged over the window, or over the evaluation that they came in."""

    evaluating: bool


class LoggedLosses(Valued):
    """Losses that the last batch logged, and did not return. They are only checked."""


class StepValues(Valued):
    """Values of the present step, to which the means recorded in an evaluation are added."""


class EpochEnd(Valued):
    """Ends an epoch, with its values."""


class WindowEnd(Valued):
    """Ends a window, with its last values and the user's timers."""

    timers: WindowTimers


PartEvent = PartChange | PartTallies | SideTime
TimelineEvent = PartEvent | (
    Switch | BatchEnd | StepEnd | Renumber | InputTime | Entry | Occurrence | Alive | EvaluationBatch | Valued
)
