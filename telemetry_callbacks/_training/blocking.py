"""Books the time that training spends blocked on other ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable

from .._session.recording import timeline as tl
from .._session.recording.events import State
from .._session.recording.timeline import Frame, Timeline

# A phase or a fetch keeps its own category, whomever it waits for.
_BLOCKED: dict[State, State] = {
    tl.OTHER: tl.PEERS,
    tl.COMPUTE: tl.SYNC,
    tl.FORWARD: tl.SYNC,
    tl.OPTIMIZER: tl.SYNC,
    tl.BACKWARD: tl.BACKWARD_SYNC,
}

Wait = tuple[Frame, State]


def in_backward_pass() -> bool:
    """Whether this thread is running a backward pass.

    On a GPU, autograd runs the pass on a thread of its own, while the training thread waits for it.
    """
    graph_task = getattr(getattr(sys.modules.get("torch"), "_C", None), "_current_graph_task_id", None)
    return graph_task is not None and bool(graph_task() >= 0)


class Blocking:
    """Books waits for other ranks on the timeline.

    It changes the present frame rather than adding one, so a wait that never ends stops with its step.
    """

    def __init__(self, timeline: Timeline, on_training_thread: Callable[[], bool]) -> None:
        self._timeline, self._on_training_thread = timeline, on_training_thread

    def begin(self, in_backward: bool = False) -> Wait | None:
        """Start a wait, and give a token for `end`.

        A backward pass may run on a device's thread, while the training thread waits for it.
        """
        frame = self._timeline.stack[-1]
        state = frame[0]
        if state not in _BLOCKED or len(frame) > 2 or not (in_backward or self._on_training_thread()):
            return None
        self._timeline.change(frame, _BLOCKED[state])
        return frame, state

    def end(self, wait: Wait | None) -> None:
        if wait is not None and wait[0][0] == _BLOCKED[wait[1]]:
            self._timeline.change(*wait)
