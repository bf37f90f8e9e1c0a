"""The training thread's side of the ledger: read the clock and append an event."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from types import CodeType

from ..._core.categories import DATA_LOADING, TRAINING_PREPARATION
from ..._core.clock import DeviceClock, Marker
from .events import PartChange, State, Switch, TimelineEvent
from .owners import CodeLocation, Span

# States that have a column in the journal's rows are numbers. Any other state is its category's name.
OTHER = 0
DATA = 1
TRANSFER = 2
PEERS = 3  # between batches, in a collective
COMPUTE = 4
FORWARD = 5
BACKWARD = 6
OPTIMIZER = 7
SYNC = 8  # inside a batch, blocked in a collective
BACKWARD_SYNC = 9  # the same at the end of the backward pass
BARRIER = 10  # at the step timer's barriers
PHASE = 11  # the recorder's slot for all named states

_MAX_SPANS = 20_000

COMPUTING: frozenset[State] = frozenset({COMPUTE, FORWARD, BACKWARD, OPTIMIZER})
IN_A_COLLECTIVE: frozenset[State] = frozenset({PEERS, SYNC, BACKWARD_SYNC, BARRIER})

_WORDS: dict[State, str] = {
    OTHER: "other",
    DATA: DATA_LOADING,
    TRANSFER: "batch transfer",
    COMPUTE: "the training step",
    FORWARD: "forward",
    BACKWARD: "backward",
    OPTIMIZER: "the optimizer step",
    **dict.fromkeys(IN_A_COLLECTIVE, "a collective"),
}

# One level of the timeline's stack. Its first item is its state, which can change while it is open.
# That of a productive part has the part's name as a second, and SYNC as a third if its waits are its own.
Frame = list[State]


def describe(state: State) -> str:
    return _WORDS.get(state, str(state))


class Timeline:
    """Records what the training thread is doing, as a stack of states: a nested one suspends its parent.

    It is for the training thread alone.
    """

    def __init__(self, now_ns: Callable[[], int]) -> None:
        self.events: deque[TimelineEvent] = deque()
        self.device: DeviceClock | None = None
        self.fetches_use_device = False
        self.is_held = False  # events wait elsewhere, so only the stack has the present state
        self.now_ns = now_ns
        self.step = 0  # optimizer steps finished, which any thread may read
        self.base: Frame = [TRAINING_PREPARATION]
        self.stack: list[Frame] = [self.base]
        self.part: str | None = None  # the innermost productive part, which any thread may read
        self.append = self.events.append
        self.thread, self.native_id = threading.get_ident(), threading.get_native_id()
        # For finding causes. Spans have a queue of their own, since they are no sign of progress.
        self.spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self.hooks: list[
            tuple[CodeLocation, Frame, int, Marker | None]
        ] = []  # those running, with their starts
        self.outer_lines: frozenset[tuple[CodeType, int]] = frozenset()  # such as the call of `fit`
        self.before_save: Callable[[], None] = lambda: None

    def follow_this_thread(self, outer_lines: frozenset[tuple[CodeType, int]]) -> None:
        self.thread, self.native_id = threading.get_ident(), threading.get_native_id()
        self.outer_lines = outer_lines

    def enter(self, state: State) -> Frame:
        frame = [state]
        self.stack.append(frame)
        self.append(Switch(state, self.now_ns(), None if self.device is None else self.device.mark()))
        return frame

    def leave(self, frame: Frame) -> None:
        """End the state that `frame` entered.

        Frames may end out of order, or twice, as hooks sometimes do.
        """
        stack = self.stack
        if stack[-1] is not frame:
            stack[:] = [other for other in stack if other is not frame]
            return
        del stack[-1]
        # A fetch that queues nothing on the device needs no marker.
        if self.device is None or (frame[0] == DATA and not self.fetches_use_device):
            self.append(Switch(stack[-1][0], self.now_ns()))
        else:
            self.append(Switch(stack[-1][0], self.now_ns(), self.device.mark()))

    def enter_part(self, name: str, includes_waits: bool = False) -> Frame:
        """Start a productive part, such as a rollout. It is compute, inside a batch or not."""
        frame = self.enter(COMPUTE)
        frame += (name, SYNC) if includes_waits else (name,)
        self.part = name
        self.append(PartChange(name))
        return frame

    def leave_part(self, frame: Frame) -> None:
        if (top := self.stack[-1]) is not frame:
            self.change(top, top[0])  # so that the part's end has a time
        self.leave(frame)
        self.part = next((str(other[1]) for other in reversed(self.stack) if len(other) > 1), None)
        self.append(PartChange(self.part))

    def change(self, frame: Frame, state: State, marked: bool = True) -> None:
        frame[0] = state
        if self.stack[-1] is frame:
            device = self.device if marked else None
            self.append(Switch(state, self.now_ns(), device.mark() if device else None))

    def backdate(self, state: State, since_ns: int) -> None:
        """Book the time from `since_ns`, or from the latest event, until now to `state`."""
        self.append(Switch(state, since_ns))
        self.append(Switch(self.stack[-1][0], self.now_ns(), self.device.mark() if self.device else None))

    def mark(self) -> Marker | None:
        """Mark the end of the work queued on the device so far."""
        return self.device.mark() if self.device else None

    def mute(self) -> None:
        """Keep nothing from now on: nobody will drain it."""
        self.append = deque[TimelineEvent](maxlen=0).append
        self.device = None
